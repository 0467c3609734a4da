//! The container, from inside. Each "cannot" has its "can" beside it.

use std::net::TcpListener;

use crate::harness::engine::TestImage;
use crate::harness::engines::Kind;
use crate::harness::{Node, Ran, finish};

#[track_caller]
fn assert_lines(found: &str, expected: &str) {
    assert_eq!(
        found.trim().lines().collect::<Vec<_>>(),
        expected.trim().lines().map(str::trim).collect::<Vec<_>>()
    );
}

pub fn the_command_has_no_privileges_and_cannot_gain_any(kind: Kind) {
    let node = Node::on(kind);
    let script = "id; grep -E '^(Cap|NoNewPrivs|Seccomp:)' /proc/self/status | tr -d '\\t'
        echo setuid $(stat -c %a /setuid-id) $(/setuid-id -u)
        unshare --version >/dev/null && ! unshare --user true 2>/dev/null && echo no user namespace";
    assert_lines(
        &node.sh(&node.awkward(), script).ok(),
        "
    uid=1000(agent) gid=1000(agent) groups=1000(agent)
    CapInh:0000000000000000
    CapPrm:0000000000000000
    CapEff:0000000000000000
    CapBnd:0000000000000000
    CapAmb:0000000000000000
    NoNewPrivs:1
    Seccomp:2
    setuid 4755 1000
    no user namespace
    ",
    );
}

pub fn only_the_scratch_directories_can_be_written(kind: Kind) {
    let node = Node::on(kind);
    let script = r#"pwd; ls -A; cat /data/file; sleep 0.3; ls -A /tmp
        for dir in /open /etc /etc/agentnode; do touch $dir/x 2>&1 | grep -o 'Read-only file system'; done
        for dir in /workspace ~ /tmp /var/tmp; do cp /bin/echo $dir/echo && $dir/echo runs in $dir $(stat -f -c %T $dir | grep tmpfs); done
        touch /dev/shm/x && echo shared memory"#;
    assert_lines(
        &node.sh(&node.awkward(), script).ok(),
        "
    /workspace
    kept
    Read-only file system
    Read-only file system
    Read-only file system
    runs in /workspace
    runs in /home/agent
    runs in /tmp
    runs in /var/tmp
    shared memory
    ",
    );
    // A cluster's runtime gives the image its volumes, and they count as the turn's disk.
    let filled = node.sh(
        &format!("{} --disk 5m --timeout 30s", node.awkward()),
        "head -c 9M /dev/zero > /data/big && sleep 60",
    );
    if kind.is_cluster() {
        filled.fails(124, "disk limit")
    } else {
        filled.fails(1, "Read-only file system")
    };
    node.assert_nothing_left();
}

pub fn the_network_is_loopback_alone_and_not_the_hosts(kind: Kind) {
    let on_the_host = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = on_the_host.local_addr().unwrap().port();
    let script = format!(
        "for interface in /sys/class/net/*/; do (( $(cat $interface/flags) & 1 )) && basename $interface; done
        echo routes $(tail -n +2 /proc/net/route | wc -l)
        curl -s http://127.0.0.1:{port}; echo host $?
        python3 -m http.server {port} --bind 127.0.0.1 >/dev/null 2>&1 &
        curl -s -o /dev/null --retry 30 --retry-delay 1 --retry-connrefused http://$(hostname):{port}; echo own $?
        getent hosts unlisted.test; echo name $?"
    );
    // What a sealed interface can't reach is tried in `kubernetes.rs`.
    let interfaces = if kind == Kind::RestrictedKubernetes {
        "eth0\nlo\nroutes 3"
    } else {
        "lo\nroutes 0"
    };
    assert_eq!(
        Node::on(kind).sh("", &script).ok(),
        format!("{interfaces}\nhost 7\nown 0\nname 2\n")
    );
    on_the_host.set_nonblocking(true).unwrap();
    assert!(on_the_host.accept().is_err());
}

#[test]
fn nothing_of_the_host_is_mounted_or_logged() {
    let node = Node::on_docker().with_repository(&[("given", "yes")]);
    let script = format!(
        "echo up; read; cat given; test -e {} || test -e /var/run/docker.sock",
        node.path("project").display()
    );
    let turn = node.start("--workspace .", &script);
    let container = node.inspect();
    let mounts = container["Mounts"].as_array().unwrap();
    assert!(
        mounts.len() == 5 && mounts.iter().all(|mount| mount["Type"] == "volume"),
        "{mounts:?}"
    );
    assert_eq!(container["HostConfig"]["LogConfig"]["Type"], "none");
    assert_eq!(container["Config"]["Labels"]["agentnode.role"], "turn");
    assert_eq!(container["Image"], node.pin("base"));
    let ran = finish(turn);
    assert_eq!((ran.status, ran.stdout.as_str()), (1, "yes"));
}

pub fn only_named_variables_come_from_the_host(kind: Kind) {
    let node = Node::on(kind)
        .with_env("PRIVATE", "no")
        .with_env("NAMED", "yes")
        .with_env("LANG", "C.UTF-8");
    let env = node
        .agentnode("run --env NAMED --env GIVEN=a=b -- env")
        .ok();
    let mut env: Vec<_> = env
        .lines()
        .filter(|line| !line.starts_with("PATH="))
        .collect();
    env.sort_unstable();
    assert_eq!(
        env.join(" "),
        "GIVEN=a=b HOME=/home/agent HOSTNAME=agentnode LANG=C.UTF-8 LOGNAME=agent NAMED=yes PWD=/workspace USER=agent"
    );
}

pub fn the_command_cannot_reach_or_stop_the_guest(kind: Kind) {
    let script = r#"sleep 60 & for pid in $! 1; do
            for part in fd/1 mem environ; do (exec 3</proc/$pid/$part) 2>/dev/null && echo -n "open " || echo -n "closed "; done; echo
        done
        kill -KILL -1; kill -KILL 1; kill -STOP 1; kill -TERM 1; kill -SEGV 1; echo inherited $(ls /proc/self/fd)"#;
    assert_eq!(
        Node::on(kind).sh("", script).ok(),
        "open open open \nclosed closed closed \ninherited 0 1 2 3\n"
    );
}

pub fn nothing_carries_over_to_the_next_turn(kind: Kind) {
    let node = Node::on(kind);
    let count = "find /workspace ~ /tmp /var/tmp /dev/shm -name left | wc -l";
    assert_eq!(
        node.sh(
            "",
            &format!("touch {{/workspace,~,/tmp,/var/tmp,/dev/shm}}/left; {count}")
        )
        .ok(),
        "5\n"
    );
    assert_eq!(node.sh("", count).ok(), "0\n");
}

#[test]
fn an_image_with_no_shell_and_no_libc_runs_a_static_program() {
    let (node, image) = (Node::bare(), TestImage::static_only());
    assert_eq!(
        node.agentnode(&format!(
            "run --image {} --workspace . --apply -- /hello",
            image.0
        ))
        .ok(),
        "static\n"
    );
    assert_eq!(node.read("out").as_deref(), Some("made"));
    node.agentnode(&format!("run --image {} -- sh", image.0))
        .fails(127, "not found");
    assert_eq!(
        node.agentnode(&format!("sandbox status --image {}", image.0))
            .ok(),
        "sandbox: ready\n"
    );
}

#[test]
fn an_engine_that_drops_a_setting_is_refused() {
    let node = Node::on_docker();
    let through = |from, to| {
        Ran::of(
            node.turn("", "echo ran")
                .env("DOCKER_HOST", node.forgetful_engine(from, to)),
        )
    };
    assert_eq!(through("nothing like this", "").ok(), "ran\n");
    for (from, to, named) in [
        (r#""ReadonlyRootfs":true,"#, "", "the read-only root"),
        (r#""CapDrop":["ALL"],"#, "", "no capabilities"),
        (r#""no-new-privileges""#, "", "no-new-privileges"),
        (r#""User":"1000:1000","#, "", "uid 1000"),
        (r#""NetworkMode":"none","#, "", "no network"),
        (r#""Type":"none""#, "", "no log"),
        (
            r#""MemorySwap":2147483648"#,
            r#""MemorySwap":-1"#,
            "no swap",
        ),
        (r#""PidsLimit":512,"#, "", "the process limit"),
        (r#""ReadOnly":true,"#, "", "the set of writable directories"),
    ] {
        assert_eq!(
            through(from, to)
                .fails(125, &format!("the engine dropped {named}"))
                .stdout,
            ""
        );
        assert_eq!(node.last_receipt()["outcome"]["code"], "hardening_dropped");
    }
    node.assert_nothing_left();
}
