//! The commands for packages. Each calls `app::packages`, and renders its answer.
//!
//! What a package says of itself is hostile, and is printed through `console`. Start reading at
//! [`run`], and at `call.rs` for `agentnode run SLUG`.

mod call;
mod guard;
mod inspect;
mod install;
mod lock;
mod mcp;
mod person;
mod publish;
mod remote;
mod trust;

use crate::error::Result;
use crate::sandbox::Runner;
pub use call::{CallOptions, CallRequest};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Build a package, and add it to the lockfile
    Install(install::Options),
    /// Take a package out of the lockfile, and delete its build
    Remove(install::Removal),
    /// List the lockfile's packages
    #[command(visible_alias = "capabilities")]
    List {
        /// Print the answer as JSON
        #[arg(long)]
        json: bool,
    },
    /// Show a package's origin and permissions, and what a run would get
    Inspect(inspect::Options),
    /// Make a package's archive, and sign it
    Pack(publish::Options),
    /// Make or show your signing key
    #[command(subcommand)]
    Key(publish::KeyCommand),
    /// Choose whose packages to trust
    #[command(subcommand)]
    Trust(trust::Command),
    /// Choose which of a package's actions need a yes
    #[command(subcommand)]
    Guard(guard::Command),
    /// Serve packages over MCP, add remote servers, and let servers use secrets
    #[command(subcommand)]
    Mcp(mcp::Command),
    /// The Python SDK's name for `mcp serve`
    #[command(hide = true)]
    Serve(mcp::Served),
    /// Seal and verify the lockfile
    #[command(subcommand)]
    Lock(lock::Command),
}

pub async fn run(runner: &Runner, command: Command) -> Result<u8> {
    let state = &runner.state;
    match command {
        Command::Install(options) => install::install(runner, options).await,
        Command::Remove(removal) => install::remove(runner, &removal).await,
        Command::List { json } => inspect::list(state, json),
        Command::Inspect(options) => inspect::inspect(runner, &options).await,
        Command::Pack(options) => publish::pack(state, &options),
        Command::Key(command) => publish::key(state, &command),
        Command::Trust(command) => trust::run(state, command),
        Command::Guard(command) => guard::run(runner, command).await,
        Command::Mcp(command) => mcp::run(runner, command).await,
        Command::Serve(served) => mcp::run(runner, mcp::Command::Serve(served)).await,
        Command::Lock(command) => lock::run(state, command).await,
    }
}
