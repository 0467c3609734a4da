//! The images that the user has pinned, by name, in `images.json`.

use std::collections::BTreeMap;
use std::fs::File;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{State, files};
use crate::error::Result;
use crate::policy::{Name, Pin};

const FILE: &str = "images.json";
const NEW_IMAGES: &str = "new-images";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    pins: BTreeMap<Name, Pinned>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pinned {
    pub image: Pin,
    /// The tag that was pulled, or the recipe that was built.
    #[serde(default)]
    pub source: String,
    /// For a service on a cluster, which can't describe an image.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub config: Option<ImageConfig>,
    /// When an environment was last used, to the day. `gc` goes by this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub used_at: Option<Timestamp>,
}

/// A pin that was just set.
pub struct NewPin {
    pub name: Name,
    pub image: Pin,
    pub replaced: Option<Pin>,
}

impl Pinned {
    pub fn new(image: Pin, source: String) -> Self {
        Self {
            image,
            source,
            config: None,
            used_at: None,
        }
    }
}

/// How an image says that it is to be started.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ImageConfig {
    pub entrypoint: Vec<String>,
    pub command: Vec<String>,
    pub workdir: String,
    pub user: String,
    /// The directories that it declares as `VOLUME`, sorted.
    pub volumes: Vec<String>,
}

pub fn load(state: &State) -> Result<BTreeMap<Name, Pinned>> {
    let stored: Option<Stored> = files::read_json(&state.root().join(FILE), VERSION)?;
    Ok(stored.map(|stored| stored.pins).unwrap_or_default())
}

/// For as long as the file is held, `gc` removes no image, since one may be about to be pinned.
pub async fn keep_images_from_gc(state: &State) -> Result<File> {
    state
        .on_own_thread(|state| state.share_lock(NEW_IMAGES))
        .await
}

/// `None` while an image may be about to be pinned.
pub fn lock_images_for_gc(state: &State) -> Result<Option<File>> {
    state.try_lock(NEW_IMAGES)
}

/// Returns the pin that the name had before.
pub fn set(state: &State, name: Name, pinned: Pinned) -> Result<Option<Pinned>> {
    change(state, |pins| pins.insert(name, pinned))
}

/// Returns the pin that the name had.
pub fn remove(state: &State, name: &Name) -> Result<Option<Pinned>> {
    change(state, |pins| pins.remove(name))
}

fn change<T>(state: &State, edit: impl FnOnce(&mut BTreeMap<Name, Pinned>) -> T) -> Result<T> {
    let _lock = state.lock("images")?;
    let mut pins = load(state)?;
    let replaced = edit(&mut pins);
    files::write_json(
        &state.root().join(FILE),
        &Stored {
            version: VERSION,
            pins,
        },
    )?;
    Ok(replaced)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pinned(digit: usize) -> Pinned {
        Pinned::new(
            Pin::parse(&format!("sha256:{}", digit.to_string().repeat(64))).unwrap(),
            String::new(),
        )
    }

    #[test]
    fn writers_at_once_lose_no_pin() {
        let scratch = tempfile::tempdir().unwrap();
        let state = &State::open(scratch.path()).unwrap();
        std::thread::scope(|scope| {
            for digit in 0..8 {
                scope.spawn(move || {
                    set(
                        state,
                        Name::parse(&format!("p{digit}")).unwrap(),
                        pinned(digit),
                    )
                    .unwrap()
                });
            }
        });
        assert_eq!(load(state).unwrap().len(), 8);
    }

    #[test]
    fn a_damaged_or_later_file_is_reported_and_never_overwritten() {
        let scratch = tempfile::tempdir().unwrap();
        let state = State::open(scratch.path()).unwrap();
        let path = scratch.path().join(FILE);
        for (content, cause) in [
            ("{", "not valid"),
            (r#"{"version": 2, "pins": 7}"#, "a later format"),
            (
                r#"{"version": 1, "pins": {"a": {"image": "python:3"}}}"#,
                "is a tag",
            ),
        ] {
            std::fs::write(&path, content).unwrap();
            let error = set(&state, Name::parse("b").unwrap(), pinned(1)).unwrap_err();
            assert!(error.message.contains(cause), "{error}");
            assert_eq!(std::fs::read_to_string(&path).unwrap(), content);
        }
    }
}
