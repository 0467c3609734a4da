//! Takes back an apply or a discard.
//!
//! All that can refuse comes first. Then the files, the references and the pending changes are put
//! back, in that order, and the record goes last. So an undo that is killed can be run again.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::path::Path;

use super::apply::merge::Merger;
use super::apply::{Plan, Survey, Written, undo_in, write};
use super::applying::with_lease;
use super::changes::{CONTENT, Change, INDEX};
use super::moved_ref::{self, MovedRef};
use super::path::RelPath;
use super::pending::Pending;
use super::review::listed;
use super::tree::Tree;
use super::undo_stack::{Entry, Record, link_tree};
use crate::error::{Code, Context, Error, Result};
use crate::state::{State, files, sessions};
use crate::text;

const FAILED_FIX: &str = "your files are as they were; mend that, and undo again";

pub struct Undone {
    /// How many files were put back.
    pub files: usize,
    /// Those that the user has edited since, and whose edits stay.
    pub merged: Vec<RelPath>,
    pub refs: Vec<MovedRef>,
    /// `None` for a patch, which was never pending.
    pub pending: Option<Pending>,
    /// Whether they were a session's, which has gone on or ended since.
    pub has_left_session: bool,
}

/// The caller holds the workspace's lock.
pub fn undo(state: &State, entry: &Entry, record: &Record) -> Result<Undone> {
    let mut has_left_session = false;
    let mut _session_lock = None;
    if let Some(then) = &record.session {
        has_left_session = true;
        let mut all = sessions::Record::readable(state).into_iter();
        if let Some(session) = all.find(|session| session.id == then.id) {
            // A running turn would replace the pending changes when it ends.
            _session_lock = Some(session.lock(state)?);
            let now = session.reload(state)?;
            has_left_session = now.is_none_or(|now| now.turns != then.turns);
        }
    }
    with_lease(state, &record.turn, record.directory(), |scratch| {
        let undoing = Undoing {
            state,
            entry,
            record,
            scratch,
            has_left_session,
        };
        undoing.run()
    })
}

struct Undoing<'a> {
    state: &'a State,
    entry: &'a Entry,
    record: &'a Record,
    scratch: &'a Path,
    has_left_session: bool,
}

impl Undoing<'_> {
    fn failure(&self) -> String {
        format!("cannot undo in `{}`", self.record.directory().display())
    }

    fn run(&self) -> Result<Undone> {
        let record = self.record;
        let root = record.directory();
        let step = || self.failure();
        files::create_private_dir(self.scratch).context(Code::StateFailed, step)?;
        let current = Pending::of_turn(self.state, &record.turn)?;
        let _lock = match &current {
            Some(pending) => Some(pending.lock()?),
            None => None,
        };
        undo_in(root, &record.turn)?;
        let refs = moved_ref::still_to_move_back(root, &record.effects.refs)?;
        let restored = self.scratch.join("pending");
        if record.patch.is_none() {
            self.prepare_pending(&restored, current.as_ref())?;
        }

        let plan = self.put_files_back(&record.effects.files)?;
        moved_ref::move_back(root, &refs, self.scratch).context(Code::ApplyFailed, step)?;
        let mut pending = None;
        if record.patch.is_none() {
            let place = Pending::place_for(self.state, &record.turn);
            move_into_place(&restored, &place).context(Code::StateFailed, step)?;
            pending = Pending::of_turn(self.state, &record.turn)?;
        }
        self.entry.remove().context(Code::StateFailed, step)?;
        Ok(Undone {
            files: plan.due.len(),
            merged: plan.merged,
            refs,
            pending,
            has_left_session: self.has_left_session,
        })
    }

    /// Makes the changes that are to be pending again, in `dir`.
    fn prepare_pending(&self, dir: &Path, current: Option<&Pending>) -> Result<()> {
        link_tree(&self.entry.pending_dir(), dir).context(Code::StateFailed, || self.failure())?;
        // Changes that were damaged when they were discarded come back as they were.
        let Ok(Some(mut restored)) = Pending::at(dir.into(), &self.record.turn) else {
            return Ok(());
        };
        let Ok((mut changes, _)) = restored.load() else {
            return Ok(());
        };
        if self.has_left_session {
            restored.leave_session(&changes)?;
        }
        // What the action left pending may have gone since, as to its session's next turn.
        let mut gone: HashSet<_> = self.record.left.iter().collect();
        if let Some(current) = current {
            for path in &current.paths()? {
                gone.remove(path);
            }
        }
        for change in &self.record.effects.files.changes {
            gone.remove(&change.path);
        }
        let all = changes.len();
        changes.retain(|change| gone.contains(&change.path));
        if (1..all).contains(&changes.len()) {
            restored.remove_changes(&changes)?;
        }
        Ok(())
    }

    fn put_files_back(&self, written: &Written) -> Result<Plan> {
        if written.changes.is_empty() {
            return Ok(Plan::default());
        }
        let root = self.record.directory();
        let step = || self.failure();
        let failed = |error: Error| error.fix(FAILED_FIX);
        let tree = Tree::open(root)
            .context(Code::ApplyFailed, step)
            .map_err(failed)?;
        let content = File::options()
            .read(true)
            .write(true)
            .open(self.entry.pending_dir().join(CONTENT))
            .context(Code::StateFailed, step)?;
        let plan = self
            .plan(&tree, written, &content)
            .context(Code::ApplyFailed, step)
            .map_err(failed)?;
        if !plan.conflicts.is_empty() {
            return Err(conflict(&plan.conflicts));
        }
        let mut permissions = written.permissions.clone();
        permissions.forget_existing_directories(&tree);
        let turn = &self.record.turn;
        write(&tree, turn, &plan.due, &content, &permissions)
            .map_err(|failure| failure.into_error(&self.failure(), FAILED_FIX))?;
        permissions.restore_directories(&tree);
        Ok(plan)
    }

    fn plan(&self, tree: &Tree, written: &Written, content: &File) -> io::Result<Plan> {
        let reversed: Vec<_> = written.changes.iter().map(reversed).collect();
        let survey = Survey::of(tree, &reversed)?;
        for change in &survey.edited {
            change.check(content)?;
        }
        let merger = Merger {
            content,
            scratch: self.scratch,
            markers: None,
        };
        survey.merge(tree, &merger)
    }
}

fn reversed(change: &Change) -> Change {
    Change {
        path: change.path.clone(),
        before: change.after.clone(),
        after: change.before.clone(),
    }
}

fn conflict(paths: &[RelPath]) -> Error {
    let files = text::count(paths.len(), "file");
    let cause = format!("nothing was undone: it would overwrite your later edits in {files}");
    Error::new(Code::ApplyConflict, cause)
        .details(listed(&Vec::from_iter(paths)))
        .fix("take those edits back or set them aside, and run `agentnode undo` again")
}

/// Replaces what is at `place`, which may be the rest of the same changes. The index comes last,
/// so what is pending is whole at every moment.
fn move_into_place(restored: &Path, place: &Path) -> io::Result<()> {
    files::create_private_dir(place)?;
    let mut names = Vec::new();
    for entry in restored.read_dir()? {
        names.push(entry?.file_name());
    }
    names.sort_by_key(|name| name == INDEX);
    for name in &names {
        if place.join(name).is_dir() {
            fs::remove_dir_all(place.join(name))?;
        }
        fs::rename(restored.join(name), place.join(name))?;
    }
    for entry in place.read_dir()? {
        let entry = entry?;
        if names.contains(&entry.file_name()) {
            continue;
        }
        if entry.file_type()?.is_dir() {
            fs::remove_dir_all(entry.path())?;
        } else {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}
