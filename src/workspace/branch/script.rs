//! Writes each commit anew from checked paths and contents, so that no object of the agent's is kept.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::LINK;
use super::landing::{Content, Landing, Landings, Version};
use super::quarantine::{Quarantine, next_size};
use crate::state::files::sha256_of;
use crate::workspace::changes::Change;
use crate::workspace::clean_copy::possible_ids;
use crate::workspace::git::{git, line, output, output_given};
use crate::workspace::path::RelPath;
use crate::workspace::repository::{Origin, Repository};
use crate::workspace::review::Review;

const MAX_CONTENT: u64 = 2 << 30;
const MAX_MESSAGE: u64 = 1 << 20;

/// The input of `git fast-import`.
pub struct Script<'a> {
    review: &'a Review<'a>,
    landings: &'a Landings<'a>,
    scratch: &'a Path,
    out: BufWriter<File>,
    prefix: PathBuf,
    /// Where the commits are put until they are all there.
    staging: String,
    commits: usize,
    bytes: u64,
    /// Links that are sensitive in any of the commits.
    pub sensitive: BTreeSet<RelPath>,
    /// Changed by a commit, but not pending, so `diff` doesn't show them.
    pub unreviewed: BTreeSet<RelPath>,
    /// Those of which a commit has a version that is neither side of the pending change.
    pub with_unseen_versions: BTreeSet<RelPath>,
    /// The ids of both sides, for the files met so far.
    shown: HashMap<RelPath, Vec<String>>,
}

impl<'a> Script<'a> {
    pub fn write(
        review: &'a Review<'a>,
        landings: &'a Landings<'a>,
        repository: &Repository,
        origin: &Origin,
        scratch: &'a Path,
    ) -> io::Result<Self> {
        let pending = review.pending;
        let mut script = Self {
            review,
            landings,
            scratch,
            out: BufWriter::new(tempfile::tempfile_in(scratch)?),
            prefix: repository.prefix().into(),
            staging: format!("refs/agentnode/{}", crate::policy::Name::random()),
            commits: 0,
            bytes: 0,
            sensitive: BTreeSet::new(),
            unreviewed: BTreeSet::new(),
            with_unseen_versions: BTreeSet::new(),
            shown: HashMap::new(),
        };
        if let Some((head, objects)) = pending.commits()? {
            let quarantine = Quarantine::of(&objects, repository, scratch)?;
            let mut previous = origin
                .start
                .clone()
                .map_or_else(|| line(quarantine.git().args(["mktree"])), Ok)?;
            for commit in quarantine.commits(origin.start.as_deref(), head)? {
                script.add_commit(&quarantine, &previous, &commit)?;
                previous = commit;
            }
        }
        // Git fails here for a user who has given it no name.
        let user = line(git(pending.directory()).args(["var", "GIT_COMMITTER_IDENT"]));
        let user = user.unwrap_or(format!(
            "agentnode <agentnode@localhost> {} +0000",
            jiff::Timestamp::now().as_second()
        ));
        script.begin(
            [user.as_bytes(); 2],
            format!("Changes of turn {}\n", pending.turn).as_bytes(),
        )?;
        for landing in landings.files.values() {
            script.add_landing(landing)?;
        }
        Ok(script)
    }

    fn begin(&mut self, [author, committer]: [&[u8]; 2], message: &[u8]) -> io::Result<()> {
        writeln!(self.out, "commit {}", self.staging)?;
        self.out
            .write_all(&[b"author ", author, b"\ncommitter ", committer].concat())?;
        writeln!(self.out, "\ndata {}", message.len())?;
        self.out.write_all(message)?;
        self.commits += 1;
        match &self.landings.base {
            Some(base) if self.commits == 1 => writeln!(self.out, "from {base}"),
            _ => Ok(()),
        }
    }

    fn add_commit(
        &mut self,
        quarantine: &Quarantine,
        previous: &str,
        commit: &str,
    ) -> io::Result<()> {
        let raw = output(quarantine.git().args([
            "diff-tree",
            "-r",
            "-z",
            "--no-renames",
            "--no-abbrev",
            previous,
            commit,
        ]))?;
        let fields: Vec<_> = raw.split(|byte| *byte == 0).collect();
        let mut files = Vec::new();
        for [described, path] in fields.as_chunks().0 {
            let described: Vec<_> = str::from_utf8(described)
                .map_err(io::Error::other)?
                .split(' ')
                .collect();
            let path = RelPath::new(*path).ok_or_else(|| {
                io::Error::other("a commit has a path that can't be applied safely")
            })?;
            match described[..] {
                [_, "000000", ..] => files.push((path, None)),
                [_, mode @ ("100644" | "100755" | LINK), _, id, _] => {
                    files.push((path, Some((mode, id))))
                }
                _ => {
                    return Err(io::Error::other(format!(
                        "a commit changes the submodule `{path}`"
                    )));
                }
            }
        }
        let ids = [commit].into_iter().chain(
            files
                .iter()
                .filter_map(|(_, after)| Some(after.as_ref()?.1)),
        );
        let mut objects = quarantine.read(ids, MAX_CONTENT - self.bytes)?;
        let mut text = Vec::new();
        let size = next_size(&mut objects)?;
        (&mut objects)
            .take(size.min(MAX_MESSAGE))
            .read_to_end(&mut text)?;
        let end = match memchr::memmem::find(&text, b"\n\n") {
            Some(end) if size <= MAX_MESSAGE => end,
            _ => return Err(io::Error::other("a commit is malformed, or over 1 MiB")),
        };
        let (head, message) = text.split_at(end + 2);
        let field = |name: &[u8]| {
            head.split(|byte| *byte == b'\n')
                .find_map(|line| line.strip_prefix(name))
                .unwrap_or_default()
        };
        self.begin([field(b"author "), field(b"committer ")], message)?;
        let landings = self.landings;
        for (path, after) in &files {
            let size = if after.is_some() {
                next_size(&mut objects)?
            } else {
                0
            };
            let end = objects.stream_position()? + size;
            match (landings.files.get(path), after) {
                (None, _) => _ = self.unreviewed.insert(path.clone()),
                (Some(_), None) => self.delete(path)?,
                (Some(landing), Some((mode, id))) if landing.is_plain => {
                    self.note_version(landing.change, id)?;
                    self.add_file(path, mode, size, &mut objects)?
                }
                // Any other version of such a file may be decrypted, or hold the user's lines.
                (Some(landing), Some(_)) => {
                    let sha256 = sha256_of(&mut (&mut objects).take(size))?;
                    if landing
                        .change
                        .after
                        .as_ref()
                        .is_some_and(|last| last.sha256 == sha256)
                    {
                        self.add_landing(landing)?;
                    }
                }
            }
            objects.seek(io::SeekFrom::Start(end))?;
        }
        Ok(())
    }

    fn note_version(&mut self, change: &Change, id: &str) -> io::Result<()> {
        let shown = self.shown.entry(change.path.clone()).or_default();
        if shown.is_empty() {
            for side in change.before.iter().chain(&change.after) {
                shown.extend(possible_ids(id, side.content, &self.review.content)?);
            }
        }
        if !shown.iter().any(|shown| shown == id) {
            self.with_unseen_versions.insert(change.path.clone());
        }
        Ok(())
    }

    fn add_landing(&mut self, landing: &Landing<'_>) -> io::Result<()> {
        let path = &landing.change.path;
        let review = self.review;
        match &landing.version {
            None => self.delete(path),
            Some(Version {
                mode,
                content: Content::Pending(span),
            }) => self.add_file(path, mode, span.size, span.reader(&review.content)),
            Some(Version {
                mode,
                content: Content::Stored(id),
            }) => {
                let quoted = self.quoted(path)?;
                writeln!(self.out, "M {mode} {id} {quoted}")
            }
        }
    }

    /// From the top of the repository.
    fn quoted(&self, path: &RelPath) -> io::Result<String> {
        let root = self.review.pending.directory();
        if let Some(inner) = path
            .ancestors()
            .find(|dir| Repository::starts_at(&root.join(dir.as_path())))
        {
            return Err(io::Error::other(format!(
                "`{inner}` is a repository of its own; apply the changes without `--branch`"
            )));
        }
        let in_repository = RelPath::new(self.prefix.join(path.as_path()).as_os_str().as_bytes());
        Ok(in_repository
            .ok_or_else(|| io::Error::other(format!("`{path}` is too long")))?
            .quoted(""))
    }

    fn delete(&mut self, path: &RelPath) -> io::Result<()> {
        let quoted = self.quoted(path)?;
        writeln!(self.out, "D {quoted}")
    }

    fn add_file(
        &mut self,
        path: &RelPath,
        mode: &str,
        size: u64,
        content: impl Read,
    ) -> io::Result<()> {
        let quoted = self.quoted(path)?;
        self.bytes = self.bytes.saturating_add(size).min(MAX_CONTENT);
        writeln!(self.out, "M {mode} inline {quoted}\ndata {size}")?;
        let mut content = content.take(size);
        let mut start = Vec::new();
        (&mut content).take(4096).read_to_end(&mut start)?;
        if mode == LINK && self.review.sensitive.has_link(path, &start) {
            self.sensitive.insert(path.clone());
        }
        // Short content would turn what follows it into data, and later data into commands.
        if io::copy(&mut start.chain(content), &mut self.out)? != size {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        writeln!(self.out)
    }

    /// Returns the number of commits. With none, it makes no branch.
    pub fn import(mut self, reference: &str) -> io::Result<usize> {
        let imported = self.try_import(reference);
        // If this fails, a reference stays that git never pushes or shows.
        let _ =
            output(git(self.review.pending.directory()).args(["update-ref", "-d", &self.staging]));
        imported
    }

    fn try_import(&mut self, reference: &str) -> io::Result<usize> {
        let root = self.review.pending.directory();
        self.out.rewind()?;
        output(
            git(root)
                .args(["fast-import", "--quiet"])
                .stdin(self.out.get_ref().try_clone()?),
        )?;
        self.check_paths()?;
        let resolve = |suffix: &str| {
            line(git(root).args([
                "rev-parse",
                "--verify",
                &format!("{}{suffix}", self.staging),
            ]))
        };
        // The last commit has what the agent left uncommitted, which may be nothing.
        let has_parent = self.landings.base.is_some() || self.commits > 1;
        let is_empty = has_parent && resolve("^{tree}")? == resolve("~^{tree}")?;
        let commits = self.commits - usize::from(is_empty);
        if commits == 0 {
            return Ok(0);
        }
        let tip = resolve(if is_empty { "~" } else { "" })?;
        output(git(root).args(["update-ref", "-m", "agentnode apply", reference, &tip, ""]))?;
        Ok(commits)
    }

    /// A new file can take the place of a directory that the copy never had, such as one outside a sparse checkout.
    fn check_paths(&self) -> io::Result<()> {
        let root = self.review.pending.directory();
        let since = self.landings.base.as_ref().map(|base| format!("^{base}"));
        let commits = output(
            git(root)
                .args(["rev-list", &self.staging])
                .args(since)
                .arg("--"),
        )?;
        let mut changed = git(root);
        changed.args([
            "diff-tree",
            "--stdin",
            "--root",
            "-r",
            "-z",
            "--name-only",
            "--no-renames",
            "--no-commit-id",
        ]);
        let names = output_given(
            changed.arg("--ignore-submodules=none"),
            &commits,
            self.scratch,
        )?;
        let prefix = self.prefix.join("");
        for name in names
            .split(|byte| *byte == 0)
            .filter(|name| !name.is_empty())
        {
            let path = name
                .strip_prefix(prefix.as_os_str().as_bytes())
                .and_then(RelPath::new);
            if !path.is_some_and(|path| self.landings.files.contains_key(&path)) {
                return Err(io::Error::other(format!(
                    "it would also change `{}`, which `diff` doesn't show; apply the changes without `--branch`",
                    String::from_utf8_lossy(name)
                )));
            }
        }
        Ok(())
    }
}
