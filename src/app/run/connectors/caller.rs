//! The turn that makes a call, and the decision on whether it may.

use std::cell::RefCell;
use std::rc::Rc;

use futures::future::LocalBoxFuture;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use crate::app::run::lineage::Lineage;
use crate::error::{Code, Error, Result};
use crate::policy::{Name, Ruling};
use crate::sandbox::Runner;
use crate::state::audit;
use crate::turn::{Io, Plan, Recording, Report, Request};

/// Of a call's arguments or a task, in a question.
const MOST_SHOWN: usize = 2000;
const MOST_REMARKS: usize = 50;

/// Runs a turn that may have connectors of its own.
type StartTurn = fn(Lineage, &Runner, Recording, Result<Request>, Io) -> LocalBoxFuture<'_, Report>;

pub struct Caller<'a> {
    pub runner: &'a Runner,
    pub turn: &'a Name,
    pub plan: &'a Plan,
    pub lineage: &'a Lineage,
    pub command_ended: CancellationToken,
    pub start_turn: StartTurn,
}

/// What the user is told about the calls, once the turn is over.
#[derive(Clone, Default)]
pub struct Remarks(Rc<RefCell<Vec<String>>>);

impl Caller<'_> {
    /// Notes what the turn may have seen so far, which decides what it may send out unasked.
    pub(super) fn note_exposure(&self) {
        let policy = &self.plan.policy;
        if policy.workspace.is_some()
            || !policy.copying.files.is_empty()
            || !policy.copying.share.is_empty()
            || !policy.secrets.is_empty()
        {
            self.lineage.note_private_data();
        }
        let has_hosted_tools = policy
            .model
            .hosted_tools
            .as_ref()
            .is_some_and(|tools| !tools.is_empty());
        if has_hosted_tools
            || policy.model.url_inputs == Some(true)
            || !self.plan.egress.record().allowed.is_empty()
        {
            self.lineage.note_untrusted_data();
        }
    }

    /// Asks the user if the ruling says so, and records the decision. A refusal is an error.
    /// `detail` is shown to the user, and never recorded.
    pub(super) async fn decide(
        &self,
        ruling: Ruling,
        subject: &str,
        detail: &str,
        remarks: &Remarks,
    ) -> Result<()> {
        let refusal = match ruling {
            Ruling::Allow => None,
            Ruling::Deny => Some("the turn's policy doesn't allow it"),
            Ruling::Ask | Ruling::AskAfresh => {
                let asking = self.plan.egress.asker.allows_this(
                    subject,
                    Some(shown(detail)),
                    ruling == Ruling::AskAfresh,
                );
                match self.command_ended.run_until_cancelled(asking).await {
                    Some(true) => None,
                    _ => Some("it needs a yes, and got none"),
                }
            }
        };
        self.log(subject, refusal.is_none()).await?;
        let Some(why) = refusal else { return Ok(()) };
        let refusal = format!("refused to {subject}, as {why}");
        remarks.add(&refusal);
        Err(Error::new(Code::PackageDenied, refusal))
    }

    async fn log(&self, subject: &str, is_allowed: bool) -> Result<()> {
        let turn = self.turn.clone();
        let reason = subject.to_owned();
        let logging = self.runner.state.on_own_thread(move |state| {
            let subject = audit::Subject::Turn(&turn);
            let record = audit::Record {
                event: "connector",
                subject,
                action: is_allowed.into(),
                reason,
                details: (),
            };
            audit::append(state, &record)
        });
        logging.await
    }
}

impl Remarks {
    pub fn add(&self, text: &str) {
        let mut remarks = self.0.borrow_mut();
        if remarks.len() < MOST_REMARKS && !remarks.iter().any(|said| said == text) {
            remarks.push(text.into());
        }
    }

    pub fn add_changes_of(&self, report: &Report) {
        if report.receipt.changes.counts != Default::default() || report.gathered.has_commits {
            let id = &report.receipt.id;
            self.add(&format!(
                "a turn that it called has pending changes of its own; see `agentnode diff {id}`"
            ));
        }
    }

    pub fn take(&self) -> Vec<String> {
        self.0.take()
    }
}

/// An MCP `CallToolResult`.
pub fn text_result(text: &str, is_error: bool) -> Value {
    json!({"content": [{"type": "text", "text": text}], "isError": is_error})
}

fn shown(text: &str) -> String {
    match text.chars().count().saturating_sub(MOST_SHOWN) {
        0 => text.into(),
        more => format!("{text:.MOST_SHOWN$} AND {more} MORE CHARACTERS"),
    }
}
