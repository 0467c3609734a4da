//! Work that a kill, a full disk or a damaged file must not lose.

use std::process::Stdio;

use crate::harness::{Node, Ran};

const CHANGE_ALL: &str = "sed -i s/old/new/ f*; touch added";

/// A repository of 1,000 files, in which an apply of the turn `t` was killed after it had replaced the first 200.
fn with_killed_apply() -> Node {
    let node = Node::new();
    node.host(r"for n in $(seq 1000 1999); do printf 'old %s\n1\n2\n' $n > f$n; done");
    let node = node.with_repository(&[]);
    node.sh("--workspace . --id t", CHANGE_ALL).ok();
    node.host("cp -a ../state/pending/t ../t");
    let staging = node.path("project/.agentnode-apply-t");
    for _ in 0..20 {
        let mut apply = node
            .command(["apply"])
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        while !staging.join("old-201").exists() && apply.try_wait().unwrap().is_none() {
            std::thread::yield_now();
        }
        apply.kill().unwrap();
        apply.wait().unwrap();
        if staging.join("journal").exists() {
            return node;
        }
        node.host(
            "$AGENTNODE ps; git checkout -q .; git clean -qfd; rm -rf ../state/pending/t; cp -a ../t ../state/pending/t",
        );
    }
    panic!("the apply always finished before it could be killed");
}

#[test]
fn a_killed_apply_is_undone_around_the_users_edit_and_that_is_reported() {
    let node = with_killed_apply();
    node.host("echo mine >> f1000; rm f1001");
    let said = node
        .agentnode("ps")
        .fails(0, "recovered from an interrupted apply of t")
        .stderr;
    assert!(
        said.contains("edited them since: f1000\n") && said.contains(".agentnode-saved-t/1/f1000"),
        "{said}"
    );
    assert_eq!(node.host("git status --porcelain"), " M f1000\n");
    assert_eq!(
        node.host("cat f1000 .agentnode-saved-t/1/f1000"),
        "new 1000\n1\n2\nmine\nold 1000\n1\n2\n"
    );
    assert_eq!(node.agentnode("ps").stderr, "");

    node.agentnode("apply").ok();
    assert_eq!(
        node.host("cat f* | grep -c new; tail -n1 f1000"),
        "1000\nmine\n"
    );
}

#[test]
fn a_killed_apply_is_undone_after_git_checkout_too() {
    let node = with_killed_apply();
    node.host("git checkout -q .");
    node.agentnode("discard")
        .fails(0, "recovered from an interrupted apply of t");
    assert_eq!(node.host("git status --porcelain --ignored"), "");
}

#[test]
fn a_small_disk_keeps_what_fits_and_the_session_gathers_the_rest_later() {
    let node = Node::new().with_repository(&[("a", "old\n")]);
    // Under `CI`, no process outlives its command, so the disk can be unmounted.
    let script = "export CI=1; cp -a ../state ../before; mount -t tmpfs -o size=12m none ../state; cp -a ../before/. ../state
        trap 'cp -a ../state ../after; umount ../state; cp -a ../after/. ../state' EXIT
        $AGENTNODE run --workspace . --session s -- sh -c 'echo new > a; head -c 20M /dev/urandom > big; seq 99999 > middle'
        $AGENTNODE diff --stat s; $AGENTNODE apply s";
    let ran = Ran::of(node.program("unshare").args([
        "--mount",
        "--map-root-user",
        "bash",
        "-ec",
        script,
    ]));
    let state = node.path("state").canonicalize().unwrap();
    let ran = ran.fails(
        0,
        &format!(
            "the disk that holds {} has no room for: big;",
            state.display()
        ),
    );
    assert!(ran.stdout.ends_with("2 files, +100000 -1\n"), "{ran:#?}");
    assert_eq!(node.host("cat a; ls | xargs"), "new\na middle\n");

    node.sh("--workspace . --session s --apply", "true").ok();
    assert_eq!(node.host("wc -c < big"), "20971520\n");
}

#[test]
fn changes_of_which_none_fit_on_the_disk_wait_until_there_is_room() {
    let node = Node::on_docker()
        .with_native_images()
        .with_env("AGENTNODE_ENGINE", "native");
    // The workspace is on that disk too, so the file fits once and not twice.
    let script = "export CI=1; cp -a ../state ../before; mount -t tmpfs -o size=16m none ../state; cp -a ../before/. ../state
        $AGENTNODE run --workspace . --id t -- sh -c 'head -c 9M /dev/urandom > big' || echo status $?
        mount -o remount,size=64m ../state
        $AGENTNODE apply t; wc -c < big";
    let ran = Ran::of(
        node.program("unshare")
            .args(["--mount", "bash", "-ec", script]),
    );
    let ran = ran.fails(0, "has no room for: big\n");
    assert_eq!(ran.stdout, "status 125\n9437184\n", "{ran:#?}");
}

#[test]
fn the_most_populous_new_directory_is_left_out_by_name_and_the_work_comes_back() {
    let node = Node::new().with_repository(&[("src/old.py", "")]);
    let script = "mkdir a zz; touch a/note src/new.py; cd zz; seq 201000 | xargs touch";
    node.sh("--workspace .", script)
        .fails(0, "too many: zz/ (201000 new files)\n");
    node.agentnode("apply").fails(0, "incomplete");
    assert_eq!(
        node.host("git status --porcelain"),
        "?? a/\n?? src/new.py\n"
    );
}

#[test]
fn damaged_changes_are_warned_of_stop_nothing_else_and_can_be_discarded() {
    for damage in [
        "echo '{\"vers' > changes.jsonl",
        ": > changes.jsonl",
        r"printf '\xff\n' > changes.jsonl",
    ] {
        let node = Node::new();
        node.host("mkdir ../other");
        node.sh("--workspace . --id bad", "touch a").ok();
        node.sh("--workspace ../other --id good", "touch b").ok();
        node.host(&format!("cd ../state/pending/bad; {damage}"));
        for words in ["ps", "gc"] {
            node.agentnode(words)
                .fails(0, "warning: the changes of turn bad can't be read");
        }
        assert!(node.host("cd ../other; $AGENTNODE diff").contains("a/b"));
        node.agentnode("apply bad")
            .fails(1, "agentnode discard bad");
        node.agentnode("discard").fails(0, "discarded turn bad");
        assert_eq!(
            node.host("ls ../state/pending; $AGENTNODE ps 2>&1 >/dev/null"),
            "good\n"
        );
    }
}

#[test]
fn changes_that_were_cut_short_are_never_applied_in_part() {
    let node = Node::new();
    let damages = [
        "sed -i '$d' changes.jsonl",
        "echo junk >> changes.jsonl",
        "truncate -s 3 content",
        "rm content",
    ];
    for (case, damage) in damages.into_iter().enumerate() {
        node.sh(
            &format!("--workspace . --id t{case}"),
            "echo 1 > a; echo 2 > b",
        )
        .ok();
        node.host(&format!("cd ../state/pending/t{case}; {damage}"));
        node.agentnode("apply")
            .fails(1, &format!("agentnode discard t{case}"));
        node.agentnode("discard").ok();
        assert_eq!(node.host("ls; ls ../state/pending"), "");
    }
}
