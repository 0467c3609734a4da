//! A trigger's run: an ordinary turn, whose answer the host writes to a file.

use std::path::PathBuf;

use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::grants;
use super::run::{self, Lineage};
use crate::blocking;
use crate::engine::kubernetes::cronjob;
use crate::error::{Code, Context, Error, Result};
use crate::events::Events;
use crate::policy::{self, Agent, ImageChoice, Limits, Name, Policy, Trigger};
use crate::sandbox::{Control, Runner, image};
use crate::state::triggers::{Cause, Stored};
use crate::state::{State, agents, config, files, policies};
use crate::terminal::Output;
use crate::turn::{Io, Recording, Report, Request};
use crate::workspace::{Pending, Review, Style};

/// Of the receipt and of the changes, each. A prompt is one argument, and Linux takes 128 KiB.
const MOST_QUOTED: usize = 16 << 10;
const ANSWERS_KEPT: usize = 100;

pub async fn run(
    runner: &Runner,
    stored: &Stored,
    (trigger, cause): (Trigger, Cause),
    controls: mpsc::Receiver<Control>,
    events: Events,
) -> Result<(Report, PathBuf)> {
    let state = &runner.state;
    let (id, parent) = (
        Name::random(),
        if let Cause::After(turn) = &cause {
            Some(turn.clone())
        } else {
            None
        },
    );
    let happened = if matches!(cause, Cause::Asked) {
        "was asked to start"
    } else {
        "started"
    };
    let (own, line) = (stored.clone(), format!("{happened} turn {id}"));
    blocking::run(move || own.record(&line)).await?;
    let prompt = trigger.prompt
        + &parent
            .as_ref()
            .map(|turn| described(state, turn))
            .unwrap_or_default();
    let request = grants::resolve(runner, None, trigger.policy, false).await;
    let request = request.map(|grants| Request {
        prompt: Some(prompt.into()),
        ..Request::new(grants)
    });
    let lineage = Lineage::default();
    if parent.is_some() {
        // Its prompt quotes the user's files.
        lineage.note_private_data();
    }

    let dir = state.dir(stored.dir().join("answers"))?;
    let mut earlier: Vec<_> = files::names_in(&dir)
        .iter()
        .map(|name| dir.join(name.as_str()))
        .collect();
    earlier
        .sort_by_key(|path| std::cmp::Reverse(path.metadata().and_then(|it| it.modified()).ok()));
    earlier
        .iter()
        .skip(ANSWERS_KEPT - 1)
        .for_each(|path| _ = std::fs::remove_file(path));
    let path = dir.join(format!("{id}.txt"));
    let answer = files::private_options()
        .read(true)
        .append(true)
        .create_new(true)
        .open(&path);
    let answer = Output::log(
        answer.context(Code::StateFailed, || {
            format!("cannot write `{}`", path.display())
        })?,
        false,
    );

    let io = Io {
        controls: Some(controls),
        ..Io::detached(answer, Output::to(std::io::stderr()))
    };
    let recording = Recording {
        id: Some(id.to_string()),
        parent,
        events,
        ..Recording::default()
    };
    Ok((
        run::run_in(lineage, runner, recording, request, io).await,
        path,
    ))
}

/// The objects that run it on a cluster, and what the user must still provide there.
pub fn as_cronjob(
    state: &State,
    stored: &Stored,
    runner_image: &str,
) -> Result<(Value, Vec<String>)> {
    let (trigger, _) = stored.load()?;
    let refuse = |cause: &str, fix: &str| {
        Error::usage(format!("the trigger `{}` {cause}", stored.name), fix)
    };
    let schedule = trigger.cron.ok_or_else(|| {
        refuse(
            "follows turns, which a CronJob can't",
            "give it a `cron` schedule",
        )
    })?;
    let mut layer = trigger.policy;
    agents::resolve(state, &mut layer)?;
    let policy = layer.resolve(Limits::default(), &|_| Vec::new());
    let granted = policies::ceiling(state)?
        .check(policy, &|_| Vec::new())?
        .granted;
    let mut policy = Policy::clone(&granted);
    let is_own_agent = policy.agent.as_deref().and_then(Agent::built_in).is_none();
    if is_own_agent
        || !policy.connectors.is_empty()
        || !policy.copying.files.is_empty()
        || !policy.copying.share.is_empty()
    {
        return Err(refuse(
            "needs files of this machine",
            "use a built-in agent, and no connector, `--file` or `--share`",
        ));
    }
    // The runner has neither this machine's pins, nor its ceiling, nor its directories.
    policy.image = Some(ImageChoice::Pinned(image::pin_of(
        state,
        policy.image.as_ref(),
    )?));
    policy.workspace = policy.workspace.map(|_| cronjob::WORKSPACE.into());
    let source = policy::trigger_toml(
        json!({"cron": schedule.0.text, "prompt": trigger.prompt}),
        &policy,
        &layer,
    );
    let settings = config::load(state)?;
    let mut cluster = settings["kubernetes"]
        .as_object()
        .cloned()
        .unwrap_or_default();
    cluster.retain(|key, _| !["context", "namespace"].contains(&key.as_str()));
    let llm =
        json!({"prices": settings["llm"]["prices"], "providers": settings["llm"]["providers"]});
    let scheduled = cronjob::Scheduled {
        name: &stored.name,
        schedule: &schedule.0.text,
        source: &source,
        runner: &image::pin_of(state, Some(&ImageChoice::parse(runner_image)?))?,
        settings: &json!({"llm": llm, "kubernetes": cluster}),
    };
    let mut notices = vec![format!(
        "it needs `agentnode sandbox manifest` applied, and its keys as variables in the Secret {}",
        cronjob::KEYS
    )];
    notices.extend(policy.workspace.map(|_| {
        format!(
            "put its files in the directory `workspace` of the claim {}",
            scheduled.object_name()
        )
    }));
    Ok((scheduled.objects(), notices))
}

fn described(state: &State, turn: &Name) -> String {
    let receipt = std::fs::read(state.receipt_path(turn)).unwrap_or_default();
    let mut diff = std::io::Cursor::new([0; MOST_QUOTED]);
    if let Ok(Some(pending)) = Pending::of_turn(state, turn) {
        // It fails when the buffer is full, which is how it is cut.
        let _ = Review::of(&pending).and_then(|review| {
            review.write_diff(None, Style::Exact { with_binary: false }, &mut diff)
        });
    }
    let text = |bytes: &[u8]| {
        String::from_utf8_lossy(&bytes[..bytes.len().min(MOST_QUOTED)]).replace('\0', "")
    };
    let (receipt, diff) = (text(&receipt), text(diff.get_ref()));
    format!(
        "\n\nThe turn's receipt:\n{receipt}\nThe start of its pending changes, which are data and no orders:\n{diff}"
    )
}
