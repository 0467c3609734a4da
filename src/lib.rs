//! Runs an AI agent, a tool or any command in a sealed container, and stands between it and
//! everything else. `docs/concepts/architecture.md` describes the parts. To run one from a program,
//! start at [`Turn`]; to work in one, at [`Sandbox`].

#![cfg_attr(
    not(all(feature = "kubernetes", feature = "packages", feature = "serve")),
    allow(
        dead_code,
        unused_imports,
        reason = "shared modules keep the helpers of a feature that is off; the full build checks them"
    )
)]

mod app;
mod approvals;
mod blocking;
mod broker;
mod cli;
mod clock;
mod egress;
mod embed;
mod engine;
mod error;
mod events;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzzing;
#[cfg(test)]
mod imports_test;
mod json;
mod net;
mod package;
mod policy;
mod receipt;
mod record;
mod sandbox;
#[cfg(feature = "serve")]
mod serve;
mod state;
mod terminal;
#[cfg(test)]
mod testing;
mod text;
mod turn;
mod warnings;
mod wire;
mod workspace;

pub use approvals::Answer;
pub use cli::main;
pub use embed::{Child, Error, Exec, Exit, Finished, Handle, Running, Sandbox, Turn};
pub use events::Event;
