//! A session keeps a workspace and a conversation. Each of its turns still gets a fresh container.

use std::ffi::OsString;
use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::naming::{self, NamedSession, SessionFor};
use super::{grants, own_turns};
use crate::engine::{Engine, GUEST_PATH};
use crate::error::{Code, Error, Result};
use crate::policy::{self, Difference, ImageChoice, Layer, Name, Policy, Text};
use crate::receipt::Widened;
use crate::sandbox::{Control, Runner, Signal, rescue_note, spares};
use crate::state::sessions::{self, Key, Record};
use crate::state::{State, agents};
use crate::turn::{self, Grants, Io, Recording, Request, Session, remote};
use crate::workspace::Pending;

/// Time for a turn to be killed, and for its changes to be gathered.
const ENDS_WITHIN: Duration = Duration::from_secs(600);

/// The grants of a turn in the session `name`, which they hold. A new session takes them from the
/// options on top of the `project`'s policy, and `tell` hears of it once it has been made.
pub async fn resolve(
    runner: &Runner,
    name: &str,
    project: Option<Layer>,
    asked: Layer,
    attended: bool,
    tell: fn(&str),
) -> Result<Grants> {
    let state = &runner.state;
    let name = Name::parse(name.trim())?;
    let if_new = grants::on_top_of(project, asked.clone());
    match naming::session_for_turn(state, &name, &if_new)? {
        SessionFor::New(session) => begin(runner, session, if_new, attended, tell).await,
        SessionFor::Existing(session) => resume(runner, &session, asked, attended).await,
    }
}

/// The grants of a later turn, which hold the session.
pub async fn resume(
    runner: &Runner,
    session: &NamedSession,
    asked: Layer,
    attended: bool,
) -> Result<Grants> {
    let state = &runner.state;
    // With no record, its first turn is just starting, or it has just been collected.
    let busy = || sessions::busy(&session.name);
    let found = session.record(state)?.ok_or_else(busy)?;
    let lock = found.lock(state)?;
    let mut record = found.reload(state)?.ok_or_else(busy)?;
    let mut grants = continued(runner, &mut record, asked, attended).await?;
    grants.session = Some(Arc::new(Session::new(state, record, vec![lock])));
    Ok(grants)
}

async fn begin(
    runner: &Runner,
    NamedSession { name, directory }: NamedSession,
    asked: Layer,
    attended: bool,
    tell: fn(&str),
) -> Result<Grants> {
    let state = &runner.state;
    let claim = sessions::claim(state, &name, directory.as_deref())?;
    let mut grants = grants::resolve(runner, None, asked.clone(), attended).await?;
    let news = format!(
        "`{name}` is a new session{}",
        mention_of_similar(state, &name)
    );
    if runner.is_dry_run {
        grants.notices.push(news.clone());
    }

    let lasting = policy::to_lasting_toml(&grants.policy, &asked);
    let mut record = Record::new(claim.key, name, lasting);
    for (name, value) in &grants.env_values {
        record
            .env_values
            .insert(name.clone(), value.to_string_lossy().into());
    }
    record.agent = grants.policy.agent.clone();
    record.engine = runner.engine.name.clone();
    record.directory = directory;
    let session = Session::new(state, record, claim.locks).when_made(move || tell(&news));
    grants.session = Some(Arc::new(session));
    Ok(grants)
}

/// In case the user meant to continue another session.
fn mention_of_similar(state: &State, name: &Name) -> String {
    let others = Record::all(state).unwrap_or_default();
    let distance = |other: &Record| strsim::damerau_levenshtein(other.name.as_str(), name.as_str());
    match others.iter().min_by_key(|other| distance(other)) {
        Some(other) if distance(other) == 0 => {
            let directory = other.directory.as_deref().unwrap_or_default();
            format!(" (there is also one of that name in {directory})")
        }
        Some(other) if distance(other) == 1 => format!(" (there is also `{}`)", other.name),
        _ => String::new(),
    }
}

/// A later turn can change the session's hosts, models, budget and limits, and nothing else. `record` gets
/// those changes, and keeps them if the turn starts.
async fn continued(
    runner: &Runner,
    record: &mut Record,
    asked: Layer,
    attended: bool,
) -> Result<Grants> {
    let runner = &runner.for_session(record);
    let name = record.name.clone();
    let stored = stored_policy(&runner.state, record)?;
    // A turn may name another working directory, as when the session's own is gone.
    let mut fixed = stored.clone();
    fixed.workspace.workdir = None;
    let usual = grants::resolve(runner, None, fixed, attended).await?;
    let mut now = stored.clone().stack(asked);
    let mut grants = grants::resolve(runner, None, now.clone(), attended).await?;
    let differences = policy::lasting_differences(&usual.policy, &grants.policy);
    let (changed, settled): (Vec<_>, Vec<_>) =
        differences.into_iter().partition(Difference::is_changeable);
    let differing = settled
        .iter()
        .map(|difference| difference.key.as_str())
        .collect::<Vec<_>>()
        .join(", ");
    if !differing.is_empty() {
        let cause = format!(
            "the grants of the session `{name}` were settled when it was made, and this would change {differing}"
        );
        return Err(Error::new(Code::SessionInvalid, cause)
            .fix("leave those options out, or start another session; only hosts, ports, models, the budget and limits can change"));
    }
    if !changed.is_empty() {
        let keys: Vec<_> = changed
            .iter()
            .map(|difference| difference.key.as_str())
            .collect();
        grants.notices.push(format!(
            "from this turn on, the session `{name}` has another {}",
            keys.join(", ")
        ));
        let mut lasting = Policy::clone(&grants.policy);
        lasting.copying.workdir = stored.workspace.workdir.map(|dir| dir.0.0);
        now.breakers = stored.breakers;
        record.policy = policy::to_lasting_toml(&lasting, &now);
        grants.widened = changed.into_iter().map(as_widened).collect();
    }
    for (name, value) in &record.env_values {
        grants
            .env_values
            .entry(name.clone())
            .or_insert(OsString::from(value));
    }
    let here = naming::here().unwrap_or_default();
    if let Some(dir) = &record.directory
        && !here.starts_with(dir)
    {
        grants
            .notices
            .push(format!("the session `{name}` works in {dir}"));
    }
    Ok(grants)
}

fn as_widened(
    Difference {
        key,
        before,
        mut after,
    }: Difference,
) -> Widened {
    if let (Some(before), Some(after)) = (before.as_array(), after.as_array_mut()) {
        after.retain(|entry| !before.contains(entry));
    }
    Widened::now(&key, after)
}

fn stored_policy(state: &State, record: &Record) -> Result<Layer> {
    let mut layer = policy::parse(&record.policy, &format!("the session `{}`", record.name))?;
    agents::resolve(state, &mut layer)?;
    Ok(layer)
}

/// Ends a session's turn, if one is running, and then the session. Returns its changes, which stay
/// pending.
pub async fn end(runner: &Runner, named: &NamedSession) -> Result<Option<Pending>> {
    let state = &runner.state;
    for turn in named.running_turns(state) {
        let _ = remote::send(state, &turn.id, Control::Signal(Signal::Terminate));
    }
    let Some(found) = record_once_started(state, named).await? else {
        return Ok(None);
    };
    let lock = lock_once_idle(state, &found).await?;
    let Some(record) = found.reload(state)? else {
        return Ok(None);
    };
    let engine = runner.for_session(&record).connect().await?;
    turn::check_not_elsewhere(&engine, &record).await?;
    let session = Arc::new(Session::new(state, record.clone(), vec![lock]));
    gather_leftovers(runner, &session).await?;
    remove(state, &engine, &record).await?;
    Ok(turn::pending_of_session(state, &record)?.pop())
}

/// A first turn that is still starting may yet store one.
async fn record_once_started(state: &State, named: &NamedSession) -> Result<Option<Record>> {
    let started = Instant::now();
    while named.record(state)?.is_none() && !named.running_turns(state).is_empty() {
        if started.elapsed() > ENDS_WITHIN {
            return Err(sessions::busy(&named.name));
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    named.record(state)
}

async fn lock_once_idle(state: &State, record: &Record) -> Result<File> {
    let started = Instant::now();
    loop {
        match record.lock(state) {
            Err(error) if error.code == Code::SessionBusy && started.elapsed() < ENDS_WITHIN => {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
            lock => return lock,
        }
    }
}

pub(super) async fn remove(state: &State, engine: &Engine, record: &Record) -> Result<()> {
    let _no_new_spare =
        spares::remove(state, engine, |spec| spec.is_for_session(&record.id)).await?;
    engine.remove_session(&record.id).await?;
    if record.policy.contains("[services.") {
        for (volume, owner) in engine.lasting_volumes().await? {
            if record.owns(&owner) {
                // If it stays, `gc` takes it.
                engine.remove_volume_if_unused(&volume).await;
            }
        }
    }
    sessions::delete(state, &record.key())
}

/// Removes a session whose record can't be read. Its pending changes stay, and `gc` takes its
/// volumes.
pub(super) fn discard_damaged(state: &State, name: &Name) -> Result<()> {
    let key = Key::plain(name);
    let _lock = sessions::lock(state, &key, name)?;
    if let Some(note) = rescue_note::stranded(state).iter().find(|note| {
        note.session
            .as_ref()
            .is_some_and(|name| key.may_be_for(name))
    }) {
        let cause =
            format!("the last turn of `{name}` crashed, and its changes are only in the session");
        let fix = format!(
            "mend its `session.json` to get them, or drop them first with `agentnode discard {}`",
            note.turn
        );
        return Err(Error::new(Code::SessionInvalid, cause).fix(fix));
    }
    sessions::delete(state, &key)
}

/// A turn that runs nothing of the agent's, for the changes of one whose runner died.
pub async fn gather_leftovers(runner: &Runner, session: &Arc<Session>) -> Result<()> {
    let record = session.record().clone();
    let runner = &runner.for_session(&record);
    if !record.is_unfinished || !runner.connect().await?.has_session(&record.id).await? {
        return Ok(());
    }
    let stored = stored_policy(&runner.state, &record)?;
    let mut layer = Layer {
        image: record
            .built_image
            .clone()
            .map(ImageChoice::Pinned)
            .or(stored.chosen_image())
            .map(Text),
        runtime: stored.runtime,
        workspace: stored.workspace,
        limits: stored.limits,
        ..Layer::default()
    };
    layer.workspace.files = None;
    layer.workspace.workdir = None;
    layer.workspace.enabled = Some(record.directory.is_some());
    // A ceiling that names an agent takes this for a step of that agent's.
    let mut grants = grants::resolve_layer(runner, layer, false, &|policy| {
        policy.agent = record.agent.clone()
    })
    .await?;
    grants.session = Some(Arc::clone(session));
    let request = Request::for_command(grants, [GUEST_PATH, "nothing"]);
    own_turns::run(runner, Recording::default(), Ok(request), Io::default())
        .await
        .as_result()
}
