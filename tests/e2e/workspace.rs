//! The copy, the changes, and their way back.

use crate::harness::{Node, Ran, finish};

const LIST: &str = "find . -name .git -prune -o ! -type d -printf '%P\\n' | sort | xargs";

#[test]
fn the_copy_has_the_work_and_the_history_but_no_secret_remote_or_hook() {
    let node = Node::new().with_repository(&[
        ("tracked", "1"),
        (".gitignore", "ignored\n"),
        ("deleted", ""),
        ("test.pem", ""),
    ]);
    node.host(
        "git checkout -q -b other && echo private-branch > p && git add p && git commit -qm other && git checkout -q -b topic/x main
        git remote add origin https://user:private-token@a.test/r; git config http.extraHeader private-header
        echo private-hook > .git/hooks/pre-commit; echo 2 > tracked; rm deleted
        echo private-file | tee ignored .env ../outside; touch untracked .env.example; ln -s ../outside link",
    );
    let script = format!(
        "{LIST}; git status --short | xargs; git log --format=%s; git branch -a; git remote; git fsck 2>&1
        {{ git cat-file --batch-all-objects --batch; grep -ra private . ; cat link; }} 2>/dev/null | grep -ac private-"
    );
    let ran = node.sh("--workspace .", &script);
    insta::assert_snapshot!(ran.stdout, @r"
    .env.example .gitignore link test.pem tracked untracked
    D deleted M tracked ?? .env.example ?? link ?? untracked
    first
      main
    * topic/x
    0
    ");
    assert!(
        ran.stderr
            .contains("likely secrets that git doesn't track: .env\n")
            && ran.stderr.contains("no changes"),
        "{ran:#?}"
    );
}

#[test]
fn every_kind_of_change_comes_back_and_the_diff_is_a_patch() {
    let files = [
        ("edit", "one\ntwo\r\nthree"),
        ("dir/gone", "x"),
        ("mode", "x"),
        ("to-dir", "x"),
        ("to-file/x", "x"),
        ("to-link", "x"),
        ("same", "x"),
        ("a/f", "a"),
        ("b/f", "b"),
    ];
    let node = Node::new().with_repository(&files);
    let edits = r#"sed -i s/two/2/ edit; rm -r dir to-dir to-file to-link; chmod +x mode; mkdir -p to-dir/deep; echo x > to-dir/deep/x
        echo x > to-file; ln -s edit to-link; printf x > same; touch empty; mv a c; mv b a; mv c b; echo odd > $'sp ace "\n\xe9'; echo x > 'two words'"#;
    node.host("cp -a . ../direct; cp -a . ../patched");
    node.host(&format!("cd ../direct; {edits}"));
    node.sh("--workspace .", edits)
        .fails(0, "5 added, 5 modified, 3 deleted");
    assert_eq!(node.host("git status --porcelain"), "");

    node.host("$AGENTNODE diff > ../patch; $AGENTNODE apply; cd ../patched; git apply ../patch");
    let tree = |dir| {
        node.host(&format!(
            "cd ../{dir}; git add -A; git write-tree; find . -name .git -prune -o -type d -print | sort"
        ))
    };
    assert_eq!(tree("project"), tree("direct"));
    assert_eq!(tree("patched"), tree("direct"));
    node.agentnode("apply").fails(1, "no changes are pending");
}

#[test]
fn a_change_cannot_be_hidden_from_the_diff() {
    let node = Node::new().with_repository(&[(".gitignore", "build/\n"), ("same-size", "aaaa")]);
    let script = "cp -p same-size /tmp/old; printf bbbb > same-size; touch -r /tmp/old same-size
        mkdir build closed; touch build/output sneaky closed/file; echo sneaky >> .gitignore; chmod 0 closed/file closed";
    node.sh("--workspace .", script).fails(0, "sneaky");
    assert_eq!(
        node.host("$AGENTNODE diff | sed -n 's|^diff --git a/\\([^ ]*\\).*|\\1|p' | xargs"),
        ".gitignore closed/file same-size\n"
    );
    // What the agent's own rule keeps out of the diff is not applied either.
    node.host("$AGENTNODE apply; test -e closed/file; test ! -e sneaky");
}

#[test]
fn apply_never_overwrites_what_the_user_changed_meanwhile() {
    let node =
        Node::new().with_repository(&[("both", "old\n"), ("agents", "old\n"), ("users", "old\n")]);
    let turn = node.start(
        "--workspace . --apply",
        "echo up; read; echo agent | tee both agents",
    );
    node.host("echo user | tee both users");
    finish(turn).fails(125, "nothing was applied");
    assert_eq!(node.last_receipt()["outcome"]["code"], "apply_conflict");
    node.agentnode("apply").fails(1, "both");
    assert_eq!(node.host("cat both agents users"), "user\nold\nuser\n");
    assert!(node.agentnode("diff").ok().contains("-old\n+agent\n"));

    node.host("git checkout -q both; $AGENTNODE apply");
    assert_eq!(
        node.host("cat both agents users; ls -A | xargs"),
        "agent\nagent\nuser\n.git agents both users\n"
    );
}

#[test]
fn nothing_planted_in_git_reaches_the_host() {
    let node = Node::new().with_repository(&[("file", "old\n")]);
    let marker = node.path("marker").display().to_string();
    let script = format!(
        r#"printf '#!/bin/sh\ntouch {marker}\n' > plant; chmod +x plant; mkdir -p .git/hooks sub/.GIT; cp plant .git/hooks/pre-commit
        for key in core.fsmonitor filter.x.clean diff.x.command; do git config $key ./plant; done; git config core.hooksPath .
        echo '* filter=x diff=x' > .gitattributes; git init -q nested; cp .git/config nested/.git/; cp .git/config sub/.GIT/; echo new > file"#
    );
    let before = node.host("tar -c .git | sha256sum");
    node.sh("--workspace . --apply-sensitive", &script)
        .fails(0, "can't be applied safely");
    assert_eq!(node.host("tar -c .git | sha256sum"), before);
    assert_eq!(
        node.host(&format!(
            "git status >/dev/null; git diff >/dev/null; git commit -qam x; {LIST}; cat file"
        )),
        ".gitattributes file plant\nnew\n"
    );
    assert!(!node.path("marker").exists());
}

#[test]
fn apply_never_writes_outside_the_directory() {
    let node = Node::new().with_repository(&[]);
    node.host("mkdir ../outside; echo mine > ../outside/file; ln -s ../outside door; ln -s ../outside/file latch; echo hidden > .gitignore; ln -s ../outside hidden");
    node.sh(
        "--workspace . --apply",
        "rm door latch; mkdir door hidden; echo theirs | tee door/file latch hidden/file",
    )
    .ok();
    assert_eq!(
        node.host("cat door/file latch ../outside/file"),
        "theirs\ntheirs\nmine\n"
    );

    let turn = node.start(
        "--workspace . --apply",
        "echo up; read; mkdir late; echo theirs > late/new",
    );
    node.host("ln -s ../outside late");
    finish(turn).fails(125, "late/new");
    assert_eq!(node.host("ls ../outside"), "file\n");
}

#[test]
fn a_state_directory_in_the_workspace_is_neither_sent_nor_changed() {
    let node = Node::new().with_repository(&[("file", "")]);
    node.host("mv ../state .state; ln -s project/.state ../state");
    let ran = node.sh(
        "--workspace . --apply",
        &format!("{LIST}; mkdir .state; touch .state/config.json made"),
    );
    assert_eq!(ran.ok(), "file\n");
    assert!(node.read("made").is_some() && node.read(".state/config.json").is_none());
}

#[test]
fn apply_with_run_needs_success_and_several_turns_need_an_id() {
    let node = Node::new();
    assert_eq!(
        node.sh("--workspace . --apply --id one", "touch one; exit 3")
            .status,
        3
    );
    node.sh("--workspace . --id two", "touch two")
        .fails(0, "`agentnode apply two`");
    let listed = node
        .agentnode("apply")
        .fails(1, "2 turns have pending changes")
        .stderr;
    assert!(
        listed.contains(" one ") && listed.contains(" two "),
        "{listed}"
    );
    assert_eq!(node.host("ls"), "");
    node.host("$AGENTNODE discard one; mkdir sub; cd sub; $AGENTNODE apply");
    assert_eq!(node.host(LIST), "two\n");
    let events: Vec<_> = node
        .audit()
        .iter()
        .map(|line| line["event"].as_str().unwrap().to_owned())
        .collect();
    assert_eq!(events, ["turn", "turn", "discard", "apply"]);
}

#[test]
fn worktrees_subdirectories_and_plain_directories_are_workspaces_too() {
    let node = Node::new().with_repository(&[
        ("top", "private"),
        ("sub/inner", ""),
        (".gitignore", "*.log\n"),
    ]);
    node.host(
        "for n in $(seq 60); do git commit -q --allow-empty -m $n; done; git worktree add -q --detach ../linked
        mkdir ../plain; echo '*.log' > ../plain/.gitignore; touch ../plain/{kept,old.log}",
    );
    let script = format!(
        "{LIST}; git status --short 2>/dev/null; git rev-list --count HEAD 2>/dev/null; touch new new.log"
    );
    for (dir, seen) in [
        ("../linked", ".gitignore sub/inner top\n50\n"),
        ("sub", "inner\n1\n"),
        ("../plain", ".gitignore kept\n"),
    ] {
        assert_eq!(
            node.sh(&format!("--workspace {dir} --apply"), &script)
                .fails(0, "applied: 1 added")
                .stdout,
            seen
        );
    }
}

#[test]
fn a_workspace_larger_than_the_disk_limit_is_refused() {
    let node = Node::new();
    node.host("head -c 3M /dev/zero > big");
    assert_eq!(
        node.sh("--workspace . --disk 2m", "echo ran")
            .fails(125, "larger than the turn's `--disk`")
            .stdout,
        ""
    );
    Ran::of(&mut node.turn("--workspace . --disk 20m", "test -s big")).ok();
    node.assert_nothing_left();
}

#[test]
fn an_interrupted_turn_is_not_applied_even_if_it_exits_0() {
    let node = Node::new();
    let turn = node.start(
        "--workspace . --apply",
        "trap 'exit 0' INT; touch half; echo up; sleep 60 & wait",
    );
    crate::harness::signal(&turn, rustix::process::Signal::INT);
    finish(turn).fails(130, "the turn was interrupted");
    assert!(node.read("half").is_none() && node.agentnode("diff").ok().contains("half"));
}

#[test]
fn a_moved_file_is_never_lost() {
    let node = Node::new().with_repository(&[
        (".gitignore", "out/\n"),
        ("notes", "mine"),
        ("data", "mine too"),
    ]);
    let script = "mkdir out; for n in $(seq 6000); do printf junk > out/x$n; done; mv notes out/";
    node.sh("--workspace . --apply", script)
        .fails(0, "cover them: out/");
    assert_eq!(node.host(LIST), ".gitignore data out/notes\n");

    node.sh(
        "--workspace . --disk 20m",
        "mv data grown; truncate -s 30M grown; touch small",
    )
    .fails(0, "too large");
    node.agentnode("apply").fails(0, "incomplete");
    assert_eq!(node.host(LIST), ".gitignore data out/notes small\n");
}

#[test]
fn what_is_ignored_is_what_git_ignores() {
    let node = Node::new().with_repository(&[(".gitignore", "*.json\n*.{js,map}\n")]);
    node.host(
        "mkdir cache; echo '*' > cache/.gitignore; touch cache/old
        git init -q lib; touch lib/{kept.pem,excluded}; echo excluded > lib/.git/info/exclude; git -C lib add kept.pem",
    );
    node.sh(
        "--workspace . --apply",
        "mkdir cache; echo x | tee app.js top.json lib/new.json cache/old",
    )
    .fails(0, "applied: 2 added");
    assert_eq!(node.host("cat app.js lib/new.json cache/old"), "x\nx\n");
    node.host("rm -rf .git .gitignore cache");
    assert_eq!(
        node.sh("--workspace .", LIST).ok(),
        "app.js lib/kept.pem lib/new.json\n"
    );
}
