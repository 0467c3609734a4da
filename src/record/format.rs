//! The lines of `steps.jsonl`: a header, and then each thing as it happened.

use std::collections::BTreeMap;
use std::path::Path;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::broker::Called;
use crate::policy::Name;
use crate::workspace::StoredPath;
use crate::workspace::steps::{Delta, SavedFile};

pub const VERSION: u32 = 1;

#[derive(Clone, Serialize, Deserialize)]
pub struct Header {
    pub version: u32,
    pub id: Name,
    pub started_at: Timestamp,
    pub agent: Option<String>,
    pub prompt: Option<String>,
    pub directory: Option<StoredPath>,
    pub session: Option<Name>,
    /// Tells the session from others of its name.
    pub session_id: Option<Name>,
    /// The turn's grants, as a policy file.
    pub policy: Option<String>,
    /// Those of `--env NAME=VALUE` that hold no secret.
    pub env_values: BTreeMap<String, String>,
    /// As `--engine` named it.
    pub engine: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Line {
    /// The changes that the turn began with.
    Start(Delta),
    Call(Call),
    /// As they were when that step's call began.
    Files {
        step: u64,
        delta: Delta,
        /// The reply had gone on before the look was over.
        is_late: bool,
    },
    Reply(Reply),
    Returned(Returned),
    /// From that step's call to the next.
    Hosts {
        step: u64,
        hosts: Vec<Host>,
    },
    End {
        at_ms: u64,
        delta: Delta,
        conversation: Vec<SavedFile>,
    },
}

#[derive(Serialize, Deserialize)]
pub struct Call {
    pub step: u64,
    /// From the turn's start.
    pub at_ms: u64,
    pub provider: String,
    pub model: String,
    /// The user's words, or the agent's in their place, if they are new.
    pub prompt: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Reply {
    pub step: u64,
    pub at_ms: u64,
    pub text: String,
    pub reasoning: String,
    pub tool_calls: Vec<ToolCall>,
    pub input_tokens: Option<u64>,
    pub output_tokens: Option<u64>,
    pub cost_usd: Option<f64>,
    pub error: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    /// JSON, or the free text that some tools take.
    pub arguments: String,
}

/// What a tool gave back.
#[derive(Serialize, Deserialize)]
pub struct Returned {
    pub step: u64,
    /// Among that step's calls.
    pub place: usize,
    pub output: String,
    pub is_error: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Host {
    pub host: String,
    pub port: Option<u16>,
    pub allowed: bool,
    /// Why it was denied, as a receipt names that.
    pub reason: Option<String>,
}

impl Header {
    pub fn directory(&self) -> Option<&Path> {
        self.directory.as_ref().map(StoredPath::as_path)
    }
}

impl From<&Called> for ToolCall {
    fn from(called: &Called) -> Self {
        Self {
            id: called.id.clone(),
            name: called.name.clone(),
            arguments: called.arguments.clone(),
        }
    }
}

impl ToolCall {
    /// The command or the path, if it has one, and otherwise all of its arguments.
    pub fn subject(&self) -> String {
        let arguments: serde_json::Value =
            serde_json::from_str(&self.arguments).unwrap_or_default();
        let main = ["command", "cmd", "file_path", "path", "url", "pattern"]
            .iter()
            .find_map(|key| arguments[key].as_str());
        main.unwrap_or(&self.arguments).into()
    }

    /// Each name with its value, but for one whose value is `shown` already.
    pub fn other_arguments(&self, shown: &str) -> Vec<(String, String)> {
        let mut others = Vec::new();
        match serde_json::from_str(&self.arguments) {
            Ok(serde_json::Value::Object(arguments)) => {
                for (name, value) in arguments {
                    others.push((name, value.as_str().map_or(value.to_string(), String::from)));
                }
            }
            _ => others.push(("input".into(), self.arguments.clone())),
        }
        others.retain(|(_, value)| value != shown && self.arguments != shown);
        others
    }
}

impl Host {
    pub fn place(&self) -> String {
        match self.port {
            Some(port) => format!("{}:{port}", self.host),
            None => self.host.clone(),
        }
    }
}
