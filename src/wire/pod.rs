//! What the host and the guest agree on about a pod.

/// Where the first container has the pod's own volume, and a session's. `assembler.rs` spells the first too.
pub const SCRATCH: &str = "/.agentnode/scratch";
pub const SESSION: &str = "/.agentnode/session";
/// In `SCRATCH`: the directory that holds the guest, one that nobody may enter, and a package's tree.
pub const GUEST_DIR: &str = "agentnode";
pub const CLOSED_DIR: &str = "closed";
pub const TREE_DIR: &str = "tree";
/// In `CLOSED_DIR`. The cluster would publish what a command wrote to this file.
pub const TERMINATION_LOG: &str = "log";
/// The first container's exit status, if the pod's interfaces can't be taken down.
pub const NOT_SEALED: u8 = 3;

/// The name in a volume of the directory that is mounted at `dir`.
pub fn part_for(dir: &str) -> String {
    dir.trim_start_matches('/').replace('/', "-")
}

/// The same for a service's own directory, whose name may be that of another part.
pub fn part_for_service(dir: &str) -> String {
    format!("of-{}", part_for(dir))
}
