//! What is copied into a turn and out of it, besides the usual files of its workspace.

use std::collections::BTreeSet;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::network::Grant;
use super::value::{FromText, Text};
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
            .any(|rest| rest.starts_with(|it: char| it.is_alphanumeric() || it == '.'));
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
pub(super) fn in_container(text: &str) -> Result<String> {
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
        let name = std::path::Path::new(from)
            .file_name()
            .filter(|_| to.ends_with('/'))
            .unwrap_or_default();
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Part {
    Instructions,
    Settings,
    Hooks,
    Mcp,
    Transcripts,
}

/// Whether it is `host`, and not `own`.
#[derive(Clone, Debug)]
pub struct FromHost(bool);

impl FromText for FromHost {
    fn from_text(text: &str) -> Result<Self> {
        match text.trim().to_ascii_lowercase().as_str() {
            side @ ("own" | "host") => Ok(Self(side == "host")),
            _ => Err(Error::usage(
                format!("`{text}` is neither `own` nor `host`"),
                "`host` copies yours in",
            )),
        }
    }
}

/// For each part of an agent's set-up: `own`, the default, or `host`, which copies yours in.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Share {
    /// And skills.
    instructions: Option<Text<FromHost>>,
    settings: Option<Text<FromHost>>,
    hooks: Option<Text<FromHost>>,
    mcp: Option<Text<FromHost>>,
    transcripts: Option<Text<FromHost>>,
}

impl Share {
    fn switches(&mut self) -> [(Part, &mut Option<Text<FromHost>>); 5] {
        let Self {
            instructions,
            settings,
            hooks,
            mcp,
            transcripts,
        } = self;
        [
            (Part::Instructions, instructions),
            (Part::Settings, settings),
            (Part::Hooks, hooks),
            (Part::Mcp, mcp),
            (Part::Transcripts, transcripts),
        ]
    }

    pub fn of(parts: &[Part]) -> Self {
        let mut share = Self::default();
        share.switches().into_iter().for_each(|(part, switch)| {
            *switch = parts.contains(&part).then_some(Text(FromHost(true)))
        });
        share
    }

    pub(super) fn stack(mut self, mut above: Self) -> Self {
        above
            .switches()
            .into_iter()
            .zip(self.switches())
            .for_each(|((_, above), (_, below))| *above = above.take().or(below.take()));
        above
    }

    /// The parts that are set to `host`; or, with `false`, to `own`.
    pub(super) fn parts(&self, from_host: bool) -> BTreeSet<Part> {
        let is_so =
            |switch: &Option<Text<FromHost>>| switch.as_ref().is_some_and(|it| it.0.0 == from_host);
        self.clone()
            .switches()
            .into_iter()
            .filter(|(_, switch)| is_so(switch))
            .map(|(part, _)| part)
            .collect()
    }
}

/// A step before the turn, such as installing dependencies. It has no model and no secret, and its result is cached.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct Setup {
    /// A shell command. An empty one takes an inherited step away.
    #[serde(rename(serialize = "run_sha256"), serialize_with = "hashed")]
    pub run: String,
    /// The workspace's files that it gets. It runs again when one changes.
    #[serde(default)]
    pub files: Vec<Text<PathPattern>>,
    /// The hosts and presets that it reaches, and the turn doesn't.
    #[serde(default)]
    pub allow: Vec<Text<WrittenGrant>>,
    /// Directories to put first in the turn's `PATH`, such as `.venv/bin`.
    #[serde(default)]
    pub path: Vec<Text<Directory>>,
}

/// A receipt never holds a command.
fn hashed<S: serde::Serializer>(command: &str, out: S) -> Result<S::Ok, S::Error> {
    hex::encode(Sha256::digest(command)).serialize(out)
}

#[derive(Clone, Debug, Serialize)]
pub struct WrittenGrant(pub String);

impl FromText for WrittenGrant {
    fn from_text(text: &str) -> Result<Self> {
        Grant::from_text(text).map(|_| Self(text.trim().into()))
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Directory(pub String);

impl FromText for Directory {
    fn from_text(text: &str) -> Result<Self> {
        in_container(text.trim()).map(Self)
    }
}
