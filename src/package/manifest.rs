//! `agentnode.yaml`, and the lockfile's entry that it makes.

use serde_json::{Value, json};

use super::metadata::{Metadata, canonical_domains};
use super::names::check_slug;
use super::server::Server;
use crate::error::{Code, Error, Result};
use crate::json::Json;
use crate::text;

pub const FILE: &str = "agentnode.yaml";
pub const MAX_SIZE: u64 = 1 << 20;
/// Each section of `permissions`, its key, its flat name, and its default.
const PERMISSIONS: [(&str, &str, &str, &str); 5] = [
    ("network", "level", "network_level", "none"),
    ("filesystem", "level", "filesystem_level", "none"),
    ("code_execution", "level", "code_execution_level", "none"),
    ("data_access", "level", "data_access_level", "input_only"),
    ("user_approval", "required", "user_approval_level", "never"),
];
/// Where a value of another shape would be read as absent, and so change what is granted unnoticed.
const TABLES: &str = "/capabilities /permissions /permissions/network /permissions/filesystem \
    /permissions/code_execution /permissions/data_access /permissions/user_approval /mcp_server /agent /connector";

/// A package's description: a manifest, or what a registry says, in a manifest's shape.
#[derive(Clone)]
pub struct Manifest(pub(super) Value);

fn invalid(cause: impl std::fmt::Display) -> Error {
    Error::new(
        Code::PackageInvalid,
        format!("{FILE} is not valid: {cause}"),
    )
    .fix("correct it, or tell its publisher")
}

impl Manifest {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        if bytes.len() as u64 > MAX_SIZE {
            return Err(invalid("it is larger than 1 MiB"));
        }
        let source = text::decode(bytes).ok_or_else(|| invalid("it is not UTF-8 text"))?;
        // Otherwise `y` and `n`, which are common names of arguments, would be booleans.
        let options = serde_saphyr::options! { strict_booleans: true, with_snippet: false };
        let manifest =
            Self(serde_saphyr::from_str_with_options(&source, options).map_err(invalid)?);
        manifest.check().map_err(invalid)?;
        Ok(manifest)
    }

    fn check(&self) -> Result<(), String> {
        if !self.0.is_object() {
            return Err("it must be a table of keys and values".into());
        }
        for place in TABLES.split_whitespace() {
            if self
                .0
                .pointer(place)
                .is_some_and(|value| !value.is_object() && !value.is_null())
            {
                let name = place[1..].replace('/', ".");
                return Err(format!("{name} must be a table of keys and values"));
            }
        }
        let format = self.0["manifest_version"].to_string();
        if !["0.1", "0.2", "0.3"].contains(&format.trim_matches('"')) {
            return Err("manifest_version must be \"0.1\", \"0.2\" or \"0.3\"".into());
        }
        if let Some(key) = ["package_id", "version"]
            .into_iter()
            .find(|key| !self.0[key].is_string())
        {
            return Err(format!("it needs a {key}, as text in quotes"));
        }
        if !self.0["capabilities"]["tools"].is_null() && !self.0["capabilities"]["tools"].is_array()
        {
            return Err("capabilities.tools must be a list".into());
        }
        check_slug(self.slug())?;
        let metadata = Metadata::of(&self.entry(""))?;
        metadata.check()?;
        if metadata.is_server() {
            self.server()?;
        }
        Ok(())
    }

    pub fn slug(&self) -> &str {
        self.0["package_id"].as_str().unwrap_or_default()
    }

    pub fn version(&self) -> &str {
        self.0["version"].as_str().unwrap_or_default()
    }

    pub fn server(&self) -> Result<Server, String> {
        Server::of(&self.0["mcp_server"]["install"])
    }

    fn declared_tools(&self) -> impl Iterator<Item = &Value> {
        self.0["capabilities"]["tools"]
            .as_array()
            .into_iter()
            .flatten()
    }

    /// Its tools as MCP describes tools.
    pub fn described_tools(&self) -> Vec<Value> {
        let describe = |tool: &Value| {
            let schema = Some(&tool["input_schema"]).filter(|schema| schema["type"] == "object");
            let description = tool["description"]
                .as_str()
                .or(self.0["summary"].as_str())
                .unwrap_or_default();
            json!({
                "name": tool["name"],
                "description": description,
                "inputSchema": schema.unwrap_or(&json!({"type": "object"})),
            })
        };
        self.declared_tools()
            .filter(|tool| tool["name"].is_string())
            .map(describe)
            .collect()
    }

    /// The fields that both kinds of signature share.
    fn common(&self, artifact_hash: &str) -> Value {
        let or = |key: &str, usual: &str| or_else(&self.0[key], usual.into());
        let started = self.declared_tools().filter(|tool| {
            tool["entrypoint"]
                .as_str()
                .is_some_and(|entrypoint| !entrypoint.is_empty())
        });
        let tools: Vec<_> = started
            .map(|tool| json!({"name": tool["name"], "entrypoint": tool["entrypoint"]}))
            .collect();
        json!({
            "version": self.0["version"],
            "package_type": or("package_type", "toolpack"),
            "runtime": or("runtime", "python"),
            "entrypoint": or("entrypoint", ""),
            "tools": tools,
            "artifact_hash": artifact_hash,
            "connector": self.0["connector"],
            "agent": self.0["agent"],
        })
    }

    /// What the lockfile gets, in the SDK's layout.
    pub fn entry(&self, artifact_hash: &str) -> Json {
        let mut entry = self.common(artifact_hash);
        let server = &self.0["mcp_server"];
        entry["permissions"] = flatten(&self.0["permissions"]);
        entry["prompts"] = json!([]);
        entry["resources"] = json!([]);
        entry["capability_ids"] = self
            .declared_tools()
            .filter_map(|tool| tool["capability_id"].as_str())
            .collect();
        let mut domains = server["allowed_domains"].clone();
        if let Ok(mut listed) = serde_json::from_value(domains.clone())
            && canonical_domains(&mut listed).is_ok()
        {
            domains = listed.into();
        }
        for (key, value) in [
            ("env_requirements", &self.0["env_requirements"]),
            ("mcp_command", &server["command"]),
            ("mcp_env_keys", &server["env_keys"]),
            ("mcp_allowed_domains", &domains),
        ] {
            if !value.is_null() && *value != json!([]) {
                entry[key] = value.clone();
            }
        }
        (&entry).into()
    }

    /// What the SDK's `publish` signs.
    pub(super) fn published_view(&self, artifact_hash: &str) -> Json {
        let mut view = self.common(artifact_hash);

        view["slug"] = self.slug().into();
        view["prompts"] = or_else(&self.0["capabilities"]["prompts"], json!([]));
        view["resources"] = or_else(&self.0["resources"], json!([]));
        view["mcp_command"] = self.0["mcp_server"]["command"].clone();
        for key in ["permissions", "remote_endpoint", "assets"] {
            view[key] = self.0[key].clone();
        }
        if let Some(fields) = view.as_object_mut() {
            fields.retain(|_, value| !value.is_null());
        }
        (&view).into()
    }
}

fn or_else(value: &Value, usual: Value) -> Value {
    if value.is_null() {
        usual
    } else {
        value.clone()
    }
}

pub(super) fn flatten(nested: &Value) -> Value {
    let mut flat = json!({});
    for (section, key, name, usual) in PERMISSIONS {
        flat[name] = or_else(&nested[section][key], usual.into());
    }
    flat["allowed_domains"] = or_else(&nested["network"]["allowed_domains"], json!([]));
    flat
}

pub(super) fn nest(flat: &Value) -> Value {
    let mut nested: Value = PERMISSIONS
        .map(|(section, key, name, _)| (section, json!({key: flat[name]})))
        .into_iter()
        .collect();
    if !flat["allowed_domains"].is_null() {
        nested["network"]["allowed_domains"] = flat["allowed_domains"].clone();
    }
    nested
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str =
        "manifest_version: '0.2'\npackage_id: otter\nversion: 1.0.0\nentrypoint: toy.tool\n";

    #[test]
    fn a_manifest_as_windows_saves_it_gives_the_same_entry() {
        let source = format!("{CLEAN}agent:\n  goal: |\n    two\n    lines\n");
        let saved = format!("\u{feff}{}", source.replace('\n', "\r\n"));
        let entry = |source: &str| Manifest::parse(source.as_bytes()).unwrap().entry("");
        assert_eq!(entry(&saved), entry(&source));
    }

    #[test]
    fn a_bad_manifest_is_refused_with_its_cause() {
        for (addition, cause) in [
            ("version: 2.0.0", "duplicate"),
            (
                "permissions: {network: none}",
                "permissions.network must be a table",
            ),
            (
                "permissions: {network: {allowed_domains: ['*.a.test']}}",
                "no wildcard",
            ),
            (
                "package_type: agent\nagent: {limits: {max_tool_calls: 501}}",
                "from 0 to 500",
            ),
            (
                "package_type: agent\nagent: {llm_access: {enabled: 'yes'}}",
                "agent.llm_access.enabled",
            ),
            (
                "runtime: mcp\nmcp_server: {command: [npx, x]}",
                "mcp_server.install",
            ),
            (
                "runtime: mcp\nmcp_server: {install: {manager: npm, package: x, version: ^1.0.0}}",
                "exact",
            ),
            ("runtime: remote", "only python and mcp"),
        ] {
            let error = Manifest::parse(format!("{CLEAN}{addition}").as_bytes())
                .err()
                .unwrap();
            assert!(error.message.contains(cause), "{addition}: {error}");
        }
    }
}
