//! Finds the paths in a call's input that mean nothing in its turn. A tool that scans an empty
//! directory reports success, and a file that it writes is lost, so neither would be noticed.

use std::path::{Component, Path, PathBuf};

use crate::json::Json;
use crate::policy::Policy;
use crate::wire::message::{HOME, WORKSPACE};

const MOST_EXAMINED: usize = 1000;
const MOST_WARNINGS: usize = 10;
const LONGEST_PATH: usize = 4096;
/// Words in an argument's name that show it to be a path, and a path to be written.
const PATH_WORDS: &str =
    "path paths file files filename filepath dir directory folder root repo src source target";
const OUTPUT_WORDS: &str = "out output outfile outdir dest destination save";

pub struct Argument {
    name: String,
    value: String,
}

/// The first strings of the input that could be paths, each under the name of its innermost field.
pub fn arguments_of(input: &Json) -> Vec<Argument> {
    let mut found = Vec::new();
    collect("", input, &mut found);
    found
}

fn collect(name: &str, value: &Json, found: &mut Vec<Argument>) {
    match value {
        _ if found.len() >= MOST_EXAMINED => {}
        Json::Text(text) => found.extend(Argument::new(name, text)),
        Json::List(items) => {
            for item in items {
                collect(name, item, found);
            }
        }
        Json::Object(fields) => {
            for (name, field) in fields {
                collect(name, field, found);
            }
        }
        _ => {}
    }
}

/// It looks at the host's files, so what it returns is for the user alone.
pub fn warnings(arguments: &[Argument], policy: &Policy, is_for_python: bool) -> Vec<String> {
    arguments
        .iter()
        .filter_map(|argument| argument.warning(policy, is_for_python))
        .take(MOST_WARNINGS)
        .collect()
}

impl Argument {
    /// `None` if it can't be a path.
    pub(super) fn new(name: &str, value: &str) -> Option<Self> {
        let could_be = (1..=LONGEST_PATH).contains(&value.len()) && !value.contains(['\n', '\0']);
        could_be.then(|| Self {
            name: name.chars().take(100).collect(),
            value: value.into(),
        })
    }

    pub(super) fn is_named_as_path(&self) -> bool {
        self.is_named_with(PATH_WORDS)
    }

    fn warning(&self, policy: &Policy, is_for_python: bool) -> Option<String> {
        let Self { name, value } = self;
        let inside = self.inside();
        let overlaps =
            |granted: &str| inside.starts_with(granted) || Path::new(granted).starts_with(&inside);
        let in_workspace = policy.workspace.is_some() && inside.starts_with(WORKSPACE);
        let comes_in = in_workspace
            || policy
                .copying
                .files
                .iter()
                .any(|file| overlaps(&file.inside));
        let comes_out = (in_workspace && !policy.read_only)
            || policy
                .copying
                .outputs
                .iter()
                .any(|file| overlaps(&file.inside));
        // A path of the host can't be kept as it is, so the input must change too.
        let (place, advice) = match inside.strip_prefix(WORKSPACE) {
            Ok(_) => (value.as_str(), String::new()),
            Err(_) => {
                let file_name = inside
                    .file_name()
                    .and_then(|name| name.to_str())
                    .unwrap_or(".");
                (file_name, format!(", and give it `{file_name}`"))
            }
        };
        let on_host = value
            .strip_prefix(&format!("{WORKSPACE}/"))
            .unwrap_or(value);
        let fix = |option: String| {
            if is_for_python {
                "give it to `run_tool` as a `pathlib.Path`, or give `AgentNodeRuntime` `share_files=True`".into()
            } else {
                format!("add `{option}`{advice}")
            }
        };

        if self.is_output() {
            let fix = fix(format!("--output {place}:{on_host}"));
            return (!comes_out).then(|| {
                format!("`{name}` names `{value}`, which won't come back from its turn; {fix}")
            });
        }
        let is_path =
            self.is_named_with(PATH_WORDS) || (value.contains(['.', '/']) && value != "/");
        if is_path && !comes_in && !comes_out && exists_on_host(on_host) {
            let fix = fix(format!("--file {on_host}:{place}"));
            return Some(format!(
                "`{name}` names `{value}`, which its turn won't see; {fix}"
            ));
        }
        None
    }

    /// Where a program in the turn would look for it.
    fn inside(&self) -> PathBuf {
        let given = match self.value.strip_prefix("~/") {
            Some(rest) => Path::new(HOME).join(rest),
            None => Path::new(WORKSPACE).join(&self.value),
        };
        let mut inside = PathBuf::new();
        for part in given.components() {
            match part {
                Component::ParentDir => _ = inside.pop(),
                _ => inside.push(part),
            }
        }
        inside
    }

    /// `output_path` and `"output": "a.pdf"` are, and `"output_format": "pdf"` is not.
    pub(super) fn is_output(&self) -> bool {
        let has_extension =
            Path::new(&self.value).extension().is_some() && !self.value.contains(' ');
        let is_path =
            self.is_named_with(PATH_WORDS) || self.is_named_with("outfile outdir") || has_extension;
        self.is_named_with(OUTPUT_WORDS) && is_path && !self.value.contains("://")
    }

    fn is_named_with(&self, words: &str) -> bool {
        let mut spaced = String::new();
        for letter in self.name.chars() {
            if !letter.is_ascii_lowercase() {
                spaced.push(' ');
            }
            if letter.is_ascii_alphabetic() {
                spaced.push(letter.to_ascii_lowercase());
            }
        }
        spaced
            .split_whitespace()
            .any(|part| words.split(' ').any(|word| word == part))
    }
}

fn exists_on_host(path: &str) -> bool {
    match path.strip_prefix("~/").zip(std::env::home_dir()) {
        Some((rest, home)) => home.join(rest).exists(),
        None => Path::new(path).exists(),
    }
}
