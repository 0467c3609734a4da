//! Git's index, whose layout is in `gitformat-index(5)`.
//!
//! The copy's index is written here, since git can give an entry a size and a time only with the
//! file at hand. It is read back here too, since git trusts an index, and this one is the agent's.

use std::io;
use std::path::Path;

use ring::digest::{Algorithm, digest};

use super::git::{git, output};
use super::tree_entry::TreeEntry;

const HEADER: usize = 12;
const MODE_AT: usize = 24;
const ID_AT: usize = 40;
const LONGEST_COUNTED_PATH: usize = 0xfff;
/// Version 4 shortens each path by the one before it, so a small file can hold long paths.
const MAX_PATH_BYTES: usize = 128 << 20;

const ASSUME_UNCHANGED: u32 = 0x8000;
const HAS_MORE_FLAGS: u32 = 0x4000;
const STAGE_SHIFT: u32 = 12;
const INTENT_TO_ADD: u32 = 1 << 29;
const SKIP_WORKTREE: u32 = 1 << 30;

#[derive(Clone, Hash)]
pub struct IndexEntry {
    pub path: Vec<u8>,
    pub version: TreeEntry,
    /// Not 0 for the sides of a conflict.
    pub stage: u32,
    pub skips_worktree: bool,
    pub is_assumed_unchanged: bool,
    pub is_intent_to_add: bool,
    pub stat: Stat,
}

/// Git takes a file that matches this for unchanged, and doesn't read it. It keeps 32 bits of each.
#[derive(Clone, Copy, Default, PartialEq, Hash)]
pub struct Stat {
    pub seconds: u32,
    pub nanoseconds: u32,
    pub size: u32,
}

impl IndexEntry {
    pub fn new(path: Vec<u8>, version: TreeEntry, flags: u32) -> Self {
        Self {
            path,
            version,
            stage: flags >> STAGE_SHIFT & 3,
            skips_worktree: flags & SKIP_WORKTREE != 0,
            is_assumed_unchanged: flags & ASSUME_UNCHANGED != 0,
            is_intent_to_add: flags & INTENT_TO_ADD != 0,
            stat: Stat::default(),
        }
    }

    fn flags(&self) -> u32 {
        let mut flags =
            self.stage << STAGE_SHIFT | self.path.len().min(LONGEST_COUNTED_PATH) as u32;
        for (is_set, bits) in [
            (self.is_assumed_unchanged, ASSUME_UNCHANGED),
            (self.is_intent_to_add, INTENT_TO_ADD | HAS_MORE_FLAGS),
            (self.skips_worktree, SKIP_WORKTREE | HAS_MORE_FLAGS),
        ] {
            if is_set {
                flags |= bits;
            }
        }
        flags
    }
}

/// The user's entries at and beneath `dir`. Git reads these, since the index may be split or sparse.
pub fn of_user(dir: &Path) -> io::Result<Vec<IndexEntry>> {
    let listing = output(git(dir).args(["ls-files", "-z", "--stage", "--debug"]))?;
    let mut rest = listing.as_slice();
    let mut entries = Vec::new();
    while !rest.is_empty() {
        let entry = next_listed(&mut rest);
        entries.push(
            entry.ok_or_else(|| io::Error::other("git listed its index in an unknown form"))?,
        );
    }
    Ok(entries)
}

/// An entry is `MODE ID STAGE<tab>PATH<nul>`, and then five lines of `name: value`.
fn next_listed(rest: &mut &[u8]) -> Option<IndexEntry> {
    let mut until = |end: u8| {
        let (piece, after) = rest.split_at(memchr::memchr(end, rest)?);
        *rest = &after[1..];
        Some(piece)
    };
    let mut described = str::from_utf8(until(b'\t')?).ok()?.split(' ');
    let version = TreeEntry::new(described.next()?, described.next()?);
    let path = until(0)?;
    until(b'\n')?;
    let modified = str::from_utf8(until(b'\n')?).ok()?;
    until(b'\n')?;
    until(b'\n')?;
    let (size, flags) = str::from_utf8(until(b'\n')?)
        .ok()?
        .split_once("\tflags: ")?;
    let (seconds, nanoseconds) = modified.strip_prefix("  mtime: ")?.split_once(':')?;

    let mut entry = IndexEntry::new(path.into(), version, u32::from_str_radix(flags, 16).ok()?);
    entry.stat = Stat {
        seconds: seconds.parse().ok()?,
        nanoseconds: nanoseconds.parse().ok()?,
        size: size.strip_prefix("  size: ")?.parse().ok()?,
    };
    Some(entry)
}

/// `entries` are in git's order.
pub fn to_bytes(entries: &[IndexEntry], algorithm: &'static Algorithm) -> io::Result<Vec<u8>> {
    let has_more_flags = |entry: &IndexEntry| entry.flags() & HAS_MORE_FLAGS != 0;
    let format: u32 = if entries.iter().any(has_more_flags) {
        3
    } else {
        2
    };
    let mut bytes = b"DIRC".to_vec();
    bytes.extend(format.to_be_bytes());
    bytes.extend((entries.len() as u32).to_be_bytes());
    for entry in entries {
        let start = bytes.len();
        let mode = u32::from_str_radix(&entry.version.mode, 8).map_err(io::Error::other)?;
        let Stat {
            seconds,
            nanoseconds,
            size,
        } = entry.stat;
        // The time of the last change, the device, the inode and the owner are left at 0.
        for field in [0, 0, seconds, nanoseconds, 0, 0, mode, 0, 0, size] {
            bytes.extend(field.to_be_bytes());
        }
        bytes.extend(hex::decode(&entry.version.id).map_err(io::Error::other)?);
        bytes.extend((entry.flags() as u16).to_be_bytes());
        if has_more_flags(entry) {
            bytes.extend(((entry.flags() >> 16) as u16).to_be_bytes());
        }
        bytes.extend(&entry.path);
        bytes.resize(start + (bytes.len() - start + 1).next_multiple_of(8), 0);
    }
    let checksum = digest(algorithm, &bytes);
    bytes.extend(checksum.as_ref());
    Ok(bytes)
}

/// `None` if it is malformed. A directory outside a sparse checkout may be one entry, ending in `/`.
pub fn parse(bytes: &[u8], id_length: usize) -> Option<Vec<IndexEntry>> {
    let [b'D', b'I', b'R', b'C', 0, 0, 0, format @ 2..=4, count @ ..] =
        *bytes.first_chunk::<HEADER>()?
    else {
        return None;
    };
    let mut entries: Vec<IndexEntry> = Vec::new();
    let mut rest = &bytes[HEADER..];
    let mut path_bytes = 0;
    for _ in 0..u32::from_be_bytes(count) {
        let half_word = |at: usize| {
            Some(u32::from(u16::from_be_bytes(
                *rest.get(at..)?.first_chunk()?,
            )))
        };
        let mode = half_word(MODE_AT + 2)?;
        let mut at = ID_AT + id_length;
        let id = hex::encode(rest.get(ID_AT..at)?);
        let mut flags = half_word(at)?;
        at += 2;
        if flags & HAS_MORE_FLAGS != 0 {
            flags |= half_word(at)? << 16;
            at += 2;
        }
        let mut path = Vec::new();
        if format == 4 {
            let previous = entries.last().map_or(&[][..], |entry| &entry.path);
            path.extend(&previous[..previous.len().checked_sub(offset_number(rest, &mut at)?)?]);
        }
        let end = at + memchr::memchr(0, rest.get(at..)?)?;
        path.extend(&rest[at..end]);
        path_bytes += path.len();
        if path_bytes > MAX_PATH_BYTES {
            return None;
        }
        entries.push(IndexEntry::new(
            path,
            TreeEntry::new(&format!("{mode:06o}"), &id),
            flags,
        ));
        let length = if format == 4 {
            end + 1
        } else {
            (end + 1).next_multiple_of(8)
        };
        rest = rest.get(length..)?;
    }
    Some(entries)
}

/// Seven bits in each byte, and one is added for each byte that follows.
fn offset_number(bytes: &[u8], at: &mut usize) -> Option<usize> {
    let mut number = 0usize;
    loop {
        let byte = *bytes.get(*at)?;
        *at += 1;
        number |= usize::from(byte & 0x7f);
        if byte & 0x80 == 0 {
            return Some(number);
        }
        number = number.checked_add(1)?.checked_mul(0x80)?;
    }
}

#[cfg(test)]
mod tests {
    use ring::digest::SHA1_FOR_LEGACY_USE_ONLY;

    use super::*;

    fn described(entries: &[IndexEntry]) -> Vec<(&[u8], &TreeEntry, u32)> {
        entries
            .iter()
            .map(|entry| (entry.path.as_slice(), &entry.version, entry.flags()))
            .collect()
    }

    #[test]
    fn git_reads_what_is_written_and_each_of_its_formats_is_read() {
        let dir = tempfile::tempdir().unwrap();
        let run = |words: &[&str]| output(git(dir.path()).args(words)).unwrap();
        run(&["init", "-q"]);
        let long = format!("dir/{}", "x".repeat(200));
        std::fs::create_dir(dir.path().join("dir")).unwrap();
        for name in ["a\nb", &long, "dir/y", "later", "skipped"] {
            std::fs::write(dir.path().join(name), name).unwrap();
        }
        run(&["add", "a\nb", "dir", "skipped"]);
        run(&["add", "-N", "later"]);
        run(&["update-index", "--skip-worktree", "skipped"]);
        run(&["update-index", "--assume-unchanged", "dir/y"]);
        let listed = of_user(dir.path()).unwrap();
        assert!(
            listed[2].is_assumed_unchanged
                && listed[3].is_intent_to_add
                && listed[4].skips_worktree
        );

        let file = dir.path().join(".git/index");
        std::fs::write(&file, to_bytes(&listed, &SHA1_FOR_LEGACY_USE_ONLY).unwrap()).unwrap();
        assert_eq!(described(&of_user(dir.path()).unwrap()), described(&listed));
        for format in ["3", "4"] {
            run(&["update-index", "--index-version", format]);
            let bytes = std::fs::read(&file).unwrap();
            assert_eq!(described(&parse(&bytes, 20).unwrap()), described(&listed));
            assert!((0..400).all(|length| parse(&bytes[..length], 20).is_none()));
        }
    }
}
