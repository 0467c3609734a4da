//! What is said on a turn's socket. Each connection carries one request, and then lines of JSON both ways.

use std::collections::BTreeMap;
use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::receipt::Limit;
use crate::sandbox::{Control, TerminalUse};
use crate::turn::report::LIMIT_REACHED;

/// A connection's first byte. A turn may outlast the release that started it.
pub const VERSION: u8 = 1;
/// Room for the longest command line that Linux can start.
pub const MAX_LINE: u64 = 16 << 20;

#[derive(Serialize, Deserialize)]
pub enum Ask {
    /// It comes with three sockets: the command's stdin, stdout and stderr.
    Exec(Exec),
    /// To the command that this connection started.
    Steer(Control),
    /// It comes with one socket, which then speaks `wire::files`.
    Files,
    Publish {
        port: u16,
        host_port: Option<u16>,
    },
    /// It comes with one socket, which then leads to that port. `host_port` is where the asker was reached.
    Connect {
        port: u16,
        host_port: u16,
    },
    Allow(Widening),
    /// The changes so far. They stay where they are until the connection closes.
    Changes {
        to_apply: bool,
    },
    /// This connection has applied what it wanted of them.
    Applied,
    Stop,
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    /// Something for the user to read. More answers follow.
    Notice(String),
    Done,
    Failed(Error),
    Started {
        pid: u32,
    },
    Ended(Ending),
    /// `room` is what is left of the turn's disk, of `limit`.
    Files {
        room: u64,
        limit: u64,
    },
    Published {
        host_port: u16,
    },
    Changes {
        dir: OsString,
    },
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Exec {
    pub argv: Vec<OsString>,
    pub env: BTreeMap<String, OsString>,
    /// The terminal's type and the locale, as the asker has them.
    pub inherited: Vec<(String, String)>,
    /// From where the turn's own command starts.
    pub cwd: Option<String>,
    pub timeout_ms: Option<u64>,
    pub terminal: TerminalUse,
    /// The receipt doesn't count it among the commands.
    pub is_errand: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Ending {
    pub status: u8,
    pub cut: Option<Cut>,
}

impl Ending {
    /// As `run` would exit.
    pub fn exit_status(self) -> u8 {
        match self.cut {
            Some(Cut::Timeout | Cut::EndOfTurn(Some(_))) => LIMIT_REACHED,
            _ => self.status,
        }
    }
}

/// What ended a command, if it didn't end by itself.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Cut {
    Timeout,
    EndOfTurn(Option<Limit>),
}

#[derive(Default, Serialize, Deserialize)]
pub struct Widening {
    /// As they were typed.
    pub grants: Vec<String>,
    /// The hosts of each preset among those, or in the ceiling.
    pub presets: BTreeMap<String, Vec<String>>,
    pub mirrors: Vec<String>,
    /// What points package managers at their indexes.
    pub env: Vec<(String, String)>,
    pub home_files: Vec<(String, Vec<u8>)>,
}

pub fn as_line(message: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(message).unwrap_or_default();
    line.push(b'\n');
    line
}
