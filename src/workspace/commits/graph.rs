//! Reads the commits that the agent made: their parents, their messages and what they change.

use std::collections::{HashMap, HashSet};
use std::io::{self, Read};

use super::quarantine::{Quarantine, next_size};
use crate::workspace::repository::Origin;
use crate::workspace::tree_entry::{Difference, RAW_DIFF, parse_difference};

const MAX_COMMITS: usize = 10_000;
const MAX_MESSAGE: u64 = 1 << 20;
const MAX_MESSAGES: u64 = 64 << 20;

pub struct Commit {
    pub id: String,
    pub parents: Vec<String>,
    /// As git writes it: `NAME <ADDRESS> SECONDS ZONE`.
    pub author: Vec<u8>,
    pub message: Vec<u8>,
    /// From its first parent.
    pub changes: Vec<Difference>,
}

impl Quarantine {
    /// Those that lead to `heads` and were not sent. Each comes after its parents.
    pub fn new_commits<'a>(
        &self,
        origin: &Origin,
        heads: impl Iterator<Item = &'a String>,
    ) -> io::Result<Vec<Commit>> {
        let heads: Vec<_> = heads.collect();
        if heads.is_empty() {
            return Ok(Vec::new());
        }
        let sent: String = origin
            .tips
            .iter()
            .chain(&origin.start)
            .map(|id| format!("^{id}\n"))
            .collect();
        let mut list = self.git();
        list.args(["rev-list", "--topo-order", "--reverse", "--parents"]);
        list.arg(format!("--max-count={}", MAX_COMMITS + 1))
            .args(heads);
        // The user may have deleted a branch since, and git its commits.
        let listing = self.listing(list.args(["--ignore-missing", "--stdin"]), sent.as_bytes())?;

        let mut commits = Vec::new();
        for row in String::from_utf8_lossy(&listing).lines() {
            let mut ids = row.split(' ').map(String::from);
            commits.push(Commit {
                id: ids.next().unwrap_or_default(),
                parents: ids.collect(),
                author: Vec::new(),
                message: Vec::new(),
                changes: Vec::new(),
            });
        }
        if commits.len() > MAX_COMMITS {
            return Err(io::Error::other("the agent made more than 10,000 commits"));
        }
        if origin.has_stand_ins()
            && let Some(start) = &origin.start
        {
            graft(&mut commits, start);
        }
        self.add_messages(&mut commits)?;
        self.add_changes(&mut commits)?;
        Ok(commits)
    }

    fn add_messages(&self, commits: &mut [Commit]) -> io::Result<()> {
        let mut objects = self.read(
            commits.iter().map(|commit| commit.id.as_str()),
            MAX_MESSAGES,
        )?;
        for commit in commits {
            let size = next_size(&mut objects)?;
            let mut text = Vec::new();
            (&mut objects)
                .take(size.min(MAX_MESSAGE))
                .read_to_end(&mut text)?;
            let end = match memchr::memmem::find(&text, b"\n\n") {
                Some(end) if size <= MAX_MESSAGE => end,
                _ => return Err(io::Error::other("a commit is malformed, or over 1 MiB")),
            };
            commit.message = text.split_off(end + 2);
            let author = text
                .split(|byte| *byte == b'\n')
                .find_map(|line| line.strip_prefix(b"author "));
            commit.author = author.unwrap_or_default().into();
        }
        Ok(())
    }

    fn add_changes(&self, commits: &mut [Commit]) -> io::Result<()> {
        let mut input = String::new();
        for commit in commits.iter() {
            match commit.parents.first() {
                Some(parent) => input += &format!("{} {parent}\n", commit.id),
                None => input += &format!("{}\n", commit.id),
            }
        }
        let mut diff = self.git();
        diff.args(["diff-tree", "--stdin", "--root"]).args(RAW_DIFF);
        let listing = self.listing(&mut diff, input.as_bytes())?;

        // A commit's id comes before its changes, and each of those is two fields.
        let mut changes = HashMap::<&[u8], Vec<Difference>>::new();
        let mut fields = listing.split(|byte| *byte == 0);
        let mut id = &b""[..];
        while let Some(field) = fields.next() {
            if field.starts_with(b":") {
                let difference = parse_difference(field, fields.next().unwrap_or_default())?;
                changes.entry(id).or_default().push(difference);
            } else {
                id = field;
            }
        }
        for commit in commits {
            commit.changes = changes.remove(commit.id.as_bytes()).unwrap_or_default();
        }
        Ok(())
    }
}

/// A stand-in has only a part of the user's commit, so no real history can rest on one. All the
/// agent's commits are put on top of the one that the turn started on.
fn graft(commits: &mut [Commit], start: &str) {
    let new: HashSet<_> = commits.iter().map(|commit| commit.id.clone()).collect();
    for commit in commits {
        commit.parents.retain(|parent| new.contains(parent));
        if commit.parents.is_empty() {
            commit.parents.push(start.into());
        }
    }
}

/// The ids of those among `commits` that lead to these tips, or are one.
pub fn ancestors<'a>(
    commits: &[Commit],
    tips: impl IntoIterator<Item = &'a String>,
) -> HashSet<String> {
    let mut wanted: HashSet<_> = tips.into_iter().cloned().collect();
    let mut found = HashSet::new();
    for commit in commits.iter().rev() {
        if wanted.contains(&commit.id) {
            found.insert(commit.id.clone());
            wanted.extend(commit.parents.iter().cloned());
        }
    }
    found
}
