//! What happens when the runner is killed.

use std::process::Stdio;
use std::time::Duration;

use crate::harness::engine::docker;
use crate::harness::engines::{Kind, LOCAL};
use crate::harness::{Node, Ran, eventually, finish};

const DEAD_WITHIN: Duration = Duration::from_secs(2);

fn marker(name: &str) -> String {
    format!("agentnode-test-{name}-{}", std::process::id())
}

pub fn the_command_dies_with_its_runner_and_another_turn_does_not(kind: Kind) {
    let node = Node::on(kind);
    let bystander = node.start("", "echo up; read; echo untouched");
    for (name, work) in [("idle", "sleep 600"), ("flooding", "yes")] {
        let marker = marker(&format!("{name}-{}", kind as u8));
        let mut turn = node.start(
            &format!("--id {name}"),
            &format!("trap '' TERM HUP PIPE; echo up; exec -a {marker} {work}"),
        );
        eventually("the command runs", Duration::from_secs(10), || {
            kind.runs(&marker)
        });
        turn.kill().unwrap();
        eventually("the command is dead", DEAD_WITHIN, || !kind.runs(&marker));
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
    for kind in LOCAL {
        let marker = marker("any-moment");
        // A new node's first turn also fills the support volume, so these moments cover that too.
        let delays = match kind {
            Kind::Native => [5, 10, 15, 20, 25, 30, 40, 50, 70, 100, 200],
            _ => [15, 40, 70, 110, 160, 220, 300, 400, 550, 750, 1000],
        };
        for delay in delays {
            let node = Node::on(kind).with_repository(&[("file", "x")]);
            let mut turn = node
                .turn("--workspace .", &format!("exec -a {marker} sleep 600"))
                .stderr(Stdio::null())
                .spawn()
                .unwrap();
            std::thread::sleep(Duration::from_millis(delay));
            turn.kill().unwrap();
            turn.wait().unwrap();
            eventually("the command is dead", DEAD_WITHIN, || !kind.runs(&marker));
            assert_eq!(node.sh("", "whoami").ok(), "agent\n");
            node.assert_nothing_left();
        }
    }
}

/// Starts a turn that changes three files and waits, and kills its runner.
fn kill_after_changes(node: &Node, kind: Kind, options: &str) {
    let marker = marker(&format!(
        "changes-{}",
        node.path("").file_name().unwrap().display()
    ));
    let script = format!(
        "echo new > edited; rm deleted; touch added ignored; echo up; exec -a {marker} sleep 600"
    );
    let mut turn = node.start(&format!("--id cut --workspace . {options}"), &script);
    eventually("the command runs", Duration::from_secs(10), || {
        kind.runs(&marker)
    });
    turn.kill().unwrap();
    eventually("the command is dead", DEAD_WITHIN, || !kind.runs(&marker));
    turn.wait().unwrap();
}

fn with_files(node: Node) -> Node {
    node.with_repository(&[
        ("edited", "old\n"),
        ("deleted", "gone\n"),
        ("untouched", "same"),
        (".gitignore", "ignored"),
    ])
}

pub fn a_killed_runners_changes_are_gathered_by_the_next_command(kind: Kind) {
    let node = with_files(Node::on(kind));
    kill_after_changes(&node, kind, "");
    // The user's later edit is theirs, and no change of the turn's.
    node.write("untouched", "mine");
    let ran = node.agentnode("diff").fails(
        0,
        "turn cut was cut short; recovered: 1 added, 1 modified, 1 deleted",
    );
    assert!(
        ran.stdout.contains("-old\n+new\n") && !ran.stdout.contains("untouched"),
        "{ran:#?}"
    );
    let receipt = node.receipt("cut");
    assert!(
        receipt["outcome"]["code"] == "runner_died" && receipt["changes"]["added"] == 1,
        "{receipt}"
    );
    node.agentnode("apply cut").ok();
    assert_eq!(
        node.host("git status --short"),
        " D deleted\n M edited\n M untouched\n?? added\n"
    );
    node.assert_nothing_left();
}

#[test]
fn changes_are_gathered_from_a_spare_and_from_a_session_too() {
    for kind in LOCAL {
        let node = with_files(Node::on(kind).with_env("AGENTNODE_WARM", "1"));
        node.sh("", "true").ok();
        let spare = node.containers();
        kill_after_changes(&node, kind, "");
        eventually(
            "the spare was taken, and is gone",
            Duration::from_secs(20),
            || node.has_no_container_left(),
        );
        assert_eq!(
            (
                spare.len(),
                node.agentnode("diff cut --stat").ok().lines().count()
            ),
            (1, 4)
        );
        node.assert_nothing_left();

        let node = with_files(Node::on(kind));
        kill_after_changes(&node, kind, "--session work");
        node.agentnode("apply work").ok();
        assert_eq!(
            node.sh("--session work", "cat edited")
                .fails(0, "no changes")
                .stdout,
            "new\n"
        );
        node.assert_nothing_left();
    }
}

#[test]
fn a_damaged_session_is_not_discarded_with_a_crashed_turns_changes_in_it() {
    let node = with_files(Node::new());
    kill_after_changes(&node, Kind::Docker, "--session work");
    node.host("cd ../state/sessions/work; cp session.json ../../../whole; : > session.json");
    node.agentnode("discard work")
        .fails(1, "drop them first with `agentnode discard cut`");
    node.host("cp ../whole ../state/sessions/work/session.json");
    node.agentnode("diff work")
        .fails(0, "recovered: 1 added, 1 modified, 1 deleted");
    node.assert_nothing_left();
}

#[test]
fn changes_outlive_a_lost_container_an_absent_engine_and_gc() {
    let node = with_files(Node::on_docker());
    let turn = node.start(
        "--id cut --workspace .",
        "echo new > edited; echo up; sleep 600",
    );
    node.kill_containers();
    let ran = finish(turn).fails(125, "`agentnode diff cut` tries again");
    assert!(!ran.stderr.contains("no changes"), "{ran:#?}");

    let mut listing = node.command(["ps", "--json"]);
    let listed = Ran::of(listing.env("DOCKER_HOST", "unix:///absent"))
        .fails(0, "still on its engine")
        .json();
    assert!(
        listed[0]["name"] == "cut" && listed[0]["state"] == "crashed",
        "{listed}"
    );
    node.host("mv ../project ../moved; cd ..; $AGENTNODE gc --all; $AGENTNODE ps; $AGENTNODE ps; mv moved project");
    node.agentnode("diff")
        .fails(0, "3 attempts to gather them failed");
    node.agentnode("collect cut")
        .fails(0, "pending: 1 modified");
    node.assert_nothing_left();
}

#[test]
fn changes_that_cannot_be_gathered_are_never_taken_for_deletions_and_can_be_dropped() {
    for kind in LOCAL {
        let node = with_files(Node::on(kind));
        kill_after_changes(&node, kind, "");
        eventually("its container is gone", Duration::from_secs(20), || {
            node.volumes("turn").len() <= 1 && node.jailers().is_empty()
        });
        node.lose_volumes("turn");
        node.host("rm -rf ../state/native/containers/*/copy");
        assert_eq!(
            node.agentnode("diff")
                .fails(0, "the engine no longer has its files")
                .stdout,
            ""
        );
        node.assert_nothing_left();

        let node = with_files(Node::on(kind));
        kill_after_changes(&node, kind, "");
        node.host("truncate -s 1 ../state/scratch/cut/sent");
        assert_eq!(
            node.agentnode("diff")
                .fails(0, "`agentnode discard cut` drops them")
                .stdout,
            ""
        );
        node.agentnode("discard cut").ok();
        node.assert_nothing_left();
    }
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
    let logged: Vec<_> = node
        .audit()
        .iter()
        .map(|line| line["outcome"].clone())
        .collect();
    assert_eq!(logged, [node.receipt("late")["outcome"].clone()]);
    assert_ne!(logged[0]["code"], "runner_died");
    node.agentnode("audit verify").ok();
    node.assert_nothing_left();
}

#[test]
fn a_support_volume_that_was_left_empty_is_filled() {
    let node = Node::on_docker();
    node.sh("", "true").ok();
    let volume = node.volumes("support").remove(0);
    let owner = docker(&format!("volume inspect {volume}"));
    let owner: serde_json::Value = serde_json::from_str(&owner).unwrap();
    docker(&format!("volume rm {volume}"));
    docker(&format!(
        "volume create --label agentnode.owner={} {volume}",
        owner[0]["Labels"]["agentnode.owner"].as_str().unwrap()
    ));
    assert_eq!(
        node.sh("", "whoami; test -e /etc/debian_version").ok(),
        "agent\n"
    );
    node.assert_nothing_left();
}

#[test]
fn a_volume_that_outlived_its_container_and_its_lease_is_removed() {
    let node = Node::on_docker();
    let turn = node.start("", "echo up; read");
    let owner = node.inspect()["Config"]["Labels"]["agentnode.owner"]
        .as_str()
        .unwrap()
        .to_owned();
    docker(&format!(
        "volume create --label agentnode.owner={owner} --label agentnode.role=turn --label agentnode.turn=lost"
    ));
    assert_eq!(node.volumes("turn").len(), 5);
    finish(turn);
    node.assert_nothing_left();
}
