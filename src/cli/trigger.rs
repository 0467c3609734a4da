//! `agentnode trigger`

use std::path::PathBuf;

use serde::Serialize;

use super::grants::GrantOptions;
use super::prompter::Prompter;
use super::{console, policy, signals, summary};
use crate::app::triggers::{self, Due, NewTrigger};
use crate::error::{Code, Context, Result};
use crate::policy::Trigger;
use crate::sandbox::Runner;
use crate::state::State;
use crate::state::triggers::Stored;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Add a trigger. It is disarmed until you arm it
    Add(Box<New>),
    /// List the triggers, and whether each is armed
    List {
        /// Print the answer as JSON
        #[arg(long)]
        json: bool,
    },
    /// Show what a trigger is granted, and let `watch` run it
    Arm {
        /// The trigger's name
        name: String,
    },
    /// Keep `watch` from running a trigger
    Disarm {
        /// The trigger's name
        name: String,
    },
    /// Run a trigger now, armed or not
    Run {
        /// The trigger's name
        name: String,
        /// First take trigger.toml and config.json from this directory, as a CronJob's pod does
        #[arg(long, value_name = "DIR", hide = true)]
        from: Option<PathBuf>,
    },
    /// Print a trigger as a Kubernetes CronJob, for `kubectl apply`
    #[cfg(feature = "kubernetes")]
    Cronjob {
        /// The trigger's name
        name: String,
        /// The pinned image that the job runs in, with agentnode on its PATH
        #[arg(long, value_name = "PIN")]
        runner_image: String,
    },
    /// Remove a trigger, with its answers
    Remove {
        /// The trigger's name
        name: String,
    },
    /// Run the armed triggers when they are due, until interrupted
    Watch {
        /// Print a systemd user unit for this, and run nothing
        #[arg(long)]
        systemd: bool,
    },
}

#[derive(clap::Args)]
#[group(id = "new", skip)]
#[command(group = clap::ArgGroup::new("when").required(true))]
pub struct New {
    /// The trigger's name
    name: String,
    /// Run on this schedule: minute, hour, day, month and weekday, in UTC
    #[arg(long, value_name = "SCHEDULE", group = "when", requires = "prompt")]
    cron: Option<String>,
    /// Run whenever a turn of `agentnode run` has ended
    #[arg(long, group = "when", requires = "prompt")]
    after_turn: bool,
    /// Add a built-in example, as it is
    #[arg(
        long,
        group = "when",
        value_parser = ["summary"],
        conflicts_with_all = ["prompt", "GrantOptions"]
    )]
    example: Option<String>,
    /// What to ask the agent
    #[arg(long, allow_hyphen_values = true)]
    prompt: Option<String>,
    #[command(flatten)]
    grants: GrantOptions,
}

pub async fn run(runner: &Runner, command: Command) -> Result<u8> {
    let state = &runner.state;
    match command {
        Command::Add(new) => add(runner, *new).await?,
        Command::List { json } => list(state, json),
        Command::Arm { name } => {
            let trigger =
                triggers::arm(runner, &name, |granted| policy::show(granted, false)).await?;
            let when = when(&trigger);
            console::say(&format!(
                "armed {name}; it runs {when}, while `agentnode trigger watch` does"
            ));
        }
        Command::Disarm { name } => {
            Stored::find(state, &name)?.disarm()?;
            console::say(&format!("disarmed {name}"));
        }
        Command::Remove { name } => {
            Stored::find(state, &name)?.remove()?;
            console::say(&format!("removed {name}"));
        }
        #[cfg(feature = "kubernetes")]
        Command::Cronjob { name, runner_image } => {
            let stored = Stored::find(state, &name)?;
            let (objects, notices) = triggers::cronjob::as_cronjob(state, &stored, &runner_image)?;
            console::print_json(&objects);
            console::say_each(&notices);
        }
        Command::Run { name, from } => {
            return fire(runner, triggers::due_now(state, &name, from.as_deref())?).await;
        }
        Command::Watch { systemd: true } => print_unit(runner)?,
        Command::Watch { systemd: false } => watch(runner).await,
    }
    Ok(0)
}

async fn add(runner: &Runner, new: New) -> Result<()> {
    let stored = if new.example.is_some() {
        triggers::add_example(&runner.state, &new.name)?
    } else {
        let trigger = NewTrigger {
            cron: new.cron,
            after_turn: new.after_turn,
            prompt: new.prompt,
            options: new.grants.layer()?,
            policy: new.grants.policy,
        };
        triggers::add(runner, &new.name, trigger).await?
    };
    console::say(&format!(
        "wrote {}; `agentnode trigger arm {}` arms it",
        stored.path().display(),
        stored.name
    ));
    Ok(())
}

fn when(trigger: &Trigger) -> String {
    match &trigger.cron {
        Some(cron) => format!("at `{}` UTC", cron.0.text),
        None => "after each turn".into(),
    }
}

#[derive(Serialize)]
struct Row {
    name: String,
    state: &'static str,
    when: String,
}

fn row(stored: &Stored) -> Row {
    let loaded = stored
        .load()
        .and_then(|(trigger, _)| Ok((stored.is_armed()?, trigger)));
    let (state, when) = match loaded {
        Ok((true, trigger)) => ("armed", when(&trigger)),
        Ok((false, trigger)) => ("disarmed", when(&trigger)),
        Err(error) => ("invalid", error.message),
    };
    Row {
        name: stored.name.to_string(),
        state,
        when,
    }
}

fn list(state: &State, as_json: bool) {
    let rows: Vec<_> = Stored::all(state).iter().map(row).collect();
    if as_json {
        return console::print_json(&rows);
    }
    for Row { name, state, when } in &rows {
        console::print(&format!("{name:20} {state:8}  {when}"));
    }
    if rows.is_empty() {
        console::say("there is no trigger; `agentnode trigger add` adds one");
    }
}

async fn fire(runner: &Runner, due: Due) -> Result<u8> {
    let prompter = Prompter::default();
    let events = prompter.listen(&runner.state, Default::default());
    let (report, answer) = due.run(runner, signals::forward(), events).await?;
    drop(prompter);
    summary::show(&runner.state, &report, false);
    console::say(&format!(
        "the answer of {} is in {}",
        due.stored.name,
        answer.display()
    ));
    Ok(report.exit_status())
}

async fn watch(runner: &Runner) {
    let controls = signals::forward();
    console::say("watching");
    let fire_and_go_on = async |due| {
        console::reported(fire(runner, due).await);
    };
    triggers::watch(&runner.state, controls, fire_and_go_on, console::report).await;
}

fn print_unit(runner: &Runner) -> Result<()> {
    let program =
        std::env::current_exe().context(Code::StateFailed, || "cannot find this program")?;
    let directory = std::env::current_dir().unwrap_or("~".into());
    let state = format!("AGENTNODE_CONFIG={}", runner.state.root().display());
    let mut unit = include_str!("../../policies/triggers/agentnode.service")
        .replace("{program}", &systemd_quoted(&program.to_string_lossy()))
        .replace(
            "{directory}",
            &directory.to_string_lossy().replace('%', "%%"),
        )
        .replace("{state}", &systemd_quoted(&state));
    if let Some(engine) = &runner.engine.name {
        unit = unit.replace(
            "trigger watch",
            &format!("trigger watch --engine={}", engine.trim()),
        );
    }
    console::print_lines(&unit);
    Ok(())
}

fn systemd_quoted(text: &str) -> String {
    let escaped = text
        .replace('\\', "\\\\")
        .replace('"', "\\\"")
        .replace('%', "%%");
    format!("\"{escaped}\"")
}
