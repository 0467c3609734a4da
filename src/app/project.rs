//! A project's own `agentnode.toml`. A cloned repository could supply one, so it counts only while its text, and
//! that of all that it extends, is what the user approved.

use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use super::naming;
use crate::error::{Code, Context, Error, Result};
use crate::policy::{Layer, Text};
use crate::state::{State, policies, trusted};

pub const FILE: &str = "agentnode.toml";

/// In the current directory or the nearest above it, up to the top of its repository.
pub fn find() -> Option<PathBuf> {
    let here = naming::here().ok()?;
    let home = std::env::home_dir();
    for dir in here
        .ancestors()
        .take_while(|dir| Some(*dir) != home.as_deref())
    {
        if dir.join(FILE).symlink_metadata().is_ok() {
            return Some(dir.join(FILE));
        }
        if dir.join(".git").exists() {
            break;
        }
    }
    None
}

fn hash_of(texts: &[String]) -> String {
    hex::encode(Sha256::digest(serde_json::json!(texts).to_string()))
}

/// The default for a turn that starts here. `tell` hears of a file that is passed over.
pub fn default_policy(state: &State, tell: fn(&str)) -> Result<Option<Layer>> {
    let Some(path) = find() else {
        return Ok(None);
    };
    let Some(approved) = trusted::hash_of(state, &path)? else {
        tell(&format!(
            "{} is not used, as you haven't approved it; read it, and run `agentnode policy trust`",
            path.display()
        ));
        return Ok(None);
    };
    let (mut layer, texts) = policies::load_with_text(state, &path)?;
    // Passing it over would drop its denials and limits too, which the user has come to count on.
    if hash_of(&texts) != approved {
        let cause = format!(
            "{}, or a policy that it extends, has changed since you approved it",
            path.display()
        );
        return Err(Error::new(Code::PolicyInvalid, cause).fix("read it, and run `agentnode policy trust`; or name another with `--policy`, such as `sealed`"));
    }
    let project = path.parent().unwrap_or(&path);
    let workspace = &mut layer.workspace;
    if workspace.enabled.unwrap_or(layer.agent.is_some()) {
        let top: PathBuf = project
            .join(workspace.dir.take().unwrap_or_default())
            .components()
            .collect();
        if let Ok(inside) = naming::here()?.strip_prefix(&top)
            && let Some(inside) = inside.to_str().filter(|inside| !inside.is_empty())
        {
            workspace.workdir = Text::parse(inside).ok();
        }
        workspace.dir = Some(top);
    }
    Ok(Some(layer))
}

/// The file that was typed, or else this directory's. Its directory is a real path.
pub fn named(typed: Option<&Path>) -> Result<PathBuf> {
    let Some(typed) = typed else {
        return find().ok_or_else(|| {
            Error::new(
                Code::PolicyInvalid,
                format!("there is no {FILE} here, or above"),
            )
            .fix("write one with `agentnode init`")
        });
    };
    let dir = match typed.file_name() {
        _ if typed.is_dir() => typed,
        Some(name) if name == FILE => typed.parent().unwrap_or(typed),
        _ => {
            return Err(Error::usage(
                format!("only a file named {FILE} is a project's default"),
                "any other policy needs no approval: name it with `--policy`",
            ));
        }
    };
    let real = Path::new(".")
        .join(dir)
        .canonicalize()
        .context(Code::PolicyInvalid, || {
            format!("cannot find `{}`", typed.display())
        })?;
    Ok(real.join(FILE))
}

/// Returns the text that was approved.
pub fn trust(state: &State, path: &Path) -> Result<Vec<String>> {
    let (_, texts) = policies::load_with_text(state, path)?;
    trusted::set(state, path, Some(hash_of(&texts)))?;
    Ok(texts)
}
