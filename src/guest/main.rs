//! The guest: the container's first process, and the far end of the wire.
//!
//! It shares a uid with the command, so it decides nothing. It has a fixed set of threads, all
//! started before the command, so a command that uses up the process limit can't starve it.
#![cfg(target_os = "linux")]

mod channel;
mod command;
mod disk;
mod dns;
mod files;
mod probe;
mod supervisor;
mod surroundings;
mod sys;
mod warm;

#[path = "../wire"]
mod wire {
    pub mod codec;
    pub mod files;
    pub mod frame;
    pub mod message;
    pub mod window;
}

use std::process::ExitCode;

fn main() -> ExitCode {
    let result = match std::env::args().nth(1).as_deref() {
        Some("probe") => probe::report(),
        Some("nothing") => Ok(()),
        mode => supervisor::run(mode == Some("spare")),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}
