//! A batch file: one JSON object a line, each a turn.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::error::{Code, Error, Result};
use crate::json::Json;
use crate::policy::{Layer, Name, Text, Variable};
use crate::state::{State, agents, files};

const MAX_FILE: u64 = 64 << 20;
const MAX_LINE: usize = 1 << 20;
const MAX_TASKS: usize = 100_000;

pub struct Task {
    pub id: Name,
    pub line: usize,
    /// Of what it asks for, however that is spelled.
    pub sha256: String,
    pub asked: Asked,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object")]
pub struct Asked {
    #[serde(default, skip_serializing)]
    id: Value,
    pub prompt: Option<String>,
    /// For an agent, more arguments.
    #[serde(default)]
    pub command: Vec<String>,
    agent: Option<String>,
    workspace: Option<PathBuf>,
    #[serde(default)]
    env: BTreeMap<String, String>,
}

impl Asked {
    /// What goes on top of the batch's options.
    pub fn layer(&self) -> Result<Layer> {
        let mut layer = Layer::default();
        for (name, value) in &self.env {
            let variable = Text::<Variable>::parse(format!("{name}={value}"))?;
            layer.env.get_or_insert_default().push(variable);
        }
        layer.agent = self.agent.as_ref().map(Text::parse).transpose()?;
        layer.workspace.dir = self.workspace.clone();
        Ok(layer)
    }
}

impl Task {
    /// What needs a look at this machine.
    pub fn check(&self, state: &State) -> Result<()> {
        if let Some(name) = &self.asked.agent {
            agents::named(state, name)?;
        }
        if let Some(dir) = &self.asked.workspace {
            crate::workspace::check_directory(dir, state.root())
                .map_err(|error| error.fix("correct the line's \"workspace\""))?;
        }
        Ok(())
    }
}

pub fn at_line(path: &Path, line: usize, error: Error) -> Error {
    Error {
        code: Code::ConfigInvalid,
        message: format!("{}, line {line}: {error}", path.display()),
        ..error
    }
}

/// One bad line refuses the whole file, before anything runs.
pub fn read(path: &Path, has_agent: bool) -> Result<Vec<Task>> {
    let text = files::read_text_within(path, MAX_FILE)?;
    let text = text.ok_or_else(|| {
        Error::usage(
            format!("there is no file `{}`", path.display()),
            "check its name",
        )
    })?;
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let mut tasks = Vec::new();
    let mut ids = HashSet::new();
    // Files that were joined have a byte-order mark in the middle.
    let lines = text
        .lines()
        .map(|line| line.trim_start_matches('\u{feff}').trim());
    for (line, source) in (1..).zip(lines).filter(|(_, source)| !source.is_empty()) {
        let place = |error| at_line(path, line, error);
        let task = parse(source, line, tasks.len() + 1, has_agent).map_err(place)?;
        // Each names files, and some file systems ignore case.
        if !ids.insert(task.id.as_str().to_ascii_lowercase()) {
            return Err(place(Error::usage(
                format!("the id `{}` is used twice", task.id),
                "give each line its own",
            )));
        }
        if tasks.len() == MAX_TASKS {
            return Err(place(Error::usage(
                "a batch has 100,000 turns at most",
                "split the file",
            )));
        }
        tasks.push(task);
    }
    if tasks.is_empty() {
        return Err(Error::new(
            Code::ConfigInvalid,
            format!("`{}` has no turn in it", path.display()),
        )
        .fix(EXAMPLE));
    }
    Ok(tasks)
}

const EXAMPLE: &str = r#"write one object a line, such as {"id": "a", "prompt": "fix the test"} or {"command": ["make", "test"]}"#;

fn parse(source: &str, line: usize, number: usize, has_agent: bool) -> Result<Task> {
    if source.len() > MAX_LINE {
        return Err(Error::usage(
            "it is longer than 1 MiB",
            "put long text in a file of the workspace",
        ));
    }
    let invalid = |cause: &dyn std::fmt::Display| {
        Error::usage(cause.to_string().replace(", at line 1", ""), EXAMPLE)
    };
    let value = Json::parse(source)
        .map_err(|cause| invalid(&cause))?
        .to_value();
    if !value.is_object() {
        return Err(invalid(&"it is not an object"));
    }
    let asked: Asked = serde_path_to_error::deserialize(value).map_err(|cause| invalid(&cause))?;
    let id = match &asked.id {
        Value::Null => Name::parse(&number.to_string())?,
        Value::String(id) => Name::parse(id.trim())?,
        other => Name::parse(&other.to_string())?,
    };
    match (&asked.prompt, has_agent || asked.agent.is_some()) {
        (Some(prompt), _) if prompt.trim().is_empty() => {
            return Err(invalid(&"the prompt is empty"));
        }
        (Some(_), false) => {
            return Err(Error::usage(
                "a prompt needs an agent",
                "add `--agent NAME`, or an \"agent\" to the line",
            ));
        }
        (None, _) if asked.command.is_empty() => {
            return Err(invalid(&"it has neither a prompt nor a command"));
        }
        _ => {}
    }
    asked.layer()?;
    let sha256 = hex::encode(Sha256::digest(
        serde_json::to_vec(&asked).unwrap_or_default(),
    ));
    Ok(Task {
        id,
        line,
        sha256,
        asked,
    })
}
