//! Who a container's one user is on the host. Every file of an image, and all that a turn writes, is theirs.

use std::ffi::OsStr;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;

use rustix::fs::{AtFlags, CWD, Gid, Uid};
use rustix::io::Errno;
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
        // In a user namespace, our own id doesn't tell. The kernel's files are root's.
        let root = std::fs::metadata("/proc/sys").map_or(0, |dir| dir.uid());
        if geteuid().as_raw() == root {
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
        match rustix::fs::chownat(
            dir,
            name,
            Some(user),
            Some(group),
            AtFlags::SYMLINK_NOFOLLOW,
        ) {
            Err(Errno::INVAL) => Err(io::Error::other(format!(
                "root's containers run as uid {FOR_ROOT}, which this user namespace lacks, so run as another user"
            ))),
            given => Ok(given?),
        }
    }

    pub fn give(self, path: impl AsRef<OsStr>) -> io::Result<()> {
        self.give_in(CWD, path.as_ref())
    }
}
