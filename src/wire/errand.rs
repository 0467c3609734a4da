//! An errand is the guest's program, run as a command to read, write, list or watch files. So it works in any
//! image, and has a command's rights and limits.
//!
//! Its stdout has findings, each after its length. If it fails, its status is Linux's error number, and its stderr
//! has the reason.

use super::codec::wire_enum;

/// The guest's first argument.
pub const ERRAND: &str = "errand";

wire_enum! {
    Finding {
        /// `mode` has the file's type too. `modified` is in nanoseconds. A link has a `target`.
        0 Entry {
            path: Vec<u8>,
            mode: u32,
            size: u64,
            modified: u64,
            user: u32,
            group: u32,
            target: Option<Vec<u8>>,
            is_directory: bool,
        },
        1 Watching,
        /// `name` starts in the watched directory.
        2 Changed { name: Vec<u8>, change: Change },
    }
}

wire_enum! {
    #[derive(Copy)]
    Change {
        0 Created,
        1 Written,
        2 Removed,
        3 Renamed,
        4 ModeChanged,
    }
}
