//! `agentnode shim`

use std::path::PathBuf;

use super::{console, run};
use crate::app::shim::Script;
use crate::error::Result;
use crate::sandbox::Runner;

#[derive(clap::Args)]
pub struct Options {
    /// The agent whose place it takes, such as claude
    agent: String,
    /// Where to write it [default: shims/AGENT in the state directory]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Options of `run` for each of its turns, such as --budget 2 --session NAME
    #[arg(last = true, value_name = "RUN OPTION")]
    options: Vec<String>,
}

pub async fn write(runner: &Runner, options: Options) -> Result<u8> {
    let script = Script::new(&runner.state, &options.agent, options.options)?;
    run::Options::of_words(&script.options)?
        .check(runner)
        .await?;
    let path = script.write(runner, options.output)?;
    console::print(&path.to_string_lossy());
    Ok(0)
}
