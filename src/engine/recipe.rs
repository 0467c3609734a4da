//! The recipes in `images/`.

use sha2::{Digest, Sha256};

use crate::error::{Error, Result};
use crate::policy::Pin;
use crate::text;

const FILES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/images.rs"));
/// Every recipe's context has these.
const COMMON_FILES: [&str; 3] = ["fetch.sh", "conda.py", "conda.txt"];

#[derive(Clone, Copy)]
pub struct Recipe(&'static str);

pub struct RecipeInputs {
    /// The image to add to. Without one, `base` starts from its public base.
    pub base: Option<Pin>,
    /// An image with pip, in which an agent is downloaded.
    pub python: Option<Pin>,
}

impl Recipe {
    pub const BASE: Self = Self("base");

    pub fn named(typed: &str) -> Result<Self> {
        let names = || {
            FILES
                .iter()
                .filter_map(|(path, _)| path.strip_suffix("/Dockerfile"))
                .filter(|name| *name != "guest")
        };
        let name = names().find(|name| name.eq_ignore_ascii_case(typed.trim()));
        name.map(Self).ok_or_else(|| {
            Error::usage(
                format!("there is no recipe `{typed}`"),
                text::suggest(typed, names()),
            )
        })
    }

    pub fn name(self) -> &'static str {
        self.0
    }

    /// Its Dockerfile and its context.
    pub fn files(self) -> Vec<(&'static str, &'static str)> {
        files_of(self.0)
    }

    /// What it downloads from, besides apt's and pip's indexes, as its file `hosts` lists them.
    pub fn hosts(self) -> impl Iterator<Item = &'static str> {
        let files = self.files().into_iter();
        files
            .filter(|(name, _)| *name == "hosts")
            .flat_map(|(_, text)| text.lines())
    }

    pub fn adds_an_agent(self) -> bool {
        self.0 != Self::BASE.0
    }

    pub(super) fn repository(self) -> String {
        format!("agentnode-{}", self.0)
    }

    /// Names all that its image is made from, if that starts with a pin.
    pub(super) fn tag_for(self, inputs: &RecipeInputs) -> Option<String> {
        let base = inputs.base.as_ref()?;
        let hash = Sha256::digest(format!("{base} {:?}", files_of(self.0)));
        Some(format!("from-{}", hex::encode(&hash[..16])))
    }
}

/// Each has its name in the build's context, and its content.
pub(super) fn files_of(recipe: &str) -> Vec<(&'static str, &'static str)> {
    let dir = format!("{recipe}/");
    let name_of = |path: &'static str| {
        path.strip_prefix(&dir)
            .or(COMMON_FILES.contains(&path).then_some(path))
    };
    FILES
        .iter()
        .filter_map(|(path, content)| Some((name_of(path)?, *content)))
        .collect()
}
