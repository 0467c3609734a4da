//! A repository of our own making, in which git reads the agent's objects with none of the agent's settings.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::wire::bundle;
use crate::workspace::commits::is_id;
use crate::workspace::git::{git, line, output};
use crate::workspace::repository::Repository;

const MAX_COMMITS: usize = 1000;

/// Reads up to the content of the next object in the output of `cat-file --batch`.
pub fn next_size(objects: &mut impl BufRead) -> io::Result<u64> {
    let mut head = String::new();
    while head.trim().is_empty() && objects.take(200).read_line(&mut head)? > 0 {}
    head.trim()
        .parse()
        .map_err(|_| io::Error::other("an object of the agent's commits is missing"))
}

pub struct Quarantine(tempfile::TempDir);

impl Quarantine {
    pub fn of(objects: &File, repository: &Repository, scratch: &Path) -> io::Result<Self> {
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
        fs::write(
            dir.join("objects/info/alternates"),
            repository.git_dir.join("objects").as_os_str().as_bytes(),
        )?;
        if repository.git_dir.join("shallow").exists() {
            fs::copy(repository.git_dir.join("shallow"), dir.join("shallow"))?;
        }
        bundle::each(objects, |member, content| {
            let name = String::from_utf8_lossy(&member.name);
            let mut file = tempfile::NamedTempFile::new_in(dir)?;
            match name.split_once('/') {
                Some(("pack", pack)) if pack.ends_with(".pack") => {
                    io::copy(content, &mut file)?;
                    output(
                        quarantine
                            .git()
                            .args(["index-pack", "--stdin"])
                            .stdin(file.reopen()?),
                    )
                    .map(drop)
                }
                Some((start, rest)) if start.len() == 2 && is_id(&format!("{start}{rest}")) => {
                    io::copy(content, &mut file)?;
                    fs::create_dir_all(dir.join("objects").join(start))?;
                    file.persist(dir.join("objects").join(&*name))
                        .map(drop)
                        .map_err(io::Error::from)
                }
                _ => Ok(()),
            }
        })
        .map_err(|error| {
            io::Error::other(format!(
                "the stored commits can't be read, and may be damaged: {error}"
            ))
        })?;
        Ok(quarantine)
    }

    pub fn git(&self) -> std::process::Command {
        let mut command = git(self.0.path());
        command
            .env("GIT_DIR", self.0.path())
            .env("GIT_ALLOC_LIMIT", "1g");
        command
    }

    /// Oldest first. A merge counts as one commit.
    pub fn commits(&self, start: Option<&str>, head: &str) -> io::Result<Vec<String>> {
        let mut list = self.git();
        list.args([
            "rev-list",
            "--first-parent",
            "--reverse",
            &format!("--max-count={}", MAX_COMMITS + 1),
            head,
        ]);
        let commits: Vec<_> = line(list.args(start.map(|start| format!("^{start}"))))?
            .lines()
            .map(String::from)
            .collect();
        if commits.len() > MAX_COMMITS {
            Err(io::Error::other("the agent made more than 1,000 commits"))
        } else {
            Ok(commits)
        }
    }

    /// Each object's size on a line, and then its content.
    pub fn read<'a>(
        &self,
        ids: impl Iterator<Item = &'a str>,
        limit: u64,
    ) -> io::Result<BufReader<File>> {
        let mut list = tempfile::tempfile_in(self.0.path())?;
        let mut objects = tempfile::tempfile_in(self.0.path())?;
        list.write_all(
            ids.map(|id| format!("{id}\n"))
                .collect::<String>()
                .as_bytes(),
        )?;
        list.rewind()?;
        let mut reading = self.git();
        reading
            .args(["cat-file", "--batch=%(objectsize)"])
            .stdin(list)
            .stderr(std::process::Stdio::null());
        let mut child = reading.stdout(std::process::Stdio::piped()).spawn()?;
        let copied = match child.stdout.take() {
            Some(stdout) => io::copy(&mut stdout.take(limit), &mut objects),
            None => Ok(0),
        };
        if !child.wait()?.success() || copied? == limit {
            return Err(io::Error::other(
                "the agent's commits are damaged, or hold more than 2 GiB",
            ));
        }
        objects.rewind()?;
        Ok(BufReader::new(objects))
    }
}
