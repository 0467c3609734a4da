//! The guest: the container's first process, and the far end of the wire.
//!
//! It shares a uid with the command, so it decides nothing. The threads that it can't do without
//! are started before the command, so a command that uses up the process limit can't starve it.
//! Start reading at `supervisor/`. The system calls that need `unsafe` are in `sys.rs`.
#![cfg(target_os = "linux")]

mod channel;
mod command;
mod commands;
mod dialler;
mod disk;
mod dns;
mod errands;
mod files;
mod filter;
mod freezer;
mod inherited;
mod listing;
mod pod;
mod probe;
mod processes;
mod query;
mod supervisor;
mod surroundings;
mod sys;
mod warm;
mod watcher;

#[path = "../wire"]
mod wire {
    pub mod codec;
    pub mod errand;
    pub mod etc;
    pub mod files;
    pub mod frame;
    pub mod message;
    pub mod pod;
    pub mod window;
}

use std::process::ExitCode;

fn main() -> ExitCode {
    let words: Vec<_> = std::env::args().skip(1).collect();
    let time = |seconds: &str| std::time::Duration::from_secs(seconds.parse().unwrap_or_default());
    let result = match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [wire::errand::ERRAND, ref words @ ..] => return errands::run(words),
        ["probe"] => probe::report(),
        ["nothing"] => Ok(()),
        ["has", program] => command::find_on_path(program).map(drop),
        ["prepare", network, ref writable @ ..] => pod::prepare::run(network == "seal", writable),
        ["pod", seconds] => pod::supervise(time(seconds)),
        ["hold"] => pod::hold(),
        ["relay"] => pod::relay(),
        ["relay-again"] => pod::relay_again(),
        ["fill"] => {
            pod::standard_streams().and_then(|[input, output]| files::serve_on(input, output))
        }
        ["canary", seconds] => pod::canary::listen(time(seconds)),
        ["reach", address, wanted] => pod::canary::reach(address, wanted),
        ref role => pod::standard_streams()
            .and_then(|[input, output]| supervisor::run(input, output, role == ["spare"]))
            .map(drop),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}
