//! A task that one agent gives another. That runs under a copy of the first one's policy, and from
//! its budget.

use std::fs::File;
use std::io::{Read, Seek};

use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::caller::{Caller, Remarks, text_result};
use crate::app::grants;
use crate::error::{Code, Context, Error, Result};
use crate::events::{Event, Events};
use crate::policy::{self, Layer, Policy, Ruling, Text};
use crate::sandbox::Control;
use crate::state::{State, agents, config};
use crate::terminal::Output;
use crate::turn::{Io, Recording, Report, Request};

pub const TOOL: &str = "hand_off";
const MOST: usize = 8;
const DEEPEST: usize = 3;
const MAX_TASK: usize = 64 << 10;
const MAX_ANSWER: u64 = 256 << 10;
const NO_FILE: &str = "cannot keep the agent's answer";

pub fn described(state: &State, policy: &Policy) -> Result<Option<Value>> {
    let Some(hand_offs) = &policy.hand_offs else {
        return Ok(None);
    };
    let providers = config::llm(state)?.providers;
    for name in &hand_offs.agents {
        let provider = agents::named(state, name)?.provider;
        let cloud = providers.cloud_for(&provider, &policy.providers);
        if !policy.providers.contains(&provider) && cloud.is_none() {
            let cause = format!(
                "a hand-off to {name} needs the provider {provider}, which this turn doesn't have"
            );
            return Err(Error::usage(cause, format!("add `--provider {provider}`")));
        }
    }
    Ok(Some(json!({
        "name": TOOL,
        "description": "Gives a task to another agent, and returns its answer. It gets its own copy of the files as they were \
            before this turn, and its changes go to the user.",
        "inputSchema": {
            "type": "object",
            "properties": {"agent": {"type": "string", "enum": hand_offs.agents}, "task": {"type": "string"}},
            "required": ["agent", "task"],
        },
    })))
}

pub async fn carry_out(caller: &Caller<'_>, remarks: &Remarks, arguments: &Value) -> Result<Value> {
    let agent = arguments["agent"].as_str().unwrap_or_default();
    let task = arguments["task"].as_str().unwrap_or_default();
    let ruling = rule_on(caller, agent, task)?;
    caller
        .decide(ruling, &format!("hand a task to {agent}"), task, remarks)
        .await?;

    let scratch = caller.runner.state.scratch_dir(caller.turn)?;
    let stdout = tempfile::tempfile_in(&scratch).context(Code::StateFailed, || NO_FILE)?;
    let stderr = tempfile::tempfile_in(&scratch).context(Code::StateFailed, || NO_FILE)?;
    let io = Io::detached(as_log(&stdout)?, as_log(&stderr)?);
    let report = run(caller, request(caller, agent, task).await, io).await;

    if !report.receipt.egress.allowed.is_empty() {
        caller.lineage.note_untrusted_data();
    }
    remarks.add(&format!(
        "it handed a task to {agent}, in turn {}",
        report.receipt.id
    ));
    for notice in &report.notices {
        remarks.add(notice);
    }
    remarks.add_changes_of(&report);

    let has_failed = report.exit_status() != 0;
    if let Err(error) = report.as_result() {
        return Ok(text_result(&error.message, has_failed));
    }
    let mut answer = Vec::new();
    read_into(&mut answer, stdout)?;
    if has_failed {
        read_into(&mut answer, stderr)?;
    }
    Ok(text_result(&String::from_utf8_lossy(&answer), has_failed))
}

fn rule_on(caller: &Caller<'_>, agent: &str, task: &str) -> Result<Ruling> {
    let Some(rules) = caller
        .plan
        .policy
        .hand_offs
        .as_ref()
        .filter(|rules| rules.agents.contains(agent))
    else {
        return Err(Error::new(
            Code::PackageDenied,
            "the turn's policy doesn't list that agent",
        ));
    };
    if task.trim().is_empty() || task.len() > MAX_TASK || task.contains('\0') {
        return Err(Error::new(
            Code::PackageDenied,
            "a task is text, of up to 64 KiB",
        ));
    }
    if caller.lineage.depth >= DEEPEST || caller.lineage.hand_offs() >= MOST {
        Ok(Ruling::Deny)
    } else if rules.needs_approval(task) {
        Ok(Ruling::AskAfresh)
    } else {
        Ok(Ruling::Allow)
    }
}

async fn request(caller: &Caller<'_>, agent: &str, task: &str) -> Result<Request> {
    let state = &caller.runner.state;
    let parent = &caller.plan.policy;
    let mut layer = policy::parse(&policy::to_toml(parent), "the turn's policy")?;
    // The parent's image is its environment, already built.
    let has_environment = layer.environment.take().is_some();
    if parent.agent.as_deref() != Some(agent) {
        layer.agent = Some(Text(agents::named(state, agent)?));
        layer.image.take_if(|_| !has_environment);
        layer.share = Default::default();
    }
    agents::resolve(state, &mut layer)?;
    layer.workspace.enabled = Some(parent.workspace.is_some());
    layer.workspace.outputs = None;
    layer.network.publish = None;
    // The parent's presets were written out as hosts.
    let with_mirrors =
        |policy: &mut Policy| policy.network.mirrors = parent.network.mirrors.clone();
    let mut grants = grants::resolve_layer(caller.runner, layer, false, &with_mirrors).await?;
    grants.for_presets = caller.plan.for_presets.clone();

    // The other agent's file names a provider, which must be one that the parent has.
    let mut bound = Layer::default();
    bound.model.providers = Some(
        parent
            .providers
            .iter()
            .map(Text::parse)
            .collect::<Result<_>>()?,
    );
    grants.policy = grants.policy.narrow(&bound)?;

    grants.env_values = caller.plan.command.env.clone();
    grants
        .env_values
        .retain(|name, _| parent.env.contains(name));
    Ok(Request {
        prompt: Some(task.into()),
        models: caller.plan.models.clone(),
        ..Request::new(grants)
    })
}

/// The turn is killed if its parent's command ends first.
async fn run(caller: &Caller<'_>, request: Result<Request>, io: Io) -> Report {
    let parents_events = caller.plan.events.clone();
    let events = Events::default().heard_by(move |_, event| {
        if !matches!(event, Event::Start { .. } | Event::End { .. }) {
            parents_events.emit(|| event.clone());
        }
    });
    let recording = Recording {
        parent: Some(caller.turn.clone()),
        events,
        ..Recording::default()
    };
    let (orders, controls) = mpsc::channel(1);
    let io = io.controlled_by(controls);
    let mut running = (caller.start_turn)(
        caller.lineage.child(),
        caller.runner,
        recording,
        request,
        io,
    );
    tokio::select! {
        report = &mut running => report,
        () = caller.command_ended.cancelled() => {
            let _ = orders.try_send(Control::Kill);
            running.await
        }
    }
}

fn as_log(file: &File) -> Result<Output> {
    Ok(Output::log(
        file.try_clone().context(Code::StateFailed, || NO_FILE)?,
        false,
    ))
}

fn read_into(answer: &mut Vec<u8>, mut file: File) -> Result<()> {
    let room = MAX_ANSWER - answer.len() as u64;
    file.rewind().context(Code::StateFailed, || NO_FILE)?;
    file.take(room)
        .read_to_end(answer)
        .context(Code::StateFailed, || NO_FILE)?;
    Ok(())
}
