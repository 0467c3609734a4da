//! Finds the changes that a user means.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::app::joining::{self, Target};
use crate::app::listing;
use crate::app::naming::{self, LAST, NamedSession, here};
use crate::app::steps::{self, Part, Purpose};
use crate::error::{Code, Error, Result};
use crate::policy::Name;
use crate::receipt::Receipt;
use crate::state::State;
use crate::text::count;
use crate::turn::join::{Changes, Client};
use crate::turn::{running, session_of};
use crate::workspace::{self, CommitLog, Pending, Review};

/// Changes, as the user has named them.
pub struct Selection {
    /// A turn, a session or a patch file. With none, it is what is pending for this directory.
    pub name: Option<String>,
    /// With none, it is all of the changes.
    pub paths: Vec<PathBuf>,
    /// With this, the changes are read from the turn's record.
    pub part: Option<Part>,
    /// Hears what the user should know of what was found.
    pub tell: fn(&str),
}

/// Changes that can be shown.
pub struct Shown {
    pub pending: Pending,
    /// A patch's changes are kept here.
    _scratch: Option<TempDir>,
    /// And a running turn's are kept by its runner.
    _lent: Option<Changes>,
}

pub struct ShownCommits {
    pub log: CommitLog,
    _scratch: TempDir,
}

impl Selection {
    /// `None` if the agent made none, or the user asked for some paths alone.
    pub fn commits(&self, state: &State, pending: &Pending) -> Result<Option<ShownCommits>> {
        if !pending.has_commits() || !self.paths.is_empty() {
            return Ok(None);
        }
        let scratch = state.temporary_dir()?;
        match CommitLog::of(pending, scratch.path()) {
            Ok(log) => Ok(log.map(|log| ShownCommits {
                log,
                _scratch: scratch,
            })),
            // Then no branch can be made of them either, and the files can still be reviewed.
            Err(error) => {
                (self.tell)(&format!("the agent's commits can't be shown: {error}"));
                Ok(None)
            }
        }
    }

    /// `None` if there is nothing to show. As with `git diff`, that is no failure.
    pub fn to_show(&self, state: &State) -> Result<Option<Shown>> {
        if let Some(part) = self.part {
            let scratch = state.temporary_dir()?;
            let pending = self.read_part(state, part, Purpose::Showing, &scratch)?;
            return Ok(pending.map(|pending| Shown {
                pending,
                _scratch: Some(scratch),
                _lent: None,
            }));
        }
        if let Some(patch) = self.patch(state) {
            let scratch = state.temporary_dir()?;
            let failure = format!(
                "`{}` can't be shown as changes to this directory",
                patch.display()
            );
            let pending = self.read_patch(patch, &failure, &scratch)?;
            return Ok(pending.map(|pending| Shown {
                pending,
                _scratch: Some(scratch),
                _lent: None,
            }));
        }
        if let Some(turn) = self.running_turn(state)? {
            let changes = self.changes_of(&turn, false)?;
            return Ok(changes.map(|(pending, lent)| Shown {
                pending,
                _scratch: None,
                _lent: Some(lent),
            }));
        }
        match self.find(state) {
            Ok(pending) => Ok(Some(Shown {
                pending,
                _scratch: None,
                _lent: None,
            })),
            Err(error) if error.code == Code::NothingPending && self.name.is_none() => {
                (self.tell)(&error.message);
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    /// `None` if it changes nothing.
    pub(super) fn read_part(
        &self,
        state: &State,
        part: Part,
        purpose: Purpose,
        scratch: &TempDir,
    ) -> Result<Option<Pending>> {
        let turn = match (&self.name, only_one_here(state)) {
            (None, Ok(pending)) => pending.turn,
            (None, Err(error)) if error.code == Code::Ambiguous => return Err(error),
            (name, _) => steps::find(state, name.as_deref())?.turn()?,
        };
        let record = steps::read(state, &turn)?;
        if let Some(dir) = record.header.directory()
            && self.name.as_deref().is_none_or(|name| name == LAST)
            && !here()?.starts_with(dir)
        {
            let cause = format!(
                "no turn has a record for this directory; turn {turn} has one for {}",
                dir.display()
            );
            return Err(
                Error::new(Code::NoRecord, cause).fix("add the id of a turn to the command")
            );
        }
        let pending = steps::changes_in(state, &record, part, purpose, scratch.path(), &mut {
            self.tell
        })?;
        if pending.is_none() {
            let what = if purpose == Purpose::Files {
                "nothing to apply"
            } else {
                "no changes"
            };
            (self.tell)(&format!("turn {turn} has {what} at step {}", part.up_to));
        }
        Ok(pending)
    }

    /// The turn that is meant, if it still runs. With no name, changes that are pending come first.
    pub(super) fn running_turn(&self, state: &State) -> Result<Option<Client>> {
        let here = || {
            let mut turns = joining::running_here(state);
            turns.retain(|turn| turn.workspace().is_some() && !turn.is_read_only());
            turns
        };
        let turn = match self.name.as_deref() {
            Some(LAST) if pending_here(state).is_ok() => None,
            Some(typed) => match joining::find(state, typed) {
                Ok(Target::Running(turn)) => Some(turn),
                _ => None,
            },
            None => match (only_one_here(state), &here()[..]) {
                // A session's running turn has these changes, and more.
                (Ok(pending), turns) => {
                    let session =
                        session_of(state, &pending).map(|record| NamedSession::of_record(&record));
                    turns
                        .iter()
                        .find(|turn| session.is_some() && NamedSession::of_turn(turn) == session)
                        .map(|turn| turn.id.clone())
                }
                (Err(error), [only]) if error.code == Code::NothingPending => Some(only.id.clone()),
                (Err(error), turns @ [_, _, ..]) if error.code == Code::NothingPending => {
                    let cause = format!("{} turns are running for this directory", turns.len());
                    return Err(Error::new(Code::Ambiguous, cause)
                        .details(turns.iter().map(|turn| turn.id.to_string()))
                        .fix("add the id of one to the command"));
                }
                _ => None,
            },
        };
        let client = turn.map(|turn| Client {
            state: state.clone(),
            turn,
            tell: self.tell,
        });
        Ok(client.filter(|client| Client::can_join(state, &client.turn)))
    }

    /// `None` if it has changed nothing so far.
    pub(super) fn changes_of(
        &self,
        turn: &Client,
        to_apply: bool,
    ) -> Result<Option<(Pending, Changes)>> {
        let changes = turn.changes(to_apply)?;
        match &changes {
            Some((pending, _)) => self.tell_if_incomplete(pending),
            None => (self.tell)(&format!("turn {} has no changes so far", turn.turn)),
        }
        Ok(changes)
    }

    /// The chosen paths' part of `pending`. From outside the workspace, paths start at its top.
    pub fn review<'a>(&self, pending: &'a Pending) -> Result<Review<'a>> {
        let start = match here() {
            Ok(here) if here.starts_with(pending.directory()) => here,
            _ => pending.directory().into(),
        };
        let paths: Vec<_> = self.paths.iter().map(|path| start.join(path)).collect();
        let mut review = Review::of(pending)?;
        review.narrow_to(&paths)?;
        Ok(review)
    }

    /// The file that was named, unless a turn or a session with pending changes has that name.
    pub(super) fn patch(&self, state: &State) -> Option<&Path> {
        let typed = self.name.as_deref()?;
        let path = Path::new(typed);
        let is_pending = || {
            Name::parse(typed.trim())
                .is_ok_and(|name| matches!(naming::pending(state, &name), Ok(Some(_))))
        };
        (path.is_file() && !is_pending()).then_some(path)
    }

    /// `None` if it changes nothing. `failure` starts the message of an error.
    pub(super) fn read_patch(
        &self,
        patch: &Path,
        failure: &str,
        scratch: &TempDir,
    ) -> Result<Option<Pending>> {
        let read = workspace::read_patch(patch, &here()?, scratch.path());
        let pending = read.map_err(|error| Error {
            message: format!("{failure}: {}", error.message),
            ..error
        })?;
        if pending.is_none() {
            (self.tell)(&format!("{} changes nothing", patch.display()));
        }
        Ok(pending)
    }

    pub(super) fn find(&self, state: &State) -> Result<Pending> {
        let pending = match &self.name {
            Some(typed) => {
                self.tell_of_crash(state, typed);
                named(state, typed)?
            }
            None => only_one_here(state)?,
        };
        self.tell_if_incomplete(&pending);
        Ok(pending)
    }

    fn tell_if_incomplete(&self, pending: &Pending) {
        if pending.left_out() > 0 {
            let files = count(pending.left_out(), "file");
            (self.tell)(&format!(
                "these changes are incomplete: {files} went past the limits or found no room on the disk"
            ));
        }
    }

    fn tell_of_crash(&self, state: &State, typed: &str) {
        if let Ok(name) = Name::parse(typed.trim())
            && let Ok(Some(session)) = naming::session(state, &name)
            && let Ok(Some(record)) = session.record(state)
            && record.is_unfinished
            && record.lock(state).is_ok()
        {
            (self.tell)(&format!(
                "the last turn of `{name}` crashed; its next turn, or `agentnode collect {name}`, gathers what that changed"
            ));
        }
    }
}

/// Those of a turn, by its id, a prefix or `last`; or a session's latest.
fn named(state: &State, typed: &str) -> Result<Pending> {
    let unknown = || {
        Error::new(
            Code::NothingPending,
            format!("there is no turn, session or patch `{typed}` with pending changes"),
        )
        .fix("`agentnode ps` lists what is pending; paths go after `--`")
    };
    let mut name = Name::parse(typed.trim()).map_err(|_| unknown())?;
    if let Some(pending) = naming::pending(state, &name)? {
        return Ok(pending);
    }
    let session = naming::session(state, &name)?;
    if session.is_none() && !Path::new(typed).is_file() {
        name = naming::expand(state, &name, || newest_here(state).map(Some))?;
        if let Some(pending) = Pending::of_turn(state, &name)? {
            return Ok(pending);
        }
    }
    let is_named = |turn: &Receipt| {
        turn.id == name || (session.is_some() && NamedSession::of_turn(turn) == session)
    };
    if let Some(turn) = running(state).into_iter().find(is_named) {
        let cause = format!("turn {} is still running", turn.id);
        return Err(Error::new(Code::NothingPending, cause)
            .fix(format!("end it first, with `agentnode stop {}`", turn.id)));
    }
    let mut error = unknown();
    if state.receipt_path(&name).exists() || session.is_some() {
        error.message = format!("`{name}` has no pending changes");
    }
    Err(error)
}

/// The changes of the nearest workspace that holds the current directory. There is at least one.
fn pending_here(state: &State) -> Result<Vec<Pending>> {
    let here = here()?;
    let (mut around, elsewhere): (Vec<_>, Vec<_>) = Pending::all(state)?
        .into_iter()
        .partition(|pending| pending.is_around(&here));
    let depth = |pending: &Pending| pending.directory().components().count();
    let Some(nearest) = around.iter().map(depth).max() else {
        let mut cause = String::from("no changes are pending for this directory");
        if let Some(latest) = elsewhere.iter().rfind(|pending| !pending.is_damaged()) {
            cause += &format!(
                "; turn {} has some for {}",
                latest.turn,
                latest.directory().display()
            );
        }
        return Err(Error::new(Code::NothingPending, cause));
    };
    around.retain(|pending| depth(pending) == nearest);
    Ok(around)
}

/// By when their turns began, since applying a part of the changes stores the rest anew.
fn newest_here(state: &State) -> Result<Name> {
    let mut around = pending_here(state)?;
    around.sort_by_cached_key(|pending| {
        let started =
            naming::turn(state, &pending.turn).and_then(|turn| turn.started_at.parse().ok());
        Reverse(started.unwrap_or(pending.created_at()))
    });
    Ok(around.swap_remove(0).turn)
}

/// Among the turns of the nearest workspace that holds the current directory.
pub fn only_one_here(state: &State) -> Result<Pending> {
    let mut around = pending_here(state)?;
    // Damaged changes were warned of, and must not stand in the way of sound ones.
    if around.iter().any(|pending| !pending.is_damaged()) {
        around.retain(|pending| !pending.is_damaged());
    }
    if around.len() > 1 {
        let cause = format!(
            "{} turns have pending changes for this directory",
            around.len()
        );
        let lines = around.iter().map(|pending| {
            let time = pending.created_at().strftime("%Y-%m-%d %H:%M:%S UTC");
            format!("{}  {time}  {}", pending.turn, listing::Work::of(pending))
        });
        return Err(Error::new(Code::Ambiguous, cause)
            .details(lines)
            .fix("add the id of one to the command, or `last` for the newest"));
    }
    Ok(around.swap_remove(0))
}
