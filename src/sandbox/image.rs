//! From the name of a pin to an image on the engine.

use std::time::Duration;

use crate::engine::{Engine, GET_NATIVE_IMAGE, Image, Info, Recipe};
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
pub async fn find(state: &State, engine: &Engine, choice: &ImageChoice) -> Result<(Pin, Image)> {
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

pub fn warn_if_foreign(info: &Info, image: &Image) {
    if let Some(words) = info.foreign(image) {
        warnings::warn(format!("{words}; {GET_NATIVE_IMAGE}"));
    }
}
