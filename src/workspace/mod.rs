//! The agent works on a copy. Its changes wait in the state directory until `apply`.
//!
//! It trusts the user's own repository, and no name, size or content that comes back from a turn.
//! Start reading at `listing.rs` for what goes in, `gather/` for what comes back, and `apply/`.

mod apply;
pub mod applying;
mod binary_patch;
mod blob;
mod branch;
mod changes;
mod clean_copy;
mod commits;
mod contents;
mod diff;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod gather;
mod git;
mod ignore_rules;
mod lines;
mod listing;
mod patch_file;
mod path;
mod pending;
mod repository;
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
pub use contents::Contents;
pub use diff::Style;
pub use gather::{Destination, Gathered, gather};
pub use listing::{Selection, check_directory};
pub use patch_file::{check_patch, read_patch};
pub use pending::Pending;
pub use review::{Review, Summary};
pub use send::{Delivery, send};
pub use snapshot::{Earlier, Snapshot};
