//! Packages: building them, and running them through the one gate, each call in a turn of its own.
//!
//! A package's code, its answers and the lockfile that lists it are hostile. Its trust comes from
//! the user's own state. Start reading at [`Dispatcher::run`]: `assess.rs` works out what a call
//! would get, `admit.rs` lets it through or not, and `tool.rs`, `mcp/` or `agent.rs` runs it.

mod admit;
mod agent;
mod assess;
mod build;
mod call;
mod conversation;
mod decisions;
pub mod doctor;
mod found;
pub mod guard;
mod host;
pub mod inspect;
pub mod install;
mod limits;
mod mcp;
mod model;
pub mod named_files;
pub mod offers;
mod person;
pub mod publish;
pub mod remote;
pub mod remove;
mod serve;
mod tool;
pub mod trust;
mod unseen;

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::rc::Rc;
use std::time::Instant;

use super::own_turns;
use crate::broker::SharedBudget;
use crate::error::{Code, Error, Result};
use crate::package::gate::{Decision, Trust};
use crate::policy::{Layer, Name};
use crate::sandbox::Runner;
use crate::sandbox::background::Removal;
use crate::state::{State, audit};
use crate::turn::Io;
pub use assess::Assessment;
pub use call::{Call, Mode, Outcome};
pub use found::{Found, find};
pub use limits::time_limit;
pub use person::Person;

/// What all the calls of one command share.
pub struct Dispatcher {
    runner: Runner,
    person: Rc<dyn Person>,
    /// The user's options. Only their limits are for the outermost call alone.
    options: Layer,
    shared_budget: SharedBudget,
    removal: Removal,
    recent: RefCell<HashMap<String, VecDeque<Instant>>>,
    /// With a pool, a server stays up between calls.
    pool: Option<mcp::Pool>,
}

impl Dispatcher {
    pub fn new(runner: &Runner, person: Rc<dyn Person>, options: Layer) -> Self {
        Self {
            runner: runner.within(&options.boundary()),
            person,
            options,
            shared_budget: SharedBudget::default(),
            removal: Removal::for_command_line(),
            recent: RefCell::default(),
            pool: None,
        }
    }

    /// For a caller that may not be the `agentnode` program, and so can't start its helper.
    pub fn waiting_for_removal(self) -> Self {
        Self {
            removal: Removal::Awaited,
            ..self
        }
    }

    pub async fn run(&self, call: &mut Call) -> Outcome {
        let started = Instant::now();
        let id = call
            .recording
            .id
            .get_or_insert_with(|| Name::random().to_string());
        let run_id = Name::parse(id).ok();
        let outcome = match self.admit(call).await {
            Ok(admitted) => self.dispatch(call, admitted).await,
            Err(refusal) => {
                if let Some(error) = refusal.error.clone() {
                    own_turns::run(
                        &self.runner,
                        call.recording.clone(),
                        Err(error),
                        Io::default(),
                    )
                    .await;
                }
                *refusal
            }
        };
        Outcome {
            run_id,
            duration_ms: started.elapsed().as_millis() as u64,
            ..outcome
        }
    }

    async fn dispatch(&self, call: &Call, admitted: Assessment) -> Outcome {
        let policy = admitted.policy();
        let trust = admitted.found.trust;
        let metadata = &admitted.found.metadata;
        let runtime = if metadata.agent().is_some() {
            "agent".into()
        } else {
            metadata.runtime.clone()
        };
        let mut outcome = match (call.mode, runtime.as_str()) {
            (Mode::Subprocess | Mode::Direct, _) => self.call_on_host(call, admitted).await,
            (_, "agent") => Box::pin(self.call_agent(call, admitted)).await,
            (_, "mcp") => self.call_server(call, admitted).await,
            _ => self.call_tool(call, admitted).await,
        };
        // A tool's own error may quote its input, so only the code is recorded.
        let ending = outcome.error.as_ref().map_or("True".into(), |error| {
            format!("False error={}", error.code.name())
        });
        let ended = Decision::new(
            outcome.error.is_none().into(),
            "runner.dispatch",
            format!("runtime={runtime} success={ending}"),
        );
        let events: &[_] = if runtime == "mcp" {
            &["mcp_run", "runtime_run"]
        } else {
            &["runtime_run"]
        };
        for event in events {
            let recorded = self.record(event, call, Some(trust), &ended, ()).await;
            outcome.error = outcome.error.or(recorded.err());
        }
        Outcome {
            policy: Some(policy),
            ..outcome
        }
    }

    async fn record(
        &self,
        event: &'static str,
        call: &Call,
        trust: Option<Trust>,
        decision: &Decision,
        details: impl serde::Serialize + Send + 'static,
    ) -> Result<()> {
        let slug = call.slug.clone();
        let tool = call.recorded_tool().map(String::from);
        let run = call.recording.id.clone();
        let Decision {
            action,
            source,
            reason,
            ..
        } = decision.clone();
        let append = move |state: &State| {
            let subject = audit::Subject::Package {
                slug: &slug,
                tool: tool.as_deref(),
                trust,
                source: &source,
                run: run.as_deref(),
            };
            audit::append(
                state,
                &audit::Record {
                    event,
                    subject,
                    action,
                    reason,
                    details,
                },
            )
        };
        self.runner.state.on_own_thread(append).await
    }
}

fn interrupted() -> Error {
    Error::new(Code::Interrupted, "interrupted")
}
