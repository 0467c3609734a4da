//! Runs an AI agent, a tool or any command in a sealed container, and stands between it and
//! everything else. `docs/architecture.md` describes the parts.

mod broker;
mod cli;
mod egress;
mod engine;
mod error;
mod json;
mod net;
mod package;
mod policy;
mod state;
#[cfg(test)]
mod testing;
mod text;
mod turn;
mod wire;
mod workspace;

pub use cli::main;
