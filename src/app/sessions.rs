//! A session keeps a workspace and a conversation. Each of its turns still gets a fresh container.

use std::ffi::OsString;
use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{grants, own_turns};
use crate::engine::{Engine, GUEST_PATH};
use crate::error::{Code, Error, Result};
use crate::policy::{self, Layer, Name, Text};
use crate::sandbox::{Control, Runner, Signal, rescue_note, spares};
use crate::state::sessions::{self, Record};
use crate::state::{State, agents};
use crate::turn::{self, Grants, Io, Recording, Request, Session, remote};
use crate::workspace::Pending;

/// Time for a turn to be killed, and for its changes to be gathered.
const ENDS_WITHIN: Duration = Duration::from_secs(600);

/// The grants of a turn in the session `name`, which they hold. A new session takes them from the
/// options.
pub async fn resolve(
    runner: &Runner,
    name: &str,
    named: Option<&str>,
    options: Layer,
    attended: bool,
) -> Result<Grants> {
    let state = &runner.state;
    let name = Name::parse(name.trim())?;
    let lock = sessions::lock(state, &name)?;
    let asked = grants::stack(state, named, options)?;
    let (mut grants, record) = match Record::load(state, &name)? {
        Some(record) => (continued(runner, &record, asked, attended).await?, record),
        None => begin(runner, name, asked, attended).await?,
    };
    grants.session = Some(Arc::new(Session::new(state, record, lock)));
    Ok(grants)
}

async fn begin(
    runner: &Runner,
    name: Name,
    asked: Layer,
    attended: bool,
) -> Result<(Grants, Record)> {
    let mut grants = grants::resolve(runner, None, asked.clone(), attended).await?;
    let others = Record::all(&runner.state).unwrap_or_default();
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
    for (name, value) in &grants.env_values {
        record
            .env_values
            .insert(name.clone(), value.to_string_lossy().into());
    }
    record.agent = grants.policy.agent.clone();
    record.engine = runner.engine.name.clone();
    record.directory = grants
        .policy
        .workspace
        .as_ref()
        .map(|dir| dir.to_string_lossy().into());
    Ok((grants, record))
}

/// A later turn can't widen what the session was granted.
async fn continued(
    runner: &Runner,
    record: &Record,
    asked: Layer,
    attended: bool,
) -> Result<Grants> {
    let runner = &runner.preferring(record.engine.as_ref());
    let name = &record.name;
    let stored = stored_policy(&runner.state, record)?;
    // A turn may name another working directory, as when the session's own is gone.
    let mut fixed = stored.clone();
    fixed.workspace.workdir = None;
    let usual = grants::resolve(runner, None, fixed, attended).await?;
    let mut grants = grants::resolve(runner, None, stored.stack(asked), attended).await?;
    let differing = policy::lasting_differences(&usual.policy, &grants.policy).join(", ");
    if !differing.is_empty() {
        let cause = format!(
            "the grants of the session `{name}` were settled when it was made, and this would change {differing}"
        );
        return Err(Error::new(Code::SessionInvalid, cause)
            .fix("leave those options out, or start another session"));
    }
    for (name, value) in &record.env_values {
        grants
            .env_values
            .entry(name.clone())
            .or_insert(OsString::from(value));
    }
    let here = std::env::current_dir()
        .and_then(|dir| dir.canonicalize())
        .unwrap_or_default();
    if let Some(dir) = &record.directory
        && !here.starts_with(dir)
    {
        grants
            .notices
            .push(format!("the session `{name}` works in {dir}"));
    }
    Ok(grants)
}

fn stored_policy(state: &State, record: &Record) -> Result<Layer> {
    let mut layer = policy::parse(&record.policy, &format!("the session `{}`", record.name))?;
    agents::resolve(state, &mut layer)?;
    Ok(layer)
}

/// Ends a session's turn, if one is running, and then the session. Returns its changes, which stay
/// pending.
pub async fn end(runner: &Runner, name: &Name) -> Result<Option<Pending>> {
    let state = &runner.state;
    for turn in turn::running(state) {
        if turn.session.as_ref() == Some(name) {
            let _ = remote::send(state, &turn.id, Control::Signal(Signal::Terminate));
        }
    }
    let lock = lock_once_idle(state, name).await?;
    let Some(record) = Record::load(state, name)? else {
        return Ok(None);
    };
    let engine = runner.preferring(record.engine.as_ref()).connect().await?;
    turn::check_not_elsewhere(&engine, &record).await?;
    let session = Arc::new(Session::new(state, record.clone(), lock));
    gather_leftovers(runner, &session).await?;
    remove(state, &engine, &record).await?;
    Ok(turn::pending_of_session(state, name)?.pop())
}

async fn lock_once_idle(state: &State, name: &Name) -> Result<File> {
    let started = Instant::now();
    loop {
        match sessions::lock(state, name) {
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
    sessions::delete(state, &record.name)
}

/// Removes a session whose record can't be read. Its pending changes stay, and `gc` takes its
/// volumes.
pub(super) fn discard_damaged(state: &State, name: &Name) -> Result<()> {
    let _lock = sessions::lock(state, name)?;
    if let Some(note) = rescue_note::stranded(state)
        .iter()
        .find(|note| note.session.as_ref() == Some(name))
    {
        let cause =
            format!("the last turn of `{name}` crashed, and its changes are only in the session");
        let fix = format!(
            "mend its `session.json` to get them, or drop them first with `agentnode discard {}`",
            note.turn
        );
        return Err(Error::new(Code::SessionInvalid, cause).fix(fix));
    }
    sessions::delete(state, name)
}

/// A turn that runs nothing of the agent's, for the changes of one whose runner died.
pub async fn gather_leftovers(runner: &Runner, session: &Arc<Session>) -> Result<()> {
    let record = session.record().clone();
    let runner = &runner.preferring(record.engine.as_ref());
    if !record.is_unfinished || !runner.connect().await?.has_session(&record.id).await? {
        return Ok(());
    }
    let stored = stored_policy(&runner.state, &record)?;
    let mut layer = Layer {
        image: stored.chosen_image().map(Text),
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
