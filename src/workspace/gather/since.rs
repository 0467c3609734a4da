//! Gathers only the files that were written since an earlier look, and no commits.

use std::collections::HashMap;
use std::io::{self, BufReader, Read, Write};
use std::path::Path;

use super::comparing::compare;
use super::{fetch, ignoring};
use crate::workspace::changes::Collector;
use crate::workspace::listing::Selection;
use crate::workspace::path::RelPath;
use crate::workspace::snapshot::Snapshot;

/// The guest's stamp of each file that is not the one that was sent. A deleted one has none.
pub type Stamps = HashMap<RelPath, Option<u64>>;

pub struct Since {
    pub changes: Collector,
    pub stamps: Stamps,
    pub left_out: u64,
    pub lacks_room: bool,
}

pub fn gather_since(
    snapshot: &mut Snapshot,
    selection: &Selection,
    guest: impl Read + Write,
    earlier: &Stamps,
    scratch: &Path,
    max_bytes: u64,
) -> io::Result<Since> {
    let mut guest = BufReader::with_capacity(64 << 10, guest);
    ignoring::take_up_excludes(snapshot, &mut guest)?;
    let mut comparison = compare(snapshot, selection, &mut guest)?;
    let path_of = |place: &usize| &snapshot.contents.files[*place].path;

    let mut stamps = Stamps::new();
    for (path, file) in &comparison.touched {
        stamps.insert(path.clone(), Some(file.stamp));
    }
    for place in &comparison.deleted {
        stamps.insert(path_of(place).clone(), None);
    }
    let is_new = |path: &RelPath| earlier.get(path) != stamps.get(path);
    comparison.touched.retain(|path, _| is_new(path));
    comparison.deleted.retain(|place| is_new(path_of(place)));

    let fetcher = fetch(snapshot, comparison, &mut guest, scratch, max_bytes)?;
    Ok(Since {
        changes: fetcher.changes,
        stamps,
        left_out: fetcher.left_out,
        lacks_room: fetcher.without_room.count > 0,
    })
}
