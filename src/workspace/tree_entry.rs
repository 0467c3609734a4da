//! One version of a file as git stores it, and the listings in which git prints those.

use std::io;
use std::process::Command;

use serde::{Deserialize, Serialize};

use super::path::RelPath;

pub const LINK: &str = "120000";
pub const SUBMODULE: &str = "160000";
pub const DIRECTORY: &str = "040000";
const ABSENT: &str = "000000";

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TreeEntry {
    pub mode: String,
    pub id: String,
}

/// A file that differs between two trees, or between a tree and the index.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Difference {
    pub path: RelPath,
    /// `None` if it was deleted, or has a conflict.
    pub after: Option<TreeEntry>,
}

impl TreeEntry {
    pub fn new(mode: &str, id: &str) -> Self {
        Self {
            mode: mode.into(),
            id: id.into(),
        }
    }

    pub fn is_submodule(&self) -> bool {
        self.mode == SUBMODULE
    }
}

pub fn is_id(text: &str) -> bool {
    [40, 64].contains(&text.len()) && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}

/// Makes `git` list a tree's files, for [`parse_tree`].
pub fn list_tree<'a>(git: &'a mut Command, tree: &str) -> &'a mut Command {
    git.args(["ls-tree", "-r", "-z", tree])
}

/// Each row is `MODE TYPE ID<tab>PATH`.
pub fn parse_tree(listing: &[u8]) -> impl Iterator<Item = (&[u8], TreeEntry)> {
    listing.split(|byte| *byte == 0).filter_map(|row| {
        let tab = memchr::memchr(b'\t', row)?;
        let mut words = str::from_utf8(&row[..tab]).ok()?.split(' ');
        let version = TreeEntry::new(words.next()?, words.nth(1)?);
        Some((&row[tab + 1..], version))
    })
}

/// The options with which a diff is printed for [`parse_difference`].
pub const RAW_DIFF: [&str; 5] = [
    "-r",
    "-z",
    "--no-renames",
    "--no-abbrev",
    "--ignore-submodules=none",
];

/// `described` is `:MODE MODE ID ID STATUS`.
pub fn parse_difference(described: &[u8], path: &[u8]) -> io::Result<Difference> {
    let words: Vec<_> = str::from_utf8(described)
        .unwrap_or_default()
        .split(' ')
        .collect();
    let after = match words[..] {
        [_, ABSENT, _, _, _] => None,
        [_, mode, _, id, _] => Some(TreeEntry::new(mode, id)),
        _ => return Err(io::Error::other("git printed a diff in an unknown form")),
    };
    match RelPath::new(path) {
        Some(path) => Ok(Difference { path, after }),
        None => Err(io::Error::other(
            "a commit has a path that can't be applied safely",
        )),
    }
}

pub fn parse_differences(diff: &[u8]) -> Vec<io::Result<Difference>> {
    let fields: Vec<_> = diff.split(|byte| *byte == 0).collect();
    let rows = fields.as_chunks().0.iter();
    rows.map(|[described, path]| parse_difference(described, path))
        .collect()
}
