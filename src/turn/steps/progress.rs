//! What a running turn is doing, in a file that goes with its lease.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::broker::CallNews;
use crate::net::mask::Mask;
use crate::policy::Name;
use crate::record::ToolCall;
use crate::state::{State, files};

const FILE: &str = "progress.json";
const MAX_ACTION: usize = 200;
/// Even if calls come without a pause.
const STORED_EVERY: Duration = Duration::from_millis(500);

#[derive(Clone, Serialize, Deserialize)]
pub struct Progress {
    /// It may quote the model.
    pub action: String,
    pub calls: u64,
    /// `None` if that of any call is unknown.
    pub cost_usd: Option<f64>,
}

impl Progress {
    /// `None` before its first model call.
    pub fn of(state: &State, turn: &Name) -> Option<Self> {
        serde_json::from_slice(&std::fs::read(state.scratch_path(turn).join(FILE)).ok()?).ok()
    }
}

impl std::fmt::Display for Progress {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let calls = crate::text::count(self.calls, "call");
        let cost = crate::text::cost(self.cost_usd);
        write!(formatter, "{calls}, {cost}; {}", self.action)
    }
}

pub(super) struct Tracking {
    path: PathBuf,
    mask: Mask,
    progress: Progress,
    /// When it first differed from the file.
    changed_at: Option<Instant>,
}

impl Tracking {
    pub fn new(state: &State, turn: &Name, mask: Mask) -> Self {
        Self {
            path: state.scratch_path(turn).join(FILE),
            mask,
            progress: Progress {
                action: String::new(),
                calls: 0,
                cost_usd: Some(0.0),
            },
            changed_at: None,
        }
    }

    pub fn note(&mut self, news: &CallNews) {
        let progress = &mut self.progress;
        let action = match news {
            CallNews::Begun(begun) => {
                progress.calls += 1;
                format!("waiting for {}", begun.model)
            }
            CallNews::Ended(ended) => {
                let costs = progress.cost_usd.zip(ended.spent.cost_usd);
                progress.cost_usd = costs.map(|(earlier, own)| earlier + own);
                match (ended.said.calls.values().next(), &ended.error) {
                    (Some(called), _) => {
                        let call = ToolCall::from(called);
                        format!("{}: {}", call.name, call.subject())
                    }
                    (None, Some(error)) => format!("the call failed: {error}"),
                    (None, None) => "the model has answered".into(),
                }
            }
        };
        let action = self.mask.text(&action);
        let words = Vec::from_iter(action.split_whitespace().take(MAX_ACTION));
        progress.action = format!("{:.MAX_ACTION$}", words.join(" "));
        if self.changed_at.get_or_insert_with(Instant::now).elapsed() > STORED_EVERY {
            self.store();
        }
    }

    pub fn store(&mut self) {
        if self.changed_at.take().is_some() {
            // On a full disk, `ps` shows an earlier one.
            let _ = files::write_unsynced(&self.path, &files::pretty_json(&self.progress));
        }
    }
}
