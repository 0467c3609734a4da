//! Joins the user's edit of a file with the turn's, where they touch different lines.

use std::fs::File;
use std::io::{self, Read, Seek};

use crate::state::files::copy_hashing;
use crate::wire::files::FileKind;
use crate::workspace::changes::{Change, Side, Span};
use crate::workspace::lines::text_of;
use crate::workspace::tree::{Entry, Parent, Tree, entry_in};

/// A merge holds all three versions in memory, and an index of their lines.
pub const MAX_TEXT: u64 = 16 << 20;
const MAX_LINES: usize = 500_000;

/// `None` if the two edits of `base` touch the same lines, or a version has too many.
pub fn merge_texts(base: &[u8], ours: &[u8], theirs: &[u8]) -> io::Result<Option<Vec<u8>>> {
    for text in [base, ours, theirs] {
        let lines = memchr::memchr2_iter(b'\n', b'\r', text).count()
            - memchr::memmem::find_iter(text, b"\r\n").count();
        if lines > MAX_LINES {
            return Ok(None);
        }
    }
    let merge = similar::TextMerge::from_lines(base, ours, theirs);
    if merge.is_conflicted() {
        return Ok(None);
    }
    let mut merged = Vec::new();
    merge.to_writer(&mut merged)?;
    Ok(Some(merged))
}

/// A change from the user's version to the merged one. Both are added to the end of `content`.
pub fn merge(tree: &Tree, change: &Change, content: &File) -> io::Result<Option<Change>> {
    let (Some(base), Some(turns), Parent::Open(dir)) =
        (&change.before, &change.after, tree.parent_of(&change.path)?)
    else {
        return Ok(None);
    };
    let Entry::File(file) = entry_in(&dir, change.path.name())? else {
        return Ok(None);
    };
    let sides = [
        (base.kind, base.content.size),
        (turns.kind, turns.content.size),
        (file.kind, file.metadata.len()),
    ];
    if sides
        .iter()
        .any(|(kind, size)| *kind == FileKind::Link || *size > MAX_TEXT)
    {
        return Ok(None);
    }
    let users = append(content, file.kind, file.content.take(MAX_TEXT))?;
    let kind = if turns.kind == base.kind {
        users.kind
    } else {
        turns.kind
    };
    let merged = if users.sha256 == base.sha256 || users.sha256 == turns.sha256 {
        Side {
            kind,
            ..turns.clone()
        }
    } else if turns.sha256 == base.sha256 {
        Side {
            kind,
            ..users.clone()
        }
    } else {
        let text = |side| text_of(Some(side), content);
        let (Some(base), Some(ours), Some(theirs)) = (text(base)?, text(&users)?, text(turns)?)
        else {
            return Ok(None);
        };
        let Some(merged) = merge_texts(&base, &ours, &theirs)? else {
            return Ok(None);
        };
        append(content, kind, merged.as_slice())?
    };
    Ok(Some(Change {
        path: change.path.clone(),
        before: Some(users),
        after: Some(merged),
    }))
}

fn append(mut content: &File, kind: FileKind, mut from: impl Read) -> io::Result<Side> {
    let offset = content.seek(io::SeekFrom::End(0))?;
    copy_hashing(&mut from, &mut content).map(|(size, sha256)| Side {
        kind,
        sha256,
        content: Span { offset, size },
    })
}
