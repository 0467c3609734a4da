//! The command line: arguments in, words out. It decides nothing.

mod approvals;
mod audit;
mod auth;
mod background;
mod batch;
mod chooser;
mod config;
mod console;
mod event_file;
mod grants;
mod guard;
mod inspect;
mod install;
mod lock;
mod logs;
mod mcp;
mod person;
mod policy;
mod progress;
mod prompt;
mod ps;
mod publish;
mod receipt;
mod review;
mod run;
mod run_package;
mod sandbox;
mod shim;
mod signals;
mod spend;
mod summary;
mod trigger;
mod trust;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{ArgAction, CommandFactory, Parser, Subcommand};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use crate::app::recovery;
use crate::engine::EngineChoice;
use crate::error::{Code, Context, Result};
use crate::sandbox::{self as containers, Runner};
use crate::state::{State, variable};
use crate::turn::OUR_FAILURE;

/// `--engine`, which every command takes.
static ENGINE: std::sync::OnceLock<String> = std::sync::OnceLock::new();

const FAILED: u8 = 1;
const BAD_USAGE: u8 = 2;
const INTERRUPTED: u8 = 130;

/// Run an AI agent that you don't trust: each turn in a sealed container, with your keys kept outside.
#[derive(Parser)]
#[command(name = "agentnode", version, after_help = EXAMPLE)]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    /// Log what agentnode does, on stderr; twice for more
    #[arg(short, long, global = true, action = ArgAction::Count, help_heading = "Global options")]
    verbose: u8,
    /// auto, docker, podman, or kubernetes[:NAMESPACE] [default: Docker, or else Podman]
    #[arg(
        long,
        global = true,
        value_name = "ENGINE",
        help_heading = "Global options"
    )]
    engine: Option<String>,
    /// Use no colour
    #[arg(long, global = true, help_heading = "Global options")]
    no_color: bool,
}

const EXAMPLE: &str = "\
To start:
  agentnode sandbox build claude
  agentnode run --agent claude \"fix the failing test\"
  agentnode diff
  agentnode apply";

#[derive(Subcommand)]
enum Command {
    /// Run a command, an agent or a package in a sealed container
    Run(Box<run::Options>),
    /// Run many turns from a JSON Lines file
    Batch(Box<batch::Options>),
    /// Show the changes that a turn left pending
    Diff(review::DiffOptions),
    /// Write a turn's changes, or a patch, into your files
    Apply(review::ApplyOptions),
    /// Drop a turn's changes
    Discard(review::Which),
    /// List running turns, sessions and pending changes
    Ps {
        #[arg(long)]
        json: bool,
    },
    /// Join a turn that runs in the background
    Attach {
        /// [default: the only one]
        #[arg(value_name = "TURN|SESSION")]
        name: Option<String>,
    },
    /// Show a detached turn's output, or what an agent package did
    Logs(logs::Options),
    /// End a session or a detached turn now. Its changes stay pending
    Collect {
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
    /// Build a package, and add it to the lockfile
    Install(install::Options),
    /// Take a package out of the lockfile, and delete its build
    Remove(install::Removal),
    /// List the lockfile's packages
    #[command(visible_alias = "capabilities")]
    List {
        #[arg(long)]
        json: bool,
    },
    /// Show a package's origin, permissions and signature, and what a run of it would get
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
    /// Serve packages over MCP, check servers, and let them use secrets
    #[command(subcommand)]
    Mcp(mcp::Command),
    /// The Python SDK's name for `mcp serve`
    #[command(hide = true)]
    Serve(mcp::Served),
    /// Seal and verify the lockfile
    #[command(subcommand)]
    Lock(lock::Command),
    /// Get images, and check the engine
    #[command(subcommand)]
    Sandbox(sandbox::Command),
    /// Write an executable to use in an agent's place, such as for an SDK's cli_path
    Shim(shim::Options),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
    /// Print the manual page
    Man,
    #[command(name = containers::background::COMMAND, hide = true)]
    AfterTurn { job: String },
}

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
        match Arguments::try_parse_from(command_line()) {
            Ok(arguments) => Box::pin(dispatch(arguments)).await,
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

/// The place of the first word that is neither a global option nor its value.
fn place_of_command(words: &[OsString]) -> Option<usize> {
    (1..words.len()).find(|place| {
        !words[*place].as_encoded_bytes().starts_with(b"-") && words[place - 1] != "--engine"
    })
}

fn command_line() -> Vec<OsString> {
    let mut words: Vec<_> = std::env::args_os().collect();
    if let Some(place) = place_of_command(&words).filter(|place| words[*place] == "run") {
        let options = words.split_off(place + 1);
        words.extend(prompt::mark_dashed_text(options));
    }
    words
}

async fn dispatch(arguments: Arguments) -> u8 {
    console::set_colour(!arguments.no_color);
    crate::warnings::listen(|text| console::say(&format!("warning: {text}")));
    start_logging(arguments.verbose);
    arguments
        .engine
        .into_iter()
        .for_each(|engine| _ = ENGINE.set(engine));
    let done = match arguments.command {
        None if console::is_attended() && std::io::IsTerminal::is_terminal(&std::io::stderr()) => {
            with_runner(chooser::run).await
        }
        None => Ok(Arguments::command().print_help().map_or(FAILED, |()| 0)),
        Some(Command::Run(options)) => return run::run(*options).await,
        Some(Command::Batch(options)) => {
            with_runner(async |runner| batch::run(runner, *options).await).await
        }
        Some(Command::Diff(which)) => with_state(async |state| review::diff(state, &which)).await,
        Some(Command::Apply(which)) => {
            with_state(async |state| review::apply(state, &which).await).await
        }
        Some(Command::Ps { json }) => with_state(async |state| ps::list(state, json)).await,
        Some(Command::Attach { name }) => {
            with_state(async |state| background::attach(state, name.as_deref()).await).await
        }
        Some(Command::Collect { name }) => {
            with_runner(async |runner| ps::collect(runner, &name).await).await
        }
        Some(Command::Gc(options)) => {
            with_runner(async |runner| ps::gc(runner, &options).await).await
        }
        Some(Command::Shim(options)) => {
            with_runner(async |runner| shim::write(runner, options).await).await
        }
        Some(Command::Completions { shell }) => Ok(shim::completions(shell)),
        Some(Command::AfterTurn { job }) => {
            with_runner(async |runner| {
                let job: containers::background::Job = serde_json::from_str(&job)
                    .context(Code::Usage, || "this command is agentnode's own")?;
                job.carry_out(runner).await.map(|()| 0)
            })
            .await
        }
        Some(Command::Man) => shim::man(),
        Some(Command::Discard(which)) => {
            with_runner(async |runner| review::discard(runner, &which).await).await
        }
        Some(Command::Policy(command)) => {
            with_runner(async |runner| policy::run(runner, command).await).await
        }
        Some(Command::Auth { command }) => {
            with_state(async |state| auth::run(state, command).await).await
        }
        Some(Command::Config { command }) => {
            with_runner(async |runner| config::run(runner, command)).await
        }
        Some(Command::Spend(options)) => {
            with_state(async |state| spend::run(state, &options)).await
        }
        Some(Command::Approvals { command }) => {
            with_state(async |state| approvals::run(state, command)).await
        }
        Some(Command::Receipt(command)) => {
            with_state(async |state| receipt::run(state, &command)).await
        }
        Some(Command::Trigger(command)) => {
            with_runner(async |runner| trigger::run(runner, command).await).await
        }
        Some(Command::Audit(options)) => {
            with_state(async |state| audit::run(state, &options)).await
        }
        Some(Command::Lock(command)) => {
            with_state(async |state| lock::run(state, command).await).await
        }
        Some(Command::Install(options)) => {
            with_runner(async |runner| install::install(runner, options).await).await
        }
        Some(Command::Remove(removal)) => {
            with_runner(async |runner| install::remove(runner, &removal).await).await
        }
        Some(Command::List { json }) => with_state(async |state| inspect::list(state, json)).await,
        Some(Command::Inspect(options)) => {
            with_runner(async |runner| inspect::inspect(runner, &options).await).await
        }
        Some(Command::Pack(options)) => {
            with_state(async |state| publish::pack(state, &options)).await
        }
        Some(Command::Key(command)) => {
            with_state(async |state| publish::key(state, &command)).await
        }
        Some(Command::Trust(command)) => with_state(async |state| trust::run(state, command)).await,
        Some(Command::Guard(command)) => {
            with_runner(async |runner| guard::run(runner, command).await).await
        }
        Some(Command::Mcp(command)) => {
            with_runner(async |runner| mcp::run(runner, command).await).await
        }
        Some(Command::Serve(served)) => {
            with_runner(async |runner| mcp::run(runner, mcp::Command::Serve(served)).await).await
        }
        Some(Command::Logs(options)) => {
            with_state(async |state| logs::run(state, &options).await).await
        }
        Some(Command::Sandbox(command)) => tokio::select! {
            done = with_runner(async |runner| sandbox::run(runner, command).await) => done,
            () = signals::interrupt() => Ok(INTERRUPTED),
        },
    };
    exit_status(done)
}

fn exit_status(done: Result<u8>) -> u8 {
    done.unwrap_or_else(|error| {
        console::report(&error);
        match error.code {
            Code::Usage => BAD_USAGE,
            Code::Interrupted => INTERRUPTED,
            _ => FAILED,
        }
    })
}

fn open_runner() -> Result<Runner> {
    let mut runner = Runner::new(State::from_environment()?)?;
    if let Some(engine) = ENGINE.get() {
        runner.engine.name = Some(engine.clone());
    }
    Ok(runner)
}

async fn with_runner(command: impl AsyncFnOnce(&Runner) -> Result<u8>) -> Result<u8> {
    let runner = open_runner()?;
    make_ready(&runner).await?;
    Box::pin(command(&runner)).await
}

/// For a command that has no use for an engine.
async fn with_state(command: impl AsyncFnOnce(&State) -> Result<u8>) -> Result<u8> {
    with_runner(async |runner| command(&runner.state).await).await
}

async fn make_ready(runner: &Runner) -> Result<()> {
    if let Some(engine) = &runner.engine.name {
        EngineChoice::parse(engine)?;
    }
    Box::pin(recovery::sweep(runner)).await;
    Ok(())
}

async fn explain_usage(error: &clap::Error) -> u8 {
    let _ = error.print();
    if !error.use_stderr() {
        return 0;
    }
    let words = command_line();
    let command = place_of_command(&words).map(|place| &words[place]);
    let mut options = std::env::args_os().take_while(|word| word != "--");
    let is_for_package = options.any(|word| word.as_encoded_bytes().starts_with(b"--input"));
    if command.is_some_and(|command| command == "run") && !is_for_package {
        run::record_bad_usage().await
    } else {
        BAD_USAGE
    }
}

fn start_logging(verbose: u8) {
    let asked = variable("AGENTNODE_LOG").and_then(|level| level.parse().ok());
    let level = match verbose {
        0 => asked.unwrap_or(LevelFilter::OFF),
        1 => LevelFilter::DEBUG,
        _ => LevelFilter::TRACE,
    };
    // Our own events alone: the libraries' would hold request bodies and registry logins.
    let ours =
        tracing_subscriber::filter::Targets::new().with_target(env!("CARGO_CRATE_NAME"), level);
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_timer(tracing_subscriber::fmt::time::uptime());
    let _ = tracing_subscriber::registry()
        .with(lines)
        .with(ours)
        .try_init();
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    /// Each line of a `sh` or `console` block that calls agentnode, up to any pipe, redirection or comment.
    #[test]
    fn every_command_in_the_docs_parses() {
        let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR"));
        let pages = root
            .join("docs")
            .read_dir()
            .unwrap()
            .map(|page| page.unwrap().path())
            .chain([root.join("README.md")]);
        let text: String = pages
            .map(|page| std::fs::read_to_string(page).unwrap().replace("\\\n", ""))
            .collect();
        let blocks = text
            .split("```")
            .filter(|block| block.starts_with("sh\n") || block.starts_with("console\n"));
        let lines = blocks
            .flat_map(str::lines)
            .map(|line| line.trim_start_matches("$ "));
        // A line with brackets is a synopsis.
        let commands: Vec<_> = lines
            .filter(|line| line.starts_with("agentnode ") && !line.contains(" ["))
            .collect();
        assert!(commands.len() > 40);
        for line in commands {
            let command = [" | ", " > ", " #", " && "]
                .into_iter()
                .fold(line, |line, mark| line.split(mark).next().unwrap());
            let shell = std::process::Command::new("sh")
                .args(["-c", &format!("printf '%s\\n' {command}")])
                .output()
                .unwrap();
            let parsed =
                super::Arguments::try_parse_from(String::from_utf8(shell.stdout).unwrap().lines());
            assert!(parsed.is_ok(), "{line}: {}", parsed.err().unwrap());
        }
    }

    #[test]
    fn no_two_options_of_a_command_clash() {
        <super::Arguments as clap::CommandFactory>::command().debug_assert();
    }
}
