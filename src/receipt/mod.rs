//! The receipt of a turn: a signed JSON file, and a line in the audit log.
//!
//! It trusts the state directory. A receipt holds names and never values, so no secret, prompt or
//! argument is in one. Start reading at [`Receipt`] in `format.rs`.

mod check;
mod filing;
mod format;
pub mod signature;

pub use check::{Attempt, Check, Verdict};
pub use filing::{check_copy_path, file, file_for_dead_runner, write_copy};
pub use format::{Kind, Limit, Published, Receipt, Resources, Widened};
