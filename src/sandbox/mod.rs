//! One live container: getting it, putting files in, running a command, taking files out, and
//! removing it.
//!
//! It trusts the engine and the state directory. It trusts nothing that comes over the wire, since
//! the guest shares a user with the command. Start reading at [`Sandbox`] in `live.rs`.

pub mod background;
mod blocking_stream;
mod control;
mod deadlines;
mod guest;
mod handle;
pub mod image;
mod launcher;
mod live;
pub mod relay;
pub mod rescue_note;
mod runner;
pub mod sent;
mod services;
pub mod spares;
mod spec;
pub mod strays;
mod supervise;

pub use blocking_stream::BlockingStream;
pub use control::{Control, Signal, next_stop};
pub use guest::{Command, Spawned, TerminalUse};
pub use handle::{ExecOptions, Handle, Joined, turn_has_ended};
pub use launcher::{Launcher, Placement};
pub use live::Sandbox;
pub use runner::Runner;
pub use services::{Service, Services};
pub use spec::ContainerSpec;
pub use supervise::{Exit, Supervision};
