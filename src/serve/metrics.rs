//! `/metrics`, in Prometheus's text format. No label holds a client's words.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use hyper::StatusCode;

use super::reply::{self, Reply};
use super::{Server, lock};

const START_BUCKETS: [f64; 8] = [0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 60.0];

#[derive(Default)]
pub struct Metrics(Mutex<Counts>);

#[derive(Default)]
struct Counts {
    replies: BTreeMap<u16, u64>,
    started: u64,
    started_within: [u64; START_BUCKETS.len()],
    seconds_starting: f64,
    failed: u64,
    /// By the reason.
    ended: BTreeMap<String, u64>,
    commands: u64,
}

impl Metrics {
    pub fn count_reply(&self, status: StatusCode) {
        *lock(&self.0).replies.entry(status.as_u16()).or_default() += 1;
    }

    pub fn count_start(&self, took: Duration) {
        let mut counts = lock(&self.0);
        counts.started += 1;
        counts.seconds_starting += took.as_secs_f64();
        for (count, bound) in counts.started_within.iter_mut().zip(START_BUCKETS) {
            *count += u64::from(took.as_secs_f64() <= bound);
        }
    }

    pub fn count_failure(&self) {
        lock(&self.0).failed += 1;
    }

    pub fn count_end(&self, why: String) {
        *lock(&self.0).ended.entry(why).or_default() += 1;
    }

    pub fn count_command(&self) {
        lock(&self.0).commands += 1;
    }

    pub fn as_reply(&self, server: &Server) -> Reply {
        let counts = lock(&self.0);
        let mut text = String::new();
        let mut family = |name: &str, kind: &str, help: &str, samples: Vec<String>| {
            text += &format!("# HELP agentnode_{name} {help}\n# TYPE agentnode_{name} {kind}\n");
            for sample in samples {
                text += &format!("agentnode_{name}{sample}\n");
            }
        };
        let one = |value: u64| vec![format!(" {value}")];
        let live = server.sandboxes.all().len() as u64;
        let most = server.settings.max_sandboxes as u64;
        let draining = server.draining.is_cancelled().into();
        family("sandboxes", "gauge", "Sandboxes that run.", one(live));
        family(
            "sandboxes_max",
            "gauge",
            "The most that may run.",
            one(most),
        );
        family("draining", "gauge", "1 while shutting down.", one(draining));
        family(
            "sandboxes_failed_total",
            "counter",
            "Those that did not start.",
            one(counts.failed),
        );
        family(
            "commands_total",
            "counter",
            "Commands asked for.",
            one(counts.commands),
        );

        let ended = counts.ended.iter();
        let ended = ended.map(|(why, count)| format!("{{reason=\"{why}\"}} {count}"));
        family(
            "sandboxes_ended_total",
            "counter",
            "Those that ended.",
            ended.collect(),
        );
        let replies = counts.replies.iter();
        let replies = replies.map(|(status, count)| format!("{{status=\"{status}\"}} {count}"));
        family(
            "requests_total",
            "counter",
            "Requests answered.",
            replies.collect(),
        );

        let mut starts = Vec::new();
        for (count, bound) in counts.started_within.iter().zip(START_BUCKETS) {
            starts.push(format!("_bucket{{le=\"{bound}\"}} {count}"));
        }
        starts.push(format!("_bucket{{le=\"+Inf\"}} {}", counts.started));
        starts.push(format!("_sum {}", counts.seconds_starting));
        starts.push(format!("_count {}", counts.started));
        family(
            "sandbox_start_seconds",
            "histogram",
            "Time to start one.",
            starts,
        );
        reply::with_bytes(StatusCode::OK, "text/plain; version=0.0.4", text)
    }
}
