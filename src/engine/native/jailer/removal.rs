//! Removes a directory that a container could write to. It may be of any depth, under any permissions.

use std::env::set_current_dir;
use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use crate::{Step, groups, read_plan};

/// A directory on the way down, of which only subdirectories are left.
struct Level {
    name: OsString,
    identity: (u64, u64),
    subdirectories: Vec<OsString>,
}

/// Waits until no container has it.
pub fn remove(dir: &Path, is_container: bool) -> io::Result<()> {
    let lock = match File::open(dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        opened => opened?,
    };
    lock.lock()?;
    // Another process may have held the lock for the same purpose.
    if !dir.exists() {
        return Ok(());
    }
    // They are still there if its jailer was killed.
    if is_container && let Ok(plan) = read_plan(dir) {
        groups::remove(&plan.groups);
    }
    remove_tree(dir).step(format_args!("remove {}", dir.display()))
}

/// It goes in and out by the working directory, so it needs no long path, and no descriptor for each level.
fn remove_tree(top: &Path) -> io::Result<()> {
    set_current_dir(top.with_file_name("."))?;
    let mut levels = vec![enter(top.file_name().unwrap_or_default().into())?];
    while let Some(mut level) = levels.pop() {
        if let Some(name) = level.subdirectories.pop() {
            levels.push(level);
            levels.push(enter(name)?);
            continue;
        }
        set_current_dir("..")?;
        if let Some(above) = levels.last() {
            check_is_here(above.identity)?;
        }
        fs::remove_dir(&level.name)?;
    }
    Ok(())
}

/// Removes all in it that is no directory.
fn enter(name: OsString) -> io::Result<Level> {
    let found = fs::symlink_metadata(&name)?;
    if found.is_dir() && found.mode() & 0o700 != 0o700 {
        fs::set_permissions(&name, Permissions::from_mode(0o700))?;
    }
    let identity = (found.dev(), found.ino());
    set_current_dir(&name)?;
    check_is_here(identity)?;
    let mut subdirectories = Vec::new();
    for entry in fs::read_dir(".")? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            subdirectories.push(entry.file_name());
        } else {
            fs::remove_file(entry.file_name())?;
        }
    }
    Ok(Level {
        name,
        identity,
        subdirectories,
    })
}

/// A link, or a directory that was moved, must not lead to the user's files.
fn check_is_here(identity: (u64, u64)) -> io::Result<()> {
    let here = fs::metadata(".")?;
    if (here.dev(), here.ino()) == identity {
        return Ok(());
    }
    Err(io::Error::other("it changed meanwhile"))
}
