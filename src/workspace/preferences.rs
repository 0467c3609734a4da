//! What the user has told git about how they like to be shown things.

use std::path::Path;

use super::git::{answer, git};

/// The setting as it holds in `dir`. `None` if it isn't set, or git can't say.
pub fn git_preference(dir: &Path, key: &str) -> Option<String> {
    let value = answer(git(dir).args(["config", "--get", key])).ok()??;
    Some(String::from_utf8(value).ok()?.trim().to_owned())
}
