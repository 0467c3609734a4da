//! Holds the command still while the runner is silent, since nobody then watches its limits.

use std::collections::BTreeSet;
use std::fs;

use crate::sys;

const EVERY_OTHER_PROCESS: i32 = -1;

pub struct Frozen {
    /// A shell's suspended jobs, which must stay so.
    stopped_before: BTreeSet<i32>,
}

impl Frozen {
    pub fn freeze() -> Self {
        let frozen = Self {
            stopped_before: processes()
                .into_iter()
                .filter(|pid| is_stopped(*pid))
                .collect(),
        };
        frozen.hold();
        frozen
    }

    /// A process can set a timer that wakes it, so this is repeated.
    pub fn hold(&self) {
        sys::signal(EVERY_OTHER_PROCESS, sys::SIGSTOP);
    }

    /// Children go first, so that no shell sees its job stopped.
    pub fn thaw(self) {
        for pid in processes().into_iter().rev() {
            if !self.stopped_before.contains(&pid) {
                sys::signal(pid, sys::SIGCONT);
            }
        }
    }
}

/// Returns when no process but the guest is left.
pub fn kill_everything() {
    loop {
        sys::signal(EVERY_OTHER_PROCESS, sys::SIGKILL);
        match sys::reap() {
            sys::Reaped::Child { .. } => {}
            sys::Reaped::NoneEnded => std::thread::sleep(std::time::Duration::from_millis(1)),
            sys::Reaped::NoneLeft => return,
        }
    }
}

fn processes() -> BTreeSet<i32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .filter(|pid| *pid != 1)
        .collect()
}

fn is_stopped(pid: i32) -> bool {
    let stat = fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
    // The state follows the program's name, which is in brackets and may hold anything.
    stat.rsplit(|byte| *byte == b')')
        .next()
        .is_some_and(|rest| rest.starts_with(b" T"))
}
