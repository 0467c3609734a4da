//! Pairs deleted files with added ones. A rename is only a way to show two changes.

use std::collections::{HashMap, HashSet, VecDeque};
use std::fs::{self, File};
use std::io;
use std::path::Path;

use super::changes::{Change, Side};
use super::path::RelPath;
use super::scratch_git::{private_dir, scratch_git};
use crate::wire::files::FileKind;

/// Git compares each deleted file with each added one. Past these, only exact renames are found.
const MAX_CANDIDATES: usize = 1000;
const MAX_BYTES: u64 = 64 << 20;
/// A larger file is no candidate.
const MAX_FILE: u64 = 16 << 20;

pub(super) struct Rename {
    pub from: RelPath,
    pub to: RelPath,
    /// In per cent.
    pub similarity: u8,
}

/// A file that is only on one side.
#[derive(Clone, Copy)]
struct Candidate<'a> {
    path: &'a RelPath,
    side: &'a Side,
}

/// The candidates that have no partner yet.
struct Unpaired<'a> {
    deleted: Vec<Candidate<'a>>,
    added: Vec<Candidate<'a>>,
}

pub(super) fn find(changes: &[Change], content: &File, scratch: &Path) -> Vec<Rename> {
    let mut unpaired = Unpaired::among(changes);
    // Of several files with one content, a moved file is the one that kept its name.
    let mut renames = unpaired.pair_by(|file| (file.content_key(), file.path.name()));
    renames.extend(unpaired.pair_by(Candidate::content_key));
    // Without git, or room for its files, these show as a deletion and an addition.
    match unpaired.pair_edited(content, scratch) {
        Ok(edited) => renames.extend(edited),
        Err(error) => tracing::debug!(%error, "no edited renames were looked for"),
    }
    renames
}

impl<'a> Candidate<'a> {
    fn content_key(self) -> (bool, &'a str) {
        (self.side.kind == FileKind::Link, &self.side.sha256)
    }

    fn can_be_compared(&self) -> bool {
        self.side.kind != FileKind::Link && (1..=MAX_FILE).contains(&self.side.content.size)
    }
}

impl<'a> Unpaired<'a> {
    fn among(changes: &'a [Change]) -> Self {
        let mut deleted = Vec::new();
        let mut added = Vec::new();
        for change in changes {
            let path = &change.path;
            match (&change.before, &change.after) {
                (Some(side), None) => deleted.push(Candidate { path, side }),
                (None, Some(side)) => added.push(Candidate { path, side }),
                _ => {}
            }
        }
        // `git apply` sees that a link makes way for a directory only if the link is deleted.
        let directories: HashSet<_> = added
            .iter()
            .flat_map(|file| file.path.ancestors())
            .collect();
        deleted.retain(|file| file.side.kind != FileKind::Link || !directories.contains(file.path));
        Self { deleted, added }
    }

    fn pair_by<K: Eq + std::hash::Hash>(&mut self, key: fn(Candidate<'a>) -> K) -> Vec<Rename> {
        let mut sources: HashMap<K, VecDeque<&RelPath>> = HashMap::new();
        for file in &self.deleted {
            sources.entry(key(*file)).or_default().push_back(file.path);
        }
        let mut renames = Vec::new();
        let mut paired = HashSet::new();
        for file in &self.added {
            if let Some(from) = sources.get_mut(&key(*file)).and_then(VecDeque::pop_front) {
                paired.extend([from, file.path]);
                renames.push(Rename {
                    from: from.clone(),
                    to: file.path.clone(),
                    similarity: 100,
                });
            }
        }
        self.deleted.retain(|file| !paired.contains(file.path));
        self.added.retain(|file| !paired.contains(file.path));
        renames
    }

    fn pair_edited(mut self, content: &File, scratch: &Path) -> io::Result<Vec<Rename>> {
        self.deleted.retain(Candidate::can_be_compared);
        self.added.retain(Candidate::can_be_compared);
        let all = self.deleted.iter().chain(&self.added);
        let bytes: u64 = all.map(|file| file.side.content.size).sum();
        let counts = 1..=MAX_CANDIDATES;
        if !counts.contains(&self.deleted.len())
            || !counts.contains(&self.added.len())
            || bytes > MAX_BYTES
        {
            return Ok(Vec::new());
        }

        // The files are numbered, so that no name of the agent's reaches git or the disk.
        let dir = private_dir(scratch)?;
        for (name, files) in [("old", &self.deleted), ("new", &self.added)] {
            fs::create_dir(dir.path().join(name))?;
            for (number, file) in files.iter().enumerate() {
                let mut copy = File::create_new(dir.path().join(format!("{name}/{name}{number}")))?;
                io::copy(&mut file.side.content.reader(content), &mut copy)?;
            }
        }
        // It exits 1 since the directories differ. If it fails, it lists nothing.
        let listing = scratch_git(dir.path())
            .args(["diff", "--no-index", "--name-status", "--diff-filter=R"])
            .args(["-M", &format!("-l{MAX_CANDIDATES}"), "--", "old", "new"])
            .output()?;
        let rows = String::from_utf8_lossy(&listing.stdout);
        Ok(rows.lines().filter_map(|row| self.read_row(row)).collect())
    }

    /// A row is like `R087 old/old3 new/new0`, with tabs.
    fn read_row(&self, row: &str) -> Option<Rename> {
        let (similarity, names) = row.strip_prefix('R')?.split_once("\told/old")?;
        let (from, to) = names.split_once("\tnew/new")?;
        Some(Rename {
            from: self.deleted.get(from.parse::<usize>().ok()?)?.path.clone(),
            to: self.added.get(to.parse::<usize>().ok()?)?.path.clone(),
            similarity: similarity.parse().ok()?,
        })
    }
}
