//! A changed file as lines of text.

use std::fs::File;
use std::io;
use std::time::Duration;

use similar::{ChangeTag, TextDiff};

use super::changes::Side;

/// Larger files are compared as binary ones.
const MAX_TEXT: u64 = 16 << 20;
/// Past this the diff is still right, but may be longer than need be.
pub(super) const TIME_PER_FILE: Duration = Duration::from_secs(2);

/// `None` for a binary file.
pub(super) fn text_of(side: Option<&Side>, content: &File) -> io::Result<Option<Vec<u8>>> {
    match side {
        None => Ok(Some(Vec::new())),
        Some(side) if side.content.size > MAX_TEXT => Ok(None),
        Some(side) => Ok(Some(side.content.read(content)?)
            .filter(|bytes| !bytes[..bytes.len().min(8000)].contains(&0))),
    }
}

/// Split here, since for git a lone carriage return ends no line.
pub(super) fn lines(text: &[u8]) -> Vec<&[u8]> {
    text.split_inclusive(|byte| *byte == b'\n').collect()
}

/// Added and removed. `None` for a binary file.
pub(super) fn count_lines(
    before: Option<&Side>,
    after: Option<&Side>,
    content: &File,
) -> io::Result<Option<(usize, usize)>> {
    let Some((old, new)) = text_of(before, content)?.zip(text_of(after, content)?) else {
        return Ok(None);
    };
    let old = lines(&old);
    let new = lines(&new);
    let diff = TextDiff::configure()
        .timeout(TIME_PER_FILE)
        .diff_slices(&old, &new);
    let count = |tag| {
        diff.iter_all_changes()
            .filter(|change| change.tag() == tag)
            .count()
    };
    Ok(Some((count(ChangeTag::Insert), count(ChangeTag::Delete))))
}
