//! The stages of a build, and their steps.

use serde::Serialize;

use crate::policy::Pin;

#[derive(Clone, Serialize)]
pub struct Stage {
    pub from: Source,
    pub steps: Vec<Step>,
}

#[derive(Clone, PartialEq, Serialize)]
pub enum Source {
    Image(Pin),
    Stage(usize),
}

#[derive(Clone, Serialize)]
pub struct Step {
    /// For the user.
    #[serde(skip)]
    pub shown: String,
    pub action: Action,
}

/// Variables in its texts are filled in when it is carried out, as in a Dockerfile.
#[derive(Clone, Serialize)]
pub enum Action {
    /// A variable for the steps of this stage, and its value if it has one.
    Arg(String, Option<String>),
    Env(String),
    Workdir(String),
    User(String),
    Shell(Vec<String>),
    Entrypoint(Line),
    Command(Line),
    Run(Line),
    Copy(Copy),
    /// The policy's `files`, each by its path from the top of the workspace.
    CopyMatching(Vec<String>),
}

#[derive(Clone, Serialize)]
pub enum Line {
    Words(Vec<String>),
    ForShell(String),
}

#[derive(Clone, Default, Serialize)]
pub struct Copy {
    /// `None` is the context.
    pub from: Option<Source>,
    /// Globs, whose variables are filled in already.
    pub sources: Vec<String>,
    /// The content of a here-document, and whether it has variables.
    pub inline: Option<(String, bool)>,
    pub destination: String,
    pub owner: Option<String>,
    pub mode: Option<String>,
}

impl Step {
    pub fn copies_whole_context(&self) -> bool {
        let is_top = |source: &String| source.split('/').all(|part| ["", ".", "*"].contains(&part));
        matches!(&self.action, Action::Copy(Copy { from: None, sources, .. }) if sources.iter().any(is_top))
    }
}

/// Ends each stage before its first step that has the whole context, by itself or through an earlier stage.
pub fn without_source(mut stages: Vec<Stage>) -> Vec<Stage> {
    let mut cut = Vec::new();
    for (place, stage) in stages.iter_mut().enumerate() {
        let has_source = |step: &Step| match &step.action {
            Action::Copy(Copy {
                from: Some(from), ..
            }) => cut.contains(from),
            _ => step.copies_whole_context(),
        };
        let end = if cut.contains(&stage.from) {
            Some(0)
        } else {
            stage.steps.iter().position(has_source)
        };
        if let Some(end) = end {
            stage.steps.truncate(end);
            cut.push(Source::Stage(place));
        }
    }
    stages
}
