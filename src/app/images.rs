//! Pins: those of a pull, of a recipe's build, and of an image that the engine has.

use std::path::Path;

use super::{environment, own_turns};
use crate::engine::{Engine, Progress, Recipe, RecipeInputs, has_guest_for};
use crate::error::{Code, Error, Result};
use crate::policy::{Agent, ImageChoice, Name, Pin, Policy, PullTarget};
use crate::sandbox::image::{find, resolve, warn_if_foreign};
use crate::sandbox::{Runner, spares, strays};
use crate::state::State;
use crate::state::lease::Lease;
use crate::state::pins::{self, NewPin, Pinned};
use crate::text;

const TOOLCHAIN: &str = "rust";
/// What the recipe `base` starts from, as its Dockerfile has it.
const PUBLIC_BASE: &str = "debian:bookworm-slim";

/// Pulls `target` and pins it as `name`. With no target, fetches what `name` is pinned to.
pub async fn pull(
    runner: &Runner,
    target: Option<PullTarget>,
    name: Name,
    progress: &mut dyn FnMut(Progress),
) -> Result<NewPin> {
    let state = &runner.state;
    let _not_yet_pinned = pins::keep_images_from_gc(state).await?;
    // A pin that the native engine has stays there when it is pulled anew.
    let earlier = resolve(state, &ImageChoice::Named(name.clone())).map(|(pin, _)| pin);
    let engine = ready_engine(&runner.for_images(&Vec::from_iter(earlier.ok()))).await?;
    let pinned = match target {
        Some(target) => {
            let image = fetch_target(&engine, &target, progress).await?;
            pin(state, &engine, name, image, target.to_string()).await?
        }
        None => NewPin {
            image: fetch(state, &engine, &name, progress).await?,
            name,
            replaced: None,
        },
    };
    if let Some(image) = engine.image(&pinned.image).await? {
        warn_if_foreign(&engine.recent_info(state).await?, &image);
    }
    finish_set_up(state, &engine, progress).await?;
    Ok(pinned)
}

/// Adds an archive's image to the native engine's store, and pins it as `name`.
#[cfg(target_os = "linux")]
pub async fn import(runner: &Runner, archive: &Path, name: Name) -> Result<NewPin> {
    use crate::engine::{EngineChoice, Native};

    let state = &runner.state;
    if ![EngineChoice::Auto, EngineChoice::Native].contains(&runner.engine.choice(state)?) {
        return Err(Error::usage(
            "only the native engine imports an archive",
            "add `--engine native`; or run `docker load`, and then `agentnode sandbox pin TAG --as NAME`",
        ));
    }
    pins::load(state)?;
    let _not_yet_pinned = pins::keep_images_from_gc(state).await?;
    let native = Native::new(state);
    let image = native.import(archive).await?;
    let file = archive.file_name().unwrap_or_default().display();
    pin(
        state,
        &Engine::Native(native),
        name,
        image,
        format!("archive {file}"),
    )
    .await
}

#[cfg(not(target_os = "linux"))]
pub async fn import(_: &Runner, _: &Path, _: Name) -> Result<NewPin> {
    Err(Error::new(
        Code::EngineUnsupported,
        "only the native engine imports an archive, and it needs Linux",
    )
    .fix("run `docker load`, and then `agentnode sandbox pin TAG --as NAME`"))
}

/// A cluster's nodes pull for themselves, by digest.
async fn fetch_target(
    engine: &Engine,
    target: &PullTarget,
    progress: &mut dyn FnMut(Progress),
) -> Result<Pin> {
    if !engine.capabilities().builds_images
        && let Ok(pin) = Pin::parse(&target.to_string())
    {
        return Ok(pin);
    }
    engine.check_builds_images()?;
    engine.pull(target, progress).await
}

async fn fetch(
    state: &State,
    engine: &Engine,
    name: &Name,
    progress: &mut dyn FnMut(Progress),
) -> Result<Pin> {
    let choice = ImageChoice::Named(name.clone());
    match (
        find(state, engine, &choice).await,
        resolve(state, &choice)?.0.pull_target(),
    ) {
        (Err(error), Some(target)) if error.code == Code::ImageMissing => {
            fetch_target(engine, &target, progress).await
        }
        (found, _) => Ok(found?.0),
    }
}

/// Builds a recipe and pins it under its name, after `base` if it needs that. Returns what was
/// pinned.
pub async fn build(
    runner: &Runner,
    recipe: Recipe,
    onto: Option<ImageChoice>,
    progress: &mut dyn FnMut(Progress),
) -> Result<Vec<NewPin>> {
    let state = &runner.state;
    let _not_yet_pinned = pins::keep_images_from_gc(state).await?;
    let our_base = ImageChoice::Named(Name::parse(Recipe::BASE.name())?);
    let starts_from = resolve(state, onto.as_ref().unwrap_or(&our_base)).map(|(pin, _)| pin);
    let runner = &runner.for_images(&Vec::from_iter(starts_from.ok()));
    let engine = ready_engine(runner).await?;
    engine.check_builds_images()?;
    finish_set_up(state, &engine, progress).await?;
    let id_of = async |choice: &ImageChoice| Pin::parse(&find(state, &engine, choice).await?.1.id);
    let onto = match &onto {
        Some(choice) => Some(id_of(choice).await?),
        None => None,
    };
    let mut pinned = Vec::new();
    let mut inputs = RecipeInputs {
        base: onto,
        python: None,
    };
    if recipe.adds_an_agent() {
        // The download needs pip, which our base has, and the user's image may have.
        let python = match id_of(&our_base).await.ok().or(inputs.base.clone()) {
            Some(python) => python,
            None => {
                let nothing = RecipeInputs {
                    base: None,
                    python: None,
                };
                let base = build_one(runner, &engine, Recipe::BASE, nothing, progress).await?;
                pinned.push_mut(base).image.clone()
            }
        };
        inputs = RecipeInputs {
            base: inputs.base.or(Some(python.clone())),
            python: Some(python),
        };
    }
    pinned.push(build_one(runner, &engine, recipe, inputs, progress).await?);
    Ok(pinned)
}

async fn build_one(
    runner: &Runner,
    engine: &Engine,
    recipe: Recipe,
    inputs: RecipeInputs,
    progress: &mut dyn FnMut(Progress),
) -> Result<NewPin> {
    let state = &runner.state;
    let fix = if recipe.adds_an_agent() {
        let others: String = recipe.hosts().map(|host| format!("{host}, ")).collect();
        format!(
            "the download needs {others}the Python package index, and pip: if your image has none, run `agentnode sandbox build base` first"
        )
    } else {
        "if no registry is in reach, run `make images` in agentnode's checkout; otherwise check that the base is Debian or Ubuntu, and that the Python package index is in reach".into()
    };
    // Builds of one recipe share their stages, which each removes at its end.
    let _lock = state
        .wait_for_lock(&format!("build-{}", recipe.name()))
        .await?;
    let image = match engine.built_before(recipe, &inputs).await? {
        Some(image) => image,
        None => build_anew(runner, engine, recipe, &inputs, progress)
            .await
            .map_err(|error| error.fix(fix))?,
    };
    if let Some(agent) = Agent::built_in(recipe.name()) {
        let tried = try_agent(runner, &image, &agent).await;
        if tried.is_err()
            && let Some(base) = &inputs.base
        {
            engine.remove_layers_above(base, &image).await;
        }
        progress(Progress::Line(tried?));
    }
    engine.keep_built(&image, recipe, &inputs).await?;
    pin(
        state,
        engine,
        Name::parse(recipe.name())?,
        image,
        format!("recipe {}", recipe.name()),
    )
    .await
}

async fn build_anew(
    runner: &Runner,
    engine: &Engine,
    recipe: Recipe,
    inputs: &RecipeInputs,
    progress: &mut dyn FnMut(Progress),
) -> Result<Pin> {
    if engine.capabilities().builds_recipes {
        return engine.build_recipe(recipe, inputs, progress).await;
    }
    let base = match &inputs.base {
        Some(base) => base.clone(),
        None => {
            engine
                .pull(&PullTarget::parse(PUBLIC_BASE)?, progress)
                .await?
        }
    };
    let inputs = RecipeInputs {
        base: Some(base),
        python: inputs.python.clone(),
    };
    Box::pin(environment::build_recipe(runner, engine, recipe, &inputs)).await
}

/// An agent copied into an image that lacks its libraries must fail now, not in the user's first
/// turn.
async fn try_agent(runner: &Runner, image: &Pin, agent: &Agent) -> Result<String> {
    let policy = Policy {
        image: Some(ImageChoice::Pinned(image.clone())),
        ..Policy::default()
    };
    let ran = own_turns::check(runner, policy, &agent.version_command())
        .await
        .map_err(|error| {
            Error::new(
                error.code,
                format!("{} doesn't start in the new image: {error}", agent.name),
            )
            .fix("choose a `--base` that has glibc, such as Debian or Ubuntu")
        })?;
    Ok(ran.output.lines().last().unwrap_or_default().to_owned())
}

/// Gives a name to an image that the engine has already, as it is now.
pub async fn name_local(runner: &Runner, typed: &str, name: Name) -> Result<NewPin> {
    let pinned = pins::load(&runner.state)?
        .into_iter()
        .find(|(name, _)| name.as_str() == typed);
    let image = pinned.map_or(Pin::parse(typed), |(_, pinned)| Ok(pinned.image));
    let engine = ready_engine(&runner.for_images(&Vec::from_iter(image.clone().ok()))).await?;
    engine.check_builds_images()?;
    let (found, source) = match image {
        Ok(image) => (
            engine.image(&image).await?.map(|_| image.clone()),
            image.to_string(),
        ),
        Err(_) => {
            let tag = PullTarget::parse(typed)?;
            (engine.image_tagged(&tag).await?, tag.to_string())
        }
    };
    let Some(image) = found else {
        return Err(Error::new(
            Code::ImageMissing,
            format!("the engine has no image {source}"),
        )
        .fix(format!(
            "build or load it, or fetch it with `agentnode sandbox pull {source} --as {name}`"
        )));
    };
    pin(&runner.state, &engine, name, image, source).await
}

/// The image stays on the engine, unless it is an environment.
pub async fn unpin(runner: &Runner, name: &Name) -> Result<Pin> {
    let state = &runner.state;
    let Some(removed) = pins::remove(state, name)? else {
        let known = pins::load(state)?;
        let fix = text::suggest(name.as_str(), known.keys().map(Name::as_str));
        return Err(Error::new(Code::ImageMissing, format!("you have no pin `{name}`")).fix(fix));
    };
    let is_still_named = pins::load(state)?
        .values()
        .any(|other| other.image == removed.image);
    if is_still_named {
        return Ok(removed.image);
    }
    for engine in runner.engines().await {
        let _no_new_spare =
            spares::remove(state, &engine, |spec| spec.has_image(&removed.image)).await;
        if removed.used_at.is_some() {
            engine.forget_committed(&removed.image).await;
        }
    }
    Ok(removed.image)
}

async fn pin(
    state: &State,
    engine: &Engine,
    name: Name,
    image: Pin,
    source: String,
) -> Result<NewPin> {
    let mut pinned = Pinned::new(image.clone(), source);
    pinned.config = engine.image(&image).await?.and_then(|image| image.config);
    let replaced = pins::set(state, name.clone(), pinned)?;
    Ok(NewPin {
        name,
        replaced: replaced.map(|old| old.image).filter(|old| *old != image),
        image,
    })
}

async fn ready_engine(runner: &Runner) -> Result<Engine> {
    // A damaged file of pins is better found before a long download than after it.
    pins::load(&runner.state)?;
    let engine = runner.connect().await?;
    engine.info().await?.check_fit()?;
    Ok(engine)
}

/// Drops volumes that nothing will use again, and compiles a guest if this binary has none that
/// fits.
async fn finish_set_up(
    state: &State,
    engine: &Engine,
    progress: &mut dyn FnMut(Progress),
) -> Result<()> {
    strays::remove(state, engine).await;
    engine.remove_support(false).await?;
    let architecture = engine.info().await?.architecture;
    if has_guest_for(state, &architecture).is_ok() {
        return Ok(());
    }
    let toolchain = fetch(state, engine, &Name::parse(TOOLCHAIN)?, progress).await?;
    engine.check_builds_images()?;
    let lease = Lease::take_unnamed(state, b"")?;
    engine
        .compile_guest(&lease, &toolchain, &architecture, progress)
        .await?;
    lease.release();
    Ok(())
}
