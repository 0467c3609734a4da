//! The agent works on a copy. Its changes wait in the state directory until `apply`.

mod apply;
pub mod bundle;
mod changes;
mod diff;
mod gather;
mod git;
mod ignore_rules;
mod listing;
mod path;
mod snapshot;
mod tree;

pub use apply::{apply, discard};
pub use changes::{Counts, Pending};
pub use diff::{Style, write_diff};
pub use gather::{Gathered, gather};
pub use listing::{check_directory, is_likely_secret};
pub use snapshot::{Snapshot, send};
