//! How turns and sessions are listed and named: prompts, prefixes, `last`, and one name in two
//! projects.

use std::fs;
use std::time::Duration;

use rustix::process::Signal;

use crate::harness::{Node, Ran, eventually, finish, signal};

/// Runs a line of a shell in `dir`, where `agentnode` is the binary.
fn at(node: &Node, dir: &str, line: &str) -> Ran {
    let script = format!("agentnode() {{ $AGENTNODE \"$@\"; }}; {line}");
    let mut shell = node.program("bash");
    Ran::of(shell.current_dir(node.path(dir)).args(["-ec", &script]))
}

fn two_projects() -> Node {
    let node = Node::new()
        .with_scripted_agent()
        .with_repository(&[("sub/a", "first\n")]);
    node.write("../other/a", "second\n");
    node
}

#[test]
fn lists_show_a_prompts_first_line_as_text_and_no_record_has_it() {
    let node = two_projects();
    let prompt = format!(
        "\n# okapi \x1b[2J {}\necho 1234 > made # zebra",
        "x".repeat(300)
    );
    Ran::of(&mut node.command(["run", "--agent", "helper", "--id", "asked", &prompt])).ok();
    node.sh("--workspace . --id plain", "touch giraffe").ok();

    let rows = node.agentnode("ps --json").json();
    let kept = rows[0]["prompt"].as_str().unwrap();
    assert!(kept.starts_with("# okapi \x1b[2J x") && kept.chars().count() == 200);
    assert_eq!(rows[0]["agent"], "helper");
    assert_eq!(rows[0]["pending_bytes"], 5);
    assert!(rows[1]["prompt"].is_null() && rows[1]["agent"].is_null());

    let choice = node.agentnode("apply").fails(1, "2 turns have pending");
    for list in [node.agentnode("ps").ok(), choice.stderr] {
        assert!(list.contains("1 added (5 B)"), "{list}");
        assert!(list.contains("\"# okapi \\u{1b}[2J xx"), "{list}");
        assert!(list.contains("x…\"") && !list.contains("zebra"), "{list}");
    }
    node.agentnode("apply asked").ok();
    assert_eq!(
        node.host("grep -rl okapi ../state/{receipts,audit.jsonl} || true"),
        ""
    );
}

#[test]
fn a_prefix_names_a_turn_and_a_finished_or_mistyped_name_cannot_reach_another() {
    let node = Node::new();
    for id in ["task-1", "task-10", "step-20", "feature-a", "4c9c0044566f"] {
        node.sh(
            &format!("--workspace . --id {id}"),
            &format!("touch of-{id}"),
        )
        .ok();
    }
    node.sh("--session feat", "true").ok();
    node.host("$AGENTNODE apply task-1; $AGENTNODE collect feat");
    for typed in ["task-1", "step-2", "feat", "4c9"] {
        for command in ["apply", "discard", "collect"] {
            node.agentnode(&format!("{command} {typed}"))
                .fails(1, typed);
        }
    }
    node.agentnode("discard task")
        .fails(1, "turn task-1\n")
        .fails(1, "turn task-10\n");
    assert_eq!(
        node.agentnode("ps --json").json().as_array().unwrap().len(),
        4
    );

    assert!(node.agentnode("diff 4c9c").ok().contains("of-4c9c0044566f"));
    assert!(
        node.agentnode("receipt show 4c9c0")
            .ok()
            .contains("4c9c0044566f")
    );
    assert!(
        node.agentnode("policy learn 4c9c")
            .ok()
            .contains("[workspace]")
    );
    node.agentnode("discard step").fails(0, "turn step-20");

    // A patch file wins over a prefix, and `discard` takes neither.
    node.host("$AGENTNODE diff --binary task-10 > featu");
    node.agentnode("discard featu").fails(1, "there is no turn");
    node.agentnode("apply featu").ok();
    assert!(node.read("of-task-10").is_some() && node.read("of-feature-a").is_none());
    node.agentnode("apply featur").fails(0, "turn feature-a");
}

#[test]
fn last_is_the_newest_turn_here_and_never_another_projects() {
    let node = two_projects();
    node.sh("--workspace . --id older", "touch x y").ok();
    node.sh("--workspace . --id newer", "touch z").ok();
    node.sh("--workspace ../other --id foreign", "touch w").ok();
    assert!(node.agentnode("receipt show last").ok().contains("foreign"));
    node.agentnode("apply older -- x").ok();
    at(&node, "project/sub", "agentnode apply last").fails(0, "applied turn newer");
    node.agentnode("discard last").fails(0, "turn older");
    node.agentnode("discard last")
        .fails(1, "no changes are pending for this directory");

    node.sh(
        "--detach --workspace ../other --id sleeper",
        "echo awake; sleep 60",
    )
    .ok();
    eventually("its output", Duration::from_secs(20), || {
        node.agentnode("logs last").ok() == "awake\n"
    });
    node.agentnode("collect last").fails(1, "there is no");
    at(&node, "other", "agentnode collect last").fails(0, "ended the turn sleeper");
    assert_eq!(node.agentnode("attach slee").stdout, "awake\n");

    node.sh("--workspace . --id last", "touch named").ok();
    node.sh("--workspace . --id newest", "touch unnamed").ok();
    node.agentnode("apply last").fails(0, "applied turn last");
    node.agentnode("apply last")
        .fails(1, "has no pending changes");
}

#[test]
fn two_projects_each_have_a_session_of_one_name() {
    let node = two_projects();
    // The second is made while the first one's turn still runs.
    let first = node.start(
        "--session fix --workspace .",
        "echo 1 > one; echo; read; true",
    );
    at(
        &node,
        "other",
        "agentnode run --agent helper --session fix 'echo 2 > two'",
    )
    .fails(
        0,
        "`fix` is a new session (there is also one of that name in ",
    );
    assert_eq!(node.last_receipt()["session"], "fix");
    at(&node, "other", "agentnode apply fix").fails(0, "other: 1 added");
    at(&node, "other", "agentnode run --session fix 'touch three'").ok();
    finish(first).ok();

    assert_eq!(
        at(&node, "project/sub", "agentnode run --session fix -- ls").ok(),
        "one\nsub\n"
    );
    assert_eq!(
        node.agentnode("run --session fix --workspace ../other ls")
            .ok(),
        "a\nthree\ntwo\n"
    );
    let diff = at(&node, "other", "agentnode diff fix --json").json();
    assert_eq!(diff["session"], "fix");
    assert_eq!(diff["files"][0]["path"], "three");

    let rows = node.agentnode("ps --json").json();
    assert!(rows[0]["name"] == "fix" && rows[1]["name"] == "fix" && rows[2].is_null());
    let second = rows[1]["id"].as_str().unwrap();
    for (command, status) in [
        ("apply fix", 1),
        ("discard fix", 1),
        ("collect fix", 1),
        ("run --session fix -- true", 125),
    ] {
        at(&node, "home", &format!("agentnode {command}"))
            .fails(status, "2 sessions have that name")
            .fails(status, &format!("{second}  fix in "));
    }
    at(&node, "home", &format!("agentnode collect {second}")).fails(0, "ended the session fix");
    // While its changes wait, its name doesn't pass to the other project's.
    at(&node, "other", "agentnode collect fix").fails(1, "there is no session");
    at(&node, "other", "agentnode discard fix").fails(0, "other: 1 added");
    at(&node, "home", "agentnode apply fix; agentnode collect fix").ok();
    assert!(node.read("one").is_some() && node.volumes("session").is_empty());
}

#[test]
fn the_only_session_of_a_name_is_found_from_anywhere() {
    let node = two_projects();
    fs::create_dir(node.path("empty")).unwrap();
    at(
        &node,
        "project",
        "agentnode run --agent helper --session fix 'touch one'",
    )
    .ok();
    for (dir, options) in [
        ("other", ""),
        ("project/sub", "--agent helper"),
        ("home", "--agent helper"),
        ("empty", "--agent helper"),
        ("other", "--agent helper --workspace ../project"),
    ] {
        let ran = at(
            &node,
            dir,
            &format!("agentnode run --session fix {options} ls"),
        );
        assert_eq!(ran.ok(), "one\nsub\n", "{dir} {options}");
    }
    at(&node, "other", "agentnode diff fix; agentnode collect fix")
        .fails(0, "see `agentnode diff fix`");
}

#[test]
fn a_crash_and_gc_touch_only_their_own_projects_session() {
    let node = two_projects();
    at(
        &node,
        "other",
        "agentnode run --session fix --workspace . -- true",
    )
    .ok();
    let turn = node.start("--session fix --workspace .", "touch made; echo; sleep 60");
    signal(&turn, Signal::KILL);
    finish(turn);
    eventually("it is gone", Duration::from_secs(20), || {
        node.has_no_container_left()
    });
    at(&node, "other", "agentnode apply fix").fails(1, "`fix` has no pending changes");
    node.agentnode("gc --all").ok();
    assert_eq!(node.volumes("session").len(), node.volumes_of_one_session());
    node.agentnode("apply fix").ok();
    assert_eq!(node.sh("--session fix", "ls").ok(), "made\nsub\n");
}

#[test]
fn a_session_is_called_new_only_once_made_and_leaves_an_ended_ones_changes_alone() {
    let node = Node::new();
    let refused = node
        .sh("--session fix --provider openai", "true")
        .fails(125, "no key");
    assert!(!refused.stderr.contains("new session"), "{refused:#?}");
    for file in ["earlier", "later"] {
        node.sh(
            &format!("--session fix --workspace . --id {file}"),
            &format!("touch {file}"),
        )
        .fails(0, "`fix` is a new session");
        node.agentnode("collect fix").ok();
    }
    node.host("$AGENTNODE apply fix; $AGENTNODE apply earlier; ls earlier later");
}
