//! Answers those who join a turn, for as long as it runs.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::sync::{mpsc, oneshot, watch};

use super::listener::{Asker, Listener, Request};
use super::ports::{Ports, check_is_the_turns};
use super::protocol::{Answer, Ask};
use super::workspace::Workspace;
use crate::broker::PromptListener;
use crate::error::{Code, Error, Result};
use crate::policy::Granted;
use crate::policy::network::Publish;
use crate::receipt::{Limit, Widened};
use crate::sandbox::Handle;
use crate::state::{State, policies};
use crate::turn::plan::Plan;
use crate::turn::report::Report;

/// Time for the last output of a command, and for an apply that is under way.
const REQUESTS_END_WITHIN: Duration = Duration::from_secs(10);
const EDITS_LOOKED_FOR_EVERY: Duration = Duration::from_millis(500);
const FILES_BUFFER: usize = 256 << 10;

/// The ways into a turn. They are open before it starts, so that a port in use refuses it early.
pub struct Joiners {
    /// `None` where the state directory can hold no socket.
    pub listener: Option<Listener>,
    pub ports: Ports,
}

pub struct Live<'a> {
    pub(super) state: &'a State,
    pub(super) plan: &'a Plan,
    pub(super) handle: Handle,
    pub(super) workspace: &'a Workspace,
    pub(super) added: Mutex<Added>,
    pub(super) commands: AtomicU64,
    /// Set once no process is left, with the limit that ended the turn.
    pub(super) ending: watch::Sender<Option<Option<Limit>>>,
}

/// What the turn has gained since it began.
pub(super) struct Added {
    pub policy: Granted,
    pub ports: Ports,
    pub widened: Vec<Widened>,
    /// For the commands that start from now on.
    pub env: BTreeMap<String, OsString>,
}

impl<'a> Live<'a> {
    pub fn new(
        state: &'a State,
        plan: &'a Plan,
        handle: Handle,
        workspace: &'a Workspace,
        ports: Ports,
    ) -> Self {
        let added = Added {
            policy: plan.policy.clone(),
            ports,
            widened: Vec::new(),
            env: BTreeMap::new(),
        };
        Self {
            state,
            plan,
            handle,
            workspace,
            added: Mutex::new(added),
            commands: AtomicU64::new(0),
            ending: watch::Sender::new(None),
        }
    }

    pub(super) fn added(&self) -> MutexGuard<'_, Added> {
        self.added.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns soon after `end`.
    pub async fn serve(&self, mut listener: Option<Listener>) {
        self.added().ports.lead_to(&self.handle);
        let mut prompts = self.listen_for_prompts();
        let mut answering = FuturesUnordered::new();
        let mut sending_edits = FuturesUnordered::new();
        let mut following = Box::pin(self.follow_edits());
        loop {
            tokio::select! {
                () = &mut following => {}
                Some(request) = async { listener.as_mut()?.requests.recv().await } => answering.push(self.answer(request)),
                Some(held_call) = prompts.recv() => sending_edits.push(async move {
                    self.workspace.send_edits_quietly(&self.handle, true).await;
                    drop(held_call);
                }),
                Some(()) = answering.next() => {}
                Some(()) = sending_edits.next() => {}
                _ = self.ended() => break,
            }
        }
        drop((listener, sending_edits, following));
        self.added().ports.close();
        let _ = tokio::time::timeout(REQUESTS_END_WITHIN, answering.count()).await;
    }

    /// A dev server in a started turn reloads as the user edits. It never returns.
    async fn follow_edits(&self) {
        if !self.plan.is_idle() || !self.workspace.follows_edits() {
            return std::future::pending().await;
        }
        loop {
            let started = Instant::now();
            if !self.added().ports.is_empty() {
                self.workspace.send_edits_quietly(&self.handle, false).await;
            }
            // A large workspace must not keep a processor busy.
            tokio::time::sleep(EDITS_LOOKED_FOR_EVERY.max(started.elapsed() * 10)).await;
        }
    }

    fn listen_for_prompts(&self) -> mpsc::Receiver<oneshot::Sender<()>> {
        let (listener, prompts) = PromptListener::new();
        if self.workspace.follows_edits() {
            for broker in &self.plan.brokers {
                broker.tell_of_prompts(listener.clone());
            }
        }
        prompts
    }

    pub fn end(&self, limit: Option<Limit>) {
        self.ending.send_replace(Some(limit));
    }

    /// Gives the limit that ended the turn, if one did.
    pub(super) async fn ended(&self) -> Option<Limit> {
        let mut ending = self.ending.subscribe();
        let ended = ending.wait_for(Option::is_some).await;
        ended.ok().and_then(|ending| ending.flatten())
    }

    pub fn record_in(self, report: &mut Report) {
        let added = self
            .added
            .into_inner()
            .unwrap_or_else(PoisonError::into_inner);
        report.receipt.commands += self.commands.load(Ordering::Relaxed);
        report.receipt.published = added.ports.record();
        report.receipt.widened.extend(added.widened);
    }

    async fn answer(
        &self,
        Request {
            ask,
            mut asker,
            streams,
        }: Request,
    ) {
        let answer = match ask {
            Ask::Exec(exec) => self.exec(exec, &mut asker, streams).await,
            Ask::Files => self.serve_files(&mut asker, streams).await,
            Ask::Publish { port, host_port } => self.publish(Publish { port, host_port }),
            Ask::Connect { port, host_port } => {
                self.connect(port, host_port, &mut asker, streams).await
            }
            Ask::Allow(widening) => self.allow(widening, &mut asker).await,
            Ask::Changes { to_apply } => self.lend_changes(to_apply, &mut asker).await,
            Ask::Steer(_) | Ask::Applied | Ask::Stop => Err(out_of_turn()),
        };
        asker.tell(answer.unwrap_or_else(Answer::Failed)).await;
    }

    async fn serve_files(
        &self,
        asker: &mut Asker,
        streams: Vec<tokio::net::UnixStream>,
    ) -> Result<Answer> {
        let [mut theirs] = streams.try_into().map_err(|_| out_of_turn())?;
        let mut files = self.handle.files(false)?;
        let limit = self.plan.policy.limits.disk_bytes;
        let room = limit.saturating_sub(self.handle.disk_used());
        asker.tell(Answer::Files { room, limit }).await;
        // The asker sees a stream that broke for itself.
        let _ = tokio::io::copy_bidirectional_with_sizes(
            &mut theirs,
            &mut files,
            FILES_BUFFER,
            FILES_BUFFER,
        )
        .await;
        Ok(Answer::Done)
    }

    fn publish(&self, asked: Publish) -> Result<Answer> {
        let mut added = self.added();
        if let Some(host_port) = added.ports.find(asked) {
            return Ok(Answer::Published { host_port });
        }
        policies::ceiling(self.state)?.check_publish(asked)?;
        let host_port = added.ports.bind(asked, self.plan)?;
        added.ports.lead_to(&self.handle);
        added
            .widened
            .push(Widened::now("network.publish", serde_json::json!([asked])));
        Ok(Answer::Published { host_port })
    }

    /// As through a published port, where the asker has the listener.
    async fn connect(
        &self,
        port: u16,
        host_port: u16,
        asker: &mut Asker,
        streams: Vec<tokio::net::UnixStream>,
    ) -> Result<Answer> {
        let [mut theirs] = streams.try_into().map_err(|_| out_of_turn())?;
        let asked = Publish {
            port,
            host_port: None,
        };
        policies::ceiling(self.state)?.check_publish(asked)?;
        check_is_the_turns(port, self.plan)?;
        let mut server = self.handle.dial(port).await.map_err(|_| {
            Error::new(Code::PortUnavailable, format!("port {port} is not open"))
                .fix("start its server first")
        })?;
        self.added().ports.count_connection(port, host_port)?;
        asker.tell(Answer::Done).await;
        // The asker sees a stream that broke for itself.
        let _ = tokio::io::copy_bidirectional(&mut theirs, &mut server).await;
        Ok(Answer::Done)
    }

    async fn lend_changes(&self, to_apply: bool, asker: &mut Asker) -> Result<Answer> {
        let (checkpoint, was_shown) = self.workspace.checkpoint(&self.handle, to_apply).await?;
        asker
            .tell(Answer::Changes {
                dir: checkpoint.dir().into(),
            })
            .await;
        if !to_apply {
            // A pager may stay open for as long as it likes.
            tokio::select! {
                _ = asker.next() => {}
                _ = self.ended() => {}
            }
            return Ok(Answer::Done);
        }
        // Even if it was killed, what it had applied is gone from the checkpoint.
        asker.next().await;
        let left = checkpoint.count_left();
        self.workspace.note_applied(checkpoint).await?;
        if was_shown && left == 0 && self.workspace.has_changes(&self.handle).await {
            let notice =
                "that was what `agentnode diff` last showed; the turn has changed more since";
            asker.tell(Answer::Notice(notice.into())).await;
        }
        Ok(Answer::Done)
    }
}

pub(super) fn out_of_turn() -> Error {
    Error::new(Code::Usage, "the turn's runner got a request out of turn")
}
