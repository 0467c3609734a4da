//! A shim: a script that takes an agent's place behind its SDK, and runs it in a turn.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::error::{Code, Context, Result};
use crate::policy::{Agent, FileIn, Layer, Text, Variable};
use crate::sandbox::Runner;
use crate::state::{State, agents, files, variable};

pub struct Script {
    agent: String,
    /// The options of `run` for each of its turns.
    pub options: Vec<String>,
}

impl Script {
    pub fn new(state: &State, agent: &str, given: Vec<String>) -> Result<Self> {
        let agent = agents::named(state, agent)?.name;
        let mut options = ["--shim", "--quiet", "--agent", &agent]
            .map(String::from)
            .to_vec();
        for word in given {
            if let Some(policy) = word.strip_prefix("--policy=") {
                options.push(format!("--policy={}", anchored(policy)));
            } else if options.last().is_some_and(|last| last == "--policy") {
                options.push(anchored(&word));
            } else {
                options.push(word);
            }
        }
        Ok(Self { agent, options })
    }

    /// Returns where it is.
    pub fn write(&self, runner: &Runner, path: Option<PathBuf>) -> Result<PathBuf> {
        let path = match path {
            Some(path) => path,
            None => runner.state.dir("shims")?.join(&self.agent),
        };
        self.write_to(runner, &path)
            .context(Code::OutputFailed, || {
                format!("cannot write `{}`", path.display())
            })?;
        Ok(std::path::absolute(&path).unwrap_or(path))
    }

    fn write_to(&self, runner: &Runner, path: &Path) -> io::Result<()> {
        let program = quoted(&std::env::current_exe()?.to_string_lossy());
        let config = quoted(&runner.state.root().to_string_lossy());
        let mut words = Vec::new();
        if let Some(engine) = &runner.engine.name {
            words.push(quoted(&format!("--engine={engine}")));
        }
        words.extend(self.options.iter().map(|word| quoted(word)));
        let script = format!(
            "#!/bin/sh\n# Runs {} in agentnode's sandbox.\nAGENTNODE_CONFIG={config} exec {program} run {} -- \"$@\"\n",
            self.agent,
            words.join(" ")
        );
        files::write_for_user(path, |file| {
            file.write_all(script.as_bytes())?;
            file.set_permissions(PermissionsExt::from_mode(0o755))
        })
    }
}

/// The shim runs in the workspace, which must not be able to supply the policy.
fn anchored(policy: &str) -> String {
    let is_file = policy.contains('/') || policy.to_ascii_lowercase().ends_with(".toml");
    match std::path::absolute(policy) {
        Ok(path) if is_file => path.display().to_string(),
        _ => policy.into(),
    }
}

/// As one word of a shell's.
pub fn quoted(word: &str) -> String {
    let is_plain = !word.is_empty()
        && word
            .chars()
            .all(|letter| letter.is_ascii_alphanumeric() || "_-./:@,=".contains(letter));
    if is_plain {
        word.into()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

/// Why an SDK has called its shim.
#[derive(PartialEq)]
pub enum Purpose {
    Work,
    /// SDKs ask for the version first, and give that little time. Such a turn gets no workspace,
    /// no setup step and no session.
    Version,
}

/// Grants a shim's turn the variables and the files that its SDK passes to the agent.
pub fn adapt(state: &State, layer: &mut Layer, arguments: &mut [OsString]) -> Result<Purpose> {
    let Some(agent) = &layer.agent else {
        return Ok(Purpose::Work);
    };
    let agent = agents::named(state, &agent.0.name)?;
    for name in &agent.shim.env {
        if variable(name).is_some() {
            let passed = Variable {
                name: name.clone(),
                value: None,
            };
            layer.env.get_or_insert_default().push(Text(passed));
        }
    }
    for file in files_named_in(&agent, arguments) {
        layer
            .workspace
            .files
            .get_or_insert_default()
            .push(Text(file));
    }
    if let [only] = arguments
        && matches!(only.to_str(), Some("-v" | "-V" | "--version"))
    {
        layer.workspace.enabled = Some(false);
        layer.workspace.workdir = None;
        layer.setup = Some(Default::default());
        return Ok(Purpose::Version);
    }
    Ok(Purpose::Work)
}

/// The SDK names host files in the agent's options. Each gets a copy, and the option its path.
fn files_named_in(agent: &Agent, arguments: &mut [OsString]) -> Vec<FileIn> {
    let takes_file = |word: &str| agent.shim.file_options.iter().any(|option| option == word);
    let mut files = Vec::new();
    let mut is_value = false;
    for argument in arguments {
        let word = argument.to_string_lossy().into_owned();
        let named = match word.split_once('=') {
            Some((option, path)) if takes_file(option) => Some((format!("{option}="), path)),
            _ if is_value => Some((String::new(), word.as_str())),
            _ => None,
        };
        if let Some((before, path)) = named
            && Path::new(path).exists()
        {
            let name = Path::new(path).file_name().unwrap_or_default();
            let inside = format!("/tmp/shim/{}/{}", files.len(), name.display());
            *argument = format!("{before}{inside}").into();
            files.push(FileIn {
                on_host: path.into(),
                inside,
            });
        }
        is_value = takes_file(&word);
    }
    files
}
