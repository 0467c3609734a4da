//! `init`: looks at a repository, and drafts its `agentnode.toml`.
//!
//! The repository may be anyone's. Nothing of it is run, and what is taken from it is written as a TOML value.
//! Start reading at [`draft`].

mod container;
mod languages;

use std::path::Path;

use crate::error::Result;
use crate::policy::{Agent, Name};
use crate::state::{State, agents, pins};
use container::Container;
use languages::Language;

pub struct Draft {
    pub text: String,
    /// What it found, such as `Python`.
    pub found: Vec<String>,
    /// Commands that the user must run before a turn can.
    pub to_run: Vec<String>,
}

fn value(value: impl Into<toml::Value>) -> String {
    value.into().to_string()
}

pub fn draft(state: &State, dir: &Path, agent: Option<&str>) -> Result<Draft> {
    let pins = pins::load(state)?;
    let is_pinned = |name: &str| Name::parse(name).is_ok_and(|name| pins.contains_key(&name));
    let agent = match agent {
        Some(name) => agents::named(state, name)?.name,
        None => ["claude"]
            .into_iter()
            .chain(Agent::names())
            .find(|name| is_pinned(name))
            .unwrap_or("claude")
            .into(),
    };
    let languages = languages::found_in(dir);
    let container = container::found_in(state, dir)?;
    let mut draft = Draft {
        text: format!(
            "# What a turn of this project is granted. After each edit, run `agentnode policy trust`.\n\
            version = 1\nagent = {}\n\n[workspace]\ndir = \".\"\n",
            value(agent.as_str())
        ),
        found: languages
            .iter()
            .map(|language| language.name.into())
            .collect(),
        to_run: Vec::new(),
    };
    if !agents::is_own(state, &agent) && !is_pinned(&agent) {
        draft
            .to_run
            .push(format!("agentnode sandbox build {agent}"));
    }
    draft.add_environment(container, &languages, is_pinned);
    draft.add_setup(&languages);
    draft.text += "\n[network]\n# The hosts that the agent may reach, and the ports of its that you may open.\n";
    draft.text += &format!(
        "allow = {}\n# publish = [8000]\n",
        value(presets_of(&languages))
    );
    draft.text += "\n# A service is reached by its name, as in db:5432.\n# [services.db]\n# image = \"postgres\"\n# port = 5432\n\
        # env = { POSTGRES_PASSWORD = \"dev\" }\n# writable = [\"/var/lib/postgresql\", \"/run/postgresql\"]\n";
    Ok(draft)
}

fn presets_of(languages: &[Language]) -> Vec<&'static str> {
    languages.iter().map(|language| language.preset).collect()
}

impl Draft {
    fn add_environment(
        &mut self,
        container: Option<Container>,
        languages: &[Language],
        is_pinned: impl Fn(&str) -> bool,
    ) {
        let heading =
            "\n# The image, which is built once. A turn itself can't install system packages.\n";
        if let Some(container) = container {
            self.found.push(container.origin);
            self.to_run.extend(container.to_pull);
            self.text += &format!("{heading}[environment]\n");
            for (key, text) in container.keys {
                self.text += &format!("{key} = {}\n", value(text));
            }
            self.text += &format!(
                "allow = {}\n",
                value([&["@apt"], &presets_of(languages)[..]].concat())
            );
            return;
        }
        let mut lacking: Vec<_> = languages
            .iter()
            .filter(|language| !language.packages.is_empty())
            .collect();
        if lacking.is_empty() {
            self.text += &format!("{heading}# [environment]\n# packages = [\"libpq-dev\"]\n");
            return;
        }
        self.text += &format!("{heading}[environment]\n");
        let image = lacking[0].image;
        // Python comes with our own base, and may not with another.
        if is_pinned(image) && languages.len() == 1 {
            self.text += &format!("base = {}\n", value(image));
            lacking.clear();
        } else {
            self.text += &format!(
                "# Debian's may be too old. For a newer one: `agentnode sandbox pull {image} --as {image}`, and `base = \"{image}\"`.\n"
            );
        }
        let packages: Vec<_> = lacking
            .iter()
            .flat_map(|language| language.packages)
            .copied()
            .collect();
        self.text += &format!("packages = {}\n", value(packages));
    }

    fn add_setup(&mut self, languages: &[Language]) {
        if languages.is_empty() {
            self.text += "\n# A step that installs the dependencies before the turn. Its result is cached.\n# [setup]\n# run = \"make deps\"\n";
            return;
        }
        let all = |part: fn(&Language) -> &Vec<String>| {
            languages.iter().flat_map(part).cloned().collect::<Vec<_>>()
        };
        self.text += &format!(
            "\n# Installs the dependencies before the turn, and again when one of `files` changes.\n[setup]\n\
            run = {}\nfiles = {}\nwhole_workspace = true\nallow = {}\n",
            value(all(|language| &language.steps).join("\n") + "\n"),
            value(all(|language| &language.files)),
            value(presets_of(languages)),
        );
        let path: Vec<_> = languages
            .iter()
            .filter_map(|language| language.path)
            .collect();
        if !path.is_empty() {
            self.text += &format!("path = {}\n", value(path));
        }
    }
}
