//! Builds one of agentnode's own recipes as an environment is built, on an engine that has no builder.

use std::io;
use std::sync::Arc;

use tokio::sync::mpsc;

use super::builder::Builder;
use super::context::BuildContext;
use super::dockerfile;
use super::recipe::Recipe;
use crate::app::own_turns;
use crate::engine::{self, Engine, RecipeInputs};
use crate::error::{Code, Context, Result};
use crate::policy::{Pin, Policy};
use crate::sandbox::Runner;
use crate::state::policies;
use crate::terminal::Output;
use crate::wire::bundle;

const HOSTS: [&str; 2] = ["@apt", "@pip"];

/// `inputs` has a base.
pub async fn build_recipe(
    runner: &Runner,
    engine: &Engine,
    recipe: engine::Recipe,
    inputs: &RecipeInputs,
) -> Result<Pin> {
    let state = &runner.state;
    let files = recipe.files();
    let dockerfile = files.iter().find(|(name, _)| *name == "Dockerfile");
    let mut text = dockerfile.map_or("", |(_, text)| text).to_owned();
    for (argument, pin) in [("${BASE}", &inputs.base), ("${PYTHON}", &inputs.python)] {
        if let Some(pin) = pin {
            text = text.replace(argument, &pin.to_string());
        }
    }
    let steps = Recipe {
        stages: dockerfile::stages(state, &text, recipe.name(), None)?,
        context: ".".into(),
    };
    let packing = || -> io::Result<_> {
        let mut context = bundle::Writer::new(tempfile::tempfile_in(state.root())?);
        for (name, content) in &files {
            context.add_bytes(name, false, content.as_bytes())?;
        }
        context.finish()
    };
    let context = packing().context(Code::StateFailed, || "cannot give the build its files")?;
    let ceiling = policies::ceiling(state)?.for_own_checks();
    let hosts = HOSTS.into_iter().chain(recipe.hosts());
    let builder = Builder {
        runner,
        engine,
        parent: None,
        of_turn: &own_turns::short_grants(runner, &ceiling, Policy::default())?.policy,
        allow: Some(hosts.map(String::from).collect()),
        context: &Arc::new(BuildContext::of_bundle(context)),
        output: &Output::to(io::stderr()),
    };
    // An interrupt drops the whole build.
    let (_no_signals, mut controls) = mpsc::channel(1);
    builder.build(&steps, &mut controls).await
}
