//! The container's control groups, which hold its limits.

use std::fs::{self, File};
use std::io::{self, Write};
use std::time::Duration;

use crate::Step;
use crate::plan::Group;

const REMOVAL_TRIES: u32 = 1000;
const BETWEEN_TRIES: Duration = Duration::from_millis(5);

#[derive(Default)]
pub struct Groups {
    /// The `tasks` file of each group of version 1.
    tasks: Vec<File>,
    of_version_2: Option<File>,
}

impl Groups {
    pub fn make(wanted: &[Group]) -> io::Result<Self> {
        let mut groups = Self::default();
        for group in wanted {
            let dir = &group.dir;
            fs::create_dir(dir).step(format_args!("make the control group {dir}"))?;
            for (file, value) in &group.settings {
                let mut setting = File::options().write(true).open(format!("{dir}/{file}"))?;
                setting
                    .write_all(value.as_bytes())
                    .step(format_args!("set {file} to {value}"))?;
            }
            if group.is_version_2 {
                groups.of_version_2 = Some(File::open(dir)?);
            } else {
                let tasks = File::options().write(true).open(format!("{dir}/tasks"))?;
                groups.tasks.push(tasks);
            }
        }
        Ok(groups)
    }

    /// The container is born in it, since a later move would wait for a lock of the whole machine.
    pub fn of_version_2(&self) -> Option<&File> {
        self.of_version_2.as_ref()
    }

    /// A thread that moves itself needs no such lock.
    pub fn join(&self) -> io::Result<()> {
        for mut tasks in &self.tasks {
            tasks.write_all(b"0")?;
        }
        Ok(())
    }
}

pub fn ran_out_of_memory(groups: &[Group]) -> bool {
    let counts_a_kill = |path: String| {
        let events = fs::read_to_string(path).unwrap_or_default();
        let mut counts = events
            .lines()
            .filter_map(|line| line.strip_prefix("oom_kill "));
        counts.any(|count| count != "0")
    };
    groups.iter().any(|group| {
        ["memory.events", "memory.oom_control"]
            .iter()
            .any(|file| counts_a_kill(format!("{}/{file}", group.dir)))
    })
}

/// A group is busy until the last of its processes has died.
pub fn remove(groups: &[Group]) {
    for group in groups {
        for _ in 0..REMOVAL_TRIES {
            match fs::remove_dir(&group.dir) {
                Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                    std::thread::sleep(BETWEEN_TRIES)
                }
                _ => break,
            }
        }
    }
}
