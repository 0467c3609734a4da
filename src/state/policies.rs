//! Finds policies: built in, saved in the state directory, or named by path. A project's own is read only once it is
//! trusted (`app/project.rs`).

use std::path::{Path, PathBuf};

use super::{State, files};
use crate::error::{Code, Context, Error, Result};
use crate::policy::Ceiling;
use crate::policy::{self, Layer, Name};
use crate::text;

const PROFILES: &str = "policies";
const CEILING: &str = "policy.toml";
const MAX_EXTENDS: usize = 16;

/// A policy with all that it extends beneath it.
pub fn load(state: &State, reference: &str) -> Result<Layer> {
    Ok(load_with_text(state, reference.as_ref())?.0)
}

/// Also returns the text that was read: the policy's own, and then that of each that it extends.
pub fn load_with_text(state: &State, reference: &Path) -> Result<(Layer, Vec<String>)> {
    let (layers, texts): (Vec<_>, _) = chain(state, reference.into())?.into_iter().unzip();
    Ok((
        layers.into_iter().rfold(Layer::default(), Layer::stack),
        texts,
    ))
}

pub fn ceiling_path(state: &State) -> PathBuf {
    state.root().join(CEILING)
}

pub fn ceiling(state: &State) -> Result<Ceiling> {
    let path = ceiling_path(state);
    // A link to nowhere is a ceiling that can't be read, not the lack of one.
    if path
        .symlink_metadata()
        .is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound)
    {
        return Ok(Ceiling::new(None));
    }
    let mut ceiling = load_with_text(state, &path)?.0;
    // It would move with the current directory, and so bound nothing.
    if ceiling
        .workspace
        .dir
        .as_ref()
        .is_some_and(|dir| dir.is_relative())
    {
        let cause = format!(
            "the ceiling {} has a relative workspace `dir`",
            path.display()
        );
        return Err(Error::new(Code::PolicyInvalid, cause).fix("write the whole path, from `/`"));
    }
    if let Some(dir) = &mut ceiling.workspace.dir
        && let Ok(real) = dir.canonicalize()
    {
        *dir = real;
    }
    Ok(Ceiling::new(Some(ceiling)))
}

/// The user's own policies.
pub fn profile_names(state: &State) -> Vec<String> {
    let files = files::names_in(&state.root().join(PROFILES));
    let mut names: Vec<_> = files
        .iter()
        .filter_map(|file| file.as_str().strip_suffix(".toml"))
        .map(String::from)
        .collect();
    names.sort();
    names
}

/// Never replaces one.
pub fn save(state: &State, name: &str, source: &str) -> Result<PathBuf> {
    let path = state
        .dir(PROFILES)?
        .join(format!("{}.toml", Name::parse(name)?));
    if path.exists()
        || policy::built_in(&name.to_ascii_lowercase()).is_some()
        || name.to_ascii_lowercase().ends_with(".toml")
    {
        return Err(Error::usage(
            format!("`{name}` is taken, or would be read as a file's name"),
            "choose another name",
        ));
    }
    files::create_atomically(&path, source.as_bytes()).context(Code::StateFailed, || {
        format!("cannot write `{}`", path.display())
    })?;
    Ok(path)
}

/// The named policy first, then each that it extends.
fn chain(state: &State, first: PathBuf) -> Result<Vec<(Layer, String)>> {
    let mut layers = Vec::new();
    let mut origins = Vec::new();
    let mut seen = std::collections::HashSet::new();
    let mut next = Some((first, PathBuf::new()));
    while let Some((reference, dir)) = next {
        let (source, path) =
            read(state, &reference, &dir).map_err(|error| match origins.last() {
                Some(child) => Error {
                    message: format!("{child} extends another policy, but {error}"),
                    ..error
                },
                None => error,
            })?;
        let origin = path.as_deref().unwrap_or(&reference).display().to_string();
        let identity = path
            .as_ref()
            .and_then(|path| path.canonicalize().ok())
            .unwrap_or(reference);
        if !seen.insert(identity) || origins.len() > MAX_EXTENDS {
            let cause = format!(
                "{} extends itself, or more than {MAX_EXTENDS} policies in a row",
                origins[0]
            );
            return Err(Error::new(Code::PolicyInvalid, cause).fix(format!(
                "remove an `extends`, such as the one that leads to {origin}"
            )));
        }
        let layer = parse_with_agent(state, &source, &origin)?;
        let dir = path
            .as_deref()
            .and_then(Path::parent)
            .map(PathBuf::from)
            .unwrap_or_default();
        next = layer
            .extends
            .as_ref()
            .map(|parent| (parent.trim().into(), dir));
        layers.push((layer, source));
        origins.push(origin);
    }
    Ok(layers)
}

fn parse_with_agent(state: &State, source: &str, origin: &str) -> Result<Layer> {
    let mut layer = policy::parse(source, origin)?;
    if let Err(error) = super::agents::resolve(state, &mut layer) {
        let index = source
            .lines()
            .position(|line| line.trim_start().starts_with("agent"));
        let line = index.unwrap_or(0) + 1;
        return Err(Error {
            code: Code::PolicyInvalid,
            message: format!("{origin}, line {line}: {error}"),
            ..error
        });
    }
    Ok(layer)
}

/// The text, and the path unless it is built in.
fn read(state: &State, reference: &Path, dir: &Path) -> Result<(String, Option<PathBuf>)> {
    let typed = reference.to_string_lossy();
    let missing = |cause: String, fix: String| Error::new(Code::PolicyInvalid, cause).fix(fix);
    if typed.contains('/') || typed.to_ascii_lowercase().ends_with(".toml") {
        let path = dir.join(reference);
        let source = files::read_text(&path)?.ok_or_else(|| {
            missing(
                format!("there is no file `{}`", path.display()),
                "check the path".into(),
            )
        })?;
        return Ok((source, Some(path)));
    }
    let name = Name::parse(&typed).map_err(|error| Error {
        code: Code::PolicyInvalid,
        ..error
    })?;
    let path = state.root().join(PROFILES).join(format!("{name}.toml"));
    match (
        policy::built_in(&typed.to_ascii_lowercase()),
        files::read_text(&path)?,
    ) {
        (Some(source), None) => Ok((source.into(), None)),
        (None, Some(source)) => Ok((source, Some(path))),
        (Some(_), Some(_)) => Err(missing(
            format!("`{}` has the name of a built-in policy", path.display()),
            "rename it".into(),
        )),
        (None, None) => {
            let profiles = profile_names(state);
            let known = profiles
                .iter()
                .map(String::as_str)
                .chain(policy::built_in_names().map(|name| name as &str));
            Err(missing(
                format!("there is no policy `{typed}`"),
                format!(
                    "{} (a file's name has a `/` or ends in `.toml`)",
                    text::suggest(&typed, known)
                ),
            ))
        }
    }
}
