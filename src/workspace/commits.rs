//! The agent's commits, on their way out of a turn: git's objects as plain data, and the id of the newest.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use super::bundle::{self, Collection};
use super::git::Origin;
use crate::wire::message::WORKSPACE;

const MAX_REFERENCES: u64 = 4 << 20;

pub(super) fn is_id(text: &str) -> bool {
    [40, 64].contains(&text.len()) && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}

/// The commit that the copy is on, if that isn't the one that it started on.
pub(super) fn new_head(origin: &Origin, guest: &mut (impl Read + Write), scratch: &Path) -> io::Result<Option<String>> {
    let mut collection = Collection::new(format!("{WORKSPACE}/.git"), tempfile::tempfile_in(scratch)?, MAX_REFERENCES);
    collection.only = ["HEAD", "packed-refs", "refs/heads"].map(Into::into).into();
    collection.collect(guest)?;
    let mut files = HashMap::new();
    bundle::each(&collection.into, |member, content| {
        let mut bytes = Vec::new();
        content.read_to_end(&mut bytes)?;
        files.insert(member.name.clone(), String::from_utf8_lossy(&bytes).into_owned());
        Ok(())
    })?;
    let read = |name: &str| files.get(name.as_bytes()).map(|text| text.trim());
    let packed = |name| {
        read("packed-refs")?.lines().find_map(|line| line.split_once(' ').filter(|it| it.1 == name)).map(|it| it.0)
    };
    let head = read("HEAD")
        .and_then(|head| head.strip_prefix("ref: ").map_or(Some(head), |name| read(name).or_else(|| packed(name))));
    Ok(head.filter(|head| is_id(head) && Some(*head) != origin.start.as_deref()).map(String::from))
}

/// Every object but those of the pack that was sent.
pub(super) fn collect_objects(
    origin: &Origin,
    guest: &mut (impl Read + Write),
    into: File,
    max_bytes: u64,
) -> io::Result<()> {
    let mut collection = Collection::new(format!("{WORKSPACE}/.git/objects"), into, max_bytes);
    collection.except = origin.pack.iter().map(|pack| format!("pack/pack-{pack}").into()).collect();
    collection.collect(guest)?;
    collection.into.sync_data()
}
