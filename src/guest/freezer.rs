//! Holds every command still: while the runner is silent, since nobody then watches the limits, and while
//! files that keep changing are read.

use std::collections::BTreeSet;

use crate::processes::{self, EVERY_OTHER};
use crate::sys;

pub struct Frozen {
    /// A shell's suspended jobs, which must stay so.
    stopped_before: BTreeSet<i32>,
}

impl Frozen {
    pub fn freeze() -> Self {
        let stopped = processes::all()
            .into_iter()
            .filter(|process| process.is_stopped);
        let frozen = Self {
            stopped_before: stopped.map(|process| process.pid).collect(),
        };
        frozen.hold();
        frozen
    }

    /// A process can set a timer that wakes it, so this is repeated.
    pub fn hold(&self) {
        sys::signal(EVERY_OTHER, sys::SIGSTOP);
    }

    /// Children go first, so that no shell sees its job stopped.
    pub fn thaw(self) {
        for process in processes::all().into_iter().rev() {
            if !self.stopped_before.contains(&process.pid) {
                sys::signal(process.pid, sys::SIGCONT);
            }
        }
    }
}

/// Returns when no process but the guest is left.
pub fn kill_everything() {
    loop {
        sys::signal(EVERY_OTHER, sys::SIGKILL);
        match sys::reap() {
            sys::Reaped::Child { .. } => {}
            sys::Reaped::NoneEnded => std::thread::sleep(std::time::Duration::from_millis(1)),
            sys::Reaped::NoneLeft => return,
        }
    }
}
