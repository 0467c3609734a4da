//! Containers that are started ahead of their turn.

use std::collections::HashSet;

use crate::harness::engines::{Kind, LOCAL};
use crate::harness::{Node, Ran, finish};

/// When the container's first process started, and its own namespace: no two containers have both alike.
const WHICH: &str = "echo $(cut -d' ' -f22 /proc/1/stat) $(readlink /proc/self/ns/pid)";

fn warm(kind: Kind) -> Node {
    Node::on(kind).with_env("AGENTNODE_WARM", "1")
}

fn spares(node: &Node) -> usize {
    node.settle();
    node.agentnode("ps --json")
        .json()
        .as_array()
        .unwrap()
        .iter()
        .filter(|row| row["kind"] == "spare")
        .count()
}

#[track_caller]
fn used_spare(ran: &Ran) -> bool {
    assert!(ran.stderr.contains("spare="), "{ran:#?}");
    ran.stderr.contains("spare=true")
}

#[test]
fn turns_that_race_for_a_spare_never_share_a_container() {
    for kind in LOCAL {
        let node = warm(kind);
        node.sh("", "true").ok();
        for _ in 0..4 {
            assert_eq!(spares(&node), 1);
            let script = format!("{WHICH}; mkdir /tmp/only-mine");
            let turns: Vec<_> = std::thread::scope(|scope| {
                let racers: Vec<_> = (0..6)
                    .map(|_| scope.spawn(|| node.sh("-v", &script)))
                    .collect();
                racers
                    .into_iter()
                    .map(|racer| racer.join().unwrap())
                    .collect()
            });
            assert!(turns.iter().any(used_spare));
            assert_eq!(
                turns.into_iter().map(Ran::ok).collect::<HashSet<_>>().len(),
                6
            );
        }
        assert_eq!(spares(&node), 1);
        assert!(node.agentnode("gc").ok().contains("removed spare"));
        node.assert_nothing_left();
    }
}

#[test]
fn the_containers_of_a_burst_are_removed_soon_after_it() {
    for kind in LOCAL {
        let node = warm(kind);
        let turns: Vec<_> = (0..10)
            .map(|_| node.start("", "echo; read; true"))
            .collect();
        for turn in turns {
            finish(turn).ok();
        }
        assert_eq!((spares(&node), node.containers().len()), (1, 1));
        node.agentnode("gc").ok();
        node.assert_nothing_left();
    }
}

#[test]
fn nothing_of_one_turn_is_visible_in_the_next_and_a_spare_is_as_sealed_as_any() {
    for kind in LOCAL {
        let node = warm(kind).with_repository(&[("mine", "")]);
        let look = "ls -A /workspace /tmp /var/tmp /dev/shm ~ | grep -c mine; echo ${WORD:-unset}; pgrep -c sleep; getent hosts a.test | wc -l";
        let leave = format!(
            "for dir in /tmp /var/tmp /dev/shm ~; do touch $dir/mine; done; setsid sleep 60 & sleep 0.2; {look}"
        );
        node.sh("", "true").ok();
        for (options, script, seen) in [
            (
                // On the native engine, a kept copy of the workspace takes the place of the next spare.
                match kind {
                    Kind::Native => "--file mine:mine --env WORD=set --allow a.test",
                    _ => "--workspace . --env WORD=set --allow a.test",
                },
                leave.as_str(),
                "5\nset\n1\n1\n",
            ),
            ("", look, "0\nunset\n0\n0\n"),
        ] {
            assert_eq!(spares(&node), 1);
            let ran = node.sh(&format!("-v {options}"), script);
            assert!(used_spare(&ran) && ran.stdout == seen, "{ran:#?}");
        }
        assert_eq!(spares(&node), 1);
        let ran = node.agentnode("run -v -- /etc/agentnode/guest probe");
        assert!(used_spare(&ran) && node.last_receipt()["image_id"] == node.pin("base"));
        assert_eq!(
            ran.ok(),
            node.agentnode("run --memory 2g --image base --pids 513 -- /etc/agentnode/guest probe")
                .ok()
                .replace("513", "512")
        );
        assert_eq!(spares(&node), 2);
        assert!(node.agentnode("sandbox doctor").ok().contains("2 ready"));
    }
}

#[test]
fn a_spare_serves_only_its_own_shape_and_a_dead_one_costs_no_turn() {
    for kind in LOCAL {
        let node = warm(kind);
        for pids in 100..110 {
            node.settle();
            assert!(!used_spare(&node.sh(&format!("-v --pids {pids}"), "true")));
        }
        assert_eq!((spares(&node), node.containers().len()), (8, 8));
        node.kill_containers();
        let ran = node.sh("-v --pids 109", "echo ran");
        assert!(!used_spare(&ran) && ran.ok() == "ran\n");

        node.settle();
        let turn = node.start("--pids 109", "echo; read");
        crate::harness::signal(&turn, rustix::process::Signal::KILL);
        finish(turn);
        node.agentnode("gc").ok();
        node.assert_nothing_left();
    }
}

#[test]
fn under_ci_a_turn_leaves_nothing_for_later() {
    let node = Node::new()
        .with_env("AGENTNODE_WARM", "")
        .with_env("CI", "true");
    let left = "$AGENTNODE run -- true; ls ../state/live; ls ../state/spares 2>/dev/null || true";
    assert_eq!(node.host(left), "");
    node.assert_nothing_left();
}

#[test]
fn an_agents_tools_keep_several_spares_and_removal_takes_them_too() {
    for kind in LOCAL {
        let node = warm(kind);
        node.install("adder", "", "def run(): return 1");
        let manifest = "package_type: agent\nagent: {tool_access: {allowed_packages: [adder]}}";
        node.install(
            "heron",
            manifest,
            "def run(context): return context.run_tool('adder').result",
        );
        assert_eq!(node.result("heron", "{}"), 1);
        assert_eq!(spares(&node), 1 + 3);
        assert!(used_spare(&node.call("adder -v", "{}")));
        node.host("$AGENTNODE remove adder -y; $AGENTNODE remove heron -y");
        node.host("$AGENTNODE run --session s -- touch kept; sleep 1; $AGENTNODE run --session s -- ls kept; $AGENTNODE collect s");
        assert_eq!(
            (spares(&node), node.volumes("tree"), node.volumes("session")),
            (0, vec![], vec![])
        );
    }
}
