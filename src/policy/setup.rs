//! The `[setup]` table: a step that runs before the turn.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::copying::{PathPattern, in_container};
use super::network::Grant;
use super::value::{FromText, Text, Variable, VariableName};
use super::{Secret, sha256_of};
use crate::error::Result;

/// A step before the turn, such as installing dependencies. It has no model, and its result is
/// cached.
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
    /// If `true`, the step sees the whole workspace, as `pip install -e .` needs to, and `files` only
    /// says when it runs again. The default is `false`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub whole_workspace: bool,
    /// The step gets these variables, each as `NAME` for your own value or as `NAME=VALUE`, and runs
    /// again when one changes. By default it gets none.
    #[serde(
        default,
        skip_serializing_if = "Vec::is_empty",
        serialize_with = "names_alone"
    )]
    pub env: Vec<Text<Variable>>,
    /// Each table here grants the step a secret, as `[secrets]` does the turn, which doesn't get
    /// it. By default there are none.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(with = "BTreeMap<String, Secret>")]
    pub secrets: BTreeMap<Text<VariableName>, Secret>,
    /// The step may reach these hosts and presets, and the turn may not. By default it reaches
    /// none.
    #[serde(default)]
    pub allow: Vec<Text<WrittenGrant>>,
    /// These directories, such as `.venv/bin`, come first in the turn's `PATH`. By default there
    /// are none.
    #[serde(default)]
    pub path: Vec<Text<Directory>>,
}

impl Setup {
    pub(super) fn as_written(&self) -> Value {
        let env: Vec<_> = self
            .env
            .iter()
            .map(|variable| variable.0.as_written())
            .collect();
        json!({
            "run": self.run, "files": self.files, "whole_workspace": self.whole_workspace.then_some(true), "env": env,
            "allow": self.allow, "path": self.path, "secrets": self.secrets,
        })
    }
}

fn names_alone<S: serde::Serializer>(
    variables: &[Text<Variable>],
    out: S,
) -> Result<S::Ok, S::Error> {
    out.collect_seq(variables.iter().map(|variable| &variable.0.name))
}

/// A receipt never holds a command.
fn hashed<S: serde::Serializer>(command: &str, out: S) -> Result<S::Ok, S::Error> {
    sha256_of(command).serialize(out)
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
