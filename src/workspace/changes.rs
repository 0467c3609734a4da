//! A turn's changes, and how they are written to `pending/<turn>/`.
//!
//! `changes.jsonl` has a header line and then a line for each path. `content` holds both sides of
//! every change, one after another. `objects.tar` has the objects of the agent's commits, and
//! `history.json` what else is needed to make a branch of them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::path::{RelPath, StoredPath};
use super::repository::Origin;
use crate::policy::Name;
use crate::state::files;
use crate::state::files::{copy_hashing, sha256_of};
use crate::wire::files::FileKind;

pub(super) const INDEX: &str = "changes.jsonl";
pub(super) const CONTENT: &str = "content";
pub(super) const OBJECTS: &str = "objects.tar";
pub(super) const HISTORY: &str = "history.json";
pub(super) const VERSION: u32 = 1;
/// The most that a change takes in the index, besides its path.
const INDEX_LINE: u64 = 330;

/// A run of bytes in a file.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Span {
    pub offset: u64,
    pub size: u64,
}

impl Span {
    pub fn reader(self, file: &File) -> impl Read + '_ {
        SpanReader { file, rest: self }
    }

    pub fn read(self, file: &File) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.reader(file).read_to_end(&mut bytes).map(|_| bytes)
    }
}

struct SpanReader<'a> {
    file: &'a File,
    rest: Span,
}

impl Read for SpanReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.rest.size.min(buffer.len() as u64);
        self.file
            .read_exact_at(&mut buffer[..count as usize], self.rest.offset)?;
        self.rest = Span {
            offset: self.rest.offset + count,
            size: self.rest.size - count,
        };
        Ok(count as usize)
    }
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "FileKind", rename_all = "lowercase")]
pub(super) enum StoredKind {
    File,
    Executable,
    Link,
}

/// A file on one side of a change.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Side {
    #[serde(with = "StoredKind")]
    pub kind: FileKind,
    pub sha256: String,
    #[serde(flatten)]
    pub content: Span,
}

impl Side {
    pub fn identity(&self) -> (FileKind, &str) {
        (self.kind, &self.sha256)
    }

    /// As git writes it.
    pub fn mode(&self) -> &'static str {
        match self.kind {
            FileKind::File => "100644",
            FileKind::Executable => "100755",
            FileKind::Link => "120000",
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Change {
    pub path: RelPath,
    pub before: Option<Side>,
    pub after: Option<Side>,
}

impl Change {
    /// Fails unless both sides are still what was stored.
    pub fn check(&self, content: &File) -> io::Result<()> {
        for side in self.before.iter().chain(&self.after) {
            if sha256_of(&mut side.content.reader(content))? != side.sha256 {
                return Err(io::Error::other(format!(
                    "{}: its stored content is damaged",
                    self.path
                )));
            }
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    pub added: u64,
    pub modified: u64,
    pub deleted: u64,
}

impl Counts {
    pub(super) fn of(changes: &[Change]) -> Self {
        let count = |sides| {
            changes
                .iter()
                .filter(|change| (change.before.is_some(), change.after.is_some()) == sides)
                .count() as u64
        };
        Self {
            added: count((false, true)),
            modified: count((true, true)),
            deleted: count((true, false)),
        }
    }
}

impl std::fmt::Display for Counts {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let parts = [
            (self.added, "added"),
            (self.modified, "modified"),
            (self.deleted, "deleted"),
        ];
        let parts: Vec<_> = parts
            .iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, verb)| format!("{count} {verb}"))
            .collect();
        formatter.write_str(&if parts.is_empty() {
            "no changes".into()
        } else {
            parts.join(", ")
        })
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct About {
    /// Files past the limits, which are not among the changes.
    pub left_out: u64,
    pub session: Option<Name>,
    /// Tells the session from others of its name.
    pub session_id: Option<Name>,
    pub agent: Option<String>,
    /// Only its first line.
    pub prompt: Option<String>,
    pub origin: Option<Origin>,
    /// The commit that the copy ended on, if that isn't the one that it started on.
    pub head: Option<String>,
    /// The agent's other branches, by their short names.
    pub branches: BTreeMap<String, String>,
    /// Whether the copy has a stash; and whether this turn made it, and not an earlier one of its session.
    pub has_stash: bool,
    pub has_new_stash: bool,
}

impl About {
    pub fn has_commits(&self) -> bool {
        self.head.is_some() || !self.branches.is_empty()
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Header {
    pub version: u32,
    pub directory: StoredPath,
    pub created_at: jiff::Timestamp,
    #[serde(flatten)]
    pub about: About,
    #[serde(flatten)]
    pub counts: Counts,
}

pub(super) fn write_index(
    dir: &Path,
    directory: &Path,
    about: About,
    changes: &[Change],
) -> io::Result<()> {
    let directory = directory.as_os_str().as_encoded_bytes().to_vec().into();
    let header = Header {
        version: VERSION,
        directory,
        created_at: jiff::Timestamp::now(),
        about,
        counts: Counts::of(changes),
    };
    let mut index = BufWriter::new(tempfile::NamedTempFile::new_in(dir)?);
    serde_json::to_writer(&mut index, &header)?;
    let mut sorted: Vec<_> = changes.iter().collect();
    sorted.sort_by_key(|change| &change.path);
    for change in sorted {
        index.write_all(b"\n")?;
        serde_json::to_writer(&mut index, change)?;
    }
    index.write_all(b"\n")?;
    let index = index.into_inner()?;
    index.as_file().sync_data()?;
    index
        .persist(dir.join(INDEX))
        .map(drop)
        .map_err(io::Error::from)
}

pub fn is_disk_full(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge
    )
}

/// Changes being collected. They become pending all at once, or not at all.
pub struct Collector {
    dir: tempfile::TempDir,
    content: File,
    length: u64,
    /// How long the content may grow.
    room: u64,
    /// In the order in which their contents were stored.
    changes: Vec<Change>,
}

/// A file that was read to its end, whether or not there was room for it.
pub struct Offered {
    pub side: Side,
    pub is_stored: bool,
}

/// Writes until the room or the disk is used up, and drops what comes after.
struct Filler<'a> {
    file: &'a File,
    offset: u64,
    room: u64,
    is_full: bool,
}

impl Write for Filler<'_> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let end = self.offset + data.len() as u64;
        self.is_full |= end > self.room;
        if !self.is_full {
            match self.file.write_all_at(data, self.offset) {
                Err(error) if is_disk_full(&error) => self.is_full = true,
                written => written?,
            }
        }
        self.offset = end;
        Ok(data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Collector {
    pub fn new(scratch: &Path) -> io::Result<Self> {
        let dir = tempfile::tempdir_in(scratch)?;
        let content = files::private_options()
            .read(true)
            .write(true)
            .create_new(true)
            .open(dir.path().join(CONTENT))?;
        Ok(Self {
            dir,
            content,
            length: 0,
            room: u64::MAX,
            changes: Vec::new(),
        })
    }

    /// Stores no more than leaves `reserve` bytes of the disk free, or half of what is free if that is less.
    pub fn leave_free(&mut self, reserve: u64) {
        if let Some(free) = files::free_bytes(&self.content) {
            self.room = free - reserve.min(free / 2);
        }
    }

    pub fn room_left(&self) -> u64 {
        self.room.saturating_sub(self.length)
    }

    pub fn offer(&mut self, kind: FileKind, mut content: impl Read) -> io::Result<Offered> {
        let offset = self.length;
        let mut filler = Filler {
            file: &self.content,
            offset,
            room: self.room,
            is_full: false,
        };
        let (size, sha256) = copy_hashing(&mut content, &mut filler)?;
        let is_stored = !filler.is_full;
        if is_stored {
            self.length += size;
        } else {
            self.content.set_len(offset)?;
        }
        Ok(Offered {
            side: Side {
                kind,
                sha256,
                content: Span { offset, size },
            },
            is_stored,
        })
    }

    pub fn store(&mut self, kind: FileKind, content: impl Read) -> io::Result<Side> {
        let offered = self.offer(kind, content)?;
        if offered.is_stored {
            Ok(offered.side)
        } else {
            Err(ErrorKind::StorageFull.into())
        }
    }

    /// Takes back this side, and all that was stored after it.
    pub fn unstore(&mut self, side: &Side) -> io::Result<()> {
        self.length = self.length.min(side.content.offset);
        self.content.set_len(self.length)
    }

    pub fn push(&mut self, change: Change) {
        self.room = self
            .room
            .saturating_sub(INDEX_LINE + change.path.as_bytes().len() as u64);
        self.changes.push(change);
    }

    /// Frees their room, and returns them.
    pub fn drop_later_half(&mut self) -> io::Result<Vec<Change>> {
        let dropped = self.changes.split_off(self.changes.len() / 2);
        for side in dropped
            .iter()
            .take(1)
            .flat_map(|first| first.before.iter().chain(&first.after))
        {
            self.unstore(side)?;
        }
        Ok(dropped)
    }

    pub fn content(&self) -> &File {
        &self.content
    }

    /// `name` is [`OBJECTS`] or [`HISTORY`].
    pub(super) fn create(&self, name: &str) -> io::Result<File> {
        files::private_options()
            .read(true)
            .write(true)
            .create_new(true)
            .open(self.dir.path().join(name))
    }

    pub fn drop_commits(&self) -> io::Result<()> {
        for name in [OBJECTS, HISTORY] {
            match fs::remove_file(self.dir.path().join(name)) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                removed => removed?,
            }
        }
        Ok(())
    }

    pub fn all(&self) -> &[Change] {
        &self.changes
    }

    pub fn paths(&self) -> BTreeSet<RelPath> {
        self.changes
            .iter()
            .map(|change| change.path.clone())
            .collect()
    }

    /// Makes them pending at `place`, unless there is nothing. After a failure it may be tried again.
    pub fn finish(&self, place: &Path, directory: &Path, about: About) -> io::Result<Counts> {
        if !self.changes.is_empty() || about.has_commits() {
            self.content.sync_data()?;
            write_index(self.dir.path(), directory, about, &self.changes)?;
            files::create_private_dir(&place.with_file_name(""))?;
            fs::rename(self.dir.path(), place)?;
        }
        Ok(Counts::of(&self.changes))
    }
}
