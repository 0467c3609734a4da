//! Each limit lets a smaller job through, and ends a larger one with its changes kept.

use std::time::Duration;

use crate::harness::{Node, eventually, finish};

#[track_caller]
fn assert_ended_by(node: &Node, limit: &str, options: &str, script: &str) {
    node.sh(&format!("--workspace . {options}"), &format!("echo kept > before; {script}"))
        .fails(124, &format!("{limit} limit"));
    let receipt = node.last_receipt();
    assert!(receipt["outcome"]["kind"] == "limit" && receipt["outcome"]["limit"] == limit, "{receipt}");
    assert!(node.agentnode("diff").ok().contains("+kept"));
    node.agentnode("discard").ok();
    node.assert_nothing_left();
}

#[test]
fn time_is_limited() {
    let node = Node::new();
    node.sh("--timeout 30s", "sleep 1").ok();
    assert_ended_by(&node, "time", "--timeout 1s", "trap '' TERM INT HUP; sleep 600");
}

#[test]
fn time_is_limited_while_nobody_reads_the_output() {
    let node = Node::new();
    let turn = node.start("--timeout 1s --id flood", "yes");
    eventually("the receipt", Duration::from_secs(30), || node.path("state/receipts/flood.json").exists());
    eventually("its container is gone", Duration::from_secs(20), || node.containers().is_empty());
    assert_eq!(finish(turn).status, 124);
}

#[test]
fn memory_is_limited_and_the_guest_outlives_the_command() {
    let node = Node::new();
    let take = |megabytes| format!("python3 -c 'b\"x\" * ({megabytes} << 20)'");
    node.sh("--memory 128m", &take(40)).ok();
    assert!(node.last_receipt()["resources"]["peak_memory_bytes"].as_u64().unwrap() > 40 << 20);
    assert_ended_by(&node, "memory", "--memory 128m", &take(400));
    node.sh("--memory 128m", &format!("{}; exit 0", take(400))).fails(0, "killed for lack of memory");
}

#[test]
fn files_do_not_count_as_memory() {
    Node::new()
        .sh("--memory 64m", "for dir in . ~ /tmp /var/tmp; do head -c 80M /dev/zero > $dir/big || exit; done")
        .ok();
}

#[test]
fn disk_is_limited_wherever_the_bytes_are_put() {
    let node = Node::new();
    node.sh("--disk 20m", "head -c 10M /dev/zero > big; sleep 0.5").ok();
    for hide in [
        "head -c 40M /dev/zero > big",
        "mkdir /tmp/d; exec 3>/tmp/d/big; chmod 0 /tmp/d; head -c 40M /dev/zero >&3",
        "exec 3>/var/tmp/big; rm /var/tmp/big; head -c 40M /dev/zero >&3",
    ] {
        assert_ended_by(&node, "disk", "--disk 20m --timeout 60s", &format!("{hide}; sleep 600"));
    }
}

#[test]
fn processes_are_limited() {
    let script = "python3 -c '
import os, time
started = 0
try:
    while started < 200:
        if os.fork() == 0:
            time.sleep(600)
        started += 1
except BlockingIOError:
    pass
print(started)'";
    let started = |options| Node::new().sh(options, script).ok().trim().parse::<u32>().unwrap();
    assert_eq!(started(""), 200);
    assert!((30..50).contains(&started("--pids 50")));
}

#[test]
fn processor_time_is_limited_to_what_the_engine_has() {
    let node = Node::new();
    let quota = "cat /sys/fs/cgroup/cpu.max /sys/fs/cgroup/cpu/cpu.cfs_quota_us 2>/dev/null | cut -d ' ' -f 1";
    assert_eq!(node.sh("--cpus 0.5", quota).ok(), "50000\n");
    node.sh("--cpus 1000", "true").ok();
    assert!(node.last_receipt()["grants"]["limits"]["cpus"].as_f64().unwrap() < 1000.0);
}
