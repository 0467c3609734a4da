//! One turn, from request to receipt.

mod blocking;
pub mod doctor;
pub mod grants;
pub mod images;
pub mod packages;
mod plan;
mod receipt;
mod screen;
mod stdio;
mod supervise;
pub mod sweep;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use futures::future::OptionFuture;
use tokio::sync::mpsc;

use crate::engine::{Container, Engine, Image, Launch};
use crate::error::{Code, Context, Error, Result};
use crate::policy::{Limits, Name};
use crate::state::lease::Lease;
use crate::state::{State, audit, files};
use crate::wire::link::Link;
use crate::workspace::{self, Gathered, Pending, Snapshot};
use plan::Plan;
pub use plan::{Extras, Request};
pub use receipt::{Kind, Limit, Receipt, record_review};
pub use stdio::{Handover, Io, Output, terminal_size};
use supervise::Session;

/// The exit status for a refusal, or a failure of agentnode or the engine.
pub const OUR_FAILURE: u8 = 125;
const LIMIT_REACHED: u8 = 124;
/// A failure to write the output belongs in the receipt, but a slow reader must not hold that up.
const OUTPUT_SETTLES_WITHIN: Duration = Duration::from_millis(250);

/// What reaches a turn from outside while it runs.
#[derive(Clone, Copy, Debug)]
pub enum Control {
    Signal(Signal),
    Resize((u16, u16)),
    Kill,
}

/// With Linux's numbers, whatever the host's are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    Hangup = 1,
    Interrupt = 2,
    Quit = 3,
    User1 = 10,
    User2 = 12,
    Terminate = 15,
}

/// How the turn is recorded. This is settled first, so that even a refusal gets its receipt.
#[derive(Clone, Default)]
pub struct Recording {
    pub id: Option<String>,
    pub receipt_copy: Option<PathBuf>,
    /// The turn that called for this one.
    pub parent: Option<Name>,
}

impl Recording {
    /// For a caller that uses the id before the turn does.
    pub fn check(&self, state: &State) -> Result<()> {
        let id = self.id.as_deref().map(Name::parse).transpose()?;
        id.filter(|id| state.receipt_path(id).exists()).map_or(Ok(()), |id| Err(name_taken(&id)))?;
        self.receipt_copy.as_deref().map_or(Ok(()), receipt::check_copy_path)
    }
}

fn name_taken(id: &Name) -> Error {
    Error::usage(format!("there is already a turn named `{id}`"), "choose another `--id`, or leave it out")
}

pub struct Report {
    pub receipt: Receipt,
    pub errors: Vec<Error>,
    pub secrets_kept_out: Vec<String>,
    pub notices: Vec<String>,
    pub gathered: Gathered,
    interrupted_by: Option<Signal>,
}

impl Report {
    pub fn exit_status(&self) -> u8 {
        let outcome = &self.receipt.outcome;
        let is_ours = |error: &Error| !matches!(error.code, Code::CommandNotFound | Code::CommandNotExecutable);
        match (self.interrupted_by, outcome.exit_code) {
            (Some(signal), _) => 128 + signal as u8,
            _ if outcome.kind == Kind::Limit => LIMIT_REACHED,
            (None, Some(status)) if !self.errors.iter().any(is_ours) => status,
            _ => OUR_FAILURE,
        }
    }

    fn note<T>(&mut self, result: Result<T>) -> Option<T> {
        result
            .map_err(|error| {
                self.receipt.outcome.note(error.code);
                self.errors.push(error);
            })
            .ok()
    }
}

/// Runs a turn, or records why its `request` was refused. Every way out leaves one receipt.
pub async fn run(state: &State, recording: Recording, request: Result<Request>, io: Io) -> Report {
    let started = Instant::now();
    sweep::abandoned_turns(state).await;
    let receipt = Receipt::begin(request.as_ref().ok().map(|request| &request.grants.policy), recording.parent);
    let mut report = Report {
        receipt,
        errors: Vec::new(),
        secrets_kept_out: Vec::new(),
        notices: Vec::new(),
        gathered: Gathered::default(),
        interrupted_by: None,
    };
    let named = recording.id.map(|id| Name::parse(&id).and_then(|id| claim(state, &mut report.receipt, id)));
    let (lease, refusal) = match named {
        Some(Ok(lease)) => (Ok(lease), None),
        other => (claim(state, &mut report.receipt, Name::random()), other.and_then(Result::err)),
    };
    let Some(lease) = report.note(lease) else { return report };
    let copy_checked = recording.receipt_copy.as_deref().map(receipt::check_copy_path).transpose();
    let copy = copy_checked.as_ref().ok().and(recording.receipt_copy);
    let plan = refusal
        .map_or(Ok(()), Err)
        .and(copy_checked)
        .and(request)
        .and_then(|request| Plan::new(state, &lease.turn, request));

    let (mut draining, mut cleaned_up) = (None, true);
    if let Some(plan) = report.note(plan.and_then(|plan| audit::check_writable(state).map(|()| plan))) {
        let mut turn = Turn { state, lease: &lease, plan: &plan, report: &mut report, cleaned_up: true };
        draining = turn.carry_out(io).await;
        cleaned_up = turn.cleaned_up;
    }
    report.receipt.duration_ms = Some(started.elapsed().as_millis() as u64);
    let recorded = receipt::record(state, &report.receipt, copy.as_deref());
    report.errors.extend(recorded.err());
    if cleaned_up {
        sweep::release(state, lease);
    }
    // The container is gone and the receipt written, however slowly the output is read.
    if let Some((mut pumps, mut controls)) = draining {
        tokio::select! {
            // A late signal must not replace the status of a turn whose output is all written.
            biased;
            drained = pumps.finish() => report.errors.extend(drained.err()),
            signal = next_stop(&mut controls) => report.interrupted_by = Some(signal),
        }
    }
    report
}

fn claim(state: &State, receipt: &mut Receipt, id: Name) -> Result<Lease> {
    receipt.id = id;
    let lease = Lease::take(state, &receipt.id, &files::pretty_json(&receipt.if_runner_dies()))?;
    match lease {
        Some(lease) if !state.receipt_path(&receipt.id).exists() => Ok(lease),
        taken => {
            taken.into_iter().for_each(Lease::release);
            Err(name_taken(&receipt.id))
        }
    }
}

/// The next signal that asks for an end.
async fn next_stop(controls: &mut mpsc::Receiver<Control>) -> Signal {
    loop {
        match controls.recv().await {
            Some(Control::Signal(Signal::User1 | Signal::User2) | Control::Resize(_)) => {}
            Some(Control::Signal(signal)) => return signal,
            Some(Control::Kill) => return Signal::Terminate,
            None => std::future::pending().await,
        }
    }
}

struct Turn<'a> {
    state: &'a State,
    lease: &'a Lease,
    plan: &'a Plan,
    report: &'a mut Report,
    /// False while the engine may hold something of this turn's.
    cleaned_up: bool,
}

impl Turn<'_> {
    /// Returns the pumps that may still be writing the command's output.
    async fn carry_out(&mut self, mut io: Io) -> Option<(stdio::Pumps, mpsc::Receiver<Control>)> {
        let engine = self.report.note(Engine::connect(self.state))?;
        let mut controls = io.take_controls();
        let prepared = tokio::select! {
            prepared = self.prepare(&engine) => prepared,
            signal = next_stop(&mut controls) => {
                self.report.interrupted_by = Some(signal);
                Err(Error::new(Code::Interrupted, "interrupted before the command started"))
            }
        };
        let Some((container, mut session)) = self.report.note(prepared) else {
            if self.report.interrupted_by.is_some() && !self.cleaned_up {
                sweep::let_requests_land(self.lease).await;
            }
            self.cleaned_up = self.cleaned_up || engine.clean_up(&self.lease.turn).await.is_ok();
            return None;
        };

        let strays = sweep::stray_containers(self.state, &engine);
        let mut asked_to_stop = false;
        let ran = async {
            let (pumps, ended) = session.run(self.plan, io, &mut controls).await;
            self.report.receipt.model = self.plan.governor.close().await;
            self.report.receipt.egress = self.plan.egress.record();
            if let Some(ended) = self.report.note(ended) {
                self.report.receipt.end(&ended);
                asked_to_stop = ended.asked_to_stop;
                self.report.note(ended.not_started.map_or(Ok(()), Err));
                if !self.plan.policy.read_only {
                    self.collect_changes(&mut session).await;
                }
                if ended.status == 0 && !self.plan.extras.collections.is_empty() {
                    let collected = session.collect(self.plan).await;
                    self.report.note(collected);
                }
            }
            pumps
        };
        let (mut pumps, ()) = tokio::join!(ran, strays);
        session.close().await;
        self.cleaned_up = self.report.note(engine.remove_container(&container).await).is_some();
        if let Some(pumps) = &mut pumps
            && let Ok(written) = tokio::time::timeout(OUTPUT_SETTLES_WITHIN, pumps.finish()).await
        {
            self.report.note(written);
        }
        if self.plan.apply && self.report.exit_status() == 0 {
            let applied = self.apply(asked_to_stop);
            self.report.note(applied);
        }
        Some((pumps?, controls))
    }

    /// Starts the container and copies the workspace in. Returns the container's id too.
    async fn prepare(&mut self, engine: &Engine) -> Result<(String, Session)> {
        let (plan, receipt) = (self.plan, &mut self.report.receipt);
        let (info, image) = tokio::join!(
            engine.info(),
            tokio::time::timeout(images::ANSWER_WITHIN, images::find(self.state, engine, &plan.image))
        );
        let info = info?;
        receipt.engine = Some(format!("docker {}", info.version));
        info.check_all()?;
        let (pin, image) = image.context(Code::EngineFailed, || "the engine did not describe the image")??;
        (receipt.image, receipt.image_id) = (Some(pin), Some(image.id.clone()));
        crate::engine::has_guest_for(self.state, &info.architecture)?;
        let mut policy = plan.policy.clone();
        policy.limits.cpus = policy.limits.cpus.min(info.cpus.into());
        receipt.grant(&policy);

        self.cleaned_up = false;
        let (started, snapshot) =
            tokio::join!(self.start(engine, &image, &policy.limits, &info.architecture), self.snapshot());
        let ((id, mut session, was_refilled), snapshot) = (started?, snapshot?);
        self.report.notices.extend(
            was_refilled.then(|| "the package's volume was gone or had changed, so it was filled again".into()),
        );
        self.report.secrets_kept_out =
            snapshot.iter().flat_map(|it| &it.secrets_kept_out).map(ToString::to_string).collect();
        session.copy_in(snapshot, plan).await.map(|()| (id, session))
    }

    /// A volume that no longer holds the turn's tree is filled again, once. The flag tells of that.
    async fn start(
        &self,
        engine: &Engine,
        image: &Image,
        limits: &Limits,
        architecture: &str,
    ) -> Result<(String, Session, bool)> {
        let (tree, mut spoiled) = (self.plan.extras.tree.as_ref(), None);
        loop {
            let mut copy =
                OptionFuture::from(tree.map(|tree| engine.copy_of(tree, spoiled.as_ref(), self.lease, image)))
                    .await
                    .transpose()?;
            let launch = Launch { lease: self.lease, image, limits, architecture, tree: tree.zip(copy.as_ref()) };
            let Container { id, incoming, outgoing } = engine.launch(&launch).await?;
            let (session, saw) = Session::greet(Link::open(incoming, outgoing), tree.is_some()).await?;
            if tree.zip(copy.as_mut()).map_or(Ok(true), |(tree, copy)| engine.is_intact(tree, copy, saw))? {
                return Ok((id, session, spoiled.is_some()));
            }
            session.close().await;
            engine.remove_container(&id).await?;
            if std::mem::replace(&mut spoiled, copy).is_some() {
                return Err(Error::new(Code::EngineFailed, "the engine's volume doesn't hold what was put there"));
            }
        }
    }

    async fn snapshot(&self) -> Result<Option<Snapshot>> {
        let Some(root) = self.plan.policy.workspace.clone() else { return Ok(None) };
        let (state, scratch) = (self.state.clone(), sweep::scratch_dir(self.state, &self.lease.turn)?);
        let limit = self.plan.policy.limits.disk_bytes;
        blocking::run(move || Snapshot::take(&root, state.root(), &scratch, limit)).await.map(Some)
    }

    async fn collect_changes(&mut self, session: &mut Session) {
        let gathered = session.gather(self.state, &self.lease.turn, self.plan.policy.limits.disk_bytes).await;
        if let Some(gathered) = self.report.note(gathered) {
            self.report.receipt.changes.counts = gathered.counts;
            self.report.gathered = gathered;
        }
    }

    fn apply(&mut self, asked_to_stop: bool) -> Result<()> {
        let turn = &self.lease.turn;
        if asked_to_stop {
            return Err(Error::new(Code::Interrupted, "nothing was applied, since the turn was interrupted")
                .fix(format!("review what it had done with `agentnode diff {turn}`")));
        }
        if self.report.gathered.over_limit.count > 0 {
            return Err(Error::new(Code::ApplyFailed, "nothing was applied, since some changes were left out")
                .fix(format!("review the rest with `agentnode diff {turn}`")));
        }
        if let Some(pending) = Pending::of_turn(self.state, turn)? {
            workspace::apply(&pending)?;
            self.report.receipt.changes.applied = true;
        }
        Ok(())
    }
}
