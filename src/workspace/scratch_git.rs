//! Runs git on plain files in a directory of our own, where no repository or setting has a say.

use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use super::git::git;
use crate::state::files;

/// A private directory in `scratch`, which is made if need be.
pub(super) fn private_dir(scratch: &Path) -> io::Result<TempDir> {
    files::create_private_dir(scratch)?;
    tempfile::Builder::new()
        .permissions(PermissionsExt::from_mode(0o700))
        .tempdir_in(scratch)
}

pub(super) fn scratch_git(dir: &Path) -> Command {
    let mut command = git(dir);
    command.args(["-c", "core.attributesFile=/dev/null"]);
    command.envs([
        // Otherwise git would look for a repository above `dir`.
        ("GIT_DIR", "/dev/null"),
        ("GIT_CONFIG_GLOBAL", "/dev/null"),
        ("GIT_CONFIG_NOSYSTEM", "1"),
        ("GIT_ATTR_NOSYSTEM", "1"),
    ]);
    command.env_remove("GIT_CONFIG_COUNT");
    command.env_remove("GIT_CONFIG_PARAMETERS");
    command
}
