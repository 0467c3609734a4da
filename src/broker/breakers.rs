//! Circuit breakers: signs that an unattended agent has gone wrong.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};

use serde_json::Value;

use super::format::{ToolResult, items, text};
use crate::policy::Breakers;

const MAX_REMEMBERED: usize = 100_000;
/// A new call this long is an edit, and is progress although its result always reads the same.
const SUBSTANTIAL_CALL: usize = 200;

/// Each method returns the name of the breaker that tripped, if one did.
#[derive(Default)]
pub struct Watch {
    limits: Breakers,
    hasher: RandomState,
    seen: HashSet<u64>,
    last_failure: Option<u64>,
    failures: u64,
    stale: u64,
    refusals: u64,
    tool_calls: u64,
    rounds: u64,
}

fn reached(count: u64, limit: Option<u64>, name: &'static str) -> Option<&'static str> {
    limit.is_some_and(|limit| limit > 0 && count >= limit).then_some(name)
}

fn exceeded(count: u64, limit: Option<u64>, name: &'static str) -> Option<&'static str> {
    reached(count.saturating_sub(1), limit, name)
}

impl Watch {
    pub fn new(limits: Breakers) -> Self {
        Self { limits, ..Self::default() }
    }

    pub fn on_request(&mut self, results: &[ToolResult]) -> Option<&'static str> {
        self.rounds += 1;
        results.iter().find_map(|result| self.on_result(result)).or(exceeded(self.rounds, self.limits.rounds, "rounds"))
    }

    fn on_result(&mut self, result: &ToolResult) -> Option<&'static str> {
        let output = steady_text(&result.output);
        // A request that is tried again has the same results in the same places.
        if !self.is_new(("place", &format!("{} {} {output}", result.place, result.call))) {
            return None;
        }
        let failure = (result.is_error || reads_as_failure(&output)).then(|| self.hasher.hash_one(&result.call));
        self.failures = if failure.is_none() {
            0
        } else if failure == self.last_failure {
            self.failures + 1
        } else {
            1
        };
        self.last_failure = failure;
        let is_edit = self.is_new(("call", &result.call)) && result.call.len() >= SUBSTANTIAL_CALL && failure.is_none();
        self.stale = if self.is_new(("output", &output)) || is_edit { 0 } else { self.stale + 1 };
        reached(self.failures, self.limits.repeated_failures, "repeated_failures").or(reached(
            self.stale,
            self.limits.stale_results,
            "stale_results",
        ))
    }

    fn is_new(&mut self, what: (&str, &str)) -> bool {
        if self.seen.len() >= MAX_REMEMBERED {
            self.seen.clear();
        }
        self.seen.insert(self.hasher.hash_one(what))
    }

    pub fn on_tool_calls(&mut self, count: u64) -> Option<&'static str> {
        self.tool_calls += count;
        exceeded(self.tool_calls, self.limits.tool_calls, "tool_calls")
    }

    pub fn on_reply(&mut self, refused: bool, tokens_this_minute: u64) -> Option<&'static str> {
        self.refusals = if refused { self.refusals + 1 } else { 0 };
        reached(self.refusals, self.limits.refusals, "refusals").or(exceeded(
            tokens_this_minute,
            self.limits.tokens_per_minute,
            "tokens_per_minute",
        ))
    }
}

/// A result's text, without the timings and ids that Codex adds to each.
fn steady_text(output: &Value) -> String {
    match output {
        Value::Array(_) => items(output)
            .iter()
            .map(|part| steady_text(part.get("text").unwrap_or(part)))
            .collect::<Vec<_>>()
            .join("\n"),
        Value::String(written) => match serde_json::from_str::<Value>(written) {
            Ok(run) if run["exit_code"].is_number() => {
                format!("Exit code {}\n{}", run["exit_code"], text(&run["output"]))
            }
            _ => written
                .lines()
                .filter(|line| !line.starts_with("Wall time") && !line.starts_with("Chunk ID"))
                .collect::<Vec<_>>()
                .join("\n"),
        },
        other => other.to_string(),
    }
}

/// OpenAI's formats have no mark for a failed call.
fn reads_as_failure(output: &str) -> bool {
    let start = output.chars().take(300).collect::<String>().to_ascii_lowercase();
    let status = ["exit code", "exited with code"]
        .iter()
        .find_map(|words| start.split_once(words))
        .map(|(_, rest)| rest.trim_start_matches([':', ' ']));
    start.starts_with("error")
        || start.starts_with("script failed")
        || status.is_some_and(|status| status.starts_with(|digit| matches!(digit, '1'..='9')))
}
