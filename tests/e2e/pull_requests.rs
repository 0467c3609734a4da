//! From a turn to a branch that can be pushed, and on to the next round of review.

use crate::harness::Node;
use crate::harness::provider::{Provider, with_agent};

const LINES: &str = "1\n2\n3\n4\n5\n6\n7\n8\n9\n";

fn project() -> Node {
    Node::new().with_repository(&[("a", LINES), ("b", LINES)])
}

fn subjects(node: &Node, range: &str) -> String {
    node.host(&format!(
        "git log --reverse --topo-order --format=%s {range} | paste -sd'|'"
    ))
}

#[test]
fn claude_code_updates_its_branch_after_review_and_git_pushes_it() {
    let provider = Provider::running(
        "if git log -1 --format=%B | grep -q Assisted-by; then git branch --show-current >> a; else sed -i s/9/nine/ a; git commit -qam 'Spell nine'; fi",
    );
    let node = with_agent(&provider).with_repository(&[("a", LINES)]);
    node.host("git init -q --bare ../remote; git remote add origin ../remote; git push -qu origin main; sed -i s/1/mine/ a");
    node.host("$AGENTNODE run --agent claude --session fix 'Spell the number'");
    node.host("$AGENTNODE apply --branch fix; git push -qu origin fix");
    node.host("$AGENTNODE run --session fix 'Address the review'");
    node.host("$AGENTNODE apply --branch fix; git push -q origin fix");

    let log = node
        .host("git -C ../remote log --format='%an %cn %s | %(trailers:separator=%x2C)' main..fix");
    assert_eq!(
        log,
        "test test Address the review | Assisted-by: claude (agentnode)\ntest test Spell nine | Assisted-by: claude (agentnode)\n"
    );
    assert_eq!(
        node.host("git -C ../remote show fix:a | xargs; git status --short"),
        "1 2 3 4 5 6 7 8 nine fix\n M a\n"
    );
}

#[test]
fn a_session_goes_on_from_its_branch_whoever_else_commits_there() {
    let node = project();
    node.sh("--workspace . --session s", "sed -i s/1/one/ a; rm b")
        .ok();
    node.agentnode("apply --branch br -m First").ok();
    let on_branch = |script: &str| {
        node.host(&format!(
            "git switch -q br; {script}; git commit -qam Mine; git switch -q main"
        ))
    };
    on_branch("sed -i s/5/five/ a");
    let ran = node.sh(
        "--session s",
        "git status -sb; ls; xargs < a; sed -i s/9/nine/ a",
    );
    assert_eq!(
        ran.fails(0, "goes on from the branch br").stdout,
        "## br\na\none 2 3 4 five 6 7 8 9\n"
    );
    on_branch("sed -i s/3/three/ a");
    node.agentnode("apply --branch br -m Second")
        .fails(0, "added 1 commit to the branch br");
    assert_eq!(subjects(&node, "main..br"), "First|Mine|Mine|Second\n");
    assert_eq!(
        node.host("git show br:a | xargs"),
        "one 2 three 4 five 6 7 8 nine\n"
    );

    node.sh("--session s", "sed -i s/7/agent/ a").ok();
    on_branch("sed -i s/7/user/ a");
    node.agentnode("apply --branch br")
        .fails(1, "collides with a commit on `br`");
    node.host("$AGENTNODE discard; git merge -q br; echo merged > a");
    assert_eq!(
        node.sh("--session s", "git status -sb; cat a").ok(),
        "## main\n M a\nmerged\n"
    );

    node.sh("--workspace . --id other", "touch c").ok();
    node.agentnode("apply other --branch br")
        .fails(1, "this work didn't make it");
}

#[test]
fn a_branch_that_is_checked_out_takes_the_users_files_and_index_along() {
    let node = project();
    node.sh("--workspace .", "echo 10 >> a").ok();
    node.host("$AGENTNODE apply --branch br; git switch -q br; sed -i s/1$/mine/ a b; git add b");
    node.sh(
        "--workspace .",
        "echo 11 >> a; touch new; git add -A; git commit -qm more",
    )
    .ok();
    node.agentnode("apply --branch br").fails(0, "your files");
    let look = "git status --short; git show br:a | xargs; xargs < a";
    assert_eq!(
        node.host(look),
        " M a\nM  b\n1 2 3 4 5 6 7 8 9 10 11\nmine 2 3 4 5 6 7 8 9 10 11\n"
    );
    node.agentnode("undo").ok();
    assert_eq!(
        node.host(look),
        " M a\nM  b\n1 2 3 4 5 6 7 8 9 10\nmine 2 3 4 5 6 7 8 9 10\n"
    );

    node.host("git stash -q; git switch -q main; git worktree add -q ../linked br");
    node.agentnode("apply --branch br")
        .fails(1, "is checked out in");
}

#[test]
fn rewritten_history_comes_back_as_it_is_with_a_warning_and_keeps_its_authors() {
    let node = project();
    node.host("git switch -qc topic; echo 10 >> a; git commit -qam theirs --author 'Other <other@localhost>'");
    let script = "echo 11 >> a; git commit -qa --amend -m amended; git commit -q --allow-empty -m forged --author 'Other <other@localhost>' --date 1600000000";
    node.sh("--workspace . --session s", script)
        .fails(0, "rewrote your history");
    node.agentnode("apply --branch br").fails(0, "rewrote");
    assert_eq!(
        node.host("git log --format='%an %cn %s' br"),
        "test test forged\nOther test amended\ntest test first\n"
    );

    node.sh(
        "--session s",
        "git reset -q --soft HEAD~2; git commit -qm squashed",
    )
    .ok();
    node.agentnode("apply --branch br")
        .fails(0, "--force-with-lease");
    assert_eq!(subjects(&node, "br"), "first|squashed\n");
}

#[test]
fn a_squash_is_one_commit_with_the_given_message_or_the_agents() {
    let node = project();
    let script = "echo x > gone; git add .; git commit -qm one; git rm -q gone; echo 10 >> a; git commit -qam two; echo 10 >> b";
    node.sh("--workspace .", script).ok();
    node.agentnode("apply --squash").fails(2, "--branch");
    node.agentnode("apply --branch all --squash").ok();
    assert_eq!(
        node.host("git log --format=%B --name-only main..all | xargs"),
        "one two Assisted-by: agentnode a b\n"
    );
    node.host("$AGENTNODE undo; $AGENTNODE apply --branch all --squash -m 'Add ten'");
    assert_eq!(subjects(&node, "main..all"), "Add ten\n");
}

#[test]
fn the_agents_other_branches_come_back_and_never_pass_for_the_users() {
    let node = project();
    node.host("git update-ref refs/remotes/origin/release HEAD; git tag v1; git switch -qc topic");
    let script = "for name in main side release v1 origin/main; do git switch -qC $name topic; echo $name > c; git add c; git commit -qm $name; done
        git switch -q topic; echo 10 >> a";
    node.sh("--workspace . --id t", script).fails(0, "side");
    assert!(
        node.agentnode("diff")
            .ok()
            .contains(" on the branch side\n    side\n  changes c\n")
    );
    node.agentnode("apply").fails(0, "made the branch side");
    assert_eq!(
        node.host(
            "git branch --format='%(refname:short) %(subject)' | paste -sd,; git status --short"
        ),
        "agentnode/t/main main,agentnode/t/origin/main origin/main,agentnode/t/release release,agentnode/t/v1 v1,main first,side side,topic first\n M a\n"
    );
    node.agentnode("diff t").fails(1, "no pending changes");
    node.host("$AGENTNODE undo; git diff --exit-code");
    assert_eq!(
        node.host("git branch --format='%(refname:short)' | xargs"),
        "main topic\n"
    );

    let hook = "git switch -qc hooked; touch .envrc; git add .; git commit -qm x; git switch -q topic; touch c";
    node.sh("--workspace . --id h", hook).ok();
    node.agentnode("apply h").fails(0, "--apply-sensitive");
    assert_eq!(node.host("ls c; git branch --list hooked"), "c\n");
    node.agentnode("apply h --apply-sensitive")
        .fails(0, "made the branch hooked");
}

#[test]
fn the_users_work_is_not_lost_to_a_branch_that_the_agent_committed_it_on() {
    let node = project();
    node.host("echo mine >> a");
    node.sh(
        "--workspace . --apply",
        "git switch -qc side; touch c; git add -A; git commit -qm x; git switch -q main",
    )
    .fails(125, "your uncommitted work in 1 file would be lost");
    assert_eq!(node.host("tail -1 a"), "mine\n");
}

#[test]
fn the_users_lines_stay_off_a_branch_when_they_are_staged_or_their_file_is_renamed() {
    let node = project();
    node.host("sed -i s/1/mine/ a b; git add a; sed -i s/5/mine/ a");
    let script =
        "git commit -qm staged; git mv a c; sed -i s/9/nine/ c; git commit -qam renamed; mv b d";
    node.sh("--workspace .", script).ok();
    node.agentnode("apply --branch br -m rest").ok();
    assert_eq!(subjects(&node, "main..br"), "renamed|rest\n");
    assert_eq!(
        node.host("git ls-tree --name-only br | xargs; git show br:c br:d | xargs"),
        "c d\n1 2 3 4 5 6 7 8 nine 1 2 3 4 5 6 7 8 9\n"
    );
    assert!(!node.host("git log -p br").contains("mine"));
}

#[test]
fn a_merge_that_the_turn_resolves_lands_as_a_merge_and_one_with_markers_does_not() {
    let node = project();
    node.host(
        "git branch topic; sed -i s/1/main/ a b; git commit -qam main; git switch -q topic; sed -i s/1/topic/ a; git commit -qam topic
        ! git merge -q main",
    );
    node.sh("--workspace .", "touch c").ok();
    node.agentnode("apply --branch br")
        .fails(1, "left a conflict");
    node.agentnode("discard").ok();
    node.sh("--workspace .", "git checkout -q --theirs a").ok();
    node.agentnode("apply --branch br")
        .fails(0, "still under way");
    assert_eq!(
        node.host("git log -1 --format='%P %s' br"),
        node.host("echo $(git rev-parse topic main) \"Merge branch 'main' into topic\"")
    );
    node.host("git diff --exit-code main br");
}

#[test]
fn diff_shows_each_commit_and_all_that_only_a_commit_has_and_is_still_a_patch() {
    let node = project();
    let script = r"echo token > gone; git add .; git commit -qm $'Add\n\ndiff --git a/b b/b\n--- a/b\n+++ /dev/null\n\e[2J'
        git rm -q gone; echo draft >> a; git commit -qam Remove; sed -i s/draft/final/ a";
    node.sh("--workspace .", script).ok();
    let diff = node.agentnode("diff").ok();
    assert!(
        diff.contains("    Remove\n") && diff.contains("  | +token\n"),
        "{diff}"
    );
    assert!(!diff.contains('\x1b') && !diff.contains("draft"), "{diff}");
    assert!(
        node.agentnode("diff --commits")
            .ok()
            .contains("  | +draft\n")
    );
    assert_eq!(
        node.agentnode("diff --json").json()["commits"][1]["message"],
        "Remove\n"
    );
    node.host("$AGENTNODE diff > ../p; git apply ../p; git checkout -q .; $AGENTNODE apply ../p");
    assert_eq!(node.host("git status --short; tail -1 a"), " M a\nfinal\n");
}

#[test]
fn a_batchs_results_land_on_branches_of_their_own_or_on_one() {
    let node = project();
    let task = |id: &str, script: &str| {
        serde_json::json!({"id": id, "command": ["sh", "-c", script]}).to_string()
    };
    let tasks = [
        task("one", "sed -i s/1/one/ a"),
        task("nine", "sed -i s/9/nine/ a; git commit -qam Nine"),
        task("clash", "sed -i s/1/uno/ a"),
    ];
    node.write("../tasks.jsonl", &tasks.join("\n"));
    node.host("sed -i s/5/mine/ a; $AGENTNODE batch ../tasks.jsonl --workspace .");
    node.agentnode("apply ../tasks.results/one.patch --branch all")
        .ok();
    node.agentnode("apply ../tasks.results/nine.patch --branch all")
        .ok();
    node.agentnode("apply ../tasks.results/clash.patch --branch all")
        .fails(1, "collides");
    node.agentnode("apply ../tasks.results/clash.patch --branch apart")
        .ok();
    assert_eq!(subjects(&node, "main..all"), "Changes of one.patch|Nine\n");
    assert_eq!(
        node.host("git show all:a apart:a | xargs"),
        "one 2 3 4 5 6 7 8 nine uno 2 3 4 5 6 7 8 9\n"
    );
    assert_eq!(node.agentnode("ps --json").json(), serde_json::json!([]));
}

#[test]
fn the_users_lines_stay_off_a_branch_however_the_agent_moves_them() {
    let node = project();
    node.host("sed -i s/1/mine/ a");
    node.sh(
        "--workspace .",
        "git mv a c; git commit -qam one; git mv c d; git commit -qm two",
    )
    .ok();
    node.agentnode("apply --branch renamed").ok();
    assert_eq!(
        node.host("git log --format= --name-status main..renamed | xargs"),
        "R100 c d R100 a c\n"
    );

    node.sh(
        "--workspace .",
        "head -2 a > top; tail -n +3 a > rest; rm a",
    )
    .ok();
    node.agentnode("apply --branch split")
        .fails(1, "isn't committed")
        .fails(1, "  top");
    node.agentnode("discard").ok();
    node.sh("--workspace .", "echo mine > c; echo 10 >> a").ok();
    node.agentnode("apply --branch alike").ok();
}

#[test]
fn what_a_filter_hides_stays_hidden_on_a_branch_when_it_is_moved() {
    let node = Node::new().with_repository(&[("conf/.gitattributes", "*.yml filter=git-crypt\n")]);
    node.host(
        "git-crypt init; echo 'password: plain' > conf/p.yml; git add .; git commit -qm secret",
    );
    node.sh(
        "--workspace . --session s",
        "git mv conf config; git commit -qm moved; echo 'also: plain' > config/q.yml",
    )
    .ok();
    node.agentnode("apply --branch br --apply-sensitive").ok();
    node.sh(
        "--session s",
        "grep -q plain config/p.yml && echo 'more: plain' >> config/p.yml",
    )
    .ok();
    node.agentnode("apply --branch br").ok();

    for script in [
        "git mv conf/p.yml bare; git commit -qm x",
        "(seq 50; cat conf/p.yml) > bare; rm conf/p.yml",
    ] {
        node.sh("--workspace .", script).ok();
        node.agentnode("apply --branch bare")
            .fails(1, "would be committed bare");
        node.agentnode("discard").ok();
    }
    assert!(
        !node
            .host("git cat-file --batch-all-objects --batch")
            .contains("plain")
    );
    assert_eq!(
        node.host("git switch -q br; cat config/*.yml | xargs"),
        "password: plain more: plain also: plain\n"
    );
}

/// On `topic`, whose two commits come after one that collides with that of `main`.
fn behind_main() -> Node {
    let node = project();
    node.host(
        "git branch topic; sed -i s/1/main/ a b; git commit -qam theirs --author 'Other <other@localhost>'
        git switch -q topic; sed -i s/1/topic/ a; git commit -qam topic; touch c; git add c; git commit -qm later",
    );
    node
}

#[test]
fn a_squash_keeps_the_branch_that_the_agent_merged_or_moved_onto() {
    let node = behind_main();
    for (script, parents, changed) in [
        (
            "git switch -qc hot main; touch hot; git add .; git commit -qm x",
            "main",
            "hot",
        ),
        (
            "git merge -q -X ours main; touch new",
            "topic main",
            "a c new",
        ),
        (
            "touch new; git add .; git commit -q --amend -m x",
            "topic",
            "a c new",
        ),
    ] {
        node.sh("--workspace .", script).ok();
        node.agentnode("apply --branch br --squash").ok();
        assert_eq!(
            node.host("git rev-parse br^@"),
            node.host(&format!("git rev-parse {parents}"))
        );
        assert_eq!(
            node.host("git diff --name-only main...br | xargs; git branch -qD br"),
            format!("{changed}\n")
        );
    }
}

#[test]
fn an_unfinished_rebase_makes_no_branch_and_a_cherry_pick_keeps_its_author() {
    let node = behind_main();
    let resolve = "git checkout -q --theirs a; git add a";
    node.host("! git rebase -q main");
    node.sh("--workspace .", resolve)
        .fails(0, "middle of a rebase");
    node.agentnode("apply --branch br")
        .fails(1, "middle of a rebase");
    node.host("$AGENTNODE discard; git rebase --abort; ! git cherry-pick main; sed -i s/9/mine/ b");
    node.sh("--workspace .", &format!("{resolve}; sed -i s/5/five/ b"))
        .ok();
    node.agentnode("apply --branch br").ok();
    assert_eq!(
        node.host("git log --format='%an %s' topic..br; git show br:b | xargs"),
        "Other theirs\nmain 2 3 4 five 6 7 8 9\n"
    );
}

#[test]
fn the_first_commit_of_an_empty_repository_reaches_its_files_and_its_index() {
    let node = Node::new();
    node.host("git init -q -b main");
    node.sh(
        "--workspace .",
        "echo 1 > a; git add a; git commit -qm first",
    )
    .ok();
    node.agentnode("apply --branch main").ok();
    assert_eq!(
        node.host("git status --short; git log --format=%s; cat a"),
        "first\n1\n"
    );
    assert_eq!(
        node.host("$AGENTNODE undo; git status --short; git branch; ls"),
        ""
    );
}

#[test]
fn a_change_in_a_submodule_is_named_as_what_stops_a_branch() {
    let node = project();
    node.host("git clone -q . lib; git submodule -q add ./lib lib; git commit -qm lib");
    node.sh("--workspace . --id t", "echo 10 | tee -a a lib/a")
        .ok();
    node.agentnode("apply --branch br")
        .fails(1, "`agentnode apply t -- lib`");
    node.host("$AGENTNODE apply t -- lib; $AGENTNODE apply t --branch br");
    assert_eq!(
        node.host("git diff --name-only main br; tail -1 lib/a"),
        "a\n10\n"
    );
}
