//! One call of a package, and its outcome.

use std::cell::Cell;

use tokio_util::sync::CancellationToken;

use crate::error::{Code, Error, Result};
use crate::json::Json;
use crate::policy::Name;
use crate::turn::{Handling, Recording};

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
    /// Its caller grants a file by a path object, and has no options.
    pub is_from_python: bool,
    /// The agents above this call, outermost first.
    pub(super) callers: Vec<Name>,
    pub(super) has_known_tool: Cell<bool>,
}

impl Call {
    /// A name that an agent made up could carry its input.
    pub(super) fn recorded_tool(&self) -> Option<&str> {
        if self.callers.is_empty() || self.has_known_tool.get() {
            self.tool.as_deref()
        } else {
            None
        }
    }

    pub fn new(slug: &str, tool: Option<&str>, input: Json, cancel: CancellationToken) -> Self {
        Self {
            slug: slug.into(),
            tool: tool.map(String::from),
            input,
            mode: Mode::Sandbox,
            handling: Handling::default(),
            recording: Recording::default(),
            cancel,
            is_shared: false,
            is_from_python: false,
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
    pub(super) run_id: Option<Name>,
    pub(super) policy: Option<Json>,
    pub(super) duration_ms: u64,
}

impl Outcome {
    pub(super) fn new(mode_used: &'static str, result: Result<Json>) -> Self {
        let (result, error) = match result {
            Ok(result) => (Some(result), None),
            Err(error) => (None, Some(error)),
        };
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
        let mut json = Json::object([
            ("success", Json::Bool(code.is_none())),
            ("mode_used", self.mode_used.into()),
            ("duration_ms", self.duration_ms.into()),
            ("timed_out", Json::Bool(code == Some(Code::TimedOut))),
        ]);
        if let Some(result) = &self.result {
            json.set("result", result.clone());
        }
        if let Some(error) = &self.error {
            json.set("error", error.message.as_str().into());
            json.set("error_code", Json::of(&error.code));
        }
        if let Some(id) = &self.run_id {
            json.set("run_id", id.as_str().into());
        }
        if let Some(policy) = &self.policy {
            json.set("policy", policy.clone());
        }
        json
    }
}
