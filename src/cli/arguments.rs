//! The commands and the global options. Their doc comments are the help, and the reference.

use clap::{ArgAction, Parser, Subcommand};

use super::{
    approvals, audit, auth, batch, config, exec, init, live, logs, policy, ps, receipt, review,
    run, sandbox, shim, show, spend, trigger,
};

/// Run an AI agent that you don't trust: each turn in a sealed container, with
/// your keys kept outside.
#[derive(Parser)]
#[command(name = "agentnode", version, after_help = EXAMPLE)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Option<Command>,
    /// Log what agentnode does, on stderr; twice for more
    #[arg(short, long, global = true, action = ArgAction::Count, help_heading = "Global options")]
    pub verbose: u8,
    /// The container engine: auto, native, docker, podman, or kubernetes[:NAMESPACE] [default: native
    /// for an image that it has, or else Docker or Podman]
    #[arg(
        long,
        global = true,
        value_name = "ENGINE",
        help_heading = "Global options"
    )]
    pub engine: Option<String>,
    /// Use no colour
    #[arg(long, global = true, help_heading = "Global options")]
    pub no_color: bool,
}

const EXAMPLE: &str = "\
To start:
  agentnode sandbox build claude
  agentnode init
  agentnode run \"fix the failing test\"
  agentnode diff
  agentnode apply

`agentnode COMMAND --help` describes a command.";

// Only the command that is named has its options built, since all of them would take a millisecond.
#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Run a command, an agent or a package in a sealed container
    Run(Box<run::Options>),
    /// Write a project's agentnode.toml, from what is in its directory
    Init(init::Options),
    /// Start a turn with no command, to work in
    Start(run::StartOptions),
    /// Run a command or a shell in a turn, a session, or pending changes
    Exec(exec::Options),
    /// Copy files into a running turn, or out of it
    Cp(live::CopyOptions),
    /// Publish a port of a running turn, and print its address
    Port {
        /// The turn's id, a prefix of it, `last`, or its session
        #[arg(value_name = "TURN|SESSION")]
        turn: String,
        /// The port in the turn, after the one on 127.0.0.1 if that matters
        #[arg(value_name = "[HOSTPORT:]PORT")]
        port: String,
    },
    /// Let a running turn reach more hosts
    Allow {
        /// The turn's id, a prefix of it, `last`, or its session
        #[arg(value_name = "TURN|SESSION")]
        turn: String,
        /// Each as for `run --allow`
        #[arg(
            value_name = "HOST[:PORT]|@PRESET",
            required = true,
            value_delimiter = ','
        )]
        hosts: Vec<String>,
    },
    /// End a running turn. Its changes, and its session, are kept
    Stop {
        /// The turn's id, a prefix of it, `last`, or its session
        #[arg(value_name = "TURN|SESSION")]
        turn: String,
    },
    /// Run many turns from a JSON Lines file
    Batch(Box<batch::Options>),
    /// Show what a turn did, step by step; or list a session's turns
    Show(show::Options),
    /// Show a turn's changes: those that it left pending, or has made so far
    Diff(review::DiffOptions),
    /// Write a turn's changes, or a patch, into your files
    Apply(review::ApplyOptions),
    /// Drop a turn's changes
    Discard(review::Which),
    /// Take back the last apply or discard in this directory
    Undo,
    /// Take back a session's last turn: its changes, and its part of the conversation
    Rewind {
        /// The session's name
        session: String,
    },
    /// List running turns, sessions and pending changes
    Ps {
        /// Print the answer as JSON
        #[arg(long)]
        json: bool,
    },
    /// See and type in a turn that runs in the background
    Attach {
        /// The turn's id, a prefix of it, `last`, or its session [default: the only turn in the background]
        #[arg(value_name = "TURN|SESSION")]
        name: Option<String>,
    },
    /// Show a detached turn's output, or what an agent package did
    Logs(logs::Options),
    /// End a session or a detached turn now. Its changes stay pending
    Collect {
        /// The session's name; or the turn's id, a prefix of it, or `last`
        #[arg(value_name = "SESSION|TURN")]
        name: String,
    },
    /// Remove old sessions, logs and caches, but no unapplied change
    Gc(ps::GcOptions),
    /// List, check and explain policies
    #[command(subcommand)]
    Policy(policy::Command),
    /// Keep keys and tokens in the OS keychain
    Auth {
        #[command(subcommand)]
        command: Option<auth::Command>,
    },
    /// Read and change settings
    Config {
        #[command(subcommand)]
        command: Option<config::Command>,
    },
    /// Show what model calls have cost
    Spend(spend::Options),
    /// Answer turns' questions, and manage remembered answers
    Approvals {
        #[command(subcommand)]
        command: Option<approvals::Command>,
    },
    /// Run prompts on a schedule, or after other turns
    #[command(subcommand)]
    Trigger(trigger::Command),
    /// Show and verify turns' signed receipts
    #[command(subcommand)]
    Receipt(receipt::Command),
    /// Show and verify the audit log
    Audit(audit::Options),
    #[cfg(feature = "packages")]
    #[command(flatten)]
    Packages(super::packages::Command),
    /// Get and list images, and check the engine
    #[command(subcommand)]
    Sandbox(sandbox::Command),
    /// Write an executable that an SDK can use in an agent's place
    Shim(shim::Options),
    /// Print a completion script for a shell
    Completions {
        /// The shell that will read it
        shell: clap_complete::Shell,
    },
    /// Print the manual page
    Man,
    #[command(name = crate::sandbox::background::COMMAND, hide = true)]
    AfterTurn { job: String },
    #[command(hide = true)]
    Link,
}
