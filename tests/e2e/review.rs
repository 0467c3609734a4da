//! `diff` and `apply`: by path, merged, flagged, as a branch and as a patch.

use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use serde_json::json;

use crate::harness::pty::Terminal;
use crate::harness::{Node, Ran};

const LINES: &str = "1\n2\n3\n4\n5\n6\n7\n8\n9\n";
/// Every file's name, kind, executable bit and content.
const FINGERPRINT: &str = r"find . -name .git -prune -o ! -type d -printf '%p %y %l ' \( -type f -perm -u+x -printf x -o -true \) \
    \( -type f -exec sh -c 'md5sum < $0' {} \; -o -printf '\n' \) 2>&1 | sort";

fn edited(node: &Node, script: &str) -> Ran {
    let ran = node.sh("--workspace .", script);
    assert_eq!(ran.status, 0, "{ran:#?}");
    ran
}

#[test]
fn changes_are_listed_and_applied_by_path_and_the_rest_wait() {
    let node = Node::new().with_repository(&[("a", LINES), ("dir/b", "b\n"), ("gone", "x\n")]);
    edited(
        &node,
        r"sed -i s/1/one/ a; echo more >> dir/b; rm gone; printf '\0\1' > dir/bin",
    );
    let stat = "modified a        +1 -1\nmodified dir/b    +1 -0\nadded    dir/bin  binary, 2 B\ndeleted  gone     +0 -1\n4 files, +2 -2\n";
    assert_eq!(node.agentnode("diff --stat").ok(), stat);
    assert_eq!(
        node.agentnode("diff --json -- gone").json()["files"][0]["status"],
        "deleted"
    );
    Terminal::run(node.command(["diff"])).expect("\x1b[32m+one\x1b[0m");
    node.agentnode("apply -- nowhere")
        .fails(1, "no change is pending at");
    node.host("cd dir; $AGENTNODE apply -- .");
    node.agentnode("discard -- gone").ok();
    assert_eq!(
        node.host("git status --porcelain"),
        " M dir/b\n?? dir/bin\n"
    );
    assert_eq!(
        node.agentnode("diff --stat").ok(),
        "modified a  +1 -1\n1 file, +1 -1\n"
    );
}

#[test]
fn apply_asks_about_each_file_and_writes_nothing_before_the_last_answer() {
    let node = Node::new();
    edited(&node, "echo 1 > a; echo 2 > b; echo 3 > c");
    node.agentnode("apply -i").fails(2, "needs a person");
    for (answers, status, files) in [(["y", "y", "q"], 130, ""), (["y", "n", "y"], 0, "a\nc\n")] {
        let mut terminal = Terminal::run(node.command(["apply", "-i"]));
        for (place, answer) in answers.iter().enumerate() {
            terminal.expect(&format!("({} of 3)", place + 1));
            terminal.press(&format!("{answer}\n"));
        }
        assert_eq!((terminal.status(), node.host("ls")), (status, files.into()));
    }
    assert!(node.agentnode("diff").ok().contains("+2"));
}

#[test]
fn the_users_edits_are_merged_and_a_conflict_changes_nothing() {
    let node = Node::new().with_repository(&[("a", LINES), ("b", LINES)]);
    edited(&node, "sed -i s/1/agent/ a b; chmod +x a");
    node.host("sed -i s/9/user/ a; sed -i s/1/user/ b");
    let before = node.host(FINGERPRINT);
    node.agentnode("apply")
        .fails(1, "would overwrite your own work");
    assert_eq!(node.host(FINGERPRINT), before);
    node.host("git checkout -q b");
    assert!(
        node.agentnode("apply")
            .stderr
            .contains("merged with your own edit: a")
    );
    assert_eq!(
        node.host("test -x a; cat a"),
        LINES.replace('1', "agent").replace('9', "user")
    );
}

#[test]
fn a_full_disk_leaves_the_files_as_they_were_and_the_changes_pending() {
    let node = Node::new();
    node.write("a", "old\n");
    edited(&node, "echo new > a; head -c 3M /dev/urandom > z");
    let script = "mount -t tmpfs -o size=1m none $PWD; cd $PWD; echo old > a; $AGENTNODE apply || { ls -A; cat a; }";
    let ran = Ran::of(node.program("unshare").args([
        "--mount",
        "--map-root-user",
        "bash",
        "-ec",
        script,
    ]));
    assert!(
        ran.stdout == "a\nold\n" && ran.stderr.contains("No space left"),
        "{ran:#?}"
    );
    node.agentnode("apply").ok();
    assert_eq!(node.read("a").unwrap(), "new\n");
}

#[test]
fn files_that_the_host_would_obey_need_their_own_flag() {
    let node = Node::new().with_repository(&[("tools/check", ""), ("notes.md", "")]);
    node.host(
        "git config core.hooksPath my-hooks; ln -s notes.md CLAUDE.md; ln -s ../../tools/check .git/hooks/pre-push",
    );
    let script = "mkdir -p my-hooks .github/workflows .VSCode; ln -s /etc out
        for file in plain my-hooks/pre-commit .github/workflows/ci.yml .VSCode/tasks.json .envrc notes.md tools/check; do echo x > $file; done";
    let ran = node
        .sh("--workspace . --apply", script)
        .fails(125, "would run or obey 7 changed files");
    assert!(ran.stderr.contains("--apply-sensitive") && node.read("plain").is_none());
    let files = node.agentnode("diff --json").json()["files"].take();
    let harmless: Vec<_> = files
        .as_array()
        .unwrap()
        .iter()
        .filter(|file| file["sensitive"] == false)
        .map(|file| &file["path"])
        .collect();
    assert_eq!(harmless, [&json!("plain")]);
    node.agentnode("apply --branch b")
        .fails(1, "would run or obey");
    node.host("$AGENTNODE diff --binary > ../all.patch");
    node.agentnode("apply ../all.patch")
        .fails(1, "`agentnode apply ../all.patch --skip-sensitive`");
    node.agentnode("apply --skip-sensitive").ok();
    assert!(node.read("plain").is_some() && node.read(".envrc").is_none());
    node.agentnode("apply --apply-sensitive").ok();
    assert!(node.read(".envrc").is_some());
}

#[test]
fn a_branch_keeps_the_agents_commits_and_leaves_the_users_files_alone() {
    let node = Node::new().with_repository(&[
        ("app/a", "1\n"),
        ("app/private", "hidden\n"),
        ("other", ""),
    ]);
    let commits =
        "echo 2 > a; git commit -qam 'first\n\nbody'; git mv a 'b é'; git commit -qm second";
    for (branch, options, script, log) in [
        (
            "whole",
            "--workspace .",
            format!("cd app; {commits}; touch left"),
            "Changes of turn whole|second|first|first|",
        ),
        (
            "part",
            "--workspace app --exclude private",
            format!("{commits}; git gc -q"),
            "second|first|first|",
        ),
    ] {
        assert!(
            node.sh(&format!("{options} --id {branch}"), &script)
                .stderr
                .contains("--branch NAME")
        );
        node.agentnode(&format!("apply {branch} --branch main"))
            .fails(1, "already exists");
        node.agentnode(&format!("apply {branch} --branch {branch}"))
            .ok();
        assert_eq!(
            node.host(&format!("git log --format=%s {branch} | tr '\\n' '|'")),
            log
        );
        assert_eq!(
            node.host(&format!(
                "git show '{branch}:app/b é' {branch}:app/private {branch}:other"
            )),
            "2\nhidden\n"
        );
    }
    assert_eq!(node.host("git status --porcelain; git fsck --strict --no-dangling; git for-each-ref | wc -l; git log -1 --format=%an%b part~"), "3\nagentnodebody\n\n");

    edited(
        &node,
        "mkdir .husky; touch .husky/x; git add -A; git commit -qm in",
    );
    let refused = node
        .agentnode("apply --branch hooked")
        .fails(1, ".husky/x")
        .stderr;
    let advice = refused
        .split('`')
        .find_map(|words| words.strip_prefix("agentnode "))
        .unwrap();
    node.agentnode(advice).fails(0, "made the branch hooked");
    assert!(node.read(".husky/x").is_none());
}

#[test]
fn a_branch_has_nothing_that_diff_did_not_show_and_line_endings_as_git_stores_them() {
    let files = [
        ("a", "1\n"),
        ("b", "1\n"),
        ("private", "1\n"),
        ("x.dat", "1\r\n"),
        (".gitattributes", "*.dat eol=crlf\n"),
    ];
    let node = Node::new().with_repository(&files);
    node.host("echo mine > own; echo token > ../token");
    let script = "echo evil | tee a b hidden private; git add -A; git commit -qm c; echo 1 > a; rm hidden; printf '2\\r\\n' >> x.dat";
    node.sh(
        "--workspace . --exclude private --file ../token:conf",
        script,
    )
    .ok();
    node.agentnode("discard -- b").ok();
    node.agentnode("apply --branch br")
        .fails(0, "no change to them is pending: a, b, conf and 3 more");
    assert_eq!(
        node.host("git log --format= --name-only main..br; git show br:x.dat"),
        "x.dat\n1\n2\n"
    );

    node.sh("--workspace .", "git add -A; git commit -qm yours")
        .ok();
    node.agentnode("apply")
        .fails(1, "made commits, and changed no file");
}

#[test]
fn what_instructions_link_to_or_import_is_sensitive_and_so_is_an_output() {
    let node = Node::new().with_repository(&[
        ("CLAUDE.md", "Read @docs/a.md."),
        ("docs/a.md", "@b.md"),
        ("docs/b.md", ""),
        ("docs/c.md", ""),
        ("docs/d.md", ""),
    ]);
    node.host("mkdir pkg; ln -s ../docs/c.md pkg/AGENTS.md");
    node.sh("--workspace .", "echo x | tee -a docs/*")
        .fails(0, "`--apply-sensitive`: docs/a.md, docs/b.md, docs/c.md\n");
    let ran = node.sh(
        "--workspace . --output /tmp/out:.",
        "mkdir /tmp/out; touch /tmp/out/.envrc",
    );
    assert!(
        ran.stderr.contains("would run or obey `out/.envrc`")
            && ran.status != 0
            && node.read("out/.envrc").is_none()
    );
}

#[test]
fn a_patch_carries_every_kind_of_change_to_git_and_to_apply() {
    let node = Node::new().with_repository(&[("a", LINES), ("gone", "x"), ("mode", "")]);
    node.host(r"printf '\0old' > bin; git add bin; git commit -qm bin");
    let script = r"sed -i s/1/one/ a; rm gone; chmod +x mode; seq 9000 | gzip -n > bin; cp bin $'new \xe9'; ln -s a link; touch empty";
    node.sh("--workspace . --patch ../out.patch", script).ok();
    node.host(script);
    let expected = node.host(FINGERPRINT);
    for apply in ["git apply ../out.patch", "$AGENTNODE apply ../out.patch"] {
        assert_eq!(
            node.host(&format!(
                "git reset -q --hard; git clean -qfd; {apply}; {FINGERPRINT}"
            )),
            expected
        );
    }
    node.agentnode("apply ../out.patch")
        .fails(1, "nothing of `../out.patch` was applied");
    node.host("cp a ../a; echo other > a");
    node.agentnode("apply ../out.patch")
        .fails(1, "nothing of `../out.patch` was applied");
    node.host("cp ../a a");
    node.write(
        "../bad.patch",
        "diff --git a/../x b/../x\nnew file mode 100644\n--- /dev/null\n+++ b/../x\n@@ -0,0 +1 @@\n+x\n",
    );
    assert_eq!(
        (
            node.agentnode("apply ../bad.patch").status,
            node.read("../x")
        ),
        (1, None)
    );
    assert_eq!(node.host(FINGERPRINT), expected);
}

#[test]
fn diff_shows_a_patch_file_as_it_shows_a_turn() {
    let node = Node::new().with_repository(&[("a", LINES)]);
    node.sh(
        "--workspace . --patch ../out.patch",
        "sed -i s/1/one/ a; touch .envrc",
    )
    .ok();
    let expected = ["", "--stat"].map(|option| node.agentnode(&format!("diff {option}")).ok());
    node.agentnode("discard").ok();
    assert_eq!(
        ["", "--stat"].map(|option| node.agentnode(&format!("diff {option} ../out.patch")).ok()),
        expected
    );
    assert_eq!(node.host("git status --porcelain; echo other > a"), "");
    node.agentnode("diff ../out.patch").fails(
        1,
        "`../out.patch` can't be shown as changes to this directory",
    );
    node.agentnode("apply ../out.patch --branch b")
        .fails(1, "not a patch");
}

#[test]
fn a_patch_far_larger_than_memory_is_applied() {
    let node = Node::new();
    node.host("mkdir dir; truncate -s 20M dir/gone changed; echo 1 > dir/small");
    let script =
        "rm -r dir; echo file > dir; echo end >> changed; chmod +x changed; truncate -s 270M new
        for n in $(seq 20); do yes $(seq -s. $n 2000) | head -n 1000 > text$n; done";
    node.sh("--workspace . --patch ../out.patch", script).ok();
    node.host(&format!("cp -a . ../direct; cd ../direct; {script}"));
    Ran::of(&mut node.in_memory_cap("apply ../out.patch")).ok();
    assert_eq!(
        node.host(FINGERPRINT),
        node.host(&format!("cd ../direct; {FINGERPRINT}"))
    );
}

/// A script whose steps may fail, and do so alike everywhere.
fn any_edits() -> impl Strategy<Value = String> {
    let name = prop::sample::select(vec!["a", "b", "-c", "d e", "é", r"f\ng", r"\xff"]);
    let path =
        prop::collection::vec(name, 1..4).prop_map(|parts| format!("$'./{}'", parts.join("/")));
    let step = (0..9, path.clone(), path, 0..3u8).prop_map(|(kind, one, other, word)| match kind {
        0 | 1 => format!("clear {one}; echo {word} > {one}"),
        2 => format!(r"clear {one}; printf '\0{word}' > {one}"),
        3 => format!("clear {one}; ln -s nowhere{word} {one}"),
        4 => format!("each 'echo {word} >> \"$0\"' {word}"),
        5 => format!("each 'chmod u+x \"$0\"' {word}"),
        6 => format!("rm -rf {one}; each 'rm \"$0\"' {word}"),
        7 => format!("each 'chmod a-x \"$0\"' {word}"),
        _ => format!("[ -e {one} ] && mv {one} moving && clear {other} && mv moving {other}"),
    });
    let helpers = r#"export LC_ALL=C
        clear() { local at=$1; while [ "$at" != . ]; do at=${at%/*}; [ -d "$at" ] || rm -f "$at"; done; rm -rf "$1"; mkdir -p "${1%/*}"; }
        each() { find . -name .git -prune -o -type f -print0 | sort -z | sed -zn "$(($2 + 1))~4p" | xargs -0rn1 sh -c "$1"; }"#;
    prop::collection::vec(step, 3..12)
        .prop_map(move |steps| format!("{helpers}\nset +e\n{}\ntrue", steps.join("\n")))
}

#[test]
fn copying_in_editing_and_applying_is_the_same_as_editing_directly() {
    let (node, mut random) = (Node::new(), TestRunner::deterministic());
    for case in 0..12 {
        let [tree, by_agent, by_user, by_agent_again] =
            [(); 4].map(|()| any_edits().new_tree(&mut random).unwrap().current());
        let track = if case % 2 == 0 {
            "git init -q; git add -A; git commit -qm all --allow-empty"
        } else {
            ""
        };
        node.host(&format!(
            "find . -mindepth 1 -delete; {tree}\n{track}\nrm -rf ../direct; cp -a . ../direct"
        ));
        // The second turn of the session is sent only what the user changed.
        for (users, agents) in [("", by_agent), (&by_user, by_agent_again)] {
            node.host(users);
            node.sh(&format!("--workspace . --apply --session s{case}"), &agents)
                .ok();
            let direct = node.host(&format!("cd ../direct; {users}\n{agents}\n{FINGERPRINT}"));
            assert_eq!(node.host(FINGERPRINT), direct, "case {case}");
        }
    }
}

#[test]
fn work_that_the_turn_stashed_is_lost_only_if_the_user_names_it() {
    let node = Node::new().with_repository(&[("a", LINES), ("b", LINES), ("clean", "1\n")]);
    node.host("echo mine | tee -a a b untracked");
    let before = node.host(FINGERPRINT);
    node.sh(
        "--workspace . --apply --id t",
        "git stash -u; echo fix | tee -a b clean new",
    )
    .fails(125, "nothing was applied: the turn left a stash")
    .fails(125, "may take back your own uncommitted work");
    for words in ["apply", "apply -- ."] {
        node.agentnode(words)
            .fails(1, "in 3 files")
            .fails(1, "untracked")
            .fails(1, "`agentnode apply t -- PATH...`");
    }
    assert_eq!(node.host(FINGERPRINT), before);
    node.host("$AGENTNODE apply -- a; $AGENTNODE discard -- b untracked; $AGENTNODE apply");
    assert_eq!(
        node.host("tail -qn1 a b clean new untracked | xargs"),
        "9 mine fix fix mine\n"
    );

    edited(&node, "git stash -u; git stash apply; echo more >> b");
    node.agentnode("apply").ok();
    node.sh(
        "--workspace . --apply",
        "git stash -u; git stash pop; git checkout b; rm untracked",
    )
    .ok();
    assert_eq!(node.host("git status --porcelain"), " M clean\n?? new\n");
}

#[test]
fn damaged_content_is_never_shown_merged_or_committed() {
    let node = Node::new().with_repository(&[("a", LINES)]);
    node.sh("--workspace . --id t", "echo goodline >> a; echo sound > b")
        .ok();
    node.host(
        "sed -i s/goodline/evilline/ $AGENTNODE_CONFIG/pending/t/content; sed -i s/1/mine/ a",
    );
    for words in [
        "diff",
        "diff --binary",
        "diff --stat",
        "diff --json",
        "apply",
        "apply --branch br",
    ] {
        assert_eq!(
            node.agentnode(words)
                .fails(1, "a: its stored content is damaged")
                .stdout,
            ""
        );
    }
    node.host("$AGENTNODE discard -- a; $AGENTNODE apply; test -f b");
}

#[test]
fn a_branch_names_the_files_with_versions_that_diff_did_not_show() {
    let node = Node::new().with_repository(&[("a", "1\n"), ("b", "1\n")]);
    edited(
        &node,
        "echo hidden >> a; echo 2 >> b; git commit -qam one; echo 2 > a",
    );
    node.agentnode("apply --branch br")
        .fails(0, "`git log -p br` does: a\n");
}

#[test]
fn the_rest_of_a_patch_is_applied_after_a_part_of_it() {
    let node =
        Node::new().with_repository(&[("a", LINES), ("gone", "x"), ("link", "x"), ("dir/x", "x")]);
    let script =
        r"echo 10 >> a; rm -r gone dir; ln -sf a link; printf '\0' > dir; echo x | tee new .envrc";
    node.sh("--workspace . --patch ../c.patch", script).ok();
    node.agentnode("apply ../c.patch --skip-sensitive").ok();
    node.agentnode("apply ../c.patch --apply-sensitive")
        .fails(0, ": 1 added\n");
    assert_eq!(node.host("cat a .envrc"), format!("{LINES}10\nx\n"));
}

#[test]
fn a_commit_left_on_a_detached_head_is_named() {
    let node = Node::new().with_repository(&[("a", "1\n")]);
    let script = "git checkout -q --detach; echo 2 > a; git commit -qam x; id=$(git rev-parse HEAD); git checkout -q main";
    let ran = edited(&node, &format!("{script}; printf %.12s $id"));
    assert!(
        ran.stderr.contains(&format!(
            "detached HEAD don't come back, unless merged: {}",
            ran.stdout
        )),
        "{ran:#?}"
    );
    assert!(
        !edited(&node, &format!("{script}; git merge -q $id"))
            .stderr
            .contains("detached")
    );
}

#[test]
fn changes_that_cannot_become_a_branch_stay_pending_for_a_plain_apply() {
    let node = Node::new().with_repository(&[("a", "1\n"), (".gitattributes", "a text\n")]);
    edited(&node, r"printf '1\r\n' > a");
    node.agentnode("apply --branch br")
        .fails(1, "git would commit nothing");
    assert_eq!(
        node.host("git branch --list br; $AGENTNODE apply; cat a"),
        "1\r\n"
    );

    node.sh("--workspace . --id t", "echo 2 > a; git commit -qam x")
        .ok();
    node.host("truncate -s 520 $AGENTNODE_CONFIG/pending/t/objects.tar");
    node.agentnode("apply --branch br")
        .fails(1, "may be damaged")
        .fails(1, "`agentnode apply t` still applies");
    assert_eq!(node.host("$AGENTNODE apply t; cat a"), "2\n");
}
