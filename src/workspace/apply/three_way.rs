//! Merges two edits of one text.
//!
//! `git merge-file` does it, so that the result is the one that the user's git would give. Where
//! git can't be run, a library does.

use std::fs;
use std::io;
use std::path::Path;

use crate::workspace::scratch_git::{private_dir, scratch_git};

const MAX_LINES: usize = 500_000;
const OURS: &str = "yours";
const BASE: &str = "base";

#[derive(Clone, Copy)]
pub struct Versions<'a> {
    pub base: &'a [u8],
    pub ours: &'a [u8],
    pub theirs: &'a [u8],
}

/// How a collision is written.
#[derive(Clone, Default)]
pub struct Markers {
    /// The label of the turn's side.
    pub theirs: String,
    /// As git's `merge.conflictStyle`.
    pub style: Option<String>,
}

impl Markers {
    /// Git's option for a style that shows the base too.
    fn base_option(&self) -> Option<&'static str> {
        match self.style.as_deref() {
            Some("diff3") => Some("--diff3"),
            Some("zdiff3") => Some("--zdiff3"),
            _ => None,
        }
    }
}

pub struct Merged {
    pub text: Vec<u8>,
    pub has_markers: bool,
}

/// `None` if a version has too many lines.
pub fn merge(
    versions: Versions<'_>,
    markers: &Markers,
    scratch: &Path,
) -> io::Result<Option<Merged>> {
    for text in [versions.base, versions.ours, versions.theirs] {
        if count_line_ends(text) > MAX_LINES {
            return Ok(None);
        }
    }
    match with_git(versions, markers, scratch) {
        Ok(merged) => Ok(Some(merged)),
        Err(error) => {
            tracing::debug!(%error, "merging without git");
            without_git(versions, markers).map(Some)
        }
    }
}

/// The library ends a line at a lone carriage return too.
fn count_line_ends(text: &[u8]) -> usize {
    memchr::memchr_iter(b'\n', text).count() + memchr::memchr_iter(b'\r', text).count()
        - memchr::memmem::find_iter(text, b"\r\n").count()
}

fn with_git(versions: Versions<'_>, markers: &Markers, scratch: &Path) -> io::Result<Merged> {
    let dir = private_dir(scratch)?;
    fs::write(dir.path().join("ours"), versions.ours)?;
    fs::write(dir.path().join("base"), versions.base)?;
    fs::write(dir.path().join("theirs"), versions.theirs)?;
    let output = scratch_git(dir.path())
        .args(["merge-file", "--stdout"])
        .args(markers.base_option())
        .args(["-L", OURS, "-L", BASE, "-L", &markers.theirs])
        .args(["ours", "base", "theirs"])
        .output()?;
    // The status is the number of collisions, and each of those has markers in the output.
    match output.status.code() {
        Some(collisions @ 0..=127) if collisions == 0 || !output.stdout.is_empty() => Ok(Merged {
            text: output.stdout,
            has_markers: collisions > 0,
        }),
        _ => Err(io::Error::other(String::from_utf8_lossy(&output.stderr))),
    }
}

fn without_git(versions: Versions<'_>, markers: &Markers) -> io::Result<Merged> {
    let mut merge = similar::TextMerge::from_lines(versions.base, versions.ours, versions.theirs);
    merge.labels(BASE, OURS, &markers.theirs);
    if markers.base_option().is_some() {
        merge.conflict_style(similar::ConflictStyle::Diff3);
    }
    let mut text = Vec::new();
    merge.to_writer(&mut text)?;
    Ok(Merged {
        text,
        has_markers: merge.is_conflicted(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn git_and_the_library_write_a_merge_and_a_collision_alike() {
        let scratch = tempfile::tempdir().unwrap();
        for style in [None, Some("diff3".into())] {
            let markers = Markers {
                theirs: "turn t".into(),
                style,
            };
            for (theirs, collides) in [(&b"1\n2\nagent\n"[..], false), (b"agent\n2\n3\n", true)] {
                let versions = Versions {
                    base: b"1\n2\n3\n",
                    ours: b"\xe9\n2\n3\n",
                    theirs,
                };
                let gits = with_git(versions, &markers, scratch.path()).unwrap();
                let own = without_git(versions, &markers).unwrap();
                assert_eq!(gits.text, own.text);
                assert_eq!([gits.has_markers, own.has_markers], [collides; 2]);
            }
        }
    }
}
