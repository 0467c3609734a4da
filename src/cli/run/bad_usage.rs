//! A turn whose options can't be read is a refused turn, and is recorded as one.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use super::event_file::EventFile;
use crate::app;
use crate::cli::startup;
use crate::error::Error;
use crate::turn::{Io, OUR_FAILURE, Recording};

/// Returns the exit status.
pub async fn record_bad_usage() -> u8 {
    let Ok(runner) = startup::open_runner() else {
        return OUR_FAILURE;
    };
    let words: Vec<_> = std::env::args_os()
        .take_while(|word| word != "--")
        .collect();
    let mut recording = Recording {
        receipt_copy: path_after("--receipt", &words),
        ..Recording::default()
    };
    let file = path_after("--events", &words).and_then(|path| EventFile::open(&path).ok());
    if let Some(file) = &file {
        recording.events = file.listen(recording.events);
    }
    let refusal = Error::usage("bad usage", "see --help");
    app::run::run(&runner, recording, Err(refusal), Io::default()).await;
    if let Some(file) = file {
        let _ = file.finish();
    }
    OUR_FAILURE
}

fn path_after(option: &str, words: &[OsString]) -> Option<PathBuf> {
    let prefix = format!("{option}=");
    let joined = words
        .iter()
        .find_map(|word| word.as_bytes().strip_prefix(prefix.as_bytes()));
    let apart = words
        .windows(2)
        .find(|pair| pair[0] == option)
        .map(|pair| pair[1].as_bytes());
    let value = joined.or(apart).filter(|value| !value.starts_with(b"-"))?;
    Some(OsStr::from_bytes(value).into())
}
