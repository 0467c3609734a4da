//! Where the agent left the refs of a copy. Only well-formed ids are taken from these files.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufReader, Read, Write};

use super::small_files;
use crate::workspace::tree_entry::is_id;

const MAX_BYTES: u64 = 32 << 20;
const MAX_MERGE_HEADS: usize = 32;
const FILES: [&str; 11] = [
    "CHERRY_PICK_HEAD",
    "HEAD",
    "MERGE_HEAD",
    "MERGE_MSG",
    "logs/HEAD",
    "packed-refs",
    "rebase-apply/next",
    "rebase-merge/onto",
    "refs/heads",
    "refs/stash",
    "refs/tags",
];

pub struct References {
    pub head: Option<String>,
    /// The short name of the branch that is checked out.
    pub branch: Option<String>,
    /// By their short names.
    pub branches: BTreeMap<String, String>,
    pub stash: Option<String>,
    /// Those that were sent are packed, so these are the agent's.
    pub new_tags: Vec<String>,
    /// The commits that were made on a detached HEAD, and then left.
    pub abandoned: Vec<String>,
    /// Of a merge that is not committed.
    pub merge_heads: Vec<String>,
    pub merge_message: Option<String>,
    pub picked: Option<String>,
    pub is_rebasing: bool,
}

impl References {
    pub fn read(git_dir: &[u8], guest: &mut BufReader<impl Read + Write>) -> io::Result<Self> {
        let files = small_files::read(guest, git_dir, &FILES, MAX_BYTES)?;
        let files: BTreeMap<_, _> = files
            .iter()
            .map(|(name, bytes)| (name.as_str(), String::from_utf8_lossy(bytes)))
            .collect();
        let text = |name: &str| files.get(name).map_or("", |text| text.trim());

        let packed = text("packed-refs")
            .lines()
            .filter_map(|line| line.split_once(' '));
        let loose = files.iter().map(|(name, id)| (id.trim(), *name));
        let named = packed
            .chain(loose)
            .filter(|(id, name)| is_id(id) && name.starts_with("refs/"));
        let all: BTreeMap<_, _> = named.map(|(id, name)| (name, id)).collect();
        let current = text("HEAD").strip_prefix("ref: ");
        let head = match current {
            Some(name) => all.get(name).copied(),
            None => Some(text("HEAD")).filter(|id| is_id(id)),
        };

        let mut abandoned = left_detached(text("logs/HEAD"));
        abandoned.retain(|id| is_id(id) && !all.values().any(|tip| tip == id));
        let branches = all.iter().filter_map(|(name, id)| {
            Some((name.strip_prefix("refs/heads/")?.into(), id.to_string()))
        });
        let merge_heads = text("MERGE_HEAD").lines().filter(|id| is_id(id));
        Ok(Self {
            head: head.map(String::from),
            branch: current
                .and_then(|name| name.strip_prefix("refs/heads/"))
                .map(String::from),
            branches: branches.collect(),
            stash: all.get("refs/stash").map(|id| id.to_string()),
            new_tags: files
                .keys()
                .filter_map(|name| name.strip_prefix("refs/tags/"))
                .map(String::from)
                .collect(),
            abandoned: abandoned.into_iter().map(String::from).collect(),
            merge_heads: merge_heads
                .take(MAX_MERGE_HEADS)
                .map(String::from)
                .collect(),
            merge_message: text("MERGE_MSG")
                .lines()
                .next()
                .map(|line| line.chars().take(200).collect()),
            picked: Some(text("CHERRY_PICK_HEAD"))
                .filter(|id| is_id(id))
                .map(String::from),
            is_rebasing: files.keys().any(|name| name.starts_with("rebase-")),
        })
    }
}

/// The new commits that HEAD left while detached, and never came back to. A line is `OLD NEW WHO<tab>WHAT`.
fn left_detached(reflog: &str) -> BTreeSet<&str> {
    let mut made = BTreeSet::new();
    let mut left = BTreeSet::new();
    for (ids, what) in reflog.lines().filter_map(|line| line.split_once('\t')) {
        let mut ids = ids.split(' ');
        let (Some(old), Some(new)) = (ids.next(), ids.next()) else {
            continue;
        };
        if what.starts_with("commit") {
            made.insert(new);
        } else if made.contains(old) && what.starts_with(&format!("checkout: moving from {old} ")) {
            left.insert(old);
        }
        left.remove(new);
    }
    left
}
