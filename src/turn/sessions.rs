//! A session keeps a workspace and a conversation. Each of its turns still gets a fresh container.

use std::ffi::OsString;
use std::fs::File;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::grants::{self, Grants};
use super::sent::{self, Outlasts};
use super::{Control, Io, Recording, Request, Signal, remote};
use crate::engine::{Engine, GUEST_PATH};
use crate::error::{Code, Error, Result};
use crate::policy::{self, Layer, Name};
use crate::state::sessions::{self, Record};
use crate::state::{State, agents, policies};
use crate::workspace::{self, Earlier, Pending, Snapshot};

/// Time for a turn to be killed, and for its changes to be gathered.
const ENDS_WITHIN: Duration = Duration::from_secs(600);

/// A session that this process holds.
pub struct Session {
    state: State,
    record: Mutex<Record>,
    _lock: File,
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

/// The grants of a turn in the session `name`. A new session takes them from the options.
pub async fn settle(
    state: &State,
    name: &str,
    named: Option<&str>,
    mut options: Layer,
    attended: bool,
) -> Result<Grants> {
    let name = Name::parse(name.trim())?;
    let lock = sessions::lock(state, &name)?;
    agents::resolve(state, &mut options)?;
    let asked = named
        .map(|name| policies::load(state, name))
        .transpose()?
        .unwrap_or_default()
        .stack(options);
    let (mut grants, record) = match Record::load(state, &name)? {
        Some(record) => {
            let mut grants =
                continued(&record.on_its_engine(state), &record, asked, attended).await?;
            let here = std::env::current_dir()
                .and_then(|dir| dir.canonicalize())
                .unwrap_or_default();
            let elsewhere = record
                .directory
                .as_ref()
                .filter(|dir| !here.starts_with(dir));
            grants
                .notices
                .extend(elsewhere.map(|dir| format!("the session `{name}` works in {dir}")));
            (grants, record)
        }
        None => {
            let mut grants = grants::settle(state, None, asked.clone(), attended).await?;
            let others = Record::all(state).unwrap_or_default();
            let near = others
                .iter()
                .find(|other| strsim::damerau_levenshtein(other.name.as_str(), name.as_str()) == 1);
            let hint = near
                .map(|other| format!(" (there is also `{}`)", other.name))
                .unwrap_or_default();
            grants
                .notices
                .push(format!("`{name}` is a new session{hint}"));
            let mut record = Record::new(name, policy::to_lasting_toml(&grants.policy, &asked));
            record.env_values = grants
                .env_values
                .iter()
                .map(|(name, value)| (name.clone(), value.to_string_lossy().into()))
                .collect();
            (record.agent, record.engine) = (grants.policy.agent.clone(), state.engine.clone());
            record.directory = grants
                .policy
                .workspace
                .as_ref()
                .map(|dir| dir.to_string_lossy().into());
            (grants, record)
        }
    };
    grants.session = Some(Arc::new(Session {
        state: state.clone(),
        record: Mutex::new(record),
        _lock: lock,
    }));
    Ok(grants)
}

async fn continued(state: &State, record: &Record, asked: Layer, attended: bool) -> Result<Grants> {
    let mut settled = policy::parse(&record.policy, &format!("the session `{}`", record.name))?;
    agents::resolve(state, &mut settled)?;
    let usual = grants::settle(state, None, settled.clone(), attended).await?;
    let mut grants = grants::settle(state, None, settled.stack(asked), attended).await?;
    let differing = policy::lasting_differences(&usual.policy, &grants.policy).join(", ");
    if !differing.is_empty() {
        let name = &record.name;
        return Err(Error::new(
            Code::SessionInvalid,
            format!(
                "the grants of the session `{name}` were settled when it was made, and this would change {differing}"
            ),
        )
        .fix("leave those options out, or start another session"));
    }
    for (name, value) in &record.env_values {
        grants
            .env_values
            .entry(name.clone())
            .or_insert(OsString::from(value));
    }
    Ok(grants)
}

/// Ending it here would leave its volumes behind, with any changes that are still in them.
pub(super) async fn check_not_elsewhere(engine: &Engine, record: &Record) -> Result<()> {
    match record.engine_address.as_ref().filter(|address| **address != engine.address()) {
        Some(address) if !engine.has_session(&record.id).await? => Err(Error::new(
            Code::SessionInvalid,
            format!("the session `{}` is on the engine at {address}, and this one is at {}", record.name, engine.address()),
        )
        .fix("choose that one by `--engine` or its context; if it is gone for good, `agentnode gc --unapplied` drops old sessions")),
        _ => Ok(()),
    }
}

/// Oldest first. There is more than one only after a crash.
fn pending_of(state: &State, name: &Name) -> Result<Vec<Pending>> {
    let mut all = Pending::all(state)?;
    all.retain(|pending| pending.session() == Some(name));
    Ok(all)
}

impl Session {
    /// `None` unless its last turn's changes were never gathered.
    pub(super) fn unfinished(state: &State, name: &Name) -> Result<Option<Self>> {
        let lock = sessions::lock(state, name)?;
        let record = Record::load(state, name)?.filter(|record| record.is_unfinished);
        Ok(record.map(|record| Self {
            state: state.clone(),
            record: Mutex::new(record),
            _lock: lock,
        }))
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

    pub(super) fn earlier(&self) -> Result<Earlier> {
        let Record {
            name,
            turns,
            is_unfinished,
            directory,
            ..
        } = self.record().clone();
        let dir = self.state.dir(sessions::dir(&self.state, &name))?;
        if turns == 0 || directory.is_none() {
            return sent::empty(&dir);
        }
        let mut earlier = sent::load(&dir).map_err(|error| {
            error.fix(format!(
                "end the session with `agentnode collect {name}`, which keeps its pending changes"
            ))
        })?;
        if let Some(pending) = pending_of(&self.state, &name)?.pop() {
            earlier.pending = Some(pending.paths()?);
        }
        earlier.is_unfinished = is_unfinished;
        Ok(earlier)
    }

    fn save_contents(&self, snapshot: &Snapshot) -> Result<()> {
        let dir = sessions::dir(&self.state, &self.record().name);
        sent::save(&dir, snapshot, Outlasts::TheMachine)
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
    ) -> Result<()> {
        if let Some(snapshot) = snapshot {
            self.save_contents(snapshot)?;
        }
        self.update(|record| {
            record.turns += 1;
            record.is_unfinished = true;
            record.has_crashed = false;
            record.setup = setup;
            // Noted now, in case the runner dies.
            if conversation == Some(Conversation::New) {
                record.has_conversation = true;
                record.conversation_was_cut = true;
            }
        })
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
        })?;
        let notice = "the agent could not resume its conversation, which was cut short; the next prompt starts afresh";
        Ok(failed_to_resume.then(|| notice.into()))
    }

    pub(super) fn end_rescued_turn(&self, turn: &Name, snapshot: &Snapshot) -> Result<()> {
        self.keep_only(turn, snapshot)?;
        self.update(|record| {
            record.is_unfinished = false;
            record.has_crashed = true;
        })
    }

    /// A turn's changes include all earlier ones.
    fn keep_only(&self, turn: &Name, snapshot: &Snapshot) -> Result<()> {
        self.save_contents(snapshot)?;
        let name = self.record().name.clone();
        for earlier in pending_of(&self.state, &name)?
            .iter()
            .filter(|pending| pending.turn != *turn)
        {
            // If it stays, it is only listed twice.
            let _ = workspace::discard(earlier);
        }
        Ok(())
    }
}

/// Removes a session whose record can't be read. Its pending changes stay, and `gc` takes its volumes.
pub fn discard_damaged(state: &State, name: &Name, crashed: Option<&Name>) -> Result<()> {
    let _lock = sessions::lock(state, name)?;
    if let Some(turn) = crashed {
        let cause =
            format!("the last turn of `{name}` crashed, and its changes are only in the session");
        let fix = format!(
            "mend its `session.json` to get them, or drop them first with `agentnode discard {turn}`"
        );
        return Err(Error::new(Code::SessionInvalid, cause).fix(fix));
    }
    sessions::delete(state, name)
}

/// Ends a session's turn, if one is running, and then the session. Returns its changes, which stay pending.
pub async fn end(state: &State, name: &Name) -> Result<Option<Pending>> {
    let running = super::running(state)
        .into_iter()
        .filter(|turn| turn.session.as_ref() == Some(name));
    running.for_each(|turn| _ = remote::send(state, &turn.id, Control::Signal(Signal::Terminate)));
    let started = std::time::Instant::now();
    let lock = loop {
        match sessions::lock(state, name) {
            Err(error) if error.code == Code::SessionBusy && started.elapsed() < ENDS_WITHIN => {
                tokio::time::sleep(Duration::from_millis(50)).await
            }
            lock => break lock?,
        }
    };
    let Some(record) = Record::load(state, name)? else {
        return Ok(None);
    };
    let engine = Engine::connect(&record.on_its_engine(state)).await?;
    check_not_elsewhere(&engine, &record).await?;
    let session = Arc::new(Session {
        state: state.clone(),
        record: Mutex::new(record.clone()),
        _lock: lock,
    });
    gather_leftovers(state, &session).await?;
    remove(state, &engine, &record).await?;
    Ok(pending_of(state, name)?.pop())
}

pub(super) async fn remove(state: &State, engine: &Engine, record: &Record) -> Result<()> {
    let _no_new_spare = super::spares::remove(state, engine, |shape| {
        shape.session.as_ref() == Some(&record.id)
    })
    .await?;
    engine
        .remove_session(&record.id)
        .await
        .and_then(|()| sessions::delete(state, &record.name))
}

/// A turn that runs nothing of the agent's, for the changes of one whose runner died.
pub async fn gather_leftovers(state: &State, session: &Arc<Session>) -> Result<()> {
    let record = session.record().clone();
    let state = &record.on_its_engine(state);
    if !record.is_unfinished
        || !Engine::connect(state)
            .await?
            .has_session(&record.id)
            .await?
    {
        return Ok(());
    }
    let mut settled = policy::parse(&record.policy, &format!("the session `{}`", record.name))?;
    agents::resolve(state, &mut settled)?;
    let image = settled.chosen_image().map(policy::Text);
    let mut layer = Layer {
        image,
        runtime: settled.runtime,
        workspace: settled.workspace,
        limits: settled.limits,
        ..Layer::default()
    };
    (layer.workspace.files, layer.workspace.enabled) = (None, Some(record.directory.is_some()));
    let grants = grants::settle_layer(state, layer, false, record.agent.clone()).await?;
    let grants = Grants {
        session: Some(Arc::clone(session)),
        ..grants
    };
    let request = Request {
        grants,
        words: vec![GUEST_PATH.into(), "nothing".into()],
        ..Request::default()
    };
    super::run(state, Recording::default(), Ok(request), Io::none())
        .await
        .errors
        .into_iter()
        .next()
        .map_or(Ok(()), Err)
}
