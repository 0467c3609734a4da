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
mod choosing;
mod clean_copy;
mod commits;
mod contents;
pub mod copy;
mod diff;
mod drift;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod gather;
mod git;
mod hunks;
mod ignore_rules;
mod index;
mod kept;
mod lines;
mod listing;
pub mod live;
mod moved_ref;
mod patch_file;
mod path;
mod pending;
mod preferences;
mod protection;
mod renames;
mod repository;
mod review;
mod scratch_git;
mod send;
mod sensitive;
mod session_branch;
pub mod set_aside;
mod settings;
mod snapshot;
mod sparse;
mod spool;
pub mod steps;
mod summary;
pub mod transfer;
mod tree;
mod tree_entry;
mod undo;
pub mod undo_stack;
mod unseen_loss;

pub use apply::discard;
pub use branch::{BatchResult, BranchRequest, Branches};
pub use changes::{Counts, is_disk_full};
pub use choosing::{Offer, Taken};
pub use commits::{CommitLog, Detail};
pub use contents::Contents;
pub use diff::Style;
pub use drift::branch_drift;
pub use gather::{Destination, Gathered, gather};
pub use kept::{Kept, Survey};
pub use listing::{Selection, check_directory};
pub use patch_file::{check_patch, read_patch};
pub use path::StoredPath;
pub use pending::Pending;
pub use preferences::git_preference;
pub use review::Review;
pub use send::{Delivery, await_stamps, send};
pub use sensitive::is_sensitive;
pub use snapshot::{Earlier, Snapshot};
pub use summary::Summary;
pub use undo::{Undone, undo};
