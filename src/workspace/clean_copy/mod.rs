//! Makes the `.git` of the copy: the current branch and its recent history.
//!
//! Nothing is copied but objects, attributes and a few harmless settings, so no remote, credential, hook, stash or
//! other branch can come along. A file that the user's git calls unchanged is unchanged for the copy's git too.

mod checkout;
mod index;

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;

use super::blob::algorithm_of;
use super::contents::{Contents, StoredForms};
use super::git::{answer, git, line, output, output_given};
use super::listing::Selection;
use super::path::RelPath;
use super::repository::{Origin, Repository};
use crate::wire::message::WORKSPACE;
pub use checkout::{Checkout, possible_ids};
use index::{Index, IndexEntry};

/// How many commits of the current branch the copy gets.
const HISTORY: &str = "--max-count=50";
const OUTER_ATTRIBUTES: &str = "info/outer-attributes";

pub struct CleanCopy<'a> {
    /// An empty directory, which becomes the `.git`.
    pub dir: &'a Path,
    pub repository: &'a Repository,
    pub checkout: &'a Checkout,
    pub selection: &'a Selection,
}

impl CleanCopy<'_> {
    /// Fills the directory for the files of `contents`, and notes there where its history comes from.
    pub fn write(&self, excludes: &[u8], contents: &mut Contents) -> io::Result<()> {
        let branch = answer(self.users_git().args(["symbolic-ref", "--quiet", "HEAD"]))?;
        let branch = branch.map(|name| String::from_utf8_lossy(&name).trim_end().to_owned());
        let branch = branch.filter(|name| name.starts_with("refs/heads/") && !name.contains(".."));
        for dir in ["objects/pack", "refs/heads", "info"] {
            fs::create_dir_all(self.dir.join(dir))?;
        }
        self.write_settings()?;
        fs::write(
            self.dir.join("HEAD"),
            format!("ref: {}\n", branch.as_deref().unwrap_or("refs/heads/main")),
        )?;
        fs::write(self.dir.join("info/exclude"), excludes)?;
        contents.origin = Some(Origin::default());
        contents.stored_forms.clear();

        let Some(base) = self.repository.head()? else {
            return Ok(());
        };
        let alternates = self.dir.join("objects/info");
        fs::create_dir(&alternates)?;
        fs::write(
            alternates.join("alternates"),
            self.repository
                .git_dir
                .join("objects")
                .as_os_str()
                .as_bytes(),
        )?;
        let (start, objects) =
            if self.selection.exclude.is_none() && self.repository.dir == self.repository.top {
                (base.clone(), self.history(&base)?)
            } else {
                self.one_commit()?
            };
        // No search for new deltas: the pack only crosses a local pipe.
        let pack = self.given(
            &objects,
            &[
                "pack-objects",
                "--quiet",
                "--window=0",
                "--compression=1",
                "objects/pack/pack",
            ],
        )?;
        fs::remove_dir_all(alternates)?;
        let reference = self.dir.join(branch.as_deref().unwrap_or("HEAD"));
        fs::create_dir_all(reference.parent().unwrap_or(self.dir))?;
        fs::write(reference, format!("{start}\n"))?;
        output(self.git().args(["read-tree", "HEAD"]))?;
        if self.checkout.is_converted {
            let entries = self.mark_unchanged(&start, contents)?;
            contents.stored_forms = self.stored_forms(&entries, &objects)?;
        }
        let pack = pack.lines().next().map(String::from);
        contents.origin = Some(Origin {
            base: Some(base),
            start: Some(start),
            pack,
            branch: branch.and_then(|name| name.strip_prefix("refs/heads/").map(String::from)),
        });
        Ok(())
    }

    fn write_settings(&self) -> io::Result<()> {
        let Checkout {
            settings,
            outer_attributes,
            info_attributes,
            is_converted,
            ..
        } = self.checkout;
        let mut core = vec![
            "bare = false".to_owned(),
            format!("filemode = {}", !settings.is_off("core.filemode")),
            format!("autocrlf = {}", settings.autocrlf()),
        ];
        if settings.is_off("core.symlinks") {
            core.push("symlinks = false".into());
        }
        if settings.is("core.eol", "crlf") {
            core.push("eol = crlf".into());
        }
        if *is_converted {
            // Of a file in the copy, we know only the size and the time.
            core.push("checkstat = minimal".into());
        }
        if !outer_attributes.is_empty() {
            fs::write(self.dir.join(OUTER_ATTRIBUTES), outer_attributes)?;
            core.push(format!(
                "attributesfile = {WORKSPACE}/.git/{OUTER_ATTRIBUTES}"
            ));
        }
        if !info_attributes.is_empty() {
            fs::write(self.dir.join("info/attributes"), info_attributes)?;
        }
        let format =
            if line(self.users_git().args(["rev-parse", "--show-object-format"]))? == "sha256" {
                "repositoryformatversion = 1\n[extensions]\n\tobjectformat = sha256"
            } else {
                "repositoryformatversion = 0"
            };
        fs::write(
            self.dir.join("config"),
            format!("[core]\n\t{}\n\t{format}\n", core.join("\n\t")),
        )
    }

    /// The objects of the latest commits.
    fn history(&self, head: &str) -> io::Result<Vec<u8>> {
        let graph = line(
            self.users_git()
                .args(["rev-list", "--parents", HISTORY, head, "--"]),
        )?;
        let commits: Vec<Vec<_>> = graph
            .lines()
            .map(|line| line.split(' ').collect())
            .collect();
        let included: HashSet<_> = commits.iter().map(|commit| commit[0]).collect();
        // In a shallow clone, a commit that shows no parent may still name one.
        let was_shallow = self.repository.git_dir.join("shallow").exists();
        let is_edge = |commit: &&Vec<&str>| {
            commit.iter().any(|id| !included.contains(id)) || (was_shallow && commit.len() == 1)
        };
        let edges: String = commits
            .iter()
            .filter(is_edge)
            .map(|commit| format!("{}\n", commit[0]))
            .collect();
        if !edges.is_empty() {
            fs::write(self.dir.join("shallow"), edges)?;
        }
        output(self.users_git().args([
            "rev-list",
            "--objects",
            "--missing=allow-any",
            HISTORY,
            head,
            "--",
        ]))
    }

    /// History would show what the turn doesn't get, so then it has one commit of its own. Returns its objects too.
    fn one_commit(&self) -> io::Result<(String, Vec<u8>)> {
        let mut tree =
            match answer(
                self.users_git()
                    .args(["rev-parse", "--verify", "--quiet", "HEAD:./"]),
            )? {
                Some(tree) => String::from_utf8_lossy(&tree).trim_end().to_owned(),
                None => self.given(b"", &["mktree"])?,
            };
        if self.selection.exclude.is_some() {
            let listing = output(self.git().args(["ls-tree", "-r", "-z", &tree]))?;
            let is_kept = |row: &&[u8]| {
                let path = row
                    .splitn(2, |byte| *byte == b'\t')
                    .nth(1)
                    .and_then(|path| path.strip_suffix(b"\0"));
                path.and_then(RelPath::new)
                    .is_some_and(|path| !self.selection.excludes(&path))
            };
            let kept: Vec<_> = listing
                .split_inclusive(|byte| *byte == 0)
                .filter(is_kept)
                .collect();
            self.given(&kept.concat(), &["update-index", "-z", "--index-info"])?;
            tree = line(self.git().args(["write-tree", "--missing-ok"]))?;
        }
        let identity = [
            "-c",
            "user.name=agentnode",
            "-c",
            "user.email=agentnode@localhost",
        ];
        let commit = line(self.git().args(identity).args([
            "commit-tree",
            "--no-gpg-sign",
            "-m",
            "Start of the turn",
            &tree,
        ]))?;
        Ok((
            commit,
            output(
                self.git()
                    .args(["rev-list", "--objects", "--missing=allow-any", &tree, "--"]),
            )?,
        ))
    }

    /// Tells the copy's index what the user's git knows: which files are unchanged, and which it doesn't look at.
    fn mark_unchanged(&self, start: &str, contents: &Contents) -> io::Result<Vec<IndexEntry>> {
        let file = self.dir.join("index");
        let read = || Index::parse(fs::read(&file)?, algorithm_of(start));
        let (_, entries) = read()?;
        let checkout = self.checkout;
        for (flag, paths) in [
            ("--skip-worktree", &checkout.skip_worktree),
            ("--assume-unchanged", &checkout.assume_unchanged),
        ] {
            let flagged = entries.iter().filter(|entry| paths.contains(&entry.path));
            let input: Vec<u8> = flagged
                .flat_map(|entry| [&entry.path[..], b"\0"].concat())
                .collect();
            if !input.is_empty() {
                self.given(&input, &["update-index", flag, "-z", "--stdin"])?;
            }
        }

        let changed = checkout.changed(self.repository)?;
        let (mut index, entries) = read()?;
        for entry in entries
            .iter()
            .filter(|entry| !changed.contains(&entry.path))
        {
            if let Some(place) =
                RelPath::new(entry.path.as_slice()).and_then(|path| contents.position_of(&path))
            {
                let sent = &contents.files[place];
                index.set_stat(entry, sent.modified_seconds, sent.content.size);
            }
        }
        fs::write(&file, index.into_bytes())?;
        Ok(entries)
    }

    /// What a checkout in the copy could write for the files that have a filter. Sorted by path.
    fn stored_forms(&self, current: &[IndexEntry], objects: &[u8]) -> io::Result<Vec<StoredForms>> {
        // A line of `objects` is an id and, for a file, its path.
        let rows = objects
            .split(|byte| *byte == b'\n')
            .filter_map(|row| row.split_at_checked(memchr::memchr(b' ', row)?));
        let earlier = rows
            .filter_map(|(id, path)| Some((RelPath::new(&path[1..])?, str::from_utf8(id).ok()?)));
        let earlier: Vec<_> = earlier.collect();
        let current: Vec<_> = current
            .iter()
            .filter_map(|entry| Some((RelPath::new(entry.path.as_slice())?, entry.id.as_str())))
            .collect();
        let paths: HashSet<_> = current
            .iter()
            .chain(&earlier)
            .map(|(path, _)| path.as_bytes())
            .collect();
        let filters =
            self.checkout
                .filters_of(&self.repository.dir, paths.into_iter(), self.dir)?;

        let mut forms = BTreeMap::<RelPath, Vec<String>>::new();
        for (versions, is_current) in [(current, true), (earlier, false)] {
            for (path, id) in versions {
                // Where a filter only strips something, an earlier version is a proper file to go back to.
                if filters
                    .get(path.as_bytes())
                    .is_some_and(|name| is_current || self.checkout.settings.smudges(name))
                {
                    forms.entry(path).or_default().push(id.into());
                }
            }
        }
        Ok(forms
            .into_iter()
            .map(|(path, ids)| StoredForms { path, ids })
            .collect())
    }

    fn users_git(&self) -> Command {
        git(&self.repository.dir)
    }

    fn git(&self) -> Command {
        let mut git = git(self.dir);
        git.env("GIT_DIR", self.dir).env("GIT_INDEX_VERSION", "2");
        git.args([
            "-c",
            "core.splitIndex=false",
            "-c",
            "core.sparseCheckout=false",
            "-c",
            "core.ignoreStat=false",
        ]);
        git
    }

    fn given(&self, input: &[u8], arguments: &[&str]) -> io::Result<String> {
        let printed = output_given(self.git().args(arguments), input, self.dir)?;
        Ok(String::from_utf8_lossy(&printed).trim_end().to_owned())
    }
}
