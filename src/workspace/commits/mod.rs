//! The agent's commits, as they wait among the pending changes.
//!
//! They are git's objects, kept as plain data, and all of them are hostile. Git reads them only in
//! a repository of our own making. Start reading at `quarantine.rs`.

mod graph;
mod history;
mod log;
mod quarantine;

pub use graph::{Commit, ancestors};
pub use history::{AsSent, History};
pub use log::{CommitLog, Detail};
pub use quarantine::{Quarantine, next_size};
