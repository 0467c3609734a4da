//! Lets a turn's owner join it while it runs, through a socket in the state directory.
//!
//! It trusts whoever can open that socket, and nothing that the guest says. `protocol.rs` has what can be asked.
//! Start reading at `live.rs` for the runner's side, and at `client.rs` for the other.

mod client;
mod commands;
mod listener;
mod live;
mod ports;
mod protocol;
mod socket;
mod widening;
mod workspace;

pub use client::{Changes, Client, Command as JoinedCommand, Steering};
pub(super) use listener::Listener;
pub(super) use live::{Joiners, Live};
pub(super) use ports::Ports;
pub use protocol::{Cut, Exec, Widening, as_line};
pub use socket::receive_first;
pub(super) use workspace::Workspace;
