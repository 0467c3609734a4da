//! The conversation with one guest: files in, the command from start to exit, changes out.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::blocking::{self, BlockingStream};
use super::connectors::desk;
use super::ending::{Ending, GUEST_ANSWERS_WITHIN, guest_failed};
use super::plan::Plan;
use super::receipt::{Limit, Resources};
use super::stdio::{Handover, Io, Pumps};
use super::{Control, Signal};
use crate::broker::Stop;
use crate::clock;
use crate::engine::{Confinement, Seal};
use crate::error::{Code, Context, Error, Result};
use crate::wire::frame::{STDERR, STDOUT};
use crate::wire::link::{Event, FixedStreams, Link, Stream};
use crate::wire::message::{GuestMessage, HostMessage};
use crate::workspace::{self, Delivery, Destination, Gathered, Selection, Snapshot};

/// More than a pipe can hold.
const LAST_OUTPUT: u32 = 2 << 20;
const LAST_WRITES_WITHIN: Duration = Duration::from_millis(250);
const KILLED: u8 = 128 + 9;
/// A pod that waits uses its quota meanwhile.
const POD_HOLDS_FILES_SECONDS: u32 = 3600;

pub struct Guest {
    link: Link,
    stdio: Option<[Stream; 3]>,
    files: Option<Stream>,
    counts_processes: bool,
}

/// What the guest found before any command had run. See `GuestMessage::Ready`.
pub struct Seen {
    pub tree: Option<(u64, u64)>,
    pub limits: Vec<u64>,
}

pub struct Ended {
    pub status: u8,
    pub limit: Option<Limit>,
    pub resources: Resources,
    /// The first signal that asked for an end.
    pub stopped_by: Option<Signal>,
    /// Why the status is 126 or 127, if the command never started.
    pub not_started: Option<Error>,
}

impl Guest {
    /// Greets the guest, and checks that it has no network.
    pub async fn greet(
        (link, streams): (Link, FixedStreams),
        confinement: Confinement,
        has_tree: bool,
    ) -> Result<(Self, Seen)> {
        let FixedStreams {
            stdin,
            stdout,
            stderr,
            files,
        } = streams;
        let mut guest = Self {
            link,
            stdio: Some([stdin, stdout, stderr]),
            files: Some(files),
            counts_processes: confinement.counts_processes,
        };
        let may_have_interface = confinement.seal == Some(Seal::NetworkPolicy);
        match guest.ask(&HostMessage::Hello { has_tree }).await? {
            GuestMessage::Ready { faults, .. } if !faults.is_empty() => Err(Error::new(
                Code::HardeningDropped,
                format!("the container {}", faults.join(", and ")),
            )
            .fix("run `agentnode sandbox doctor`")),
            GuestMessage::Ready {
                interfaces,
                tree,
                limits,
                ..
            } if interfaces.is_empty() || may_have_interface => Ok((guest, Seen { tree, limits })),
            GuestMessage::Ready { interfaces, .. } => {
                let cause = format!(
                    "the container has a network ({}), although none was asked for",
                    interfaces.join(", ")
                );
                Err(Error::new(Code::HardeningDropped, cause)
                    .fix("use an engine that honours `--network none`"))
            }
            _ => Err(guest_failed("it spoke out of turn")),
        }
    }

    pub async fn copy_in(
        &mut self,
        mut snapshot: Option<Snapshot>,
        built: Vec<Delivery>,
        plan: &Plan,
    ) -> Result<Option<Snapshot>> {
        let (home_files, extras) = (plan.home_files.clone(), Arc::clone(&plan.extras));
        let send = move |guest: &mut _| {
            workspace::send(
                snapshot.as_mut(),
                built.iter().chain(&extras.deliveries),
                &home_files,
                guest,
            )
            .map(|()| snapshot)
        };
        self.with_files("cannot copy the files in", send)
            .await
            .inspect(|_| tracing::debug!("files copied in"))
    }

    /// Stores the changes. Returns the snapshot too, which a session keeps.
    pub async fn gather(
        &mut self,
        mut snapshot: Snapshot,
        selection: Selection,
        destination: Destination,
    ) -> Result<(Gathered, Snapshot)> {
        let gather = move |files: &mut BlockingStream| {
            let gathered = workspace::gather(&mut snapshot, &selection, files, destination)?;
            Ok((gathered, snapshot))
        };
        self.with_files("cannot gather the changes", gather).await
    }

    /// Only a pod's guest acts on this. Elsewhere the workspace outlives the container.
    pub fn hold_files_for_rescue(&self) {
        self.link.send(&HostMessage::HoldFiles {
            seconds: POD_HOLDS_FILES_SECONDS,
        });
    }

    /// After an error the stream is out of step, and is not used again.
    pub async fn with_files<T: Send + 'static>(
        &mut self,
        step: &'static str,
        work: impl FnOnce(&mut BlockingStream) -> std::io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut guest = BlockingStream::new(self.files.take().ok_or_else(|| guest_failed(step))?);
        let working = blocking::run(move || {
            Ok((
                work(&mut guest).context(Code::WorkspaceFailed, || step)?,
                guest.stream,
            ))
        });
        let (done, stream) = self.ignoring_events(working).await?;
        self.files = Some(stream);
        Ok(done)
    }

    async fn ask(&mut self, question: &HostMessage) -> Result<GuestMessage> {
        self.link.send(question);
        match clock::timeout(GUEST_ANSWERS_WITHIN, self.link.next())
            .await
            .map_err(|_| guest_failed("it did not answer"))?
        {
            Ok(Event::Message(message)) => Ok(message),
            Ok(Event::Connection(..)) => Err(guest_failed("it spoke out of turn")),
            Err(cause) => Err(guest_failed(cause)),
        }
    }

    /// The pumps are returned even after an error, since output that arrived is still owed.
    pub async fn run(
        &mut self,
        plan: &Plan,
        mut io: Io,
        controls: &mut mpsc::Receiver<Control>,
    ) -> (Option<Pumps>, Result<Ended>) {
        let start = HostMessage::Start {
            argv: plan.argv.iter().cloned().map(OsString::into_vec).collect(),
            env: plan
                .env
                .iter()
                .map(|(name, value)| (name.clone().into_bytes(), value.clone().into_vec()))
                .collect(),
            inherited: plan.inherited.clone(),
            path_prefix: plan.extras.path_prefix.clone().into(),
            listen: plan
                .served_brokers()
                .map(|broker| broker.address())
                .chain(plan.egress.local_listeners())
                .chain(plan.connectors.as_ref().map(|_| desk::ADDRESS))
                .collect(),
            terminal: io.terminal,
            stderr_on_terminal: io.stderr.is_terminal,
            disk_limit: plan.policy.limits.disk_bytes,
            process_limit: self.counts_processes.then_some(plan.policy.limits.pids),
        };
        match (self.ask(&start).await, self.stdio.take()) {
            (Ok(GuestMessage::Started), Some(streams)) => {
                tracing::debug!("command started");
                plan.events.emit(|| crate::events::Event::Start {});
                io.on_start.take().into_iter().for_each(|tell| tell());
                let pumps = match io.handover.take() {
                    Some(handover) => {
                        let _ = handover.send(Handover {
                            streams,
                            brokers: plan.brokers.clone(),
                        });
                        Pumps::default()
                    }
                    None => Pumps::start(io, streams),
                };
                (Some(pumps), self.watch(plan, controls).await)
            }
            (Ok(GuestMessage::NotStarted { found, reason }), _) => {
                (None, Ok(not_started(plan, found, &reason)))
            }
            (Ok(_), _) => (None, Err(guest_failed("it spoke out of turn"))),
            (Err(error), _) => (None, Err(error)),
        }
    }

    async fn watch(
        &mut self,
        plan: &Plan,
        controls: &mut mpsc::Receiver<Control>,
    ) -> Result<Ended> {
        let limits = &plan.policy.limits;
        let mut ending = Ending::new(limits.timeout_ms.map(Duration::from_millis));
        let (mut connections, asker) = (JoinSet::new(), &plan.egress.asker);
        let (status, resources) = loop {
            ending.allow_for_pause();
            tokio::select! {
                event = self.link.next() => match event.map_err(guest_failed)? {
                    Event::Connection(address, stream) => {
                        let connectors = plan.connectors.as_ref().filter(|_| address == desk::ADDRESS);
                        match (plan.served_brokers().find(|broker| broker.address() == address), connectors) {
                            (Some(broker), _) => connections.spawn(Arc::clone(broker).serve(stream)),
                            (_, Some(connectors)) => connections.spawn(Arc::clone(&connectors.desk).serve(stream)),
                            _ => connections.spawn(Arc::clone(&plan.egress).serve(address, stream)),
                        };
                    }
                    Event::Message(GuestMessage::LookUp { id, name }) => {
                        self.link.send(&HostMessage::Answer { id, found: plan.egress.look_up(&name) });
                    }
                    Event::Message(GuestMessage::DiskUsed { bytes }) if bytes > limits.disk_bytes => {
                        ending.kill(&self.link, Some(Limit::Disk));
                    }
                    Event::Message(GuestMessage::TooManyProcesses) => ending.kill(&self.link, Some(Limit::Pids)),
                    Event::Message(GuestMessage::Exited { status, peak_memory, oom_kills }) => {
                        break (status, Resources { peak_memory_bytes: peak_memory, oom_kills });
                    }
                    Event::Message(_) => {}
                },
                () = plan.governor.stopped(), if !ending.has_killed() => ending.kill(&self.link, None),
                Some(control) = controls.recv() => ending.obey(&self.link, control),
                Some(_) = connections.join_next() => {}
                () = ending.next_deadline(asker.waited()) => ending.on_deadline(&self.link, asker.waited())?,
            }
        };
        tracing::debug!(status, "command ended");
        // What a program wrote just before it exited is still on its way out.
        let _ = self
            .ignoring_events(timeout(LAST_WRITES_WITHIN, connections.join_all()))
            .await;
        let output = futures::future::join_all(
            [STDOUT, STDERR].map(|stream| self.link.buffer_rest(stream, LAST_OUTPUT)),
        );
        self.ignoring_events(clock::timeout(GUEST_ANSWERS_WITHIN, output))
            .await
            .map_err(|_| guest_failed("its output never ended"))?;
        // The agent may have given up at the broker's refusal, before it could be killed.
        let stopped = plan.governor.stop().map(|stop| {
            if matches!(stop, Stop::Cap(_)) {
                Limit::Budget
            } else {
                Limit::Breaker
            }
        });
        let out_of_memory = status == KILLED && resources.oom_kills > 0 && !ending.has_killed();
        Ok(Ended {
            status,
            limit: ending
                .limit
                .or(stopped)
                .or(out_of_memory.then_some(Limit::Memory)),
            resources,
            stopped_by: ending.stopped_by,
            not_started: None,
        })
    }

    /// Late connections must not fill the queue of events, or the wire would stand still.
    async fn ignoring_events<T>(&mut self, work: impl Future<Output = T>) -> T {
        let discard = async {
            while self.link.next().await.is_ok() {}
            std::future::pending().await
        };
        tokio::select! {
            done = work => done,
            never = discard => never,
        }
    }

    pub async fn linger(&mut self, milliseconds: u32) {
        let _ = self.ask(&HostMessage::Linger { milliseconds }).await;
    }

    pub async fn close(self) {
        self.link.close().await;
    }
}

fn not_started(plan: &Plan, found: bool, reason: &str) -> Ended {
    let program = plan
        .argv
        .first()
        .map(|program| program.to_string_lossy())
        .unwrap_or_default();
    let (status, error) = if found {
        let cause = format!("`{program}` can't be executed: {reason}");
        (
            126,
            Error::new(Code::CommandNotExecutable, cause)
                .fix("check that it is a program, and executable by uid 1000"),
        )
    } else {
        let cause = format!(
            "`{program}` was not found in the image, or the interpreter that it needs was not"
        );
        let fix = if program.contains(' ') {
            "run a command line with a shell: `-- sh -c '...'`"
        } else {
            "choose an `--image` that has it"
        };
        (127, Error::new(Code::CommandNotFound, cause).fix(fix))
    };
    Ended {
        status,
        limit: None,
        resources: Resources::default(),
        stopped_by: None,
        not_started: Some(error),
    }
}
