//! Hands each command to its file.

use std::io::{self, IsTerminal};

use super::arguments::{Arguments, Command};
use super::{
    FAILED, INTERRUPTED, approvals, audit, auth, background, batch, chooser, config, console, exec,
    exit_status, help, init, link, live, logs, policy, ps, receipt, review, run, sandbox, shim,
    show, signals, spend, startup, trigger,
};
use crate::error::{Code, Context, Result};
use crate::sandbox::Runner;
use crate::sandbox::background::Job;

pub async fn dispatch(arguments: Arguments) -> u8 {
    console::set_colour(!arguments.no_color);
    crate::warnings::listen(|text| console::say(&format!("warning: {text}")));
    startup::start_logging(arguments.verbose);
    if let Some(engine) = arguments.engine {
        startup::choose_engine(engine);
    }
    exit_status(match arguments.command {
        Some(Command::Sandbox(command)) if !command.runs_turns_of_its_own() => tokio::select! {
            done = Box::pin(carry_out(Command::Sandbox(command))) => done,
            () = signals::interrupt() => Ok(INTERRUPTED),
        },
        Some(command) => Box::pin(carry_out(command)).await,
        None => without_command().await,
    })
}

async fn without_command() -> Result<u8> {
    if console::is_attended() && io::stderr().is_terminal() {
        return Box::pin(chooser::run(&runner().await?)).await;
    }
    match help::command().print_help() {
        Ok(()) => Ok(0),
        Err(_) => Ok(FAILED),
    }
}

async fn carry_out(command: Command) -> Result<u8> {
    let state = async || runner().await.map(|runner| runner.state);
    match command {
        // It opens its own runner, so that a refusal gets a receipt.
        Command::Run(options) => Ok(run::run(*options).await),
        Command::Start(options) => run::start(*options.of_run).await,
        Command::Exec(options) => Ok(exec::run(options).await),
        Command::Cp(options) => live::copy(&state().await?, &options),
        Command::Port { turn, port } => live::port(&state().await?, &turn, &port),
        Command::Allow { turn, hosts } => live::allow(&runner().await?, &turn, &hosts).await,
        Command::Stop { turn } => live::stop(&state().await?, &turn).await,
        Command::Init(options) => init::init(&state().await?, &options).await,
        Command::Batch(options) => batch::run(&runner().await?, *options).await,
        Command::Show(options) => show::show(&runner().await?, &options).await,
        Command::Rewind { session } => show::rewind(&state().await?, &session),
        Command::Diff(options) => review::diff(&state().await?, options),
        Command::Apply(options) => review::apply(&state().await?, options).await,
        Command::Discard(which) => review::discard(&runner().await?, which).await,
        Command::Undo => review::undo(&state().await?),
        Command::Ps { json } => ps::list(&state().await?, json),
        Command::Attach { name } => background::attach(&state().await?, name.as_deref()).await,
        Command::Logs(options) => logs::run(&state().await?, &options).await,
        Command::Collect { name } => ps::collect(&runner().await?, &name).await,
        Command::Gc(options) => ps::gc(&runner().await?, &options).await,
        Command::Policy(command) => policy::run(&runner().await?, command).await,
        Command::Auth { command } => auth::run(&state().await?, command).await,
        Command::Config { command } => config::run(&runner().await?, command),
        Command::Spend(options) => spend::run(&state().await?, &options),
        Command::Approvals { command } => approvals::run(&state().await?, command),
        Command::Trigger(command) => trigger::run(&runner().await?, command).await,
        Command::Receipt(command) => receipt::run(&state().await?, &command),
        Command::Audit(options) => audit::run(&state().await?, &options),
        #[cfg(feature = "packages")]
        Command::Packages(command) => super::packages::run(&runner().await?, command).await,
        Command::Sandbox(command) => sandbox::run(&runner().await?, command).await,
        Command::Shim(options) => shim::write(&runner().await?, options).await,
        Command::Completions { shell } => Ok(help::completions(shell)),
        Command::Man => help::man(),
        Command::Link => link::run().await,
        Command::AfterTurn { job } => after_turn(&runner().await?, &job).await,
    }
}

async fn runner() -> Result<Runner> {
    let runner = startup::open_runner()?;
    startup::make_ready(&runner).await?;
    Ok(runner)
}

async fn after_turn(runner: &Runner, job: &str) -> Result<u8> {
    let job: Job =
        serde_json::from_str(job).context(Code::Usage, || "this command is agentnode's own")?;
    job.carry_out(runner).await?;
    Ok(0)
}
