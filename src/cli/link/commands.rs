//! Runs a command of the program's in a turn.

use std::os::unix::net::UnixStream;

use serde_json::{Value, json};

use super::caller::Caller;
use super::protocol::{Exec, Steer};
use crate::app::joining;
use crate::error::{Code, Error, Result};
use crate::events::name_of;
use crate::policy::parse_timeout;
use crate::sandbox::TerminalUse;
use crate::turn::join::{Client, Cut};

pub async fn exec(
    client: &Client,
    order: Exec,
    caller: &Caller,
    streams: [UnixStream; 3],
) -> Result<Value> {
    let mut exec = joining::command_with_values(&client.state, order.argv, &order.env)?;
    exec.cwd = order.cwd;
    if let Some(limit) = order.timeout {
        exec.timeout_ms = parse_timeout(&limit)?;
    }
    exec.terminal = TerminalUse {
        size: order.terminal,
        has_stderr: order.terminal.is_some(),
    };
    let mut command = client.exec_on(exec, streams)?;
    let steering = command.steering()?;
    caller.tell("started", command.pid.into()).await;
    let steered = async {
        while let Some(Ok(Steer::Control(control))) = caller.next().await {
            steering.send(control);
        }
    };
    let ending = tokio::select! {
        ending = command.ended() => ending?,
        () = steered => return Err(Error::new(Code::Interrupted, "interrupted")),
    };
    let limit = match ending.cut {
        Some(Cut::EndOfTurn(limit)) => limit.map(name_of),
        _ => None,
    };
    Ok(json!({
        "exit_code": ending.exit_status(),
        "timed_out": ending.cut == Some(Cut::Timeout),
        "limit": limit,
    }))
}
