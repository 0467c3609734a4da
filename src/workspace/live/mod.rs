//! The workspace of a turn that is still running: its changes so far, and the user's edits since it began.
//!
//! It trusts the user's files, and nothing that the guest says. Start reading at `checkpoint.rs`.

mod checkpoint;
mod edits;
mod watch;

pub use checkpoint::{Checkpoint, put_changes};
pub use edits::send_edits;
pub use watch::Watch;
