//! `agentnode trigger`

use std::collections::HashSet;
use std::path::PathBuf;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use jiff::Timestamp;
use serde_json::json;

use super::grants::GrantOptions;
use super::{console, signals, summary};
use crate::app::{grants, triggers};
use crate::error::{Code, Context, Error, Result};
use crate::policy::{self, Trigger};
use crate::sandbox::Runner;
use crate::state::triggers::{Cause, Stored};
use crate::state::{State, agents, policies};

const LOOK_EVERY: Duration = Duration::from_secs(1);

#[derive(clap::Subcommand)]
pub enum Command {
    /// Add one. It is disarmed until you arm it
    Add(Box<New>),
    /// List them
    List {
        #[arg(long)]
        json: bool,
    },
    /// Show what one is granted, and let `watch` run it
    Arm { name: String },
    /// Keep `watch` from running one
    Disarm { name: String },
    /// Run one now, armed or not
    Run {
        name: String,
        /// First take trigger.toml and config.json from this directory, as a CronJob's pod does
        #[arg(long, value_name = "DIR", hide = true)]
        from: Option<PathBuf>,
    },
    /// Print one as a Kubernetes CronJob, for `kubectl apply`
    Cronjob {
        name: String,
        /// The pinned image that the job runs in, with agentnode on its PATH
        #[arg(long, value_name = "PIN")]
        runner_image: String,
    },
    /// Remove one, with its answers
    Remove { name: String },
    /// Run the armed ones when they are due, until interrupted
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
    name: String,
    /// Minute, hour, day, month and weekday, in UTC
    #[arg(long, value_name = "SCHEDULE", group = "when", requires = "prompt")]
    cron: Option<String>,
    /// Run whenever a turn of `agentnode run` has ended
    #[arg(long, group = "when", requires = "prompt")]
    after_turn: bool,
    /// Take the example, as it is
    #[arg(long, group = "when", value_parser = ["summary"], conflicts_with_all = ["prompt", "GrantOptions"])]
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
        Command::Add(new) => {
            let stored = Stored::add(state, &new.name, &source_of(runner, &new).await?)?;
            console::say(&format!(
                "wrote {}; `agentnode trigger arm {}` arms it",
                stored.path().display(),
                stored.name
            ));
        }
        Command::List { json } => list(state, json),
        Command::Arm { name } => {
            let stored = Stored::find(state, &name)?;
            let (trigger, sha256) = stored.load()?;
            super::policy::show(
                &grants::resolve(runner, None, trigger.policy.clone(), false)
                    .await?
                    .policy,
                false,
            );
            stored.arm(&trigger, sha256)?;
            console::say(&format!(
                "armed {name}; it runs {}, while `agentnode trigger watch` does",
                when(&trigger)
            ));
        }
        Command::Disarm { name } => Stored::find(state, &name)?
            .disarm()
            .map(|()| console::say(&format!("disarmed {name}")))?,
        Command::Remove { name } => Stored::find(state, &name)?
            .remove()
            .map(|()| console::say(&format!("removed {name}")))?,
        Command::Cronjob { name, runner_image } => {
            let (objects, notices) =
                triggers::as_cronjob(state, &Stored::find(state, &name)?, &runner_image)?;
            console::print_json(&objects);
            notices.iter().for_each(|notice| console::say(notice));
        }
        Command::Run { name, from } => {
            let stored = from.map_or_else(
                || Stored::find(state, &name),
                |dir| Stored::take_from(state, &name, &dir),
            )?;
            let busy = || {
                Error::new(
                    Code::SessionBusy,
                    format!("the trigger `{name}` is running"),
                )
                .fix("wait for it")
            };
            let _held = stored.hold()?.ok_or_else(busy)?;
            return fire(runner, &stored, (stored.load()?.0, Cause::Asked)).await;
        }
        Command::Watch { systemd: true } => print_unit(runner)?,
        Command::Watch { systemd: false } => watch(runner).await,
    }
    Ok(0)
}

/// The policy is written out whole, so that no other file can change what an armed trigger may do.
async fn source_of(runner: &Runner, new: &New) -> Result<String> {
    let state = &runner.state;
    if new.example.is_some() {
        return Ok(policy::SUMMARY_EXAMPLE.into());
    }
    let mut options = new.grants.layer()?;
    agents::resolve(state, &mut options)?;
    let named = new
        .grants
        .policy
        .as_deref()
        .map(|name| policies::load(state, name))
        .transpose()?;
    let asked = Trigger::usual_limits()?
        .stack(named.unwrap_or_default())
        .stack(options);
    let settled = grants::resolve(runner, None, asked.clone(), false).await?;
    if let Some(name) = settled.env_values.keys().next() {
        let fix = format!("write `--env {name}`, and set it where `trigger watch` runs");
        return Err(Error::usage("a trigger keeps no variable's value", fix));
    }
    if !settled.policy.copying.outputs.is_empty() {
        return Err(Error::usage(
            "a trigger copies no output out",
            "have the agent put it in the workspace, or in its answer",
        ));
    }
    let head = json!({"cron": new.cron, "after_turn": new.after_turn.then_some(true), "prompt": new.prompt});
    Ok(policy::trigger_toml(head, &settled.policy, &asked))
}

fn when(trigger: &Trigger) -> String {
    trigger
        .cron
        .as_ref()
        .map_or("after each turn".into(), |cron| {
            format!("at `{}` UTC", cron.0.text)
        })
}

fn list(state: &State, as_json: bool) {
    let row = |stored: &Stored| {
        let (standing, when) = match stored
            .load()
            .and_then(|(trigger, _)| Ok((stored.is_armed()?, trigger)))
        {
            Ok((is_armed, trigger)) => {
                (if is_armed { "armed" } else { "disarmed" }, when(&trigger))
            }
            Err(error) => ("invalid", error.message),
        };
        (stored.name.to_string(), standing, when)
    };
    let rows: Vec<_> = Stored::all(state).iter().map(row).collect();
    if as_json {
        let rows = rows
            .iter()
            .map(|(name, state, when)| json!({"name": name, "state": state, "when": when}));
        return console::print_json(&rows.collect::<Vec<_>>());
    }
    rows.iter().for_each(|(name, standing, when)| {
        console::print(&format!("{name:20} {standing:8}  {when}"))
    });
    if rows.is_empty() {
        console::say("there is no trigger; `agentnode trigger add` adds one");
    }
}

async fn fire(runner: &Runner, stored: &Stored, due: (Trigger, Cause)) -> Result<u8> {
    let state = &runner.state;
    let prompter = super::approvals::Prompter::default();
    let events = prompter.listen(state, Default::default());
    let (report, answer) = triggers::run(runner, stored, due, signals::forward(), events).await?;
    drop(prompter);
    summary::show(state, &report, false);
    console::say(&format!(
        "the answer of {} is in {}",
        stored.name,
        answer.display()
    ));
    Ok(report.exit_status())
}

async fn watch(runner: &Runner) {
    let state = &runner.state;
    let (mut signals, mut runs, mut said) =
        (signals::forward(), FuturesUnordered::new(), HashSet::new());
    console::say("watching");
    loop {
        for stored in Stored::all(state) {
            let due = || {
                stored.hold()?.map_or(Ok(None), |held| {
                    Ok(stored.take_due(Timestamp::now())?.zip(Some(held)))
                })
            };
            match due() {
                Ok(due) => runs.extend(due.map(async |(due, held)| {
                    let _ = fire(runner, &stored, due)
                        .await
                        .inspect_err(console::report);
                    drop((held, stored));
                })),
                Err::<_, Error>(error) if said.insert(error.message.clone()) => {
                    console::report(&error)
                }
                Err(_) => {}
            }
        }
        tokio::select! {
            Some(()) = runs.next() => {}
            () = tokio::time::sleep(LOOK_EVERY) => {}
            Some(control) = signals.recv() => if control.as_stop().is_some() {
                // Each run has had the signal too.
                return runs.collect().await;
            },
        }
    }
}

fn print_unit(runner: &Runner) -> Result<()> {
    let state = &runner.state;
    let program =
        std::env::current_exe().context(Code::StateFailed, || "cannot find this program")?;
    let quoted = |text: String| {
        format!(
            "\"{}\"",
            text.replace('\\', "\\\\")
                .replace('"', "\\\"")
                .replace('%', "%%")
        )
    };
    let unit = include_str!("../../policies/triggers/agentnode.service")
        .replace("{program}", &quoted(program.display().to_string()))
        .replace(
            "{directory}",
            &std::env::current_dir()
                .unwrap_or("~".into())
                .display()
                .to_string()
                .replace('%', "%%"),
        )
        .replace(
            "{state}",
            &quoted(format!("AGENTNODE_CONFIG={}", state.root().display())),
        );
    let engine = runner
        .engine
        .name
        .as_deref()
        .map(|engine| format!(" --engine={}", engine.trim()))
        .unwrap_or_default();
    unit.replace("trigger watch", &format!("trigger watch{engine}"))
        .lines()
        .for_each(console::print);
    Ok(())
}
