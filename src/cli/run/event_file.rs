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
            while let Ok(Some(line)) = unwritten.recv() {
                file.write_all(line.as_bytes())?;
            }
            Ok(())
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
            line["turn"] = turn.into();
            line["ts"] = crate::state::now().into();
            line["version"] = 1.into();
            let _ = lines.send(Some(format!("{line}\n")));
        })
    }

    pub fn finish(self) -> Result<()> {
        let _ = self.lines.send(None);
        match self.writer.join().unwrap_or(Ok(())) {
            // A reader that has heard enough is no failure.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            written => written.context(Code::OutputFailed, || {
                format!("cannot write events to `{}`", self.path.display())
            }),
        }
    }
}
