//! Container engines. Nothing outside this module knows their clients.
//!
//! An engine starts a sealed container and hands back a pipe to its guest, keeps a session's files,
//! and clears up. It is trusted, but may drop a setting silently, so each container is checked.
//! Start reading at `interface.rs`; `native/spec.rs` and `docker/hardening.rs` seal a container.
//! `tests/e2e/conformance.rs` is what each engine must pass.

mod capabilities;
mod container;
mod docker;
mod guest;
mod image;
mod info;
mod interface;
#[cfg(feature = "kubernetes")]
pub mod kubernetes;
mod logins;
#[cfg(test)]
pub mod memory;
#[cfg(target_os = "linux")]
mod native;
mod pipe;
mod progress;
mod recipe;
mod selection;
mod trees;

use container::{BUILD_CAPABILITIES, shared_memory};
pub use container::{Confinement, Container, Launch, NetworkIsolation, Underlay};
pub use docker::Docker;
pub use guest::{GUEST_PATH, has_guest_for};
pub use image::Image;
pub use info::{GET_NATIVE_IMAGE, Info, check_applied};
pub use interface::{Engine, network_addresses, runs_natively};
#[cfg(target_os = "linux")]
pub use native::Native;
pub use pipe::Pipe;
use pipe::{Piece, wire_of};
pub use progress::Progress;
pub use recipe::{Recipe, RecipeInputs};
pub use selection::{ENGINE_VARIABLE, EngineChoice, EngineSelection, Leaning, NATIVE};

const OWNER_LABEL: &str = "agentnode.owner";
const ROLE_LABEL: &str = "agentnode.role";
const TURN_LABEL: &str = "agentnode.turn";
const SESSION_LABEL: &str = "agentnode.session";
