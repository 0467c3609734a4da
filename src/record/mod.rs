//! The record of a turn's steps, in `records/<turn>/`. `docs/reference/records.md` has the format.
//!
//! All that is in one is an agent's or a model's word, and may be private. `steps.jsonl` only grows, so it can be
//! read while it is written. Start reading at `format.rs`; `writer.rs` masks each line.

mod format;
mod reader;
mod writer;

use std::path::PathBuf;
use std::time::SystemTime;

use crate::policy::Name;
use crate::state::{State, files};
pub use format::{Call, Header, Host, Line, Reply, Returned, ToolCall, VERSION};
pub use reader::{Record, Step};
pub use writer::{Summary, Writer};

const DIR: &str = "records";
const STEPS: &str = "steps.jsonl";
const CONTENT: &str = "content";

fn dir_of(state: &State, turn: &Name) -> PathBuf {
    state.root().join(DIR).join(turn.as_str())
}

/// A record as the disk shows it, unread.
pub struct Stored {
    pub turn: Name,
    pub written_at: SystemTime,
    pub bytes: u64,
}

/// Oldest first.
pub fn all(state: &State) -> Vec<Stored> {
    let mut all = Vec::new();
    for turn in files::names_in(&state.root().join(DIR)) {
        let dir = dir_of(state, &turn);
        let found = [STEPS, CONTENT].map(|name| dir.join(name).metadata().ok());
        let written_at = found[0].as_ref().and_then(|steps| steps.modified().ok());
        all.push(Stored {
            turn,
            written_at: written_at.unwrap_or(SystemTime::UNIX_EPOCH),
            bytes: found.iter().flatten().map(|file| file.len()).sum(),
        });
    }
    all.sort_by_key(|stored| stored.written_at);
    all
}

pub fn remove(state: &State, turn: &Name) -> std::io::Result<()> {
    std::fs::remove_dir_all(dir_of(state, turn))
}
