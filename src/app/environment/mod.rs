//! A project's own environment: an image that is built once, in sealed turns, and pinned.
//!
//! A Dockerfile may be anyone's. So the engine's own builder, which has the network, never sees it: its steps are
//! run here, under the egress gate. Start reading at [`provide`]. `recipe.rs` finds the steps, and `stage.rs` runs them.

mod builder;
mod built_in;
mod context;
mod copying;
mod dockerfile;
mod recipe;
mod stage;
mod steps;
mod words;

use jiff::{SignedDuration, Timestamp};
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::sync::mpsc;

use super::own_turns;
use crate::blocking;
use crate::engine::Engine;
use crate::error::{Code, Error, Result};
use crate::policy::{Granted, Name, Pin, Policy};
use crate::sandbox::{Control, Runner};
use crate::state::State;
use crate::state::pins::{self, NewPin, Pinned};
use crate::terminal::Output;
use builder::Builder;
pub use built_in::build_recipe;
pub use dockerfile::{copies_whole_context, images_named_in, pin_for};
use recipe::Recipe;

/// Part of every key. Raise it when the same steps would give another image.
const VERSION: u32 = 1;
const USE_NOTED_EVERY: SignedDuration = SignedDuration::from_hours(1);

/// Builds the policy's environment, unless its inputs are those of an earlier build.
pub async fn provide(
    runner: &Runner,
    parent: Option<&Name>,
    policy: &Granted,
    output: &Output,
    controls: &mut mpsc::Receiver<Control>,
) -> Result<NewPin> {
    let state = &runner.state;
    let (reading_state, reading_policy) = (state.clone(), policy.clone());
    let (recipe, context) = blocking::run(move || {
        let recipe = Recipe::of(&reading_state, &reading_policy)?;
        let context = context::pack(&reading_state, &reading_policy, &recipe)?;
        Ok((recipe, context))
    })
    .await?;
    let key =
        hex::encode(&Sha256::digest(json!([VERSION, recipe, context.sha256]).to_string())[..8]);
    let name = Name::parse(&format!("environment-{key}"))?;
    let engine = runner.connect().await?;
    let pinned = |image| NewPin {
        name: name.clone(),
        image,
        replaced: None,
    };
    if let Some(image) = built_before(state, &engine, &name).await? {
        return Ok(pinned(image));
    }
    check_can_build(&engine, policy, &name)?;
    let _lock = own_turns::unless_stopped(
        state.wait_for_lock(&format!("environment-{key:.2}")),
        controls,
    )
    .await??;
    // Another turn may have built it meanwhile.
    if let Some(image) = built_before(state, &engine, &name).await? {
        return Ok(pinned(image));
    }
    output.note("building the policy's environment; it is kept until its inputs change");
    let _not_yet_pinned = pins::keep_images_from_gc(state).await?;
    let allow = policy
        .environment
        .as_ref()
        .and_then(|environment| environment.allow.as_ref());
    let builder = Builder {
        runner,
        engine: &engine,
        parent,
        of_turn: policy,
        allow: allow.map(|grants| grants.iter().map(|grant| grant.0.0.clone()).collect()),
        context: &context.bundle,
        output,
    };
    let image = builder.build(&recipe, controls).await?;
    let project = policy
        .workspace
        .as_ref()
        .map(|dir| format!(" of {}", dir.display()));
    let record = Pinned {
        used_at: Some(Timestamp::now()),
        ..Pinned::new(
            image.clone(),
            format!("environment{}", project.unwrap_or_default()),
        )
    };
    pins::set(state, name.clone(), record)?;
    Ok(pinned(image))
}

/// Those that the policy's environment is built from. None if it can't be read, which its build then says.
pub fn images_of(state: &State, policy: &Policy) -> Vec<Pin> {
    Recipe::of(state, policy).map_or(Vec::new(), |recipe| recipe.images())
}

async fn built_before(state: &State, engine: &Engine, name: &Name) -> Result<Option<Pin>> {
    let Some(mut pinned) = pins::load(state)?.remove(name) else {
        return Ok(None);
    };
    let image = pinned.image.clone();
    if engine.image(&image).await?.is_none() {
        return Ok(None);
    }
    let now = Timestamp::now();
    if pinned
        .used_at
        .is_some_and(|used| now.duration_since(used) > USE_NOTED_EVERY)
    {
        pinned.used_at = Some(now);
        pins::set(state, name.clone(), pinned)?;
    }
    Ok(Some(image))
}

fn check_can_build(engine: &Engine, policy: &Granted, name: &Name) -> Result<()> {
    if !engine.capabilities().builds_images {
        return Err(Error::new(Code::ImageMissing, "the environment has not been built, and a cluster builds no image").fix(format!(
            "run `agentnode --engine docker sandbox build environment`, push that image to a registry, and pin it: \
            `agentnode sandbox pull REPO@sha256:DIGEST --as {name}`"
        )));
    }
    // Such a runtime keeps what is written to itself, and the image would lack it.
    if let Some(runtime) = &policy.boundary.runtime {
        return Err(Error::new(
            Code::EngineUnsupported,
            format!(
                "the environment has not been built, and can't be under the runtime `{runtime}`"
            ),
        )
        .fix("build it once from the same policy without that runtime"));
    }
    Ok(())
}
