//! Gets a turn its sandbox, and copies its files in.

use std::sync::Arc;

use super::kept_copy::KeptCopy;
use super::plan::Plan;
use super::report::Report;
use crate::blocking;
use crate::engine::{Engine, Underlay};
use crate::error::Result;
use crate::sandbox::{ContainerSpec, Placement, Runner, Sandbox, sent};
use crate::state::State;
use crate::state::lease::Lease;
use crate::wire::codec::Codec;
use crate::wire::files::FileRequest;
use crate::wire::message::{HOME, WORKSPACE};
use crate::workspace::{self, Delivery, Selection, Snapshot, Survey, set_aside};

/// What the policy's setup step made.
#[derive(Default)]
pub struct SetUp {
    /// Names the step and its inputs.
    pub key: String,
    /// Empty if the session has them already.
    pub deliveries: Vec<Delivery>,
    /// It has some of those in place, which are then not sent.
    pub underlay: Option<Underlay>,
}

pub struct Prepared {
    pub sandbox: Sandbox,
    /// What the workspace was sent, if there is one.
    pub snapshot: Option<Snapshot>,
    pub copy: Option<KeptCopy>,
}

pub async fn prepare(
    runner: &Runner,
    engine: &Engine,
    lease: &Arc<Lease>,
    plan: &Plan,
    set_up: Option<SetUp>,
    report: &mut Report,
) -> Result<Prepared> {
    let session_id = match &plan.session {
        Some(session) => Some(session.record().id.clone()),
        None => plan.contents.kept_as.clone(),
    };
    let setup_key = set_up.as_ref().map(|set_up| set_up.key.clone());
    let set_up = set_up.unwrap_or_default();
    let underlay = set_up.underlay.clone().or(plan.contents.underlay.clone());
    let spec = ContainerSpec::new(&runner.state, &plan.policy, plan.tree.clone(), session_id)?
        .over(underlay);
    let may_start = async || match &plan.session {
        Some(session) => session.check_volumes(engine).await,
        None => Ok(()),
    };
    let mut copy = KeptCopy::claim(&runner.state, engine, lease, plan, setup_key.as_ref()).await?;
    let mut placement = Placement::default();
    let acquiring = async {
        let mut sandbox =
            Sandbox::acquire(runner, engine, &spec, lease, &mut placement, may_start()).await?;
        if copy.as_ref().is_some_and(|copy| copy.was_claimed) {
            match sandbox
                .with_files("cannot look at the kept workspace", |guest| {
                    Survey::take(guest)
                })
                .await
            {
                Ok(survey) => return Ok((sandbox, survey)),
                // An earlier turn must not be able to fail this one.
                Err(error) => tracing::debug!(%error, "the turn starts with an empty one"),
            }
            sandbox.close().await.remove(runner).await?;
            sandbox =
                Sandbox::acquire(runner, engine, &spec, lease, &mut placement, may_start()).await?;
        }
        Ok((sandbox, Survey::default()))
    };
    let taking = take_snapshot(&runner.state, lease, plan, copy.clone());
    let (snapshot, acquired): (_, Result<_>) = tokio::join!(taking, acquiring);
    report.set_placement(&plan.policy, placement);
    let (mut sandbox, survey) = acquired?;
    let mut snapshot = snapshot?;
    if let Some(snapshot) = &mut snapshot {
        snapshot.plan_repairs(survey);
    }
    tracing::debug!(spare = sandbox.was_spare(), "the container is ready");

    if sandbox.was_refilled {
        report
            .notices
            .push("the package's volume was gone or had changed, so it was filled again".into());
    }
    if let Some(snapshot) = &snapshot {
        report.secrets_kept_out = snapshot
            .secrets_kept_out
            .iter()
            .map(ToString::to_string)
            .collect();
        report.notices.extend(snapshot.notices.iter().cloned());
        report.held_back = snapshot.held_back.iter().map(ToString::to_string).collect();
        report.receipt.files_sent = Some(snapshot.files_sent());
    }
    let snapshot = copy_in(&mut sandbox, plan, snapshot, set_up).await?;
    let mut snapshot = remember(runner, &sandbox, plan, report, snapshot, setup_key).await?;
    if let Some((copy, snapshot)) = copy.as_mut().zip(snapshot.as_mut()) {
        let stored_in = (!plan.policy.read_only).then(|| sandbox.rescue_dir(runner));
        copy.note(snapshot, stored_in.as_deref());
    }
    Ok(Prepared {
        sandbox,
        snapshot,
        copy,
    })
}

async fn take_snapshot(
    state: &State,
    lease: &Lease,
    plan: &Plan,
    copy: Option<KeptCopy>,
) -> Result<Option<Snapshot>> {
    let Some(selection) = Selection::of(&plan.policy, state)? else {
        return Ok(None);
    };
    let session = plan.session.clone();
    let scratch = state.scratch_dir(&lease.turn)?;
    let limit = plan.policy.limits.disk_bytes;
    let taking = blocking::run(move || {
        let earlier = match (session, copy) {
            (Some(session), _) => session.earlier()?,
            (None, Some(copy)) => copy.earlier()?,
            (None, None) => sent::empty(&scratch)?,
        };
        Snapshot::take(&selection, &scratch, limit, Some(earlier))
    });
    let snapshot = taking.await?;
    tracing::debug!("snapshot taken");
    Ok(Some(snapshot))
}

async fn copy_in(
    sandbox: &mut Sandbox,
    plan: &Plan,
    mut snapshot: Option<Snapshot>,
    set_up: SetUp,
) -> Result<Option<Snapshot>> {
    let contents = Arc::clone(&plan.contents);
    let has_files = !(set_up.deliveries.is_empty()
        && contents.deliveries.is_empty()
        && contents.home_files.is_empty());
    if snapshot.is_none() && !has_files {
        return Ok(None);
    }
    let on_top_of = plan.on_top_of.clone();
    let sending = sandbox.with_files("cannot copy the files in", move |guest| {
        for name in &contents.home_removals {
            let path = format!("{HOME}/{name}").into_bytes();
            FileRequest::Remove { path }.write_to(&mut *guest)?;
        }
        let in_place = set_up
            .underlay
            .map(|underlay| underlay.dirs)
            .unwrap_or_default();
        let mut built = Vec::new();
        for delivery in &set_up.deliveries {
            if !in_place.contains(&delivery.dir) {
                built.push(delivery);
            } else if let Some(snapshot) = snapshot.as_mut().filter(|_| delivery.dir == WORKSPACE) {
                set_aside::take_as_sent(snapshot, &delivery.bundle, &mut *guest)?;
            }
        }
        let deliveries = built.into_iter().chain(&contents.deliveries);
        workspace::send(snapshot.as_mut(), deliveries, &contents.home_files, guest)?;
        if let Some((snapshot, pending)) = snapshot.as_mut().zip(on_top_of) {
            workspace::live::put_changes(snapshot, &pending, guest)?;
        }
        Ok(snapshot)
    });
    let snapshot = sending.await?;
    tracing::debug!("files copied in");
    Ok(snapshot)
}

/// Stores what was sent, before the command can change any of it. If the runner dies, a later
/// command works the changes out from that.
async fn remember(
    runner: &Runner,
    sandbox: &Sandbox,
    plan: &Plan,
    report: &Report,
    snapshot: Option<Snapshot>,
    setup_key: Option<String>,
) -> Result<Option<Snapshot>> {
    let mut note = None;
    if snapshot.is_some() && !plan.policy.read_only {
        let receipt = &report.receipt;
        let mut made =
            sandbox.rescue_note(runner, &receipt.id, receipt.session.clone(), &plan.policy)?;
        made.prompt = plan.headline.clone();
        note = Some(made);
    }
    if note.is_none() && plan.session.is_none() {
        return Ok(snapshot);
    }
    let state = runner.state.clone();
    let session = plan.session.clone();
    let conversation = plan.conversation;
    let built_image = report
        .receipt
        .image
        .clone()
        .filter(|_| plan.policy.environment.is_some());
    let storing = blocking::run(move || {
        if let Some(session) = session {
            session.begin_turn(snapshot.as_ref(), setup_key, conversation, built_image)?;
        }
        if let (Some(note), Some(snapshot)) = (note, &snapshot) {
            note.save_with(&state, snapshot)?;
        }
        Ok(snapshot)
    });
    storing.await
}
