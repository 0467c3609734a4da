//! `diff` and `apply`: by path, merged, flagged, as a branch and as a patch.

use std::time::Duration;

use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use serde_json::json;

use crate::harness::pty::Terminal;
use crate::harness::{Node, Ran, eventually, finish};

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

/// With no program at all on its `PATH`.
fn without_git(node: &Node, words: &str) -> Ran {
    Ran::of(
        node.command(words.split_whitespace())
            .env("PATH", "/nowhere"),
    )
}

#[test]
fn renames_are_shown_as_git_shows_them_and_exact_ones_need_no_git() {
    let node = Node::new();
    node.host("seq 100 > edited; echo same > exact; echo x > plain");
    node.write(
        "../home/.gitconfig",
        "[diff]\nrenames = false\norderFile = /nowhere\n",
    );
    edited(
        &node,
        "mv exact moved; sed 's/^50$/fifty/' edited > changed; rm edited; mv plain .envrc",
    );
    let diff = node.agentnode("diff").ok();
    for section in [
        "diff --git a/exact b/moved\nsimilarity index 100%\nrename from exact\nrename to moved\n",
        "diff --git a/edited b/changed\nsimilarity index 97%\nrename from edited\nrename to changed\n--- a/edited\n+++ b/changed\n@@ -47,7 +47,7 @@\n",
    ] {
        assert!(diff.contains(section), "{diff}");
    }
    Terminal::run(node.command(["diff", "--no-pager"])).expect("rename to changed");
    assert!(!node.agentnode("diff --binary").ok().contains("rename"));
    assert_eq!(
        node.agentnode("diff --stat").ok(),
        "renamed  plain => .envrc    +0 -0  sensitive\nrenamed  edited => changed  +1 -1\nrenamed  exact => moved     +0 -0\n3 files, +1 -1\n"
    );
    let bare = without_git(&node, "diff --stat").ok();
    assert!(
        bare.contains("renamed  exact => moved") && bare.contains("deleted  edited"),
        "{bare}"
    );
    let files = node.agentnode("diff --json -- edited changed").json()["files"].take();
    let fields = [
        "path",
        "status",
        "lines_added",
        "renamed_from",
        "renamed_to",
    ];
    assert_eq!(
        json!([0, 1].map(|place| fields.map(|field| &files[place][field]))),
        json!([
            ["changed", "added", 100, "edited", null],
            ["edited", "deleted", 0, null, "changed"]
        ])
    );
    node.agentnode("apply --skip-sensitive").ok();
    assert_eq!(node.host("ls -A | xargs"), "changed moved plain\n");
}

#[test]
fn a_piped_diff_with_renames_is_taken_by_git_and_by_apply() {
    let node = Node::new();
    node.host(
        r#"n=0; for name in 'a b' $'caf\xe9' $'new\nline' '"q' ' edge ' mode one two file old; do seq $((n += 100)) $((n + 50)) > "$name"; done
        mkdir dir; echo inner > dir/x; printf '\0\1' > bin; ln -s one link; ln -s two way; : > empty"#,
    );
    let node = node.with_repository(&[]);
    let script = r#"mv 'a b' 'c d'; echo more >> 'c d'; mv $'caf\xe9' é; echo more >> é
        mv $'new\nline' 'back\slash'; mv '"q' ./-q; mv ' edge ' ' other edge '; mv mode run; chmod +x run
        mv one swap; mv two one; mv swap two; mv file swap; mkdir file; mv swap file/in; mv dir/x swap; rmdir dir; mv swap dir
        mv bin bin2; mv link link2; mv way way2; mkdir way; mv old way/old; mv empty empty2"#;
    edited(&node, script);
    let diff = node.host("$AGENTNODE diff | tee ../out.patch");
    assert_eq!(diff.matches("\nrename from ").count(), 12, "{diff}");
    node.host(script);
    let expected = node.host(FINGERPRINT);
    for apply in ["git apply", "$AGENTNODE apply"] {
        let reset = "git add -A; git reset -q --hard";
        assert_eq!(
            node.host(&format!("{reset}; {apply} ../out.patch; {FINGERPRINT}")),
            expected
        );
    }
}

#[test]
fn diff_uses_the_pager_that_git_would() {
    let node = Node::new().with_repository(&[]);
    edited(&node, r"printf 'text\e[2J\n' > a; touch .envrc");
    let screen = |words: &str, variables: &[(&str, &str)]| {
        let mut command = node.command(words.split_whitespace());
        command.envs(variables.iter().copied());
        let mut terminal = Terminal::run(command);
        terminal.expect("need `--apply-sensitive`: .envrc");
        assert_eq!(terminal.status(), 0);
        let screen = terminal.screen();
        assert!(screen.contains(r"+text\u{1b}[2J"), "{screen}");
        screen
    };
    let named = |name: &str| format!("cat; echo by {name} with $LESS");
    let pager = named("PAGER");
    let by_pager = ("PAGER", pager.as_str());
    assert!(screen("diff", &[by_pager]).contains("by PAGER with FRX\r\n\x1b[2magentnode:"));
    assert!(screen("diff", &[by_pager, ("LESS", "S")]).contains("by PAGER with S"));
    for key in ["core.pager", "pager.diff"] {
        node.host(&format!("git config {key} '{}'", named(key)));
        assert!(screen("diff", &[by_pager]).contains(&format!("by {key}")));
    }
    assert!(screen("diff", &[("GIT_PAGER", &named("GIT"))]).contains("by GIT"));

    assert!(!screen("diff --no-pager", &[]).contains("with FRX"));
    assert!(!node.agentnode("diff").ok().contains("with FRX"));
    for variable in [
        ("GIT_PAGER", ""),
        ("GIT_PAGER", "cat"),
        ("GIT_PAGER", "no-such-pager -x"),
        ("GIT_PAGER", "A=1 no-such-pager"),
        ("CI", "1"),
        ("AGENTNODE_NON_INTERACTIVE", "1"),
    ] {
        assert!(!screen("diff", &[variable]).contains("with FRX"));
    }
    node.host("git config pager.diff false");
    assert!(!screen("diff", &[]).contains("with FRX"));
}

#[test]
fn leaving_the_pager_early_or_by_ctrl_c_is_no_error() {
    let node = Node::new();
    edited(&node, "seq 100000 > a; touch .envrc");
    // One reads on after Ctrl-C, as `less` does. The other dies of it, with the terminal raw.
    let survivor =
        "sh -c 'trap \"echo caught\" INT; echo ready; read _ < /dev/tty; read _ < /dev/tty'";
    let victim = "stty -icanon < /dev/tty; echo ready; sleep 60";
    for pager in [survivor, victim] {
        let mut command = node.command(["diff"]);
        command.env("PAGER", pager);
        let mut terminal = Terminal::run(command);
        terminal.expect("ready");
        if pager == victim {
            assert!(terminal.is_raw());
            // A signal that comes before `sleep` has started would miss it.
            eventually("the end", Duration::from_secs(30), || {
                terminal.press("\x03");
                terminal.screen().contains("--apply-sensitive")
            });
        } else {
            terminal.press("\x03");
            terminal.expect("caught");
            assert!(terminal.child.try_wait().unwrap().is_none());
            terminal.press("q\nq\n");
        }
        terminal.expect("need `--apply-sensitive`: .envrc");
        assert_eq!(terminal.status(), 0);
        assert!(!terminal.is_raw());
    }
}

fn answer(node: &Node, answers: &[(&str, &str)]) -> i32 {
    let mut terminal = Terminal::run(node.command(["apply", "-i"]));
    for (question, key) in answers {
        terminal.expect(question);
        terminal.press(&format!("{key}\n"));
    }
    terminal.status()
}

#[test]
fn apply_asks_about_each_hunk_and_the_others_apply_later() {
    let node = Node::new();
    node.host("seq 50 | tee a b c; seq 100 150 > old");
    edited(
        &node,
        "sed -i 's/^1$/first/; s/^25$/middle/; s/^50$/last/' a b c; chmod +x a; mv old z; sed -i '1d; $d' z",
    );
    node.host("sed -i s/^12$/mine/ a");
    let before = node.host(FINGERPRINT);
    let quit = [("hunk 1/3 of a", "y"), ("hunk 2/3 of a", "q")];
    assert_eq!(answer(&node, &quit), 130);
    assert_eq!(node.host(FINGERPRINT), before);

    let answers = [
        ("hunk 1/3 of a (1 of 4)", "n"),
        ("hunk 2/3 of a", "y"),
        ("hunk 3/3 of a", "n"),
        ("hunk 1/3 of b", "y"),
        ("hunk 2/3 of b", "s"),
        ("hunk 1/3 of c", "n"),
        ("hunk 2/3 of c", "f"),
        ("Apply old => z (4 of 4)", "y"),
    ];
    assert_eq!(answer(&node, &answers), 0);
    let words = "for file in a b c; do grep '[a-z]' $file | xargs; done; find . -type f -perm -u+x; ls | xargs";
    assert_eq!(
        node.host(words),
        "mine middle\nfirst\nmiddle last\na b c z\n"
    );
    assert_eq!(
        node.agentnode("diff --stat").ok(),
        "modified a  +2 -2\nmodified b  +2 -2\nmodified c  +1 -1\n3 files, +5 -5\n"
    );
    let first_only = [("hunk 1/2 of a", "y"), ("hunk 2/2 of a", "d")];
    assert_eq!(answer(&node, &first_only), 0);
    assert_eq!(answer(&node, &[("Apply a (1 of 3)", "a")]), 0);
    assert_eq!(
        node.host(words),
        "first mine middle last\nfirst middle last\nfirst middle last\n./a\na b c z\n"
    );
    assert_eq!(node.agentnode("diff").ok(), "");
}

#[test]
fn conflict_markers_are_those_of_git_and_only_text_gets_them() {
    let node = Node::new().with_repository(&[("a", LINES), ("bin", "\0"), ("gone", "x\n")]);
    let script = r"sed -i 's/1/agent/; s/9/nine/' a; printf '\0a' > bin; rm gone; echo agent | tee both clean";
    node.sh("--workspace . --id t", script).ok();
    node.host(r"sed -i s/1/user/ a; printf '\0u' > bin; echo user | tee both gone");
    let before = node.host(FINGERPRINT);
    node.agentnode("apply").fails(1, "`--conflict-markers`");
    node.agentnode("apply --conflict-markers")
        .fails(1, "nothing was applied: 2 files")
        .fails(1, " bin\n    gone\n");
    assert_eq!(node.host(FINGERPRINT), before);

    node.host("git checkout -q bin gone; git show HEAD:a > ../base; sed 's/1/agent/; s/9/nine/' ../base > ../theirs");
    for style in ["merge", "diff3"] {
        let expected = node.host(&format!(
            "git config merge.conflictStyle {style}; git merge-file -p -L yours -L base -L 'turn t' a ../base ../theirs || true"
        ));
        assert_eq!(expected.contains("||||||| base"), style == "diff3");
        node.agentnode("apply --conflict-markers")
            .fails(1, "conflict markers in: a\n")
            .fails(1, "conflict markers in: both\n");
        assert_eq!(node.read("a").unwrap(), expected);
        let both = node.read("both").unwrap();
        assert!(both.starts_with("<<<<<<< yours\nuser\n"), "{both}");
        assert!(both.ends_with("=======\nagent\n>>>>>>> turn t\n"), "{both}");
        assert_eq!(node.host("cat clean; $AGENTNODE diff"), "agent\n");
        node.agentnode("undo").ok();
    }
}

#[test]
fn a_merge_and_its_markers_need_no_git() {
    let node = Node::new();
    node.host("seq 9 | tee a b");
    node.sh("--workspace . --id t", "sed -i s/1/agent/ a b")
        .ok();
    node.host("sed -i s/9/user/ a; sed -i s/1/user/ b");
    without_git(&node, "apply --conflict-markers -- a").fails(0, "merged with your own edit: a");
    without_git(&node, "apply --conflict-markers").fails(1, "conflict markers in: b");
    assert_eq!(
        node.host("grep -hv '^[0-9]' a b | xargs"),
        "agent user <<<<<<< yours user ======= agent >>>>>>> turn t\n"
    );
}

#[test]
fn apply_warns_if_the_branch_has_changed_since_the_turn_began() {
    let node = Node::new().with_repository(&[]);
    node.sh("--workspace . --id t", "touch a b c d").ok();
    let unchanged = node.agentnode("apply -- a").fails(0, "applied");
    assert!(!unchanged.stderr.contains("warning"), "{unchanged:#?}");
    node.host("git checkout -qb other");
    node.agentnode("apply -- b").fails(
        0,
        "warning: turn t began on the branch main, and other is checked out now",
    );
    node.host("git checkout -q --detach");
    node.agentnode("apply -- c")
        .fails(0, "HEAD is detached now");
    node.host("git checkout -q main; git commit -q --allow-empty -m later");
    node.agentnode("apply")
        .fails(0, "warning: HEAD has moved since turn t began");

    let turn = node.start("--workspace . --apply", "echo started; cat; touch e");
    node.host("git commit -q --allow-empty -m meanwhile");
    finish(turn).fails(0, "HEAD has moved since");
    assert_eq!(node.host("ls | xargs"), "a b c d e\n");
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
    assert_eq!(node.host("git status --porcelain; git fsck --strict --no-dangling; git for-each-ref | wc -l; git log -1 --format=%an%b part~"), "3\ntestbody\n\nAssisted-by: agentnode\n\n");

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
    // Only the commit has these versions, so `diff` shows them with it.
    let diff = node.agentnode("diff").ok();
    assert!(
        diff.contains("  | +++ b/a\n") && diff.contains("  | +++ b/hidden\n"),
        "{diff}"
    );
    node.agentnode("apply --branch br")
        .fails(0, "no change to them is pending: b, conf, own, private\n");
    assert_eq!(
        node.host("git log --format= --name-only main..br | sort -u | xargs"),
        "a hidden x.dat\n"
    );
    assert_eq!(
        node.host("git diff --name-only main br; git show br:x.dat"),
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
        .fails(1, "does not apply");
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
