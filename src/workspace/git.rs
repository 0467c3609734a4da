//! Runs git.
//!
//! It runs only in the user's own tree, and in directories of our own making. Its settings make it
//! execute nothing but the user's own filters, where the user's `git status`, `git add` or
//! `git switch` would run them too.

use std::ffi::OsStr;
use std::io::{self, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

/// Set inside a hook, these would point git at another repository.
const REPOSITORY_VARIABLES: [&str; 7] = [
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_COMMON_DIR",
    "GIT_OBJECT_DIRECTORY",
    "GIT_PREFIX",
    "GIT_NAMESPACE",
];

pub(super) fn git(dir: &Path) -> Command {
    let mut git = unguarded_git(dir);
    git.args([
        "-c",
        "core.fsmonitor=false",
        "-c",
        "core.hooksPath=/dev/null",
    ]);
    git
}

/// Only for reading settings, which runs nothing.
pub(super) fn unguarded_git(dir: &Path) -> Command {
    let mut git = Command::new("git");
    git.current_dir(dir)
        .stdin(Stdio::null())
        .args(["-c", "safe.bareRepository=explicit"]);
    git.envs([
        ("GIT_OPTIONAL_LOCKS", "0"),
        ("GIT_NO_LAZY_FETCH", "1"),
        ("GIT_NO_REPLACE_OBJECTS", "1"),
        ("GIT_ALLOW_PROTOCOL", ""),
    ]);
    for name in REPOSITORY_VARIABLES {
        git.env_remove(name);
    }
    git
}

fn run(git: &mut Command) -> io::Result<Output> {
    git.output()
        .map_err(|error| io::Error::new(error.kind(), format!("cannot run git: {error}")))
}

fn stdout_of(output: Output) -> io::Result<Vec<u8>> {
    if output.status.success() {
        return Ok(output.stdout);
    }
    let words = String::from_utf8_lossy(&output.stderr)
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ");
    Err(io::Error::other(format!(
        "git: {}",
        if words.is_empty() {
            output.status.to_string()
        } else {
            words
        }
    )))
}

pub(super) fn output(git: &mut Command) -> io::Result<Vec<u8>> {
    stdout_of(run(git)?)
}

/// For a question to which git says "no" by exiting 1, which is `None`. Any other failure is an error.
pub(super) fn answer(git: &mut Command) -> io::Result<Option<Vec<u8>>> {
    let output = run(git)?;
    if output.status.code() == Some(1) {
        Ok(None)
    } else {
        stdout_of(output).map(Some)
    }
}

pub(super) fn answer_line(git: &mut Command) -> io::Result<Option<String>> {
    Ok(answer(git)?.map(|bytes| String::from_utf8_lossy(&bytes).trim_end().to_owned()))
}

/// The input goes through a file in `scratch`, so that neither side waits for the other.
pub(super) fn output_given(git: &mut Command, input: &[u8], scratch: &Path) -> io::Result<Vec<u8>> {
    let mut file = tempfile::tempfile_in(scratch)?;
    file.write_all(input)?;
    file.rewind()?;
    output(git.stdin(file))
}

pub(super) fn line(git: &mut Command) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&output(git)?).trim_end().to_owned())
}

pub(super) fn path(git: &mut Command) -> io::Result<PathBuf> {
    let bytes = output(git)?;
    Ok(OsStr::from_bytes(bytes.strip_suffix(b"\n").unwrap_or(&bytes)).into())
}
