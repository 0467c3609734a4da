//! The native engine, as seen in the state directory.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

use super::{Node, eventually};

/// Where `make test` pins the images, and imports them.
pub fn shared_state() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("state")
}

fn names_in(dir: PathBuf) -> Vec<String> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries
        .map(|entry| entry.file_name().into_string().unwrap())
        .collect()
}

impl Node {
    /// Gives its store the images of `make test`, by links, which `gc` leaves alone.
    pub fn with_native_images(self) -> Self {
        let (shared, own) = (
            shared_state().join("native/images"),
            self.path("state/native/images"),
        );
        fs::create_dir_all(&own).unwrap();
        let images = names_in(shared.clone());
        assert!(
            !images.is_empty(),
            "the native engine's images are missing: run `make test`"
        );
        for image in images {
            std::os::unix::fs::symlink(shared.join(&image), own.join(image)).unwrap();
        }
        self
    }

    /// What one of the engine's directories has.
    pub fn native(&self, dir: &str) -> Vec<String> {
        names_in(self.path("state/native").join(dir))
    }

    /// Those that work in this node's state directory, with the first word after each one's name.
    pub fn jailers(&self) -> Vec<(Pid, String)> {
        let own = self.path("state/native/support");
        let mut jailers = Vec::new();
        for process in fs::read_dir("/proc").unwrap().flatten() {
            let line = fs::read_to_string(process.path().join("cmdline")).unwrap_or_default();
            if let [program, verb, ..] = line.split('\0').collect::<Vec<_>>()[..]
                && Path::new(program).starts_with(&own)
                && let Ok(pid) = process.file_name().to_str().unwrap().parse()
            {
                jailers.push((Pid::from_raw(pid).unwrap(), verb.into()));
            }
        }
        jailers
    }

    /// As the machine's operator might. Each container dies with its jailer.
    pub fn kill_jailers(&self) {
        for (pid, _) in self.jailers().into_iter().filter(|(_, verb)| verb == "run") {
            let _ = kill_process(pid, Signal::KILL);
        }
    }

    /// The control groups of containers whose jailers were killed go too.
    pub(super) fn remove_native_containers(&self) {
        if self.native("containers").is_empty() {
            return;
        }
        self.kill_jailers();
        let Some(release) = self.native("support").pop() else {
            return;
        };
        let jailer = self
            .path("state/native/support")
            .join(release)
            .join("jailer");
        for container in self.native("containers") {
            let mut removal = std::process::Command::new(&jailer);
            removal.args(["remove-container", &format!("containers/{container}")]);
            let _ = removal.current_dir(self.path("state/native")).output();
        }
    }

    pub(super) fn wait_for_deletions(&self) {
        if !self.native("trash").is_empty() {
            eventually("the trash is emptied", Duration::from_secs(60), || {
                self.native("trash").is_empty() || self.jailers().is_empty()
            });
        }
    }
}
