//! Calls to the tools of the packages and the remote servers that the policy shares.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::rc::Rc;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::{LocalBoxFuture, join_all, try_join_all};
use serde_json::Value;
use tokio::sync::Mutex;

use super::caller::{Caller, Remarks};
use crate::app::packages::offers::{Offer, as_tool_result, offers, shared_name};
use crate::app::packages::remote::{self, Connection, Remote};
use crate::app::packages::{Call, Dispatcher, Person, find};
use crate::app::run::lineage::Lineage;
use crate::blocking;
use crate::egress::Egress;
use crate::error::{Code, Error, Result};
use crate::json::Json;
use crate::package::Lockfile;
use crate::policy::{Layer, Level, Policy, Ruling, Situation, Text};
use crate::state::{State, config};
use crate::turn::Report;

const EXPOSED: &str = "the turn has had both private data and untrusted content, so each call to a connector \
    with a network asks; a remote server that no stranger writes to can be added with `mcp add --trusted`";

pub struct Tools {
    tools: Vec<Tool>,
    /// The remote servers, by name.
    connections: Mutex<HashMap<String, Connection>>,
}

struct Tool {
    offer: Offer,
    level: Level,
    only_reads: bool,
    has_network: bool,
    has_private: bool,
    has_untrusted: bool,
}

/// The calls of one turn.
pub struct ToolCalls<'a> {
    tools: &'a Tools,
    caller: &'a Caller<'a>,
    person: Rc<ByApproval>,
    by_package: HashMap<&'a str, Dispatcher>,
}

/// The tools of the packages, and the remote servers, which have yet to be asked for theirs.
fn look_up(state: &State, policy: &Policy) -> Result<(Vec<Tool>, Vec<Remote>)> {
    let mut tools = Vec::new();
    let mut remotes = Vec::new();
    let servers = config::remote_servers(state)?;
    for (slug, &level) in &policy.connectors {
        if let Some(server) = servers.get(slug) {
            let remote = Remote::load(state, slug, server)?;
            remote.check_against(&policy.network)?;
            remote.check_token_stays_out(&policy.env)?;
            remotes.push(remote);
        } else {
            tools.extend(of_package(state, slug, level)?);
        }
    }
    Ok((tools, remotes))
}

fn of_package(state: &State, slug: &str, level: Level) -> Result<Vec<Tool>> {
    let lockfile = Lockfile::read(&Lockfile::path())?;
    let found = find(state, lockfile.as_ref(), slug)?;
    if found.metadata.agent().is_some() {
        return Err(Error::usage(
            format!("{slug} is an agent package"),
            "share an MCP server or a toolpack",
        ));
    }
    let as_tool = |offer: Offer| Tool {
        level,
        only_reads: offer
            .tool
            .as_deref()
            .is_some_and(|tool| found.only_reads(tool)),
        has_network: !found.hosts().is_empty(),
        has_private: found.has_private_data(),
        has_untrusted: !found.hosts().is_empty(),
        offer,
    };
    Ok(offers(&found, true).into_iter().map(as_tool).collect())
}

fn of_remote(connection: &Connection, level: Level) -> Vec<Tool> {
    let slug = &connection.remote.name;
    let as_tool = |tool: &Value| {
        let name = tool["name"].as_str().unwrap_or_default();
        let mut described = tool.clone();
        described["name"] = shared_name(slug, name).into();
        Tool {
            offer: Offer {
                slug: slug.clone(),
                tool: Some(name.into()),
                described,
            },
            level,
            only_reads: remote::only_reads(tool),
            has_network: true,
            has_private: connection.remote.has_credentials(),
            has_untrusted: !connection.remote.is_trusted,
        }
    };
    connection.tools.iter().map(as_tool).collect()
}

impl Tools {
    pub async fn find(state: &State, policy: &Policy) -> Result<Self> {
        let (state, owned) = (state.clone(), policy.clone());
        let (mut tools, remotes) = blocking::run(move || look_up(&state, &owned)).await?;
        let mut connections = HashMap::new();
        for connection in try_join_all(remotes.into_iter().map(Remote::connect)).await? {
            let name = connection.remote.name.clone();
            tools.extend(of_remote(&connection, policy.connectors[&name]));
            connections.insert(name, connection);
        }
        Ok(Self {
            tools,
            connections: connections.into(),
        })
    }

    pub async fn close(&self) {
        join_all(
            self.connections
                .lock()
                .await
                .values_mut()
                .map(Connection::close),
        )
        .await;
    }

    /// Those that the level forbids are listed too, so that the agent hears why it can't have them.
    pub fn described(&self) -> Vec<Value> {
        self.tools
            .iter()
            .map(|tool| tool.offer.described.clone())
            .collect()
    }

    pub fn note_exposure_to_all(&self, lineage: &Lineage) {
        for tool in &self.tools {
            tool.note_exposure(lineage);
        }
    }
}

impl Tool {
    fn note_exposure(&self, lineage: &Lineage) {
        if self.has_private {
            lineage.note_private_data();
        }
        if self.has_untrusted {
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
            .tools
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
        let is_exposed = ruling == Ruling::AskAfresh;
        let remarks = &self.person.remarks;
        let decided = caller
            .decide(ruling, &subject, &arguments.to_string(), remarks)
            .await;
        if decided.is_err() && is_exposed {
            remarks.add(EXPOSED);
        }
        decided?;

        if let Some(connection) = self.tools.connections.lock().await.get(slug) {
            tool.note_exposure(caller.lineage);
            let calling = connection.call(name.unwrap_or_default(), arguments);
            let result = caller.command_ended.run_until_cancelled(calling).await;
            let result = result.unwrap_or(Err(Error::new(Code::ToolFailed, "the turn is over")));
            return result.inspect_err(|error| self.person.remarks.add(&error.message));
        }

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
