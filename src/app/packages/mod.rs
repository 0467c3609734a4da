//! Packages: building them, and running them through the one gate, each call in a turn of its own.

mod admit;
mod agent;
mod assess;
mod build;
mod conversation;
pub mod doctor;
mod found;
mod host;
pub mod install;
mod mcp;
mod model;
pub mod remove;
pub mod serve;
mod tool;
mod unseen;

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::rc::Rc;
use std::time::Instant;

use futures::future::LocalBoxFuture;
use tokio_util::sync::CancellationToken;

use super::own_turns;
use crate::broker::SharedBudget;
use crate::error::{Code, Error, Result};
use crate::json::Json;
use crate::package::gate::{Decision, Trust};
use crate::policy::{Layer, Name};
use crate::sandbox::Runner;
use crate::sandbox::background::Removal;
use crate::state::{State, audit};
use crate::turn::{Handling, Io, Recording, Report};
pub use assess::Assessment;
pub use found::{Found, find};

/// Whoever started the command.
pub trait Person {
    /// Whether there is anyone to answer.
    fn is_there(&self) -> bool;
    /// Shows the points, and returns the answer to the question, in lower case.
    fn ask<'a>(&'a self, points: &'a [String], question: &'a str) -> LocalBoxFuture<'a, String>;
    fn tell(&self, text: &str);
    fn turn_ended(&self, report: &Report);
}

impl dyn Person + '_ {
    async fn confirms(&self, points: &[String], question: &str) -> bool {
        self.is_there()
            && ["y", "yes"].contains(
                &self
                    .ask(points, &format!("{question} [y/N]"))
                    .await
                    .as_str(),
            )
    }
}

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

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Mode {
    #[default]
    Sandbox,
    Subprocess,
    Direct,
}

pub struct Call {
    pub slug: String,
    pub tool: Option<String>,
    pub input: Json,
    pub mode: Mode,
    pub handling: Handling,
    pub recording: Recording,
    pub cancel: CancellationToken,
    /// A policy shares it, which is the user's yes to its permissions and its kind of action.
    pub is_shared: bool,
    /// The agents above this call, outermost first.
    callers: Vec<Name>,
    has_known_tool: Cell<bool>,
}

impl Call {
    /// A name that an agent made up could carry its input.
    fn recorded_tool(&self) -> Option<&str> {
        self.tool
            .as_deref()
            .filter(|_| self.callers.is_empty() || self.has_known_tool.get())
    }

    pub fn new(slug: &str, tool: Option<&str>, input: Json, cancel: CancellationToken) -> Self {
        let (mode, recording) = (Mode::Sandbox, Recording::default());
        Self {
            slug: slug.into(),
            tool: tool.map(String::from),
            input,
            mode,
            handling: Default::default(),
            recording,
            cancel,
            is_shared: false,
            callers: Vec::new(),
            has_known_tool: Cell::new(false),
        }
    }
}

pub struct Outcome {
    /// The Python SDK's name for how it ran, or why it didn't.
    pub mode_used: &'static str,
    pub result: Option<Json>,
    pub error: Option<Error>,
    run_id: Option<Name>,
    policy: Option<Json>,
    duration_ms: u64,
}

impl Outcome {
    fn new(mode_used: &'static str, result: Result<Json>) -> Self {
        let (result, error) =
            result.map_or_else(|error| (None, Some(error)), |result| (Some(result), None));
        let mode_used = match error.as_ref().map(|error| error.code) {
            Some(
                Code::EngineUnavailable
                | Code::EngineUnsupported
                | Code::HardeningDropped
                | Code::ImageMissing
                | Code::GuestMissing,
            ) => "sandbox_unavailable",
            Some(Code::SecretMissing) => "credentials_missing",
            _ => mode_used,
        };
        Self {
            mode_used,
            result,
            error,
            run_id: None,
            policy: None,
            duration_ms: 0,
        }
    }

    /// The layout of the SDK's `run --json`.
    pub fn to_json(&self) -> Json {
        let code = self.error.as_ref().map(|error| error.code);
        let always = [
            ("success", Json::Bool(code.is_none())),
            ("mode_used", self.mode_used.into()),
            ("duration_ms", self.duration_ms.into()),
            ("timed_out", Json::Bool(code == Some(Code::TimedOut))),
        ];
        let when_set = [
            ("result", self.result.clone()),
            (
                "error",
                self.error
                    .as_ref()
                    .map(|error| error.message.as_str().into()),
            ),
            ("error_code", code.map(|code| Json::of(&code))),
            ("run_id", self.run_id.as_ref().map(|id| id.as_str().into())),
            ("policy", self.policy.clone()),
        ];
        Json::object(
            always.into_iter().chain(
                when_set
                    .into_iter()
                    .filter_map(|(key, value)| Some((key, value?))),
            ),
        )
    }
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
        let (policy, trust, terms) = (
            admitted.policy(),
            admitted.found.trust,
            &admitted.found.terms,
        );
        let runtime = if terms.agent().is_some() {
            "agent".into()
        } else {
            terms.runtime.clone()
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
        let events = (runtime == "mcp")
            .then_some("mcp_run")
            .into_iter()
            .chain(["runtime_run"]);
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
