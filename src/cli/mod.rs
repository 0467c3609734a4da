//! The command line: it reads a request, calls `app`, and renders the answer.
//!
//! It trusts its arguments, which are the user's. What it prints may quote an agent, so its words
//! go through `console.rs`, which escapes them. Start reading at `arguments.rs`, which lists the
//! commands, and then at `dispatch.rs`.

mod approvals;
mod arguments;
mod audit;
mod auth;
mod background;
mod batch;
mod chooser;
mod config;
mod console;
mod dispatch;
mod exec;
mod grants;
mod help;
mod init;
mod link;
mod live;
mod logs;
#[cfg(feature = "packages")]
mod packages;
mod policy;
mod progress;
mod prompter;
mod ps;
mod receipt;
#[cfg(all(test, feature = "kubernetes", feature = "packages", feature = "serve"))]
mod reference;
mod review;
mod run;
mod sandbox;
#[cfg(feature = "serve")]
mod serve;
mod shim;
mod show;
mod signals;
mod spend;
mod startup;
mod summary;
mod trigger;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::FromArgMatches;

use crate::error::{Code, Result};
use crate::turn::OUR_FAILURE;
use arguments::Arguments;

const FAILED: u8 = 1;
const BAD_USAGE: u8 = 2;
const INTERRUPTED: u8 = 130;

/// Runs the `agentnode` command with this process's arguments and standard streams.
pub fn main() -> ExitCode {
    let runtime = match tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
    {
        Ok(runtime) => runtime,
        Err(error) => {
            console::say(&format!("cannot start: {error}"));
            return OUR_FAILURE.into();
        }
    };
    let status = runtime.block_on(async {
        match parse(command_line()) {
            Ok(arguments) => Box::pin(dispatch::dispatch(arguments)).await,
            Err(error) => explain_usage(&error).await,
        }
    });
    // A thread may still be waiting on stdin.
    runtime.shutdown_background();
    if status == INTERRUPTED {
        signals::raise_interrupt_again();
    }
    status.into()
}

fn parse(words: Vec<OsString>) -> Result<Arguments, clap::Error> {
    Arguments::from_arg_matches(&help::command().try_get_matches_from(words)?)
}

/// The place of the command's name, if that is `name`.
fn place_of(name: &str, words: &[OsString]) -> Option<usize> {
    // The first word that is neither a global option nor its value.
    let command = (1..words.len()).find(|place| {
        !words[*place].as_encoded_bytes().starts_with(b"-") && words[place - 1] != "--engine"
    });
    command.filter(|place| words[*place] == name)
}

fn command_line() -> Vec<OsString> {
    let mut words: Vec<_> = std::env::args_os().collect();
    if let Some(place) = place_of("run", &words) {
        let options = words.split_off(place + 1);
        words.extend(run::mark_dashed_text(options));
    }
    words
}

/// Reports the error, if there is one.
fn exit_status(done: Result<u8>) -> u8 {
    let error = match done {
        Ok(status) => return status,
        Err(error) => error,
    };
    console::report(&error);
    match error.code {
        Code::Usage => BAD_USAGE,
        Code::Interrupted => INTERRUPTED,
        _ => FAILED,
    }
}

async fn explain_usage(error: &clap::Error) -> u8 {
    let _ = error.print();
    if !error.use_stderr() {
        return 0;
    }
    let mut options = std::env::args_os().take_while(|word| word != "--");
    let is_for_package = options.any(|word| word.as_encoded_bytes().starts_with(b"--input"));
    if place_of("run", &command_line()).is_some() && !is_for_package {
        run::record_bad_usage().await
    } else if place_of("exec", &command_line()).is_some() {
        OUR_FAILURE
    } else {
        BAD_USAGE
    }
}
