//! `run --events FILE`

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::thread::JoinHandle;

use serde_json::json;

use crate::error::{Code, Context, Result};
use crate::events::{Event, Events};

/// A thread writes it, so that a slow reader can't hold up the turn's limits.
pub struct EventFile {
    path: PathBuf,
    lines: mpsc::Sender<Option<String>>,
    writer: JoinHandle<io::Result<()>>,
}

impl EventFile {
    pub fn open(path: &Path) -> Result<Self> {
        let opened = File::options().append(true).create(true).open(path);
        let mut file = opened.context(Code::Usage, || {
            format!("cannot write events to `{}`", path.display())
        })?;
        let (lines, unwritten) = mpsc::channel::<Option<String>>();
        let write = move || {
            unwritten
                .iter()
                .map_while(|line| line)
                .try_for_each(|line| file.write_all(line.as_bytes()))
        };
        Ok(Self {
            path: path.into(),
            lines,
            writer: std::thread::spawn(write),
        })
    }

    pub fn listen(&self, events: Events) -> Events {
        let lines = self.lines.clone();
        events.heard_by(move |turn, event: &Event| {
            let mut line = json!(event);
            (line["turn"], line["ts"], line["version"]) =
                (turn.into(), crate::state::now().into(), 1.into());
            let _ = lines.send(Some(format!("{line}\n")));
        })
    }

    pub fn finish(self) -> Result<()> {
        let _ = self.lines.send(None);
        let written = self.writer.join().unwrap_or(Ok(()));
        // A reader that has heard enough is no failure.
        let written = written.or_else(|error| {
            if error.kind() == io::ErrorKind::BrokenPipe {
                Ok(())
            } else {
                Err(error)
            }
        });
        written.context(Code::OutputFailed, || {
            format!("cannot write events to `{}`", self.path.display())
        })
    }
}
