//! The snapshot of a running turn, which `diff`, `apply` and the user's edits take turns with.

use std::collections::BTreeSet;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use tokio::sync::Mutex;

use crate::blocking;
use crate::error::{Code, Context, Error, Result};
use crate::policy::{Granted, Name};
use crate::sandbox::sent::{self, Outlasts};
use crate::sandbox::{Handle, turn_has_ended};
use crate::state::State;
use crate::turn::plan::Plan;
use crate::turn::results::destination;
use crate::workspace::live::{Checkpoint, Watch, send_edits};
use crate::workspace::steps::{Delta, Store, Tracker};
use crate::workspace::{Counts, Selection, Snapshot, is_disk_full};

const NAMES_SHOWN: usize = 5;

#[derive(Clone)]
pub struct Workspace {
    /// Empty if the turn has no workspace, and once it has ended.
    open: Arc<Mutex<Option<Open>>>,
    has_files: bool,
    follows_edits: bool,
}

struct Open {
    state: State,
    turn: Name,
    policy: Granted,
    headline: Option<String>,
    snapshot: Snapshot,
    /// Where the snapshot is stored, for a session's next turn or for a rescue.
    stored_in: Option<PathBuf>,
    /// What `diff` last showed.
    shown: Option<Arc<Checkpoint>>,
    watch: Option<Watch>,
    /// The user's edits that were last found not to be sendable.
    held_back: BTreeSet<String>,
    /// Those that the user has been told of.
    told_of: BTreeSet<String>,
}

impl Workspace {
    pub fn new(
        state: &State,
        turn: &Name,
        plan: &Plan,
        snapshot: Option<Snapshot>,
        stored_in: Option<PathBuf>,
        follows_edits: bool,
    ) -> Self {
        let open = snapshot.map(|snapshot| Open {
            state: state.clone(),
            turn: turn.clone(),
            policy: plan.policy.clone(),
            headline: plan.headline.clone(),
            snapshot,
            stored_in,
            shown: None,
            watch: None,
            held_back: BTreeSet::new(),
            told_of: BTreeSet::new(),
        });
        Self {
            has_files: open.is_some(),
            follows_edits: follows_edits && open.is_some(),
            open: Arc::new(Mutex::new(open)),
        }
    }

    pub fn follows_edits(&self) -> bool {
        self.follows_edits
    }

    /// Waits for work that is under way. Also returns what the user should know.
    pub async fn close(self) -> (Option<Snapshot>, Option<String>) {
        match self.open.lock().await.take() {
            Some(open) => (Some(open.snapshot), held_back_notice(&open.held_back)),
            None => (None, None),
        }
    }

    async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Open) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        if !self.has_files {
            return Err(Error::new(
                Code::NothingPending,
                "the turn has no workspace, and so no changes",
            )
            .fix("take files out with `agentnode cp`"));
        }
        let mut open = Arc::clone(&self.open).lock_owned().await;
        blocking::run(move || work(open.as_mut().ok_or_else(turn_has_ended)?)).await
    }

    /// Returns what the user should know. Unless it `must_list`, it first looks whether any file has a new time.
    pub(super) async fn send_edits(&self, sandbox: &Handle, must_list: bool) -> Vec<String> {
        if !self.follows_edits {
            return Vec::new();
        }
        let sandbox = sandbox.clone();
        let sending = self.with(move |open| {
            open.send_edits(&sandbox, must_list)?;
            let is_news = !open.held_back.is_subset(&open.told_of);
            open.told_of = open.held_back.clone();
            Ok(held_back_notice(&open.held_back).filter(|_| is_news))
        });
        match sending.await {
            Ok(notice) => Vec::from_iter(notice),
            Err(error) => vec![error.message],
        }
    }

    /// For when nobody is there to be told. What goes wrong is told at the next command.
    pub(super) async fn send_edits_quietly(&self, sandbox: &Handle, must_list: bool) {
        let sandbox = sandbox.clone();
        let _ = self
            .with(move |open| open.send_edits(&sandbox, must_list))
            .await;
    }

    /// An apply gets what was last shown, if any of that is left, since the agent may have gone on since the
    /// review. Also returns whether it did.
    pub(super) async fn checkpoint(
        &self,
        sandbox: &Handle,
        to_apply: bool,
    ) -> Result<(Arc<Checkpoint>, bool)> {
        let sandbox = sandbox.clone();
        self.with(move |open| {
            if let Some(shown) = open
                .shown
                .clone()
                .filter(|shown| to_apply && shown.count_left() > 0)
            {
                return Ok((shown, true));
            }
            let checkpoint = Arc::new(open.gather(&sandbox)?);
            if !to_apply {
                open.shown = Some(Arc::clone(&checkpoint));
            }
            Ok((checkpoint, false))
        })
        .await
    }

    /// For the turn's record. This blocks.
    pub fn look(
        &self,
        sandbox: &Handle,
        tracker: &mut Tracker,
        store: &mut Store,
    ) -> io::Result<Delta> {
        let open = self.open.blocking_lock();
        let Some(open) = open.as_ref() else {
            return Ok(Delta::default());
        };
        let selection = open.selection().map_err(io::Error::other)?;
        let scratch = open.state.scratch_path(&open.turn);
        let mut attempt = |holds_still| {
            let files = sandbox
                .blocking_files(holds_still)
                .map_err(io::Error::other)?;
            tracker.look(&open.snapshot, &selection, files, &scratch, store)
        };
        // A file may grow or go between its listing and its copy.
        match attempt(false) {
            Err(error) if !is_disk_full(&error) => attempt(true),
            looked => looked,
        }
    }

    pub(super) async fn has_changes(&self, sandbox: &Handle) -> bool {
        let sandbox = sandbox.clone();
        let counted = self
            .with(move |open| Ok(open.gather(&sandbox)?.count_left()))
            .await;
        counted.is_ok_and(|count| count > 0)
    }

    pub(super) async fn note_applied(&self, checkpoint: Arc<Checkpoint>) -> Result<()> {
        self.with(move |open| {
            let applied = checkpoint.rebase(&mut open.snapshot).context(
                Code::StateFailed,
                || "the turn can't take note of the apply",
            )?;
            if applied == Counts::default() {
                return Ok(());
            }
            // Another's would bring back what this one applied.
            open.shown.take_if(|shown| !Arc::ptr_eq(shown, &checkpoint));
            open.watch = None;
            open.store()
        })
        .await
    }
}

impl Open {
    fn selection(&self) -> Result<Selection> {
        Selection::of(&self.policy, &self.state)?.ok_or_else(turn_has_ended)
    }

    fn store(&self) -> Result<()> {
        match &self.stored_in {
            Some(dir) => sent::save(dir, &self.snapshot, Outlasts::TheMachine),
            None => Ok(()),
        }
    }

    fn gather(&self, sandbox: &Handle) -> Result<Checkpoint> {
        if self.policy.read_only {
            return Err(Error::new(
                Code::NothingPending,
                "the turn's workspace is read-only, so no change comes back",
            ));
        }
        let selection = self.selection()?;
        let attempt = |holds_still| -> Result<io::Result<Checkpoint>> {
            let destination = destination(
                &self.state,
                &self.turn,
                &self.turn,
                None,
                self.headline.clone(),
                &self.policy,
            )?;
            let files = sandbox.blocking_files(holds_still)?;
            Ok(Checkpoint::take(
                &self.snapshot,
                &selection,
                files,
                &self.turn,
                destination,
            ))
        };
        // A file may grow or go between its listing and its copy.
        let gathered = match attempt(false)? {
            Err(_) => attempt(true)?,
            gathered => gathered,
        };
        gathered.context(Code::WorkspaceFailed, || "cannot gather the changes so far")
    }

    fn send_edits(&mut self, sandbox: &Handle, must_list: bool) -> Result<()> {
        if !must_list
            && self
                .watch
                .as_ref()
                .is_some_and(|watch| !watch.may_have_edits(&self.snapshot))
        {
            return Ok(());
        }
        let since = SystemTime::now();
        let selection = self.selection()?;
        let sent = send_edits(
            &mut self.snapshot,
            &selection,
            sandbox.blocking_files(false)?,
        )
        .context(Code::WorkspaceFailed, || "your latest edits were not sent")?;
        self.watch = Some(Watch::new(&self.snapshot, since));
        if sent.count > 0 {
            self.store()?;
        }
        self.held_back = BTreeSet::from_iter(sent.held_back);
        Ok(())
    }
}

fn held_back_notice(paths: &BTreeSet<String>) -> Option<String> {
    let mut names: Vec<_> = paths.iter().take(NAMES_SHOWN).cloned().collect();
    if paths.len() > NAMES_SHOWN {
        names.push(format!("{} more", paths.len() - NAMES_SHOWN));
    }
    (!names.is_empty()).then(|| {
        format!(
            "your edits were not sent, as the turn has changed these too; `apply` merges them: {}",
            names.join(", ")
        )
    })
}
