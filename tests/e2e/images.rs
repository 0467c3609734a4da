//! `sandbox pull`, `build`, `doctor` and `status`.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use serde_json::Value;

use crate::harness::engine::{TestImage, docker};
use crate::harness::pty::Terminal;
use crate::harness::{AGENTNODE, Node, Ran, eventually};

/// The registry of compose.yaml.
struct Registry {
    address: String,
}

impl Registry {
    fn compose(words: &str) -> Ran {
        let mut compose = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/compose.sh"));
        Ran::of(
            compose
                .args(["-p", &format!("agentnode-test-{}", std::process::id())])
                .args(words.split(' ')),
        )
    }

    fn start() -> Self {
        Self::compose("up -d registry").ok();
        let registry = Self {
            address: Self::compose("port registry 5000").ok().trim().into(),
        };
        eventually("the registry answers", Duration::from_secs(30), || {
            TcpStream::connect(&registry.address).is_ok_and(|mut socket| {
                socket.write_all(b"GET /v2/ HTTP/1.0\r\n\r\n").is_ok()
                    && socket.read_exact(&mut [0]).is_ok()
            })
        });
        registry
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        Self::compose("down --timeout 1");
    }
}

#[test]
fn a_tag_is_resolved_once_and_the_pin_outlasts_its_moving() {
    let (registry, publisher, user) = (Registry::start(), Node::bare(), Node::bare());
    let tag = format!("{}/tools:v1", registry.address);
    let log_in = format!(
        "echo not-a-real-password | docker login -u tester --password-stdin {} 2>&1",
        registry.address
    );
    let publish = || {
        let image = TestImage::static_only();
        publisher.host(&format!(
            "{log_in}; docker tag {} {tag}; docker push {tag}",
            image.0
        ));
        image.0.clone()
    };
    let first = publish();

    user.agentnode(&format!("sandbox pull {tag}"))
        .fails(1, &format!("docker login {}", registry.address));
    user.host(&log_in);
    let ran = user.agentnode(&format!("-vv sandbox pull {tag} --as tools"));
    let _pulled = TestImage(first.clone());
    let pin = user.pin("tools");
    assert!(
        pin.starts_with(&format!("{}/tools@sha256:", registry.address))
            && !ran.stderr.contains("password")
    );
    assert_eq!(ran.ok(), format!("tools is pinned to {pin}\n"));
    assert_eq!(
        user.agentnode("run --image tools -- /hello").ok(),
        "static\n"
    );

    let native = Node::bare()
        .with_env("AGENTNODE_ENGINE", "native")
        .with_env("DOCKER_CONFIG", user.path("home/.docker").to_str().unwrap());
    native
        .agentnode(&format!("sandbox pull {tag} --as tools"))
        .ok();
    assert_eq!(native.pin("tools"), pin);
    assert_eq!(
        native.agentnode("run --image tools -- /hello").ok(),
        "static\n"
    );

    let second = TestImage(publish());
    user.settle();
    docker(&format!("rmi --force {first}"));
    user.agentnode("run --image tools -- /hello")
        .fails(125, "run `agentnode sandbox pull --as tools`");
    let mut terminal = Terminal::run(user.command(["sandbox", "pull", "--as", "tools"]));
    terminal.expect("B/");
    assert_eq!(terminal.status(), 0);
    user.agentnode(&format!("run --image {pin} -- /hello")).ok();
    assert!(user.last_receipt()["image"] == pin && user.last_receipt()["image_id"] == first);

    user.agentnode(&format!("sandbox pull {tag}")).ok();
    user.agentnode("run -- /hello").ok();
    assert_eq!(user.last_receipt()["image_id"], second.0);
    user.agentnode(&format!("sandbox pull {}/absent:v1", registry.address))
        .fails(1, "cannot pull");
}

#[test]
fn an_agent_is_added_to_the_users_own_image_if_it_can_run_there() {
    let mut node = Node::on_docker();
    for name in [
        "PIP_CERT",
        "PIP_INDEX_URL",
        "SSL_CERT_FILE",
        "HTTPS_PROXY",
        "https_proxy",
        "NO_PROXY",
        "no_proxy",
    ] {
        node = node.with_env(name, std::env::var(name).unwrap_or_default());
    }
    let (own, shipped) = (
        TestImage::on_base(&node, "RUN echo mine > /mine"),
        node.pin("claude"),
    );
    let first = node
        .agentnode(&format!("sandbox build claude --base {}", own.0))
        .fails(0, "2.1.358");
    let built = TestImage(node.pin("claude"));
    assert_ne!(built.0, shipped);
    assert_eq!(
        node.sh(
            "--image claude",
            "cat /mine; which claude; ! test -e /recipe"
        )
        .ok(),
        "mine\n/usr/local/bin/claude\n"
    );

    let again = node
        .agentnode(&format!("sandbox build claude --base {}", own.0))
        .fails(0, "2.1.358");
    assert!(
        node.pin("claude") == built.0 && !again.stderr.contains("fetch.sh"),
        "{again:#?}"
    );

    let no_libc = TestImage::static_only();
    let refused = node
        .agentnode(&format!("sandbox build claude --base {}", no_libc.0))
        .fails(1, "has glibc");
    // Of all the images that the two builds name, only the first's and the bases are left.
    let present = docker("images --all --quiet");
    let named = [&first.stderr, &refused.stderr]
        .into_iter()
        .flat_map(|said| said.split("---> ").skip(1));
    let mut left: Vec<_> = named
        .filter_map(|rest| rest.get(..12))
        .filter(|id| present.contains(id))
        .collect();
    left.sort_unstable();
    left.dedup();
    let base = node.pin("base");
    let mut wanted = [&base, &own.0, &built.0, &no_libc.0].map(|id| &id["sha256:".len()..][..12]);
    wanted.sort_unstable();
    assert_eq!(left, wanted);
    assert_eq!(node.pin("claude"), built.0);
    node.agentnode("sandbox build claude --base debian:12")
        .fails(1, "is a tag");
    node.agentnode("sandbox build nonsense")
        .fails(2, "aider, base, claude, codex");
}

#[test]
fn an_image_for_another_processor_is_named_with_its_fix() {
    let node = Node::on_docker();
    // Its one file is no program, which is what another processor's is to this kernel.
    node.write("image/program", "\x7fELF");
    let load = r#"cd image; chmod +x program; tar -cf layer.tar program; hash=$(sha256sum < layer.tar | cut -c-64)
        echo '{"architecture": "s390x", "os": "linux", "config": {},
            "rootfs": {"type": "layers", "diff_ids": ["sha256:'$hash'"]}}' > config.json
        echo '[{"Config": "config.json", "Layers": ["layer.tar"]}]' > manifest.json
        tar -c . | docker load --quiet | grep -o 'sha256:.*'"#;
    let image = TestImage(node.host(load).trim().into());
    let ran = node.agentnode(&format!("run --image {} -- /program", image.0));
    let engine = std::env::consts::ARCH;
    assert!(
        ran.stderr
            .contains(&format!("is for s390x, and the engine is {engine}")),
        "{ran:#?}"
    );
    assert!(
        ran.status != 0 && ran.stderr.contains("sandbox build base"),
        "{ran:#?}"
    );
    assert!(
        node.agentnode(&format!("sandbox doctor --image {}", image.0))
            .stdout
            .contains("note  platform")
    );
    assert_eq!(node.sh("--quiet", "true").stderr, "");
}

/// The checks that passed, and the last one that failed.
fn examine(command: &mut Command) -> (String, Option<Value>) {
    let ran = Ran::of(command.args(["sandbox", "doctor", "--json"]));
    let report: Value = serde_json::from_str(&ran.stdout).unwrap();
    let checks = report["checks"].as_array().unwrap();
    let failed = checks.iter().rfind(|check| check["ok"] == false).cloned();
    assert_eq!(
        (ran.status, report["ready"].as_bool()),
        (i32::from(failed.is_some()), Some(failed.is_none()))
    );
    let passed: Vec<_> = checks
        .iter()
        .filter(|check| check["ok"] == true)
        .map(|check| check["check"].as_str().unwrap())
        .collect();
    (passed.join(" "), failed)
}

#[test]
fn the_doctor_ends_with_a_real_turn() {
    let node = Node::on_docker().with_provider("http://127.0.0.1:9");
    let all =
        "runtime permission daemon engine version limits seccomp image guest key spares isolation";
    assert_eq!(examine(&mut node.program(AGENTNODE)), (all.into(), None));
    assert_eq!(node.last_receipt()["outcome"]["exit_code"], 0);
    assert_eq!(node.agentnode("sandbox status").ok(), "sandbox: ready\n");
    node.assert_nothing_left();
}

#[test]
fn the_doctor_gives_each_failure_its_fix() {
    let node = Node::bare();
    let expect = |command: &mut Command, check: &str, fix: &str| {
        let failed = examine(command).1.unwrap();
        assert!(
            failed["check"] == check && failed["fix"].as_str().unwrap().contains(fix),
            "{failed}"
        );
    };
    expect(
        node.program(AGENTNODE)
            .env("DOCKER_HOST", "unix:///no/such.sock"),
        "runtime",
        "start Docker",
    );
    node.host(&format!(
        r#"echo '{{"version": 1, "pins": {{"base": {{"image": "sha256:{}"}}}}}}' > ../state/images.json"#,
        "0".repeat(64)
    ));
    expect(&mut node.program(AGENTNODE), "image", "sandbox build base");
    let status = node.agentnode("sandbox status");
    assert!(
        status.status == 1
            && status.stdout.starts_with("sandbox: needs setup (")
            && status.stdout.lines().count() == 1
    );

    let socket = node.path("closed.sock");
    let _listener = std::os::unix::net::UnixListener::bind(&socket).unwrap();
    std::fs::set_permissions(&socket, std::fs::Permissions::from_mode(0o000)).unwrap();
    node.host("cp $AGENTNODE ../copy; chmod 777 ..");
    let mut locked_out = node.program(node.path("copy").to_str().unwrap());
    locked_out
        .env("DOCKER_HOST", format!("unix://{}", socket.display()))
        .env("AGENTNODE_CONFIG", node.path("other"));
    if rustix::process::geteuid().is_root() {
        locked_out.uid(65534);
    }
    expect(&mut locked_out, "permission", "usermod");
}
