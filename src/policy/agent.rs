//! Agents, from `policies/agents/` and from the user's own files.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use serde::Deserialize;

use super::model::NameGlob;
use super::{FromText, ImageChoice, ModelLayer, PLACEHOLDER_KEY, Part, Prices, Provider, Text};
use crate::error::{Code, Error, Result};
use crate::events::name_of;

const BUILT_IN: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/agents.rs"));
/// Linux takes 128 KiB in one argument.
const LONGEST_ARGUMENT: usize = 120 << 10;

pub struct CommandLine {
    pub words: Vec<OsString>,
    /// The prompt, if it is not among the words.
    pub stdin: Option<Vec<u8>>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Agent {
    #[serde(skip)]
    pub name: String,
    #[serde(rename = "version")]
    _version: u32,
    pub image: Option<Text<ImageChoice>>,
    pub provider: String,
    /// Its file was written from its documentation, and has never been run.
    #[serde(default)]
    untested: bool,
    #[serde(default)]
    pub model: String,
    /// The agent's own names for models, each with the models that it may mean.
    #[serde(default)]
    model_aliases: BTreeMap<String, Vec<Text<NameGlob>>>,
    /// Hosts that it calls for its own ends, and works without.
    #[serde(default)]
    pub chatter: Vec<String>,
    command: Vec<String>,
    version_command: Option<Vec<String>>,
    prompt_option: Option<String>,
    prompt_on_stdin: Option<Vec<String>>,
    #[serde(default)]
    with_prompt: Vec<String>,
    #[serde(default)]
    with_connectors: Vec<String>,
    #[serde(default)]
    connected: Connected,
    #[serde(default)]
    to_continue: Vec<String>,
    to_continue_with_prompt: Option<Vec<String>>,
    #[serde(default)]
    continue_through: Vec<String>,
    /// The files and directories under its home directory that hold its conversation.
    #[serde(default)]
    pub conversation: Vec<String>,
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
    pub carried: Option<Carried>,
}

/// Set when the turn has connectors, for an agent that takes no MCP server as an argument.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Connected {
    env: BTreeMap<String, String>,
    files: BTreeMap<String, String>,
}

/// What is taken from the agent's own image, to run it in another.
#[derive(Clone, Debug, Deserialize, serde::Serialize)]
#[serde(deny_unknown_fields)]
pub struct Carried {
    pub paths: Vec<String>,
    /// A shell script that starts it. The paths are beneath `/pack` there.
    pub launcher: String,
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
    /// Keys whose text is the user's and then ours, where both have one.
    pub joined: Vec<String>,
}

impl SettingsFile {
    /// `None` for a key that is never shared.
    pub fn part_of(&self, key: &str) -> Option<Part> {
        let is_in = |keys: &[String]| keys.iter().any(|listed| listed.eq_ignore_ascii_case(key));
        if is_in(&self.never) {
            None
        } else if is_in(&self.hooks) {
            Some(Part::Hooks)
        } else if is_in(&self.mcp) {
            Some(Part::Mcp)
        } else if self.only_listed {
            None
        } else {
            Some(Part::Settings)
        }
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
        BUILT_IN
            .iter()
            .filter_map(|(file, _)| file.strip_suffix(".toml"))
    }

    pub fn built_in(name: &str) -> Option<Self> {
        let (_, source) = BUILT_IN
            .iter()
            .find(|(file, _)| file.strip_suffix(".toml") == Some(name))?;
        let agent: Self = toml::from_str(source).ok()?;
        agent.checked(name, name).ok()
    }

    /// One of the user's own has only its name, until its file is read.
    pub(super) fn by_name(typed: &str) -> Self {
        Self::built_in(&typed.trim().to_ascii_lowercase()).unwrap_or(Self {
            name: typed.trim().into(),
            ..Self::default()
        })
    }

    /// Finishes one that has just been read from `origin`.
    pub(super) fn checked(self, name: &str, origin: &str) -> Result<Self> {
        if self.command.is_empty() {
            return Err(Error::new(
                Code::PolicyInvalid,
                format!("{origin} has an empty `command`"),
            )
            .fix("list the program and its arguments"));
        }
        Ok(Self {
            name: name.into(),
            provider: self.provider.trim().to_ascii_lowercase(),
            ..self
        })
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
        let filled = |template: &String| template.replace("{mcp_url}", mcp_url);
        self.command.extend(self.with_connectors.iter().map(filled));
        for (name, value) in &self.connected.env {
            self.env.insert(name.clone(), filled(value));
        }
        for (path, text) in &self.connected.files {
            self.files.insert(path.clone(), filled(text));
        }
    }

    /// Fills in the templates that depend on where it starts, which is `dir` in the container.
    pub fn start_in(&mut self, dir: &str) {
        // As it must be between the double quotes of JSON or TOML.
        let escaped = dir.replace('\\', "\\\\").replace('"', "\\\"");
        for text in self.files.values_mut() {
            *text = text.replace("{workdir}", &escaped);
        }
        for word in &mut self.continue_through {
            *word = word.replace("{project}", &Self::project_name(dir));
        }
    }

    pub fn brief(&mut self, briefing: &str) {
        let quoted = serde_json::Value::from(briefing).to_string();
        for text in self.files.values_mut() {
            *text = text
                .replace("{briefing}", briefing)
                .replace("{quoted_briefing}", &quoted);
        }
    }

    /// What `{project}` stands for, if the agent works in `dir`.
    pub fn project_name(dir: &str) -> String {
        dir.replace(|letter: char| !letter.is_ascii_alphanumeric(), "-")
    }

    pub fn program(&self) -> &str {
        self.command.first().map_or("", String::as_str)
    }

    /// Shows that it starts, and prints its version last.
    pub fn version_command(&self) -> Vec<&str> {
        match &self.version_command {
            Some(words) => words.iter().map(String::as_str).collect(),
            None => vec![self.program(), "--version"],
        }
    }

    pub fn untested_notice(&self) -> Option<String> {
        self.untested.then(|| {
            format!(
                "the agent {} is untested: its set-up was written from its documentation, and may not work",
                self.name
            )
        })
    }

    /// Fills in the templates of its command, variables and files.
    pub fn set_up_for(mut self, provider: &Provider, rules: &ModelLayer) -> Self {
        let listed = names_in(rules);
        let alias = listed
            .iter()
            .find_map(|name| Some((name, self.model_for(name, provider, rules)?)));
        let (start_on, model) = match alias {
            Some((alias, model)) => (alias.clone(), model),
            None => {
                let model = rules.choose_model(&self.model, &provider.name);
                (model.clone(), model)
            }
        };
        let mut values = vec![
            ("{base_url}".to_owned(), provider.brokered_url()),
            ("{placeholder}".to_owned(), PLACEHOLDER_KEY.to_owned()),
            ("{model}".to_owned(), start_on),
        ];
        // Its helpers and subagents go by aliases too, and must land on a model that is allowed and
        // priced.
        for alias in self.model_aliases.keys() {
            let meant = self
                .model_for(alias, provider, rules)
                .unwrap_or(model.clone());
            values.push((format!("{{model:{alias}}}"), meant));
        }
        for template in self
            .command
            .iter_mut()
            .chain(self.env.values_mut())
            .chain(self.files.values_mut())
        {
            for (name, value) in &values {
                *template = template.replace(name, value);
            }
        }
        self
    }

    /// The last model in the price table that the alias may mean, and that is allowed.
    fn model_for(&self, alias: &str, provider: &Provider, rules: &ModelLayer) -> Option<String> {
        let mut meant = ModelLayer::default();
        meant.models = Some(self.model_aliases.get(alias)?.clone());
        let mut known = Prices::models_of(&provider.name).rev();
        known
            .find(|model| meant.allows_model(model) && rules.allows_model(model))
            .cloned()
    }

    /// Adds to a list of models those that its aliases mean.
    pub fn expand_aliases(&self, rules: &mut ModelLayer) {
        for name in names_in(rules) {
            for meant in self.model_aliases.get(&name).into_iter().flatten() {
                if !names_in(rules).contains(&name_of(meant)) {
                    rules.models.get_or_insert_default().push(meant.clone());
                }
            }
        }
    }

    pub fn command_line(
        &self,
        prompt: Option<OsString>,
        arguments: Vec<OsString>,
        continues: bool,
    ) -> Result<CommandLine> {
        let mut fixed = Vec::new();
        if continues {
            fixed.extend(&self.continue_through);
        }
        fixed.extend(&self.command);
        if prompt.is_some() {
            fixed.extend(&self.with_prompt);
        }
        if continues {
            match &self.to_continue_with_prompt {
                Some(words) if prompt.is_some() => fixed.extend(words),
                _ => fixed.extend(&self.to_continue),
            }
        }
        let mut words: Vec<_> = fixed
            .into_iter()
            .map(OsString::from)
            .chain(arguments)
            .collect();
        let Some(prompt) = prompt else {
            return Ok(CommandLine { words, stdin: None });
        };
        if prompt.len() > LONGEST_ARGUMENT {
            let Some(to_read_stdin) = &self.prompt_on_stdin else {
                let cause = format!("the prompt is too long to be an argument of {}", self.name);
                return Err(Error::usage(
                    cause,
                    "shorten it to 120 KiB, or give the agent's file `prompt_on_stdin`",
                ));
            };
            words.extend(to_read_stdin.iter().map(OsString::from));
            return Ok(CommandLine {
                words,
                stdin: Some(prompt.into_vec()),
            });
        }
        // After `--` or `=`, a prompt that starts with a dash is still a prompt.
        match &self.prompt_option {
            Some(option) => words.push(OsString::from_iter([option.into(), "=".into(), prompt])),
            None => words.extend(["--".into(), prompt]),
        }
        Ok(CommandLine { words, stdin: None })
    }
}

impl FromText for Agent {
    fn from_text(text: &str) -> Result<Self> {
        Ok(Self::by_name(text))
    }
}

fn names_in(rules: &ModelLayer) -> Vec<String> {
    rules
        .models
        .iter()
        .flatten()
        .map(|glob| name_of(glob).to_ascii_lowercase())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_built_in_agent_loads_and_names_a_priced_model() {
        assert!(Agent::names().count() >= 2);
        for name in Agent::names() {
            let agent = Agent::built_in(name).unwrap();
            let providers = crate::policy::Providers::default();
            assert!(
                crate::policy::Prices::default()
                    .of(providers.named(&agent.provider).unwrap(), &agent.model)
                    .is_some()
            );
        }
    }

    #[test]
    fn the_settings_of_every_built_in_agent_parse_once_they_are_filled_in() {
        let providers = crate::policy::Providers::default();
        for name in Agent::names() {
            let agent = Agent::built_in(name).unwrap();
            let provider = providers.named(&agent.provider).unwrap();
            let mut agent = agent.set_up_for(provider, &ModelLayer::default());
            agent.start_in("/workspace/a \"b\"");
            agent.brief("# Two\n\"lines\"");
            agent.connect_to("http://127.0.0.1:1/mcp");
            for (place, text) in agent.files.iter().chain(&agent.env) {
                if place.ends_with(".toml") {
                    assert!(text.parse::<toml::Table>().is_ok(), "{name}: {text}");
                } else if text.starts_with(['{', '[']) {
                    let parsed = serde_json::from_str::<serde_json::Value>(text);
                    assert!(parsed.is_ok(), "{name}: {text}");
                }
            }
        }
    }

    #[test]
    fn a_prompt_cannot_become_an_option() {
        let line = Agent::built_in("codex").unwrap().command_line(
            Some("--help".into()),
            vec!["--json".into()],
            false,
        );
        assert_eq!(
            line.unwrap().words,
            [
                "codex",
                "exec",
                "--skip-git-repo-check",
                "--json",
                "--",
                "--help"
            ]
        );
    }
}
