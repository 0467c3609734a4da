//! `agentnode link`: what the Python package starts, and talks to. It ends with that program, and so do its turns.
//!
//! It trusts the program as the command line trusts its user. Its stdin is a socket, on which each request arrives
//! as a connection of its own, with the streams that it needs. `protocol.rs` has the requests. They are no public
//! interface, since the package and the binary are released together.

mod caller;
mod changes;
mod commands;
mod files;
#[cfg(feature = "packages")]
mod packages;
mod protocol;
mod turns;

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::process::getppid;
use serde_json::{Value, json};
use tokio::io::Interest;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::{console, signals, startup};
use crate::app::joining;
use crate::blocking;
use crate::error::{Code, Context, Error, Result};
use crate::policy::FromText;
use crate::policy::network::Publish;
use crate::sandbox::Runner;
use crate::turn::join::{Client, receive_first};
use caller::Caller;
use protocol::{Ask, OfTurn, VERSION};

/// A copy of the program, made by `fork`, may keep the socket open after the program's end.
const PARENT_LOOKED_FOR_EVERY: Duration = Duration::from_millis(200);

pub async fn run() -> Result<u8> {
    let step = || "this command is for agentnode's Python package";
    let stdin = io::stdin().as_fd().try_clone_to_owned();
    let socket = UnixStream::from(stdin.context(Code::Usage, step)?);
    socket.local_addr().context(Code::Usage, step)?;
    let socket = joining::as_async(socket)?;
    startup::raise_descriptor_limit(1);
    console::divert(caller::keep_notice);

    let parent = getppid();
    let ending = signals::on_stop();
    let requests = TaskTracker::new();
    let mut looks = tokio::time::interval(PARENT_LOOKED_FOR_EVERY);
    loop {
        let (version, mut streams) = tokio::select! {
            received = socket.async_io(Interest::READABLE, || receive_first(&socket)) => match received {
                // No version is 0, so the socket has closed.
                Ok((0, _)) | Err(_) => break,
                Ok(received) => received,
            },
            _ = looks.tick() => if getppid() == parent { continue } else { break },
            () = ending.cancelled() => break,
        };
        if let Some(connection) = streams.pop() {
            let ending = ending.clone();
            requests.spawn(blocking::run_apart(move || {
                serve(version, connection, streams, ending)
            }));
        }
    }
    ending.cancel();
    requests.close();
    requests.wait().await;
    Ok(0)
}

async fn serve(
    version: u8,
    connection: UnixStream,
    streams: Vec<UnixStream>,
    ending: CancellationToken,
) -> Result<()> {
    let caller = Caller::new(connection, ending)?;
    let answer = match caller.next().await {
        Some(ask) if version == VERSION => ask,
        Some(_) => Err(Error::usage(
            "the Python package and the binary are of different releases",
            "unset AGENTNODE_BINARY, or install the package again",
        )),
        None => return Ok(()),
    };
    let answer = match answer {
        Ok(ask) => answer_to(ask, &caller, streams).await,
        Err(error) => Err(error),
    };
    caller.finish(answer).await;
    Ok(())
}

async fn answer_to(ask: Ask, caller: &Caller, streams: Vec<UnixStream>) -> Result<Value> {
    let runner = startup::open_runner()?;
    match ask {
        Ask::Run(order) => turns::run(&runner, order, caller, exactly(streams)?).await,
        Ask::Join { name } => Ok(json!(
            joining::join(&runner.state, &name, console::say)?.turn
        )),
        Ask::OfTurn { turn, ask } => {
            let client = Client {
                state: runner.state.clone(),
                turn,
                tell: console::say,
            };
            answer_of_turn(&runner, &client, ask, caller, streams)
                .await
                .map_err(|error| joining::explained(&client, error))
        }
        #[cfg(feature = "packages")]
        Ask::Packages(ask) => packages::answer(&runner, ask, caller).await,
    }
}

async fn answer_of_turn(
    runner: &Runner,
    client: &Client,
    ask: OfTurn,
    caller: &Caller,
    streams: Vec<UnixStream>,
) -> Result<Value> {
    let nothing = |()| Value::Null;
    match ask {
        OfTurn::Exec(order) => commands::exec(client, order, caller, exactly(streams)?).await,
        OfTurn::ReadFile { path, limit } => {
            let reading = files::read(client, &path, limit, exactly(streams)?);
            caller.while_there(reading).await.map(nothing)
        }
        OfTurn::WriteFile { path } => {
            let writing = files::write(client, &path, exactly(streams)?);
            caller.while_there(writing).await.map(nothing)
        }
        OfTurn::ListFiles { path, depth } => {
            let listing = joining::errands::list(client, &path, depth);
            Ok(json!(caller.while_there(listing).await?))
        }
        OfTurn::CopyIn { from, to } => joining::copy_in(client, &from, &to).map(nothing),
        OfTurn::CopyOut { from, to } => joining::copy_out(client, &from, &to, false).map(nothing),
        OfTurn::Port { port } => Ok(client.publish(Publish::from_text(&port)?)?.into()),
        OfTurn::Allow { hosts } => joining::allow(runner, client, &hosts).await.map(nothing),
        OfTurn::Changes {} => changes::list(client),
        OfTurn::Diff { with_binary } => {
            changes::diff(client, with_binary, exactly(streams)?).map(nothing)
        }
        OfTurn::Apply(order) => changes::apply(client, order).await.map(nothing),
        OfTurn::Discard {} => changes::discard(runner, client).await.map(nothing),
    }
}

fn exactly<const N: usize>(streams: Vec<UnixStream>) -> Result<[UnixStream; N]> {
    streams.try_into().map_err(|_| {
        Error::new(Code::StateFailed, "a request came without its streams")
            .fix("raise the limit on open files")
    })
}
