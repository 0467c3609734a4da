//! The image that a repository already describes, in a devcontainer's settings or a Dockerfile.

use std::path::{Component, Path};

use serde_json::Value;

use crate::app::environment::{copies_whole_context, images_named_in, pin_for};
use crate::error::Result;
use crate::policy::{Name, PullTarget};
use crate::state::{State, files, pins};
use crate::warnings::warn;

const DEVCONTAINERS: [&str; 2] = [".devcontainer/devcontainer.json", ".devcontainer.json"];
/// One for development comes before the one that is shipped.
const DOCKERFILES: [&str; 4] = [
    "Dockerfile.dev",
    "dev.Dockerfile",
    "Dockerfile",
    "Containerfile",
];

pub struct Container {
    /// The file that describes it.
    pub origin: String,
    /// Of `[environment]`.
    pub keys: Vec<(&'static str, toml::Value)>,
    /// The commands that pin the images that it starts from.
    pub to_pull: Vec<String>,
}

pub fn found_in(state: &State, dir: &Path) -> Result<Option<Container>> {
    for origin in DEVCONTAINERS {
        let Some(text) = files::read_text(&dir.join(origin))? else {
            continue;
        };
        match jsonc_parser::parse_to_serde_value::<Value>(&text, &Default::default()) {
            Ok(settings) => match of_devcontainer(state, dir, origin, &settings)? {
                Some(container) => return Ok(Some(container)),
                None => warn(format!(
                    "{origin} was passed over, as it names no `image` and no Dockerfile in this directory"
                )),
            },
            Err(cause) => warn(format!("{origin} was passed over: {cause}")),
        }
    }
    match DOCKERFILES
        .into_iter()
        .find(|name| dir.join(name).is_file())
    {
        Some(name) => of_dockerfile(state, dir, name, name.into()),
        None => Ok(None),
    }
}

fn of_devcontainer(
    state: &State,
    dir: &Path,
    origin: &str,
    settings: &Value,
) -> Result<Option<Container>> {
    if let Some(tag) = settings["image"]
        .as_str()
        .and_then(|image| PullTarget::parse(image).ok())
    {
        let pin = pin_for(state, &tag.to_string()).ok();
        let named = pins::load(state)?
            .into_iter()
            .find(|(_, pinned)| Some(&pinned.image) == pin.as_ref());
        let (name, to_pull) = match named {
            Some((name, _)) => (name.to_string(), Vec::new()),
            None => (name_for(&tag), vec![pull_command(&tag)]),
        };
        return Ok(Some(Container {
            origin: origin.into(),
            keys: vec![("base", name.into())],
            to_pull,
        }));
    }
    let build = &settings["build"];
    let beside = |path: &str| in_project(&Path::new(origin).with_file_name("").join(path));
    let Some(dockerfile) = build["dockerfile"]
        .as_str()
        .or(settings["dockerFile"].as_str())
        .and_then(beside)
    else {
        return Ok(None);
    };
    let mut container = of_dockerfile(state, dir, origin, dockerfile)?;
    if let Some(container) = &mut container {
        let context =
            beside(build["context"].as_str().unwrap_or(".")).filter(|context| !context.is_empty());
        container
            .keys
            .extend(context.map(|context| ("context", context.into())));
        container.keys.extend(
            build["target"]
                .as_str()
                .map(|target| ("target", target.into())),
        );
    }
    Ok(container)
}

fn of_dockerfile(
    state: &State,
    dir: &Path,
    origin: &str,
    path: String,
) -> Result<Option<Container>> {
    let Some(text) = files::read_text(&dir.join(&path))? else {
        return Ok(None);
    };
    let unpinned = images_named_in(&text)
        .into_iter()
        .filter(|image| pin_for(state, image).is_err());
    let mut to_pull: Vec<_> = unpinned
        .filter_map(|image| PullTarget::parse(&image).ok())
        .map(|tag| pull_command(&tag))
        .collect();
    to_pull.dedup();
    let mut keys = vec![("dockerfile", path.into())];
    if copies_whole_context(&text) {
        keys.push(("without_source", true.into()));
    }
    Ok(Some(Container {
        origin: origin.into(),
        keys,
        to_pull,
    }))
}

/// Without `.` and `..`. `None` if it leads outside.
fn in_project(path: &Path) -> Option<String> {
    let mut parts = Vec::new();
    for part in path.components() {
        match part {
            Component::Normal(name) => parts.push(name.to_str()?),
            Component::ParentDir => drop(parts.pop()?),
            Component::CurDir => {}
            _ => return None,
        }
    }
    Some(parts.join("/"))
}

fn name_for(tag: &PullTarget) -> String {
    let name = format!(
        "{}-{}",
        tag.repository.rsplit('/').next().unwrap_or_default(),
        tag.version.replace(':', "-")
    );
    Name::parse(&format!("{name:.48}")).map_or("project".into(), |name| name.to_string())
}

/// A tag that has been parsed has nothing in it that a shell would act on.
fn pull_command(tag: &PullTarget) -> String {
    format!("agentnode sandbox pull {tag} --as {}", name_for(tag))
}
