//! What is particular to the native engine. `conformance.rs` has what it shares with the others.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use crate::harness::engines::Kind;
use crate::harness::{Node, Ran, eventually, finish};

/// No group of that name can be made, as for a user whom root has handed none.
const NO_GROUP: &str = "/absent/absent";

fn engine_of_last_turn(node: &Node) -> String {
    let engine = node.last_receipt()["engine"].take();
    engine.as_str().unwrap().split(' ').next().unwrap().into()
}

#[test]
fn it_is_the_default_for_its_own_images_and_a_session_stays_where_it_began() {
    let node = Node::on_docker().with_repository(&[("a", "")]);
    node.sh("--session old --workspace .", "echo kept > ~/note")
        .ok();
    assert_eq!(engine_of_last_turn(&node), "docker");

    let node = node.with_native_images();
    for (options, script, engine) in [
        ("", "true", "native"),
        ("--engine docker", "true", "docker"),
        ("--session old", "grep kept ~/note", "docker"),
        ("--session new --workspace .", "touch ~/note", "native"),
        ("--session new", "ls ~/note", "native"),
    ] {
        node.sh(options, script).ok();
        assert_eq!(engine_of_last_turn(&node), engine, "{options}");
    }
    node.sh("--engine native --session old", "true")
        .fails(125, "is on the engine at unix://");
    node.sh("--engine native --runtime runsc", "true")
        .fails(125, "the native engine has no runtime `runsc`");
    let mut far = node.turn("", "true");
    Ran::of(far.env("DOCKER_HOST", "tcp://127.0.0.1:1")).fails(125, "tcp://127.0.0.1:1");
    for session in ["old", "new"] {
        node.agentnode(&format!("collect {session}")).ok();
    }
    assert_eq!(node.volumes("session"), [""; 0]);
    node.assert_nothing_left();
}

#[test]
fn without_control_groups_it_refuses_and_says_how_to_get_them() {
    let node = Node::on(Kind::Native).with_env("AGENTNODE_CGROUP", NO_GROUP);
    let refused = node
        .sh("", "echo ran")
        .fails(125, "can't limit memory, swap, cpus, pids");
    assert_eq!(refused.fails(125, NO_GROUP).stdout, "");
    assert!(
        node.agentnode("sandbox doctor")
            .stdout
            .contains("FAIL  limits")
    );
    assert_eq!(
        node.sh("--waive memory,swap,cpus,pids", "echo ran").ok(),
        "ran\n"
    );
    assert_eq!(node.last_receipt()["waived"].as_array().unwrap().len(), 4);

    let node = node.with_env("AGENTNODE_ENGINE", "");
    node.sh("", "true").ok();
    assert_eq!(engine_of_last_turn(&node), "docker");
    assert!(
        node.agentnode("sandbox doctor")
            .ok()
            .contains("note  native      the native engine has this image, but")
    );
}

#[test]
fn a_named_docker_that_is_down_hides_no_refusal_and_stops_no_gc() {
    let node = Node::on_docker()
        .with_native_images()
        .with_env("DOCKER_HOST", "unix:///absent");
    node.sh("--workspace .", "true").ok();
    let cleared = node
        .agentnode("gc --all")
        .fails(0, "only the native engine is cleared up");
    assert!(cleared.stdout.contains("removed copy"), "{cleared:#?}");
    node.with_env("AGENTNODE_CGROUP", NO_GROUP)
        .sh("", "true")
        .fails(125, NO_GROUP);
}

#[test]
fn where_user_namespaces_are_forbidden_nothing_runs_and_the_doctor_names_the_setting() {
    let node = Node::bare()
        .with_env("AGENTNODE_ENGINE", "native")
        .with_env("AGENTNODE_WAIVE", "memory,swap,cpus,pids");
    node.host("cp $AGENTNODE ../copy; chmod 755 ..; chown -R 1700000000 ../state ../home");
    // The setting is that of the test's own namespace.
    let doctor_with = |most: u32| {
        let script = format!(
            "echo {most} > /proc/sys/user/max_user_namespaces; ../copy sandbox doctor; ../copy run -- echo ran"
        );
        let mut as_user = node.program("setpriv");
        as_user.args(
            "--reuid=1700000000 --regid=1700000000 --clear-groups unshare --map-root-user"
                .split(' '),
        );
        Ran::of(as_user.args(["bash", "-c", &script]))
    };
    let refused = doctor_with(0)
        .fails(125, "can't make a container here")
        .stdout;
    assert!(
        refused.contains("fix: allow user namespaces: `sudo sysctl user.max_user")
            && !refused.contains("ran\n"),
        "{refused}"
    );
    let allowed = doctor_with(10).stdout;
    assert!(
        allowed.contains("ok    daemon      none is needed"),
        "{allowed}"
    );
}

#[test]
fn a_container_shares_no_namespace_and_inherits_nothing() {
    let node = Node::on(Kind::Native).with_repository(&[("given", "yes\n")]);
    let namespaces = "cd /proc/self/ns; readlink user mnt pid net ipc uts cgroup";
    let outside = node.host(namespaces);
    let inside = node.sh("", namespaces).ok();
    assert!(
        inside.lines().count() == 7 && inside.lines().all(|line| !outside.contains(line)),
        "{inside}"
    );

    let project = node.path("project").display().to_string();
    node.write(
        "../look",
        &format!(
            r#"cat given; ls {project} {project}/../state 2>&1 | grep -c 'No such'; grep -c {project} /proc/self/mountinfo
            echo $(ls /proc/self/fd) $(umask) $(grep SigIgn /proc/self/status | cut -f2) $(wc -c < /proc/keys)
            read _ user _ < /proc/self/uid_map; echo root outside: $((user == 0))
            for limit in /sys/fs/cgroup/pids{{,/pids}}.max; do test -e $limit && cat $limit && {{ echo max > $limit; }} 2>&1 | grep -o Read-only; done
            {{ echo 1 > /proc/sys/net/ipv4/ip_forward; }} 2>&1 | grep -o Read-only; ls /dev | xargs"#
        ),
    );
    let seen = node.host("exec 7< given; umask 077; trap '' USR1; $AGENTNODE run --workspace . -- bash -c \"$(cat ../look)\"");
    assert_eq!(
        seen,
        "yes\n2\n0\n0 1 2 3 0022 0000000000000000 0\nroot outside: 0\n512\nRead-only\nRead-only\n\
        fd full null ptmx pts random shm stderr stdin stdout tty urandom zero\n"
    );
}

/// Prints each call that gets past the filter. The arguments are such that none does anything.
const TRY_EVERY_CALL: &str = r#"python3 -c '
import ctypes, errno, os, signal
libc = ctypes.CDLL(None, use_errno=True)
def passes(*words):
    if os.fork() == 0:
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        failed = libc.syscall(*map(ctypes.c_long, words)) < 0
        os._exit(7 if failed and ctypes.get_errno() in (errno.EPERM, errno.ENOSYS) else 0)
    return os.wait()[1] != 7 << 8
socket, personality, unshare = (41, 135, 272) if os.uname().machine == "x86_64" else (198, 92, 97)
# These would fail for an id that is not its own, whatever the filter says.
of_ids = (105, 106, 113, 114, 117, 119) if os.uname().machine == "x86_64" else (143, 144, 145, 146, 147, 149)
calls = [(number, *[1000 if number in of_ids else -7] * 6) for number in range(480)]
calls += [(socket, family, 2, 0) for family in range(46)]
calls += [(personality, kind) for kind in (0, 8, 0x40000, 0x400000)] + [(unshare, 0x10000000)]
for call in calls:
    if passes(*call):
        print(*call[:2], flush=True)
' 2> /dev/null"#;

#[test]
fn its_seccomp_filter_lets_nothing_through_that_dockers_denies() {
    let [native, docker] = [Kind::Native, Kind::Docker].map(|kind| {
        let passed = Node::on(kind).sh("", TRY_EVERY_CALL).ok();
        BTreeSet::from_iter(passed.lines().map(String::from))
    });
    assert!(
        native.len() > 200 && docker.len() < 420,
        "{native:?} {docker:?}"
    );
    assert_eq!(&native - &docker, BTreeSet::new());
}

#[test]
fn a_container_dies_with_its_jailer_and_its_changes_and_its_groups_are_not_lost() {
    let node = Node::on(Kind::Native).with_repository(&[("a", "")]);
    let turn = node.start(
        "--workspace . --id cut",
        "echo made > new; echo up; sleep 6172",
    );
    let groups = fs::read_to_string(format!("/proc/{}/cgroup", node.guest_pid())).unwrap();
    let group = groups
        .lines()
        .find_map(|line| line.split_once(":pids:"))
        .map(|(_, path)| format!("/sys/fs/cgroup/pids{path}"));
    let group = group
        .unwrap_or_else(|| format!("/sys/fs/cgroup{}", groups.trim().trim_start_matches("0::")));
    assert!(fs::exists(&group).unwrap());

    node.kill_jailers();
    finish(turn).fails(125, "the container failed");
    eventually("its command is gone", Duration::from_secs(5), || {
        !Kind::Native.runs("sleep 6172")
    });
    assert!(node.agentnode("diff cut").ok().contains("+made"));
    node.assert_nothing_left();
    assert!(!fs::exists(&group).unwrap());
}

#[test]
fn what_a_turn_made_is_removed_however_deep_or_closed_and_no_link_is_followed() {
    let node = Node::on(Kind::Native).with_repository(&[("mine", "kept")]);
    let script = format!(
        "ln -s {} ~/link; cd /tmp; python3 -c 'import os\nfor _ in range(30000): os.mkdir(\"d\"); os.chdir(\"d\")'; chmod 0 d/d d ~",
        node.path("project").display()
    );
    node.sh("", &script);
    node.assert_nothing_left();
    assert_eq!(node.read("mine").unwrap(), "kept");
}
