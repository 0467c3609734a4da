//! Git says in a turn what it says outside, and what comes back is what `git add -A` would take.

use std::path::Path;

use crate::harness::Node;

const SIXTY_COMMITS: &str = "for n in $(seq 60); do git commit -q --allow-empty -m $RANDOM$n; done";

#[track_caller]
fn assert_same_inside(node: &Node, options: &str, script: &str) -> String {
    let inside = node.sh(&format!("--workspace . {options}"), script).ok();
    assert_eq!(inside, node.host(script));
    inside
}

/// On `topic`, which changed the line of `a` that `main` did.
fn diverged() -> Node {
    let node = Node::new().with_repository(&[("a", "1\n"), ("sub/b", "1\n")]);
    node.host(
        "git branch topic; echo main | tee a sub/new; git add .; git commit -qm main
        git switch -q topic; echo topic | tee a sub/b; git commit -qam topic",
    );
    node
}

#[test]
fn a_far_merge_base_and_a_far_tag_come_in_and_older_history_only_when_asked_for() {
    let node = Node::new().with_repository(&[("a", "1\n")]);
    node.host(&format!(
        "git tag v0.1; {SIXTY_COMMITS}; git tag -am release v1.0; {SIXTY_COMMITS}; git branch topic; git branch other
        {SIXTY_COMMITS}; git switch -q topic; echo 2 > a; git commit -qam work; {SIXTY_COMMITS}; git tag nightly HEAD~"
    ));
    let compare = "git describe; git describe --tags; git diff main...HEAD; git rev-list --count --left-right main...HEAD";
    assert!(assert_same_inside(&node, "", compare).starts_with("v1.0-121-g"));

    let refs = "git for-each-ref --format='%(refname:short)' | xargs; git rev-list --count HEAD; git fsck 2>&1";
    assert_eq!(
        node.sh("--workspace .", refs).ok(),
        "main topic nightly v1.0\n122\n"
    );
    assert_same_inside(&node, "--history all --ref other", refs);
    for typed in ["missing", "stash"] {
        node.host("echo 3 > a; git stash -q");
        node.sh(&format!("--workspace . --ref {typed}"), "true")
            .fails(125, "`--ref");
    }
}

#[test]
fn a_pull_under_way_comes_in_without_its_address_and_its_stash() {
    let node = diverged();
    node.host(
        "git clone -q --bare . ../private-address; echo private-stash >> sub/b
        ! git -c pull.rebase=false pull -q --autostash ../private-address main",
    );
    let script = "git status --short; git diff; git log -1 --format=%s MERGE_HEAD";
    assert!(assert_same_inside(&node, "", script).contains("UU a"));
    let search = "{ git cat-file --batch-all-objects --batch; grep -ra private .git; } | grep -ac private-; git merge --abort; cat a";
    assert_eq!(node.sh("--workspace .", search).ok(), "0\ntopic\n");
}

#[test]
fn a_subdirectory_has_its_index_and_its_default_branch_and_nothing_from_above() {
    let node = diverged();
    node.host("echo 'sub/*.tmp' > .gitignore; echo staged | tee -a a sub/b; git add a sub/b");
    let script = "touch x.tmp; git status --short .; git diff --cached --relative; git diff --relative main...HEAD";
    let inside = node.sh("--workspace sub", script).ok();
    assert_eq!(inside, node.host(&format!("cd sub; {script}")));
    assert!(inside.contains("+staged") && inside.contains("+topic"));
    let names = "git rev-list --all --objects | cut -s -d' ' -f2 | sort -u | xargs";
    assert_eq!(node.sh("--workspace sub", names).ok(), "b new\n");
}

#[test]
fn a_submodule_says_what_it_says_outside() {
    let node = Node::new().with_repository(&[("top", "")]);
    node.host(
        "git init -q -b main ../private-address; cd ../private-address; echo 1 > f; git add f; git commit -qm one; git tag v1
        cd ../project; git -c protocol.file.allow=always submodule -q add ../private-address sub; git commit -qm sub
        cd sub; echo 2 > f; git commit -qam two; echo 3 > f",
    );
    let script = "git status; git submodule status; git diff --submodule=log; git -C sub describe --tags --dirty";
    assert!(assert_same_inside(&node, "", script).contains("new commits, modified content"));
    let ran = node.sh(
        "--workspace . --apply",
        "cd sub; grep -rl private-address .git ../.git/config; echo 4 > f; git commit -qam x",
    );
    assert!(!ran.stderr.contains("safely"), "{ran:#?}");
    assert_eq!(ran.fails(0, "the submodule sub was moved").stdout, "");
    assert_eq!(node.read("sub/f").unwrap(), "4\n");
}

#[test]
fn a_session_sees_the_users_new_index_and_refs() {
    let node = diverged();
    let script = "git status --short; git describe --tags --always; git log -1 --format=%s main";
    for change in [
        "echo 2 >> a",
        "git add a",
        "git tag v1",
        "git branch -f main HEAD",
    ] {
        node.host(change);
        assert_same_inside(&node, "--session s", script);
    }
}

#[test]
fn a_large_old_version_is_left_out_and_named_and_git_works_without_it() {
    let node = Node::new().with_repository(&[("a", "1\n")]);
    node.host("head -c 11M /dev/urandom > big; git add big; git commit -qm in; git rm -q big; git commit -qm out");
    let script = "du -sm .git | cut -f1; git log -p | grep -c 'left this old version out'
        git checkout -q HEAD~ -- big";
    let ran = node.sh("--workspace .", script).fails(0, "big (11");
    assert!(
        ran.stdout == "1\n2\n" && ran.stderr.contains("no changes"),
        "{ran:#?}"
    );
    assert_same_inside(&node, "--history all", "git show HEAD~:big | md5sum");
}

#[test]
fn a_broken_ref_costs_the_other_branches_and_not_the_turn() {
    let node = diverged();
    node.host(&format!("echo {} > .git/refs/tags/broken", "1".repeat(40)));
    let ran = node
        .sh("--workspace .", "git log --format=%s")
        .fails(0, "no other branch");
    assert_eq!(ran.stdout, "topic\nfirst\n");
}

#[test]
fn the_agents_own_ignore_rules_keep_new_files_out_and_what_it_tracks_comes_back() {
    let node = Node::new().with_repository(&[(".gitignore", "*.log\ndist/\n"), ("a", "1\n")]);
    let script = "python3 -m venv --without-pip .venv; echo '*' > .venv/.gitignore
        mkdir -p node_modules/{x,y} cache dist; touch node_modules/{x,y}/index.js cache/x forced.log plain.log dist/app
        sed -i s,dist/,node_modules/, .gitignore; echo cache >> .git/info/exclude; echo a >> .gitignore; echo 2 > a
        git add -f forced.log; git commit -qam x";
    let ran = node.sh("--workspace . --apply", script);
    let line = ran
        .stderr
        .lines()
        .find(|line| line.contains("ignore rules"))
        .unwrap();
    let mut named: Vec<_> = line.rsplit(": ").next().unwrap().split(", ").collect();
    named.sort();
    assert_eq!(named, [".venv/", "cache/", "node_modules/", "plain.log"]);
    assert_eq!(
        node.host("ls -A . dist | xargs; cat a"),
        ".: .git .gitignore a dist forced.log dist: app\n2\n"
    );
}

#[test]
fn a_tree_of_billions_of_files_costs_the_commits_and_not_the_changes() {
    let node = Node::new().with_repository(&[("a", "1\n")]);
    let script = r"echo 2 > a; tree=$(git rev-parse HEAD^{tree}); name=$(printf 'x%.0s' $(seq 200))
        for _ in $(seq 10); do tree=$(for n in $(seq 10); do printf '040000 tree %s\t%s\n' $tree $name$n; done | git mktree); done
        git update-ref refs/heads/bomb $(git commit-tree -p HEAD -m x $tree)";
    node.sh("--workspace . --apply", script)
        .fails(0, "commits could not be read");
    assert_eq!(node.host("cat a; git branch --list bomb"), "2\n");
}

#[test]
fn real_git_lfs_and_git_crypt_work_in_a_turn_and_on_its_branch() {
    let attributes =
        "*.bin filter=lfs diff=lfs merge=lfs -text\n*.secret filter=git-crypt diff=git-crypt\n";
    let node = Node::new().with_repository(&[(".gitattributes", attributes)]);
    node.host(
        "git lfs install --local; git-crypt init; echo large | tee kept.bin edited.bin; echo plain | tee kept.secret same-size.secret edited.secret
        git add .; git commit -qm files; echo other > same-size.secret; touch kept.bin kept.secret",
    );
    let look = "git status --short; cat kept.bin kept.secret; ls .git/git-crypt/keys >/dev/null 2>&1 || echo no key";
    assert_eq!(
        node.sh("--workspace .", look).ok(),
        " M same-size.secret\nlarge\nplain\nno key\n"
    );

    let work = "echo more | tee -a edited.bin edited.secret; git commit -qam one; echo new | tee new.bin new.secret";
    node.sh("--workspace . --session s", work).ok();
    node.agentnode("apply --branch br").ok();
    let again = "git status --short; cat edited.bin new.secret; echo last >> edited.secret";
    assert_eq!(
        node.sh("--session s", again).ok(),
        " M same-size.secret\nlarge\nmore\nnew\n"
    );
    node.agentnode("apply --branch br").ok();

    assert_eq!(
        node.host(
            "git cat-file --batch-all-objects --batch | grep -ac -e plain -e large -e other || true"
        ),
        "0\n"
    );
    assert_eq!(
        node.host("git stash -q; git switch -q br; git lfs fsck >&2; git status --short; cat edited.bin new.bin {edited,new,same-size}.secret | xargs"),
        "large more new plain more last new plain\n"
    );
}

#[test]
fn real_setuptools_scm_finds_the_version_that_it_finds_outside() {
    let tool = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("setuptools-scm");
    let project = "[project]\nname = 'x'\ndynamic = ['version']\n[tool.setuptools_scm]\n";
    let node = Node::new().with_repository(&[("pyproject.toml", project)]);
    node.host(&format!("{SIXTY_COMMITS}; git tag v1.2.0; {SIXTY_COMMITS}; git tag nightly; git commit -q --allow-empty -m last"));
    let version = |path: &str| {
        format!("PYTHONDONTWRITEBYTECODE=1 PYTHONPATH={path} python3 -m setuptools_scm")
    };
    let outside = node.host(&version(tool.to_str().unwrap()));
    assert!(outside.starts_with("1.2.1.dev61+g"), "{outside}");
    let options = format!("--workspace . --file {}:/tmp/tool", tool.display());
    assert_eq!(node.sh(&options, &version("/tmp/tool")).ok(), outside);
}
