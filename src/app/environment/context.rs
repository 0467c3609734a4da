//! The files that a build may see: those that its steps name, of those that a turn would be sent.

use std::fs::File;
use std::io::{self, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use globset::{GlobBuilder, GlobMatcher};
use ignore::gitignore::{Gitignore, GitignoreBuilder};

use super::recipe::{Recipe, in_workspace};
use super::steps::{Action, Copy};
use crate::error::{Code, Context, Result};
use crate::policy::Policy;
use crate::state::{State, files};
use crate::workspace::Selection;
use crate::workspace::transfer::Packer;

pub struct Packed {
    pub bundle: Arc<BuildContext>,
    pub sha256: String,
}

/// Its names start at the top of the workspace.
pub struct BuildContext {
    pub files: File,
    dir: PathBuf,
    /// By `.dockerignore`.
    ignored: Vec<(GlobMatcher, bool)>,
}

/// One source of a `COPY`.
pub struct SourceGlob(Option<GlobMatcher>);

/// How a file comes to be copied.
pub enum Match<'a> {
    Itself,
    /// By its path in a directory that matches.
    Beneath(&'a Path),
}

fn glob(pattern: &str) -> io::Result<GlobMatcher> {
    let glob = GlobBuilder::new(&pattern.replace('{', "\\{").replace('}', "\\}"))
        .literal_separator(true)
        .build();
    Ok(glob.map_err(io::Error::other)?.compile_matcher())
}

/// Without `.` and the outer slashes.
pub fn plain(path: &str) -> String {
    path.split('/')
        .filter(|part| !["", "."].contains(part))
        .collect::<Vec<_>>()
        .join("/")
}

impl SourceGlob {
    pub fn new(source: &str) -> io::Result<Self> {
        let source = plain(source);
        Ok(Self(if source.is_empty() {
            None
        } else {
            Some(glob(&source)?)
        }))
    }

    pub fn matches<'a>(&self, path: &'a Path) -> Option<Match<'a>> {
        let Some(glob) = &self.0 else {
            return Some(Match::Beneath(path));
        };
        let top = path
            .ancestors()
            .filter(|top| !top.as_os_str().is_empty() && glob.is_match(top))
            .last()?;
        Some(if top == path {
            Match::Itself
        } else {
            Match::Beneath(path.strip_prefix(top).ok()?)
        })
    }
}

impl BuildContext {
    /// With all of this bundle's files.
    pub fn of_bundle(files: File) -> Self {
        Self {
            files,
            dir: PathBuf::new(),
            ignored: Vec::new(),
        }
    }

    /// A file's name for `COPY`, if that can see it.
    pub fn name_of<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        let name = path.strip_prefix(&self.dir).ok()?;
        let last_rule = self
            .ignored
            .iter()
            .rfind(|(rule, _)| name.ancestors().any(|top| rule.is_match(top)));
        last_rule
            .is_none_or(|(_, is_exception)| *is_exception)
            .then_some(name)
    }
}

/// For the policy's `files`.
pub fn patterns(globs: &[String]) -> io::Result<Gitignore> {
    let mut builder = GitignoreBuilder::new("");
    for glob in globs {
        builder.add_line(None, glob).map_err(io::Error::other)?;
    }
    builder.build().map_err(io::Error::other)
}

pub fn pack(state: &State, policy: &Policy, recipe: &Recipe) -> Result<Packed> {
    let step = || "cannot give the build its files";
    let mut sources = Vec::new();
    let mut own = Vec::new();
    for step in recipe.steps() {
        match &step.action {
            Action::Copy(Copy {
                from: None,
                sources: named,
                ..
            }) => sources.extend(named),
            Action::CopyMatching(globs) => own.extend(globs.iter().cloned()),
            _ => {}
        }
    }
    let mut packer =
        Packer::new(state.root(), policy.limits.disk_bytes).context(Code::StateFailed, step)?;
    let mut context = BuildContext {
        files: tempfile::tempfile_in(state.root()).context(Code::StateFailed, step)?,
        dir: plain(&recipe.context).into(),
        ignored: Vec::new(),
    };
    if !sources.is_empty() || !own.is_empty() {
        let rules = files::read_text(&in_workspace(
            policy,
            &format!("{}/.dockerignore", recipe.context),
        )?)?;
        context.ignored = ignore_rules(&rules.unwrap_or_default())
            .context(Code::BuildFailed, || "cannot read .dockerignore")?;
        let sources: io::Result<Vec<_>> = sources
            .into_iter()
            .map(|source| SourceGlob::new(source))
            .collect();
        let sources = sources.context(Code::BuildFailed, step)?;
        let own = patterns(&own).context(Code::BuildFailed, step)?;
        let is_named = |path: &Path| {
            let is_copied = context
                .name_of(path)
                .is_some_and(|name| sources.iter().any(|source| source.matches(name).is_some()));
            is_copied || own.matched_path_or_any_parents(path, false).is_ignore()
        };
        if let Some(selection) = Selection::of(policy, state)? {
            packer
                .add_chosen(&selection, is_named)
                .context(Code::WorkspaceInvalid, step)?;
        }
    }
    context.files = packer.finish().context(Code::StateFailed, step)?;
    context.files.rewind().context(Code::StateFailed, step)?;
    let sha256 = files::sha256_of(&mut context.files).context(Code::StateFailed, step)?;
    Ok(Packed {
        bundle: Arc::new(context),
        sha256,
    })
}

/// Each with whether it is an exception. Unlike git's, every pattern starts at the top.
fn ignore_rules(text: &str) -> io::Result<Vec<(GlobMatcher, bool)>> {
    let mut rules = Vec::new();
    for line in text
        .lines()
        .map(str::trim)
        .filter(|line| !line.starts_with('#'))
    {
        let pattern = plain(line.trim_start_matches('!').trim());
        if !pattern.is_empty() {
            rules.push((glob(&pattern)?, line.starts_with('!')));
        }
    }
    Ok(rules)
}
