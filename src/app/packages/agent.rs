//! Runs an agent package. Its tools and its model are the host's to call, within the manifest's
//! limits.

use std::time::Duration;

use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::conversation::{Peer, Refusal, converse, result_of};
use super::model::Model;
use super::tool::{CALLER, job, python_request};
use super::{Assessment, Call, Dispatcher, Outcome, interrupted, offers};
use crate::error::{Code, Error, Result};
use crate::json::Json;
use crate::package::gate::{Decision, Trust, Verdict};
use crate::package::metadata::Agent;
use crate::package::parse_target;
use crate::package::steps::{Scope, Step};
use crate::policy::Name;
use crate::state::runs::RunLog;
use crate::turn::Recording;
use crate::wire::message::TREE;

const CONTEXT: (&str, &str) = ("agent_context.py", include_str!("python/agent_context.py"));
/// How many agents may be above a call.
const MAX_DEPTH: usize = 3;
/// The rest are only counted, so that an agent can't flood the audit log.
const REFUSALS_RECORDED: u64 = 50;

struct Run<'a> {
    dispatcher: &'a Dispatcher,
    call: &'a Call,
    agent: &'a Agent,
    id: Name,
    trust: Trust,
    model: Model,
    log: RunLog,
    /// Found when it first asks for them.
    offered: Option<Vec<Value>>,
    told: std::collections::HashSet<String>,
    tool_calls: u64,
    tool_refusals: u64,
}

impl Dispatcher {
    pub(super) async fn call_agent(&self, call: &Call, admitted: Assessment) -> Outcome {
        let Assessment {
            found,
            grants,
            settings,
            model,
            ..
        } = admitted;
        let agent = &found.metadata.agent().cloned().unwrap_or_default();
        let id = call
            .recording
            .id
            .as_deref()
            .and_then(|id| Name::parse(id).ok())
            .unwrap_or_else(Name::random);
        let model = Model::new(model, agent, &settings);
        let log = RunLog::start(&id, &call.slug);
        let mut run = Run {
            dispatcher: self,
            call,
            agent,
            id,
            trust: found.trust,
            model,
            log,
            offered: None,
            told: Default::default(),
            tool_calls: 0,
            tool_refusals: 0,
        };
        let (mode, result) = if let Some(steps) = agent.steps() {
            let limit = grants
                .policy
                .limits
                .timeout_ms
                .map_or(Duration::MAX, Duration::from_millis);
            ("agent", run.follow_within(steps, limit).await)
        } else {
            let mut request = self.for_package(
                python_request(grants, &[CALLER, CONTEXT]),
                &found.package,
                call,
            );
            request.models.is_host_only = true;
            let job = run.job(
                agent
                    .entrypoint
                    .as_ref()
                    .unwrap_or(&found.metadata.entrypoint),
            );
            let recording = call.recording.clone();
            let (result, report) = converse(
                &self.runner,
                recording,
                request,
                &call.cancel,
                async |peer| run.serve(peer, &job).await,
            )
            .await;
            self.person.turn_ended(&report);
            ("agent_sandbox", result)
        };
        let recorded = run.finish(result.as_ref().err()).await;
        match (result, recorded) {
            (Ok(_), Err(error)) => Outcome::new(mode, Err(error)),
            (result, _) => Outcome::new(mode, result),
        }
    }
}

impl Run<'_> {
    fn job(&self, entrypoint: &str) -> Json {
        let agent = self.agent;
        let mut arguments = self.call.input.clone();
        let mut job = job(TREE, entrypoint, None);
        let context = json!({
            "goal": arguments.take("goal").map_or(agent.goal.as_str().into(), |goal| goal.to_value()),
            "run_id": self.id,
            "system_prompt": agent.system_prompt,
            "allowed_packages": agent.tool_access.allowed_packages,
            "max_tool_calls": agent.limits.max_tool_calls,
            "max_iterations": agent.limits.max_iterations,
            "stop_on_consecutive_errors": agent.termination.stop_on_consecutive_errors,
            "llm": self.model.described(),
        });
        job.set("agent", (&context).into());
        job.set("arguments", arguments);
        job
    }

    async fn serve(&mut self, peer: &mut Peer, job: &Json) -> Result<Json> {
        peer.send(job).await?;
        loop {
            let mut asked = peer.receive().await?;
            let answer = match asked.take("ask").as_ref().and_then(Json::as_str) {
                None => return result_of(asked),
                Some("tools") => Ok(Json::of(&self.offered_tools())),
                Some("model") => {
                    let completing = self.call_model(peer, &asked);
                    peer.over
                        .run_until_cancelled(completing)
                        .await
                        .ok_or_else(interrupted)?
                }
                Some(_) => {
                    let arguments = asked.take("arguments").unwrap_or(Json::Null);
                    let slug = asked.get("slug").as_str().unwrap_or_default();
                    let target = match asked.get("tool").as_str() {
                        Some(tool) => format!("{slug}:{tool}"),
                        None => slug.into(),
                    };
                    let outcome = self.call_tool(&target, arguments, &peer.over).await;
                    outcome.map(|outcome| outcome.to_json())
                }
            };
            let reply = match answer {
                Ok(answer) => Json::object([("answer", answer)]),
                Err((kind, why)) => {
                    Json::object([("refused", kind.into()), ("why", why.as_str().into())])
                }
            };
            peer.send(&reply).await?;
        }
    }

    fn offered_tools(&mut self) -> Vec<Value> {
        let state = &self.dispatcher.runner.state;
        let allowed = &self.agent.tool_access.allowed_packages;
        self.offered
            .get_or_insert_with(|| offers::offered_to_agent(state, allowed))
            .clone()
    }

    async fn call_model(&mut self, peer: &Peer, asked: &Json) -> Result<Json, Refusal> {
        let tools = if *asked.get("with_tools") == Json::Bool(true) {
            self.offered_tools()
        } else {
            Vec::new()
        };
        let messages = asked.get("messages").to_value();
        let completion = self
            .model
            .complete(peer.brokers.first(), messages, &tools)
            .await;
        self.log
            .add("llm_call", json!({"success": completion.is_ok()}));
        Ok((&completion?).into())
    }

    /// Returns the package and the tool, if the agent may make this call.
    fn permit<'t>(
        &self,
        target: &'t str,
        input: &Json,
    ) -> Result<(&'t str, Option<&'t str>), Refusal> {
        let Ok((slug, tool)) = parse_target(target) else {
            return Err((
                "allowlist",
                "that is not the name of a package and a tool".into(),
            ));
        };
        let allowed = &self.agent.tool_access.allowed_packages;
        if !allowed.iter().any(|allowed| allowed == slug) {
            return Err(("allowlist", format!("{slug} is not in allowed_packages")));
        }
        if self.tool_calls >= self.agent.limits.max_tool_calls {
            return Err((
                "limit",
                format!("the agent has used its max_tool_calls, {}", self.tool_calls),
            ));
        }
        if self.call.callers.len() >= MAX_DEPTH {
            return Err((
                "limit",
                format!("calls may be nested {MAX_DEPTH} deep at most"),
            ));
        }
        if !matches!(input, Json::Object(_)) {
            return Err(("input", "a tool's arguments must be an object".into()));
        }
        Ok((slug, tool))
    }

    async fn record_refusal(&mut self, kind: &str) {
        self.tool_refusals += 1;
        if self.tool_refusals > REFUSALS_RECORDED {
            return;
        }
        // The name is the agent's word, and could carry its input.
        let decision = Decision::new(
            Verdict::Deny,
            format!("agent.{kind}"),
            "a tool call was refused",
        );
        let event = "agent_execution_boundary";
        let _ = self
            .dispatcher
            .record(event, self.call, Some(self.trust), &decision, ())
            .await;
    }

    async fn call_tool(
        &mut self,
        target: &str,
        input: Json,
        over: &CancellationToken,
    ) -> Result<Outcome, Refusal> {
        let permitted = self.permit(target, &input);
        if let Err((kind, _)) = &permitted {
            self.record_refusal(kind).await;
        }
        let (slug, tool) = permitted?;
        self.tool_calls += 1;
        let mut call = Call {
            handling: crate::turn::Handling {
                patch: None,
                ..self.call.handling.clone()
            },
            recording: Recording {
                parent: Some(self.id.clone()),
                ..Recording::default()
            },
            callers: self
                .call
                .callers
                .iter()
                .chain([&self.id])
                .cloned()
                .collect(),
            ..Call::new(slug, tool, input, over.clone())
        };
        let outcome = Box::pin(self.dispatcher.run(&mut call)).await;
        if let Some(error) = &outcome.error
            && error.code.is_refusal()
            && self.told.insert(error.message.clone())
        {
            // The agent may well swallow this, and the user would never learn the fix.
            let fix = error
                .fix
                .as_ref()
                .map(|fix| format!("; {fix}"))
                .unwrap_or_default();
            self.dispatcher.person.tell(&format!(
                "a tool of {} was refused: {error}{fix}",
                self.call.slug
            ));
        }
        let ended = json!({
            "slug": slug,
            "tool_name": call.recorded_tool(),
            "success": outcome.error.is_none(),
            "duration_ms": outcome.duration_ms,
            "turn": outcome.run_id,
        });
        self.log.add("tool_result", ended);
        Ok(outcome)
    }

    async fn follow_within(&mut self, steps: &[Step], limit: Duration) -> Result<Json> {
        let over = self.call.cancel.child_token();
        let outer = self.call.cancel.clone();
        let following = async {
            let result = self.follow(steps, &over).await;
            over.cancel();
            result
        };
        let is_late = async {
            let slept = over.run_until_cancelled(tokio::time::sleep(limit)).await;
            over.cancel();
            slept.is_some()
        };
        match tokio::join!(following, is_late) {
            _ if outer.is_cancelled() => Err(interrupted()),
            (Err(_), true) => Err(Error::new(
                Code::TimedOut,
                format!("it reached its time limit, {} s", limit.as_secs_f64()),
            )),
            (result, _) => result,
        }
    }

    /// The result is that of the last step that ran.
    async fn follow(&mut self, steps: &[Step], over: &CancellationToken) -> Result<Json> {
        let mut scope = Scope {
            input: &self.call.input,
            results: Json::object([]),
        };
        let mut last = Json::Null;
        for (index, step) in steps.iter().enumerate() {
            if !step.is_due(&scope) {
                continue;
            }
            let name = step.name.clone().unwrap_or(format!("step_{index}"));
            let failed = |cause: String| {
                Error::new(
                    Code::ToolFailed,
                    format!("the step `{name}` failed: {cause}"),
                )
            };
            let arguments = step.arguments(&scope).map_err(failed)?;
            let outcome = self
                .call_tool(&step.tool, arguments, over)
                .await
                .map_err(|(_, why)| failed(why))?;
            if let Some(error) = outcome.error {
                return Err(failed(error.message));
            }
            last = outcome.result.unwrap_or(Json::Null);
            scope.results.set(&name, last.clone());
        }
        Ok(last)
    }

    async fn finish(mut self, failure: Option<&Error>) -> Result<()> {
        let reason = failure.map_or("agent_completed".into(), |error| error.code.name());
        self.log.add(
            "run_end",
            json!({"success": failure.is_none(), "reason": reason}),
        );
        let totals = json!({
            "sandbox": true,
            "llm": self.model.totals(),
            "tool_calls": self.tool_calls,
            "tool_refusals": self.tool_refusals,
        });
        let ended = Decision::new(failure.is_none().into(), "agent_sandbox", reason);
        let recorded = self
            .dispatcher
            .record("agent_run", self.call, Some(self.trust), &ended, totals)
            .await;
        let saved = self.log.save(&self.dispatcher.runner.state);
        recorded?;
        saved
    }
}
