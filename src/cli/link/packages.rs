//! `run_tool` and `AgentNodeRuntime`: the program calls a package, and answers the gate's questions.

use std::cell::RefCell;
use std::rc::Rc;

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::caller::Caller;
use crate::app::packages::named_files::{Naming, Shared};
use crate::app::packages::offers::offers;
use crate::app::packages::{self, Assessment, Call, Dispatcher, Mode, Person, inspect};
use crate::cli::{console, startup};
use crate::error::{Code, Error, Result};
use crate::json::Json;
use crate::package::gate::{Decision, Trust};
use crate::package::{Lockfile, Registry};
use crate::policy::Layer;
use crate::sandbox::Runner;
use crate::state::{State, switched_on};
use crate::turn::Report;

/// The source of the objection to a package's use of secrets.
const CONSENT: &str = "consent";

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ask {
    Call(Order),
    List {},
    Search { query: String },
}

#[derive(Deserialize)]
pub struct Order {
    slug: String,
    tool: Option<String>,
    /// As JSON, so that its numbers keep their spelling.
    input: String,
    mode: String,
    timeout: Option<String>,
    least_trust: Option<String>,
    naming: Naming,
    /// Which callbacks the program has.
    confirms: bool,
    consents: bool,
}

#[derive(Default, Deserialize)]
struct Reply {
    agreed: bool,
    /// For how long a consent is remembered.
    lifetime: String,
}

pub async fn answer(runner: &Runner, ask: Ask, caller: &Caller) -> Result<Value> {
    match ask {
        Ask::Call(order) => call(runner, order, caller).await,
        Ask::List {} => {
            let lockfile = Lockfile::read(&Lockfile::path())?;
            let mut rows = inspect::list(&runner.state)?;
            let entries = lockfile.iter().flat_map(Lockfile::entries);
            for (row, (slug, entry)) in rows.iter_mut().zip(entries) {
                let found = packages::find(&runner.state, lockfile.as_ref(), slug);
                let tools = found.iter().flat_map(|found| offers(found, false));
                row["tool_specs"] = tools.map(|offer| offer.described).collect();
                row["capability_ids"] = entry.get("capability_ids").to_value();
            }
            Ok(rows.into())
        }
        Ask::Search { query } => {
            let registry = Registry::configured(&runner.state)?;
            caller.while_there(registry.search(&query)).await
        }
    }
}

/// Gives the outcome as JSON in a string.
async fn call(runner: &Runner, order: Order, caller: &Caller) -> Result<Value> {
    startup::check_engine(runner)?;
    let state = &runner.state;
    let mode = clap::ValueEnum::from_str(&order.mode, true)
        .map_err(|cause| Error::usage(cause, "leave the mode out"))?;
    let mut input = Json::parse(&order.input).map_err(|cause| {
        let cause = format!("the arguments can't be used: {cause}");
        Error::usage(cause, "give plain data")
    })?;
    let mut options = Layer::default();
    // If it isn't found, the gate says why, and records that.
    if let Ok(found) = packages::find(
        state,
        Lockfile::read(&Lockfile::path()).ok().flatten().as_ref(),
        &order.slug,
    ) {
        if let Some(least) = &order.least_trust
            && found.trust < Trust::parse(least)?
        {
            let cause = format!("{} is {}, and not {least}", order.slug, found.trust);
            return Err(Error::new(Code::PackageDenied, cause));
        }
        if mode != Mode::Direct {
            options.limits.timeout = packages::time_limit(&found, order.timeout.as_deref())?;
        }
    }
    let mut shared = Shared::default();
    if mode == Mode::Sandbox {
        shared = Shared::named_in(&mut input, &order.naming)?;
        shared.grant_in(&mut options);
    }

    let cancel = CancellationToken::new();
    let mut call = Call::new(&order.slug, order.tool.as_deref(), input, cancel.clone());
    call.mode = mode;
    call.is_from_python = true;
    let (replying, replies) = mpsc::channel(1);
    let may_ask = !switched_on("AGENTNODE_NON_INTERACTIVE");
    let program = Program {
        state: state.clone(),
        caller: caller.clone(),
        replies: replies.into(),
        confirms: order.confirms && may_ask,
        consents: order.consents && may_ask,
        lifetime: RefCell::default(),
    };
    let dispatcher = Dispatcher::new(runner, Rc::new(program), options);
    let listening = async {
        while let Some(Ok(reply)) = caller.next().await {
            let _ = replying.try_send(reply);
        }
        cancel.cancel();
        std::future::pending().await
    };
    let mut outcome = tokio::select! {
        outcome = Box::pin(dispatcher.run(&mut call)) => outcome,
        never = listening => never,
    };
    if let Some(result) = &mut outcome.result {
        shared.restore_names(result);
    }
    if let Some(error) = &mut outcome.error {
        if error.code == Code::NeedsConfirmation && may_ask {
            outcome.mode_used = "policy_prompt";
        }
        if let Some(fix) = error.fix.take() {
            error.message = format!("{}; {fix}", error.message);
        }
    }
    Ok(outcome.to_json().line().into())
}

struct Program {
    state: State,
    caller: Caller,
    replies: tokio::sync::Mutex<mpsc::Receiver<Reply>>,
    confirms: bool,
    consents: bool,
    /// From its last reply.
    lifetime: RefCell<String>,
}

/// Those that the confirmation callback answers.
fn objections_of(assessment: &Assessment) -> Vec<&Decision> {
    let all = assessment.objections();
    all.filter(|decision| decision.source != CONSENT).collect()
}

impl Program {
    async fn agrees(&self, question: Value) -> bool {
        let mut replies = self.replies.lock().await;
        self.caller.tell("question", question).await;
        let reply = replies.recv().await.unwrap_or_default();
        self.lifetime.replace(reply.lifetime);
        reply.agreed
    }
}

impl Person for Program {
    /// A program won't end what runs too long.
    fn is_there(&self) -> bool {
        false
    }

    fn can_confirm(&self, assessment: &Assessment) -> bool {
        (self.confirms || objections_of(assessment).is_empty())
            && (self.consents || assessment.consent.is_none())
    }

    fn confirms_call<'a>(&'a self, assessment: &'a Assessment) -> LocalBoxFuture<'a, bool> {
        let asking = async move {
            let objections = objections_of(assessment);
            if let Some(first) = objections.first() {
                let reasons: Vec<_> = objections.iter().map(|one| one.reason.as_str()).collect();
                let question = json!({
                    "slug": assessment.found.package.slug,
                    "tool": assessment.tool,
                    "entry": assessment.found.package.entry().to_value(),
                    "decision": {
                        "action": first.action,
                        "reason": reasons.join("; "),
                        "source": first.source,
                        "action_types": assessment.action_types,
                        "risk_level": assessment.risk,
                        "mitigations": Vec::from_iter(objections.iter().filter_map(|one| one.fix.as_ref())),
                        "guard_chain": Vec::from_iter(objections.iter().map(|one| &one.source)),
                    },
                });
                if !self.agrees(question).await {
                    return false;
                }
            }
            match &assessment.consent {
                Some(consent) => self.agrees(json!({"consent": consent})).await,
                None => true,
            }
        };
        asking.boxed_local()
    }

    /// The only other question of a call is for how long a consent is remembered.
    fn ask<'a>(&'a self, _: &'a [String], _: &'a str) -> LocalBoxFuture<'a, String> {
        std::future::ready(self.lifetime.take()).boxed_local()
    }

    fn tell(&self, text: &str) {
        console::say(text);
    }

    fn turn_ended(&self, report: &Report) {
        crate::cli::summary::show_for_package(&self.state, report);
    }
}
