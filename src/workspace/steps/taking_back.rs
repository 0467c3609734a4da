//! Takes one turn's work out of the pending changes of its session.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use super::timeline::{END, START, Timeline, is_same};
use crate::error::{Code, Context, Error, Result};
use crate::state::State;
use crate::state::sessions::Record;
use crate::workspace::apply::merge::append;
use crate::workspace::changes::{About, Change, Collector, Side};
use crate::workspace::path::RelPath;
use crate::workspace::pending::Pending;
use crate::workspace::review::listed;
use crate::workspace::tree::Tree;

impl Timeline<'_> {
    /// Returns how many files the turn had changed. The caller holds the session.
    pub fn take_back(
        &self,
        state: &State,
        session: &Record,
        pending: Option<&Pending>,
        scratch: &Path,
    ) -> Result<usize> {
        let _lock = pending.map(Pending::lock).transpose()?;
        let mut changes = BTreeMap::new();
        if let Some(pending) = pending {
            let listed = pending.load()?.0.into_iter();
            changes.extend(listed.map(|change| (change.path.clone(), change)));
        }
        let own = self.check_still_pending(&changes)?;
        let mut earlier = Vec::new();
        for path in &own {
            changes.remove(*path);
            let versions = &self.files[*path];
            if !is_same(versions.original, versions.at(START)) {
                earlier.push((*path, [versions.original, versions.at(START)]));
            }
        }

        let failure = || format!("cannot take turn {} back", self.turn);
        let Some(pending) = pending else {
            let made = self.make_pending(state, session, &earlier, scratch);
            made.context(Code::StateFailed, failure)?;
            return Ok(own.len());
        };
        let content = pending.load()?.1;
        for (path, sides) in earlier {
            let copy = |side: &Side| append(&content, side.kind, side.content.reader(self.content));
            let [before, after] = sides.map(|side| side.map(copy).transpose());
            let change = Change {
                path: path.clone(),
                before: before.context(Code::StateFailed, failure)?,
                after: after.context(Code::StateFailed, failure)?,
            };
            changes.insert(path.clone(), change);
        }
        content.sync_data().context(Code::StateFailed, failure)?;
        if changes.is_empty() {
            pending.remove()?;
        } else {
            pending.store(&Vec::from_iter(changes.into_values()))?;
        }
        Ok(own.len())
    }

    /// Returns the paths that the turn itself changed, if each is pending as the turn left it.
    fn check_still_pending(&self, pending: &BTreeMap<RelPath, Change>) -> Result<Vec<&RelPath>> {
        let failure = || format!("cannot read `{}`", self.directory.display());
        let users = Tree::open(self.directory).context(Code::WorkspaceInvalid, failure)?;
        let mut own = Vec::new();
        let mut stuck = Vec::new();
        for path in self.own_paths() {
            let versions = &self.files[path];
            let found = versions
                .users(&users, path)
                .context(Code::WorkspaceInvalid, failure)?;
            // It was discarded, or `--protect` dropped it.
            if !pending.contains_key(path)
                && is_same(found, versions.original)
                && !is_same(versions.at(END), versions.original)
            {
                continue;
            }
            let [before, after] = match pending.get(path) {
                Some(change) => [change.before.as_ref(), change.after.as_ref()],
                None => [versions.original; 2],
            };
            if !versions.is_masked
                && is_same(before, versions.original)
                && is_same(after, versions.at(END))
            {
                own.push(path);
            } else {
                stuck.push(path);
            }
        }
        if stuck.is_empty() {
            return Ok(own);
        }
        let cause = format!(
            "turn {} can't be taken back: these have been applied or changed since, or hold a secret",
            self.turn
        );
        Err(Error::new(Code::ApplyConflict, cause)
            .details(listed(&stuck))
            .fix("`agentnode undo` takes an apply back"))
    }

    /// The turn had left nothing pending, as it took the earlier work out.
    fn make_pending(
        &self,
        state: &State,
        session: &Record,
        earlier: &[(&RelPath, [Option<&Side>; 2])],
        scratch: &Path,
    ) -> io::Result<()> {
        let mut changes = Collector::new(scratch)?;
        for (path, sides) in earlier {
            self.collect(path, *sides, &mut changes)?;
        }
        let about = About {
            session: Some(session.name.clone()),
            session_id: Some(session.id.clone()),
            agent: session.agent.clone(),
            ..About::default()
        };
        let place = Pending::place_for(state, self.turn);
        changes.finish(&place, self.directory, about).map(drop)
    }
}
