//! Standard streams, signals and exit statuses.

use std::io::{Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::Signal;
use sha2::{Digest, Sha256};

use crate::harness::engines::Kind;
use crate::harness::{Node, Ran, eventually, finish, peak_resident, signal};

pub fn both_outputs_pass_byte_for_byte_and_apart(kind: Kind) {
    let output = Node::on(kind)
        .turn(
            "--quiet",
            r"printf 'a\0\xff\r\n\e]52;c;eA==\a'; printf 'b\1' >&2",
        )
        .output()
        .unwrap();
    assert_eq!(output.stdout, b"a\0\xff\r\n\x1b]52;c;eA==\x07");
    assert_eq!(output.stderr, b"b\x01");
}

#[test]
fn a_gibibyte_goes_through_cat_intact_in_little_memory() {
    const MIB: usize = 1 << 20;
    let node = Node::new();
    let mut runner = node
        .command(["run", "--", "cat"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let (mut input, mut output) = (runner.stdin.take().unwrap(), runner.stdout.take().unwrap());
    let writer = std::thread::spawn(move || {
        let (mut random, mut hash, mut block) = (
            std::fs::File::open("/dev/urandom").unwrap(),
            Sha256::new(),
            vec![0; MIB],
        );
        for _ in 0..1024 {
            random.read_exact(&mut block).unwrap();
            hash.update(&block);
            input.write_all(&block).unwrap();
        }
        (input, hash.finalize())
    });
    let (mut hash, mut block) = (Sha256::new(), vec![0; MIB]);
    for _ in 0..1024 {
        output.read_exact(&mut block).unwrap();
        hash.update(&block);
    }
    let (input, sent) = writer.join().unwrap();
    assert_eq!(hash.finalize(), sent);
    assert!(
        peak_resident(runner.id()) < 30_000,
        "runner: {} kB",
        peak_resident(runner.id())
    );
    assert!(peak_resident(node.guest_pid()) < 5_000);
    drop(input);
    assert_eq!(output.read(&mut block).unwrap(), 0);
    assert!(runner.wait().unwrap().success());
}

pub fn the_exit_status_is_the_commands(kind: Kind) {
    let node = Node::on(kind);
    for (script, status) in [
        ("exit 7", 7),
        ("exit 124", 124),
        ("kill -TERM $$", 143),
        ("kill -KILL $$", 137),
    ] {
        assert_eq!(node.sh("", script).status, status);
        let outcome = &node.last_receipt()["outcome"];
        assert!(
            outcome["kind"] == "exited" && outcome["exit_code"] == status,
            "{outcome}"
        );
    }
    node.agentnode("run -- /etc/passwd")
        .fails(126, "can't be executed");
    node.agentnode("run --env PATH=/root:/bin -- no-such-program")
        .fails(127, "was not found");
    node.assert_nothing_left();
}

#[test]
fn signals_reach_the_command_and_its_changes_are_kept() {
    let node = Node::new();
    for (sent, name) in [
        (Signal::TERM, "TERM"),
        (Signal::INT, "INT"),
        (Signal::USR1, "USR1"),
    ] {
        let turn = node.start(
            &format!("--workspace . --id {name}"),
            &format!("trap 'touch {name}; exit 9' {name}; echo up; sleep 60 & wait"),
        );
        signal(&turn, sent);
        finish(turn).fails(9, "1 added");
    }
    let turn = node.start("", "echo up; sleep 60");
    signal(&turn, Signal::INT);
    assert_eq!(finish(turn).status, 130);
}

#[test]
fn a_second_interrupt_kills_a_command_that_ignores_the_first() {
    let node = Node::new();
    let mut turn = node.start("", "trap '' INT; echo up; sleep 600");
    eventually("the runner exits", Duration::from_secs(30), || {
        signal(&turn, Signal::INT);
        turn.try_wait().unwrap().is_some()
    });
    assert_eq!(finish(turn).status, 137);
}

pub fn a_reader_that_leaves_gives_the_command_sigpipe(kind: Kind) {
    assert_eq!(
        Node::on(kind).host("$AGENTNODE run -- yes | head -n 1; echo ${PIPESTATUS[0]}"),
        "y\n141\n"
    );
}

#[test]
fn output_that_cannot_be_written_is_a_failure() {
    let node = Node::new();
    assert_eq!(
        node.host("$AGENTNODE run --workspace . --apply -- sh -c 'touch made; echo lost' >/dev/full || echo $?; ls"),
        "125\n"
    );
    assert_eq!(node.last_receipt()["outcome"]["code"], "output_failed");
}

pub fn a_slow_reader_loses_nothing_and_keeps_no_container(kind: Kind) {
    let node = Node::on(kind);
    let turn = node.start("--id slow", "echo up; head -c 250000 /dev/zero");
    eventually("the receipt", Duration::from_secs(30), || {
        node.path("state/receipts/slow.json").exists()
    });
    eventually("its container is gone", Duration::from_secs(20), || {
        node.containers().is_empty()
    });
    assert_eq!(finish(turn).ok().len(), 250_000);
}

#[test]
fn what_the_command_left_running_does_not_hold_the_turn() {
    assert_eq!(
        Node::new()
            .sh("--timeout 60s", "setsid sleep 600 & echo done")
            .ok(),
        "done\n"
    );
}

#[test]
fn first_turns_at_once_share_one_support_volume() {
    let node = &Node::on_docker();
    std::thread::scope(|scope| {
        for number in 0..6 {
            scope.spawn(move || {
                assert_eq!(
                    node.sh("", &format!("whoami; echo {number}")).ok(),
                    format!("agent\n{number}\n")
                )
            });
        }
    });
    assert_eq!((node.volumes("support").len(), node.audit().len()), (1, 6));
    node.assert_nothing_left();
}

#[test]
fn an_interrupted_command_that_exits_0_is_no_success_and_the_interrupt_is_raised_again() {
    let node = Node::new();
    for (sent, name, status) in [
        (Signal::INT, "INT", 130),
        (Signal::TERM, "TERM", 143),
        (Signal::HUP, "HUP", 129),
    ] {
        let options = format!("--workspace . --apply --id {name} --events ../{name}");
        let turn = node.start(
            &options,
            &format!("trap 'exit 0' {name}; touch half; echo up; sleep 60 & wait"),
        );
        signal(&turn, sent);
        let output = turn.wait_with_output().unwrap();
        assert_eq!(output.status.signal(), (sent == Signal::INT).then_some(2));
        Ran::from(output)
            .fails(status, "was interrupted")
            .fails(status, "nothing was applied");
        let outcome = &node.receipt(name)["outcome"];
        assert!(
            outcome["exit_code"] == status && outcome["code"] == "interrupted",
            "{outcome}"
        );
        let end: serde_json::Value = node.host(&format!("tail -n 1 ../{name}")).parse().unwrap();
        assert!(
            end["exit_status"] == status && end["code"] == "interrupted",
            "{end}"
        );
    }
    assert_eq!(node.read("half"), None);

    // This signal asks for no end, and a command's own 130 is no interrupt of ours.
    let turn = node.start(
        "--workspace . --apply",
        "trap 'touch whole; exit 0' USR1; echo up; sleep 60 & wait",
    );
    signal(&turn, Signal::USR1);
    finish(turn).fails(0, "applied: 1 added");
    assert_eq!(
        node.turn("", "exit 130").output().unwrap().status.code(),
        Some(130)
    );
}
