//! Agents, from `policies/agents/` and from the user's own files.

use std::collections::BTreeMap;
use std::ffi::OsString;

use serde::Deserialize;

use super::{ImageChoice, PLACEHOLDER_KEY, Part, Provider, Text};
use crate::error::{Code, Error, Result};

const BUILT_IN: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/agents.rs"));

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Agent {
    #[serde(skip)]
    pub name: String,
    #[serde(rename = "version")]
    _version: u32,
    pub image: Option<Text<ImageChoice>>,
    pub provider: String,
    #[serde(default)]
    pub model: String,
    command: Vec<String>,
    prompt_option: Option<String>,
    #[serde(default)]
    with_prompt: Vec<String>,
    #[serde(default)]
    with_connectors: Vec<String>,
    #[serde(default)]
    to_continue: Vec<String>,
    to_continue_with_prompt: Option<Vec<String>>,
    #[serde(default)]
    continue_through: Vec<String>,
    #[serde(default)]
    pub reads_stdin_with_prompt: bool,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    #[serde(default)]
    pub files: BTreeMap<String, String>,
    #[serde(default)]
    pub share: Shareable,
    #[serde(default)]
    pub shim: Shim,
}

/// Where the user's own set-up of the agent is, under their home directory.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Shareable {
    pub instructions: Vec<String>,
    pub hooks: Vec<String>,
    pub transcripts: Option<Transcripts>,
    pub settings: Vec<SettingsFile>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Transcripts {
    pub dir: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SettingsFile {
    pub path: String,
    hooks: Vec<String>,
    mcp: Vec<String>,
    never: Vec<String>,
    only_listed: bool,
}

impl SettingsFile {
    /// `None` for a key that is never shared.
    pub fn part_of(&self, key: &str) -> Option<Part> {
        let lists = [(&self.never, None), (&self.hooks, Some(Part::Hooks)), (&self.mcp, Some(Part::Mcp))];
        let listed = lists.into_iter().find(|(keys, _)| keys.iter().any(|listed| listed.eq_ignore_ascii_case(key)));
        listed.map_or((!self.only_listed).then_some(Part::Settings), |(_, part)| part)
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Shim {
    command: Option<Vec<String>>,
    pub file_options: Vec<String>,
    pub env: Vec<String>,
}

impl Agent {
    pub fn names() -> impl Iterator<Item = &'static str> {
        BUILT_IN.iter().filter_map(|(file, _)| file.strip_suffix(".toml"))
    }

    pub fn built_in(name: &str) -> Option<Self> {
        let (_, source) = BUILT_IN.iter().find(|(file, _)| file.strip_suffix(".toml") == Some(name))?;
        Self::parse(name, source, name).ok()
    }

    /// One of the user's own has only its name, until its file is read.
    pub(super) fn by_name(typed: &str) -> Self {
        Self::built_in(&typed.trim().to_ascii_lowercase())
            .unwrap_or(Self { name: typed.trim().into(), ..Self::default() })
    }

    pub fn parse(name: &str, source: &str, origin: &str) -> Result<Self> {
        let agent: Self = super::file::parse_toml(source, origin)?;
        if agent.command.is_empty() {
            return Err(Error::new(Code::PolicyInvalid, format!("{origin} has an empty `command`"))
                .fix("list the program and its arguments"));
        }
        Ok(Self { name: name.into(), provider: agent.provider.trim().to_ascii_lowercase(), ..agent })
    }

    /// As its own SDK would start it: with no conversation continued unasked.
    pub fn for_shim(mut self) -> Self {
        Self {
            command: self.shim.command.take().unwrap_or(self.command),
            to_continue: Vec::new(),
            continue_through: Vec::new(),
            ..self
        }
    }

    pub fn connect_to(&mut self, mcp_url: &str) {
        self.command.extend(self.with_connectors.iter().map(|word| word.replace("{mcp_url}", mcp_url)));
    }

    pub fn program(&self) -> &str {
        self.command.first().map_or("", String::as_str)
    }

    /// Fills in the templates of its command, variables and files.
    pub fn set_up_for(mut self, provider: &Provider, model: &str) -> Self {
        for template in self.command.iter_mut().chain(self.env.values_mut()).chain(self.files.values_mut()) {
            *template = template
                .replace("{base_url}", &provider.brokered_url())
                .replace("{placeholder}", PLACEHOLDER_KEY)
                .replace("{model}", model);
        }
        self
    }

    pub fn command_line(&self, prompt: Option<OsString>, arguments: Vec<OsString>, continues: bool) -> Vec<OsString> {
        let with_prompt = self.with_prompt.iter().filter(|_| prompt.is_some());
        let to_continue =
            self.to_continue_with_prompt.as_ref().filter(|_| prompt.is_some()).unwrap_or(&self.to_continue);
        let fixed: Vec<_> = self
            .command
            .iter()
            .chain(with_prompt)
            .chain(to_continue.iter().filter(|_| continues))
            .map(OsString::from)
            .collect();
        // After `--` or `=`, a prompt that starts with a dash is still a prompt.
        let prompt = prompt.into_iter().flat_map(|prompt| match &self.prompt_option {
            Some(option) => vec![OsString::from_iter([option.into(), "=".into(), prompt])],
            None => vec!["--".into(), prompt],
        });
        let wrapper = self.continue_through.iter().filter(|_| continues).map(OsString::from);
        wrapper.chain(fixed).chain(arguments).chain(prompt).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_built_in_agent_loads_and_names_a_priced_model() {
        assert!(Agent::names().count() >= 2);
        for name in Agent::names() {
            let (agent, providers) = (Agent::built_in(name).unwrap(), crate::policy::Providers::default());
            assert!(
                crate::policy::Prices::default().of(providers.named(&agent.provider).unwrap(), &agent.model).is_some()
            );
        }
    }

    #[test]
    fn a_prompt_cannot_become_an_option() {
        let line = Agent::built_in("codex").unwrap().command_line(Some("--help".into()), vec!["--json".into()], false);
        assert_eq!(line, ["codex", "exec", "--skip-git-repo-check", "--json", "--", "--help"]);
    }
}
