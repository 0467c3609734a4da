//! Control messages. The host speaks first, since output written before the attach is lost.

use std::net::{Ipv4Addr, SocketAddrV4};

use super::codec::wire_enum;
use super::frame::StreamId;

/// The copy of the workspace, and the usual working directory.
pub const WORKSPACE: &str = "/workspace";
pub const HOME: &str = "/home/agent";
/// Where a built package is mounted, read-only.
pub const TREE: &str = "/pack";
/// In the tree of an agent that is brought into another image, the directory of its programs.
pub const AGENT_PROGRAMS: &str = "/pack/.agent";
/// How long a spare waits for a runner before it ends itself.
pub const SPARE_WAITS_SECONDS: u64 = 300;
/// How long the host may be silent before the guest holds the command still.
pub const FROZEN_AFTER_SECONDS: u64 = 5;
/// The directories that the command may write to, each on a disk-backed volume of its own.
pub const WRITABLE: [&str; 4] = [WORKSPACE, HOME, "/tmp", "/var/tmp"];
/// Those of them that a session keeps.
pub const LASTING: [&str; 2] = [WORKSPACE, HOME];
/// How the reason starts, if a command has no working directory.
pub const NO_DIRECTORY: &str = "there is no directory";
/// One of the faults in `GuestMessage::Ready`.
pub const HAS_CAPABILITIES: &str = "has capabilities";

wire_enum! {
    HostMessage {
        0 Hello { has_tree: bool },
        1 Heartbeat,
        /// Connections to `listen` arrive as streams. `terminal` is in rows and columns.
        /// `inherited` are the host's variables that nobody named, which the guest fits to the image. `env` beats them.
        /// `path_prefix` goes before `PATH`. `process_limit` is given where the kernel doesn't enforce one.
        /// With no `argv` the turn is idle: it lasts until a signal or `Kill`, and its status is 0.
        2 Start {
            argv: Vec<Vec<u8>>,
            env: Vec<(Vec<u8>, Vec<u8>)>,
            inherited: Vec<(String, String)>,
            path_prefix: Vec<u8>,
            workdir: String,
            listen: Vec<SocketAddrV4>,
            terminal: Option<(u16, u16)>,
            stderr_on_terminal: bool,
            disk_limit: u64,
            process_limit: Option<u32>,
        },
        /// `number` is Linux's.
        3 Signal { number: u8 },
        4 Resize { size: (u16, u16) },
        /// Ends every process but the guest.
        5 Kill,
        /// The guest starts to listen on these ports of the address, and then answers the query.
        6 Answer { id: u32, found: Option<(Ipv4Addr, Vec<u16>)> },
        /// With no process left, the guest stays this long after the wire closes.
        7 Linger { milliseconds: u32 },
        /// A pod's files go with it. So if the wire closes, its guest ends the command and waits for another runner.
        8 HoldFiles { seconds: u32 },
        /// Starts another command. Its `Progress` comes on `stream`, and the next three streams are its stdin,
        /// stdout and stderr. With `keeps_orphans`, no process of it can leave its tree. Only a build has a `user`.
        9 Exec {
            stream: StreamId,
            argv: Vec<Vec<u8>>,
            env: Vec<(Vec<u8>, Vec<u8>)>,
            inherited: Vec<(String, String)>,
            path_prefix: Vec<u8>,
            workdir: String,
            terminal: Option<(u16, u16)>,
            stderr_on_terminal: bool,
            keeps_orphans: bool,
            user: Option<(u32, u32)>,
        },
        10 SignalOne { stream: StreamId, number: u8 },
        11 ResizeOne { stream: StreamId, size: (u16, u16) },
        /// Ends that command and all that it started.
        12 KillOne { stream: StreamId },
        /// Connects to a port of the container's loopback. `Progress` comes on `stream`, and the next is the connection.
        13 Dial { stream: StreamId, port: u16 },
        /// Serves files on `stream` too. With `holds_still`, every process is stopped until it closes.
        14 ServeFiles { stream: StreamId, holds_still: bool },
        /// An address that is taken is passed over.
        15 Listen { addresses: Vec<SocketAddrV4> },
    }
}

wire_enum! {
    /// What became of an `Exec` or a `Dial`.
    Progress {
        /// A connection's `pid` is 0.
        0 Started { pid: u32 },
        1 NotStarted { found: bool, reason: String },
        /// After signal n, `status` is 128 + n.
        2 Exited { status: u8 },
    }
}

wire_enum! {
    GuestMessage {
        /// `interfaces` are those that are up, other than loopback. `faults` follow "the container".
        /// `tree` is the number of files in `TREE`, and a stamp that changes when any of them does.
        /// `limits` are those of cgroup v2, if it is in use: bytes of memory and of swap, thousandths of a CPU, and processes.
        0 Ready { interfaces: Vec<String>, faults: Vec<String>, tree: Option<(u64, u64)>, limits: Vec<u64> },
        1 Started,
        2 NotStarted { found: bool, reason: String },
        3 DiskUsed { bytes: u64 },
        /// Sent once no process of the command is left. After signal n, `status` is 128 + n.
        4 Exited { status: u8, peak_memory: Option<u64>, oom_kills: u64 },
        /// A program asked DNS for this name.
        5 LookUp { id: u32, name: Vec<u8> },
        6 Lingering,
        /// Sent every few seconds.
        7 Heartbeat,
        /// The guest has killed the command for it.
        8 TooManyProcesses,
    }
}

/// Whether a session keeps this writable directory of a service. Locks and sockets must not outlast their process.
pub fn is_kept_for_service(dir: &str) -> bool {
    !["/run", "/var/run", "/var/lock"]
        .iter()
        .any(|passing| std::path::Path::new(dir).starts_with(passing))
}
