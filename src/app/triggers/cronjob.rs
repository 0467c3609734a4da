//! A trigger as a Kubernetes CronJob.

use serde_json::{Value, json};

use crate::engine::kubernetes::cronjob;
use crate::error::{Error, Result};
use crate::policy::{self, ImageChoice, Limits, Policy, Text};
use crate::sandbox::image;
use crate::state::triggers::Stored;
use crate::state::{State, agents, config, policies};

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
    let is_own_agent = policy
        .agent
        .as_deref()
        .is_none_or(|name| agents::is_own(state, name));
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
    layer.workspace.history = policy.copying.history.map(Text);
    let source = policy::trigger_toml(
        json!({"cron": schedule.0.text, "prompt": trigger.prompt}),
        &policy,
        &layer,
    );
    let settings = settings_for_cluster(state)?;
    let scheduled = cronjob::Scheduled {
        name: &stored.name,
        schedule: &schedule.0.text,
        source: &source,
        runner: &image::pin_of(state, Some(&ImageChoice::parse(runner_image)?))?,
        settings: &settings,
    };
    let mut notices = vec![format!(
        "it needs `agentnode sandbox manifest` applied, and its keys as variables in the Secret {}",
        cronjob::KEYS
    )];
    if policy.workspace.is_some() {
        notices.push(format!(
            "put its files in the directory `workspace` of the claim {}",
            scheduled.object_name()
        ));
    }
    Ok((scheduled.objects(), notices))
}

/// The part of this machine's settings that the job's runner needs.
fn settings_for_cluster(state: &State) -> Result<Value> {
    let settings = config::load(state)?;
    let mut cluster = settings["kubernetes"]
        .as_object()
        .cloned()
        .unwrap_or_default();
    cluster.retain(|key, _| !["context", "namespace"].contains(&key.as_str()));
    let llm = &settings["llm"];
    Ok(json!({
        "llm": {"prices": llm["prices"], "providers": llm["providers"]},
        "kubernetes": cluster,
    }))
}
