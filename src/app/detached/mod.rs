//! A turn whose runner is in the background. Its output goes to files, which others follow.
//!
//! That output is hostile, and `follow.rs` filters it for a terminal. Start reading at
//! [`Detached::create`].

mod follow;

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::naming::{self, NamedSession};
use crate::error::{Code, Context, Error, Result};
use crate::policy::Name;
use crate::state::{State, files};
use crate::terminal::Output;
use crate::turn::{Io, remote};

const DIR: &str = "detached";
const VERSION: u32 = 1;

#[derive(Clone, Serialize, Deserialize)]
pub struct Detached {
    version: u32,
    pub id: Name,
    pub session: Option<Name>,
    pub started_at: Timestamp,
    /// The first size of its terminal, if it has one.
    pub terminal: Option<(u16, u16)>,
    #[serde(skip)]
    dir: PathBuf,
}

impl Detached {
    /// Also returns the file for the runner's own words. The runner is alive while that is open.
    pub fn create(
        state: &State,
        id: Name,
        session: Option<Name>,
        terminal: Option<(u16, u16)>,
    ) -> Result<(Self, File)> {
        let dir = state.dir(DIR)?.join(id.as_str());
        let detached = Self {
            version: VERSION,
            id,
            session,
            started_at: Timestamp::now(),
            terminal,
            dir,
        };
        let messages = detached.create_files().context(Code::StateFailed, || {
            format!("cannot make `{}`", detached.dir.display())
        })?;
        Ok((detached, messages))
    }

    fn create_files(&self) -> io::Result<File> {
        DirBuilder::new().mode(0o700).create(&self.dir)?;
        self.log("stdout")?;
        self.log("stderr")?;
        let messages = self.log("messages")?;
        messages.lock()?;
        files::write_atomically(&self.dir.join("turn.json"), &files::pretty_json(self))?;
        Ok(messages)
    }

    fn log(&self, name: &str) -> io::Result<File> {
        files::private_options()
            .read(true)
            .append(true)
            .create(true)
            .open(self.dir.join(name))
    }

    pub fn load(state: &State, id: &Name) -> Option<Self> {
        let dir = state.root().join(DIR).join(id.as_str());
        Some(Self {
            dir: dir.clone(),
            ..files::read_json(&dir.join("turn.json"), VERSION).ok()??
        })
    }

    /// Oldest first.
    pub fn all(state: &State) -> Vec<Self> {
        let mut all: Vec<_> = files::names_in(&state.root().join(DIR))
            .iter()
            .filter_map(|id| Self::load(state, id))
            .collect();
        all.sort_by_key(|turn| turn.started_at);
        all
    }

    /// By its id, a prefix or `last`; or the latest of a session.
    pub fn find(state: &State, name: &Name) -> Result<Option<Self>> {
        if let Some(turn) = Self::load(state, name) {
            return Ok(Some(turn));
        }
        let mut all = Self::all(state).into_iter();
        if let Some(session) = naming::session(state, name)? {
            return Ok(all.rfind(|turn| turn.is_in(state, &session)));
        }
        let newest = all.clone().next_back().map(|turn| turn.id);
        // Its session has ended.
        if let Some(turn) = all.rfind(|turn| turn.session.as_ref() == Some(name)) {
            return Ok(Some(turn));
        }
        let id = naming::expand(state, name, || Ok(newest))?;
        Ok(Self::load(state, &id))
    }

    fn is_in(&self, state: &State, session: &NamedSession) -> bool {
        match naming::turn(state, &self.id) {
            Some(turn) => NamedSession::of_turn(&turn).as_ref() == Some(session),
            None => self.session.as_ref() == Some(&session.name),
        }
    }

    /// The one that is named, or else the only one that runs.
    pub fn to_attach(state: &State, name: Option<&str>) -> Result<Self> {
        let missing = |cause: String| {
            Error::new(Code::NothingPending, cause).fix(
                "`agentnode ps` lists them; only a turn started with `--detach` can be attached to",
            )
        };
        if let Some(name) = name {
            return Detached::find(state, &Name::parse(name.trim())?)?
                .ok_or_else(|| missing(format!("there is no detached turn `{name}`")));
        }
        let mut running: Vec<_> = Detached::all(state)
            .into_iter()
            .filter(Detached::is_running)
            .collect();
        if running.len() > 1 {
            let ids = running.iter().map(|turn| turn.id.to_string());
            return Err(
                Error::new(Code::Ambiguous, "several turns are in the background")
                    .details(ids)
                    .fix("name one"),
            );
        }
        running
            .pop()
            .ok_or_else(|| missing("no turn is in the background".into()))
    }

    /// The runner's side.
    pub fn streams(&self) -> Result<Io> {
        self.open_streams().context(Code::StateFailed, || {
            format!("cannot write in `{}`", self.dir.display())
        })
    }

    fn open_streams(&self) -> io::Result<Io> {
        let has_terminal = self.terminal.is_some();
        let stdout = Output::log(self.log("stdout")?, has_terminal);
        let stderr = Output::log(self.log("stderr")?, has_terminal);
        let mut io = Io::detached(stdout, stderr);
        if has_terminal {
            io.stdin = Some(remote::make_fifo(&self.dir.join("input"))?);
        }
        let started = self.dir.join("started");
        let messages = self.log("messages")?;
        // It holds how much the runner had said by then.
        io.on_start = Some(Box::new(move || {
            let said = messages.metadata().map_or(0, |found| found.len());
            let _ = files::write_unsynced(&started, said.to_string().as_bytes());
        }));
        io.terminal = self.terminal;
        io.is_remote = true;
        Ok(io)
    }

    pub fn note_status(&self, status: u8) {
        let _ = files::write_atomically(&self.dir.join("status"), status.to_string().as_bytes());
    }

    pub fn has_started(&self) -> bool {
        self.dir.join("started").exists()
    }

    pub fn is_running(&self) -> bool {
        File::open(self.dir.join("messages")).is_ok_and(|file| file.try_lock_shared().is_err())
    }

    /// `None` while it runs, and if its runner was killed.
    pub fn status(&self) -> Option<u8> {
        fs::read_to_string(self.dir.join("status"))
            .ok()?
            .parse()
            .ok()
    }

    /// They were escaped when they were written.
    pub fn messages(&self) -> Vec<u8> {
        fs::read(self.dir.join("messages")).unwrap_or_default()
    }

    /// Those from before its command started, and the later ones.
    pub fn messages_around_start(&self) -> (Vec<u8>, Vec<u8>) {
        let mut before = self.messages();
        let said = fs::read_to_string(self.dir.join("started"))
            .ok()
            .and_then(|said| said.parse().ok());
        let after = before.split_off(said.unwrap_or(0).min(before.len()));
        (before, after)
    }

    /// Whether it is gone.
    pub fn delete(&self) -> bool {
        fs::remove_dir_all(&self.dir).is_ok()
    }
}
