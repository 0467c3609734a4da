//! Makes a branch of a turn's commits and changes, and leaves the user's files alone.
//!
//! Git reads the agent's objects in a repository of our own making, with none of the agent's settings.
//! Each commit is then written anew from checked paths and contents, so no object of the agent's is kept.

use std::collections::{BTreeSet, HashSet};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::Pending;
use super::commits::is_id;
use super::git::{Origin, Repository, git, line, output};
use super::line_endings::as_committed;
use super::path::RelPath;
use super::review::{Review, refuse_sensitive};
use super::tree::{Entry, Parent, Tree, entry_in};
use crate::error::{Code, Context, Error, Result};
use crate::state::files::sha256_of;
use crate::wire::bundle;

const MAX_COMMITS: usize = 1000;
const MAX_CONTENT: u64 = 2 << 30;
const MAX_MESSAGE: u64 = 1 << 20;
const LINK: &str = "120000";

/// Returns the number of commits on the new branch, and the paths that were left out of them.
pub fn apply_as_branch(
    pending: &Pending,
    name: &str,
    allows_sensitive: bool,
    scratch: &Path,
) -> Result<(usize, Vec<String>)> {
    let _lock = pending.lock()?;
    let (review, root) = (Review::of(pending)?, pending.directory());
    let step = || format!("cannot make the branch `{name}`");
    let repository = Repository::around(root).context(Code::ApplyFailed, step)?;
    let Some((repository, origin)) = repository.zip(pending.origin()) else {
        return Err(Error::new(Code::ApplyFailed, format!("`{}` is not in a git repository", root.display()))
            .fix("leave `--branch` out"));
    };
    let reference = format!("refs/heads/{name}");
    if name.starts_with('-') || output(git(root).args(["check-ref-format", &reference])).is_err() {
        return Err(Error::usage(format!("`{name}` can't be the name of a branch"), "choose another"));
    }
    if output(git(root).args(["rev-parse", "--verify", "--quiet", &reference])).is_ok() {
        return Err(
            Error::new(Code::ApplyConflict, format!("the branch `{name}` already exists")).fix("choose another name")
        );
    }
    let script = Script::write(&review, &repository, origin, scratch).context(Code::ApplyFailed, step)?;
    if !allows_sensitive {
        refuse_sensitive(&script.sensitive.iter().collect::<Vec<_>>())?;
    }
    let unreviewed = script.unreviewed.iter().map(ToString::to_string).collect();
    let count = script.import(origin, &reference).context(Code::ApplyFailed, step)?;
    pending.remove().map(|()| (count, unreviewed))
}

/// The input of `git fast-import`.
struct Script<'a> {
    review: &'a Review<'a>,
    out: BufWriter<File>,
    prefix: PathBuf,
    /// Where the commits are put until they are all there.
    staging: String,
    parent: Option<String>,
    commits: usize,
    bytes: u64,
    sensitive: BTreeSet<RelPath>,
    pending_paths: HashSet<&'a RelPath>,
    /// Changed by a commit, but not pending, so `diff` doesn't show them.
    unreviewed: BTreeSet<RelPath>,
}

impl<'a> Script<'a> {
    fn write(review: &'a Review<'a>, repository: &Repository, origin: &Origin, scratch: &Path) -> io::Result<Self> {
        let (pending, out) = (review.pending, BufWriter::new(tempfile::tempfile_in(scratch)?));
        let prefix = pending.directory().strip_prefix(&repository.top).map_err(io::Error::other)?.into();
        let (staging, parent) = (format!("refs/agentnode/{}", crate::policy::Name::random()), origin.base.clone());
        let (pending_paths, (sensitive, unreviewed)) =
            (review.chosen.iter().map(|change| &change.path).collect(), Default::default());
        let mut script =
            Self { review, out, prefix, staging, parent, commits: 0, bytes: 0, sensitive, pending_paths, unreviewed };
        if let Some((head, objects)) = pending.commits()? {
            let quarantine = Quarantine::of(&objects, repository, scratch)?;
            let mut previous = origin.start.clone().map_or_else(|| line(quarantine.git().args(["mktree"])), Ok)?;
            for commit in quarantine.commits(origin.start.as_deref(), head)? {
                script.add_commit(&quarantine, &previous, &commit)?;
                previous = commit;
            }
        }
        let user = line(git(pending.directory()).args(["var", "GIT_COMMITTER_IDENT"]));
        let user =
            user.unwrap_or(format!("agentnode <agentnode@localhost> {} +0000", jiff::Timestamp::now().as_second()));
        script.begin([user.as_bytes(); 2], format!("Changes of turn {}\n", pending.turn).as_bytes())?;
        for change in &review.chosen {
            let Some(side) = &change.after else {
                script.add_file(&change.path, None::<(_, _, io::Empty)>)?;
                continue;
            };
            match as_committed(pending.directory(), &change.path, side, &review.content)? {
                Some(text) => script.add_file(&change.path, Some((side.mode(), text.len() as u64, text.as_slice())))?,
                None => script.add_file(
                    &change.path,
                    Some((side.mode(), side.content.size, side.content.reader(&review.content))),
                )?,
            }
        }
        Ok(script)
    }

    fn begin(&mut self, [author, committer]: [&[u8]; 2], message: &[u8]) -> io::Result<()> {
        writeln!(self.out, "commit {}", self.staging)?;
        self.out.write_all(&[b"author ", author, b"\ncommitter ", committer].concat())?;
        writeln!(self.out, "\ndata {}", message.len())?;
        self.out.write_all(message)?;
        self.commits += 1;
        self.parent.take().map_or(Ok(()), |parent| writeln!(self.out, "from {parent}"))
    }

    fn add_commit(&mut self, quarantine: &Quarantine, previous: &str, commit: &str) -> io::Result<()> {
        let raw =
            output(quarantine.git().args(["diff-tree", "-r", "-z", "--no-renames", "--no-abbrev", previous, commit]))?;
        let fields: Vec<_> = raw.split(|byte| *byte == 0).collect();
        let mut files = Vec::new();
        for [described, path] in fields.as_chunks().0 {
            let described: Vec<_> = str::from_utf8(described).map_err(io::Error::other)?.split(' ').collect();
            let path = RelPath::new(*path)
                .ok_or_else(|| io::Error::other("a commit has a path that can't be applied safely"))?;
            match described[..] {
                [_, "000000", ..] => files.push((path, None)),
                [_, mode @ ("100644" | "100755" | LINK), _, id, _] => files.push((path, Some((mode, id)))),
                _ => return Err(io::Error::other(format!("a commit changes the submodule `{path}`"))),
            }
        }
        let ids = [commit].into_iter().chain(files.iter().filter_map(|(_, after)| Some(after.as_ref()?.1)));
        let mut objects = quarantine.read(ids, MAX_CONTENT - self.bytes)?;
        let mut text = Vec::new();
        let size = next_size(&mut objects)?;
        (&mut objects).take(size.min(MAX_MESSAGE)).read_to_end(&mut text)?;
        let end = memchr::memmem::find(&text, b"\n\n").filter(|_| size <= MAX_MESSAGE);
        let (head, message) =
            text.split_at(end.ok_or_else(|| io::Error::other("a commit is malformed, or over 1 MiB"))? + 2);
        let field = |name: &[u8]| {
            head.split(|byte| *byte == b'\n').find_map(|line| line.strip_prefix(name)).unwrap_or_default()
        };
        self.begin([field(b"author "), field(b"committer ")], message)?;
        for (path, after) in &files {
            let size = after.map(|_| next_size(&mut objects)).transpose()?;
            let (after, start) = (after.zip(size).map(|((mode, _), size)| (mode, size)), objects.stream_position()?);
            if self.pending_paths.contains(path) || self.is_users_own(path, after, &mut objects)? {
                objects.seek(io::SeekFrom::Start(start))?;
                self.add_file(path, after.map(|(mode, size)| (mode, size, &mut objects)))?;
            } else {
                objects.seek(io::SeekFrom::Start(start + size.unwrap_or(0)))?;
                self.unreviewed.insert(path.clone());
            }
        }
        Ok(())
    }

    /// Whether the user has just this on disk, as when the agent commits their uncommitted work.
    fn is_users_own(&self, path: &RelPath, after: Option<(&str, u64)>, content: impl Read) -> io::Result<bool> {
        let Parent::Open(dir) = Tree::open(self.review.pending.directory())?.parent_of(path)? else {
            return Ok(after.is_none());
        };
        Ok(match (entry_in(&dir, path.name())?, after) {
            (Entry::Missing, None) => true,
            (Entry::File(mut file), Some((mode, size))) => {
                (mode == LINK) == (file.kind == crate::wire::files::FileKind::Link)
                    && sha256_of(&mut file.content)? == sha256_of(&mut content.take(size))?
            }
            _ => false,
        })
    }

    fn add_file(&mut self, path: &RelPath, after: Option<(&str, u64, impl Read)>) -> io::Result<()> {
        let (root, sensitive) = (self.review.pending.directory(), &self.review.sensitive);
        if let Some(inner) = path.ancestors().find(|dir| Repository::starts_at(&root.join(dir.as_path()))) {
            return Err(io::Error::other(format!(
                "`{inner}` is a repository of its own; apply the changes without `--branch`"
            )));
        }
        let in_repository = RelPath::new(self.prefix.join(path.as_path()).as_os_str().as_bytes());
        let quoted = in_repository.ok_or_else(|| io::Error::other(format!("`{path}` is too long")))?.quoted("");
        self.sensitive.extend(sensitive.has_path(path).then(|| path.clone()));
        let Some((mode, size, content)) = after else { return writeln!(self.out, "D {quoted}") };
        self.bytes = self.bytes.saturating_add(size).min(MAX_CONTENT);
        writeln!(self.out, "M {mode} inline {quoted}\ndata {size}")?;
        let (mut content, mut start) = (content.take(size), Vec::new());
        (&mut content).take(4096).read_to_end(&mut start)?;
        self.sensitive.extend((mode == LINK && sensitive.has_link(path, &start)).then(|| path.clone()));
        // Short content would turn what follows it into data, and later data into commands.
        if io::copy(&mut start.chain(content), &mut self.out)? != size {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        writeln!(self.out)
    }

    fn import(self, origin: &Origin, reference: &str) -> io::Result<usize> {
        let (root, staging, mut script) = (self.review.pending.directory(), &self.staging, self.out.into_inner()?);
        script.rewind()?;
        let resolve =
            |suffix: &str| line(git(root).args(["rev-parse", "--verify", "--quiet", &format!("{staging}{suffix}")]));
        let import = || {
            output(git(root).args(["fast-import", "--quiet"]).stdin(script))?;
            // The last commit has what the agent left uncommitted, which may be nothing.
            let is_empty = (origin.base.is_some() || self.commits > 1) && resolve("^{tree}")? == resolve("~^{tree}")?;
            output(git(root).args([
                "update-ref",
                "-m",
                "agentnode apply",
                reference,
                &resolve(if is_empty { "~" } else { "" })?,
                "",
            ]))?;
            Ok(self.commits - usize::from(is_empty))
        };
        let imported = import();
        let _ = output(git(root).args(["update-ref", "-d", staging]));
        imported
    }
}

/// Reads up to the content of the next object in the output of `cat-file --batch`.
fn next_size(objects: &mut impl BufRead) -> io::Result<u64> {
    let mut head = String::new();
    while head.trim().is_empty() && objects.take(200).read_line(&mut head)? > 0 {}
    head.trim().parse().map_err(|_| io::Error::other("an object of the agent's commits is missing"))
}

struct Quarantine(tempfile::TempDir);

impl Quarantine {
    fn of(objects: &File, repository: &Repository, scratch: &Path) -> io::Result<Self> {
        let quarantine = Self(tempfile::tempdir_in(scratch)?);
        let dir = quarantine.0.path();
        let format = line(git(&repository.top).args(["rev-parse", "--show-object-format"]))?;
        output(quarantine.git().args([
            "init",
            "--bare",
            "--quiet",
            "--template=",
            &format!("--object-format={format}"),
        ]))?;
        fs::write(dir.join("objects/info/alternates"), repository.git_dir.join("objects").as_os_str().as_bytes())?;
        let _ = fs::copy(repository.git_dir.join("shallow"), dir.join("shallow"));
        bundle::each(objects, |member, content| {
            let name = String::from_utf8_lossy(&member.name);
            let mut file = tempfile::NamedTempFile::new_in(dir)?;
            match name.split_once('/') {
                Some(("pack", pack)) if pack.ends_with(".pack") => {
                    io::copy(content, &mut file)?;
                    output(quarantine.git().args(["index-pack", "--stdin"]).stdin(file.reopen()?)).map(drop)
                }
                Some((start, rest)) if start.len() == 2 && is_id(&format!("{start}{rest}")) => {
                    io::copy(content, &mut file)?;
                    fs::create_dir_all(dir.join("objects").join(start))?;
                    file.persist(dir.join("objects").join(&*name)).map(drop).map_err(io::Error::from)
                }
                _ => Ok(()),
            }
        })?;
        Ok(quarantine)
    }

    fn git(&self) -> std::process::Command {
        let mut command = git(self.0.path());
        command.env("GIT_DIR", self.0.path()).env("GIT_ALLOC_LIMIT", "1g");
        command
    }

    /// Oldest first. A merge counts as one commit.
    fn commits(&self, start: Option<&str>, head: &str) -> io::Result<Vec<String>> {
        let mut list = self.git();
        list.args(["rev-list", "--first-parent", "--reverse", &format!("--max-count={}", MAX_COMMITS + 1), head]);
        let commits: Vec<_> =
            line(list.args(start.map(|start| format!("^{start}"))))?.lines().map(String::from).collect();
        if commits.len() > MAX_COMMITS {
            Err(io::Error::other("the agent made more than 1,000 commits"))
        } else {
            Ok(commits)
        }
    }

    /// Each object's size on a line, and then its content.
    fn read<'a>(&self, ids: impl Iterator<Item = &'a str>, limit: u64) -> io::Result<BufReader<File>> {
        let (mut list, mut objects) = (tempfile::tempfile_in(self.0.path())?, tempfile::tempfile_in(self.0.path())?);
        list.write_all(ids.map(|id| format!("{id}\n")).collect::<String>().as_bytes())?;
        list.rewind()?;
        let mut reading = self.git();
        reading.args(["cat-file", "--batch=%(objectsize)"]).stdin(list).stderr(std::process::Stdio::null());
        let mut child = reading.stdout(std::process::Stdio::piped()).spawn()?;
        let copied = child.stdout.take().map_or(Ok(0), |stdout| io::copy(&mut stdout.take(limit), &mut objects));
        if !child.wait()?.success() || copied? == limit {
            return Err(io::Error::other("the agent's commits are damaged, or hold more than 2 GiB"));
        }
        objects.rewind().map(|()| BufReader::new(objects))
    }
}
