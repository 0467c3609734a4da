//! The files that a Python program names in a tool's arguments. The SDK's tools could open any; ours get a copy
//! of these alone.
//!
//! A path object is the program's own word, wherever it leads. A string may be a model's, so it counts only for
//! a plain file beneath the current directory.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::unseen::Argument;
use crate::error::{Code, Context, Result};
use crate::json::Json;
use crate::policy::{FileIn, FileOut, Layer, Text};
use crate::state::secret_files::is_likely_secret;
use crate::wire::message::WORKSPACE;
use crate::workspace;

/// Further ones stay outside.
const MAX_FILES: usize = 1000;

/// Which of the input's strings may name a file.
#[derive(Deserialize)]
pub struct Naming {
    /// Those that were path objects.
    paths: Vec<String>,
    /// Whether the others may too.
    by_strings: bool,
}

#[derive(Default)]
pub struct Shared {
    files: Vec<FileIn>,
    outputs: Vec<FileOut>,
    /// What the tool was given, and what the program had written.
    renamed: Vec<(String, String)>,
}

impl Shared {
    /// It changes a name that would mean nothing in the turn.
    pub fn named_in(input: &mut Json, naming: &Naming) -> Result<Self> {
        let here = Path::new(".").canonicalize().context(
            Code::WorkspaceInvalid,
            || "cannot find the current directory",
        )?;
        let mut shared = Self::default();
        for_each_string("", input, &mut |name, value| {
            if let Some(argument) = Argument::new(name, value)
                && shared.files.len() + shared.outputs.len() < MAX_FILES
            {
                shared.consider(&argument, value, naming, &here);
            }
        });
        Ok(shared)
    }

    fn consider(&mut self, argument: &Argument, value: &mut String, naming: &Naming, here: &Path) {
        let is_output = argument.is_output();
        let Some(real) = real_path(Path::new(value), is_output) else {
            return;
        };
        let is_granted = naming.paths.contains(value)
            || (naming.by_strings
                && (is_output || argument.is_named_as_path())
                && is_plain_file(&real, here, is_output));
        if !is_granted {
            return;
        }
        let file_name = real.file_name().unwrap_or_default().to_string_lossy();
        let inside = if *value == file_name {
            format!("{WORKSPACE}/{value}")
        } else {
            // A directory for an output can't be made beforehand.
            let between = if is_output { '-' } else { '/' };
            let inside = format!("/tmp/given{}{between}{file_name}", self.renamed.len() + 1);
            let written = std::mem::replace(value, inside.clone());
            self.renamed.push((inside.clone(), written));
            inside
        };
        let on_host = real.to_string_lossy().into();
        if is_output {
            self.outputs.push(FileOut { inside, on_host });
        } else {
            self.files.push(FileIn { on_host, inside });
        }
    }

    pub fn grant_in(&self, options: &mut Layer) {
        options.workspace.files = Some(self.files.iter().cloned().map(Text).collect());
        options.workspace.outputs = Some(self.outputs.iter().cloned().map(Text).collect());
    }

    /// A tool often answers with the path that it wrote.
    pub fn restore_names(&self, result: &mut Json) {
        for_each_string("", result, &mut |_, value| {
            for (given, written) in &self.renamed {
                if let Some(rest) = value.strip_prefix(given)
                    && (rest.is_empty() || rest.starts_with('/'))
                {
                    *value = format!("{written}{rest}");
                    return;
                }
            }
        });
    }
}

/// Each comes with the name of its innermost field.
fn for_each_string(name: &str, json: &mut Json, visit: &mut impl FnMut(&str, &mut String)) {
    match json {
        Json::Text(text) => visit(name, text),
        Json::List(items) => {
            for item in items {
                for_each_string(name, item, visit);
            }
        }
        Json::Object(fields) => {
            for (name, field) in fields {
                for_each_string(name, field, visit);
            }
        }
        _ => {}
    }
}

/// Through every link. Of an output, only the directory need exist.
fn real_path(path: &Path, is_output: bool) -> Option<PathBuf> {
    if !is_output || path.symlink_metadata().is_ok() {
        return path.canonicalize().ok();
    }
    let whole = std::path::absolute(path).ok()?;
    Some(
        whole
            .parent()?
            .canonicalize()
            .ok()?
            .join(whole.file_name()?),
    )
}

/// Beneath `here`, and neither hidden, nor a likely secret, nor an output that this machine would run or obey.
fn is_plain_file(real: &Path, here: &Path, is_output: bool) -> bool {
    let Ok(relative) = real.strip_prefix(here) else {
        return false;
    };
    let is_hidden = |part: &OsStr| part.as_bytes().starts_with(b".");
    if here.parent().is_none() || relative.iter().any(is_hidden) || is_likely_secret(real) {
        return false;
    }
    if !is_output {
        return real.is_file();
    }
    real.extension().is_some() && !real.is_dir() && !workspace::is_sensitive(here, relative)
}
