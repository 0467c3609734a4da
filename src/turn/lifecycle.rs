//! The steps of a turn, in order. Every way out leaves one receipt.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::mpsc;

use super::connect::Connected;
use super::execute::{self, Alongside, Execution, Remains};
use super::handling::Handler;
use super::io::Io;
use super::plan::Plan;
use super::prepare::SetUp;
use super::recording::{self, Recording};
use super::report::Report;
use super::request::{Handling, Request};
use super::session::Session;
use crate::blocking;
use crate::error::{Error, Result};
use crate::events::Events;
use crate::policy::{Name, Pin};
use crate::receipt::{self, Receipt, signature};
use crate::sandbox::{Control, Runner, next_stop};
use crate::state::audit;
use crate::state::lease::Lease;
use crate::terminal::Pumps;

/// Runs a turn that needs no other, or records why its `request` was refused. One with a setup step
/// or connectors goes through `app::run`, which takes these same steps.
pub async fn run(
    runner: &Runner,
    recording: Recording,
    request: Result<Request>,
    io: Io,
) -> Report {
    let mut turn = match Turn::begin(runner, recording, request.as_ref().ok()) {
        Ok(turn) => turn,
        Err(report) => return *report,
    };
    let steps = async {
        let request = turn.admit(request)?;
        let plan = turn.plan(request).await?;
        let connected = turn.connect(&plan, io).await?;
        turn.execute(&plan, connected, None, Alongside::nothing())
            .await
    };
    let done = Box::pin(steps).await;
    turn.finish(done).await
}

/// A turn that has a name, and is owed a receipt. If it is dropped, the next command files that.
pub struct Turn {
    runner: Runner,
    lease: Arc<Lease>,
    report: Report,
    events: Events,
    started: Instant,
    receipt_copy: Option<PathBuf>,
    /// Why it can't be recorded as it was asked to be.
    refusal: Option<Error>,
    remains: Remains,
}

impl Turn {
    /// Takes the turn's name. The error is the report of a turn that can't be recorded at all.
    pub fn begin(
        runner: &Runner,
        recording: Recording,
        request: Option<&Request>,
    ) -> Result<Self, Box<Report>> {
        let started = Instant::now();
        let mut runner = runner.clone();
        let mut report = Report::new(Receipt::begin(Name::random(), recording.parent));
        if let Some(request @ Request { grants, .. }) = request {
            runner = request.runner(&runner);
            report.receipt.set_grants(&grants.policy);
            report.receipt.widened = grants.widened.clone();
            report.receipt.session = grants
                .session
                .as_ref()
                .map(|session| session.record().name.clone());
            report.chatter = grants
                .agent
                .iter()
                .flat_map(|agent| agent.chatter.clone())
                .collect();
        }

        let mut refusal = None;
        let mut claimed = None;
        if let Some(id) = &recording.id {
            match claim_as(&runner, &mut report.receipt, id) {
                Ok(lease) => claimed = Some(Ok(lease)),
                Err(error) => refusal = Some(error),
            }
        }
        let claimed = claimed.unwrap_or_else(|| recording::claim(&runner.state, &report.receipt));
        let events = recording.events.of_turn(report.receipt.id.as_str());
        let lease = match claimed {
            Ok(lease) => Arc::new(lease),
            Err(error) => {
                report.add_error(error);
                events.emit(|| report.end_event());
                return Err(Box::new(report));
            }
        };

        let mut receipt_copy = recording.receipt_copy;
        if let Some(path) = &receipt_copy
            && let Err(error) = receipt::check_copy_path(path)
        {
            receipt_copy = None;
            refusal.get_or_insert(error);
        }
        let remains = Remains::default();
        Ok(Self {
            runner,
            lease,
            report,
            events,
            started,
            receipt_copy,
            refusal,
            remains,
        })
    }

    pub fn id(&self) -> &Name {
        &self.lease.turn
    }

    pub fn runner(&self) -> &Runner {
        &self.runner
    }

    /// For a turn whose engine depends on more than its request shows. It must not have connected yet.
    pub fn move_to(&mut self, runner: Runner) {
        self.runner = runner;
    }

    pub fn note_agent_image(&mut self, image: Pin) {
        self.report.receipt.agent_image = Some(image);
    }

    /// For the closing summary.
    pub fn add_notices(&mut self, notices: Vec<String>) {
        self.report.notices.extend(notices);
    }

    /// Gives the first reason to refuse the turn, if there is one.
    pub fn admit(&mut self, request: Result<Request>) -> Result<Request> {
        if let Some(refusal) = self.refusal.take() {
            return Err(refusal);
        }
        let request = request?;
        request.check()?;
        Ok(request)
    }

    /// Works out all that the turn needs. Nothing has been started yet.
    pub async fn plan(&mut self, request: Request) -> Result<Plan> {
        let state = self.runner.state.clone();
        let id = self.id().clone();
        let events = self.events.clone();
        // Planning reads the keychain and packs files, and other turns may share this thread.
        let planning = blocking::run(move || {
            let plan = Plan::new(&state, &id, request, events)?;
            // A turn that could not be recorded does not run.
            audit::check_writable(&state)?;
            signature::machine_key(&state)?;
            Ok(plan)
        });
        let mut plan = planning.await?;
        for broker in &plan.brokers {
            broker.sign_in().await?;
        }
        self.report.notices.append(&mut plan.notices);
        Ok(plan)
    }

    /// Reaches the engine, and starts to take signals.
    pub async fn connect(&self, plan: &Plan, io: Io) -> Result<Connected> {
        Connected::new(&self.runner, &self.lease.turn, plan, io).await
    }

    /// Gets a sandbox, runs the command in it, and takes the results out.
    pub async fn execute(
        &mut self,
        plan: &Plan,
        connected: Connected,
        set_up: Option<SetUp>,
        alongside: Alongside<impl Future<Output = Vec<String>>>,
    ) -> Result<()> {
        let execution = Execution {
            runner: &self.runner,
            lease: &self.lease,
            plan,
            report: &mut self.report,
        };
        self.remains = Box::pin(execute::execute(execution, connected, set_up, alongside)).await?;
        Ok(())
    }

    /// For a caller that adds to the turn after its command, and before its receipt.
    pub fn report(&mut self) -> &mut Report {
        &mut self.report
    }

    /// The turn's time doesn't count what comes after the first call of this.
    pub fn stop_the_clock(&mut self) {
        let elapsed = self.started.elapsed().as_millis() as u64;
        self.report.receipt.duration_ms.get_or_insert(elapsed);
    }

    /// Waits for the last of the output, and gives the terminal back.
    pub async fn await_output(&mut self) {
        await_output(self.remains.output.take(), &mut self.report).await;
    }

    /// For a turn that ran with no handling, as its changes were to be checked first.
    pub async fn handle(&mut self, handling: &Handling, session: Option<Arc<Session>>) {
        let mut handler = Handler {
            state: &self.runner.state,
            handling,
            session,
            report: &mut self.report,
        };
        let written = handler.write_patch().await;
        handler.report.note(written);
        let applied = handler.apply_if_asked().await;
        handler.report.note(applied);
    }

    pub fn copy_receipt_to(&mut self, path: Option<PathBuf>) {
        self.receipt_copy = path;
    }

    /// Files the receipt, lets the container go, and waits for the last of the output.
    pub async fn finish(mut self, done: Result<()>) -> Report {
        self.report.note(done);
        self.stop_the_clock();
        // If it isn't filed, as on a full disk, the lease stays, and a later command files it.
        if self.file_receipt().await {
            // This late, since the engine's work would slow the receipt down.
            if let Some((sandbox, spares)) = self.remains.idle_sandbox.take() {
                sandbox.close_in_background(&self.runner, spares).await;
            }
            self.lease.release();
        }
        let Self {
            mut report,
            events,
            remains,
            lease,
            ..
        } = self;
        drop((lease, remains.idle_sandbox));

        await_output(remains.output, &mut report).await;
        events.emit(|| report.end_event());
        report
    }

    async fn file_receipt(&mut self) -> bool {
        let state = self.runner.state.clone();
        let receipt = self.report.receipt.clone();
        let copy = self.receipt_copy.take();
        let filing = blocking::run(move || {
            let filed = receipt::file(&state, &receipt);
            let copied = match copy {
                Some(path) => receipt::write_copy(&state, &receipt, &path),
                None => Ok(()),
            };
            filed?;
            Ok(copied)
        });
        let filed = filing.await;
        tracing::debug!("recorded");
        let is_filed = filed.is_ok();
        if let Err(error) = filed.flatten() {
            self.report.errors.push(error);
        }
        is_filed
    }
}

async fn await_output(output: Option<(Pumps, mpsc::Receiver<Control>)>, report: &mut Report) {
    if let Some((mut pumps, mut controls)) = output {
        tokio::select! {
            // A late signal must not replace the status of a turn whose output is all written.
            biased;
            drained = pumps.finish() => report.errors.extend(drained.err()),
            signal = next_stop(&mut controls) => report.interrupted_by = Some(signal),
        }
    }
}

/// The receipt keeps its random id if this one can't be had.
fn claim_as(runner: &Runner, receipt: &mut Receipt, id: &str) -> Result<Lease> {
    let mut named = receipt.clone();
    named.id = Name::parse(id)?;
    let lease = recording::claim(&runner.state, &named)?;
    *receipt = named;
    Ok(lease)
}
