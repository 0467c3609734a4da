//! From a pin's name to an image on the engine, and the two ways to get one there.

use std::io::{Read, Seek};
use std::time::Duration;

use super::grants::Grants;
use super::{Io, Output, Receipt, Recording, Request, sweep};
use crate::engine::{
    Docker, Engine, GET_NATIVE_IMAGE, Image, Info, Progress, Recipe, RecipeInputs, has_guest_for,
};
use crate::error::{Code, Context, Error, Result};
use crate::policy::{Agent, ImageChoice, Name, Pin, Policy, PullTarget, shipped_pin};
use crate::state::State;
use crate::state::lease::Lease;
use crate::state::pins::{self, Pinned};
use crate::state::policies;
use crate::warnings;

pub const DEFAULT: &str = "default";
const TOOLCHAIN: &str = "rust";
pub(super) const ANSWER_WITHIN: Duration = Duration::from_secs(10);

pub struct NewPin {
    pub name: Name,
    pub image: Pin,
    pub replaced: Option<Pin>,
}

pub(super) fn or_default(choice: Option<&ImageChoice>) -> Result<ImageChoice> {
    choice
        .cloned()
        .map_or_else(|| Name::parse(DEFAULT).map(ImageChoice::Named), Ok)
}

pub(super) fn pin_of(state: &State, choice: Option<&ImageChoice>) -> Result<Pin> {
    Ok(resolve(state, &or_default(choice)?)?.0)
}

/// The pin, and the name that it was found under.
fn resolve(state: &State, choice: &ImageChoice) -> Result<(Pin, Option<String>)> {
    let name = match choice {
        ImageChoice::Pinned(pin) => return Ok((pin.clone(), None)),
        ImageChoice::Named(name) => name.as_str(),
    };
    let pins = pins::load(state)?;
    let own = |name: &str| {
        pins.iter()
            .find(|(key, _)| key.as_str() == name)
            .map(|(key, pinned)| (pinned.image.clone(), Some(key.to_string())))
    };
    // Someone who built `base` and chose no default has no use for the shipped one.
    let found = own(name).or_else(|| own(Recipe::BASE.name()).filter(|_| name == DEFAULT));
    found
        .or_else(|| Some((shipped_pin(name)?, Some(name.into()))))
        .ok_or_else(|| {
            let fix = match Recipe::named(name) {
                Ok(recipe) => format!("run `agentnode sandbox build {}`", recipe.name()),
                Err(_) => {
                    let known = pins.keys().map(Name::as_str).collect::<Vec<_>>().join(", ");
                    let known = if known.is_empty() {
                        known
                    } else {
                        format!(", or use one of: {known}")
                    };
                    format!("pin one with `agentnode sandbox pull REPO:TAG --as {name}`{known}")
                }
            };
            Error::new(
                Code::ImageMissing,
                format!("no image is pinned as `{name}`"),
            )
            .fix(fix)
        })
}

/// Never pulls or builds: the error names the command that does.
pub(super) async fn find(
    state: &State,
    engine: &Engine,
    choice: &ImageChoice,
) -> Result<(Pin, Image)> {
    let (pin, name) = resolve(state, choice)?;
    if let Some(image) = engine.image(&pin).await? {
        return Ok((pin, image));
    }
    let fix = match (pin.pull_target(), name.as_deref()) {
        (Some(_), Some(DEFAULT)) => {
            "run `agentnode sandbox pull`, or `agentnode sandbox build base`".into()
        }
        (Some(_), Some(name)) => format!("run `agentnode sandbox pull --as {name}`"),
        (Some(_), None) => format!("run `agentnode sandbox pull {pin} --as NAME`"),
        (None, Some(name)) if Recipe::named(name).is_ok() => {
            format!("run `agentnode sandbox build {name}`")
        }
        (None, _) => "build or load that image again, or choose another".into(),
    };
    Err(Error::new(
        Code::ImageMissing,
        format!("the engine doesn't have the image {pin}"),
    )
    .fix(fix))
}

pub(super) fn warn_if_foreign(info: &Info, image: &Image) {
    if let Some(words) = info.foreign(image) {
        warnings::warn(format!("{words}; {GET_NATIVE_IMAGE}"));
    }
}

/// Pulls `target` and pins it as `name`. With no target, fetches what `name` is pinned to.
pub async fn pull(
    state: &State,
    target: Option<PullTarget>,
    name: Name,
    progress: &mut dyn FnMut(Progress),
) -> Result<NewPin> {
    let engine = ready_engine(state).await?;
    let pinned = match target {
        Some(target) => pin(
            state,
            name,
            fetch_target(&engine, &target, progress).await?,
            target.to_string(),
        )?,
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

/// A cluster's nodes pull for themselves, by digest.
async fn fetch_target(
    engine: &Engine,
    target: &PullTarget,
    progress: &mut dyn FnMut(Progress),
) -> Result<Pin> {
    match Pin::parse(&target.to_string()) {
        Ok(pin) if engine.docker().is_none() => Ok(pin),
        _ => builder(engine)?.pull(target, progress).await,
    }
}

fn builder(engine: &Engine) -> Result<&Docker> {
    engine.docker().ok_or_else(|| {
        Error::new(Code::EngineUnsupported, "a cluster builds no image, and looks up no tag")
            .fix("do that with `--engine docker`, push the image to a registry, and pin it: `agentnode sandbox pull REPO@sha256:DIGEST --as NAME`")
    })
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

/// Builds a recipe and pins it under its name, after `base` if it needs that. Returns what was pinned.
pub async fn build(
    state: &State,
    recipe: Recipe,
    onto: Option<ImageChoice>,
    progress: &mut dyn FnMut(Progress),
) -> Result<Vec<NewPin>> {
    let engine = ready_engine(state).await?;
    let docker = builder(&engine)?;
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
        let python = match id_of(&ImageChoice::Named(Name::parse(Recipe::BASE.name())?))
            .await
            .ok()
            .or(inputs.base.clone())
        {
            Some(python) => python,
            None => {
                let base = build_one(
                    state,
                    docker,
                    Recipe::BASE,
                    RecipeInputs {
                        base: None,
                        python: None,
                    },
                    progress,
                )
                .await?;
                pinned.push_mut(base).image.clone()
            }
        };
        inputs = RecipeInputs {
            base: inputs.base.or(Some(python.clone())),
            python: Some(python),
        };
    }
    pinned.push(build_one(state, docker, recipe, inputs, progress).await?);
    Ok(pinned)
}

async fn build_one(
    state: &State,
    engine: &Docker,
    recipe: Recipe,
    inputs: RecipeInputs,
    progress: &mut dyn FnMut(Progress),
) -> Result<NewPin> {
    let fix = if recipe.adds_an_agent() {
        "the download needs the Python package index, and pip: if your image has none, run `agentnode sandbox build base` first"
    } else {
        "this recipe needs a Debian or Ubuntu base; with no registry in reach, `make images` makes one from Debian's packages"
    };
    // Builds of one recipe share their stages, which each removes at its end.
    let _lock = state
        .wait_for_lock(&format!("build-{}", recipe.name()))
        .await?;
    let image = engine
        .build_recipe(recipe, &inputs, progress)
        .await
        .map_err(|error| error.fix(fix))?;
    if let Some(agent) = Agent::built_in(recipe.name()) {
        let tried = try_agent(state, &image, &agent).await;
        if let (Err(_), Some(base)) = (&tried, &inputs.base) {
            engine.remove_layers_above(base, &image).await;
        }
        progress(Progress::Line(tried?));
    }
    engine.keep_built(&image, recipe, &inputs).await?;
    pin(
        state,
        Name::parse(recipe.name())?,
        image,
        format!("recipe {}", recipe.name()),
    )
}

/// An agent copied into an image that lacks its libraries must fail now, not in the user's first turn.
async fn try_agent(state: &State, image: &Pin, agent: &Agent) -> Result<String> {
    let policy = Policy {
        image: Some(ImageChoice::Pinned(image.clone())),
        ..Policy::default()
    };
    let (_, output) = output_of(state, policy, &[agent.program(), "--version"])
        .await
        .map_err(|error| {
            Error::new(
                error.code,
                format!("{} doesn't start in the new image: {error}", agent.name),
            )
            .fix("choose a `--base` that has glibc, such as Debian or Ubuntu")
        })?;
    Ok(output.lines().last().unwrap_or_default().to_owned())
}

/// Runs a short command of our own in a turn, and returns its receipt and what it printed.
pub(super) async fn run_for_output(
    state: &State,
    mut grants: Grants,
    argv: &[&str],
) -> Result<(Receipt, String)> {
    grants.policy.limits.timeout_ms = Some(60_000);
    // The command is ours, and the image may be anyone's.
    grants.policy.boundary.runtime =
        policies::ceiling(state)?.and_then(|ceiling| ceiling.boundary().runtime);
    grants.policy.boundary.inherit(&state.boundary);
    let mut file = tempfile::tempfile_in(state.root())
        .context(Code::StateFailed, || "cannot make a temporary file")?;
    let request = Request {
        grants,
        words: argv.iter().map(Into::into).collect(),
        ..Request::default()
    };
    let report = super::run(
        state,
        Recording::default(),
        Ok(request),
        Io::detached(Output::to(&file), Output::to(&file)),
    )
    .await;
    let mut output = Vec::new();
    file.rewind()
        .and_then(|()| file.take(64 << 10).read_to_end(&mut output))
        .context(Code::StateFailed, || "cannot read a temporary file")?;
    let ran = (
        report.receipt,
        String::from_utf8_lossy(&output).trim().to_owned(),
    );
    report.errors.into_iter().next().map_or(Ok(ran), Err)
}

/// As `run_for_output`, for a command that must succeed.
pub(super) async fn output_of(
    state: &State,
    policy: Policy,
    argv: &[&str],
) -> Result<(Receipt, String)> {
    match run_for_output(state, policy.into(), argv).await? {
        (receipt, output) if receipt.outcome.exit_code == Some(0) => Ok((receipt, output)),
        (receipt, output) => Err(Error::new(
            Code::GuestFailed,
            format!("it {}: {output}", receipt.ending()),
        )),
    }
}

fn pin(state: &State, name: Name, image: Pin, source: String) -> Result<NewPin> {
    let replaced = pins::set(
        state,
        name.clone(),
        Pinned {
            image: image.clone(),
            source,
        },
    )?;
    Ok(NewPin {
        name,
        replaced: replaced.map(|old| old.image).filter(|old| *old != image),
        image,
    })
}

async fn ready_engine(state: &State) -> Result<Engine> {
    // A damaged file of pins is better found before a long download than after it.
    pins::load(state)?;
    let engine = Engine::connect(state).await?;
    engine.info().await?.check_fit()?;
    Ok(engine)
}

/// Drops volumes that nothing will use again, and compiles a guest if this binary has none that fits.
async fn finish_set_up(
    state: &State,
    engine: &Engine,
    progress: &mut dyn FnMut(Progress),
) -> Result<()> {
    sweep::stray_containers(state, engine).await;
    engine.remove_support(false).await?;
    let architecture = engine.info().await?.architecture;
    if has_guest_for(state, &architecture).is_ok() {
        return Ok(());
    }
    let toolchain = fetch(state, engine, &Name::parse(TOOLCHAIN)?, progress).await?;
    let lease = Lease::take(state, &Name::random(), b"")?
        .ok_or_else(|| Error::new(Code::StateFailed, "a random name was taken"))?;
    builder(engine)?
        .compile_guest(&lease, &toolchain, &architecture, progress)
        .await
        .map(|()| lease.release())
}
