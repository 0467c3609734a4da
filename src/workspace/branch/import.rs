//! Writes each commit anew from checked paths and contents, so that no tree or commit of the
//! agent's own making enters the user's repository. No ref is moved here.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, BufWriter, Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;

use super::authorship::Authorship;
use super::blobs::MAX_CONTENT;
use super::plan::{Plan, Tip};
use super::work::Work;
use crate::workspace::commits::next_size;
use crate::workspace::git::{git, output, output_given};
use crate::workspace::path::{self, RelPath};
use crate::workspace::repository::Repository;

/// `git fast-import` needs a name to build on. It is reset before anything is stored under it.
const NOWHERE: &str = "refs/agentnode/importing";

pub struct Import<'a> {
    pub work: &'a Work<'a>,
    pub plan: &'a Plan<'a>,
    pub authorship: &'a Authorship<'a>,
    /// Which of the plan's commits.
    pub places: &'a BTreeSet<usize>,
}

impl Import<'_> {
    /// Returns the id of the commit at each place.
    pub fn run(&self) -> io::Result<HashMap<usize, String>> {
        let mut script = BufWriter::new(tempfile::tempfile_in(self.work.scratch)?);
        self.write_blobs(&mut script)?;
        for place in self.places {
            self.write_commit(*place, &mut script)?;
        }
        writeln!(script, "reset {NOWHERE}\n")?;
        let mut script = script.into_inner()?;
        script.rewind()?;

        let mut import = git(&self.work.repository.dir);
        let printed = output(import.args(["fast-import", "--quiet"]).stdin(script))?;
        let printed = String::from_utf8_lossy(&printed);
        let ids: HashMap<_, _> = self
            .places
            .iter()
            .copied()
            .zip(printed.lines().map(String::from))
            .collect();
        if ids.len() != self.places.len() {
            return Err(io::Error::other("git didn't name each commit that it made"));
        }
        self.check_paths(&ids)?;
        Ok(ids)
    }

    fn write_blobs(&self, script: &mut impl Write) -> io::Result<()> {
        let changes = self
            .places
            .iter()
            .flat_map(|place| self.plan.commits[*place].changes.values());
        let versions = changes.flatten().filter(|version| !version.is_submodule());
        let mut ids: BTreeSet<_> = versions.map(|version| version.id.as_str()).collect();
        let users = self
            .work
            .repository
            .objects_among(ids.iter().copied(), self.work.scratch)?;
        ids.retain(|id| !users.contains(*id));

        let mut agents = Vec::new();
        for id in ids {
            match self.plan.versions.blobs.find(id) {
                Some((span, file)) => write_blob(span.size, span.reader(file), script)?,
                None => agents.push(id),
            }
        }
        let mut objects = self
            .work
            .quarantine
            .read(agents.iter().copied(), MAX_CONTENT)?;
        for _ in &agents {
            write_blob(next_size(&mut objects)?, &mut objects, script)?;
        }
        Ok(())
    }

    fn write_commit(&self, place: usize, script: &mut impl Write) -> io::Result<()> {
        let commit = &self.plan.commits[place];
        let message = self.authorship.message(&commit.kind);
        writeln!(
            script,
            "reset {NOWHERE}\n\ncommit {NOWHERE}\nmark :{}",
            place + 1
        )?;
        script
            .write_all(&[b"author ", self.authorship.author(&commit.kind).as_slice()].concat())?;
        writeln!(script, "\ncommitter {}", self.authorship.committer)?;
        write!(script, "data {}\n{message}", message.len())?;
        for (number, parent) in commit.parents.iter().enumerate() {
            let command = if number == 0 { "from" } else { "merge" };
            match parent {
                Tip::Users(id) => writeln!(script, "{command} {id}")?,
                Tip::New(place) => writeln!(script, "{command} :{}", place + 1)?,
            }
        }
        // Deletions first: a file may take the place of a directory, and the other way round.
        for (path, _) in commit
            .changes
            .iter()
            .filter(|(_, version)| version.is_none())
        {
            writeln!(script, "D {}", self.quoted(path)?)?;
        }
        for (path, version) in &commit.changes {
            if let Some(version) = version {
                writeln!(
                    script,
                    "M {} {} {}",
                    version.mode,
                    version.id,
                    self.quoted(path)?
                )?;
            }
        }
        writeln!(script, "\nget-mark :{}", place + 1)
    }

    /// From the top of the repository.
    fn quoted(&self, path: &RelPath) -> io::Result<String> {
        let repository = self.work.repository;
        for dir in path.ancestors() {
            if Repository::starts_at(&repository.dir.join(dir.as_path())) {
                return Err(io::Error::other(format!(
                    "`{dir}` is a repository of its own; apply the changes without `--branch`"
                )));
            }
        }
        Ok(path::quoted(
            repository
                .prefix()
                .join(path.as_path())
                .as_os_str()
                .as_bytes(),
        ))
    }

    /// A new file can take the place of a directory that the copy never had, such as one outside a
    /// sparse checkout.
    fn check_paths(&self, ids: &HashMap<usize, String>) -> io::Result<()> {
        let mut pairs = String::new();
        for place in self.places {
            let parent = match self.plan.commits[*place].parents.first() {
                Some(Tip::Users(id)) => id,
                Some(Tip::New(place)) => &ids[place],
                None => continue,
            };
            pairs += &format!("{} {parent}\n", ids[place]);
        }
        let repository = self.work.repository;
        let mut diff = git(&repository.top);
        diff.args([
            "diff-tree",
            "--stdin",
            "-r",
            "-z",
            "--name-only",
            "--no-renames",
        ]);
        diff.args(["--no-commit-id", "--ignore-submodules=none"]);
        let names = output_given(&mut diff, pairs.as_bytes(), self.work.scratch)?;

        let written: BTreeSet<_> = self
            .places
            .iter()
            .flat_map(|place| self.plan.commits[*place].changes.keys())
            .collect();
        let prefix = repository.prefix().join("");
        for name in names
            .split(|byte| *byte == 0)
            .filter(|name| !name.is_empty())
        {
            let path = name
                .strip_prefix(prefix.as_os_str().as_bytes())
                .and_then(RelPath::new);
            if !path.is_some_and(|path| written.contains(&path)) {
                return Err(io::Error::other(format!(
                    "it would also change `{}`, which `diff` doesn't show; apply the changes without `--branch`",
                    String::from_utf8_lossy(name)
                )));
            }
        }
        Ok(())
    }
}

fn write_blob(size: u64, content: impl Read, script: &mut impl Write) -> io::Result<()> {
    writeln!(script, "blob\ndata {size}")?;
    // Short content would turn what follows it into data, and later data into commands.
    if io::copy(&mut content.take(size), script)? != size {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    writeln!(script)
}
