//! Who a container's one user is on the host. Every file of an image, and all that a turn writes, is theirs.

use std::ffi::OsStr;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;

use rustix::fs::{AtFlags, CWD, Gid, Uid};
use rustix::process::{getegid, geteuid};

/// It is above the ranges that login managers, `/etc/subuid` and systemd's containers use.
const FOR_ROOT: u32 = 1_900_001_000;

#[derive(Clone, Copy)]
pub struct Owner {
    pub user: u32,
    pub group: u32,
}

impl Owner {
    /// The user, unless that is root: the kernel lets uid 0 do much, even with no capability.
    pub fn of_containers() -> Self {
        // The root of a user namespace is an ordinary user, and doesn't own the kernel's files.
        let is_of_the_machine =
            || std::fs::metadata("/proc/sys").map_or(true, |dir| dir.uid() == 0);
        if geteuid().is_root() && is_of_the_machine() {
            return Self {
                user: FOR_ROOT,
                group: FOR_ROOT,
            };
        }
        Self {
            user: geteuid().as_raw(),
            group: getegid().as_raw(),
        }
    }

    /// A link itself is given, and never its target. This clears a file's setuid bit.
    pub fn give_in(self, dir: impl AsFd, name: &OsStr) -> io::Result<()> {
        let (user, group) = (Uid::from_raw(self.user), Gid::from_raw(self.group));
        rustix::fs::chownat(
            dir,
            name,
            Some(user),
            Some(group),
            AtFlags::SYMLINK_NOFOLLOW,
        )?;
        Ok(())
    }

    pub fn give(self, path: impl AsRef<OsStr>) -> io::Result<()> {
        self.give_in(CWD, path.as_ref())
    }
}
