//! Puts a record's lines together as steps. It can go on reading one that is still being written.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::path::PathBuf;

use sha2::{Digest, Sha256};

use super::format::{Call, Header, Host, Line, Reply, Returned, VERSION};
use super::{CONTENT, STEPS, dir_of};
use crate::error::{Code, Context, Error, Result};
use crate::policy::Name;
use crate::state::{State, files};
use crate::workspace::steps::{Delta, SavedFile, Timeline};

const MAX_LINE: u64 = 1 << 30;

pub struct Record {
    pub header: Header,
    /// What the turn began with.
    pub start: Delta,
    /// In the order of their numbers.
    pub steps: Vec<Step>,
    /// `None` while it runs, and if the recording was cut short.
    pub end: Option<End>,
    pub content: File,
    lines: Lines,
}

pub struct Step {
    pub call: Call,
    /// Since the step before. It is empty if the two calls began together.
    pub delta: Delta,
    pub is_late: bool,
    pub reply: Option<Reply>,
    /// By the places of their calls.
    pub returned: BTreeMap<usize, Returned>,
    pub hosts: Vec<Host>,
}

pub struct End {
    pub at_ms: u64,
    /// Since the last step.
    pub delta: Delta,
    pub conversation: Vec<SavedFile>,
}

struct Lines {
    path: PathBuf,
    file: BufReader<File>,
    unfinished: Vec<u8>,
    hash: Sha256,
}

impl Lines {
    /// `None` until a whole line is there.
    fn next(&mut self) -> Result<Option<Vec<u8>>> {
        (&mut self.file)
            .take(MAX_LINE)
            .read_until(b'\n', &mut self.unfinished)
            .context(Code::StateFailed, || {
                format!("cannot read `{}`", self.path.display())
            })?;
        if !self.unfinished.ends_with(b"\n") {
            return Ok(None);
        }
        self.hash.update(&self.unfinished);
        Ok(Some(std::mem::take(&mut self.unfinished)))
    }
}

impl Record {
    /// `None` if the turn has no record, or none yet.
    pub fn read(state: &State, turn: &Name) -> Result<Option<Self>> {
        let mut record = Self::open(state, turn)?;
        if let Some(record) = &mut record {
            record.read_more()?;
        }
        Ok(record)
    }

    /// Reads only its header.
    pub fn open(state: &State, turn: &Name) -> Result<Option<Self>> {
        let dir = dir_of(state, turn);
        let path = dir.join(STEPS);
        let opened =
            || -> io::Result<_> { Ok((File::open(&path)?, File::open(dir.join(CONTENT))?)) };
        let (file, content) = match opened() {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            opened => opened.context(Code::StateFailed, || {
                format!("cannot read `{}`", dir.display())
            })?,
        };
        let mut lines = Lines {
            path,
            file: BufReader::new(file),
            unfinished: Vec::new(),
            hash: Sha256::new(),
        };
        let Some(first) = lines.next()? else {
            return Ok(None);
        };
        Ok(Some(Self {
            header: files::parse_versioned(&String::from_utf8_lossy(&first), &lines.path, VERSION)?,
            start: Delta::default(),
            steps: Vec::new(),
            end: None,
            content,
            lines,
        }))
    }

    pub fn read_more(&mut self) -> Result<()> {
        while let Some(line) = self.lines.next()? {
            let line = serde_json::from_slice(&line);
            self.add(line.map_err(|cause| files::damaged(&self.lines.path, cause))?);
        }
        Ok(())
    }

    fn add(&mut self, line: Line) -> Option<()> {
        match line {
            Line::Start(delta) => self.start = delta,
            Line::Call(call) => self.steps.push(Step {
                call,
                delta: Delta::default(),
                is_late: false,
                reply: None,
                returned: BTreeMap::new(),
                hosts: Vec::new(),
            }),
            Line::Files {
                step,
                delta,
                is_late,
            } => {
                let step = self.step_mut(step)?;
                step.delta = delta;
                step.is_late = is_late;
            }
            Line::Reply(reply) => _ = self.step_mut(reply.step)?.reply.insert(reply),
            Line::Returned(returned) => {
                let step = self.step_mut(returned.step)?;
                step.returned.insert(returned.place, returned);
            }
            Line::Hosts { step, hosts } => self.step_mut(step)?.hosts.extend(hosts),
            Line::End {
                at_ms,
                delta,
                conversation,
            } => {
                self.end = Some(End {
                    at_ms,
                    delta,
                    conversation,
                });
            }
        }
        Some(())
    }

    fn step_mut(&mut self, number: u64) -> Option<&mut Step> {
        self.steps
            .get_mut(usize::try_from(number).ok()?.checked_sub(1)?)
    }

    /// Of what has been read.
    pub fn sha256(&self) -> String {
        hex::encode(self.lines.hash.clone().finalize())
    }

    /// `None` if the cost of any step is unknown.
    pub fn cost_usd(&self) -> Option<f64> {
        let replies = self.steps.iter().filter_map(|step| step.reply.as_ref());
        replies.map(|reply| reply.cost_usd).sum()
    }

    /// The files of the agent's conversation as a bundle, if it left any.
    pub fn conversation(&self, state: &State) -> Result<Option<File>> {
        let Some(end) = self.end.as_ref().filter(|end| !end.conversation.is_empty()) else {
            return Ok(None);
        };
        let file = tempfile::tempfile_in(state.dir("scratch")?);
        file.and_then(|file| SavedFile::bundle(&end.conversation, &self.content, file))
            .map(Some)
            .context(Code::StateFailed, || {
                format!("cannot read the conversation of turn {}", self.header.id)
            })
    }

    /// Its moment 0 is the start, each step's is its number, and the end's is the one after those.
    pub fn timeline(&self) -> Result<Timeline<'_>> {
        let id = &self.header.id;
        let Some(directory) = self.header.directory() else {
            let cause = format!("turn {id} had no workspace whose changes come back");
            return Err(Error::new(Code::NothingPending, cause));
        };
        Ok(Timeline::new(id, directory, &self.content, self.deltas()))
    }

    fn deltas(&self) -> impl Iterator<Item = &Delta> {
        [&self.start]
            .into_iter()
            .chain(self.steps.iter().map(|step| &step.delta))
            .chain(self.end.as_ref().map(|end| &end.delta))
    }

    /// Whether it has the turn's last files, just as they were.
    pub fn has_all_files(&self) -> bool {
        self.end.is_some() && self.deltas().all(Delta::is_exact)
    }

    /// Whether the step at this place is likely to gain nothing more. A tool that never answers holds it up only
    /// until a later step has a result.
    pub fn is_settled(&self, place: usize) -> bool {
        let step = &self.steps[place];
        let mut later = self.steps[place + 1..].iter();
        match &step.reply {
            Some(reply) if reply.tool_calls.len() == step.returned.len() => later.next().is_some(),
            Some(_) => later.any(|later| !later.returned.is_empty()),
            None => false,
        }
    }
}

impl Step {
    pub fn cost_usd(&self) -> Option<f64> {
        self.reply.as_ref()?.cost_usd
    }
}
