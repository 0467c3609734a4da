//! The `[setup]` table: a step that runs before the turn.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::copying::{PathPattern, in_container};
use super::network::Grant;
use super::value::{FromText, Text};
use crate::error::Result;

/// A step before the turn, such as installing dependencies. It has no model and no secret, and its
/// result is cached.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct Setup {
    /// This shell command is the step, and it is required. An empty one takes an inherited step
    /// away.
    #[serde(rename(serialize = "run_sha256"), serialize_with = "hashed")]
    pub run: String,
    /// The step gets the workspace's files that match these patterns, and runs again when one
    /// changes. By default it gets none.
    #[serde(default)]
    pub files: Vec<Text<PathPattern>>,
    /// The step may reach these hosts and presets, and the turn may not. By default it reaches
    /// none.
    #[serde(default)]
    pub allow: Vec<Text<WrittenGrant>>,
    /// These directories, such as `.venv/bin`, come first in the turn's `PATH`. By default there
    /// are none.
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
