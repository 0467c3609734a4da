//! Serves a running command, and holds it to its limits.

use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::future::BoxFuture;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::control::{Control, Signal};
use super::deadlines::Deadlines;
use super::guest::{self, Guest};
use super::services::Services;
use crate::approvals::Asker;
use crate::clock;
use crate::error::Result;
use crate::policy::Limits;
use crate::receipt::{Limit, Resources};
use crate::wire::frame::{STDERR, STDOUT};
use crate::wire::link::Event;
use crate::wire::message::{GuestMessage, HostMessage};

/// More than a pipe can hold.
const LAST_OUTPUT: u32 = 2 << 20;
const LAST_WRITES_WITHIN: Duration = Duration::from_millis(250);
const KILLED: u8 = 128 + 9;

/// What the host attends to while a command runs.
pub struct Supervision<'a> {
    pub services: &'a Services,
    pub controls: &'a mut mpsc::Receiver<Control>,
    /// The command is killed when this ends, as it does when a budget is used up.
    pub must_stop: BoxFuture<'a, ()>,
    /// Time spent waiting for the user's answer doesn't count against the time limit.
    pub asker: &'a Asker,
    /// Whether the turn has no main command.
    pub is_idle: bool,
}

#[derive(Default)]
pub struct Exit {
    pub status: u8,
    /// The limit for which the host killed the command.
    pub limit: Option<Limit>,
    pub ran_out_of_memory: bool,
    pub resources: Resources,
    /// The first signal that asked for an end.
    pub stopped_by: Option<Signal>,
}

pub async fn until_exit(
    guest: &mut Guest,
    limits: &Limits,
    supervision: Supervision<'_>,
) -> Result<Exit> {
    let Supervision {
        services,
        controls,
        mut must_stop,
        asker,
        is_idle,
    } = supervision;
    let mut deadlines = Deadlines::new(limits.timeout_ms.map(Duration::from_millis), is_idle);
    let mut connections = JoinSet::new();
    let link = &mut guest.link;
    let (status, resources) = loop {
        deadlines.allow_for_pause();
        tokio::select! {
            event = link.next() => match event.map_err(guest::failed)? {
                Event::Connection(address, stream) => {
                    connections.spawn(services.serve(address, stream));
                }
                Event::Message(GuestMessage::LookUp { id, name }) => {
                    link.send(&HostMessage::Answer { id, found: services.look_up(&name) });
                }
                Event::Message(GuestMessage::DiskUsed { bytes }) => {
                    guest.disk_used.store(bytes, Ordering::Relaxed);
                    if bytes > limits.disk_bytes {
                        deadlines.kill(link, Some(Limit::Disk));
                    }
                }
                Event::Message(GuestMessage::TooManyProcesses) => {
                    deadlines.kill(link, Some(Limit::Pids));
                }
                Event::Message(GuestMessage::Exited { status, peak_memory, oom_kills }) => {
                    break (status, Resources { peak_memory_bytes: peak_memory, oom_kills });
                }
                Event::Message(_) => {}
            },
            () = &mut must_stop, if !deadlines.has_killed() => deadlines.kill(link, None),
            Some(control) = controls.recv() => deadlines.obey(link, control),
            Some(_) = connections.join_next() => {}
            () = deadlines.next(asker.waited()) => deadlines.enforce(link, asker.waited())?,
        }
    };
    tracing::debug!(status, "command ended");
    drain(guest, connections).await?;
    Ok(Exit {
        status,
        limit: deadlines.limit,
        ran_out_of_memory: status == KILLED && resources.oom_kills > 0 && !deadlines.has_killed(),
        resources,
        stopped_by: deadlines.stopped_by,
    })
}

/// What a program wrote just before it exited is still on its way out.
async fn drain(guest: &mut Guest, connections: JoinSet<()>) -> Result<()> {
    let last_writes = tokio::time::timeout(LAST_WRITES_WITHIN, connections.join_all());
    let _ = guest.ignoring_events(last_writes).await;
    let outputs = [STDOUT, STDERR].map(|stream| guest.link.buffer_rest(stream, LAST_OUTPUT));
    let last_output = clock::timeout(guest::ANSWERS_WITHIN, futures::future::join_all(outputs));
    match guest.ignoring_events(last_output).await {
        Ok(_) => Ok(()),
        Err(clock::TimedOut) => Err(guest::failed("its output never ended")),
    }
}
