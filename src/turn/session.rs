//! A turn's part in its session: what the session was sent before, and what it keeps of this turn.

use std::fs::File;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::engine::Engine;
use crate::error::{Code, Error, Result};
use crate::policy::{Name, Pin, with_more_allowed};
use crate::sandbox::sent::{self, Outlasts};
use crate::state::State;
use crate::state::sessions::{self, Record};
use crate::workspace::{self, Earlier, Pending, Snapshot};

/// A session that this process holds.
pub struct Session {
    state: State,
    record: Mutex<Record>,
    _locks: Vec<File>,
    /// Called once it is stored for the first time.
    on_made: Option<Box<dyn Fn() + Send + Sync>>,
}

/// How a session's turn ended.
pub(super) struct TurnEnd {
    pub turn: Name,
    /// The snapshot, if the turn's changes, which include all earlier ones, were stored.
    pub gathered: Option<Snapshot>,
    pub lost_changes: bool,
    /// `None` if the turn ran no agent.
    pub conversation: Option<Conversation>,
    pub called_a_model: bool,
    /// The agent's exit status, unless a limit or a signal ended it.
    pub own_status: Option<u8>,
}

/// What a session's volumes are to get, in place of the work that was taken back.
pub(super) struct Rewound {
    pub pending: Option<Pending>,
    pub conversation: Option<File>,
    pub home_removals: Vec<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Conversation {
    New,
    Continued,
}

impl TurnEnd {
    fn failed_to_resume(&self, record: &Record) -> bool {
        self.conversation == Some(Conversation::Continued)
            && record.conversation_was_cut
            && !self.called_a_model
            && self.own_status.is_some_and(|status| status != 0)
    }
}

/// Ending it here would leave its volumes behind, with any changes that are still in them.
pub async fn check_not_elsewhere(engine: &Engine, record: &Record) -> Result<()> {
    match record.engine_address.as_ref().filter(|address| **address != engine.address()) {
        Some(address) if !engine.has_session(&record.id).await? => Err(Error::new(
            Code::SessionInvalid,
            format!("the session `{}` is on the engine at {address}, and this one is at {}", record.name, engine.address()),
        )
        .fix("choose that one by `--engine` or its context; if it is gone for good, `agentnode gc --unapplied` drops old sessions")),
        _ => Ok(()),
    }
}

/// Those of an ended session are not a later one's, though it may have the same name.
pub fn is_of_session(pending: &Pending, record: &Record) -> bool {
    match pending.session_id() {
        Some(id) => *id == record.id,
        None => {
            (!record.marks_changes || pending.is_damaged())
                && pending.session() == Some(&record.name)
                && pending.directory().to_str() == record.directory.as_deref()
        }
    }
}

/// Oldest first. There is more than one only after a crash.
pub fn pending_of_session(state: &State, record: &Record) -> Result<Vec<Pending>> {
    let mut all = Pending::all(state)?;
    all.retain(|pending| is_of_session(pending, record));
    Ok(all)
}

/// The session that made these changes, if it goes on.
pub fn session_of(state: &State, pending: &Pending) -> Option<Record> {
    let mut records = Record::readable(state).into_iter();
    records.find(|record| is_of_session(pending, record))
}

impl Session {
    /// `locks` has that of the record's key.
    pub fn new(state: &State, record: Record, locks: Vec<File>) -> Self {
        Self {
            state: state.clone(),
            record: Mutex::new(record),
            _locks: locks,
            on_made: None,
        }
    }

    pub fn when_made(self, tell: impl Fn() + Send + Sync + 'static) -> Self {
        Self {
            on_made: Some(Box::new(tell)),
            ..self
        }
    }

    /// `None` unless its last turn's changes were never gathered.
    pub fn unfinished(state: &State, record: &Record) -> Result<Option<Self>> {
        let lock = record.lock(state)?;
        let record = record.reload(state)?.filter(|record| record.is_unfinished);
        Ok(record.map(|record| Self::new(state, record, vec![lock])))
    }

    pub fn record(&self) -> MutexGuard<'_, Record> {
        self.record.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Its volumes would be made anew, and every file would seem deleted.
    pub(super) async fn check_volumes(&self, engine: &Engine) -> Result<()> {
        let record = self.record().clone();
        if record.turns == 0 || engine.has_session(&record.id).await? {
            self.record().engine_address = Some(engine.address());
            return Ok(());
        }
        check_not_elsewhere(engine, &record).await?;
        let name = &record.name;
        Err(Error::new(
            Code::SessionInvalid,
            format!("this engine doesn't have the volumes of the session `{name}`"),
        )
        .fix(format!("end it with `agentnode collect {name}`")))
    }

    /// After a first turn that never started.
    pub(super) async fn remove_volumes_if_unused(&self, engine: &Engine) {
        let record = self.record().clone();
        if record.turns == 0 {
            let _ = engine.remove_session(&record.id).await;
        }
    }

    pub fn earlier(&self) -> Result<Earlier> {
        let record = self.record().clone();
        let name = &record.name;
        let dir = self.state.dir(sessions::dir(&self.state, &record.key()))?;
        if record.turns == 0 || record.directory.is_none() {
            return sent::empty(&dir);
        }
        let mut earlier = sent::load(&dir).map_err(|error| {
            error.fix(format!(
                "end the session with `agentnode collect {name}`, which keeps its pending changes"
            ))
        })?;
        if let Some(pending) = pending_of_session(&self.state, &record)?.pop() {
            earlier.pending = Some(pending.paths()?);
        }
        earlier.is_unfinished = record.is_unfinished;
        earlier.branch = record.branch;
        earlier.other_branches = Vec::from_iter(record.other_branches);
        Ok(earlier)
    }

    /// `None` unless a turn has been taken back since the last one ran.
    pub(super) fn rewound(&self) -> Result<Option<Rewound>> {
        let record = self.record().clone();
        let Some(rewound) = &record.rewound else {
            return Ok(None);
        };
        let mut conversation = None;
        if let Some(turn) = &rewound.to
            && let Some(steps) = crate::record::Record::read(&self.state, turn)?
        {
            conversation = steps.conversation(&self.state)?;
        }
        self.record().has_conversation = conversation.is_some();
        Ok(Some(Rewound {
            pending: pending_of_session(&self.state, &record)?.pop(),
            conversation,
            home_removals: rewound.conversation.clone(),
        }))
    }

    fn save_contents(&self, snapshot: &Snapshot) -> Result<()> {
        sent::save(&self.dir(), snapshot, Outlasts::TheMachine)
    }

    pub(super) fn dir(&self) -> PathBuf {
        sessions::dir(&self.state, &self.record().key())
    }

    /// For its later turns too.
    pub(super) fn allow(&self, grants: &[serde_json::Value]) -> Result<()> {
        self.update(|record| record.policy = with_more_allowed(&record.policy, grants))
    }

    /// Changes the record and stores it. The lock is not held while the disk works.
    fn update(&self, change: impl FnOnce(&mut Record)) -> Result<()> {
        let mut record = {
            let mut record = self.record();
            change(&mut record);
            record.clone()
        };
        record.save(&self.state)
    }

    /// Once the files are in, and before the command can change any.
    pub(super) fn begin_turn(
        &self,
        snapshot: Option<&Snapshot>,
        setup: Option<String>,
        conversation: Option<Conversation>,
        built_image: Option<Pin>,
    ) -> Result<()> {
        if let Some(snapshot) = snapshot {
            self.save_contents(snapshot)?;
        }
        self.update(|record| {
            record.turns += 1;
            record.is_unfinished = true;
            record.has_crashed = false;
            record.rewound = None;
            record.setup = setup;
            record.built_image = built_image;
            // Noted now, in case the runner dies.
            if conversation == Some(Conversation::New) {
                record.has_conversation = true;
                record.conversation_was_cut = true;
            }
        })?;
        if let Some(tell) = &self.on_made {
            tell();
        }
        Ok(())
    }

    /// Returns what to tell the user.
    pub(super) fn end_turn(&self, end: &TurnEnd) -> Result<Option<String>> {
        if let Some(snapshot) = &end.gathered {
            self.keep_only(&end.turn, snapshot)?;
        }
        let failed_to_resume = end.failed_to_resume(&self.record());
        let never_began = end.conversation == Some(Conversation::New) && !end.called_a_model;
        self.update(|record| {
            record.is_unfinished = end.lost_changes;
            if failed_to_resume || never_began {
                record.has_conversation = false;
                record.conversation_was_cut = false;
            } else if end.called_a_model && end.own_status.is_some() {
                record.conversation_was_cut = false;
            }
            // The agent was run as a command, and its next prompt goes on from there.
            if end.conversation.is_none() && end.called_a_model && record.agent.is_some() {
                record.has_conversation = true;
            }
        })?;
        let notice = "the agent could not resume its conversation, which was cut short; the next prompt starts afresh";
        Ok(failed_to_resume.then(|| notice.into()))
    }

    pub(super) fn note_branches(&self, names: Vec<String>) -> Result<()> {
        self.update(|record| record.other_branches.extend(names))
    }

    pub fn end_rescued_turn(&self, turn: &Name, snapshot: &Snapshot) -> Result<()> {
        self.keep_only(turn, snapshot)?;
        self.update(|record| {
            record.is_unfinished = false;
            record.has_crashed = true;
        })
    }

    /// A turn's changes include all earlier ones.
    fn keep_only(&self, turn: &Name, snapshot: &Snapshot) -> Result<()> {
        self.save_contents(snapshot)?;
        let record = self.record().clone();
        for earlier in pending_of_session(&self.state, &record)?
            .iter()
            .filter(|pending| pending.turn != *turn)
        {
            // If it stays, it is only listed twice.
            let _ = workspace::discard(earlier);
        }
        Ok(())
    }
}
