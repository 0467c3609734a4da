//! A turn's copy against a plain copy of the same repository, on random states and random scripts.
//!
//! `DIFFERENTIAL_SEEDS=7..8` runs one case again, and prints it.

mod generating;

use std::collections::HashMap;
use std::sync::Mutex;

use crate::harness::{Node, Ran};
use generating::Case;

const QUICK_SEEDS: &str = "0..24";
/// Rare cases: line endings that a checkout converts, files outside a sparse checkout, and a merge
/// that changes nothing.
const RARE_SEEDS: [u64; 7] = [622, 926, 934, 971, 1122, 1167, 1216];
/// The user's uncommitted work is in files of this name, so that it can be told from the agent's.
const USERS_FILES: &str = "mine";
const ALL_FILES: &str = "find . -name .git -prune -o ! -type d ! -name '*.bak' -printf '%P\\0'";
const WHAT_GIT_ADDS: &str = "git ls-files -z --cached --others --exclude-standard --deduplicate | grep -zv '^sub$'; [ ! -d sub ] || printf 'sub/inner\\0'";

#[track_caller]
fn assert_same(turns: &str, plain: &str) {
    let diff = similar::TextDiff::from_lines(plain, turns);
    assert!(
        turns == plain,
        "{}",
        diff.unified_diff().header("plain", "turn")
    );
}

/// The kind and the content of each file that `listing` names.
fn files(node: &Node, dir: &str, listing: &str) -> String {
    node.host(&format!(
        "cd {dir}; {{ {listing}; }} | sort -z | while IFS= read -rd '' f; do
            if [ -L \"$f\" ]; then echo \"$f -> $(readlink \"$f\")\"
            elif [ -f \"$f\" ]; then [ -x \"$f\" ] && echo \"$f is executable\"; printf '%s\\0' \"$f\" >&3; fi
        done 3> ../regular; xargs -0 md5sum < ../regular"
    ))
}

/// The new commits that lead to `tip`: each one's subject, its changes and its parents. A commit
/// of nothing but the user's own work counts as none.
fn history(node: &Node, dir: &str, tip: &str) -> String {
    let log = node.host(&format!(
        "cd {dir}; git rev-parse {tip}; git log --topo-order --reverse --raw --no-abbrev --no-renames \
         --diff-merges=first-parent --format='%x00%H %P%n%s' {tip} --not $(cat ../known)"
    ));
    let mut entries = log.split('\0');
    let tip = entries.next().unwrap().trim();
    let mut names = HashMap::<&str, String>::new();
    let mut described = Vec::new();
    for entry in entries {
        let mut lines = entry.lines();
        let mut ids = lines.next().unwrap().split_whitespace();
        let id = ids.next().unwrap();
        let mut parents: Vec<_> = ids
            .map(|id| names.get(id).cloned().unwrap_or(id.into()))
            .collect();
        parents.dedup();
        let subject = lines.next().unwrap();
        let all: Vec<_> = lines.filter(|line| line.starts_with(':')).collect();
        let changes: Vec<_> = all
            .iter()
            .filter(|line| !line.contains(USERS_FILES))
            .collect();
        if changes.is_empty() && !all.is_empty() && parents.len() == 1 {
            names.insert(id, parents.remove(0));
            continue;
        }
        let description = format!("{subject} {changes:#?} after {parents:?}");
        let hash = <sha2::Sha256 as sha2::Digest>::digest(&description);
        names.insert(id, format!("new {}", hex::encode(&hash[..6])));
        described.push(description);
    }
    described.sort();
    format!(
        "{}\n{}",
        names.get(tip).map_or(tip, String::as_str),
        described.join("\n")
    )
}

fn compare_branches(node: &Node, base: &str) {
    let expected = history(node, "../plain/r", "HEAD");
    let current = node.host("git -C ../plain/r branch --show-current");
    let mut sides = Vec::new();
    for name in node
        .host("git -C ../plain/r branch --list 'side*' --format='%(refname:short)'")
        .lines()
    {
        let side = history(node, "../plain/r", name);
        if side.starts_with("new ") && name != current.trim() {
            sides.push((name.to_owned(), side));
        }
    }
    let ran = node.agentnode("apply t --branch result -m rest");
    if ran.status != 0 {
        let is_empty = ran.stderr.contains("would commit nothing")
            || ran.stderr.contains("no pending changes");
        assert!(
            is_empty && expected.trim() == base && sides.is_empty(),
            "{ran:#?}\n{expected}"
        );
        return;
    }
    assert_same(&history(node, "r", "result"), &expected);
    for (name, side) in sides {
        assert_same(&history(node, "r", &name), &side);
    }
    let users_lines = "cd r; git log -p --cc result --branches='side*' --not $(cat ../known) | grep -c UNCOMMITTED || true";
    assert_eq!(node.host(users_lines), "0\n");
    let users_files = format!("cd r; git diff --name-only {base} result -- '{USERS_FILES}*'");
    assert_eq!(node.host(&users_files), "");
    node.host("cd r; git fsck --strict --no-dangling; $AGENTNODE undo");
}

fn check(seed: u64) {
    let case = Case::new(seed);
    let node = Node::new();
    node.write("../set-up", &case.set_up);
    node.host("bash -e ../set-up; mkdir ../plain; cd ../plain; bash -e ../set-up");
    let base = node.host(
        "cd r; git rev-list --all HEAD | tee ../known > ../../plain/known; git rev-parse HEAD",
    );
    let users_git = "cd r; git for-each-ref; git ls-files --stage; git count-objects";
    let before = node.host(users_git);

    node.write("../script", &case.script);
    let expected = node.host("cd ../plain/r; bash ../../script");
    assert_same(
        &node.sh("--workspace r --id t", &case.script).ok(),
        &expected,
    );
    assert_eq!(node.host(users_git), before);

    let expected = files(&node, "../plain/r", WHAT_GIT_ADDS);
    node.host("cd ../plain/r; git add -A --sparse; git commit -qm rest || true");
    compare_branches(&node, base.trim());
    let mut ran = node.agentnode("apply t");
    if ran.stderr.contains("the turn left another branch") {
        // The script left the user's work on a branch alone, so each file of it must be named.
        let mut guarded = ran.stderr.lines().filter(|line| line.starts_with("    "));
        assert!(guarded.all(|line| line.contains(USERS_FILES)), "{ran:#?}");
        let listed = node.agentnode("diff t --json").json();
        let paths = listed["files"]
            .as_array()
            .unwrap()
            .iter()
            .map(|file| file["path"].as_str().unwrap());
        ran = Ran::of(node.command(["apply", "t", "--"]).args(paths));
    }
    let has_no_files =
        ran.stderr.contains("changed no file") || ran.stderr.contains("no pending changes");
    assert!(ran.status == 0 || has_no_files, "{ran:#?}");
    assert_same(&files(&node, "r", ALL_FILES), &expected);
}

#[test]
fn a_turn_and_a_plain_copy_give_the_same_output_files_and_history() {
    let range = std::env::var("DIFFERENTIAL_SEEDS").unwrap_or(QUICK_SEEDS.into());
    let (first, end) = range.split_once("..").unwrap();
    let seeds = first.parse::<u64>().unwrap()..end.parse().unwrap();
    if seeds.clone().count() == 1 {
        let case = Case::new(seeds.start);
        println!("{}\n# The turn:\n{}", case.set_up, case.script);
    }
    let unchecked = Mutex::new(seeds.clone());
    let failed = Mutex::new(Vec::new());
    let next = || unchecked.lock().unwrap().next();
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                while let Some(seed) = next() {
                    let thread = std::thread::Builder::new().name(format!("seed {seed}"));
                    if thread.spawn(move || check(seed)).unwrap().join().is_err() {
                        failed.lock().unwrap().push(seed);
                    }
                }
            });
        }
    });
    assert_eq!(
        failed.into_inner().unwrap(),
        [0; 0],
        "of the seeds {seeds:?}"
    );
}

#[test]
fn rare_cases_give_the_same_too() {
    for seed in RARE_SEEDS {
        check(seed);
    }
}
