//! What the Python package asks. Each is a line of JSON.
//!
//! The answer is lines too, each an object with one key. `notice`, `started`, `event` and `question` may come
//! first, and the last is `done` or `error`. Meanwhile the program may send a `Steer`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Deserialize;

use crate::policy::Name;
use crate::sandbox::Control;

/// The byte that carries a request's sockets.
pub const VERSION: u8 = 1;

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ask {
    /// With its stdin, stdout and stderr.
    Run(Run),
    Join {
        name: String,
    },
    OfTurn {
        turn: Name,
        ask: OfTurn,
    },
    #[cfg(feature = "packages")]
    Packages(super::packages::Ask),
}

#[derive(Deserialize)]
pub struct Run {
    /// Those of `agentnode run`.
    pub options: Vec<String>,
    pub prompt: Option<String>,
    pub command: Vec<String>,
    /// It waits for commands.
    pub is_idle: bool,
    /// By provider.
    pub keys: BTreeMap<String, String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OfTurn {
    /// With its stdin, stdout and stderr.
    Exec(Exec),
    /// With a stream for the content.
    ReadFile {
        path: String,
        limit: u64,
    },
    /// With a stream of the content.
    WriteFile {
        path: String,
    },
    ListFiles {
        path: String,
        depth: u32,
    },
    CopyIn {
        from: PathBuf,
        to: String,
    },
    CopyOut {
        from: String,
        to: PathBuf,
    },
    Port {
        port: String,
    },
    Allow {
        hosts: Vec<String>,
    },
    Changes {},
    /// With a stream for the patch.
    Diff {
        with_binary: bool,
    },
    Apply(Apply),
    Discard {},
}

#[derive(Deserialize)]
pub struct Exec {
    pub argv: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub cwd: Option<String>,
    pub timeout: Option<String>,
    /// Rows and columns.
    pub terminal: Option<(u16, u16)>,
}

#[derive(Deserialize)]
pub struct Apply {
    pub paths: Vec<PathBuf>,
    pub branch: Option<String>,
    pub sensitive: bool,
    pub skip_sensitive: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Steer {
    Control(Control),
    /// To a turn's question.
    Answer {
        id: String,
        allowed: bool,
    },
}
