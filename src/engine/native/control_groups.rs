//! Where this user may make control groups, and so which limits can be enforced.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use oci_spec::runtime::LinuxResources;
use rustix::fs::Access;
use rustix::process::geteuid;

use super::plan::Group;
use crate::policy::EngineLimit;
use crate::state::variable;

pub const TOP: &str = "/sys/fs/cgroup";
const CONTROLLERS: [(&str, EngineLimit); 3] = [
    ("memory", EngineLimit::Memory),
    ("cpu", EngineLimit::Cpus),
    ("pids", EngineLimit::Pids),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hierarchy {
    /// A tree for each controller.
    Version1,
    Version2,
    /// Version 2, where the user's systemd makes a scope for each container.
    Systemd,
}

#[derive(Debug)]
pub struct ControlGroups {
    pub hierarchy: Hierarchy,
    /// The group beneath which a container gets its own, from the top of its tree.
    pub parent: String,
    /// Those that can be used.
    pub controllers: Vec<&'static str>,
    /// Whether the kernel counts swap. A machine that has none needs no limit on it.
    pub counts_swap: bool,
    pub missing: BTreeSet<EngineLimit>,
}

impl ControlGroups {
    pub fn find() -> Self {
        let user = geteuid().as_raw();
        let named = variable("AGENTNODE_CGROUP");
        let hierarchy = if !Path::new(TOP).join("cgroup.controllers").exists() {
            Hierarchy::Version1
        } else if named.is_some() || user == 0 {
            Hierarchy::Version2
        } else {
            Hierarchy::Systemd
        };
        let parent = match (hierarchy, named) {
            (Hierarchy::Systemd, _) => format!("/user.slice/user-{user}.slice/user@{user}.service"),
            (_, Some(named)) => format!("/{}", named.trim().trim_matches('/')),
            (_, None) => format!("/agentnode-{user}"),
        };
        let mut found = Self {
            hierarchy,
            parent,
            controllers: Vec::new(),
            counts_swap: false,
            missing: BTreeSet::new(),
        };
        for (controller, limit) in CONTROLLERS {
            if found.can_use(controller) {
                found.controllers.push(controller);
            } else {
                found.missing.insert(limit);
            }
        }
        let limits_memory = found.controllers.contains(&"memory");
        let swap_file = format!(
            "{}/{}",
            found.dir("memory", &found.parent),
            found.swap_file()
        );
        found.counts_swap = limits_memory && Path::new(&swap_file).exists();
        if !limits_memory || (!found.counts_swap && machine_has_swap()) {
            found.missing.insert(EngineLimit::Swap);
        }
        found
    }

    /// Where a group is, for that controller.
    pub fn dir(&self, controller: &str, group: &str) -> String {
        match self.hierarchy {
            Hierarchy::Version1 => format!("{TOP}/{controller}{group}"),
            Hierarchy::Version2 | Hierarchy::Systemd => format!("{TOP}{group}"),
        }
    }

    fn swap_file(&self) -> &'static str {
        match self.hierarchy {
            Hierarchy::Version1 => "memory.memsw.limit_in_bytes",
            Hierarchy::Version2 | Hierarchy::Systemd => "memory.swap.max",
        }
    }

    /// Makes the parent, where this user may.
    fn can_use(&self, controller: &str) -> bool {
        let dir = self.dir(controller, &self.parent);
        let lists_it = |file: &str| {
            let list = fs::read_to_string(format!("{dir}/{file}")).unwrap_or_default();
            list.split_whitespace().any(|name| name == controller)
        };
        if self.hierarchy == Hierarchy::Systemd {
            return Path::new(&runtime_dir()).join("systemd/private").exists()
                && lists_it("cgroup.controllers");
        }
        // A plain directory would take every setting, and enforce none.
        let is_a_group = |dir: &Path| dir.join("cgroup.procs").exists();
        let is_writable = rustix::fs::access(&dir, Access::WRITE_OK).is_ok();
        let dir = Path::new(&dir);
        let is_made = || dir.parent().is_some_and(is_a_group) && fs::create_dir(dir).is_ok();
        if !(is_writable || is_made()) || !is_a_group(dir) {
            return false;
        }
        if self.hierarchy == Hierarchy::Version1 || lists_it("cgroup.subtree_control") {
            return true;
        }
        for above in dir.parent().into_iter().chain([dir]) {
            let _ = fs::write(
                above.join("cgroup.subtree_control"),
                format!("+{controller}"),
            );
        }
        lists_it("cgroup.subtree_control")
    }

    /// How to get the limits that are missing.
    pub fn fix(&self) -> String {
        let parent = &self.parent;
        if self.missing.iter().eq(&[EngineLimit::Swap]) {
            return "boot with `swapaccount=1`, or switch swap off".into();
        }
        match self.hierarchy {
            Hierarchy::Version1 => format!(
                "have root hand you a subtree of cgroup v1: `sudo install -d -o {} {TOP}/{{memory,cpu,pids}}{parent}`",
                geteuid().as_raw()
            ),
            Hierarchy::Version2 => format!(
                "set AGENTNODE_CGROUP to a group of yours that has the cpu, memory and pids controllers, and no process; {parent} is none"
            ),
            Hierarchy::Systemd => "log in through systemd, or run `sudo loginctl enable-linger $USER`, and have it \
                delegate the controllers: put `Delegate=cpu memory pids` under [Service] with `sudo systemctl edit user@.service`"
                .into(),
        }
    }

    /// The groups that the jailer makes, for a container whose own is `group`.
    pub fn to_make(&self, group: &str, resources: &LinuxResources) -> Vec<Group> {
        let mut groups: Vec<Group> = Vec::new();
        if self.hierarchy == Hierarchy::Systemd {
            return groups;
        }
        for controller in &self.controllers {
            let dir = self.dir(controller, group);
            let settings = self.settings(controller, Wanted::of(resources));
            let settings = settings
                .into_iter()
                .map(|(file, value)| (file.into(), value));
            match groups.iter_mut().find(|group| group.dir == dir) {
                Some(shared) => shared.settings.extend(settings),
                None => groups.push(Group {
                    dir,
                    is_version_2: self.hierarchy == Hierarchy::Version2,
                    settings: settings.collect(),
                }),
            }
        }
        groups
    }

    fn settings(&self, controller: &str, wanted: Wanted) -> Vec<(&'static str, String)> {
        let Wanted {
            memory,
            quota,
            period,
            processes,
        } = wanted;
        let mut settings = match (controller, self.hierarchy) {
            ("memory", Hierarchy::Version1) => vec![
                ("memory.limit_in_bytes", memory.to_string()),
                (self.swap_file(), memory.to_string()),
            ],
            ("memory", _) => vec![
                ("memory.max", memory.to_string()),
                (self.swap_file(), "0".into()),
            ],
            ("cpu", Hierarchy::Version1) => vec![
                ("cpu.cfs_period_us", period.to_string()),
                ("cpu.cfs_quota_us", quota.to_string()),
            ],
            ("cpu", _) => vec![("cpu.max", format!("{quota} {period}"))],
            _ => vec![("pids.max", processes.to_string())],
        };
        settings.retain(|(file, _)| self.counts_swap || *file != self.swap_file());
        settings
    }

    /// The words before the jailer's own, where systemd makes its group.
    pub fn scope(&self, resources: &LinuxResources) -> Vec<String> {
        if self.hierarchy != Hierarchy::Systemd || self.controllers.is_empty() {
            return Vec::new();
        }
        let Wanted {
            memory,
            quota,
            period,
            processes,
        } = Wanted::of(resources);
        let properties = [
            // Otherwise systemd would end the whole container when one process runs out of memory.
            "Delegate=yes".into(),
            format!("MemoryMax={memory}"),
            "MemorySwapMax=0".into(),
            format!("CPUQuota={}%", (quota * 100 / period).max(1)),
            format!("TasksMax={processes}"),
        ];
        let words = ["systemd-run", "--user", "--scope", "--quiet", "--collect"].map(String::from);
        let properties = properties.map(|property| format!("--property={property}"));
        words.into_iter().chain(properties).collect()
    }
}

#[derive(Clone, Copy)]
struct Wanted {
    memory: i64,
    quota: i64,
    period: i64,
    processes: i64,
}

impl Wanted {
    /// A limit that is left out becomes 0, under which nothing starts.
    fn of(resources: &LinuxResources) -> Self {
        let cpu = resources.cpu().clone().unwrap_or_default();
        Self {
            memory: resources
                .memory()
                .and_then(|memory| memory.limit())
                .unwrap_or(0),
            quota: cpu.quota().unwrap_or(0),
            period: cpu.period().unwrap_or(1) as i64,
            processes: resources.pids().map_or(0, |pids| pids.limit()),
        }
    }
}

/// Where the user's systemd listens.
pub fn runtime_dir() -> String {
    variable("XDG_RUNTIME_DIR").unwrap_or_else(|| format!("/run/user/{}", geteuid().as_raw()))
}

fn machine_has_swap() -> bool {
    fs::read_to_string("/proc/swaps").is_ok_and(|table| table.lines().count() > 1)
}
