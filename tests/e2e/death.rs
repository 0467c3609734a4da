//! What happens when the runner is killed.

use std::process::Stdio;
use std::time::Duration;

use rustix::process::Signal;

use crate::harness::engine::docker;
use crate::harness::engines::Kind;
use crate::harness::{Node, eventually, finish, signal};

fn marker(name: &str) -> String {
    format!("agentnode-test-{name}-{}", std::process::id())
}

pub fn the_command_dies_with_its_runner_and_another_turn_does_not(kind: Kind) {
    let node = Node::on(kind);
    let bystander = node.start("", "echo up; read; echo untouched");
    for (name, work) in [("idle", "sleep 600"), ("flooding", "yes")] {
        let marker = marker(&format!("{name}-{}", kind as u8));
        let mut turn =
            node.start(&format!("--id {name}"), &format!("trap '' TERM HUP PIPE; echo up; exec -a {marker} {work}"));
        eventually("the command runs", Duration::from_secs(10), || kind.runs(&marker));
        turn.kill().unwrap();
        eventually("the command is dead", Duration::from_secs(10), || !kind.runs(&marker));
        turn.wait().unwrap();
        node.agentnode("diff").ok();
        assert_eq!(node.receipt(name)["outcome"]["code"], "runner_died");
    }
    assert_eq!(finish(bystander).ok(), "untouched\n");
    assert_eq!(node.audit().len(), 3);
    node.assert_nothing_left();
}

#[test]
fn a_kill_at_any_moment_leaves_nothing_after_the_next_command() {
    let marker = marker("any-moment");
    // A new node's first turn also fills the support volume, so these moments cover that too.
    for delay in [15, 40, 70, 110, 160, 220, 300, 400, 550, 750, 1000] {
        let node = Node::new().with_repository(&[("file", "x")]);
        let mut turn =
            node.turn("--workspace .", &format!("exec -a {marker} sleep 600")).stderr(Stdio::null()).spawn().unwrap();
        std::thread::sleep(Duration::from_millis(delay));
        turn.kill().unwrap();
        turn.wait().unwrap();
        eventually("the command is dead", Duration::from_secs(10), || !Kind::Docker.runs(&marker));
        assert_eq!(node.sh("", "whoami").ok(), "agent\n");
        node.assert_nothing_left();
    }
}

#[test]
fn the_guest_ends_the_turn_when_the_runner_falls_silent() {
    let node = Node::new();
    let turn = node.start("", "echo up; sleep 600");
    signal(&turn, Signal::STOP);
    eventually("the container is gone", Duration::from_secs(60), || node.containers().is_empty());
    signal(&turn, Signal::CONT);
    finish(turn).fails(125, "the container failed");
    node.assert_nothing_left();
}

#[test]
fn an_audit_line_that_could_not_be_written_is_added_once_by_a_later_command() {
    let node = Node::new();
    let turn = node.start("--id late", "echo up; read; exit 7");
    node.host("ln -sf /dev/full ../state/audit.jsonl");
    assert!(finish(turn).stderr.contains("cannot write the audit log"));
    node.agentnode("ps").ok();
    assert_eq!(node.containers(), Vec::<String>::new());

    node.host("cp ../state/live/late ../lease; rm ../state/audit.jsonl; $AGENTNODE ps");
    // As if the runner had been killed just after it wrote the line.
    node.host("cp ../lease ../state/live/late; $AGENTNODE ps");
    // And as if the log were rotated while the engine is down.
    node.host(
        "cd ../state; cp ../lease live/late; DOCKER_HOST=unix:///absent $AGENTNODE ps || true
        mv audit.jsonl aside; $AGENTNODE ps; test ! -s audit.jsonl && mv aside audit.jsonl",
    );
    let logged: Vec<_> = node.audit().iter().map(|line| line["outcome"].clone()).collect();
    assert_eq!(logged, [node.receipt("late")["outcome"].clone()]);
    assert_ne!(logged[0]["code"], "runner_died");
    node.agentnode("audit verify").ok();
    node.assert_nothing_left();
}

#[test]
fn a_support_volume_that_was_left_empty_is_filled() {
    let node = Node::new();
    node.sh("", "true").ok();
    let volume = node.volumes("support").remove(0);
    let owner = docker(&format!("volume inspect {volume}"));
    let owner: serde_json::Value = serde_json::from_str(&owner).unwrap();
    docker(&format!("volume rm {volume}"));
    docker(&format!(
        "volume create --label agentnode.owner={} {volume}",
        owner[0]["Labels"]["agentnode.owner"].as_str().unwrap()
    ));
    assert_eq!(node.sh("", "whoami; test -e /etc/debian_version").ok(), "agent\n");
    node.assert_nothing_left();
}

#[test]
fn a_volume_that_outlived_its_container_and_its_lease_is_removed() {
    let node = Node::new();
    let turn = node.start("", "echo up; read");
    let owner = node.inspect()["Config"]["Labels"]["agentnode.owner"].as_str().unwrap().to_owned();
    docker(&format!(
        "volume create --label agentnode.owner={owner} --label agentnode.role=turn --label agentnode.turn=lost"
    ));
    assert_eq!(node.volumes("turn").len(), 5);
    finish(turn);
    node.assert_nothing_left();
}
