//! A task that one agent gives another. That runs under a copy of the first one's policy, and from its budget.

use std::io::{Read, Seek};
use std::sync::atomic::Ordering::Relaxed;

use serde_json::{Value, json};

use super::{Clerk, Lineage, text_result};
use crate::error::{Code, Context, Error, Result};
use crate::events::{Event, Events};
use crate::policy::{self, Policy, Ruling, Text};
use crate::state::{State, agents};
use crate::turn::packages::Person;
use crate::turn::{self, Control, Extras, Io, Output, Recording, Request, grants, sweep};

pub const TOOL: &str = "hand_off";
const MOST: usize = 8;
const DEEPEST: usize = 3;
const MAX_TASK: usize = 64 << 10;
const MAX_ANSWER: u64 = 256 << 10;

pub fn described(state: &State, policy: &Policy) -> Result<Option<Value>> {
    let Some(hand_offs) = &policy.hand_offs else {
        return Ok(None);
    };
    for name in &hand_offs.agents {
        let provider = agents::named(state, name)?.provider;
        if !policy.providers.contains(&provider) {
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

impl Clerk<'_> {
    pub(super) async fn hand_off(&self, arguments: &Value) -> Result<Value> {
        let (
            plan,
            Lineage {
                depth,
                family,
                asking,
            },
        ) = (self.plan, &self.plan.extras.lineage);
        let [agent, task] =
            ["agent", "task"].map(|key| arguments[key].as_str().unwrap_or_default());
        let refuse = |why: &str| Error::new(Code::PackageDenied, why);
        let rules = plan
            .policy
            .hand_offs
            .as_ref()
            .filter(|it| it.agents.contains(agent));
        let rules = rules.ok_or_else(|| refuse("the turn's policy doesn't list that agent"))?;
        if task.trim().is_empty() || task.len() > MAX_TASK || task.contains('\0') {
            return Err(refuse("a task is text, of up to 64 KiB"));
        }
        let ruling = match *depth >= DEEPEST || family.hand_offs.load(Relaxed) >= MOST {
            true => Ruling::Deny,
            false if rules.needs_approval(task) => Ruling::AskAfresh,
            false => Ruling::Allow,
        };
        self.decide(ruling, &format!("hand a task to {agent}"), task)
            .await?;
        family.hand_offs.fetch_add(1, Relaxed);

        let lineage = Lineage {
            depth: depth + 1,
            family: family.clone(),
            asking: asking.clone(),
        };
        let extras = Extras {
            purse: plan.extras.purse.clone(),
            keys: plan.extras.keys.clone(),
            lineage,
            ..Extras::default()
        };
        let request = self.grants_for(agent).await.map(|grants| Request {
            grants,
            prompt: Some(task.into()),
            extras,
            ..Request::default()
        });
        let no_file = || "cannot keep the agent's answer";
        let new_file = || {
            tempfile::tempfile_in(sweep::scratch_dir(self.state, self.turn)?)
                .context(Code::StateFailed, no_file)
        };
        let (answer, complaints) = (new_file()?, new_file()?);
        let (orders, controls) = tokio::sync::mpsc::channel(1);
        let log = |file: &std::fs::File| {
            file.try_clone()
                .map(|file| Output::log(file, false))
                .context(Code::StateFailed, no_file)
        };
        let io = Io {
            controls: Some(controls),
            ..Io::detached(log(&answer)?, log(&complaints)?)
        };

        let parents = plan.events.clone();
        let events = Events::default().heard_by(move |_, event| {
            if !matches!(event, Event::Start { .. } | Event::End { .. }) {
                parents.emit(|| event.clone());
            }
        });
        let recording = Recording {
            parent: Some(self.turn.clone()),
            events,
            ..Recording::default()
        };
        let mut running = Box::pin(turn::run(self.state, recording, request, io));
        let report = tokio::select! {
            report = &mut running => report,
            () = self.over.cancelled() => {
                let _ = orders.try_send(Control::Kill);
                running.await
            }
        };
        family
            .saw_untrusted
            .fetch_or(!report.receipt.egress.allowed.is_empty(), Relaxed);
        self.person.tell(&format!(
            "it handed a task to {agent}, in turn {}",
            report.receipt.id
        ));
        report
            .notices
            .iter()
            .for_each(|notice| self.person.tell(notice));
        self.person.turn_ended(&report);

        let mut bytes = Vec::new();
        for mut file in [answer]
            .into_iter()
            .chain((report.exit_status() != 0).then_some(complaints))
        {
            let room = MAX_ANSWER - bytes.len() as u64;
            file.rewind()
                .and_then(|()| file.take(room).read_to_end(&mut bytes))
                .context(Code::StateFailed, no_file)?;
        }
        let said = report.errors.first().map_or_else(
            || String::from_utf8_lossy(&bytes).into_owned(),
            ToString::to_string,
        );
        Ok(text_result(&said, report.exit_status() != 0))
    }

    async fn grants_for(&self, agent: &str) -> Result<grants::Grants> {
        let parent = &self.plan.policy;
        let mut layer = policy::parse(&policy::to_toml(parent), "the turn's policy")?;
        if parent.agent.as_deref() != Some(agent) {
            (layer.agent, layer.image, layer.share) = (
                Some(Text(agents::named(self.state, agent)?)),
                None,
                Default::default(),
            );
        }
        agents::resolve(self.state, &mut layer)?;
        (layer.workspace.enabled, layer.workspace.outputs) =
            (Some(parent.workspace.is_some()), None);
        let mut grants = grants::settle_layer(self.state, layer, false, None).await?;
        grants
            .policy
            .providers
            .retain(|provider| parent.providers.contains(provider));
        // Its presets were written out as hosts.
        grants.policy.network.mirrors = parent.network.mirrors.clone();
        grants.for_presets = self.plan.for_presets.clone();
        grants.env_values = self
            .plan
            .env
            .iter()
            .filter(|(name, _)| parent.env.contains(*name))
            .map(|(name, value)| (name.clone(), value.clone()))
            .collect();
        Ok(grants)
    }
}
