//! Circuit breakers: signs that an unattended agent has gone wrong.
//!
//! A loop is the same call, with the same result, again and again with nothing new in between. Each
//! conversation is watched apart, since sub-agents repeat each other's work.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::hash::{BuildHasher, RandomState};

use serde_json::Value;

use super::format::{Round, ToolResult};
use super::value::{items, text};
use crate::policy::Breakers;

const MAX_REMEMBERED: usize = 100_000;
const MAX_CONVERSATIONS: usize = 1000;
const CALLS_NAMED: usize = 3;
/// Polling repeats itself for a reason. So many repeats that wait count as one that doesn't.
const WAITS_PER_REPEAT: u64 = 10;

pub struct Trip {
    pub breaker: &'static str,
    cause: String,
}

impl fmt::Display for Trip {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { breaker, cause } = self;
        write!(
            formatter,
            "{cause}; if that was honest work, raise `breakers.{breaker}` in a `--policy` file, or set it to 0"
        )
    }
}

#[derive(Default)]
pub struct Watch {
    limits: Breakers,
    hasher: RandomState,
    seen: HashSet<u64>,
    conversations: HashMap<u64, Conversation>,
    /// Results since their conversation last had a new one.
    seen_since_progress: HashSet<u64>,
    refusals: u64,
    tool_calls: u64,
    rounds: u64,
}

#[derive(Default)]
struct Conversation {
    /// How many of its results were new.
    progress: u64,
    last_call_waited: bool,
    last_failure: Option<u64>,
    last_exchange: u64,
    failures: Repeats,
    stale: Repeats,
}

#[derive(Default)]
struct Repeats {
    count: u64,
    /// In waits.
    weight: u64,
    calls: Vec<String>,
}

impl Repeats {
    fn add(&mut self, call: &str, is_polling: bool) {
        self.count += 1;
        self.weight += if is_polling { 1 } else { WAITS_PER_REPEAT };
        if self.calls.len() < CALLS_NAMED && !self.calls.iter().any(|named| named == call) {
            self.calls.push(call.into());
        }
    }

    fn trip(&self, breaker: &'static str, limit: Option<u64>, what: &str) -> Option<Trip> {
        if !reached(self.weight / WAITS_PER_REPEAT, limit) {
            return None;
        }
        let calls = self.calls.join(", ");
        let cause = format!("{what} {} times running: {calls}", self.count);
        Some(Trip { breaker, cause })
    }
}

fn reached(count: u64, limit: Option<u64>) -> bool {
    limit.is_some_and(|limit| limit > 0 && count >= limit)
}

fn exceeded(breaker: &'static str, count: u64, limit: Option<u64>, what: &str) -> Option<Trip> {
    if !reached(count.saturating_sub(1), limit) {
        return None;
    }
    let cause = format!("the turn came to {count} {what}");
    Some(Trip { breaker, cause })
}

/// Whether it is new. A full set starts afresh.
fn remember(set: &mut HashSet<u64>, hash: u64) -> bool {
    if set.len() >= MAX_REMEMBERED {
        set.clear();
    }
    set.insert(hash)
}

impl Watch {
    pub fn new(limits: Breakers) -> Self {
        Self {
            limits,
            ..Self::default()
        }
    }

    pub fn on_request(&mut self, round: &Round) -> Option<Trip> {
        self.rounds += 1;
        if self.conversations.len() >= MAX_CONVERSATIONS {
            self.conversations.clear();
        }
        // Calls made side by side are one attempt: the model had seen none of their results.
        let mut calls = HashSet::new();
        for result in &round.results {
            if calls.insert(result.call.hash)
                && let Some(trip) = self.on_result(round.conversation, result)
            {
                return Some(trip);
            }
        }
        exceeded("rounds", self.rounds, self.limits.rounds, "model calls")
    }

    fn on_result(&mut self, id: u64, result: &ToolResult) -> Option<Trip> {
        let ToolResult { call, place, .. } = result;
        let output = steady_text(&result.output);
        let exchange = self.hasher.hash_one((id, call.hash, &output));
        // A request that is tried again has the same results in the same places.
        if !remember(&mut self.seen, self.hasher.hash_one((exchange, place))) {
            return None;
        }
        let conversation = self.conversations.entry(id).or_default();
        let waited = call.waits || conversation.last_call_waited;
        conversation.last_call_waited = call.waits;

        let failure = (result.is_error || reads_as_failure(&output)).then_some(call.hash);
        if failure != conversation.last_failure {
            conversation.failures = Repeats::default();
        }
        if failure.is_some() {
            // Other words may be progress, as from a job that isn't ready. They may also be just
            // the time.
            let has_changed =
                conversation.failures.count > 0 && exchange != conversation.last_exchange;
            conversation
                .failures
                .add(&call.summary, waited || has_changed);
        }
        conversation.last_failure = failure;
        conversation.last_exchange = exchange;

        if remember(&mut self.seen, exchange) {
            conversation.progress += 1;
            conversation.stale = Repeats::default();
        }
        // Going over old ground once, as in reading files again, is no loop.
        if !remember(
            &mut self.seen_since_progress,
            self.hasher.hash_one((exchange, conversation.progress)),
        ) {
            conversation.stale.add(&call.summary, waited);
        }

        let limit = self.limits.repeated_failures;
        if let Some(trip) =
            conversation
                .failures
                .trip("repeated_failures", limit, "the same call failed")
        {
            return Some(trip);
        }
        let limit = self.limits.stale_results;
        conversation
            .stale
            .trip("stale_results", limit, "calls and their results recurred")
    }

    /// The provider failed, so the agent's next try is the same round.
    pub fn on_failed_call(&mut self) {
        self.rounds = self.rounds.saturating_sub(1);
    }

    pub fn on_tool_calls(&mut self, count: u64) -> Option<Trip> {
        self.tool_calls += count;
        exceeded(
            "tool_calls",
            self.tool_calls,
            self.limits.tool_calls,
            "tool calls",
        )
    }

    pub fn on_reply(&mut self, refused: bool, tokens_this_minute: u64) -> Option<Trip> {
        self.refusals = if refused { self.refusals + 1 } else { 0 };
        if reached(self.refusals, self.limits.refusals) {
            let cause = format!("the model refused {} times running", self.refusals);
            return Some(Trip {
                breaker: "refusals",
                cause,
            });
        }
        exceeded(
            "tokens_per_minute",
            tokens_this_minute,
            self.limits.tokens_per_minute,
            "tokens in a minute",
        )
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
    let start = output
        .chars()
        .take(300)
        .collect::<String>()
        .to_ascii_lowercase();
    let status = ["exit code", "exited with code"]
        .iter()
        .find_map(|words| start.split_once(words))
        .map(|(_, rest)| rest.trim_start_matches([':', ' ']));
    start.starts_with("error")
        || start.starts_with("script failed")
        || status.is_some_and(|status| status.starts_with(|digit| matches!(digit, '1'..='9')))
}
