//! Container engines. Nothing outside this module knows their clients.
//!
//! An engine starts a sealed container and hands back a pipe to its guest, keeps a session's files,
//! and clears up. It is trusted, but may drop a setting silently, so each container is checked.
//! Start reading at `interface.rs`; `docker/hardening.rs` has the request that seals a container.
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
#[cfg(test)]
pub mod memory;
mod pipe;
mod selection;

use container::shared_memory;
pub use container::{Confinement, Container, Launch, NetworkIsolation, Underlay};
pub use docker::{Docker, Endpoint, Progress, Recipe, RecipeInputs};
pub use guest::{GUEST_PATH, has_guest_for};
pub use image::Image;
pub use info::{GET_NATIVE_IMAGE, Info, check_applied};
pub use interface::{Engine, network_addresses};
pub use pipe::Pipe;
use pipe::{Piece, wire_of};
pub use selection::{ENGINE_VARIABLE, EngineChoice, EngineSelection};

const OWNER_LABEL: &str = "agentnode.owner";
const ROLE_LABEL: &str = "agentnode.role";
const TURN_LABEL: &str = "agentnode.turn";
const SESSION_LABEL: &str = "agentnode.session";
