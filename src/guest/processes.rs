//! The container's processes, as `/proc` shows them.

use std::collections::BTreeSet;
use std::fs;

use crate::sys;

pub const EVERY_OTHER: i32 = -1;

pub struct Process {
    pub pid: i32,
    pub is_stopped: bool,
    parent: i32,
    session: i32,
}

/// All but the guest, oldest first.
pub fn all() -> Vec<Process> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids: BTreeSet<i32> = entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .filter(|pid| *pid != 1)
        .collect();
    pids.into_iter().filter_map(read).collect()
}

fn read(pid: i32) -> Option<Process> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The fields follow the program's name, which is in brackets and may hold anything.
    let fields = str::from_utf8(stat.rsplit(|byte| *byte == b')').next()?).ok()?;
    let [state, parent, _group, session, ..] = fields.split_whitespace().collect::<Vec<_>>()[..]
    else {
        return None;
    };
    Some(Process {
        pid,
        is_stopped: state == "T",
        parent: parent.parse().ok()?,
        session: session.parse().ok()?,
    })
}

/// Kills `root`, its session and their descendants. All are stopped first, so that none can fork away.
pub fn kill_tree(root: i32) {
    sys::signal(-root, sys::SIGSTOP);
    let mut tree = BTreeSet::from([root]);
    loop {
        let known = tree.len();
        for process in all() {
            if (process.session == root || tree.contains(&process.parent))
                && tree.insert(process.pid)
            {
                sys::signal(process.pid, sys::SIGSTOP);
            }
        }
        if tree.len() == known {
            break;
        }
    }
    for pid in tree {
        sys::signal(pid, sys::SIGKILL);
    }
}
