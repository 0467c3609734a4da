//! A `[services.NAME]` table: a program, such as a database, in a sealed container beside the turn.

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZeroU16;
use std::path::Path;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::value::{FromText, Memory, Text, Timeout, VariableName};
use super::{ImageChoice, sha256_of};
use crate::error::{Error, Result};
use crate::wire::message::{TREE, WRITABLE};

pub const MAX_SERVICES: usize = 8;
const MAX_WRITABLE: usize = 16;
/// Where the guest, the kernel or the engine has files of its own.
const NOT_WRITABLE: [&str; 6] = ["/etc", "/proc", "/sys", "/dev", "/.agentnode", TREE];

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct ServiceTable {
    /// The service's container starts from this pinned image, and the key is required.
    pub image: Text<ImageChoice>,
    /// The turn reaches the service at this port of its name, and the key is required.
    pub port: NonZeroU16,
    /// The service gets these variables, besides those of its image. By default there are none.
    #[serde(default)]
    #[schemars(with = "BTreeMap<String, String>")]
    pub env: BTreeMap<Text<VariableName>, Text<VariableValue>>,
    /// These words replace the image's command, and follow its entrypoint. The default is the
    /// image's own command.
    #[serde(default)]
    pub command: Vec<String>,
    /// The service may write in these directories, up to 16, which start empty. The default is the
    /// image's volumes.
    pub writable: Option<Vec<Text<WritableDir>>>,
    /// The service is ready once its port takes a connection and this command, run beside it, exits
    /// 0. By default the port alone decides.
    #[serde(default)]
    pub ready: Vec<String>,
    /// The turn fails if the service isn't ready in this time. The default is `60s`.
    pub ready_within: Option<Text<Timeout>>,
    /// The service may use this much memory. The default is the turn's limit.
    pub memory: Option<Text<Memory>>,
}

impl ServiceTable {
    pub(super) fn as_written(&self) -> Value {
        let env: BTreeMap<_, _> = self
            .env
            .iter()
            .map(|(name, value)| (&name.0.0, &value.0.0))
            .collect();
        let mut table = json!({"image": self.image, "port": self.port, "env": env, "command": self.command, "ready": self.ready});
        if let Some(dirs) = &self.writable {
            table["writable"] = json!(dirs);
        }
        if let Some(Text(Timeout(limit))) = self.ready_within {
            table["ready_within"] = limit
                .map_or("none".into(), |limit| format!("{limit}ms"))
                .into();
        }
        if let Some(Text(Memory(bytes))) = self.memory {
            table["memory"] = format!("{}m", bytes >> 20).into();
        }
        table
    }
}

/// A receipt holds no command and no value.
impl Serialize for ServiceTable {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let names: Vec<_> = self.env.keys().map(|name| &name.0.0).collect();
        let commands = json!([self.command, self.ready]).to_string();
        json!({"image": self.image, "port": self.port, "env": names, "writable": self.writable, "commands_sha256": sha256_of(&commands)})
            .serialize(out)
    }
}

/// The turn looks it up in DNS.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ServiceName(pub String);

impl FromText for ServiceName {
    fn from_text(text: &str) -> Result<Self> {
        let name = text.trim().to_ascii_lowercase();
        let is_label = name.len() <= 32
            && name.starts_with(|first: char| first.is_ascii_lowercase())
            && name
                .chars()
                .all(|letter| letter.is_ascii_alphanumeric() || "-_".contains(letter));
        if !is_label || ["localhost", crate::wire::etc::HOSTNAME].contains(&name.as_str()) {
            return Err(Error::usage(
                format!("`{text}` can't be a service's name"),
                "use up to 32 letters, digits and `-`, starting with a letter, as in `db`",
            ));
        }
        Ok(Self(name))
    }
}

#[derive(Clone, Debug)]
pub struct VariableValue(pub String);

impl FromText for VariableValue {
    const NUMERIC: bool = true;

    fn from_text(text: &str) -> Result<Self> {
        Ok(Self(text.into()))
    }
}

#[derive(Clone, Debug)]
pub struct WritableDir(pub String);

impl FromText for WritableDir {
    fn from_text(text: &str) -> Result<Self> {
        let dir = text.trim().trim_end_matches('/');
        // It becomes part of a volume's name.
        let is_plain = dir.len() <= 120
            && dir.starts_with('/')
            && dir
                .chars()
                .all(|letter| letter.is_ascii_alphanumeric() || "/._-".contains(letter))
            && dir
                .split('/')
                .skip(1)
                .all(|part| !["", ".", ".."].contains(&part));
        let hides_a_usual_one = WRITABLE
            .iter()
            .any(|usual| *usual != dir && Path::new(usual).starts_with(dir));
        let is_taken = dir == "/run"
            || dir == "/var/run"
            || NOT_WRITABLE
                .iter()
                .any(|taken| Path::new(dir).starts_with(taken));
        if !is_plain || hides_a_usual_one || is_taken {
            return Err(Error::usage(
                format!("`{text}` can't be made writable"),
                "give the whole path of the service's own directory, as in `/var/lib/postgresql/data` or `/run/postgresql`",
            ));
        }
        Ok(Self(dir.into()))
    }
}

impl fmt::Display for WritableDir {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

super::serialize_as_text!(WritableDir);

/// Sorted, and without those that every container has.
pub(super) fn beyond_the_usual(dirs: &[Text<WritableDir>]) -> Result<Vec<String>> {
    let mut more: Vec<_> = dirs.iter().map(|dir| dir.0.0.clone()).collect();
    more.retain(|dir| !WRITABLE.contains(&dir.as_str()));
    more.sort();
    more.dedup();
    if more.len() > MAX_WRITABLE {
        return Err(Error::usage(
            format!("a service has more than {MAX_WRITABLE} writable directories"),
            "name a directory that holds several of them",
        ));
    }
    Ok(more)
}
