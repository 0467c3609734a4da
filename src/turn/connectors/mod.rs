//! Decides a turn's calls to its connectors, one at a time, and runs each in a turn of its own.

pub mod desk;
mod hand_off;

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::packages::serve::{Offer, as_tool_result, offers};
use super::packages::{Call, Found, Person, Runner, find};
use super::plan::Plan;
use super::{Report, blocking};
use crate::egress::Egress;
use crate::error::{Code, Error, Result};
use crate::json::Json;
use crate::package::Lockfile;
use crate::policy::{Layer, Level, Name, Policy, Ruling, Situation, Text};
use crate::state::asker::Asking;
use crate::state::{State, audit};
use desk::Desk;

/// Of a call's arguments or a task, in a question.
const MOST_SHOWN: usize = 2000;

/// What a turn shares with those that it hands tasks to.
#[derive(Clone, Default)]
pub struct Lineage {
    depth: usize,
    family: Arc<Family>,
    pub asking: Asking,
}

impl Lineage {
    /// For a turn whose prompt may quote the user's files.
    pub fn with_private_data() -> Self {
        Self {
            family: Arc::new(Family {
                saw_private: true.into(),
                ..Family::default()
            }),
            ..Self::default()
        }
    }
}

#[derive(Default)]
struct Family {
    hand_offs: AtomicUsize,
    saw_private: AtomicBool,
    saw_untrusted: AtomicBool,
}

pub struct Connectors {
    pub desk: Arc<Desk>,
    tools: Vec<Tool>,
}

struct Tool {
    offer: Offer,
    level: Level,
    only_reads: bool,
    has_network: bool,
    has_private: bool,
}

impl Connectors {
    /// `None` if the policy shares nothing.
    pub fn of(state: &State, policy: &Policy) -> Result<Option<Self>> {
        if policy.connectors.is_empty() && policy.hand_offs.is_none() {
            return Ok(None);
        }
        let lockfile = if policy.connectors.is_empty() {
            None
        } else {
            Lockfile::read(&Lockfile::path())?
        };
        let mut tools = Vec::new();
        for (slug, &level) in &policy.connectors {
            let found = find(state, lockfile.as_ref(), slug)?;
            if found.terms.agent().is_some() {
                return Err(Error::usage(
                    format!("{slug} is an agent package"),
                    "share an MCP server or a toolpack",
                ));
            }
            tools.extend(
                offers(&found, true)
                    .into_iter()
                    .map(|offer| Tool::of(&found, offer, level)),
            );
        }
        // The others are listed too, so that the agent hears why it can't have them.
        let listed = tools
            .iter()
            .map(|tool| tool.offer.described.clone())
            .chain(hand_off::described(state, policy)?);
        Ok(Some(Self {
            desk: Desk::new(listed.collect()),
            tools,
        }))
    }

    /// Until `over`. Returns what the user should be told.
    pub fn work<'a>(
        &'a self,
        state: &'a State,
        turn: &'a Name,
        plan: &'a Plan,
        over: &'a CancellationToken,
    ) -> LocalBoxFuture<'a, Vec<String>> {
        let person = Rc::new(ByApproval {
            egress: Arc::clone(&plan.egress),
            notices: RefCell::default(),
        });
        let mut clerk = Clerk {
            state,
            turn,
            plan,
            over,
            person,
            runners: HashMap::new(),
        };
        async move {
            let mut inbox = self.desk.inbox.lock().await;
            while let Some(Some((params, reply))) = over.run_until_cancelled(inbox.recv()).await {
                if !reply.is_closed() {
                    let result = clerk.carry_out(&self.tools, &params).await;
                    let _ =
                        reply.send(result.unwrap_or_else(|error| {
                            text_result(&format!("agentnode: {error}"), true)
                        }));
                }
            }
            clerk.person.notices.take()
        }
        .boxed_local()
    }
}

impl Tool {
    fn of(found: &Found, offer: Offer, level: Level) -> Self {
        let only_reads = offer
            .tool
            .as_deref()
            .is_some_and(|tool| found.only_reads(tool));
        Self {
            offer,
            level,
            only_reads,
            has_network: !found.hosts().is_empty(),
            has_private: found.has_private_data(),
        }
    }
}

fn text_result(text: &str, is_error: bool) -> Value {
    json!({"content": [{"type": "text", "text": text}], "isError": is_error})
}

fn shown(text: &str) -> String {
    match text.chars().count().saturating_sub(MOST_SHOWN) {
        0 => text.into(),
        more => format!("{text:.MOST_SHOWN$} AND {more} MORE CHARACTERS"),
    }
}

struct Clerk<'a> {
    state: &'a State,
    turn: &'a Name,
    plan: &'a Plan,
    over: &'a CancellationToken,
    person: Rc<ByApproval>,
    runners: HashMap<String, Runner>,
}

impl Clerk<'_> {
    async fn carry_out(&mut self, tools: &[Tool], params: &Value) -> Result<Value> {
        let (policy, family) = (&self.plan.policy, &self.plan.extras.lineage.family);
        let has_private = policy.workspace.is_some()
            || !policy.copying.files.is_empty()
            || !policy.copying.share.is_empty()
            || !policy.secrets.is_empty();
        let reaches_the_web = policy.model.hosted_tools.iter().flatten().next().is_some()
            || policy.model.url_inputs == Some(true);
        family.saw_private.fetch_or(has_private, Relaxed);
        family.saw_untrusted.fetch_or(
            !self.plan.egress.record().allowed.is_empty() || reaches_the_web,
            Relaxed,
        );
        // Its earlier turns may have seen all that it is granted.
        if self
            .plan
            .session
            .as_ref()
            .is_some_and(|session| session.record().turns > 1)
        {
            family
                .saw_private
                .fetch_or(tools.iter().any(|tool| tool.has_private), Relaxed);
            let has_hosts = !policy.network.if_approved().allow.is_empty();
            family.saw_untrusted.fetch_or(
                has_hosts || tools.iter().any(|tool| tool.has_network),
                Relaxed,
            );
        }
        let arguments = Some(&params["arguments"])
            .filter(|it| it.is_object())
            .cloned()
            .unwrap_or(json!({}));
        if params["name"] == hand_off::TOOL {
            return self.hand_off(&arguments).await;
        }
        let tool = tools
            .iter()
            .find(|tool| tool.offer.described["name"] == params["name"]);
        let tool = tool.ok_or_else(|| Error::new(Code::NotInstalled, "there is no such tool"))?;
        let Tool {
            offer: Offer {
                slug, tool: name, ..
            },
            level,
            only_reads,
            has_network,
            ..
        } = tool;
        let (saw_private, saw_untrusted) = (
            family.saw_private.load(Relaxed),
            family.saw_untrusted.load(Relaxed),
        );
        let ruling = level.rule_on(Situation {
            only_reads: *only_reads,
            has_network: *has_network,
            saw_private,
            saw_untrusted,
        });
        self.decide(
            ruling,
            &format!("call {slug}:{}", name.as_deref().unwrap_or("run")),
            &arguments.to_string(),
        )
        .await?;

        let mut call = Call::new(
            slug,
            name.as_deref(),
            Json::of(&arguments),
            self.over.child_token(),
        );
        (call.recording.parent, call.is_shared) = (Some(self.turn.clone()), true);
        if !self.runners.contains_key(slug) {
            self.runners.insert(
                slug.clone(),
                Runner::new(self.state, self.person.clone(), files_for(policy, *level)?)
                    .waiting_for_removal(),
            );
        }
        let outcome = Box::pin(self.runners[slug].run(&mut call)).await;
        family.saw_private.fetch_or(tool.has_private, Relaxed);
        family.saw_untrusted.fetch_or(*has_network, Relaxed);
        Ok(as_tool_result(&outcome))
    }

    /// `detail` is shown to the user, and never recorded.
    async fn decide(&self, ruling: Ruling, subject: &str, detail: &str) -> Result<()> {
        let asking = self.plan.egress.asker.allows_this(
            subject,
            Some(shown(detail)),
            ruling == Ruling::AskAfresh,
        );
        let refusal = match ruling {
            Ruling::Allow => None,
            Ruling::Deny => Some("the turn's policy doesn't allow it"),
            Ruling::Ask | Ruling::AskAfresh => (self.over.run_until_cancelled(asking).await
                != Some(true))
            .then_some("it needs a yes, and got none"),
        };
        let (state, turn, reason) = (self.state.clone(), self.turn.clone(), subject.to_owned());
        let recording = blocking::run(move || {
            let (subject, action) = (audit::Subject::Turn(&turn), refusal.is_none().into());
            audit::append(
                &state,
                &audit::Record {
                    event: "connector",
                    subject,
                    action,
                    reason,
                    details: (),
                },
            )
        });
        recording.await?;
        refusal.map_or(Ok(()), |why| {
            let refusal = format!("refused to {subject}, as {why}");
            self.person.tell(&refusal);
            Err(Error::new(Code::PackageDenied, refusal))
        })
    }
}

/// A connector that declares a workspace gets what the turn got, and no more.
fn files_for(policy: &Policy, level: Level) -> Result<Layer> {
    let mut layer = Layer::default();
    (layer.workspace.enabled, layer.workspace.dir) =
        (Some(policy.workspace.is_some()), policy.workspace.clone());
    layer.workspace.read_only = (policy.read_only || level == Level::Read).then_some(true);
    layer.workspace.exclude = policy
        .copying
        .exclude
        .iter()
        .map(Text::parse)
        .collect::<Result<_>>()?;
    Ok(layer)
}

/// Puts the gate's questions through the turn's approvals, and keeps its remarks for the summary.
struct ByApproval {
    egress: Arc<Egress>,
    notices: RefCell<Vec<String>>,
}

impl Person for ByApproval {
    fn is_there(&self) -> bool {
        true
    }

    fn ask<'a>(&'a self, points: &'a [String], _: &'a str) -> LocalBoxFuture<'a, String> {
        async move {
            let subject = format!("run {}", points.join("; "));
            if !points.is_empty() && self.egress.asker.allows_this(&subject, None, true).await {
                "y"
            } else {
                ""
            }
            .into()
        }
        .boxed_local()
    }

    fn tell(&self, text: &str) {
        const MOST: usize = 50;
        let mut notices = self.notices.borrow_mut();
        if notices.len() < MOST && !notices.iter().any(|said| said == text) {
            notices.push(text.into());
        }
    }

    fn turn_ended(&self, report: &Report) {
        let (id, counts) = (&report.receipt.id, report.receipt.changes.counts);
        if counts != Default::default() || report.gathered.has_commits {
            self.tell(&format!(
                "a turn that it called has pending changes of its own; see `agentnode diff {id}`"
            ));
        }
    }
}
