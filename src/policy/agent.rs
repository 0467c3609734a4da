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
    pub model: String,
    command: Vec<String>,
    prompt_option: Option<String>,
    with_prompt: Vec<String>,
    pub reads_stdin_with_prompt: bool,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    #[serde(default)]
    pub files: BTreeMap<String, String>,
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

    pub fn command_line(&self, prompt: Option<OsString>, arguments: Vec<OsString>) -> Vec<OsString> {
        let with_prompt = self.with_prompt.iter().filter(|_| prompt.is_some());
        let fixed: Vec<_> = self.command.iter().chain(with_prompt).map(OsString::from).collect();
        // After `--` or `=`, a prompt that starts with a dash is still a prompt.
        let prompt = prompt.into_iter().flat_map(|prompt| match &self.prompt_option {
            Some(option) => vec![OsString::from_iter([option.into(), "=".into(), prompt])],
            None => vec!["--".into(), prompt],
        });
        fixed.into_iter().chain(arguments).chain(prompt).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_built_in_agent_loads_and_names_a_priced_model() {
        assert!(Agent::names().count() >= 2);
        for name in Agent::names() {
            let (agent, providers) = (Agent::named(name).unwrap(), crate::policy::Providers::default());
            assert!(
                crate::policy::Prices::default().of(providers.named(&agent.provider).unwrap(), &agent.model).is_some()
            );
        }
    }

    #[test]
    fn a_prompt_cannot_become_an_option() {
        let line = Agent::named("codex").unwrap().command_line(Some("--help".into()), vec!["--json".into()]);
        assert_eq!(line, ["codex", "exec", "--skip-git-repo-check", "--json", "--", "--help"]);
    }
}
