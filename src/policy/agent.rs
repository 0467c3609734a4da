//! Agents, from `policies/agents/`.

use std::collections::BTreeMap;
use std::ffi::OsString;

use serde::Deserialize;

use super::{Name, PLACEHOLDER_KEY, Provider};
use crate::error::{Code, Context, Error, Result};
use crate::text;

const BUILT_IN: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/agents.rs"));

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Agent {
    #[serde(skip)]
    pub name: String,
    #[serde(rename = "version")]
    _version: u32,
    pub image: Name,
    pub provider: String,
    command: Vec<String>,
    with_prompt: Vec<String>,
    pub reads_stdin_with_prompt: bool,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    #[serde(default)]
    files: BTreeMap<String, String>,
}

impl Agent {
    pub fn names() -> impl Iterator<Item = &'static str> {
        BUILT_IN.iter().filter_map(|(file, _)| file.strip_suffix(".toml"))
    }

    pub fn named(typed: &str) -> Result<Self> {
        let name = typed.trim().to_ascii_lowercase();
        let Some((_, source)) = BUILT_IN.iter().find(|(file, _)| *file == format!("{name}.toml")) else {
            return Err(Error::usage(format!("there is no agent `{typed}`"), text::suggest(typed, Self::names())));
        };
        let agent = toml::from_str(source).context(Code::ConfigInvalid, || format!("agent `{name}`"))?;
        Ok(Self { name, ..agent })
    }

    pub fn program(&self) -> &str {
        self.command.first().map_or("", String::as_str)
    }

    pub fn command_line(&self, prompt: Option<OsString>, arguments: Vec<OsString>) -> Vec<OsString> {
        let with_prompt = self.with_prompt.iter().filter(|_| prompt.is_some());
        let fixed: Vec<_> = self.command.iter().chain(with_prompt).map(OsString::from).collect();
        // After `--`, a prompt that starts with a dash is still a prompt.
        let prompt = prompt.into_iter().flat_map(|prompt| ["--".into(), prompt]);
        fixed.into_iter().chain(arguments).chain(prompt).collect()
    }

    /// The settings to write into `HOME`: a relative path and the content of each.
    pub fn home_files(&self, provider: &Provider) -> impl Iterator<Item = (String, String)> {
        self.files.iter().map(|(path, content)| {
            let content = content.replace("{base_url}", &provider.brokered_url());
            (path.clone(), content.replace("{placeholder}", PLACEHOLDER_KEY))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_built_in_agent_loads_and_names_a_provider() {
        assert!(Agent::names().count() >= 2);
        for name in Agent::names() {
            Provider::named(&Agent::named(name).unwrap().provider).unwrap();
        }
    }

    #[test]
    fn a_prompt_cannot_become_an_option() {
        let line = Agent::named("codex").unwrap().command_line(Some("--help".into()), vec!["--json".into()]);
        assert_eq!(line, ["codex", "exec", "--skip-git-repo-check", "--json", "--", "--help"]);
    }
}
