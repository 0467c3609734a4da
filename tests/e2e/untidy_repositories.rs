//! Repositories with filters, sparse checkouts and other settings of their own.

use crate::harness::{Node, Ran};

const COMMIT_A: &str = "git status --porcelain; echo b >> a; git commit -qam x";
const CHANGED_ON_BRANCH: &str = "git log --format= --name-status main..br";

/// Git stores `*.secret` in base64, as git-crypt would store it encrypted.
fn with_filter() -> Node {
    let node =
        Node::new().with_repository(&[("a", "a\n"), (".gitattributes", "*.secret filter=crypt\n")]);
    node.host(
        "git config filter.crypt.clean base64; git config filter.crypt.smudge 'base64 -d'
        echo earlier > x.secret; git add -A; git commit -qm earlier; echo plain > x.secret; git commit -qam secret",
    );
    node
}

fn with_sparse_checkout() -> Node {
    let node = Node::new().with_repository(&[
        ("a", "a\n"),
        ("in/b", "b\n"),
        ("out/c", "c\n"),
        ("out/deep/d", "d\n"),
    ]);
    node.host("git sparse-checkout set in");
    node
}

#[test]
fn a_file_that_the_users_git_calls_clean_is_clean_in_the_copy_and_stays_off_the_branch() {
    let set_up = |script: &str| {
        let node = Node::new().with_repository(&[("a", "a\n"), ("x", "1\n$Id$\n")]);
        node.host(script);
        node
    };
    let nodes = [
        with_filter(),
        with_sparse_checkout(),
        set_up("git update-index --assume-unchanged x; echo private >> x"),
        set_up("git update-index --skip-worktree x; echo private >> x"),
        set_up("git config core.fileMode false; chmod +x x"),
        set_up("echo 'x ident eol=crlf' > .git/info/attributes; rm x; git checkout -q x"),
        set_up(
            "git config core.symlinks false; ln -s a l; git add l; git commit -qm l; rm l; git checkout -q l",
        ),
    ];
    for (case, node) in nodes.iter().enumerate() {
        assert_eq!(node.host("git status --porcelain"), "", "case {case}");
        let script = format!("{COMMIT_A}; git show --format= --name-only");
        assert_eq!(node.sh("--workspace .", &script).ok(), "a\n", "case {case}");
        node.agentnode("apply --branch br").ok();
        assert_eq!(node.host(CHANGED_ON_BRANCH), "M\ta\n", "case {case}");
    }
}

#[test]
fn a_branch_takes_no_file_that_diff_did_not_show_however_the_agent_commits_it() {
    for (node, script) in [
        (with_filter(), "touch x.secret; git add --renormalize ."),
        (with_sparse_checkout(), "git rm -rq --cached --sparse out"),
    ] {
        node.host("echo mine > untracked");
        node.sh(
            "--workspace .",
            &format!("{script}; git add untracked; {COMMIT_A}"),
        )
        .ok();
        node.agentnode("apply --branch br")
            .fails(0, "left out of the commits");
        assert_eq!(node.host(CHANGED_ON_BRANCH), "M\ta\n");
    }
}

#[test]
fn a_changed_file_goes_onto_a_branch_through_the_users_filter_or_not_at_all() {
    let node = with_filter();
    let script = "echo first >> x.secret; git commit -qam one; echo last >> x.secret; git commit -qam two; echo new > y.secret";
    node.sh("--workspace .", script).ok();
    node.host("git config filter.crypt.clean false");
    node.agentnode("apply --branch br").fails(1, "x.secret");
    node.host("git config filter.crypt.clean base64");
    node.agentnode("apply --branch br").ok();
    assert_eq!(
        node.host("git show br:x.secret | base64 -d; git show br:y.secret | base64 -d"),
        "plain\nfirst\nlast\nnew\n"
    );
    assert!(
        !node
            .host("git cat-file --batch-all-objects --batch")
            .contains("plain")
    );
}

#[test]
fn a_new_file_never_replaces_what_lies_outside_a_sparse_checkout() {
    let node = with_sparse_checkout();
    for (script, refusal) in [
        ("touch out", "would also change `out/c`"),
        (
            "mkdir out; echo new > out/c",
            "outside your sparse checkout",
        ),
    ] {
        node.sh("--workspace .", script).ok();
        node.agentnode("apply --branch br").fails(1, refusal);
        node.agentnode("apply")
            .fails(1, "outside your sparse checkout")
            .fails(1, "  out");
        node.host("test ! -e out");
        assert_eq!(
            node.host("git for-each-ref --format='%(refname)'; $AGENTNODE discard"),
            "refs/heads/main\n"
        );
    }
    node.sh("--workspace .", "mkdir out; echo new > out/e; rm in/b")
        .ok();
    node.agentnode("apply --branch br").ok();
    assert_eq!(node.host(CHANGED_ON_BRANCH), "D\tin/b\nA\tout/e\n");
}

#[test]
fn a_squash_keeps_the_users_own_change_outside_a_sparse_checkout_and_none_of_the_agents() {
    let node = with_sparse_checkout();
    node.host(
        "git sparse-checkout disable; git switch -qc topic; echo 2 >> a; git commit -qam topic
        git switch -q main; echo main >> out/c; git commit -qam main
        git switch -q topic; git sparse-checkout set in",
    );
    let script = "git merge -q -m merged main; git reset -q --soft HEAD~; git commit -qm squashed
        git update-index --cacheinfo 100644,$(git rev-parse HEAD:out/c),out/deep/d
        git update-index --skip-worktree out/deep/d; git commit -qm unseen";
    node.sh("--workspace .", script).ok();
    node.agentnode("apply --branch br")
        .fails(0, "no change to them is pending: out/deep/d")
        .fails(0, "`git log -p br` does: out/c");
    assert_eq!(node.host("git show br:out/c br:out/deep/d"), "c\nmain\nd\n");
}

#[test]
fn a_branch_has_none_of_the_users_uncommitted_lines() {
    let node = Node::new().with_repository(&[("a", "1\n2\n3\n4\n5\n")]);
    node.host("sed -i s/1/mine/ a; chmod +x a");
    node.sh(
        "--workspace .",
        "sed -i s/4/four/ a; git commit -qam one; sed -i s/5/five/ a",
    )
    .ok();
    node.agentnode("apply --branch br").ok();
    assert_eq!(
        node.host("git show br:a; git diff --summary main br"),
        "1\n2\n3\nfour\nfive\n"
    );
    assert!(!node.host("git log -p br").contains("mine"));

    node.host("echo draft > untracked");
    node.sh(
        "--workspace . --id t",
        "sed -i s/mine/agent/ a; echo more >> untracked",
    )
    .ok();
    node.agentnode("apply --branch next")
        .fails(1, "and run `agentnode apply t --branch next` again");
    node.host("git add -A; git commit -qm mine; $AGENTNODE apply t --branch next");
    assert_eq!(
        node.host("git diff -U0 main next | grep '^[-+][a-z]' | xargs"),
        "-mine +agent +more\n"
    );
}

#[test]
fn a_checkout_in_the_turn_never_turns_a_file_into_what_its_filter_stores() {
    let node = with_filter();
    for script in [
        "git reset -q --hard",
        "touch x.secret; git reset -q --hard",
        "rm x.secret; git checkout -q .",
        "git checkout -q HEAD~ -- x.secret",
        "echo more >> x.secret; git stash -q",
    ] {
        node.sh(
            "--workspace . --session s --apply",
            &format!("grep -q plain x.secret || exit; {script}"),
        )
        .ok();
        assert_eq!(
            node.host("cat x.secret; git status --porcelain"),
            "plain\n",
            "{script}"
        );
    }
    node.sh("--workspace . --apply", "echo more >> x.secret")
        .ok();
    assert_eq!(
        node.sh("--workspace .", "git status --porcelain; cat x.secret")
            .ok(),
        " M x.secret\nplain\nmore\n"
    );

    node.host("git checkout -q .");
    node.sh(
        "--workspace . --apply",
        "git mv x.secret y.secret; git commit -qm x; rm y.secret; git reset -q --hard",
    )
    .ok();
    assert_eq!(node.host("ls | xargs; cat y.secret"), "a y.secret\nplain\n");
}

#[test]
fn a_guard_that_cannot_ask_git_refuses() {
    let node = Node::new().with_repository(&[("my-hooks/pre-commit", "")]);
    node.host("git config core.hooksPath my-hooks; git config include.path ../../included; touch ../included");
    node.sh("--workspace .", "echo evil > my-hooks/pre-commit")
        .ok();
    node.host("$AGENTNODE diff > ../all.patch");
    for breaking in [
        "echo '[broken' > ../included",
        "PATH=/nowhere",
        "export GIT_TEST_ASSUME_DIFFERENT_OWNER=1",
    ] {
        let run = |words: &str| {
            let script = format!(": > ../included; {breaking}; $AGENTNODE {words}");
            Ran::of(node.program("bash").args(["-ec", &script]))
        };
        for words in ["apply", "apply --skip-sensitive"] {
            run(words).fails(1, "cannot tell which files your machine would run or obey");
        }
        for words in ["apply --branch br", "apply ../all.patch"] {
            assert_eq!(run(words).status, 1, "{words} after {breaking}");
        }
        assert!(
            run("diff")
                .fails(0, "all need `--apply-sensitive`")
                .stdout
                .contains("+evil")
        );
        assert_eq!(node.read("my-hooks/pre-commit").unwrap(), "");
    }
    node.host("PATH=/nowhere $AGENTNODE apply --apply-sensitive");
    assert_eq!(node.read("my-hooks/pre-commit").unwrap(), "evil\n");
}

#[test]
fn a_plain_directory_needs_no_git_to_apply() {
    let node = Node::new();
    node.sh("--workspace .", "touch a").ok();
    node.host("PATH=/nowhere $AGENTNODE apply; test -f a");
}

#[test]
fn the_hooks_of_a_nested_repository_a_filters_script_and_each_link_of_a_chain_are_sensitive() {
    let node = Node::new().with_repository(&[
        ("tools/clean", ""),
        ("tools/check", ""),
        ("tools/other", ""),
    ]);
    node.host(
        "git config filter.x.clean 'sh tools/clean'; ln -s check tools/between; ln -s ../../tools/between .git/hooks/pre-push
        git init -q lib; git -C lib config core.hooksPath hooks",
    );
    let script = "mkdir -p lib/hooks; rm tools/between; echo x | tee lib/hooks/pre-commit lib/code tools/{clean,between,other}";
    node.sh("--workspace .", script).fails(
        0,
        "`--apply-sensitive`: lib/hooks/pre-commit, tools/between, tools/clean\n",
    );
}

#[test]
fn an_ignored_secret_is_named_as_kept_out() {
    let node = Node::new().with_repository(&[(".gitignore", ".env\n"), ("app/main.py", "")]);
    node.host("touch .env app/.env");
    node.sh("--workspace .", "test ! -e .env")
        .fails(0, "git doesn't track: .env, app/.env\n");
    let ran = node
        .sh("--workspace . --include .env", "test -e app/.env")
        .fails(0, "no changes");
    assert!(!ran.stderr.contains("kept out"), "{ran:#?}");
}
