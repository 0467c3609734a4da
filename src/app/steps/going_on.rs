//! `run --from`: what a new turn takes from an earlier one.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;

use tempfile::TempDir;

use super::{Moment, Part, Purpose, changes_in, find, is_running, read};
use crate::error::{Code, Error, Result};
use crate::policy::{self, Layer, Name};
use crate::record::Record;
use crate::state::{State, agents};
use crate::turn::{Grants, Lasting, Main, Request};
use crate::workspace::Pending;

/// It must outlast the turn, whose first changes are in its directory.
pub struct Origin {
    turn: Name,
    /// Its grants, which take the place of the project's policy.
    pub layer: Option<Layer>,
    pub directory: Option<PathBuf>,
    /// As `--engine` named it.
    pub engine: Option<String>,
    env_values: BTreeMap<String, String>,
    changes: Option<Pending>,
    /// With the name of its agent.
    conversation: Option<(String, File)>,
    wants_conversation: bool,
    pub notices: Vec<String>,
    scratch: TempDir,
}

impl Origin {
    /// `typed` is `TURN` or `TURN@N`.
    pub fn load(state: &State, typed: &str) -> Result<Self> {
        let (name, step) = match typed.split_once('@') {
            Some((name, step)) => (name, Some(Moment::parse(step)?)),
            None => (typed, None),
        };
        let turn = find(state, Some(name))?.turn()?;
        if step.is_none() && is_running(state, &turn) {
            return Err(
                Error::new(Code::SessionBusy, format!("turn {turn} is still running")).fix(
                    format!("wait for its end, or start from one of its steps: `--from {turn}@N`"),
                ),
            );
        }
        let mut origin = Self {
            turn: turn.clone(),
            layer: None,
            directory: None,
            engine: None,
            env_values: BTreeMap::new(),
            changes: None,
            conversation: None,
            wants_conversation: step.is_none(),
            notices: Vec::new(),
            scratch: state.temporary_dir()?,
        };
        let pending = Pending::of_turn(state, &turn)?.filter(|_| step.is_none());
        match (Record::read(state, &turn)?, pending) {
            (None, Some(pending)) => origin.take_pending(state, pending)?,
            (Some(record), Some(pending)) if !record.has_all_files() => {
                origin.take_all_but_files(state, &record)?;
                origin.changes = Some(pending);
            }
            _ => {
                let record = read(state, &turn)?;
                origin.take_all_but_files(state, &record)?;
                origin.take_files(state, &record, step.unwrap_or(Moment::End))?;
            }
        }
        Ok(origin)
    }

    fn take_grants(&mut self, state: &State, source: &str) -> Result<()> {
        let mut layer = policy::parse(source, &format!("the grants of turn {}", self.turn))?;
        agents::resolve(state, &mut layer)?;
        // So that another agent gets its own.
        if layer
            .agent
            .as_ref()
            .is_some_and(|agent| agent.0.image == layer.image)
        {
            layer.image = None;
        }
        self.layer = Some(layer);
        Ok(())
    }

    /// For a turn that has no record.
    fn take_pending(&mut self, state: &State, pending: Pending) -> Result<()> {
        if let Some(lasting) = pending.note::<Lasting>(Lasting::VERSION)? {
            self.take_grants(state, &lasting.policy)?;
            self.env_values = lasting.env_values;
            self.engine = lasting.engine;
        }
        self.directory = Some(pending.directory().into());
        self.changes = Some(pending);
        Ok(())
    }

    fn take_all_but_files(&mut self, state: &State, record: &Record) -> Result<()> {
        let header = &record.header;
        if let Some(source) = &header.policy {
            self.take_grants(state, source)?;
        }
        self.env_values = header.env_values.clone();
        self.engine = header.engine.clone();
        self.directory = header.directory().map(Into::into);
        if self.wants_conversation {
            self.conversation = header.agent.clone().zip(record.conversation(state)?);
        }
        Ok(())
    }

    fn take_files(&mut self, state: &State, record: &Record, up_to: Moment) -> Result<()> {
        if self.directory.is_none() && up_to == Moment::End {
            return Ok(());
        }
        let part = Part {
            up_to,
            is_alone: false,
        };
        let mut tell = |notice: &str| self.notices.push(notice.into());
        self.changes = changes_in(
            state,
            record,
            part,
            Purpose::Files,
            self.scratch.path(),
            &mut tell,
        )?;
        Ok(())
    }

    /// Returns what the user should know.
    pub fn add_to(&mut self, request: &mut Request) -> Result<Vec<String>> {
        self.check(&request.grants)?;
        for (name, value) in &self.env_values {
            let values = &mut request.grants.env_values;
            values.entry(name.clone()).or_insert(value.into());
        }
        request.on_top_of = self.changes.take();
        let agent = request.grants.agent.as_ref();
        match (self.conversation.take(), agent) {
            (Some((its, bundle)), Some(agent)) if its == agent.name => {
                request.conversation = Some(bundle);
            }
            (_, Some(agent)) if self.wants_conversation && request.main == Main::Usual => {
                self.notices.push(format!(
                    "turn {} left no conversation that {} can go on with, so this one starts afresh",
                    self.turn, agent.name
                ));
            }
            _ => {}
        }
        Ok(std::mem::take(&mut self.notices))
    }

    fn check(&self, grants: &Grants) -> Result<()> {
        if let Some(dir) = &self.directory
            && grants.policy.workspace.as_ref() != Some(dir)
        {
            return Err(Error::usage(
                format!("the files of turn {} are for {}", self.turn, dir.display()),
                "leave `--workspace` and `--no-workspace` out",
            ));
        }
        if grants
            .session
            .as_ref()
            .is_some_and(|session| session.record().turns > 0)
        {
            return Err(Error::usage(
                "that session has files and a conversation of its own",
                "give `--from` a new session, or none",
            ));
        }
        Ok(())
    }
}
