//! From the name of a pin to an image on the engine.

use std::time::Duration;

use crate::engine::{Engine, GET_NATIVE_IMAGE, Image, Info, NATIVE, Recipe};
use crate::error::{Code, Error, Result};
use crate::policy::{ImageChoice, Name, Pin, shipped_pin};
use crate::state::{State, pins};
use crate::warnings;

pub const DEFAULT: &str = "default";
pub(super) const ANSWER_WITHIN: Duration = Duration::from_secs(10);

pub fn or_default(choice: Option<&ImageChoice>) -> Result<ImageChoice> {
    choice
        .cloned()
        .map_or_else(|| Name::parse(DEFAULT).map(ImageChoice::Named), Ok)
}

pub fn pin_of(state: &State, choice: Option<&ImageChoice>) -> Result<Pin> {
    Ok(resolve(state, &or_default(choice)?)?.0)
}

/// The pin, and the name that it was found under.
pub fn resolve(state: &State, choice: &ImageChoice) -> Result<(Pin, Option<String>)> {
    let name = match choice {
        ImageChoice::Pinned(pin) => return Ok((pin.clone(), None)),
        ImageChoice::Named(name) => name.as_str(),
    };
    let pins = pins::load(state)?;
    let own = |name: &str| pins.iter().find(|(key, _)| key.as_str() == name);
    let mut found = own(name);
    // Someone who built `base` and chose no default has no use for the shipped one.
    if found.is_none() && name == DEFAULT {
        found = own(Recipe::BASE.name());
    }
    if let Some((key, pinned)) = found {
        return Ok((pinned.image.clone(), Some(key.to_string())));
    }
    if let Some(shipped) = shipped_pin(name) {
        return Ok((shipped, Some(name.into())));
    }
    let known: Vec<_> = pins.keys().map(Name::as_str).collect();
    let pull = format!("pin one with `agentnode sandbox pull REPO:TAG --as {name}`");
    let fix = match Recipe::named(name) {
        Ok(recipe) => format!("run `agentnode sandbox build {}`", recipe.name()),
        Err(_) if known.is_empty() => pull,
        Err(_) => format!("{pull}, or use one of: {}", known.join(", ")),
    };
    Err(Error::new(
        Code::ImageMissing,
        format!("no image is pinned as `{name}`"),
    )
    .fix(fix))
}

/// Never pulls or builds: the error names the command that does.
pub async fn find(state: &State, engine: &Engine, choice: &ImageChoice) -> Result<(Pin, Image)> {
    let (pin, name) = resolve(state, choice)?;
    if let Some(image) = engine.image(&pin).await? {
        return Ok((pin, image));
    }
    let fix = match (pin.pull_target(), name.as_deref()) {
        (Some(_), Some(DEFAULT)) => {
            "run `agentnode sandbox pull`, or `agentnode sandbox build base`; with no registry in reach, run `make images` in agentnode's checkout".into()
        }
        (Some(_), Some(name)) => format!("run `agentnode sandbox pull --as {name}`"),
        (Some(_), None) => format!("run `agentnode sandbox pull {pin} --as NAME`"),
        (None, Some(name)) if Recipe::named(name).is_ok() => {
            format!("run `agentnode sandbox build {name}`")
        }
        (None, _) => "build or load that image again, or choose another".into(),
    };
    // It may have been chosen only because Docker, which has the image, is down.
    let which = if engine.address() == NATIVE {
        "native engine"
    } else {
        "engine"
    };
    Err(Error::new(
        Code::ImageMissing,
        format!("the {which} doesn't have the image {pin}"),
    )
    .fix(fix))
}

pub fn warn_if_foreign(info: &Info, image: &Image) {
    if let Some(words) = info.foreign(image) {
        warnings::warn(format!("{words}; {GET_NATIVE_IMAGE}"));
    }
}
