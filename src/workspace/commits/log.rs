//! The agent's commits as `diff` shows them.
//!
//! A version that the pending changes don't show is shown here, since a branch would have it.

use std::collections::{HashMap, HashSet};
use std::io::{self, Write};
use std::path::Path;

use serde::Serialize;

use super::graph::{Commit, ancestors};
use super::history::History;
use super::quarantine::Quarantine;
use crate::text;
use crate::workspace::changes::OBJECTS;
use crate::workspace::path::RelPath;
use crate::workspace::pending::Pending;
use crate::workspace::repository::Repository;
use crate::workspace::review::some_names;

/// Keeps a command line short.
const PATHS_AT_ONCE: usize = 100;
const YELLOW: &str = "\x1b[33m";
const PLAIN: &str = "\x1b[0m";

#[derive(Clone, Copy, PartialEq)]
pub enum Detail {
    Subjects,
    /// With each version that the pending changes don't have.
    Messages,
    Patches,
}

pub struct CommitLog {
    quarantine: Quarantine,
    commits: Vec<Commit>,
    /// The name of the other branch that each commit is on, if it isn't behind HEAD.
    elsewhere: HashMap<String, String>,
    /// Files that only the commits change.
    only_in_commits: HashSet<RelPath>,
}

/// An item of `commits` in `diff --json`.
#[derive(Serialize)]
pub struct Listed<'a> {
    id: &'a str,
    parents: &'a [String],
    message: String,
    /// `None` if it is behind HEAD.
    branch: Option<&'a String>,
    files: Vec<String>,
}

impl CommitLog {
    /// `None` if the agent made no commits.
    pub fn of(pending: &Pending, scratch: &Path) -> io::Result<Option<Self>> {
        let Some(origin) = pending.origin().filter(|_| pending.has_commits()) else {
            return Ok(None);
        };
        let repository = Repository::around(pending.directory())?
            .ok_or_else(|| io::Error::other("your repository is gone"))?;
        let history = History::of(pending)?;
        let quarantine = Quarantine::of(pending.open(OBJECTS)?.as_ref(), &repository, scratch)?;
        let mut heads: Vec<_> = pending.head().map(String::from).into_iter().collect();
        heads.extend(history.merge_heads);
        let commits = quarantine.new_commits(
            origin,
            heads.iter().chain(pending.other_branches().values()),
        )?;

        let behind_head = ancestors(&commits, &heads);
        let mut elsewhere = HashMap::new();
        for (name, tip) in pending.other_branches() {
            for id in ancestors(&commits, [tip]).difference(&behind_head) {
                elsewhere.entry(id.to_string()).or_insert(name.clone());
            }
        }
        let with_own_versions = history
            .unchanged
            .into_iter()
            .filter(|file| file.has_own_versions);
        Ok(Some(Self {
            only_in_commits: with_own_versions.map(|file| file.path).collect(),
            quarantine,
            commits,
            elsewhere,
        }))
    }

    pub fn listed(&self) -> Vec<Listed<'_>> {
        let listed = self.commits.iter().map(|commit| Listed {
            id: &commit.id,
            parents: &commit.parents,
            message: String::from_utf8_lossy(&commit.message).into(),
            branch: self.elsewhere.get(&commit.id),
            files: commit
                .changes
                .iter()
                .map(|change| change.path.to_string())
                .collect(),
        });
        listed.collect()
    }

    /// Oldest first. Every line of the agent's is escaped and indented, so none can pass for a
    /// part of the patch that follows.
    pub fn write(&self, detail: Detail, colour: bool, out: &mut dyn Write) -> io::Result<()> {
        let [yellow, plain] = if colour { [YELLOW, PLAIN] } else { [""; 2] };
        for commit in &self.commits {
            let kind = if commit.parents.len() > 1 {
                "merge"
            } else {
                "commit"
            };
            let branch = self.elsewhere.get(&commit.id);
            let place = branch
                .map(|name| format!(" on the branch {}", text::escape(name)))
                .unwrap_or_default();
            let heading = format!("{yellow}{kind} {:.12}{place}{plain}", commit.id);
            let message = String::from_utf8_lossy(&commit.message);
            if detail == Detail::Subjects {
                writeln!(
                    out,
                    "{heading}  {}",
                    text::escape(message.lines().next().unwrap_or_default())
                )?;
                continue;
            }
            writeln!(out, "{heading}")?;
            write_indented("    ", message.trim_end(), out)?;
            let paths: Vec<_> = commit.changes.iter().map(|change| &change.path).collect();
            if !paths.is_empty() {
                let names: Vec<_> = paths.iter().map(|path| path.quoted("")).collect();
                writeln!(out, "  changes {}", some_names(&names))?;
            }
            let shows_all = detail == Detail::Patches || branch.is_some();
            let shown: Vec<_> = paths
                .into_iter()
                .filter(|path| shows_all || self.only_in_commits.contains(*path))
                .collect();
            for paths in shown.chunks(PATHS_AT_ONCE) {
                write_indented("  | ", &self.patch(commit, paths)?, out)?;
            }
            writeln!(out)?;
        }
        Ok(())
    }

    /// For a merge, this is what neither side has.
    fn patch(&self, commit: &Commit, paths: &[&RelPath]) -> io::Result<String> {
        let mut diff = self.quarantine.git();
        diff.args([
            "--literal-pathspecs",
            "diff-tree",
            "--stdin",
            "--root",
            "--cc",
            "--patch",
            "--no-commit-id",
            "--",
        ]);
        diff.args(paths.iter().map(|path| path.as_path()));
        let ids: Vec<_> = [&commit.id]
            .into_iter()
            .chain(&commit.parents)
            .map(String::as_str)
            .collect();
        let patch = self
            .quarantine
            .listing(&mut diff, format!("{}\n", ids.join(" ")).as_bytes())?;
        Ok(String::from_utf8_lossy(&patch).into())
    }
}

fn write_indented(indent: &str, lines: &str, out: &mut dyn Write) -> io::Result<()> {
    for line in lines.split_terminator('\n') {
        writeln!(
            out,
            "{}",
            format!("{indent}{}", text::escape(line)).trim_end()
        )?;
    }
    Ok(())
}
