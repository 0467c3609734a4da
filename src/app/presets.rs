//! Finds the hosts of a preset such as `@pip`, by asking the user's package manager or the image's.

use std::collections::{BTreeMap, BTreeSet};

use super::own_turns;
use crate::egress::Surroundings;
use crate::egress::presets::{self, Answer};
use crate::error::Result;
use crate::policy::network::Pattern;
use crate::policy::{Granted, Policy, Preset};
use crate::sandbox::{Runner, image};
use crate::state::policies;
use crate::turn::Request;

pub struct Found<'a> {
    pub answers: BTreeMap<&'a str, Answer>,
    /// What the user hasn't been told yet.
    pub notices: Vec<String>,
}

pub async fn find_all<'a>(
    runner: &Runner,
    names: BTreeSet<&'a str>,
    of_turn: &Granted,
) -> Result<Found<'a>> {
    let asking = names.iter().map(|name| ask(runner, name, of_turn, false));
    let asked = futures::future::join_all(asking).await;
    let mut found = Found {
        answers: BTreeMap::new(),
        notices: Vec::new(),
    };
    for (name, asked) in names.into_iter().zip(asked) {
        let (answer, is_new) = asked?;
        if runner.is_dry_run && answer.index.is_none() && answer.hosts.is_empty() {
            found.notices.push(format!(
                "@{name} is not known yet: a real run asks the image's package manager"
            ));
        } else if is_new || answer.hosts.is_empty() {
            found.notices.push(describe(name, &answer));
        }
        found.answers.insert(name, answer);
    }
    Ok(found)
}

/// A preset's hosts, and whether they were found just now. `of_turn` gives the image.
pub async fn ask(
    runner: &Runner,
    name: &str,
    of_turn: &Granted,
    afresh: bool,
) -> Result<(Answer, bool)> {
    let state = &runner.state;
    let preset = &Preset::all()[name];
    let image =
        image::pin_of(state, of_turn.image.as_ref()).map_or("none".into(), |pin| pin.to_string());
    if let Some(answer) = presets::remembered(state, name, preset, &image)?
        && (!afresh || preset.ask.is_empty())
    {
        return Ok((answer, false));
    }
    let answer = if runner.is_dry_run {
        // Under another name, so that no real run takes this for the image's answer.
        presets::discover(
            state,
            (name, preset),
            "not asked",
            async |_: &[String]| None,
        )
        .await?
    } else {
        let in_image = async |command: &[String]| ask_in_image(runner, of_turn, command).await.ok();
        presets::discover(state, (name, preset), &image, in_image).await?
    };
    Ok((answer, true))
}

/// The turn for this is granted nothing but the image.
pub(super) async fn ask_in_image(
    runner: &Runner,
    of_turn: &Granted,
    command: &[String],
) -> Result<String> {
    let policy = Policy {
        // A ceiling that names an agent takes this for a step of that agent's.
        agent: of_turn.agent.clone(),
        image: of_turn.image.clone(),
        limits: of_turn.limits,
        boundary: of_turn.boundary.clone(),
        ..Policy::default()
    };
    let grants = own_turns::short_grants(runner, &policies::ceiling(&runner.state)?, policy)?;
    let mut request = Request::for_command(grants, command);
    // So that no address in a help text is broken over two lines.
    request.contents.env.push(("COLUMNS".into(), "2000".into()));
    Ok(own_turns::run_for_output(runner, request).await?.output)
}

pub fn describe(name: &str, answer: &Answer) -> String {
    let hosts: Vec<_> = answer.patterns().iter().map(Pattern::as_grant).collect();
    match (&answer.index, hosts.is_empty()) {
        (_, false) => format!("@{name} is {}", hosts.join(", ")),
        (Some(_), true) => {
            format!(
                "@{name} is no host: its index is at an address that only `--allow` and `--resolve` can open"
            )
        }
        (None, true) => format!(
            "@{name} is no host: neither this machine nor the image has its package manager"
        ),
    }
}

/// Adds the settings that make the package manager in a turn use the index that was granted.
pub fn point_at_index(surroundings: &mut Surroundings, name: &str, answer: &Answer) {
    let Some(index) = &answer.index else { return };
    if answer.hosts.is_empty() {
        return;
    }
    let preset = &Preset::all()[name];
    for (variable, value) in &preset.env {
        surroundings
            .env
            .push((variable.clone(), value.replace("{index}", index)));
    }
    surroundings.env.extend(answer.env.clone());
    if answer.needs_files {
        for (path, content) in &preset.files {
            surroundings
                .home_files
                .push((path.clone(), content.replace("{index}", index).into_bytes()));
        }
    }
}
