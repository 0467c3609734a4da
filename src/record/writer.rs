//! Adds to a record. No text reaches the disk before it is masked.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::format::{Header, Line};
use super::{CONTENT, STEPS, dir_of};
use crate::net::mask::Mask;
use crate::state::{State, files};
use crate::workspace::steps::Store;

const MAX_RECORD: u64 = 1 << 30;
const MAX_TEXT: usize = 1 << 20;

pub struct Writer {
    steps: File,
    length: u64,
    hash: Sha256,
    calls: u64,
    has_ended: bool,
    mask: Mask,
    pub store: Store,
}

/// The `record` of a receipt.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Summary {
    /// Of `steps.jsonl`, which has the hash of each content.
    pub sha256: String,
    pub steps: u64,
    /// `false` if the recording ended before the turn did.
    pub is_whole: bool,
}

impl Writer {
    pub fn create(state: &State, header: &Header, mask: Mask) -> io::Result<Self> {
        let dir = dir_of(state, &header.id);
        files::create_private_dir(&dir)?;
        let mut options = files::private_options();
        options.read(true).write(true).create(true).truncate(true);
        let content = options.open(dir.join(CONTENT))?;
        // The turn's changes matter more, and need room too.
        let room = match files::free_bytes(&content) {
            Some(free) => MAX_RECORD.min(free / 2),
            None => MAX_RECORD,
        };
        let mut writer = Self {
            steps: options.open(dir.join(STEPS))?,
            length: 0,
            hash: Sha256::new(),
            calls: 0,
            has_ended: false,
            store: Store::new(content, room, mask.clone()),
            mask,
        };
        writer.append(header)?;
        Ok(writer)
    }

    pub fn write(&mut self, line: &Line) -> io::Result<()> {
        self.append(line)?;
        self.calls += u64::from(matches!(line, Line::Call(_)));
        self.has_ended |= matches!(line, Line::End { .. });
        Ok(())
    }

    fn append(&mut self, line: &impl Serialize) -> io::Result<()> {
        let mut line = serde_json::to_value(line)?;
        self.clean(&mut line);
        let bytes = format!("{line}\n").into_bytes();
        self.store.take_room(bytes.len() as u64)?;
        if let Err(error) = self.steps.write_all_at(&bytes, self.length) {
            // A reader passes over half a line too.
            let _ = self.steps.set_len(self.length);
            return Err(error);
        }
        self.length += bytes.len() as u64;
        self.hash.update(&bytes);
        Ok(())
    }

    /// It masks first, since a secret that was cut in two would not be found.
    fn clean(&self, value: &mut Value) {
        match value {
            Value::String(text) => {
                *text = self.mask.text(text);
                if text.len() > MAX_TEXT {
                    text.truncate(text.floor_char_boundary(MAX_TEXT));
                    text.push_str("\n[cut at 1 MiB]");
                }
            }
            Value::Array(items) => {
                for item in items {
                    self.clean(item);
                }
            }
            Value::Object(fields) => {
                for field in fields.values_mut() {
                    self.clean(field);
                }
            }
            _ => {}
        }
    }

    pub fn finish(self) -> Summary {
        // The receipt that names it is synced too. If this fails, `show` says that the two differ.
        let _ = self.store.sync().and_then(|()| self.steps.sync_data());
        Summary {
            sha256: hex::encode(self.hash.finalize()),
            steps: self.calls,
            is_whole: self.has_ended,
        }
    }
}
