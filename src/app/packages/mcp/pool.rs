//! Keeps servers up between calls.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::client::Client;
use crate::app::packages::Person;
use crate::app::packages::conversation::{Peer, converse};
use crate::app::packages::limits::{SECONDS_FOR_CALL, SECONDS_TO_START};
use crate::error::{Code, Error, Result};
use crate::json::Json;
use crate::sandbox::Runner;
use crate::turn::{Recording, Report, Request};

type Job = (Json, oneshot::Sender<Result<Json>>);

/// Servers that stay up between calls, by their build and their grants.
#[derive(Default)]
pub struct Pool {
    servers: RefCell<HashMap<String, mpsc::Sender<Job>>>,
    turns: TaskTracker,
    closed: CancellationToken,
}

impl Pool {
    pub async fn call(
        &self,
        runner: &Runner,
        person: &Rc<dyn Person>,
        request: Request,
        params: Json,
    ) -> Result<Json> {
        let server = self.server_for(runner, person, request);
        let (reply, answer) = oneshot::channel();
        let _ = server.send((params, reply)).await;
        answer
            .await
            .unwrap_or_else(|_| Err(Error::new(Code::NoAnswer, "the server stopped")))
    }

    /// Starts one, unless one with the same build and the same grants is up.
    fn server_for(
        &self,
        runner: &Runner,
        person: &Rc<dyn Person>,
        request: Request,
    ) -> mpsc::Sender<Job> {
        let key = format!(
            "{:?} {:?} {}",
            request.words,
            request.contents.tree,
            request.grants.policy.sha256()
        );
        let mut servers = self.servers.borrow_mut();
        if let Some(server) = servers.get(&key)
            && !server.is_closed()
        {
            return server.clone();
        }
        let (server, jobs) = mpsc::channel(16);
        let runner = runner.clone();
        let person = Rc::clone(person);
        let closed = self.closed.clone();
        self.turns.spawn_local(async move {
            let report = keep_serving(&runner, request, jobs, &closed).await;
            person.turn_ended(&report);
        });
        servers.insert(key, server.clone());
        server
    }

    pub async fn close(&self) {
        self.servers.borrow_mut().clear();
        self.turns.close();
        if tokio::time::timeout(Duration::from_secs(3), self.turns.wait())
            .await
            .is_err()
        {
            self.closed.cancel();
            self.turns.wait().await;
        }
    }
}

async fn keep_serving(
    runner: &Runner,
    request: Request,
    mut jobs: mpsc::Receiver<Job>,
    closed: &CancellationToken,
) -> Report {
    let mut waiting = None;
    let talk = async |peer: &mut Peer| {
        let over = peer.over.clone();
        let mut client = within(SECONDS_TO_START + SECONDS_FOR_CALL, Client::greet(peer)).await?;
        while let Some(Some((params, reply))) = over.run_until_cancelled(jobs.recv()).await {
            // The client has cancelled it.
            if reply.is_closed() {
                continue;
            }
            match within(SECONDS_FOR_CALL, client.request("tools/call", params)).await {
                Err(error) if error.code != Code::ToolFailed || client.peer.is_to_be_killed => {
                    waiting = Some(reply);
                    return Err(error);
                }
                result => drop(reply.send(result)),
            }
        }
        Ok(())
    };
    let (ended, report) = converse(runner, Recording::default(), request, closed, talk).await;
    jobs.close();
    if let Err(error) = ended {
        if let Some(reply) = waiting {
            let _ = reply.send(Err(error.clone()));
        }
        while let Ok((_, reply)) = jobs.try_recv() {
            let _ = reply.send(Err(error.clone()));
        }
    }
    report
}

async fn within<T>(seconds: u64, step: impl Future<Output = Result<T>>) -> Result<T> {
    let late = |_| {
        Error::new(
            Code::TimedOut,
            format!("the server did not answer in {seconds} s"),
        )
    };
    tokio::time::timeout(Duration::from_secs(seconds), step)
        .await
        .map_err(late)?
}
