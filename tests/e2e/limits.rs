//! Each limit lets a smaller job through, and ends a larger one with its changes kept.

use std::time::Duration;

use crate::harness::engines::Kind;
use crate::harness::{Node, eventually, finish};

#[track_caller]
fn assert_ended_by(node: &Node, limit: &str, options: &str, script: &str) {
    node.sh(
        &format!("--workspace . {options}"),
        &format!("echo kept > before; {script}"),
    )
    .fails(124, &format!("{limit} limit"));
    let receipt = node.last_receipt();
    assert!(
        receipt["outcome"]["kind"] == "limit" && receipt["outcome"]["limit"] == limit,
        "{receipt}"
    );
    assert!(node.agentnode("diff").ok().contains("+kept"));
    node.agentnode("discard").ok();
    node.assert_nothing_left();
}

pub fn time_is_limited(kind: Kind) {
    let node = Node::on(kind);
    node.sh("--timeout 30s", "sleep 1").ok();
    assert_ended_by(
        &node,
        "time",
        "--timeout 1s",
        "trap '' TERM INT HUP; sleep 600",
    );
}

pub fn time_is_limited_while_nobody_reads_the_output(kind: Kind) {
    let node = Node::on(kind);
    let turn = node.start("--timeout 1s --id flood", "yes");
    eventually("the receipt", Duration::from_secs(30), || {
        node.path("state/receipts/flood.json").exists()
    });
    eventually("its container is gone", Duration::from_secs(20), || {
        node.containers().is_empty()
    });
    assert_eq!(finish(turn).status, 124);
}

pub fn memory_is_limited_and_the_guest_outlives_the_command(kind: Kind) {
    let node = Node::on(kind);
    let take = |megabytes| format!("python3 -c 'b\"x\" * ({megabytes} << 20)'");
    node.sh("--memory 128m", &take(40)).ok();
    assert!(
        node.last_receipt()["resources"]["peak_memory_bytes"]
            .as_u64()
            .unwrap()
            > 40 << 20
    );
    assert_ended_by(&node, "memory", "--memory 128m", &take(400));
    node.sh("--memory 128m", &format!("{}; exit 0", take(400)))
        .fails(0, "killed for lack of memory");
}

pub fn files_do_not_count_as_memory(kind: Kind) {
    Node::on(kind)
        .sh(
            "--memory 64m",
            "for dir in . ~ /tmp /var/tmp; do head -c 80M /dev/zero > $dir/big || exit; done",
        )
        .ok();
}

pub fn disk_is_limited_wherever_the_bytes_are_put(kind: Kind) {
    let node = Node::on(kind);
    node.sh("--disk 20m", "head -c 10M /dev/zero > big; sleep 0.5")
        .ok();
    for hide in [
        "head -c 40M /dev/zero > big",
        "mkdir /tmp/d; exec 3>/tmp/d/big; chmod 0 /tmp/d; head -c 40M /dev/zero >&3",
        "exec 3>/var/tmp/big; rm /var/tmp/big; head -c 40M /dev/zero >&3",
    ] {
        assert_ended_by(
            &node,
            "disk",
            "--disk 20m --timeout 60s",
            &format!("{hide}; sleep 600"),
        );
    }
}

pub fn processes_are_limited(kind: Kind) {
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
    let node = Node::on(kind);
    let started = |options| node.sh(options, script).ok().trim().parse::<u32>().unwrap();
    assert_eq!(started(""), 200);
    if kind.is_cluster() {
        node.sh(
            "--pids 50",
            "for _ in $(seq 100); do sleep 600 & done; wait",
        )
        .fails(124, "process limit");
        assert_eq!(node.last_receipt()["outcome"]["limit"], "pids");
    } else {
        assert!((30..50).contains(&started("--pids 50")));
    }
}

pub fn processor_time_is_limited_to_what_the_engine_has(kind: Kind) {
    let node = Node::on(kind);
    let quota = "cat /sys/fs/cgroup/cpu.max /sys/fs/cgroup/cpu/cpu.cfs_quota_us 2>/dev/null | cut -d ' ' -f 1";
    assert_eq!(node.sh("--cpus 0.5", quota).ok(), "50000\n");
    node.sh("--cpus 1000", "true").ok();
    assert!(
        kind.is_cluster()
            || node.last_receipt()["grants"]["limits"]["cpus"]
                .as_f64()
                .unwrap()
                < 1000.0
    );
}
