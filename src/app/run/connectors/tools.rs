//! Calls to the tools of packages that the policy shares.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::rc::Rc;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use serde_json::Value;

use super::caller::{Caller, Remarks};
use crate::app::packages::offers::{Offer, as_tool_result, offers};
use crate::app::packages::{Call, Dispatcher, Person, find};
use crate::app::run::lineage::Lineage;
use crate::egress::Egress;
use crate::error::{Code, Error, Result};
use crate::json::Json;
use crate::package::Lockfile;
use crate::policy::{Layer, Level, Policy, Situation, Text};
use crate::state::State;
use crate::turn::Report;

pub struct Tools(Vec<Tool>);

struct Tool {
    offer: Offer,
    level: Level,
    only_reads: bool,
    has_network: bool,
    has_private: bool,
}

/// The calls of one turn.
pub struct ToolCalls<'a> {
    tools: &'a Tools,
    caller: &'a Caller<'a>,
    person: Rc<ByApproval>,
    by_package: HashMap<&'a str, Dispatcher>,
}

impl Tools {
    pub fn find(state: &State, policy: &Policy) -> Result<Self> {
        let mut tools = Vec::new();
        if policy.connectors.is_empty() {
            return Ok(Self(tools));
        }
        let lockfile = Lockfile::read(&Lockfile::path())?;
        for (slug, &level) in &policy.connectors {
            let found = find(state, lockfile.as_ref(), slug)?;
            if found.metadata.agent().is_some() {
                return Err(Error::usage(
                    format!("{slug} is an agent package"),
                    "share an MCP server or a toolpack",
                ));
            }
            for offer in offers(&found, true) {
                tools.push(Tool {
                    level,
                    only_reads: offer
                        .tool
                        .as_deref()
                        .is_some_and(|tool| found.only_reads(tool)),
                    has_network: !found.hosts().is_empty(),
                    has_private: found.has_private_data(),
                    offer,
                });
            }
        }
        Ok(Self(tools))
    }

    /// Those that the level forbids are listed too, so that the agent hears why it can't have them.
    pub fn described(&self) -> Vec<Value> {
        self.0
            .iter()
            .map(|tool| tool.offer.described.clone())
            .collect()
    }

    pub fn note_exposure_to_all(&self, lineage: &Lineage) {
        for tool in &self.0 {
            tool.note_exposure(lineage);
        }
    }
}

impl Tool {
    fn note_exposure(&self, lineage: &Lineage) {
        if self.has_private {
            lineage.note_private_data();
        }
        if self.has_network {
            lineage.note_untrusted_data();
        }
    }
}

impl<'a> ToolCalls<'a> {
    pub fn new(tools: &'a Tools, caller: &'a Caller<'a>, remarks: &Remarks) -> Self {
        let person = Rc::new(ByApproval {
            egress: Arc::clone(&caller.plan.egress),
            remarks: remarks.clone(),
        });
        Self {
            tools,
            caller,
            person,
            by_package: HashMap::new(),
        }
    }

    pub async fn carry_out(&mut self, name: &Value, arguments: &Value) -> Result<Value> {
        let caller = self.caller;
        let Some(tool) = self
            .tools
            .0
            .iter()
            .find(|tool| tool.offer.described["name"] == *name)
        else {
            return Err(Error::new(Code::NotInstalled, "there is no such tool"));
        };
        let slug = tool.offer.slug.as_str();
        let name = tool.offer.tool.as_deref();
        let ruling = tool.level.rule_on(Situation {
            only_reads: tool.only_reads,
            has_network: tool.has_network,
            saw_private: caller.lineage.saw_private_data(),
            saw_untrusted: caller.lineage.saw_untrusted_data(),
        });
        let subject = format!("call {slug}:{}", name.unwrap_or("run"));
        caller
            .decide(
                ruling,
                &subject,
                &arguments.to_string(),
                &self.person.remarks,
            )
            .await?;

        let mut call = Call::new(
            slug,
            name,
            Json::of(arguments),
            caller.command_ended.child_token(),
        );
        call.recording.parent = Some(caller.turn.clone());
        call.is_shared = true;
        let dispatcher = match self.by_package.entry(slug) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let options = files_for(&caller.plan.policy, tool.level)?;
                place.insert(
                    Dispatcher::new(caller.runner, self.person.clone(), options)
                        .waiting_for_removal(),
                )
            }
        };
        let outcome = Box::pin(dispatcher.run(&mut call)).await;
        tool.note_exposure(caller.lineage);
        Ok(as_tool_result(&outcome))
    }
}

/// A connector that declares a workspace gets what the turn got, and no more.
fn files_for(policy: &Policy, level: Level) -> Result<Layer> {
    let mut layer = Layer::default();
    layer.workspace.enabled = Some(policy.workspace.is_some());
    layer.workspace.dir = policy.workspace.clone();
    if policy.read_only || level == Level::Read {
        layer.workspace.read_only = Some(true);
    }
    if let Some(history) = policy.copying.history {
        layer.workspace.history = Some(Text(history.min(Default::default())));
    }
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
    remarks: Remarks,
}

impl Person for ByApproval {
    fn is_there(&self) -> bool {
        true
    }

    fn ask<'a>(&'a self, points: &'a [String], _: &'a str) -> LocalBoxFuture<'a, String> {
        async move {
            let subject = format!("run {}", points.join("; "));
            let is_yes =
                !points.is_empty() && self.egress.asker.allows_this(&subject, None, true).await;
            if is_yes { "y".into() } else { String::new() }
        }
        .boxed_local()
    }

    fn tell(&self, text: &str) {
        self.remarks.add(text);
    }

    fn turn_ended(&self, report: &Report) {
        self.remarks.add_changes_of(report);
    }
}
