//! The engines that the conformance suite runs on, and those that a test starts for itself.

use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use super::{Node, Ran, command_lines, eventually};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Docker,
    Podman,
    RootlessPodman,
    /// Where a pod may take its own network down.
    Kubernetes,
    /// Pod Security `restricted`, with NetworkPolicy enforced.
    RestrictedKubernetes,
    /// On the machine of `scripts/machine.sh`.
    CurrentDocker,
    /// Likewise, without root.
    CurrentPodman,
    Native,
}

/// For a test whose subject each of these does in a way of its own.
pub const LOCAL: [Kind; 2] = [Kind::Native, Kind::Docker];

/// See `scripts/engine.sh`. It ends when this is dropped, or when the tests do.
pub struct OwnEngine {
    script: Child,
    pub dir: PathBuf,
}

static PODMAN: LazyLock<OwnEngine> = LazyLock::new(|| OwnEngine::start("podman"));
static ROOTLESS_PODMAN: LazyLock<OwnEngine> = LazyLock::new(|| OwnEngine::start("rootless-podman"));

impl OwnEngine {
    pub fn start(kind: &str) -> Self {
        let mut script = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/engine.sh"));
        script.args([kind, &base_tag(), "agentnode-awkward"]);
        let mut script = script
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let dir = BufReader::new(script.stdout.take().unwrap())
            .lines()
            .next()
            .expect("the engine did not start");
        Self {
            script,
            dir: dir.unwrap().into(),
        }
    }

    pub fn url(&self) -> String {
        format!("unix://{}/engine.sock", self.dir.display())
    }

    /// Kills it with all its containers, as a crash of its machine would, and starts it again.
    pub fn restart(&self) {
        std::fs::write(self.dir.join("restart"), "").unwrap();
        eventually("the engine is back", Duration::from_secs(120), || {
            !self.dir.join("restart").exists()
        });
    }
}

impl Drop for OwnEngine {
    fn drop(&mut self) {
        let _ = self.script.wait();
    }
}

pub fn podman(kind: Kind) -> &'static OwnEngine {
    if kind == Kind::Podman {
        &PODMAN
    } else {
        &ROOTLESS_PODMAN
    }
}

pub fn machine_dir() -> String {
    std::env::var("MACHINE_DIR").expect("there is no machine: run `make test-current`")
}

pub fn machine_url(socket: &str) -> String {
    format!("unix://{}/{socket}.sock", machine_dir())
}

fn base_tag() -> String {
    format!(
        "agentnode-base:{}",
        &Node::on_docker().pin("base")["sha256:".len()..][..12]
    )
}

/// Never the developer's own cluster.
pub fn cluster_dir() -> PathBuf {
    std::env::var_os("CLUSTER_DIR")
        .expect("there is no cluster: run `make test-kubernetes`")
        .into()
}

impl Kind {
    pub fn is_cluster(self) -> bool {
        matches!(self, Self::Kubernetes | Self::RestrictedKubernetes)
    }

    /// Whether a process whose command line starts so is on the engine's machine.
    pub fn runs(self, start: &str) -> bool {
        if !matches!(self, Self::CurrentDocker | Self::CurrentPodman) {
            return command_lines().iter().any(|line| line.starts_with(start));
        }
        let listed =
            Ran::of(Command::new(format!("{}/ssh", machine_dir())).arg("ps -eo args")).ok();
        listed.lines().any(|line| line.starts_with(start))
    }
}

impl Node {
    pub fn on(kind: Kind) -> Self {
        match kind {
            Kind::Docker => Self::on_docker(),
            Kind::Native => Self::on_docker()
                .with_native_images()
                .with_env("AGENTNODE_ENGINE", "native"),
            Kind::Podman => Self::on_docker().at(&podman(kind).url()),
            Kind::RootlessPodman => Self::on_docker()
                .at(&podman(kind).url())
                .with_env("AGENTNODE_WAIVE", "memory,swap,cpus,pids"),
            Kind::Kubernetes => Self::in_namespace(""),
            Kind::RestrictedKubernetes => {
                Self::in_namespace("pod-security.kubernetes.io/enforce=restricted enforced=yes")
            }
            Kind::CurrentPodman => Self::on_docker().at(&machine_url("podman")),
            Kind::CurrentDocker => {
                // containerd's store gives an image another ID.
                let node = Self::on_docker().at(&machine_url("docker"));
                let pins = node.path("state/images.json");
                let text = std::fs::read_to_string(&pins).unwrap();
                std::fs::write(
                    pins,
                    text.replace(&node.pin("base"), &node.image_id(&base_tag())),
                )
                .unwrap();
                node
            }
        }
    }

    fn image_id(&self, tag: &str) -> String {
        self.docker(&format!("image inspect --format {{{{.Id}}}} {tag}"))
    }

    /// The option for the image of `tests/stack/awkward.Dockerfile`.
    pub fn awkward(&self) -> String {
        format!("--image {}", self.image_id("agentnode-awkward"))
    }

    pub fn at(mut self, url: &str) -> Self {
        let _ = std::fs::remove_dir_all(self.path("state/native"));
        self.engine_url = Some(url.into());
        self.with_env("DOCKER_HOST", url)
    }

    /// In a new namespace that has these labels.
    pub fn in_namespace(labels: &str) -> Self {
        static MADE: AtomicUsize = AtomicUsize::new(0);
        let name = format!(
            "test-{}-{}",
            std::process::id(),
            MADE.fetch_add(1, Ordering::Relaxed)
        );
        let mut node = Self::on_docker()
            .with_env(
                "KUBECONFIG",
                cluster_dir().join("admin.yaml").to_str().unwrap(),
            )
            .with_env("AGENTNODE_ENGINE", format!("kubernetes:{name}"));
        node.namespace = Some(name.clone());
        node.kubectl(&format!("create namespace {name}"));
        node.kubectl(&format!("label namespace {name} test=yes {labels}"));
        node
    }

    pub fn namespace(&self) -> &str {
        self.namespace.as_deref().unwrap()
    }

    pub(super) fn as_administrator(&self, words: &str) -> Command {
        let mut kubectl = Command::new("kubectl");
        kubectl
            .env("KUBECONFIG", cluster_dir().join("admin.yaml"))
            .env("HOME", cluster_dir());
        kubectl
            .args(["--namespace", self.namespace()])
            .args(words.split_whitespace());
        kubectl
    }

    #[track_caller]
    pub fn kubectl(&self, words: &str) -> String {
        Ran::of(&mut self.as_administrator(words))
            .ok()
            .trim()
            .into()
    }

    #[track_caller]
    pub fn apply(&self, objects: &str) {
        let mut kubectl = self.as_administrator("apply -f -");
        let mut kubectl = kubectl
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        kubectl
            .stdin
            .as_mut()
            .unwrap()
            .write_all(objects.as_bytes())
            .unwrap();
        super::finish(kubectl).ok();
    }
}
