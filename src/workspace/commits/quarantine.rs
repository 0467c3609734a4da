//! A repository of our own making, in which git reads the agent's objects with none of the agent's
//! settings, and with limits on its memory, its time and its output.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use rustix::process::{Resource, Rlimit, setrlimit};

use crate::wire::bundle;
use crate::workspace::blob::{algorithm_of, object_id};
use crate::workspace::git::{git, line, output};
use crate::workspace::repository::Repository;
use crate::workspace::tree_entry::{
    Difference, RAW_DIFF, TreeEntry, is_id, list_tree, parse_differences, parse_tree,
};

/// A few small objects can describe a tree of billions of files.
const MAX_MEMORY: u64 = 2 << 30;
const MAX_CPU_SECONDS: u64 = 120;
const MAX_LISTING: u64 = 256 << 20;
const MAX_UNPACKED: u64 = 4 << 30;

/// Reads up to the content of the next object in the output of [`Quarantine::read`].
pub fn next_size(objects: &mut impl BufRead) -> io::Result<u64> {
    let mut head = String::new();
    while head.trim().is_empty() && objects.take(200).read_line(&mut head)? > 0 {}
    head.trim()
        .parse()
        .map_err(|_| io::Error::other("an object of the agent's commits is missing"))
}

pub struct Quarantine(tempfile::TempDir);

impl Quarantine {
    /// It borrows the user's objects, which the agent's commits build on.
    pub fn of(
        objects: Option<&File>,
        repository: &Repository,
        scratch: &std::path::Path,
    ) -> io::Result<Self> {
        let quarantine = Self(tempfile::tempdir_in(scratch)?);
        let dir = quarantine.0.path();
        let format = line(git(&repository.top).args(["rev-parse", "--show-object-format"]))?;
        let mut init = quarantine.git();
        output(init.args([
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
        if let Some(objects) = objects {
            let mut room = MAX_UNPACKED;
            bundle::each(objects, |member, content| {
                quarantine.add(&member.name, content, &mut room)
            })
            .map_err(|error| {
                io::Error::other(format!(
                    "the stored commits can't be read, and may be damaged: {error}"
                ))
            })?;
        }
        Ok(quarantine)
    }

    /// Takes a pack or a loose object, and nothing else. Each object is known by its real id.
    fn add(&self, name: &[u8], content: &mut dyn Read, room: &mut u64) -> io::Result<()> {
        let dir = self.0.path();
        let name = String::from_utf8_lossy(name);
        let Some((start, rest)) = name.split_once('/') else {
            return Ok(());
        };
        let id = format!("{start}{rest}");
        let mut file = tempfile::NamedTempFile::new_in(dir)?;
        if start == "pack" && rest.ends_with(".pack") {
            io::copy(content, &mut file)?;
            output(
                self.git()
                    .args(["index-pack", "--stdin"])
                    .stdin(file.reopen()?),
            )?;
        } else if start.len() == 2 && is_id(&id) {
            io::copy(content, &mut file)?;
            let mut unpacked = flate2::read::ZlibDecoder::new(file.reopen()?).take(*room);
            // One that was cut short, as by a kill, only matters if a commit needs it.
            let is_sound = object_id(algorithm_of(&id), &mut unpacked).is_ok_and(|real| real == id);
            *room = unpacked.limit();
            if is_sound {
                fs::create_dir_all(dir.join("objects").join(start))?;
                file.persist(dir.join("objects").join(&*name))?;
            }
        }
        Ok(())
    }

    pub fn git(&self) -> Command {
        let mut command = git(self.0.path());
        command
            .env("GIT_DIR", self.0.path())
            .env("GIT_ALLOC_LIMIT", "1g");
        command.envs([
            ("GIT_CONFIG_GLOBAL", "/dev/null"),
            ("GIT_CONFIG_NOSYSTEM", "1"),
        ]);
        command.args(["-c", "core.bigFileThreshold=32m", "-c", "pack.threads=1"]);
        let set_limits = || {
            for (resource, most) in [
                (Resource::Data, MAX_MEMORY),
                (Resource::Cpu, MAX_CPU_SECONDS),
            ] {
                // This fails only where the limit is lower already.
                let _ = setrlimit(
                    resource,
                    Rlimit {
                        current: Some(most),
                        maximum: Some(most),
                    },
                );
            }
            Ok(())
        };
        // SAFETY: between fork and exec this makes two system calls, and allocates nothing.
        unsafe {
            command.pre_exec(set_limits);
        }
        command
    }

    /// What git prints, in a file that starts at its beginning. More than `limit` is an error.
    pub fn run(&self, command: &mut Command, input: &[u8], limit: u64) -> io::Result<File> {
        let mut given = tempfile::tempfile_in(self.0.path())?;
        let mut printed = tempfile::tempfile_in(self.0.path())?;
        given.write_all(input)?;
        given.rewind()?;
        let mut child = command
            .stdin(given)
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()?;
        let copied = match child.stdout.take() {
            Some(stdout) => io::copy(&mut stdout.take(limit), &mut printed),
            None => Ok(0),
        };
        let status = child.wait()?;
        if copied? == limit || !status.success() {
            return Err(io::Error::other(
                "the agent's commits are damaged, or too large",
            ));
        }
        printed.rewind()?;
        Ok(printed)
    }

    pub fn listing(&self, command: &mut Command, input: &[u8]) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.run(command, input, MAX_LISTING)?
            .read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// Each object's size on a line, and then its content.
    pub fn read<'a>(
        &self,
        ids: impl Iterator<Item = &'a str>,
        limit: u64,
    ) -> io::Result<BufReader<File>> {
        let input: String = ids.map(|id| format!("{id}\n")).collect();
        let mut reading = self.git();
        reading.args(["cat-file", "--buffer", "--batch=%(objectsize)"]);
        self.run(&mut reading, input.as_bytes(), limit)
            .map(BufReader::new)
    }

    pub fn files_of(&self, tree: &str) -> io::Result<HashMap<Vec<u8>, TreeEntry>> {
        let listing = self.listing(list_tree(&mut self.git(), tree), b"")?;
        Ok(parse_tree(&listing)
            .map(|(path, version)| (path.into(), version))
            .collect())
    }

    pub fn differences(&self, from: &str, to: &str) -> io::Result<Vec<Difference>> {
        let diff = self.listing(
            self.git().arg("diff-tree").args(RAW_DIFF).args([from, to]),
            b"",
        )?;
        parse_differences(&diff).into_iter().collect()
    }

    /// How many commits lead to `head`, and to none of `known`.
    pub fn count(&self, head: &str, known: &[&String]) -> io::Result<usize> {
        let input: String = known.iter().map(|id| format!("^{id}\n")).collect();
        let mut count = self.git();
        count.args(["rev-list", "--count", head, "--ignore-missing", "--stdin"]);
        let printed = self.listing(&mut count, input.as_bytes())?;
        String::from_utf8_lossy(&printed)
            .trim()
            .parse()
            .map_err(io::Error::other)
    }
}
