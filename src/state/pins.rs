//! The images that the user has pinned, by name, in `images.json`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{State, files};
use crate::error::Result;
use crate::policy::{Name, Pin};

const FILE: &str = "images.json";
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
}

pub fn load(state: &State) -> Result<BTreeMap<Name, Pinned>> {
    let stored: Option<Stored> = files::read_json(&state.root().join(FILE), VERSION)?;
    Ok(stored.map(|stored| stored.pins).unwrap_or_default())
}

/// Returns the pin that the name had before.
pub fn set(state: &State, name: Name, pinned: Pinned) -> Result<Option<Pinned>> {
    let _lock = state.lock("images")?;
    let mut pins = load(state)?;
    let replaced = pins.insert(name, pinned);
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
        Pinned {
            image: Pin::parse(&format!("sha256:{}", digit.to_string().repeat(64))).unwrap(),
            source: String::new(),
        }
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
