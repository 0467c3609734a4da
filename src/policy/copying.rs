//! What is copied into a turn and out of it, besides the usual files of its workspace.

use std::collections::BTreeSet;
use std::fmt;

use serde::Serialize;

use super::value::FromText;
use super::{History, Part};
use crate::error::{Error, Result};
use crate::wire::message::{HOME, WORKSPACE, WRITABLE};

#[derive(Clone, Debug, Default, Serialize)]
pub struct Copying {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub include: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub exclude: Vec<String>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub files: BTreeSet<FileIn>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub outputs: BTreeSet<FileOut>,
    /// The parts of the user's own set-up that the agent gets.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub share: BTreeSet<Part>,
    /// More branches and tags for the copy.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub refs: Vec<String>,
    /// `None` means `History::default()`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub history: Option<History>,
    /// Where the command starts. Once granted, it is a real path from the top of the workspace.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workdir: Option<String>,
}

impl Copying {
    /// Where the command starts, in the container.
    pub fn start_dir(&self) -> String {
        match &self.workdir {
            Some(dir) => format!("{WORKSPACE}/{dir}"),
            None => WORKSPACE.into(),
        }
    }
}

/// A directory of the workspace, as it was written.
#[derive(Clone, Debug)]
pub struct Workdir(pub String);

impl FromText for Workdir {
    fn from_text(text: &str) -> Result<Self> {
        if text.is_empty()
            || text.contains(char::is_control)
            || text.split('/').any(|part| part == "..")
        {
            return Err(Error::usage(
                format!("`{text}` can't be the working directory"),
                "write its path from the top of the workspace, without `..`: `services/api`",
            ));
        }
        Ok(Self(text.into()))
    }
}

/// A line of a `.gitignore`.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct PathPattern(pub String);

impl FromText for PathPattern {
    fn from_text(text: &str) -> Result<Self> {
        let pattern = text
            .trim()
            .strip_prefix("./")
            .map_or(text.trim().into(), |rest| format!("/{rest}"));
        // One that could match nothing would leave in what it was meant to keep out.
        let is_plain = !pattern.is_empty()
            && !pattern.starts_with(['#', '~'])
            && !pattern.split('/').any(|part| part == "..");
        let is_windows = pattern
            .split('\\')
            .skip(1)
            .any(|rest| rest.starts_with(|next: char| next.is_alphanumeric() || next == '.'));
        if pattern.replace("\\,", "").contains(',') && !pattern.contains('{') {
            return Err(Error::usage(
                format!("`{text}` looks like a list of patterns"),
                "give them one by one, or write `\\,` for a comma in a name",
            ));
        }
        if is_plain && !is_windows && globset::Glob::new(&pattern).is_ok() {
            return Ok(Self(pattern));
        }
        Err(Error::usage(
            format!("`{text}` is not a pattern for paths in the workspace"),
            "write it as in .gitignore, with `/`: `secrets/`, `*.log`",
        ))
    }
}

/// Relative to the workspace, or to `HOME` after `~/`.
pub fn in_container(text: &str) -> Result<String> {
    let whole = match text.strip_prefix('~') {
        Some(rest) if rest.is_empty() || rest.starts_with('/') => format!("{HOME}{rest}"),
        _ if text.starts_with('/') => text.into(),
        _ => format!("{WORKSPACE}/{text}"),
    };
    let path: String = whole
        .split('/')
        .filter(|part| !["", "."].contains(part))
        .map(|part| format!("/{part}"))
        .collect();
    if WRITABLE
        .iter()
        .any(|dir| std::path::Path::new(&path).starts_with(dir))
        && !path.split('/').any(|part| part == "..")
    {
        return Ok(path);
    }
    Err(Error::usage(
        format!("`{text}` is not a place that a turn can write"),
        "use a path in the workspace, in ~/ or in /tmp",
    ))
}

fn halves<'a>(halves: Option<(&'a str, &'a str)>, example: &str) -> Result<(&'a str, &'a str)> {
    let halves = halves
        .map(|(from, to)| (from.trim(), to.trim()))
        .filter(|(from, to)| !from.is_empty() && !to.is_empty());
    halves.ok_or_else(|| {
        Error::usage(
            "a file to copy needs a source and a destination",
            format!("write SRC:DEST, as in `{example}`"),
        )
    })
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FileIn {
    pub on_host: String,
    pub inside: String,
}

impl FromText for FileIn {
    fn from_text(text: &str) -> Result<Self> {
        let (from, to) = halves(text.rsplit_once(':'), "data.csv:/tmp/data.csv")?;
        let mut name = std::ffi::OsStr::new("");
        if to.ends_with('/') {
            name = std::path::Path::new(from).file_name().unwrap_or_default();
        }
        Ok(Self {
            on_host: from.into(),
            inside: in_container(&format!("{to}{}", name.to_string_lossy()))?,
        })
    }
}

impl fmt::Display for FileIn {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.on_host, self.inside)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FileOut {
    pub inside: String,
    pub on_host: String,
}

impl FromText for FileOut {
    fn from_text(text: &str) -> Result<Self> {
        let (from, to) = halves(text.split_once(':'), "/tmp/report.html:report.html")?;
        Ok(Self {
            inside: in_container(from)?,
            on_host: to.into(),
        })
    }
}

impl fmt::Display for FileOut {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.inside, self.on_host)
    }
}

super::serialize_as_text!(FileIn, FileOut);
