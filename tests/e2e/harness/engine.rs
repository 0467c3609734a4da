//! The engine, as seen with its own client.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::Command;
use std::{fs, thread};

use serde_json::Value;
use sha2::{Digest, Sha256};

use super::{Node, Ran, children_of};

#[track_caller]
pub fn docker(words: &str) -> String {
    Ran::of(Command::new("docker").args(words.split_whitespace()))
        .ok()
        .trim()
        .to_owned()
}

/// An image that a test made. It is removed when dropped.
pub struct TestImage(pub String);

impl TestImage {
    /// `instructions` follow a `FROM` of the base image.
    pub fn on_base(node: &Node, instructions: &str) -> Self {
        let context = tempfile::tempdir().unwrap();
        let base = format!(
            "agentnode-base:{}",
            &node.pin("base")["sha256:".len()..][..12]
        );
        let unique = format!("LABEL test={}", context.path().display());
        fs::write(
            context.path().join("Dockerfile"),
            format!("FROM {base}\n{unique}\n{instructions}\n"),
        )
        .unwrap();
        Self(docker(&format!(
            "build --quiet {}",
            context.path().display()
        )))
    }

    /// Nothing but one static program, `/hello`.
    pub fn static_only() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let script = r#"echo 'fn main() { std::fs::write("out", "made").unwrap(); println!("static"); }' > hello.rs
            rustc -C target-feature=+crt-static -C strip=symbols hello.rs && tar -c hello | docker import -"#;
        Self(
            Ran::of(
                Command::new("sh")
                    .args(["-ec", script])
                    .current_dir(dir.path()),
            )
            .ok()
            .trim()
            .into(),
        )
    }
}

impl Drop for TestImage {
    fn drop(&mut self) {
        let _ = Command::new("docker")
            .args(["rmi", "--force", &self.0])
            .output();
    }
}

impl Node {
    fn owner_filter(&self) -> Option<String> {
        // A node that has only run natively has not asked a daemon about itself.
        if !self.native("images").is_empty() && !self.path("state/engine.json").exists() {
            return None;
        }
        let file = self.path("state/owner").canonicalize().ok()?;
        let inode = fs::metadata(&file).ok()?.ino().to_be_bytes();
        let hash = Sha256::digest(
            [
                &fs::read(&file).ok()?,
                file.parent()?.as_os_str().as_encoded_bytes(),
                &inode,
            ]
            .concat(),
        );
        Some(format!(
            "--filter label=agentnode.owner={}",
            hex::encode(&hash[..8])
        ))
    }

    #[track_caller]
    pub fn docker(&self, words: &str) -> String {
        docker(
            &self
                .engine_url
                .as_ref()
                .map_or(words.into(), |url| format!("--host {url} {words}")),
        )
    }

    fn list(&self, listing: &str) -> Vec<String> {
        self.settle();
        let listed = match &self.namespace {
            Some(_) => listing
                .starts_with("ps")
                .then(|| self.kubectl("get pods --selector agentnode.owner --output name")),
            None => self
                .owner_filter()
                .map(|owner| self.docker(&format!("{listing} --quiet {owner}"))),
        };
        listed
            .unwrap_or_default()
            .lines()
            .map(String::from)
            .collect()
    }

    /// Waits for the processes that remove finished turns' containers, and start spares.
    pub fn settle(&self) {
        self.wait_for_deletions();
        let own = [
            b"AGENTNODE_CONFIG=",
            self.path("state").as_os_str().as_encoded_bytes(),
            b"\0",
        ]
        .concat();
        let has = |process: &fs::DirEntry, file, wanted: &[u8]| {
            fs::read(process.path().join(file))
                .is_ok_and(|it| memchr::memmem::find(&it, wanted).is_some())
        };
        for _ in 0..3000 {
            if !fs::read_dir("/proc")
                .unwrap()
                .flatten()
                .any(|it| has(&it, "cmdline", b"\0after-turn\0") && has(&it, "environ", &own))
            {
                return;
            }
            thread::sleep(std::time::Duration::from_millis(10));
        }
    }

    pub fn containers(&self) -> Vec<String> {
        self.settle();
        [self.list("ps --all"), self.native("containers")].concat()
    }

    /// A native container's directory outlasts it, as a volume does on Docker.
    pub fn has_no_container_left(&self) -> bool {
        self.jailers().is_empty() && self.list("ps --all").is_empty()
    }

    /// Docker has one for the workspace, and one for `HOME`.
    pub fn volumes_of_one_session(&self) -> usize {
        if self.native("images").is_empty() {
            2
        } else {
            1
        }
    }

    pub fn volumes(&self, role: &str) -> Vec<String> {
        self.settle();
        // Podman takes two filters as alternatives.
        let own = self.list("volume ls");
        let of_role = |name: &String| {
            self.docker(&format!(
                "volume ls --quiet --filter label=agentnode.role={role}"
            ))
            .contains(name)
        };
        let mut native = self.native("volumes");
        native.retain(|name| name.starts_with(&format!("agentnode-{role}-")));
        own.into_iter().filter(of_role).chain(native).collect()
    }

    /// The one container that is running.
    pub fn inspect(&self) -> Value {
        let [container] = &self.containers()[..] else {
            panic!("not one container")
        };
        serde_json::from_str::<Value>(&self.docker(&format!("inspect {container}"))).unwrap()[0]
            .take()
    }

    /// All that the engine was told of the one container that is running.
    pub fn description(&self) -> String {
        match &self.native("containers")[..] {
            [container] => {
                let plan = self.path(&format!("state/native/containers/{container}/plan"));
                String::from_utf8_lossy(&fs::read(plan).unwrap()).into()
            }
            _ => self.inspect().to_string(),
        }
    }

    /// The first process of that container.
    pub fn guest_pid(&self) -> String {
        match self.jailers().into_iter().find(|(_, verb)| verb == "run") {
            Some((jailer, _)) => children_of(&jailer.to_string()).remove(0),
            None => self.inspect()["State"]["Pid"].to_string(),
        }
    }

    /// As the machine's operator might.
    pub fn kill_containers(&self) {
        self.settle();
        self.kill_jailers();
        for container in self.list("ps --all") {
            self.docker(&format!("kill {container}"));
        }
    }

    /// As `docker volume prune` or a tidy user might. A native turn's are in its container's directory.
    pub fn lose_volumes(&self, role: &str) {
        let native = self.native("volumes");
        for name in self.volumes(role) {
            if native.contains(&name) {
                fs::remove_dir_all(self.path("state/native/volumes").join(name)).unwrap();
            } else {
                self.docker(&format!("volume rm {name}"));
            }
        }
    }

    /// Runs the script, with no agentnode, in the volume of this role. Of a session's, it takes `part`.
    pub fn tamper_with_volume(&self, role: &str, part: &str, script: &str) {
        let mut names = self.volumes(role);
        if self.native("volumes").contains(&names[0]) {
            self.host(&format!(
                "cd ../state/native/volumes/{}/{part}; {script}",
                names[0]
            ));
            return;
        }
        names.retain(|name| name.ends_with(part));
        let (volume, image) = (&names[0], self.pin("base"));
        self.host(&format!(
            "docker run --rm --network none -v {volume}:/volume -w /volume {image} {script}"
        ));
    }

    #[track_caller]
    pub fn assert_nothing_left(&self) {
        self.settle();
        let files = ["live", "scratch", "native/trash"]
            .into_iter()
            .flat_map(|dir| fs::read_dir(self.path("state").join(dir)))
            .flatten();
        // `gc` takes what a killed runner was writing, once it is old.
        let files = files
            .map(|entry| entry.unwrap().path().display().to_string())
            .filter(|path| !path.contains("/live/.tmp"));
        assert_eq!(
            [self.containers(), self.volumes("turn"), files.collect()].concat(),
            Vec::<String>::new()
        );
    }

    pub(super) fn remove_everything_owned(&self) {
        if let Some(name) = &self.namespace {
            return drop(
                self.as_administrator(&format!("delete namespace {name} --wait=false"))
                    .output(),
            );
        }
        for (listing, removal) in [("ps --all", ["rm", "-fv"]), ("volume ls", ["volume", "rm"])] {
            let names = self.list(listing);
            if !names.is_empty() {
                let _ = Command::new("docker")
                    .envs(self.engine_url.iter().map(|url| ("DOCKER_HOST", url)))
                    .args(removal)
                    .args(names)
                    .output();
            }
        }
    }

    /// Puts a relay before the engine that rewrites requests, as an engine that ignores a setting
    /// would. Returns its `DOCKER_HOST`.
    pub fn forgetful_engine(&self, from: &'static str, to: &'static str) -> String {
        let engine = std::env::var("DOCKER_HOST").unwrap_or("unix:///var/run/docker.sock".into());
        let socket = self.path(&format!("{}.sock", &hex::encode(Sha256::digest(from))[..8]));
        let listener = UnixListener::bind(&socket).unwrap();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let server = UnixStream::connect(engine.strip_prefix("unix://").unwrap()).unwrap();
                relay(
                    client.try_clone().unwrap(),
                    server.try_clone().unwrap(),
                    from,
                    to,
                );
                relay(server, client, "\0never", "");
            }
        });
        format!("unix://{}", socket.display())
    }
}

fn relay(mut source: UnixStream, mut sink: UnixStream, from: &'static str, to: &'static str) {
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(count @ 1..) = source.read(&mut buffer) {
            if let Some(at) = memchr::memmem::find(&buffer[..count], from.as_bytes()) {
                // Padded, so that the declared length still holds.
                buffer[at..at + from.len()]
                    .copy_from_slice(format!("{to:0$}", from.len()).as_bytes());
            }
            if sink.write_all(&buffer[..count]).is_err() {
                break;
            }
        }
        let _ = sink.shutdown(Shutdown::Both);
    });
}
