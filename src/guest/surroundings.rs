//! What the kernel says about this container.

use std::{fs, io};

const INTERFACE_UP: u32 = 0x1;

/// Interfaces other than loopback that are up. One whose state can't be read counts as up.
pub fn interfaces_up() -> io::Result<Vec<String>> {
    let is_down = |name: &str| {
        let flags = fs::read_to_string(format!("/sys/class/net/{name}/flags")).unwrap_or_default();
        u32::from_str_radix(flags.trim().trim_start_matches("0x"), 16).is_ok_and(|flags| flags & INTERFACE_UP == 0)
    };
    let table = fs::read_to_string("/proc/net/dev")?;
    let names = table.lines().filter_map(|line| Some(line.split_once(':')?.0.trim()));
    Ok(names.filter(|name| *name != "lo" && !is_down(name)).map(String::from).collect())
}

/// Reads a file of the container's control group, by its version 2 name or its version 1 name.
pub fn control_group(names: [&str; 2]) -> Option<String> {
    names.iter().find_map(|name| fs::read_to_string(format!("/sys/fs/cgroup/{name}")).ok())
}

pub fn peak_memory() -> Option<u64> {
    control_group(["memory.peak", "memory/memory.max_usage_in_bytes"])?.trim().parse().ok()
}

pub fn oom_kills() -> u64 {
    let events = control_group(["memory.events", "memory/memory.oom_control"]).unwrap_or_default();
    events.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or(0)
}

pub fn has_seccomp() -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    status.lines().any(|line| line.strip_prefix("Seccomp:").is_some_and(|mode| mode.trim() == "2"))
}
