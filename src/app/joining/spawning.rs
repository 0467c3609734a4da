//! A command that joins a turn, for a caller that has many at once.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::net;

use tokio::net::UnixStream;

use crate::app::naming;
use crate::blocking;
use crate::error::{Code, Context, Error, Result};
use crate::events::name_of;
use crate::policy::Variable;
use crate::state::State;
use crate::turn::join::{Client, Exec, JoinedCommand};

/// Dropping `command` kills it.
pub struct Spawned {
    pub command: JoinedCommand,
    pub stdin: UnixStream,
    pub stdout: UnixStream,
    pub stderr: UnixStream,
}

pub async fn spawn(client: &Client, exec: Exec) -> Result<Spawned> {
    let client = client.clone();
    let (command, streams) = blocking::run(move || client.exec(exec)).await?;
    let [stdin, stdout, stderr] = streams.map(as_async);
    Ok(Spawned {
        command,
        stdin: stdin?,
        stdout: stdout?,
        stderr: stderr?,
    })
}

pub fn as_async(stream: net::UnixStream) -> Result<UnixStream> {
    stream
        .set_nonblocking(true)
        .and_then(|()| UnixStream::from_std(stream))
        .context(Code::StateFailed, || "cannot use a socket")
}

/// As `command`, for a program. Each variable has its value, so none is read from this process.
pub fn command_with_values(
    state: &State,
    argv: Vec<String>,
    env: &BTreeMap<String, String>,
) -> Result<Exec> {
    if argv.is_empty() {
        return Err(Error::usage("there is nothing to run", "give a command"));
    }
    let mut variables = Vec::new();
    for (name, value) in env {
        if name.contains('=') {
            return Err(Error::usage(
                format!("`{name}` can't be a variable's name"),
                "leave the `=` out",
            ));
        }
        variables.push(Variable::parse(&OsString::from(format!("{name}={value}")))?);
    }
    super::command(state, argv.into_iter().map(Into::into).collect(), variables)
}

/// Adds the limit that ended the turn, if that is why it failed.
pub fn explained(client: &Client, error: Error) -> Error {
    if error.code != Code::TurnEnded {
        return error;
    }
    let receipt = naming::turn(&client.state, &client.turn);
    match receipt.and_then(|receipt| receipt.outcome.limit) {
        Some(limit) => Error::new(
            Code::TurnEnded,
            format!(
                "the turn has ended, as it reached its {} limit",
                name_of(limit)
            ),
        )
        .fix("start another, with a higher limit"),
        None => error,
    }
}
