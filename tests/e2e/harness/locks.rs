//! Holds the state directory's locks, as another run would.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;
use std::process::Child;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{Node, eventually};

impl Node {
    /// Until the file is dropped.
    pub fn hold_lock(&self, name: &str) -> File {
        fs::create_dir_all(self.path("state/locks")).unwrap();
        let file = File::create(self.path("state/locks").join(name)).unwrap();
        file.lock().unwrap();
        file
    }
}

#[track_caller]
pub fn wait_until_awaited(lock: &File) {
    let inode = format!(":{} ", lock.metadata().unwrap().ino());
    eventually(
        "something waits for the lock",
        Duration::from_secs(60),
        || {
            fs::read_to_string("/proc/locks")
                .unwrap()
                .lines()
                .any(|line| line.contains("->") && line.contains(&inode))
        },
    );
}

/// For a turn whose script reads a line and prints it.
#[track_caller]
pub fn assert_echoes(turn: &mut Child) {
    turn.stdin.as_mut().unwrap().write_all(b"served\n").unwrap();
    let stdout = turn.stdout.as_mut().unwrap();
    let ready = poll(
        &mut [PollFd::new(stdout, PollFlags::IN)],
        Some(&Timespec {
            tv_sec: 30,
            tv_nsec: 0,
        }),
    )
    .unwrap();
    assert_eq!(ready, 1, "the turn is not served");
    let mut echo = [0; 7];
    stdout.read_exact(&mut echo).unwrap();
    assert_eq!(&echo, b"served\n");
}
