//! Finding an engine, reaching one that is elsewhere, and asking one for another runtime.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::LazyLock;
use std::time::Duration;

use crate::harness::engines::{Kind, OwnEngine, machine_url, podman};
use crate::harness::provider::{Provider, key};
use crate::harness::{Node, Ran, command_lines, eventually, finish};

static SECOND_DOCKER: LazyLock<OwnEngine> = LazyLock::new(|| OwnEngine::start("docker"));

const CALL_MODEL: &str = r#"curl -s $ANTHROPIC_BASE_URL/v1/messages -o /dev/null -w '%{http_code}\n' \
    -d '{"model": "claude-sonnet-4-5", "max_tokens": 99, "messages": [{"role": "user", "content": "hi"}]}'"#;

/// Runs the script where the usual sockets are gone, and what `setup` leaves is all that there is.
fn without_docker(node: &Node, script: &str) -> Ran {
    let script = format!("mount -t tmpfs none /run; unset DOCKER_HOST; {script}");
    let mut unshare = node.program("unshare");
    unshare.args((!rustix::process::geteuid().is_root()).then_some("--map-root-user"));
    Ran::of(unshare.args(["--mount", "bash", "-ec", &script]))
}

#[test]
fn podman_is_found_when_docker_is_absent_or_dead_and_never_in_place_of_a_named_engine() {
    let (node, socket) = (
        Node::on(Kind::Podman),
        podman(Kind::Podman).dir.join("engine.sock"),
    );
    let link = format!(
        "mkdir /run/podman; ln -s {} /run/podman/podman.sock",
        socket.display()
    );
    let dead =
        "python3 -c 'import socket; socket.socket(socket.AF_UNIX).bind(\"/run/docker.sock\")'";
    for docker in ["true", dead] {
        assert_eq!(
            without_docker(
                &node,
                &format!("{link}; {docker}; $AGENTNODE run -- whoami")
            )
            .ok(),
            "agent\n"
        );
        assert!(
            node.last_receipt()["engine"]
                .as_str()
                .unwrap()
                .starts_with("podman ")
        );
    }
    for named in [
        "DOCKER_HOST=unix:///run/docker.sock $AGENTNODE",
        "$AGENTNODE --engine docker",
    ] {
        without_docker(&node, &format!("{link}; {named} run -- true")).fails(125, "docker.sock");
    }
    without_docker(&node, "PATH=/nowhere $AGENTNODE run -- true")
        .fails(125, "install and start Docker or Podman");
    without_docker(
        &node,
        "PATH=/nowhere $AGENTNODE run --engine podman -- true",
    )
    .fails(125, "no Podman");
}

#[test]
fn podmans_service_is_started_without_keys_where_no_socket_is_enabled() {
    let node = Node::bare().with_env("ANTHROPIC_API_KEY", key());
    node.write(
        "../storage.conf",
        &format!(
            "[storage]\ndriver = 'vfs'\ngraphroot = '{}'\nrunroot = '/run/own'",
            node.path("storage").display()
        ),
    );
    // The service ends with this process namespace.
    let script = r#"mount -t tmpfs none /var/lib; export CONTAINERS_STORAGE_CONF=$PWD/../storage.conf
        unshare --pid --fork --mount-proc bash -c 'for _ in 1 2; do $AGENTNODE sandbox doctor; done
            echo services $(pgrep -cf "^podman system service") keys $(grep -c API_KEY /proc/$(pgrep -of "^podman system service")/environ)'"#;
    let said = without_docker(&node, script).ok();
    assert!(
        said.contains("version     podman ") && said.ends_with("services 1 keys 0\n"),
        "{said}"
    );
}

#[test]
fn podman_hands_on_nothing_of_its_machine() {
    let node = Node::on(Kind::Podman);
    let script = "env | grep -i proxy; grep -v ^127.0.0.1 /etc/hosts | grep -v ^::1; find /run -writable; echo end";
    assert_eq!(node.sh("", script).ok(), "end\n");
    node.sh("--runtime runsc", "echo ran")
        .fails(125, "dropped the runtime");
}

#[test]
fn docker_is_reached_over_tls_by_variables_or_a_context_and_trusts_no_other_server() {
    let (node, dir) = (
        Node::new().at(&SECOND_DOCKER.url()),
        SECOND_DOCKER.dir.display(),
    );
    let beside = |variables: &str, command: &str| {
        let script = format!(
            "unset DOCKER_HOST; {variables} nsenter --net --target $(cat {dir}/pid) $AGENTNODE {command}"
        );
        Ran::of(node.program("bash").args(["-c", &script]))
    };
    let verified =
        format!("DOCKER_HOST=tcp://127.0.0.1:2376 DOCKER_TLS_VERIFY=1 DOCKER_CERT_PATH={dir}/tls");
    assert_eq!(
        beside(
            &verified,
            "run --workspace . --apply -- sh -c 'touch made; whoami'"
        )
        .ok(),
        "agent\n"
    );
    assert!(node.read("made").is_some());
    node.host(&format!("docker context create far --docker host=tcp://127.0.0.1:2376,ca={dir}/tls/ca.pem,cert={dir}/tls/cert.pem,key={dir}/tls/key.pem 2>&1"));
    assert_eq!(
        beside("DOCKER_CONTEXT=far", "run -- whoami").ok(),
        "agent\n"
    );
    node.assert_nothing_left();

    node.host(&format!(
        "mkdir no-ca no-key; cp {dir}/tls/{{cert,key}}.pem no-ca; cp {dir}/tls/ca.pem no-key; rm ../state/engine.json"
    ));
    beside(&format!("{verified} DOCKER_CERT_PATH=no-ca"), "run -- true")
        .fails(125, "UnknownIssuer");
    beside(
        &format!("{verified} DOCKER_CERT_PATH=no-key"),
        "run -- true",
    )
    .fails(125, "certificates in `no-key`");
    beside(
        &format!("{verified} DOCKER_HOST=tcp://localhost:2376"),
        "run -- true",
    )
    .fails(125, "not valid for name");
    beside("DOCKER_HOST=tcp://127.0.0.1:2376", "run -- true").fails(125, "DOCKER_TLS_VERIFY");
    beside(&verified, "run --allow localhost:2376 -- true").fails(125, "the container engine's");
}

#[test]
fn a_session_is_not_ended_on_an_engine_that_lacks_its_files() {
    let node = Node::new().at(&SECOND_DOCKER.url());
    node.sh("--session far", "true").ok();
    let usual = std::env::var("DOCKER_HOST").unwrap_or_default();
    let on_the_usual =
        |words: &str| Ran::of(node.command(words.split(' ')).env("DOCKER_HOST", &usual));
    on_the_usual("collect far").fails(1, &format!("is on the engine at {}", SECOND_DOCKER.url()));
    assert!(on_the_usual("gc --all").ok().contains("kept session far"));
    node.agentnode("collect far").ok();
    assert_eq!(node.volumes("session"), [""; 0]);
}

#[test]
#[ignore = "`make test-current` runs it"]
fn current_podman_is_refused_where_it_accepts_limits_and_applies_none() {
    let node = Node::on(Kind::CurrentPodman).at(&machine_url("unmanaged"));
    assert_eq!(
        node.sh("", "echo ran")
            .fails(125, "can't limit memory")
            .fails(125, "login session")
            .stdout,
        ""
    );
    node.sh("--waive memory,swap,cpus,pids", "true").ok();
    assert_eq!(
        node.last_receipt()["waived"],
        serde_json::json!(["memory", "cpus", "pids"])
    );
    node.assert_nothing_left();
}

#[test]
fn a_busy_engine_is_waited_for_and_a_silent_one_is_not() {
    let behind_delay = |slow_path: &'static str| {
        let node = Node::on_docker();
        let socket = node.path("slow.sock");
        let listener = UnixListener::bind(&socket).unwrap();
        let engine = SECOND_DOCKER.url().replace("unix://", "");
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let mut engine = UnixStream::connect(&engine).unwrap();
                let (mut replies, mut to_client) =
                    (engine.try_clone().unwrap(), client.try_clone().unwrap());
                std::thread::spawn(move || std::io::copy(&mut replies, &mut to_client));
                std::thread::spawn(move || {
                    let (mut requests, mut first) = (BufReader::new(client), String::new());
                    requests.read_line(&mut first)?;
                    if first.contains(slow_path) {
                        std::thread::sleep(Duration::from_secs(12));
                    }
                    engine.write_all(first.as_bytes())?;
                    std::io::copy(&mut requests, &mut engine).and(engine.shutdown(Shutdown::Both))
                });
            }
        });
        node.with_env("DOCKER_HOST", format!("unix://{}", socket.display()))
            .sh("", "echo ran")
    };
    let silent = std::thread::spawn(move || behind_delay("/"));
    assert_eq!(behind_delay("/info").ok(), "ran\n");
    silent.join().unwrap().fails(125, "did not answer in 10 s");
}

#[test]
fn a_server_without_tls_is_sent_no_request() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("tcp://{}", server.local_addr().unwrap());
    let (sender, heard) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        for mut client in server.incoming().flatten() {
            let mut first = [0];
            let _ = client
                .read_exact(&mut first)
                .map(|()| sender.send(first[0]));
        }
    });
    let first_bytes = |variable| {
        Node::new()
            .with_env("DOCKER_HOST", &url)
            .with_env(variable, "1")
            .sh("", "true")
            .fails(125, "no container engine answers");
        heard.try_iter().collect::<std::collections::BTreeSet<_>>()
    };
    const TLS_HANDSHAKE: u8 = 22;
    for variable in ["DOCKER_TLS_VERIFY", "DOCKER_TLS", "DOCKER_CERT_PATH"] {
        assert_eq!(first_bytes(variable), [TLS_HANDSHAKE].into());
    }
    assert!(first_bytes("NOTHING").contains(&b'G'));
}

#[test]
fn docker_is_reached_over_ssh_and_the_key_stays_here() {
    let provider = Provider::running("true");
    let node = Node::new()
        .at(&SECOND_DOCKER.url())
        .with_provider(&provider.url);
    // The far machine is a container with sshd, Docker's client, and the engine's socket.
    node.host(&format!(
        r#"mkdir ../ssh; cd ../ssh; for name in host user; do ssh-keygen -q -t ed25519 -N '' -f $name; done
        cat > far <<END
#!/bin/sh
exec env -u DOCKER_HOST docker run -i --rm --network none -v $PWD:/keys -v $(realpath $(which docker)):/usr/bin/docker -v {}/engine.sock:/run/docker.sock \
  agentnode-clients sh -c 'mkdir -p /run/sshd; exec /usr/sbin/sshd -i -f /dev/null -h /keys/host -o AuthorizedKeysFile=/keys/user.pub -o StrictModes=no'
END
        printf '#!/bin/sh\nexec %s -F %s "$@"\n' $(which ssh) $PWD/config > ssh; chmod +x ssh far
        printf '%s\n' "ProxyCommand $PWD/far" "IdentityFile $PWD/user" "UserKnownHostsFile $PWD/known" > config
        echo "build.test $(cat host.pub)" > known"#,
        SECOND_DOCKER.dir.display()
    ));
    let path = format!(
        "{}:{}",
        node.path("ssh").display(),
        std::env::var("PATH").unwrap()
    );
    let node = node
        .with_env("PATH", path)
        .with_env("DOCKER_HOST", "ssh://root@build.test");
    let mut turn = node.start(
        "--provider anthropic",
        &format!("{CALL_MODEL} | grep 200 && exec -a over-ssh sleep 600"),
    );
    assert!(!node.inspect().to_string().contains(&key()));
    turn.kill().unwrap();
    finish(turn);
    eventually("the command is dead", Duration::from_secs(10), || {
        !command_lines()
            .iter()
            .any(|line| line.starts_with("over-ssh"))
    });
    Ran::of(
        node.turn("", "true")
            .env("DOCKER_HOST", "ssh://root@other.test"),
    )
    .fails(125, "Host key verification failed");
    // That command was for another engine, so the dead turn waits for one on its own.
    assert_eq!(node.path("state/live").read_dir().unwrap().count(), 1);
    node.agentnode("ps").ok();
    node.assert_nothing_left();
}

#[test]
fn a_policy_gets_gvisor_where_the_engine_has_it_and_is_refused_where_not() {
    let provider = Provider::running("true");
    let node = Node::new()
        .at(&SECOND_DOCKER.url())
        .with_provider(&provider.url)
        .with_repository(&[("a", "a")]);
    node.write(
        "../p.toml",
        "runtime = 'runsc'\n[setup]\nrun = 'dmesg | grep -c Starting.gVisor > /workspace/kernel'",
    );
    let script = format!(
        "cat kernel; dmesg | grep -c Starting.gVisor; {CALL_MODEL}; touch /open/x 2>&1 | grep -c Read-only; echo b > a"
    );
    assert_eq!(
        node.sh(
            &format!(
                "--policy ../p.toml --provider anthropic --workspace . --apply {}",
                node.awkward()
            ),
            &script
        )
        .ok(),
        "1\n1\n200\n1\n"
    );
    assert!(
        node.read("a").unwrap() == "b\n" && node.last_receipt()["grants"]["runtime"] == "runsc"
    );
    assert_eq!(
        node.sh("", "dmesg 2>&1 | grep -c Starting.gVisor").stdout,
        "0\n"
    );
    assert_eq!(
        node.sh("--runtime kata", "echo ran")
            .fails(125, "no runtime `kata`")
            .stdout,
        ""
    );

    node.write("../state/policy.toml", "runtime = 'runsc'");
    assert_eq!(node.sh("", "dmesg | grep -c Starting.gVisor").ok(), "1\n");
    node.sh("--runtime runc", "true")
        .fails(125, "any runtime but `runsc`");
    node.agentnode("sandbox doctor").ok();
    node.assert_nothing_left();
}

#[test]
fn an_engine_beside_a_ci_job_is_reached_by_plain_tcp() {
    let beside = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("tcp://{}", beside.local_addr().unwrap());
    let node = Node::new()
        .at(&SECOND_DOCKER.url())
        .with_env("DOCKER_HOST", url)
        .with_env("CI", "true");
    std::thread::spawn(move || {
        for client in beside.incoming().flatten() {
            let engine =
                std::os::unix::net::UnixStream::connect(SECOND_DOCKER.dir.join("engine.sock"))
                    .unwrap();
            let (from_client, to_engine) =
                (client.try_clone().unwrap(), engine.try_clone().unwrap());
            // Through `dyn`, since a splice between sockets may hold bytes back.
            let pass_on =
                |from: &mut dyn Read, to: &mut dyn std::io::Write| std::io::copy(from, to);
            std::thread::spawn(move || {
                (
                    pass_on(&mut &from_client, &mut &to_engine),
                    to_engine.shutdown(Shutdown::Both),
                )
            });
            std::thread::spawn(move || {
                (
                    pass_on(&mut &engine, &mut &client),
                    client.shutdown(Shutdown::Both),
                )
            });
        }
    });
    node.sh("--workspace . --apply", "echo yes > made").ok();
    assert_eq!(node.read("made").unwrap(), "yes\n");
    node.assert_nothing_left();
}
