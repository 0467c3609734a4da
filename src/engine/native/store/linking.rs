//! Starts an image with the files of one that has its first layers. They share each file, and so its room.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use crate::engine::native::owner::Owner;

/// `to` exists. No link is followed, and no container can change `from` meanwhile.
pub fn link_all(from: &Path, to: &Path, owner: Owner) -> io::Result<()> {
    let mut pending = vec![PathBuf::new()];
    while let Some(dir) = pending.pop() {
        for entry in fs::read_dir(from.join(&dir))? {
            let entry = entry?;
            let path = dir.join(entry.file_name());
            if entry.file_type()?.is_dir() {
                fs::create_dir(to.join(&path))?;
                owner.give(to.join(&path))?;
                pending.push(path);
            } else {
                link_or_copy(&entry.path(), &to.join(path), owner)?;
            }
        }
        let model = from.join(&dir).metadata()?;
        let made = File::open(to.join(&dir))?;
        made.set_permissions(model.permissions())?;
        made.set_modified(model.modified()?)?;
    }
    Ok(())
}

fn link_or_copy(from: &Path, to: &Path, owner: Owner) -> io::Result<()> {
    match fs::hard_link(from, to) {
        Err(error)
            if [ErrorKind::CrossesDevices, ErrorKind::TooManyLinks].contains(&error.kind()) => {}
        linked => return linked,
    }
    let model = from.symlink_metadata()?;
    if model.is_symlink() {
        symlink(fs::read_link(from)?, to)?;
        return owner.give(to);
    }
    let mut copy = File::create_new(to)?;
    io::copy(&mut File::open(from)?, &mut copy)?;
    owner.give(to)?;
    copy.set_permissions(model.permissions())?;
    copy.set_modified(model.modified()?)
}
