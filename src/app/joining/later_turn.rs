//! `exec` where nothing runs any more: a new turn, on the files of an idle session or of pending changes.

use crate::app::naming::{self, NamedSession};
use crate::app::{grants, sessions};
use crate::error::{Code, Error, Result};
use crate::policy::{self, Layer, Text};
use crate::sandbox::Runner;
use crate::turn::join::Exec;
use crate::turn::{Grants, Lasting, Main, Request};
use crate::workspace::Pending;

pub async fn on_session(
    runner: &Runner,
    session: &NamedSession,
    exec: Exec,
    attended: bool,
) -> Result<Request> {
    let grants = sessions::resume(runner, session, Layer::default(), attended).await?;
    if let Some(session) = &grants.session {
        sessions::gather_leftovers(runner, session).await?;
    }
    request(grants, exec)
}

/// It has the grants of the turn that made them, without the model and the tools: what runs is that turn's work.
/// Also returns the runner for that turn's engine.
pub async fn on_changes(
    runner: &Runner,
    pending: Pending,
    exec: Exec,
    attended: bool,
) -> Result<(Runner, Request)> {
    let state = &runner.state;
    let lasting = match pending.note::<Lasting>(Lasting::VERSION)? {
        Some(lasting) => lasting,
        None => {
            let receipt = naming::turn(state, &pending.turn).ok_or_else(|| {
                Error::new(
                    Code::NothingPending,
                    format!("nothing says what turn {} was granted", pending.turn),
                )
                .fix("apply its changes, and run the command on those")
            })?;
            Lasting::of(receipt.grants_as_toml())
        }
    };
    let runner = runner.preferring(lasting.engine.as_ref());
    let mut layer = policy::parse(
        &lasting.policy,
        &format!("the grants of turn {}", pending.turn),
    )?;
    layer.model.providers = Some(Vec::new());
    layer.connectors = None;
    layer.hand_offs = None;
    layer.share = Default::default();
    let mut grants = grants::resolve(&runner, None, layer, attended).await?;
    for (name, value) in lasting.env_values {
        grants.env_values.insert(name, value.into());
    }
    let mut request = request(grants, exec)?;
    request.on_top_of = Some(pending);
    request.is_trial = true;
    Ok((runner, request))
}

fn request(mut grants: Grants, exec: Exec) -> Result<Request> {
    if let Some(limit) = exec.timeout_ms {
        let mut bound = Layer::default();
        bound.limits.timeout = Some(Text::parse(format!("{limit}ms"))?);
        // Its own grants are kept with its changes, and this limit is for one command.
        grants.policy = grants.policy.narrow(&bound)?;
        if let Some(asked) = &mut grants.asked {
            asked.limits.timeout = None;
        }
    }
    Ok(Request {
        main: Main::Command,
        extra_env: exec.env,
        cwd: exec.cwd,
        ..Request::for_command(grants, exec.argv)
    })
}
