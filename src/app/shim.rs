//! A turn that takes an agent's place behind its SDK.

use std::ffi::OsString;
use std::path::Path;

use crate::policy::{Agent, FileIn};

/// For a shim: its caller names host files in the agent's options, so each gets a copy, and the option its path.
pub fn files_named_in(agent: &Agent, arguments: &mut [OsString]) -> Vec<FileIn> {
    let (mut files, mut is_value) = (Vec::new(), false);
    let takes_file = |word: &str| agent.shim.file_options.iter().any(|option| option == word);
    for argument in arguments {
        let word = argument.to_string_lossy().into_owned();
        let joined = word
            .split_once('=')
            .filter(|(option, _)| takes_file(option));
        let (before, value) = joined.map_or((String::new(), word.as_str()), |(option, value)| {
            (format!("{option}="), value)
        });
        if (is_value || joined.is_some()) && Path::new(value).exists() {
            let inside = format!(
                "/tmp/shim/{}/{}",
                files.len(),
                Path::new(value)
                    .file_name()
                    .unwrap_or_default()
                    .to_string_lossy()
            );
            *argument = format!("{before}{inside}").into();
            files.push(FileIn {
                on_host: value.into(),
                inside,
            });
        }
        is_value = takes_file(&word);
    }
    files
}
