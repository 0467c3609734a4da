//! Runners that stop for a while, as on a laptop that sleeps, and locks that are held for long.

use std::fs::File;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::Signal;

use crate::harness::provider::Provider;
use crate::harness::{Node, children_of, eventually, finish, signal};

const SOON: Duration = Duration::from_secs(90);

/// The state of each process of the turn but the guest, as `ps` writes it.
fn states(node: &Node) -> Vec<String> {
    let mut pending = children_of(&node.guest_pid());
    let mut states = Vec::new();
    while let Some(pid) = pending.pop() {
        let status = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
        let state = status
            .rsplit_once(") ")
            .map(|(_, rest)| rest[..1].to_owned());
        states.extend(state.filter(|state| state != "Z"));
        pending.extend(children_of(&pid));
    }
    states
}

#[test]
fn the_command_is_held_still_through_a_pause_and_the_time_is_given_back() {
    let node = Node::new();
    let script = "touch before; sleep 600 & sleep 600 & kill -STOP $!; echo up; read; touch after; ps -o s= -p $!";
    let turn = node.start("--workspace . --timeout 40s", script);
    signal(&turn, Signal::STOP);
    eventually("every process is stopped", SOON, || {
        states(&node) == ["T"; 3]
    });
    // Longer than the time limit, and than the host waits for a silent guest.
    std::thread::sleep(Duration::from_secs(57));
    signal(&turn, Signal::CONT);
    // The job that was stopped before still is.
    assert_eq!(finish(turn).fails(0, "pending: 2 added").stdout, "T\n");
    node.assert_nothing_left();
}

#[test]
fn a_command_that_wakes_itself_during_a_pause_cannot_fill_the_disk() {
    let node = Node::new();
    let wakes_itself = r#"
import ctypes, signal, struct, time
libc, timer = ctypes.CDLL(None), ctypes.c_void_p()
for tick in range(400, 2400):
    assert libc.timer_create(1, struct.pack("qii48x", 0, signal.SIGCONT, 0), ctypes.byref(timer)) == 0
    assert libc.timer_settime(timer, 0, struct.pack("4q", 0, 0, tick // 50, tick % 50 * 20_000_000), None) == 0
print("up", flush=True)
time.sleep(8)
while True:
    open("/tmp/fill", "ab").write(bytes(1 << 20))
    time.sleep(0.02)
"#;
    node.write("../wake.py", wakes_itself);
    let turn = node.start(
        "--disk 20m --file ../wake.py:/tmp/wake.py",
        "exec python3 /tmp/wake.py",
    );
    signal(&turn, Signal::STOP);
    eventually("it is killed", SOON, || states(&node).is_empty());
    signal(&turn, Signal::CONT);
    finish(turn).fails(124, "disk limit");
}

fn the_readmes_example_finishes_through_errors_and_a_pause(agent: &str) {
    let fix = "sleep 3; sed -i 's/a - b/a + b/' calc.py";
    let provider = Provider::with(&["--run", fix, "--faults", "529@start,ok,500@middle"]);
    let node = Node::new()
        .with_provider(&provider.url)
        .with_repository(&[("calc.py", "return a - b\n")]);
    let mut command = node.command([
        "run",
        "--agent",
        agent,
        "--budget",
        "2",
        "fix the failing test",
    ]);
    let turn = command
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    eventually("the agent has asked twice", SOON, || {
        provider.requests().len() >= 2
    });
    signal(&turn, Signal::STOP);
    std::thread::sleep(Duration::from_secs(30));
    signal(&turn, Signal::CONT);

    assert!(
        finish(turn)
            .fails(0, "pending: 1 modified")
            .stdout
            .contains("MOCK_DONE")
    );
    let model = &node.last_receipt()["model"];
    assert!(
        provider.requests().len() >= 4 && model["cost_usd"].as_f64().unwrap() < 1.0,
        "{model}"
    );
    node.agentnode("apply").ok();
    assert_eq!(node.read("calc.py").unwrap(), "return a + b\n");
}

#[test]
fn claude_code_finishes_under_its_budget_through_provider_errors_and_a_pause() {
    the_readmes_example_finishes_through_errors_and_a_pause("claude");
}

#[test]
fn codex_finishes_under_its_budget_through_provider_errors_and_a_pause() {
    the_readmes_example_finishes_through_errors_and_a_pause("codex");
}

#[test]
fn a_turn_that_waits_to_be_recorded_holds_up_no_other() {
    let node = Node::new();
    node.sh("", "true").ok();
    let lock = File::open(node.path("state/locks/audit")).unwrap();
    lock.lock().unwrap();
    let waits = r#"{"id": "waits", "command": ["true"]}"#;
    let works =
        r#"{"id": "works", "command": ["sh", "-c", "sleep 4; getent hosts a.test | wc -l"]}"#;
    node.write("../tasks.jsonl", &format!("{waits}\n{works}\n"));
    let mut batch = node.command("batch ../tasks.jsonl --out ../results --allow a.test".split(' '));
    let batch = batch
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    eventually("the host answers the other turn", SOON, || {
        node.read("../results/works.stdout")
            .is_some_and(|it| it == "1\n")
    });
    drop(lock);
    finish(batch).ok();
}
