//! The part of a turn for which it has a sandbox.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use tokio::sync::{broadcast, mpsc};
use tokio_util::sync::CancellationToken;

use super::connect::Connected;
use super::handling::Handler;
use super::io::{Handover, Io};
use super::join::{Joiners, Live, Workspace};
use super::plan::Plan;
use super::prepare::{self, Prepared, SetUp};
use super::report::Report;
use super::results::Results;
use super::session::TurnEnd;
use super::steps::Steps;
use crate::blocking;
use crate::broker::Stop;
use crate::engine::Engine;
use crate::error::{Code, Error, Result};
use crate::events::Event;
use crate::receipt::{Limit, Published};
use crate::sandbox::{
    Control, Exit, Runner, Sandbox, Spawned, Supervision, TerminalUse, next_stop, strays,
};
use crate::state::lease::Lease;
use crate::terminal::{Output, Pumps};
use crate::wire::link::Stream;
use crate::workspace::Snapshot;

/// A failure to write the output belongs in the receipt, but a slow reader must not hold that up.
const OUTPUT_WRITTEN_WITHIN: Duration = Duration::from_millis(250);

/// Work of the caller's that goes on while the command runs, as connectors' calls do.
pub struct Alongside<W> {
    /// Ends once `command_ended` is cancelled, and gives what to tell the user.
    pub work: W,
    pub command_ended: CancellationToken,
}

/// What is still to be done once the receipt is filed.
#[derive(Default)]
pub struct Remains {
    /// One in which nothing runs any more, and how many spares to start after it.
    pub idle_sandbox: Option<(Sandbox, usize)>,
    /// Output that may still be on its way, and the signals that end the wait for it.
    pub output: Option<(Pumps, mpsc::Receiver<Control>)>,
}

pub struct Execution<'a> {
    pub runner: &'a Runner,
    pub lease: &'a Arc<Lease>,
    pub plan: &'a Plan,
    pub report: &'a mut Report,
}

impl Alongside<std::future::Ready<Vec<String>>> {
    pub fn nothing() -> Self {
        Self {
            work: std::future::ready(Vec::new()),
            command_ended: CancellationToken::new(),
        }
    }
}

/// An error means that the command was never started. Later ones go into the report, since the
/// steps after them must still be taken.
pub async fn execute(
    mut turn: Execution<'_>,
    connected: Connected,
    set_up: Option<SetUp>,
    alongside: Alongside<impl Future<Output = Vec<String>>>,
) -> Result<Remains> {
    let Connected {
        engine,
        io,
        mut controls,
        joiners,
    } = connected;
    let Prepared {
        mut sandbox,
        snapshot,
        copy,
    } = turn
        .prepare_unless_stopped(&engine, set_up, &mut controls)
        .await?;
    let mut spares = turn.plan.removal.spares_on(&engine);
    let has_helper = spares.is_some() && engine.capabilities().removes_slowly;

    let runner = turn.runner;
    let removing_strays = async {
        // Otherwise the background process does this.
        if !has_helper {
            strays::remove(&runner.state, &engine).await;
        }
    };
    let working = async {
        let workspace = turn.open_workspace(&sandbox, snapshot, &io);
        let steps = Steps::follow(runner, turn.plan, turn.report, sandbox.handle(), &workspace);
        let (pumps, exit) = turn
            .run_command(
                &mut sandbox,
                io,
                &mut controls,
                alongside,
                joiners,
                &workspace,
            )
            .await;
        if let Some(steps) = steps {
            steps.finish(exit.is_some(), turn.report).await;
        }
        let (snapshot, notice) = workspace.close().await;
        turn.report.notices.extend(notice);
        let has_exited = exit.is_some();
        turn.take_results(&mut sandbox, snapshot, exit).await;
        (pumps, has_exited)
    };
    let ((mut pumps, has_exited), ()) = tokio::join!(working, removing_strays);
    if let Some(copy) = copy.filter(|_| has_exited && !turn.report.lost_changes)
        && copy.keep(&engine, &sandbox.handle())
    {
        // The next turn there takes the copy, which a spare can't.
        spares = spares.map(|_| 0);
    }
    let written = turn.handler().write_patch().await;
    turn.report.note(written);

    let mut remains = Remains::default();
    match spares {
        // Only once the guest has said that no process of the command is left.
        Some(spares) if turn.report.has_result() => {
            remains.idle_sandbox = Some((sandbox, spares));
        }
        _ => turn.remove(sandbox).await,
    }
    if let Some(pumps) = &mut pumps
        && let Ok(written) = tokio::time::timeout(OUTPUT_WRITTEN_WITHIN, pumps.finish()).await
    {
        turn.report.note(written);
    }
    let applied = turn.handler().apply_if_asked().await;
    turn.report.note(applied);
    remains.output = pumps.map(|pumps| (pumps, controls));
    Ok(remains)
}

impl Execution<'_> {
    fn results(&mut self) -> Results<'_> {
        Results {
            state: &self.runner.state,
            plan: self.plan,
            report: self.report,
            engine: self.runner.engine.name.as_ref(),
        }
    }

    fn handler(&mut self) -> Handler<'_> {
        Handler {
            state: &self.runner.state,
            handling: &self.plan.handling,
            session: self.plan.session.clone(),
            report: self.report,
        }
    }

    async fn prepare_unless_stopped(
        &mut self,
        engine: &Engine,
        set_up: Option<SetUp>,
        controls: &mut mpsc::Receiver<Control>,
    ) -> Result<Prepared> {
        let preparing = prepare::prepare(
            self.runner,
            engine,
            self.lease,
            self.plan,
            set_up,
            self.report,
        );
        let prepared = tokio::select! {
            prepared = preparing => prepared,
            signal = next_stop(controls) => {
                self.report.interrupted_by = Some(signal);
                Err(Error::new(Code::Interrupted, "interrupted before the command started"))
            }
        };
        if prepared.is_err() {
            Sandbox::abandon(engine, self.lease, self.report.interrupted_by.is_some()).await;
            if let Some(session) = &self.plan.session {
                session.remove_volumes_if_unused(engine).await;
            }
        }
        prepared
    }

    fn open_workspace(&self, sandbox: &Sandbox, snapshot: Option<Snapshot>, io: &Io) -> Workspace {
        let plan = self.plan;
        let stored_in = match &plan.session {
            Some(session) => Some(session.dir()),
            None if plan.policy.read_only => None,
            None => Some(sandbox.rescue_dir(self.runner)),
        };
        // A turn that works on one prompt keeps the files that it was given.
        let follows_edits = plan.is_idle() || (plan.awaits_prompts && io.terminal.is_some());
        Workspace::new(
            &self.runner.state,
            &self.report.receipt.id,
            plan,
            snapshot,
            stored_in,
            follows_edits,
        )
    }

    /// The pumps are returned even after an error, since output that arrived is still owed.
    async fn run_command(
        &mut self,
        sandbox: &mut Sandbox,
        io: Io,
        controls: &mut mpsc::Receiver<Control>,
        alongside: Alongside<impl Future<Output = Vec<String>>>,
        Joiners { listener, ports }: Joiners,
        workspace: &Workspace,
    ) -> (Option<Pumps>, Option<Exit>) {
        let plan = self.plan;
        let mut pumps = None;
        let mut not_started = None;
        let published = ports.record();
        let news = io
            .shows_news
            .then(|| (io.stderr.again(), plan.news.subscribe()));
        let live = Live::new(&self.runner.state, plan, sandbox.handle(), workspace, ports);
        let running = async {
            let _on_any_end = alongside.command_ended.drop_guard();
            let terminal = TerminalUse {
                size: io.terminal,
                has_stderr: io.stderr.is_terminal(),
            };
            match sandbox
                .spawn(&plan.command, terminal, &plan.services)
                .await?
            {
                Spawned::Started(streams) => {
                    for Published {
                        port, host_port, ..
                    } in published
                    {
                        io.stderr.note(&format!(
                            "port {port} is published at 127.0.0.1:{host_port}"
                        ));
                    }
                    pumps = Some(attach(plan, io, sandbox, streams));
                    let supervising = async {
                        let exit = supervise(plan, sandbox, controls).await;
                        live.end(exit.as_ref().ok().and_then(|exit| exit.limit));
                        exit
                    };
                    let serving =
                        async { tokio::join!(supervising, Box::pin(live.serve(listener))).0 };
                    tokio::select! {
                        exit = serving => exit,
                        never = tell_of_news(news) => never,
                    }
                }
                Spawned::NotStarted { status, cause } => {
                    not_started = Some(cause);
                    Ok(Exit {
                        status,
                        ..Exit::default()
                    })
                }
            }
        };
        let (exit, notices) = tokio::join!(running, alongside.work);

        let report = &mut *self.report;
        report.notices.extend(notices);
        report.receipt.commands = u64::from(pumps.is_some() && !plan.is_idle());
        live.record_in(report);
        report.receipt.model = plan.governor.close().await;
        report.receipt.egress = plan.egress.record();
        report.receipt.approvals = plan.egress.asker.record();
        match exit {
            Ok(exit) => {
                report.set_exit(&exit);
                if let Some(cause) = not_started {
                    report.add_error(cause);
                }
                (pumps, Some(exit))
            }
            Err(error) => {
                report.add_error(error);
                (pumps, None)
            }
        }
    }

    /// With no `exit`, the sandbox was lost, and its workspace is left for a later command.
    async fn take_results(
        &mut self,
        sandbox: &mut Sandbox,
        snapshot: Option<Snapshot>,
        exit: Option<Exit>,
    ) {
        let snapshot = if self.plan.policy.read_only {
            None
        } else {
            snapshot
        };
        self.report.lost_changes = snapshot.is_some();
        let mut gathered = None;
        if let Some(exit) = &exit {
            if let Some(snapshot) = snapshot {
                match self.results().gather(sandbox, snapshot).await {
                    Ok(snapshot) => {
                        gathered = Some(snapshot);
                        self.report.lost_changes = false;
                    }
                    Err(error) => self.report.add_error(error),
                }
            }
            let copied = self.results().copy_out(sandbox, exit.status).await;
            self.report.note(copied);
        }
        let saved = self.end_turn_of_session(gathered).await;
        self.report.note(saved);
        if !self.report.lost_changes {
            sandbox.forget_workspace(self.runner);
        }
    }

    async fn end_turn_of_session(&mut self, gathered: Option<Snapshot>) -> Result<()> {
        let Some(session) = self.plan.session.clone() else {
            return Ok(());
        };
        let receipt = &self.report.receipt;
        let was_cut_short = receipt.outcome.limit.is_some() || self.report.asked_to_stop;
        let end = TurnEnd {
            turn: receipt.id.clone(),
            gathered,
            lost_changes: self.report.lost_changes,
            conversation: self.plan.conversation,
            called_a_model: receipt.model.calls.is_some_and(|calls| calls > 0),
            own_status: if was_cut_short {
                None
            } else {
                receipt.outcome.exit_code
            },
        };
        let notice = blocking::run(move || session.end_turn(&end)).await?;
        self.report.notices.extend(notice);
        Ok(())
    }

    /// A failure here must not make the turn's work count as failed.
    async fn remove(&mut self, sandbox: Sandbox) {
        let container = sandbox.close().await;
        if let Some(lost) = self
            .report
            .errors
            .iter_mut()
            .find(|error| error.code == Code::GuestFailed)
            && let Some(cause) = container.cause_of_loss().await
        {
            *lost = Error::new(lost.code, format!("the container failed: {cause}"))
                .fix("the turn was not run again; do that if it is safe to");
        }
        if let Err(error) = container.remove(self.runner).await {
            self.report
                .notices
                .push(format!("{error}; the next command tries again"));
        }
    }
}

/// Joins the streams of a command that has started to where they go.
fn attach(plan: &Plan, io: Io, sandbox: &Sandbox, streams: [Stream; 3]) -> Pumps {
    tracing::debug!("command started");
    plan.events.emit(|| Event::Start {});
    if let Some(tell) = io.on_start {
        tell();
    }
    if let Some(wanted) = io.on_handle {
        let _ = wanted.send((sandbox.handle(), plan.command.clone()));
    }
    match io.handover {
        Some(handover) => {
            let _ = handover.send(Handover {
                streams,
                brokers: plan.brokers.clone(),
            });
            Pumps::default()
        }
        None => Pumps::start(
            io.stdin,
            io.stdout,
            io.stderr,
            io.terminal.is_some(),
            streams,
        ),
    }
}

async fn tell_of_news<T>(shown_on: Option<(Output, broadcast::Receiver<String>)>) -> T {
    if let Some((output, mut news)) = shown_on {
        while let Ok(line) = news.recv().await {
            // It may be a full pipe.
            let output = output.again();
            let _ = tokio::task::spawn_blocking(move || output.note(&line)).await;
        }
    }
    std::future::pending().await
}

async fn supervise(
    plan: &Plan,
    sandbox: &mut Sandbox,
    controls: &mut mpsc::Receiver<Control>,
) -> Result<Exit> {
    let supervision = Supervision {
        services: &plan.services,
        controls,
        must_stop: plan.governor.stopped().boxed(),
        asker: &plan.egress.asker,
        is_idle: plan.is_idle(),
    };
    let mut exit = sandbox.wait(supervision).await?;
    // The agent may have given up at the broker's refusal, before it could be killed.
    if exit.limit.is_none() {
        exit.limit = match plan.governor.stop() {
            Some(Stop::Cap(_)) => Some(Limit::Budget),
            Some(_) => Some(Limit::Breaker),
            None => None,
        };
    }
    Ok(exit)
}
