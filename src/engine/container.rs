//! What an engine is asked for, and what it hands back.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::image::Image;
use super::info::Info;
use super::pipe::Pipe;
use crate::policy::{Boundary, EngineLimit, Limits, Name};
use crate::state::lease::Lease;
use crate::state::trees::{Tree, TreeVolume};

/// What a package manager needs, to give files their owners and to run steps as other users. Each has its number.
pub(super) const BUILD_CAPABILITIES: [(&str, u8); 8] = [
    ("CHOWN", 0),
    ("DAC_OVERRIDE", 1),
    ("FOWNER", 3),
    ("FSETID", 4),
    ("KILL", 5),
    ("SETFCAP", 31),
    ("SETGID", 6),
    ("SETUID", 7),
];

pub struct Launch<'a> {
    pub lease: &'a Lease,
    pub info: &'a Info,
    pub image: &'a Image,
    pub limits: &'a Limits,
    pub boundary: &'a Boundary,
    pub tree: Option<&'a Tree>,
    /// The volume that holds the tree, on an engine that keeps one.
    pub tree_volume: Option<&'a TreeVolume>,
    /// The id of the session whose volumes it gets.
    pub session: Option<&'a Name>,
    pub underlay: Option<&'a Underlay>,
    /// A service's own directories, besides the usual ones.
    pub more_writable: &'a [String],
    /// It runs as root on a writable root, to become an image.
    pub is_build: bool,
}

/// Files that some of a container's directories start with, and that are not copied. Its writes don't reach them.
#[derive(Clone, Serialize, Deserialize)]
pub struct Underlay {
    /// The id of the volumes that hold them, which are like a session's.
    pub id: Name,
    pub dirs: Vec<String>,
}

/// Drop both ends of the pipe before removing it: Docker hangs while they are open.
pub struct Container {
    pub id: String,
    pub pipe: Pipe,
    pub confinement: Confinement,
}

/// How a container differs from one that Docker sealed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Confinement {
    /// The limits that it runs without.
    pub waived: BTreeSet<EngineLimit>,
    #[serde(rename = "seal")]
    pub network: Option<NetworkIsolation>,
    /// The guest must count processes, since the kernel doesn't.
    pub counts_processes: bool,
}

/// What keeps a pod off the network.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NetworkIsolation {
    InterfacesDown,
    NetworkPolicy,
}

/// The size of `/dev/shm`. Its files count as memory and outlast the command, so the guest needs the rest to
/// gather the changes.
pub(super) fn shared_memory(limits: &Limits) -> u64 {
    limits.memory_bytes / 4 * 3
}
