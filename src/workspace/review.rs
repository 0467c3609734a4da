//! A turn's changes as the user goes through them: listed, flagged, and chosen.

use std::fs::File;
use std::path::{Component, Path, PathBuf};

use serde::Serialize;

use super::changes::Change;
use super::lines::count_lines;
use super::path::RelPath;
use super::pending::Pending;
use super::sensitive::Sensitive;
use crate::error::{Code, Context, Error, Result};
use crate::text;

const NAMES_SHOWN: usize = 20;
const NAMES_ON_A_LINE: usize = 5;

/// The chosen ones among a turn's changes. At first that is all of them.
pub struct Review<'a> {
    pub pending: &'a Pending,
    pub(super) chosen: Vec<Change>,
    pub(super) content: File,
    pub(super) sensitive: Sensitive,
    /// The paths that the user named, which may be none. `None` if they had no say, as with `run --apply`.
    pub(super) named: Option<Vec<PathBuf>>,
}

/// An item of `diff --json`.
#[derive(Serialize)]
pub struct Summary {
    pub path: String,
    /// `added`, `modified` or `deleted`.
    pub status: &'static str,
    pub sensitive: bool,
    /// `None` for a binary file.
    pub lines_added: Option<usize>,
    pub lines_removed: Option<usize>,
    old_mode: Option<&'static str>,
    new_mode: Option<&'static str>,
    pub size: Option<u64>,
    sha256: Option<String>,
}

impl<'a> Review<'a> {
    pub fn of(pending: &'a Pending) -> Result<Self> {
        let (chosen, content) = pending.load()?;
        let sensitive = Sensitive::in_directory(
            pending.directory(),
            chosen.iter().map(|change| &change.path),
        );
        Ok(Self {
            pending,
            chosen,
            content,
            sensitive,
            named: None,
        })
    }

    pub fn count(&self) -> usize {
        self.chosen.len()
    }

    /// Keeps the changes at or beneath these absolute paths. Each must have one.
    pub fn narrow_to(&mut self, paths: &[PathBuf]) -> Result<()> {
        let root = self.pending.directory();
        let is_under =
            |change: &Change, path: &Path| root.join(change.path.as_path()).starts_with(path);
        let paths: Vec<_> = paths.iter().map(|path| without_dots(path)).collect();
        if let Some(path) = paths
            .iter()
            .find(|path| !self.chosen.iter().any(|change| is_under(change, path)))
        {
            return Err(Error::new(
                Code::NothingPending,
                format!("no change is pending at `{}`", path.display()),
            )
            .fix(format!(
                "`agentnode diff --stat {}` lists them",
                self.pending.as_typed()
            )));
        }
        self.chosen
            .retain(|change| paths.is_empty() || paths.iter().any(|path| is_under(change, path)));
        self.named = Some(paths);
        Ok(())
    }

    /// Comes before any use of what is stored for these changes.
    pub(super) fn check<'b>(&self, changes: impl IntoIterator<Item = &'b Change>) -> Result<()> {
        let turn = &self.pending.turn;
        for change in changes {
            let checked = change
                .check(&self.content)
                .context(Code::StateFailed, || format!("cannot read turn {turn}"));
            checked.map_err(|error| {
                error.fix(format!(
                    "drop that change with `agentnode discard {turn} -- PATH`"
                ))
            })?;
        }
        Ok(())
    }

    /// Keeps the changes whose places in the list are wanted.
    pub fn keep(&mut self, is_wanted: impl Fn(usize) -> bool) {
        let mut places = 0..;
        self.chosen
            .retain(|_| places.next().is_some_and(&is_wanted));
    }

    pub fn sensitive_paths(&self) -> Vec<&RelPath> {
        self.chosen
            .iter()
            .filter(|change| self.sensitive.has(change, &self.content))
            .map(|change| &change.path)
            .collect()
    }

    /// Why the sensitive files can't be told from the others, so that all count as sensitive.
    pub fn doubt(&self) -> Option<&str> {
        self.sensitive.doubt.as_deref()
    }

    pub fn skip_sensitive(&mut self) -> Result<()> {
        self.refuse_in_doubt()?;
        self.chosen
            .retain(|change| !self.sensitive.has(change, &self.content));
        Ok(())
    }

    pub(super) fn refuse_in_doubt(&self) -> Result<()> {
        let Some(doubt) = self.doubt() else {
            return Ok(());
        };
        let cause = format!(
            "nothing was applied: cannot tell which files your machine would run or obey: {doubt}"
        );
        Err(Error::new(Code::ApplySensitive, cause)
            .fix("mend that; or read all the changes, and add `--apply-sensitive`"))
    }

    pub fn refuse_sensitive(&self) -> Result<()> {
        self.refuse_in_doubt()?;
        let rest = format!(
            "agentnode apply {} --skip-sensitive",
            self.pending.as_typed()
        );
        refuse_sensitive(
            &self.sensitive_paths(),
            &format!("add `--apply-sensitive`; or apply the rest with `{rest}`"),
        )
    }

    pub fn summary(&self, place: usize) -> Result<Summary> {
        let change @ Change {
            path,
            before,
            after,
        } = &self.chosen[place];
        self.check([change])?;
        let lines = count_lines(change, &self.content)
            .context(Code::StateFailed, || "cannot read the changes")?;
        Ok(Summary {
            path: path.to_string(),
            status: before.as_ref().map_or("added", |_| {
                if after.is_some() {
                    "modified"
                } else {
                    "deleted"
                }
            }),
            sensitive: self.sensitive.has(change, &self.content),
            lines_added: lines.map(|lines| lines.0),
            lines_removed: lines.map(|lines| lines.1),
            old_mode: before.as_ref().map(|side| side.mode()),
            new_mode: after.as_ref().map(|side| side.mode()),
            size: after.as_ref().map(|side| side.content.size),
            sha256: after.as_ref().map(|side| side.sha256.clone()),
        })
    }
}

pub(super) fn listed(paths: &[&RelPath]) -> impl Iterator<Item = String> {
    let more = paths
        .len()
        .checked_sub(NAMES_SHOWN)
        .filter(|more| *more > 0)
        .map(|more| format!("and {more} more"));
    paths
        .iter()
        .take(NAMES_SHOWN)
        .map(ToString::to_string)
        .chain(more)
}

/// The first few, on one line.
pub(super) fn some_names(names: &[impl ToString]) -> String {
    let shown: Vec<_> = names
        .iter()
        .take(NAMES_ON_A_LINE)
        .map(ToString::to_string)
        .collect();
    match names.len() - shown.len() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

pub(super) fn refuse_sensitive(paths: &[&RelPath], then: &str) -> Result<()> {
    if paths.is_empty() {
        return Ok(());
    }
    let cause = format!(
        "nothing was applied: your machine would run or obey {} by itself",
        text::count(paths.len(), "changed file")
    );
    Err(Error::new(Code::ApplySensitive, cause)
        .details(listed(paths))
        .fix(format!("read them, and {then}")))
}

fn without_dots(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for part in path.components() {
        if part == Component::ParentDir {
            _ = plain.pop()
        } else {
            plain.push(part)
        }
    }
    plain
}
