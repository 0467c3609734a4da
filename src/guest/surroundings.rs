//! What the kernel says about this container.

use std::path::PathBuf;
use std::sync::LazyLock;
use std::{fs, io};

use crate::wire::message::{HAS_CAPABILITIES, WRITABLE};

const INTERFACE_UP: u32 = 0x1;

/// Interfaces other than loopback that are up. One whose state can't be read counts as up.
pub fn interfaces_up() -> io::Result<Vec<String>> {
    let is_down = |name: &str| {
        let flags = fs::read_to_string(format!("/sys/class/net/{name}/flags")).unwrap_or_default();
        u32::from_str_radix(flags.trim().trim_start_matches("0x"), 16)
            .is_ok_and(|flags| flags & INTERFACE_UP == 0)
    };
    let table = fs::read_to_string("/proc/net/dev")?;
    let names = table
        .lines()
        .filter_map(|line| Some(line.split_once(':')?.0.trim()));
    Ok(names
        .filter(|name| *name != "lo" && !is_down(name))
        .map(String::from)
        .collect())
}

/// The container's group of cgroup v2. That is the top, unless it shares its machine's view of them.
static OWN_GROUP: LazyLock<Option<String>> = LazyLock::new(|| {
    fs::metadata("/sys/fs/cgroup/cgroup.controllers").ok()?;
    let table = fs::read_to_string("/proc/self/cgroup").ok()?;
    let path = format!(
        "/sys/fs/cgroup{}",
        table.lines().find_map(|line| line.strip_prefix("0::"))?
    );
    Some(if fs::metadata(&path).is_ok() {
        path
    } else {
        "/sys/fs/cgroup".into()
    })
});

/// Reads a file of the container's control group, by its version 2 name or its version 1 name.
pub fn control_group([current, old]: [&str; 2]) -> Option<String> {
    let path = OWN_GROUP.as_ref().map_or_else(
        || format!("/sys/fs/cgroup/{old}"),
        |group| format!("{group}/{current}"),
    );
    fs::read_to_string(path).ok()
}

/// As `GuestMessage::Ready` gives them. One that isn't set is the largest number.
pub fn limits() -> Vec<u64> {
    let Some(group) = &*OWN_GROUP else {
        return Vec::new();
    };
    let numbers = |name: &str| -> Option<Vec<u64>> {
        fs::read_to_string(format!("{group}/{name}"))
            .ok()?
            .split_whitespace()
            .map(|word| word.parse().ok())
            .collect()
    };
    let single = |name| numbers(name)?.first().copied();
    let has_no_swap =
        || fs::read_to_string("/proc/swaps").map_or(true, |table| table.lines().count() < 2);
    let millicpus = match numbers("cpu.max").as_deref() {
        Some([quota, period]) => quota.saturating_mul(1000).checked_div(*period),
        _ => None,
    };
    let swap = single("memory.swap.max").or_else(|| has_no_swap().then_some(0));
    [single("memory.max"), swap, millicpus, single("pids.max")]
        .map(|limit| limit.unwrap_or(u64::MAX))
        .into()
}

pub fn peak_memory() -> Option<u64> {
    control_group(["memory.peak", "memory/memory.max_usage_in_bytes"])?
        .trim()
        .parse()
        .ok()
}

pub fn oom_kills() -> u64 {
    let events = control_group(["memory.events", "memory/memory.oom_control"]).unwrap_or_default();
    events
        .lines()
        .find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
        .unwrap_or(0)
}

/// A field of this process's status.
pub fn status(name: &str) -> Option<String> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    line.split_whitespace().next().map(String::from)
}

/// Whether root is the only user that this container's namespace has.
pub fn has_one_user() -> bool {
    let map = fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    matches!(
        map.split_whitespace().collect::<Vec<_>>()[..],
        ["0", _, "1"]
    )
}

/// gVisor is a kernel of its own, which always gives this date, and filters its own calls to the host's.
pub fn is_gvisor() -> bool {
    fs::read_to_string("/proc/version")
        .is_ok_and(|version| version.contains("Sun Jan 10 15:06:54 PST 2016"))
}

/// The protections that this process lacks, whatever the engine says.
pub fn lacking() -> Vec<String> {
    let checks = [
        (
            "has no seccomp filter",
            status("Seccomp").is_some_and(|mode| mode == "2") || is_gvisor(),
        ),
        (
            HAS_CAPABILITIES,
            status("CapBnd").is_some_and(|set| set.bytes().all(|digit| digit == b'0')),
        ),
        ("may gain privileges", crate::sys::has_no_new_privileges()),
    ];
    checks
        .into_iter()
        .filter(|(_, holds)| !holds)
        .map(|(fault, _)| fault.into())
        .collect()
}

/// With their threads.
pub fn processes() -> u32 {
    let counted = control_group(["pids.current", "pids/pids.current"])
        .and_then(|count| count.trim().parse().ok());
    counted.filter(|count| *count > 0).unwrap_or_else(|| {
        let all = fs::read_dir("/proc").into_iter().flatten().flatten();
        let numbered = all.filter(|entry| {
            entry
                .file_name()
                .as_encoded_bytes()
                .iter()
                .all(u8::is_ascii_digit)
        });
        numbered
            .map(|process| {
                fs::read_dir(process.path().join("task")).map_or(0, Iterator::count) as u32
            })
            .sum()
    })
}

/// The kernel's own, which hold no disk.
pub const NOT_ON_DISK: [&str; 3] = ["/proc", "/sys", "/dev"];

/// A service has more than the usual ones, and a cluster's runtime may mount one for each `VOLUME` of the image.
/// A build can write anywhere.
pub fn writable_dirs() -> Vec<PathBuf> {
    let table = fs::read_to_string("/proc/self/mounts").unwrap_or_default();
    let mut dirs = Vec::from(WRITABLE.map(PathBuf::from));
    for line in table.lines() {
        let [_, path, kind, options, ..] = line.split(' ').collect::<Vec<_>>()[..] else {
            continue;
        };
        let path = PathBuf::from(path.replace("\\040", " "));
        if !options.starts_with("rw") {
            continue;
        }
        if path.parent().is_none() {
            if status("Uid").is_some_and(|user| user == "0") {
                return vec![path];
            }
            continue;
        }
        let is_in_memory = path.starts_with("/run") && kind == "tmpfs";
        let is_known = NOT_ON_DISK
            .iter()
            .chain(&WRITABLE)
            .any(|known| path.starts_with(known));
        if path.is_dir() && !is_in_memory && !is_known {
            dirs.push(path);
        }
    }
    dirs
}
