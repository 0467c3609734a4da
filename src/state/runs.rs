//! What an agent package did in each run, in the Python SDK's `runs/<id>.jsonl`. No input or output
//! is in it.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use super::{State, files};
use crate::error::{Code, Context, Result};
use crate::policy::Name;

const DIR: &str = "runs";
const MAX_EVENTS: usize = 1000;
const MAX_RUNS: usize = 500;
const KEPT: Duration = Duration::from_secs(30 * 86_400);

pub struct RunLog {
    id: Name,
    events: Vec<Value>,
}

fn path(state: &State, id: &str) -> PathBuf {
    state.root().join(DIR).join(format!("{id}.jsonl"))
}

impl RunLog {
    pub fn start(id: &Name, slug: &str) -> Self {
        let mut log = Self {
            id: id.clone(),
            events: Vec::new(),
        };
        log.add("run_start", json!({"slug": slug, "version": 1}));
        log
    }

    pub fn add(&mut self, event: &str, mut fields: Value) {
        fields["ts"] = super::now().into();
        fields["run_id"] = self.id.as_str().into();
        fields["event"] = event.into();
        self.events.truncate(MAX_EVENTS - 1);
        self.events.push(fields);
    }

    pub fn save(&self, state: &State) -> Result<()> {
        state.dir(DIR)?;
        let limits = &super::config::load(state)?["run_log"];
        let most = limits["max_count"]
            .as_u64()
            .map_or(MAX_RUNS, |count| count as usize);
        let kept = limits["max_age_days"].as_u64().map_or(KEPT, |days| {
            Duration::from_secs(days.saturating_mul(86_400))
        });
        for (index, (written, id)) in all(state).into_iter().enumerate() {
            if index + 1 >= most || written.elapsed().is_ok_and(|age| age > kept) {
                let _ = std::fs::remove_file(path(state, &id));
            }
        }
        let lines: String = self
            .events
            .iter()
            .map(|event| format!("{event}\n"))
            .collect();
        files::write_atomically(&path(state, self.id.as_str()), lines.as_bytes())
            .context(Code::StateFailed, || "cannot write the run's log")
    }
}

/// When each was written, and its id. Newest first.
pub fn all(state: &State) -> Vec<(SystemTime, String)> {
    let names = files::names_in(&state.root().join(DIR));
    let ids = names
        .iter()
        .filter_map(|name| name.as_str().strip_suffix(".jsonl"));
    let mut runs: Vec<_> = ids
        .filter_map(|id| {
            Some((
                path(state, id).metadata().ok()?.modified().ok()?,
                id.to_owned(),
            ))
        })
        .collect();
    runs.sort_by(|one, other| other.cmp(one));
    runs
}

pub fn read(state: &State, id: &Name) -> Result<Option<Vec<Value>>> {
    let text = files::read_text_within(&path(state, id.as_str()), 16 << 20)?;
    Ok(text.map(|text| {
        text.lines()
            .filter_map(|line| serde_json::from_str(line).ok())
            .collect()
    }))
}
