//! `undo` takes back an apply or a discard, and overwrites no later edit.

use crate::harness::pty::Terminal;
use crate::harness::{Node, Ran, finish};

const LINES: &str = "1\n2\n3\n4\n5\n6\n7\n8\n9\n";
/// Every name, with its kind, its permissions and its content.
const FINGERPRINT: &str = r"find . -name .git -prune -o -printf '%p %y %m %l ' \
    \( -type f -exec sh -c 'md5sum < $0' {} \; -o -printf '\n' \) | sort";
const NOTHING: &str = "there is no apply or discard to undo";

fn turn(node: &Node, options: &str, script: &str) {
    node.sh(&format!("--workspace . {options}"), script).ok();
}

#[test]
fn every_kind_of_change_is_taken_back_with_its_permissions_and_is_pending_again() {
    let node = Node::new().with_repository(&[
        ("a", LINES),
        ("private/key", "secret\n"),
        ("script", ""),
        ("to-link", "x"),
        ("to-dir", "x"),
    ]);
    node.host("chmod 600 private/key to-link; chmod 700 private; chmod 744 script");
    let script = r"sed -i s/1/one/ a; rm -r private to-dir; chmod -x script; ln -sf a to-link
        mkdir -p new/deep to-dir; printf '\0' | tee new/deep/bin to-dir/x > /dev/null";
    turn(&node, "--id t --patch ../c.patch", script);
    let before = node.host(FINGERPRINT);
    let diff = node.agentnode("diff --binary").ok();
    node.agentnode("undo").fails(1, NOTHING);

    for (words, said) in [
        ("apply", "undid the apply of turn t"),
        ("apply ../c.patch", "undid the apply of ../c.patch"),
        ("discard", "undid the discard of turn t"),
    ] {
        node.agentnode(words).ok();
        assert_eq!(node.host(FINGERPRINT) == before, words == "discard");
        node.agentnode("undo").fails(0, said);
        assert_eq!(node.host(FINGERPRINT), before);
        assert_eq!(node.agentnode("diff --binary").ok(), diff);
    }
    node.agentnode("undo").fails(1, NOTHING);
    let logged = node.audit().pop().unwrap();
    assert!(
        logged["event"] == "undo" && logged["request_id"] == "t" && logged["undoes"] == "discard",
        "{logged}"
    );
    node.agentnode("audit verify").ok();
    node.assert_nothing_left();
}

#[test]
fn a_later_edit_is_kept_and_one_in_the_way_stops_everything() {
    let node = Node::new().with_repository(&[("a", LINES), ("b", LINES), ("gone", "x\n")]);
    let script = "sed -i s/1/agent/ a b; rm gone; echo new > new";
    turn(&node, "--apply", script);
    node.host("sed -i s/9/later/ a; sed -i s/agent/later/ b; echo later | tee gone new");
    let edited = node.host(FINGERPRINT);
    node.agentnode("undo")
        .fails(1, "nothing was undone")
        .fails(1, " b\n    gone\n    new\n");
    assert_eq!(node.host(FINGERPRINT), edited);
    assert_eq!(node.agentnode("diff").ok(), "");

    node.host("sed -i s/later/agent/ b; rm gone new");
    node.agentnode("undo").fails(0, "kept your later edit: a");
    assert_eq!(node.host("git status --porcelain"), " M a\n");
    assert_eq!(node.read("a").unwrap(), LINES.replace('9', "later"));
    node.agentnode("apply").fails(0, "1 added, 2 modified");
}

#[test]
fn parts_hunks_merges_and_markers_are_undone_one_by_one() {
    let node = Node::new();
    node.host("seq 30 | tee a b c d");
    turn(&node, "", "sed -i 's/^1$/first/; s/^30$/last/' a b c d");
    node.host("sed -i s/^15$/mine/ b; sed -i s/^1$/mine/ c");
    let look = format!("{FINGERPRINT}; $AGENTNODE diff");
    let mut earlier = vec![node.host(&look)];

    let mut terminal = Terminal::run(node.command(["apply", "-i", "--", "a"]));
    for (question, answer) in [("hunk 1/2", "n\n"), ("hunk 2/2", "y\n")] {
        terminal.expect(question);
        terminal.press(answer);
    }
    assert_eq!(terminal.status(), 0);
    for (words, status) in [
        ("apply -- b", 0),
        ("discard -- d", 0),
        ("apply --conflict-markers", 1),
    ] {
        earlier.push(node.host(&look));
        assert_eq!(node.agentnode(words).status, status);
    }
    while let Some(expected) = earlier.pop() {
        assert_ne!(node.host(&look), expected);
        node.agentnode("undo").ok();
        assert_eq!(node.host(&look), expected);
    }
}

#[test]
fn a_branch_is_taken_back_only_if_it_has_not_moved_and_is_not_checked_out() {
    let node = Node::new().with_repository(&[("a", "1\n")]);
    turn(&node, "", "echo 2 > a; git commit -qam 'by the agent'");
    node.agentnode("apply --branch br").ok();
    node.host("git worktree add -q ../other br");
    node.agentnode("undo").fails(1, "`br` is checked out");
    node.host("cd ../other; git commit -q --allow-empty -m later; git checkout -q --detach");
    node.agentnode("undo").fails(1, "`br` has moved since");
    assert_eq!(node.host("git log -1 --format=%s br"), "later\n");
    assert_eq!(node.agentnode("diff").ok(), "");

    node.host("git branch -f br br~");
    node.agentnode("undo").fails(0, "removed the branch br");
    assert_eq!(node.host("git branch --list br"), "");
    node.host("$AGENTNODE apply; $AGENTNODE undo; $AGENTNODE apply --branch again");
    assert_eq!(node.host("git log -1 --format=%s again"), "by the agent\n");
}

#[test]
fn changes_come_back_to_their_session_unless_it_has_gone_on() {
    let node = Node::new().with_repository(&[]);
    turn(&node, "--session s --id one", "echo 1 > a; echo 2 > b");
    node.host("$AGENTNODE discard; $AGENTNODE undo");
    assert_eq!(node.agentnode("diff --json s").json()["turn"], "one");

    node.agentnode("apply -- a").ok();
    let busy = node.start("--workspace . --session s --id two", "cat b; cat; touch c");
    node.agentnode("undo").fails(1, "is busy");
    finish(busy).ok();
    // The second turn has replaced the first one's rest, and that is no step to undo.
    node.agentnode("undo").fails(0, "name them as `one`");
    assert_eq!(node.read("a"), None);
    let restored = node.agentnode("diff --json one").json();
    assert!(restored["session"].is_null(), "{restored}");
    let names = "$AGENTNODE diff --stat $turn | awk '/^added/ { print $2 }' | xargs";
    assert_eq!(
        node.host(&format!("for turn in one s; do {names}; done")),
        "a\nb c\n"
    );
    turn(&node, "--session s", "true");
    node.agentnode("apply one").ok();
    assert_eq!(node.read("a").unwrap(), "1\n");
}

#[test]
fn each_directory_has_ten_steps_for_a_week_and_gc_removes_the_rest() {
    let node = Node::new();
    node.host("mkdir inner ../other");
    turn(&node, "--id t", "touch $(seq 12)");
    node.host("for file in $(seq 12); do $AGENTNODE apply -- $file; done");
    let elsewhere = Ran::of(node.command(["undo"]).current_dir(node.path("other")));
    elsewhere.fails(1, NOTHING).fails(1, "the latest was in");

    node.sh("--workspace inner --apply", "touch x").ok();
    node.host("cd inner; $AGENTNODE undo; $AGENTNODE undo 2>&1 | grep 'there is no apply'");
    node.host("rmdir inner; for step in $(seq 10); do $AGENTNODE undo; done");
    node.agentnode("undo").fails(1, NOTHING);
    assert_eq!(node.host("ls | xargs"), "1 2\n");

    node.host(
        "$AGENTNODE apply -- 3; $AGENTNODE apply -- 4; cd ../state/undo; old=$(ls | head -n1)
        mv $old ${old%%-*}-$(date -d '8 days ago' +%s%6N)-t",
    );
    assert_eq!(
        node.agentnode("gc --older-than 30d").ok(),
        "removed undo t\n"
    );
    assert!(node.agentnode("gc --all").ok().contains("removed undo t\n"));
    node.agentnode("undo").fails(1, NOTHING);
    assert_eq!(node.host("ls -A ../state/undo"), "");
}

#[test]
fn a_record_that_cannot_be_stored_or_read_costs_no_work() {
    let node = Node::new();
    turn(&node, "--id t", "echo 1 | tee a b c");
    node.host("touch ../state/undo");
    for words in ["apply -- a", "discard -- c"] {
        node.agentnode(words)
            .fails(0, "warning: `agentnode undo` can't take back");
    }
    node.host("rm ../state/undo; $AGENTNODE apply; truncate -s 9 ../state/undo/*/record.json");
    node.agentnode("undo").fails(1, "record.json` is not valid");
    assert_eq!(node.host("cat a b; ls -A | xargs"), "1\n1\na b\n");
}

#[test]
fn an_undo_that_is_killed_loses_nothing_and_can_be_run_again() {
    let node = Node::new();
    node.host("for n in $(seq 1000 1999); do echo old $n > f$n; done");
    turn(&node, "--id t --apply", "sed -i s/old/new/ f*");
    let staging = node.path("project/.agentnode-apply-t");
    for _ in 0..20 {
        let mut undo = node.command(["undo"]).spawn().unwrap();
        while !staging.join("old-100").exists() && undo.try_wait().unwrap().is_none() {
            std::thread::yield_now();
        }
        undo.kill().unwrap();
        undo.wait().unwrap();
        if staging.join("journal").exists() {
            node.agentnode("ps").fails(0, "recovered from");
            assert_eq!(node.host("cat f* | grep -c new"), "1000\n");
            node.agentnode("undo").fails(0, "1000 files put back");
            assert_eq!(node.host("cat f* | grep -c old"), "1000\n");
            return;
        }
        node.host("$AGENTNODE undo || true; $AGENTNODE apply");
    }
    panic!("the undo always finished before it could be killed");
}
