//! The agent works on a copy. Its changes wait in the state directory until `apply`.

mod apply;
pub mod applying;
mod binary_patch;
mod blob;
mod branch;
mod changes;
mod clean_copy;
mod commits;
mod diff;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod gather;
mod git;
mod ignore_rules;
mod listing;
mod patch_file;
mod path;
mod pending;
mod review;
mod send;
mod sensitive;
mod settings;
mod snapshot;
pub mod transfer;
mod tree;
mod unseen_loss;

pub use apply::discard;
pub use branch::{Branch, apply_as_branch};
pub use changes::Counts;
pub use diff::Style;
pub use gather::{Destination, Gathered, gather};
pub use listing::{Selection, check_directory};
pub use patch_file::{check_patch, read_patch};
pub use pending::Pending;
pub use review::{Review, Summary};
pub use send::{Delivery, send};
pub use snapshot::{Contents, Earlier, Snapshot};
