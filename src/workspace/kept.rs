//! A workspace that an earlier turn had. Before a command starts there, it is made what a fresh copy would be.
//!
//! Nothing that the earlier turn said is trusted. The record dates from before its command, and the survey is
//! that of a new guest, before any command. A file stays only if it has the stamp that it had when it was sent.

use std::collections::HashMap;
use std::fs;
use std::io::{self, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use super::changes::Span;
use super::contents::{Contents, UsersDirs};
use super::path::RelPath;
use crate::wire::bundle::MAX_REPLY;
use crate::wire::codec::{Codec, malformed};
use crate::wire::files::{FileReply, FileRequest};

const FILE: &str = "placed";
/// A workspace with more is not worth putting right.
const MAX_FOUND: usize = 2_000_000;

/// A path in the workspace, and the guest's stamp of that file.
type Stamped = (Vec<u8>, u64);

/// The record of all that a workspace was given besides the user's files.
pub struct Kept {
    /// It also has each `.git` as it was made, to send again what a turn changed in it.
    dir: PathBuf,
    /// Where each of those goes.
    pub(super) git_places: Vec<Vec<u8>>,
    /// What the user was told of them.
    pub(super) git_notices: Vec<String>,
    /// The key of the setup step, or nothing.
    setup: String,
    git_files: HashMap<Vec<u8>, u64>,
    setup_files: HashMap<Vec<u8>, u64>,
}

#[derive(Clone, Copy)]
pub(super) enum Placed {
    Git,
    Setup,
}

/// Each file that a workspace has. What is no file has the stamp 0.
#[derive(Default)]
pub struct Survey(Vec<Stamped>);

/// What makes a surveyed workspace right.
#[derive(Default)]
pub(super) struct Repairs {
    pub removals: Vec<Vec<u8>>,
    /// Each file's place in the contents, and its request in the spool.
    pub resent: Vec<(usize, Span)>,
}

impl Survey {
    /// The guest also removes empty directories, and resets the others' permissions.
    pub fn take(guest: impl Read + Write) -> io::Result<Self> {
        let mut guest = BufReader::with_capacity(64 << 10, guest);
        FileRequest::Survey.write_to(guest.get_mut())?;
        let mut found = Vec::new();
        while found.len() <= MAX_FOUND {
            match FileReply::read_from(&mut guest, MAX_REPLY)? {
                FileReply::Entry { path, stamp, .. } => found.push((path, stamp)),
                FileReply::Unusable { path } => found.push((path, 0)),
                FileReply::Done => return Ok(Self(found)),
                FileReply::Failed { reason } => return Err(io::Error::other(reason)),
                _ => return Err(malformed("a reply out of turn")),
            }
        }
        Err(io::Error::other("it has too many files"))
    }
}

impl Kept {
    /// For a workspace that has nothing yet. `dir` is empty.
    pub fn new(dir: &Path, setup: &str) -> Self {
        Self {
            dir: dir.into(),
            git_places: Vec::new(),
            git_notices: Vec::new(),
            setup: setup.into(),
            git_files: HashMap::new(),
            setup_files: HashMap::new(),
        }
    }

    pub fn load(dir: &Path, setup: &str) -> io::Result<Self> {
        let stored = fs::read(dir.join(FILE))?;
        let mut stored = stored.as_slice();
        let mut kept = Self::new(dir, setup);
        kept.git_places = Codec::decode(&mut stored)?;
        kept.git_notices = Codec::decode(&mut stored)?;
        kept.git_files = HashMap::from_iter(Vec::<Stamped>::decode(&mut stored)?);
        if String::decode(&mut stored)? == setup {
            kept.setup_files = HashMap::from_iter(Vec::<Stamped>::decode(&mut stored)?);
        }
        Ok(kept)
    }

    pub fn save(self) -> io::Result<()> {
        let mut stored = self.git_places.to_bytes();
        self.git_notices.encode(&mut stored);
        Vec::from_iter(self.git_files).encode(&mut stored);
        self.setup.encode(&mut stored);
        Vec::from_iter(self.setup_files).encode(&mut stored);
        fs::write(self.dir.join(FILE), stored)
    }

    /// Where the `.git` that goes to `git_places[number]` is stored.
    pub(super) fn git_dir(&self, number: usize) -> PathBuf {
        self.dir.join(format!("git-{number}"))
    }

    pub(super) fn forget_git(&mut self) -> io::Result<()> {
        for number in 0..self.git_places.len() {
            fs::remove_dir_all(self.git_dir(number))?;
        }
        self.git_places.clear();
        self.git_notices.clear();
        self.git_files.clear();
        Ok(())
    }

    /// Takes over the directory `made`.
    pub(super) fn add_git(&mut self, place: Vec<u8>, made: &Path) -> io::Result<()> {
        fs::rename(made, self.git_dir(self.git_places.len()))?;
        self.git_places.push(place);
        Ok(())
    }

    /// For a stored `.git` whose index was written anew.
    pub(super) fn forget_index(&mut self, number: usize) {
        self.git_files
            .remove(&[&self.git_places[number], &b"/index"[..]].concat());
    }

    fn files(&mut self, kind: Placed) -> &mut HashMap<Vec<u8>, u64> {
        match kind {
            Placed::Git => &mut self.git_files,
            Placed::Setup => &mut self.setup_files,
        }
    }

    /// After `repairs`, this is `None` for a file that has to be sent.
    pub(super) fn stamp_of(&mut self, kind: Placed, path: &[u8]) -> Option<u64> {
        self.files(kind).get(path).copied()
    }

    pub(super) fn note(&mut self, kind: Placed, path: Vec<u8>, stamp: u64) {
        self.files(kind).insert(path, stamp);
    }

    /// Forgets the files that are no longer as they were sent. `unsent` has the places of the files that will be
    /// sent anyway.
    pub(super) fn repairs(
        &mut self,
        survey: Survey,
        contents: &Contents,
        unsent: &[usize],
    ) -> Repairs {
        let git_files = std::mem::take(&mut self.git_files);
        let mut setup_files = std::mem::take(&mut self.setup_files);
        if !setup_files.is_empty() {
            // If it were a link, the user's files would be written through it.
            for dir in UsersDirs::of(contents).iter() {
                setup_files.remove(dir.as_bytes());
            }
        }
        let mut repairs = Repairs::default();
        let mut is_right = vec![false; contents.files.len()];
        for (path, stamp) in survey.0 {
            match contents
                .files
                .binary_search_by(|sent| sent.path.as_bytes().cmp(&path))
            {
                Ok(place) if stamp != 0 && contents.files[place].stamp == stamp => {
                    is_right[place] = true
                }
                Err(_) if git_files.get(&path) == Some(&stamp) => {
                    self.note(Placed::Git, path, stamp)
                }
                Err(_)
                    if setup_files.get(&path) == Some(&stamp)
                        && !is_beneath_a_file(&path, contents) =>
                {
                    self.note(Placed::Setup, path, stamp)
                }
                _ => repairs.removals.push(path),
            }
        }
        for place in unsent {
            is_right[*place] = true;
        }
        for (place, sent) in contents
            .files
            .iter()
            .enumerate()
            .filter(|(place, _)| !is_right[*place])
        {
            repairs.resent.push((place, sent.request()));
        }
        repairs
    }
}

fn is_beneath_a_file(path: &[u8], contents: &Contents) -> bool {
    RelPath::new(path).is_none_or(|path| {
        path.ancestors()
            .any(|dir| contents.position_of(&dir).is_some())
    })
}
