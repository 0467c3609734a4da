//! The agent's commits, on their way out of a turn: git's objects as plain data, and the id of the newest.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use super::repository::Origin;
use crate::wire::bundle::{self, Collection};
use crate::wire::message::WORKSPACE;

const MAX_REFERENCES: u64 = 4 << 20;

pub(super) fn is_id(text: &str) -> bool {
    [40, 64].contains(&text.len()) && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}

#[derive(Default)]
pub(super) struct References {
    /// The commit that the copy is on, if that isn't the one that it started on.
    pub new_head: Option<String>,
    /// The branches that are on yet other commits, and the stash.
    pub others: Vec<String>,
    pub stash: Option<String>,
    /// The commits that were made on a detached HEAD, and then left.
    pub abandoned: Vec<String>,
}

pub(super) fn references(
    origin: &Origin,
    guest: &mut (impl Read + Write),
    scratch: &Path,
) -> io::Result<References> {
    let mut collection = Collection::new(
        format!("{WORKSPACE}/.git"),
        tempfile::tempfile_in(scratch)?,
        MAX_REFERENCES,
    );
    collection.only = [
        "HEAD",
        "packed-refs",
        "refs/heads",
        "refs/stash",
        "logs/HEAD",
    ]
    .map(Into::into)
    .into();
    collection.collect(guest)?;
    let mut files = HashMap::new();
    bundle::each(&collection.into, |member, content| {
        let mut bytes = Vec::new();
        content.read_to_end(&mut bytes)?;
        files.insert(
            member.name.clone(),
            String::from_utf8_lossy(&bytes).into_owned(),
        );
        Ok(())
    })?;
    let read = |name: &str| files.get(name.as_bytes()).map(|text| text.trim());
    let packed = |name| {
        read("packed-refs")?
            .lines()
            .find_map(|line| line.split_once(' ').filter(|row| row.1 == name))
            .map(|row| row.0)
    };
    let head = read("HEAD").and_then(|head| {
        head.strip_prefix("ref: ")
            .map_or(Some(head), |name| read(name).or_else(|| packed(name)))
    });
    let is_new = |id: &str| is_id(id) && Some(id) != origin.start.as_deref();
    let in_pack = read("packed-refs")
        .unwrap_or_default()
        .lines()
        .filter_map(|line| line.split_once(' '));
    let loose = files
        .iter()
        .filter_map(|(name, id)| Some((id.trim(), str::from_utf8(name).ok()?)));
    let all: BTreeMap<_, _> = in_pack.chain(loose).map(|(id, name)| (name, id)).collect();
    let stash = all.get("refs/stash").map(|id| id.to_string());
    let mut abandoned = left_detached(read("logs/HEAD").unwrap_or_default());
    abandoned.retain(|id| is_new(id) && !all.values().any(|tip| tip == id));
    let others = all
        .into_iter()
        .filter(|(_, id)| is_new(id) && Some(*id) != head);
    let others = others.filter_map(|(name, _)| {
        name.strip_prefix("refs/heads/")
            .or((name == "refs/stash").then_some("the stash"))
    });
    Ok(References {
        new_head: head.filter(|head| is_new(head)).map(String::from),
        others: others.map(String::from).collect(),
        stash,
        abandoned: abandoned.into_iter().map(String::from).collect(),
    })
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

/// Every object but those of the pack that was sent.
pub(super) fn collect_objects(
    origin: &Origin,
    guest: &mut (impl Read + Write),
    into: File,
    max_bytes: u64,
) -> io::Result<()> {
    let mut collection = Collection::new(format!("{WORKSPACE}/.git/objects"), into, max_bytes);
    collection.except = origin
        .pack
        .iter()
        .map(|pack| format!("pack/pack-{pack}").into())
        .collect();
    collection.collect(guest)?;
    collection.into.sync_data()
}
