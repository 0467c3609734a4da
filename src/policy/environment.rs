//! The `[environment]` table: the project's own image, which is built once and pinned.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::copying::PathPattern;
use super::setup::WrittenGrant;
use super::value::{FromText, Text};
use super::{ImageChoice, sha256_of};
use crate::error::{Error, Result};

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Environment {
    /// The image is built from this Dockerfile, by its path from the top of the workspace. Each
    /// `FROM` must name a pinned image.
    pub dockerfile: Option<Text<InWorkspace>>,
    /// The Dockerfile's `COPY` reads from this directory of the workspace. The default is its top.
    pub context: Option<Text<InWorkspace>>,
    /// The Dockerfile is built up to this stage. The default is its last.
    pub target: Option<String>,
    /// If `true`, the Dockerfile is built up to its first `COPY .`, so that an edit of the source
    /// builds nothing again. The default is `false`.
    pub without_source: bool,
    /// Without a Dockerfile, the image is built on this pinned one. The default is the image that
    /// the turn would otherwise have.
    pub base: Option<Text<ImageChoice>>,
    /// These are installed by the image's own package manager: apt, apk, dnf or yum. By default
    /// there are none.
    pub packages: Vec<Text<PackageName>>,
    /// The `run` steps find the workspace's files that match these patterns in `/build`, where they
    /// start. By default they get none.
    pub files: Vec<Text<PathPattern>>,
    /// These shell commands are run as root, in order, after all else. By default there are none.
    pub run: Vec<String>,
    /// The build may reach these hosts and presets, and the turn may not. The default is `@apt`.
    pub allow: Option<Vec<Text<WrittenGrant>>>,
}

impl Environment {
    /// An empty table takes an inherited environment away.
    pub(super) fn is_empty(&self) -> bool {
        !self.has_own_base() && self.packages.is_empty() && self.run.is_empty()
    }

    pub(super) fn has_own_base(&self) -> bool {
        self.dockerfile.is_some() || self.base.is_some()
    }

    pub(super) fn check(&self) -> Result<()> {
        if self.dockerfile.is_some() && self.base.is_some() {
            return Err(Error::usage(
                "[environment] has both `dockerfile` and `base`",
                "leave one out: a Dockerfile names its base in `FROM`",
            ));
        }
        if self.dockerfile.is_none()
            && (self.context.is_some() || self.target.is_some() || self.without_source)
        {
            return Err(Error::usage(
                "[environment] has `context`, `target` or `without_source`, and no `dockerfile`",
                "add that, or leave them out",
            ));
        }
        Ok(())
    }

    pub(super) fn as_written(&self) -> Value {
        let mut table = json!({
            "dockerfile": self.dockerfile, "context": self.context, "target": self.target, "base": self.base,
            "without_source": self.without_source.then_some(true),
            "packages": self.packages, "files": self.files, "run": self.run, "allow": self.allow,
        });
        if let Some(table) = table.as_object_mut() {
            table.retain(|_, value| !value.is_null());
        }
        table
    }
}

/// A receipt never holds a command.
impl Serialize for Environment {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let mut table = self.as_written();
        if let Some(table) = table.as_object_mut()
            && let Some(run) = table.shift_remove("run")
        {
            table.insert("run_sha256".into(), sha256_of(&run.to_string()).into());
        }
        table.serialize(out)
    }
}

/// A path from the top of the workspace. The top itself is `.`.
#[derive(Clone, Debug, Serialize)]
pub struct InWorkspace(pub String);

impl FromText for InWorkspace {
    fn from_text(text: &str) -> Result<Self> {
        let parts: Vec<_> = text
            .trim()
            .split('/')
            .filter(|part| !["", "."].contains(part))
            .collect();
        if text.trim().starts_with(['/', '~']) || text.contains('\\') || parts.contains(&"..") {
            return Err(Error::usage(
                format!("`{text}` is not a path in the workspace"),
                "write it from the top of the workspace, with `/` and without `..`",
            ));
        }
        Ok(Self(if parts.is_empty() {
            ".".into()
        } else {
            parts.join("/")
        }))
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct PackageName(pub String);

impl FromText for PackageName {
    fn from_text(text: &str) -> Result<Self> {
        let name = text.trim();
        if !name.starts_with(|first: char| first.is_ascii_alphanumeric())
            || name.contains(|letter: char| letter.is_whitespace() || letter == ',')
        {
            return Err(Error::usage(
                format!("`{text}` is not a package's name"),
                "list them one by one, as in [\"libpq-dev\", \"gettext\"]",
            ));
        }
        Ok(Self(name.into()))
    }
}
