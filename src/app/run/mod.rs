//! Runs a user's turn, with the turns that work for it: its environment's build, its setup step, its
//! services, its connectors' calls, and the tasks that it hands on.

mod connectors;
mod lineage;
mod service_log;
mod services;

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use tokio_util::sync::CancellationToken;

use super::{carried, environment, own_turns, recovery, setup};
use crate::error::Result;
use crate::sandbox::Runner;
use crate::turn::{Alongside, Io, Recording, Report, Request, Turn};
use connectors::{Caller, Connectors};
pub use lineage::Lineage;
use services::Services;

/// Runs a turn, or records why its `request` was refused.
pub async fn run(
    runner: &Runner,
    recording: Recording,
    request: Result<Request>,
    io: Io,
) -> Report {
    run_in(Lineage::default(), runner, recording, request, io).await
}

/// As `run`, for a turn that knows what others before it have seen.
pub fn run_in(
    lineage: Lineage,
    runner: &Runner,
    recording: Recording,
    request: Result<Request>,
    io: Io,
) -> LocalBoxFuture<'_, Report> {
    async move {
        match up_to_receipt(lineage, runner, recording, request, io).await {
            Ok((turn, done)) => turn.finish(done).await,
            Err(report) => *report,
        }
    }
    .boxed_local()
}

/// The caller finishes the turn, with how it went. The error is the report of one that can't be recorded at all.
pub(super) async fn up_to_receipt(
    lineage: Lineage,
    runner: &Runner,
    recording: Recording,
    request: Result<Request>,
    io: Io,
) -> Result<(Turn, Result<()>), Box<Report>> {
    recovery::before_turn(runner, request.as_ref().ok()).await;
    let mut turn = Turn::begin(runner, recording, request.as_ref().ok())?;
    let done = Box::pin(carry_out(&mut turn, lineage, request, io)).await;
    Ok((turn, done))
}

async fn carry_out(
    turn: &mut Turn,
    lineage: Lineage,
    request: Result<Request>,
    io: Io,
) -> Result<()> {
    let id = turn.id().clone();
    let mut request = turn.admit(request)?;
    if request.grants.policy.environment.is_some() {
        let images = environment::images_of(&turn.runner().state, &request.grants.policy);
        turn.move_to(request.grants.runner_with(turn.runner(), images));
    }
    let runner = turn.runner().clone();
    request.asking = lineage.asking.clone();

    let mut connectors = None;
    if Connectors::are_granted(&request.grants.policy) {
        let found = Box::pin(Connectors::find(&runner.state, &request.grants.policy)).await?;
        request.mcp_server = Some(found.server());
        connectors = Some(found);
    }
    let agent = request.grants.agent.clone();
    let (services, relays) = Services::of(&request.grants.policy);
    request.relays = relays;
    let mut plan = turn.plan(request).await?;
    let mut connected = turn.connect(&plan, io).await?;
    let output = connected.stderr();

    if plan.policy.environment.is_some() {
        let building = environment::provide(
            &runner,
            Some(&id),
            &plan.policy,
            &output,
            &mut connected.controls,
        );
        plan.policy = plan.policy.in_image(Box::pin(building).await?.image);
    }
    if let Some(agent) = &agent
        && let Some((tree, from)) =
            Box::pin(carried::provide(&runner, &plan.policy, agent, &output)).await?
    {
        plan.tree = Some(tree);
        turn.note_agent_image(from);
    }

    let plan = &plan;
    let command_ended = CancellationToken::new();
    let (serving, all_ready) = services.start(&runner, &id, plan, command_ended.clone());
    let caller = Caller {
        runner: &runner,
        turn: &id,
        plan,
        lineage: &lineage,
        command_ended: command_ended.clone(),
        start_turn: run_in,
    };
    let work = async {
        match &connectors {
            Some(connectors) => connectors.answer_calls(caller).await,
            None => Vec::new(),
        }
    };
    let working = async {
        let _on_any_end = command_ended.clone().drop_guard();
        let mut set_up = None;
        if let Some(step) = &plan.policy.setup {
            set_up = Some(
                setup::provide(&runner, &id, plan, step, &output, &mut connected.controls).await?,
            );
        }
        own_turns::unless_stopped(all_ready, &mut connected.controls).await??;
        turn.execute(
            plan,
            connected,
            set_up,
            Alongside {
                work,
                command_ended,
            },
        )
        .await
    };
    let (notices, done) = tokio::join!(Box::pin(serving), Box::pin(working));
    turn.add_notices(notices);
    done
}
