//! `agentnode cp`, `port`, `allow` and `stop`

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{FAILED, console};
use crate::app::detached::Detached;
use crate::app::joining::{self, Target};
use crate::app::naming;
use crate::error::{Code, Error, Result};
use crate::policy::network::Publish;
use crate::policy::{FromText, Name};
use crate::receipt::Kind;
use crate::sandbox::Runner;
use crate::state::State;
use crate::workspace::Pending;

#[derive(clap::Args)]
#[command(after_help = "\
In the turn, a path starts in the workspace, or in the home directory after `~/`. Write `./a:b` for a file of yours \
with a colon in its name.

Examples:
  agentnode cp data.csv 3f2a:/tmp/
  agentnode cp 3f2a:htmlcov ~/coverage")]
pub struct CopyOptions {
    /// A file or a directory: yours, or TURN:PATH
    #[arg(value_name = "SRC")]
    source: PathBuf,
    /// Where it goes: TURN:PATH, or a path of yours
    #[arg(value_name = "DEST")]
    destination: PathBuf,
    /// Also write files into your workspace that your machine would run or obey by itself
    #[arg(long)]
    apply_sensitive: bool,
}

/// The turn and the path, if it names a place in one.
fn in_turn(typed: &Path) -> Option<(&str, &str)> {
    typed
        .to_str()?
        .split_once(':')
        .filter(|(turn, _)| Name::parse(turn).is_ok())
}

pub fn copy(state: &State, options: &CopyOptions) -> Result<u8> {
    let join = |turn| joining::join(state, turn, console::say);
    match (in_turn(&options.source), in_turn(&options.destination)) {
        (None, Some((turn, path))) => joining::copy_in(&join(turn)?, &options.source, path)?,
        (Some((turn, path)), None) => joining::copy_out(
            &join(turn)?,
            path,
            &options.destination,
            options.apply_sensitive,
        )?,
        _ => {
            return Err(Error::usage(
                "exactly one of the two paths must be in a turn",
                "write `agentnode cp SRC TURN:DEST`, or `agentnode cp TURN:SRC DEST`",
            ));
        }
    }
    Ok(0)
}

pub fn port(state: &State, turn: &str, port: &str) -> Result<u8> {
    let asked = Publish::from_text(port)?;
    let host_port = joining::join(state, turn, console::say)?.publish(asked)?;
    console::print(&format!("127.0.0.1:{host_port}"));
    Ok(0)
}

pub async fn allow(runner: &Runner, turn: &str, hosts: &[String]) -> Result<u8> {
    if let Target::IdleSession(session) = joining::find(&runner.state, turn)? {
        let name = session.name;
        return Err(Error::new(
            Code::TurnEnded,
            format!("the session `{name}` has no turn running"),
        )
        .fix(format!(
            "give its next turn `--allow {}`, which the session then keeps",
            hosts.join(",")
        )));
    }
    let client = joining::join(&runner.state, turn, console::say)?;
    joining::allow(runner, &client, hosts).await?;
    console::say(&format!(
        "turn {} may now reach {}",
        client.turn,
        hosts.join(", ")
    ));
    Ok(0)
}

pub async fn stop(state: &State, typed: &str) -> Result<u8> {
    let client = joining::join(state, typed, console::say)?;
    let id = &client.turn;
    joining::stop(&client)?;
    if let Some(turn) = Detached::load(state, id) {
        while turn.is_running() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        // Its runner's summary would otherwise be seen by nobody.
        let _ = io::stderr().write_all(&turn.messages_around_start().1);
    } else {
        let pending = Pending::of_turn(state, id)?.map(|pending| {
            format!(
                "; pending: {}; see `agentnode diff {}`",
                pending.counts(),
                naming::name_for(state, &pending)
            )
        });
        console::say(&format!("stopped turn {id}{}", pending.unwrap_or_default()));
    }
    let ended_well = naming::turn(state, id).is_some_and(|receipt| {
        matches!(receipt.outcome.kind, Kind::Exited | Kind::Limit)
            && matches!(receipt.outcome.code, None | Some(Code::Interrupted))
    });
    Ok(if ended_well { 0 } else { FAILED })
}
