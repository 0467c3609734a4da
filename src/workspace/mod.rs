//! The agent works on a copy. Its changes wait in the state directory until `apply`.

mod apply;
mod binary_patch;
mod branch;
mod changes;
mod commits;
mod diff;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod gather;
mod git;
mod ignore_rules;
mod line_endings;
mod listing;
mod patch_file;
mod path;
mod review;
mod send;
mod sensitive;
mod snapshot;
pub mod transfer;
mod tree;

pub use apply::{Applied, discard, undo_killed};
pub use branch::apply_as_branch;
pub use changes::{Counts, Pending};
pub use diff::Style;
pub use gather::{Destination, Gathered, gather};
pub use listing::{Selection, check_directory};
pub use patch_file::read_patch;
pub use review::{Review, Summary};
pub use send::{Delivery, send};
pub use snapshot::{Contents, Earlier, Snapshot};
