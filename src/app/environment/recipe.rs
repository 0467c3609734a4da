//! What is done to build an environment, whether a Dockerfile or the policy's own keys say so.

use std::path::PathBuf;

use serde::Serialize;

use super::dockerfile;
use super::steps::{Action, Line, Source, Stage, Step, without_source};
use crate::error::{Code, Error, Result};
use crate::policy::{Environment, Pin, Policy};
use crate::sandbox::image;
use crate::state::{State, files};

/// Where the policy's `files` are put, and its `run` steps start.
const BUILD_DIR: &str = "/build";
const INSTALL: &str = r#"
if command -v apt-get >/dev/null; then
  apt-get update
  DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends "$@"
  rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb
elif command -v apk >/dev/null; then
  apk add --no-cache "$@"
else
  for manager in dnf microdnf yum; do
    if command -v $manager >/dev/null; then $manager install -y "$@"; $manager clean all; exit; fi
  done
  echo "the image has no apt, apk, dnf or yum; install these by a run step" >&2
  exit 1
fi
"#;

/// All of it goes into the key of the image.
#[derive(Serialize)]
pub struct Recipe {
    /// The last is the result. Each may start from an earlier one, or copy from it.
    pub stages: Vec<Stage>,
    /// What `Action::Copy` reads, from the top of the workspace.
    pub context: String,
}

impl Recipe {
    pub fn of(state: &State, policy: &Policy) -> Result<Self> {
        let environment = policy.environment.clone().unwrap_or_default();
        let mut stages = match &environment.dockerfile {
            Some(path) => {
                let path = in_workspace(policy, &path.0.0)?;
                let text = files::read_text(&path)?.ok_or_else(|| {
                    Error::new(
                        Code::PolicyInvalid,
                        format!("there is no Dockerfile `{}`", path.display()),
                    )
                    .fix("correct `dockerfile` under [environment]")
                })?;
                dockerfile::stages(
                    state,
                    &text,
                    &path.display().to_string(),
                    environment.target.as_deref(),
                )?
            }
            None => {
                let base = environment
                    .base
                    .as_ref()
                    .map(|base| &base.0)
                    .or(policy.image.as_ref());
                vec![Stage {
                    from: Source::Image(image::pin_of(state, base)?),
                    steps: Vec::new(),
                }]
            }
        };
        if environment.without_source {
            stages = without_source(stages);
        }
        if let Some(last) = stages.last_mut() {
            last.steps.extend(own_steps(&environment));
        }
        Ok(Self {
            stages,
            context: environment.context.map_or(".".into(), |dir| dir.0.0),
        })
    }

    /// Those that a stage starts from, or copies from.
    pub fn images(&self) -> Vec<Pin> {
        let mut sources: Vec<_> = self.stages.iter().map(|stage| &stage.from).collect();
        for step in self.steps() {
            if let Action::Copy(copy) = &step.action {
                sources.extend(&copy.from);
            }
        }
        let pin_of = |source: &Source| match source {
            Source::Image(pin) => Some(pin.clone()),
            Source::Stage(_) => None,
        };
        sources.into_iter().filter_map(pin_of).collect()
    }

    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.stages.iter().flat_map(|stage| &stage.steps)
    }
}

/// A link that leads elsewhere would show the build a file of the user's that no policy names.
pub fn in_workspace(policy: &Policy, path: &str) -> Result<PathBuf> {
    let Some(root) = &policy.workspace else {
        return Err(Error::usage(
            "[environment] names files, and the turn has no workspace",
            "add `dir` under the policy's [workspace], or give the turn `--workspace DIR`",
        ));
    };
    let path = root.join(path);
    if path
        .canonicalize()
        .is_ok_and(|real| !real.starts_with(root))
    {
        return Err(Error::new(
            Code::WorkspaceInvalid,
            format!("`{}` leads out of the workspace", path.display()),
        )
        .fix("put the file itself there"));
    }
    Ok(path)
}

fn own_steps(environment: &Environment) -> Vec<Step> {
    let step = |shown: &str, action| Step {
        shown: shown.into(),
        action,
    };
    let by_sh = |words: &[&str]| {
        Action::Run(Line::Words(
            ["sh", "-ec"]
                .iter()
                .chain(words)
                .map(ToString::to_string)
                .collect(),
        ))
    };
    let mut steps = Vec::new();
    if environment.packages.is_empty() && environment.run.is_empty() {
        return steps;
    }
    steps.push(step("", Action::User("0".into())));
    if !environment.packages.is_empty() {
        let names: Vec<_> = environment
            .packages
            .iter()
            .map(|name| name.0.0.as_str())
            .collect();
        steps.push(step(
            &format!("install {}", names.join(" ")),
            by_sh(&[&[INSTALL, "sh"], &names[..]].concat()),
        ));
    }
    if !environment.files.is_empty() {
        steps.push(step("", Action::Workdir(BUILD_DIR.into())));
        steps.push(step(
            "copy its `files`",
            Action::CopyMatching(
                environment
                    .files
                    .iter()
                    .map(|glob| glob.0.0.clone())
                    .collect(),
            ),
        ));
    }
    for command in &environment.run {
        steps.push(step(
            command.trim().lines().next().unwrap_or_default(),
            by_sh(&[&command.replace("\r\n", "\n")]),
        ));
    }
    steps
}
