//! Which of a batch's turns were started, and which are finished. A line is on disk before what it
//! announces.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::error::{Code, Context, Error, Result};
use crate::policy::Name;
use crate::receipt::{Kind, Receipt};
use crate::state::{State, files};

const FILE: &str = "journal.jsonl";
const VERSION: u32 = 1;
const MAX_LINE: u64 = 1 << 20;

#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    pub version: u32,
    pub id: Name,
    pub sha256: String,
    pub turn: Name,
    pub progress: Progress,
    pub exit_status: Option<u8>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Progress {
    Started,
    /// It was told to stop, so whatever its receipt says, it may not have done its work.
    Stopping,
    /// It was refused or interrupted, or its container was lost.
    Unfinished,
    Finished,
}

impl Entry {
    pub fn started(id: Name, sha256: String) -> Self {
        Self {
            version: VERSION,
            id,
            sha256,
            turn: Name::random(),
            progress: Progress::Started,
            exit_status: None,
        }
    }
}

/// Not if it never ran, had no budget for its first model call, or lost its changes with its
/// container.
pub fn has_finished(Receipt { outcome, model, .. }: &Receipt) -> bool {
    let had_no_budget = model.calls == Some(0)
        && model
            .stopped_by
            .as_ref()
            .is_some_and(|key| key.ends_with("budget_usd"));
    outcome.exit_code.is_some() && !had_no_budget && outcome.code != Some(Code::WorkspaceFailed)
}

pub struct Journal {
    file: File,
    path: PathBuf,
    /// The last word on each task.
    pub latest: BTreeMap<Name, Entry>,
}

impl Journal {
    /// It is held until it is dropped.
    pub fn open(dir: &Path) -> Result<Self> {
        let path = dir.join(FILE);
        let step = || format!("cannot use `{}`", path.display());
        let file = File::options()
            .read(true)
            .append(true)
            .create(true)
            .open(&path)
            .context(Code::OutputFailed, step)?;
        file.try_lock().map_err(|_| {
            Error::new(
                Code::SessionBusy,
                format!("a batch is running in `{}`", dir.display()),
            )
            .fix("wait for it, or choose another `--out`")
        })?;
        let mut reader = BufReader::new(&file);
        let mut latest = BTreeMap::new();
        let mut length = 0;
        loop {
            let mut line = Vec::new();
            let count = (&mut reader)
                .take(MAX_LINE)
                .read_until(b'\n', &mut line)
                .context(Code::OutputFailed, step)?;
            if count as u64 == MAX_LINE {
                return Err(files::damaged(&path, "it has a line of 1 MiB or more"));
            } else if !line.ends_with(b"\n") {
                break;
            } else if !line.trim_ascii().is_empty() {
                let entry: Entry =
                    files::parse_versioned(&String::from_utf8_lossy(&line), &path, VERSION)?;
                latest.insert(entry.id.clone(), entry);
            }
            length += count as u64;
        }
        // A line without its end was never acted on.
        file.set_len(length).context(Code::OutputFailed, step)?;
        Ok(Self { file, path, latest })
    }

    pub fn add(&mut self, entry: Entry) -> Result<()> {
        let line = serde_json::to_string(&entry).unwrap_or_default() + "\n";
        let length = self.file.metadata().map(|file| file.len());
        let written = self
            .file
            .write_all(line.as_bytes())
            .and_then(|()| self.file.sync_data());
        if written.is_err()
            && let Ok(length) = length
        {
            let _ = self.file.set_len(length);
        }
        self.latest.insert(entry.id.clone(), entry);
        written.context(Code::OutputFailed, || {
            format!("cannot write `{}`", self.path.display())
        })
    }

    /// The turns that a killed runner finished without saying so here, each with its receipt's
    /// text.
    pub fn finished_unnoted(&self, state: &State) -> Vec<(Entry, Vec<u8>)> {
        let mut finished = Vec::new();
        for entry in self.latest.values() {
            if entry.progress == Progress::Started
                && let Ok(text) = std::fs::read(state.receipt_path(&entry.turn))
                && let Ok(receipt) = serde_json::from_slice(&text)
                && has_finished(&receipt)
            {
                let entry = Entry {
                    progress: Progress::Finished,
                    exit_status: exit_status_of(&receipt),
                    ..entry.clone()
                };
                finished.push((entry, text));
            }
        }
        finished
    }
}

/// The status that its runner would have exited with.
fn exit_status_of(Receipt { outcome, .. }: &Receipt) -> Option<u8> {
    match outcome.exit_code? {
        _ if outcome.kind == Kind::Limit => Some(crate::turn::LIMIT_REACHED),
        0 if outcome.code.is_some() => Some(crate::turn::OUR_FAILURE),
        own => Some(own),
    }
}
