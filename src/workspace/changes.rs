//! A turn's pending changes, as they are stored in `pending/<turn>/`.
//!
//! `changes.jsonl` has a header line and then a line for each path. `content` holds both sides of
//! every change, one after another. `objects.tar` has the objects of the agent's commits.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::git::Origin;
use super::path::{RelPath, StoredPath};
use crate::error::{Code, Context, Error, Result};
use crate::policy::Name;
use crate::state::files::copy_hashing;
use crate::state::{State, files};
use crate::wire::files::FileKind;

const DIR: &str = "pending";
const INDEX: &str = "changes.jsonl";
const CONTENT: &str = "content";
const OBJECTS: &str = "objects.tar";
const VERSION: u32 = 1;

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
        self.file.read_exact_at(&mut buffer[..count as usize], self.rest.offset)?;
        self.rest = Span { offset: self.rest.offset + count, size: self.rest.size - count };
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    pub added: u64,
    pub modified: u64,
    pub deleted: u64,
}

impl Counts {
    pub(super) fn of(changes: &[Change]) -> Self {
        let count =
            |sides| changes.iter().filter(|it| (it.before.is_some(), it.after.is_some()) == sides).count() as u64;
        Self { added: count((false, true)), modified: count((true, true)), deleted: count((true, false)) }
    }
}

impl std::fmt::Display for Counts {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let parts = [(self.added, "added"), (self.modified, "modified"), (self.deleted, "deleted")];
        let parts: Vec<_> =
            parts.iter().filter(|(count, _)| *count > 0).map(|(count, verb)| format!("{count} {verb}")).collect();
        formatter.write_str(&if parts.is_empty() { "no changes".into() } else { parts.join(", ") })
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct About {
    /// Files past the limits, which are not among the changes.
    pub left_out: u64,
    pub session: Option<Name>,
    pub origin: Option<Origin>,
    /// The agent's newest commit.
    pub head: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Header {
    version: u32,
    directory: StoredPath,
    created_at: jiff::Timestamp,
    #[serde(flatten)]
    about: About,
    #[serde(flatten)]
    counts: Counts,
}

fn write_index(dir: &Path, directory: &Path, about: About, changes: &[Change]) -> io::Result<()> {
    let directory = directory.as_os_str().as_encoded_bytes().to_vec().into();
    let header =
        Header { version: VERSION, directory, created_at: jiff::Timestamp::now(), about, counts: Counts::of(changes) };
    let mut index = BufWriter::new(tempfile::NamedTempFile::new_in(dir)?);
    serde_json::to_writer(&mut index, &header)?;
    for change in changes {
        index.write_all(b"\n")?;
        serde_json::to_writer(&mut index, change)?;
    }
    index.write_all(b"\n")?;
    let index = index.into_inner()?;
    index.as_file().sync_data()?;
    index.persist(dir.join(INDEX)).map(drop).map_err(io::Error::from)
}

/// Changes being collected. They become pending all at once, or not at all.
pub struct Collector {
    dir: tempfile::TempDir,
    content: File,
    length: u64,
    changes: Vec<Change>,
}

impl Collector {
    pub fn new(scratch: &Path) -> io::Result<Self> {
        let dir = tempfile::tempdir_in(scratch)?;
        let content =
            files::private_options().read(true).write(true).create_new(true).open(dir.path().join(CONTENT))?;
        Ok(Self { dir, content, length: 0, changes: Vec::new() })
    }

    pub fn store(&mut self, kind: FileKind, mut content: impl Read) -> io::Result<Side> {
        let (size, sha256) = copy_hashing(&mut content, &mut self.content)?;
        self.length += size;
        Ok(Side { kind, sha256, content: Span { offset: self.length - size, size } })
    }

    /// Takes back the side that was stored last.
    pub fn unstore(&mut self, side: &Side) -> io::Result<()> {
        self.length = side.content.offset;
        io::Seek::seek(&mut self.content, io::SeekFrom::Start(self.length)).map(drop)
    }

    pub fn push(&mut self, change: Change) {
        self.changes.push(change);
    }

    pub fn content(&self) -> &File {
        &self.content
    }

    pub fn file_for_objects(&self) -> io::Result<File> {
        files::private_options().write(true).create_new(true).open(self.dir.path().join(OBJECTS))
    }

    pub fn paths(&self) -> BTreeSet<RelPath> {
        self.changes.iter().map(|change| change.path.clone()).collect()
    }

    /// Makes them pending at `place`, unless there is nothing.
    pub fn finish(mut self, place: &Path, directory: &Path, about: About) -> io::Result<Counts> {
        if !self.changes.is_empty() || about.head.is_some() {
            self.changes.sort_by(|a, b| a.path.cmp(&b.path));
            write_index(self.dir.path(), directory, about, &self.changes)?;
            self.content.set_len(self.length)?;
            self.content.sync_data()?;
            files::create_private_dir(&place.with_file_name(""))?;
            fs::rename(self.dir.path(), place)?;
        }
        Ok(Counts::of(&self.changes))
    }
}

pub struct Pending {
    pub turn: Name,
    dir: PathBuf,
    header: Header,
}

impl Pending {
    pub fn place_for(state: &State, turn: &Name) -> PathBuf {
        state.root().join(DIR).join(turn.as_str())
    }

    pub fn of_turn(state: &State, turn: &Name) -> Result<Option<Self>> {
        Self::at(Self::place_for(state, turn), turn)
    }

    pub(super) fn at(dir: PathBuf, turn: &Name) -> Result<Option<Self>> {
        let path = dir.join(INDEX);
        let mut first = String::new();
        match File::open(&path).and_then(|index| BufReader::new(index.take(1 << 20)).read_line(&mut first)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            read => read.context(Code::StateFailed, || format!("cannot read `{}`", path.display()))?,
        };
        Ok(Some(Self { turn: turn.clone(), header: files::parse_versioned(&first, &path, VERSION)?, dir }))
    }

    /// Oldest first.
    pub fn all(state: &State) -> Result<Vec<Self>> {
        let turns = files::names_in(&state.root().join(DIR));
        let mut all =
            turns.iter().filter_map(|turn| Self::of_turn(state, turn).transpose()).collect::<Result<Vec<_>>>()?;
        all.sort_by_key(Self::created_at);
        Ok(all)
    }

    pub fn directory(&self) -> &Path {
        self.header.directory.as_path()
    }

    pub fn counts(&self) -> Counts {
        self.header.counts
    }

    pub fn left_out(&self) -> u64 {
        self.header.about.left_out
    }

    pub fn session(&self) -> Option<&Name> {
        self.header.about.session.as_ref()
    }

    pub fn has_commits(&self) -> bool {
        self.header.about.head.is_some()
    }

    pub(super) fn origin(&self) -> Option<&Origin> {
        self.header.about.origin.as_ref()
    }

    /// The newest one's id, and their objects.
    pub(super) fn commits(&self) -> io::Result<Option<(&str, File)>> {
        self.header.about.head.as_deref().map(|head| Ok((head, File::open(self.dir.join(OBJECTS))?))).transpose()
    }

    pub fn paths(&self) -> Result<BTreeSet<RelPath>> {
        Ok(self.load()?.0.into_iter().map(|change| change.path).collect())
    }

    pub fn created_at(&self) -> jiff::Timestamp {
        self.header.created_at
    }

    /// The changes, sorted by path, and the file that their spans point into.
    pub(super) fn load(&self) -> Result<(Vec<Change>, File)> {
        let load = || {
            let mut lines = BufReader::new(File::open(self.dir.join(INDEX))?).lines();
            let header: Header = serde_json::from_str(&lines.next().transpose()?.unwrap_or_default())?;
            let changes = lines.map(|line| Ok(serde_json::from_str(&line?)?)).collect::<io::Result<Vec<Change>>>()?;
            let Counts { added, modified, deleted } = header.counts;
            if [added, modified, deleted].into_iter().fold(0, u64::saturating_add) != changes.len() as u64 {
                return Err(io::Error::other("the list is cut short"));
            }
            Ok((changes, File::options().read(true).write(true).open(self.dir.join(CONTENT))?))
        };
        load().context(Code::StateFailed, || format!("cannot read the changes in `{}`", self.dir.display()))
    }

    /// Keeps any other `apply` or `discard` of these changes waiting, until the file is dropped.
    pub(super) fn lock(&self) -> Result<File> {
        let index = self.dir.join(INDEX);
        let lock = File::open(self.dir.join(CONTENT))
            .and_then(|file| file.lock().map(|()| file))
            .ok()
            .filter(|_| index.exists());
        lock.ok_or_else(|| {
            Error::new(Code::NothingPending, format!("turn {} was applied or discarded meanwhile", self.turn))
        })
    }

    /// Leaves the others pending. The agent's commits go when the last change does.
    pub(super) fn settle(&self, done: &[Change]) -> Result<()> {
        let (mut rest, done): (_, BTreeSet<_>) = (self.load()?.0, done.iter().map(|change| &change.path).collect());
        rest.retain(|change| !done.contains(&change.path));
        if rest.is_empty() {
            return self.remove();
        }
        write_index(&self.dir, self.directory(), self.header.about.clone(), &rest)
            .context(Code::StateFailed, || format!("cannot write in `{}`", self.dir.display()))
    }

    pub(super) fn remove(&self) -> Result<()> {
        // Without its index it is not pending, however far the rest gets.
        let removed = fs::remove_file(self.dir.join(INDEX)).and_then(|()| fs::remove_dir_all(&self.dir));
        removed.context(Code::StateFailed, || format!("cannot remove `{}`", self.dir.display()))
    }
}
