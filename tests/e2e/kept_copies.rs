//! The native engine keeps a workspace between turns. Each turn must still get just what a fresh copy has.

use crate::harness::engines::Kind;
use crate::harness::{Node, finish};

/// All that a program can see of a workspace, but for the times of directories and of `.git`.
const LOOK: &str = r#"find . -printf '%p %y %m %l\n' | sort; find . -type f -not -path './.git/*' -printf '%p %n %T@\n' | sort
    find . -type f -print0 | sort -z | xargs -0 sha256sum; git status --short; git log --oneline --all
    python3 -c 'import os; print([os.listxattr(dir) for dir, _, _ in os.walk(".") if os.listxattr(dir)])'"#;
const IDENTITY: &str = "stat -c '%i %z' untouched .git/HEAD";

fn project() -> Node {
    let files = [
        ("untouched", "1"),
        ("edited", "1"),
        ("gone", "1"),
        ("a/same", "a"),
        ("b/same", "b"),
        ("c/d/e", ""),
        (".gitignore", "*.log\n"),
    ];
    let node = Node::on(Kind::Native).with_repository(&files);
    node.write("ignored.log", "private");
    // A file as new as the copy is sent again, since its next edit might not show.
    node.host("sleep 0.1");
    node
}

#[track_caller]
fn assert_is_as_a_fresh_copy(node: &Node, options: &str) -> String {
    assert!(!node.native("copies").is_empty());
    let kept = node.sh(options, LOOK).ok();
    node.agentnode("gc --all --unapplied").ok();
    assert_eq!(node.native("copies"), [""; 0]);
    assert_eq!(kept, node.sh(options, LOOK).ok());
    kept
}

#[test]
fn only_what_differs_is_sent_again_and_nothing_of_the_earlier_turn_is_left() {
    let node = project();
    let spoil = r#"set -e; git status -s; cp -p edited /tmp; echo 2 > edited; touch -r /tmp/edited edited
        python3 -c 'import os; os.rename("a", "was-a"); os.rename("b", "a"); os.setxattr("c", "user.note", b"x")'
        ln -s a b; ln gone linked; mkfifo fifo; mkdir -p empty/too .git/hooks; echo x | tee left.log > .git/hooks/pre-commit
        git config core.pager evil; git commit -qam mine; chmod 0 c/d; chmod 700 ."#;
    let first = node
        .sh("--workspace .", &format!("{IDENTITY}; {spoil}"))
        .ok();
    assert_eq!(
        node.sh("--workspace .", IDENTITY)
            .fails(0, "no changes")
            .stdout,
        first
    );
    node.sh("--workspace .", spoil).ok();
    node.host("rm b/same; echo new > new; touch gone");
    let seen = assert_is_as_a_fresh_copy(&node, "--workspace .");
    assert!(
        seen.contains("./a/same") && seen.contains("?? new") && !seen.contains(".log"),
        "{seen}"
    );
    node.assert_nothing_left();
}

#[test]
fn the_copy_follows_the_users_repository_and_what_they_leave_out() {
    let node = project();
    for change in [
        "echo 2 > edited; git commit -qam second",
        "git config diff.context 9",
        "echo '* text=auto' > .gitattributes; git add .; git commit -qm third",
        "echo 3 > edited",
        "git rm -q --cached gone; echo gone >> .gitignore",
        "rm -r c; echo now a file > c",
        "rm -rf .git",
    ] {
        node.sh("--workspace .", "git status")
            .fails(0, "no changes");
        node.host(change);
        assert_is_as_a_fresh_copy(&node, "--workspace .");
        if change.contains("-rf .git") {
            node.sh(
                "--workspace . --exclude edited",
                "ls untouched && ! ls edited",
            )
            .ok();
        }
    }
}

#[test]
fn turns_at_once_share_no_copy_and_see_no_later_edit() {
    let node = project();
    node.sh("--workspace .", "true").ok();
    let first = node.start(
        "--workspace .",
        "echo first > made; echo up; read; cat edited made",
    );
    node.write("edited", "2");
    assert_eq!(
        node.sh("--workspace .", "cat edited; ls made || echo second > made")
            .ok(),
        "2"
    );
    assert_eq!(finish(first).ok(), "1first\n");
    assert_eq!(node.native("copies").len(), 2);
    for number in 0..9 {
        node.sh(&format!("--workspace . --exclude other-{number}"), "true")
            .ok();
    }
    assert_eq!(node.native("copies").len(), 8);
    node.assert_nothing_left();
}

#[test]
fn a_copy_that_cannot_be_put_right_or_has_lost_its_record_fails_no_turn() {
    let node = project();
    let bury = "cd .git; python3 -c 'import os\nfor _ in range(2500): os.mkdir(\"deep\"); os.chdir(\"deep\")'";
    node.sh("--workspace .", bury);
    assert_is_as_a_fresh_copy(&node, "--workspace .");
    node.sh("--workspace .", "touch left.log").ok();
    node.host("echo { > $(echo ../state/native/copies/*/record/contents.json)");
    assert_is_as_a_fresh_copy(&node, "--workspace .");
    node.assert_nothing_left();
}

#[test]
fn a_setups_files_stay_unless_a_turn_touched_them_or_the_step_changed() {
    let node = project();
    let with_step = |made: &str| {
        let step = format!(
            "mkdir -p deps.log; echo {made} | tee deps.log/one deps.log/two > deps.log/{made}"
        );
        node.write(
            "../p.toml",
            &format!("workspace.dir = '.'\nsetup.run = '{step}'"),
        );
    };
    with_step("old");
    let identity = "stat -c '%i %z' deps.log/one";
    let first = node.sh(
        "--policy ../p.toml",
        &format!("{identity}; echo spoiled | tee deps.log/two > deps.log/new"),
    );
    let second = node.sh("--policy ../p.toml", &format!("{identity}; cat deps.log/*"));
    assert_eq!(
        second.fails(0, "no changes").stdout,
        first.ok() + "old\nold\nold\n"
    );
    with_step("later");
    assert_eq!(
        node.sh("--policy ../p.toml", "cat deps.log/*").ok(),
        "later\n".repeat(3)
    );
    node.sh("--workspace .", "! ls deps.log").ok();
}
