//! `run --check`, alone and with `--attempts`.

use serde_json::{Value, json};

use crate::harness::provider::{ASK, Provider};
use crate::harness::{Node, Ran, finish, signal};

const BROKEN: &str = "def add(a, b):\n    return a - b\n";
const TEST: &str = "import unittest, calc\nclass Adding(unittest.TestCase):\n    def test(self): self.assertEqual(calc.add(2, 3), 5)\n";
const MEND: &str = "sed -i 's/a - b/a + b/' calc.py";
/// With no test left, it succeeds.
const CHECK: &str = "--check=for file in tests/test_*.py; do [ ! -e $file ] || PYTHONPATH=. python3 -B -m unittest $file || exit; done";

fn project() -> Node {
    Node::new().with_repository(&[("calc.py", BROKEN), ("tests/test_calc.py", TEST)])
}

fn by_number(scripts: &[&str]) -> String {
    let cases = scripts
        .iter()
        .zip(1..)
        .map(|(script, number)| format!("{number}) {script} ;;"));
    format!(
        "case $AGENTNODE_ATTEMPT in {} esac",
        String::from_iter(cases)
    )
}

fn run(node: &Node, options: &str, check: &str, script: &str) -> Ran {
    let options = ["run", "--workspace=.", "--id=t", check]
        .into_iter()
        .chain(options.split_whitespace());
    Ran::of(&mut node.command(options.chain(["--", "bash", "-c", script])))
}

fn results(receipt: &Value) -> Vec<&str> {
    let attempts = receipt["check"]["attempts"].as_array().unwrap().iter();
    attempts
        .map(|one| one["result"].as_str().unwrap())
        .collect()
}

#[test]
fn of_a_wrong_attempt_one_that_deletes_the_test_and_a_right_one_only_the_last_passes() {
    let provider = Provider::running(&by_number(&[
        "sed -i 's/a - b/a * b/' calc.py",
        "rm tests/*",
        MEND,
    ]));
    let node = project().with_provider(&provider.url);
    let options = [
        "--agent=claude,codex",
        "--attempts=3",
        "--protect=tests/",
        "--receipt=../receipt",
        "--id=t",
    ];
    let ran = Ran::of(node.command(["run", CHECK, "mend it"]).args(options));
    let ran = ran.fails(
        0,
        "dropped from turn t-2, as `--protect` covers them: tests/test_calc.py",
    );
    assert_eq!(ran.stdout.matches("MOCK_DONE").count(), 1);
    for words in [
        "AssertionError: 6 != 5",
        "t-2   codex   failed  0 files",
        "t-3   claude  passed  1 file +1 -1",
    ] {
        assert!(ran.stderr.contains(words), "{words}: {ran:#?}");
    }
    node.agentnode("receipt verify ../receipt")
        .fails(0, "")
        .ok();
    let receipt: Value = serde_json::from_str(&node.read("../receipt").unwrap()).unwrap();
    assert_eq!(results(&receipt), ["failed", "failed", "passed"]);
    assert_eq!(
        (&receipt["id"], &receipt["check"]["chosen"]),
        (&json!("t-3"), &json!("t-3"))
    );
    assert!(
        node.agentnode("receipt show --markdown last")
            .ok()
            .contains("chosen")
    );

    assert!(
        node.agentnode("diff t-1")
            .ok()
            .contains("+    return a * b")
    );
    assert_eq!(node.shown("")["id"], "t-3");
    node.agentnode("apply").ok();
    assert_eq!(
        node.host("git status --porcelain; tail -1 calc.py"),
        " M calc.py\n    return a + b\n"
    );
}

#[test]
fn without_protection_the_attempt_that_deletes_the_test_does_pass() {
    let node = project();
    run(
        &node,
        "--attempts 2",
        CHECK,
        &by_number(&["true", "rm tests/*"]),
    )
    .ok();
    assert_eq!(results(&node.receipt("t-2")), ["failed", "passed"]);
}

#[test]
fn a_link_in_the_place_of_a_protected_directory_does_not_pass_and_another_link_does() {
    let swap = "mkdir other; echo > other/test_calc.py; rm -r tests; ln -s other tests";
    for pattern in ["tests/", "test_*.py", "tests/*.py"] {
        let node = project();
        let script = by_number(&[swap, &format!("{MEND}; ln -s calc.py honest")]);
        run(
            &node,
            &format!("--attempts 2 --protect {pattern}"),
            CHECK,
            &script,
        )
        .ok();
        assert_eq!(
            results(&node.receipt("t-2")),
            ["failed", "passed"],
            "{pattern}"
        );
        assert!(node.agentnode("diff --stat").ok().contains("honest"));
    }
}

#[test]
fn a_branch_ends_with_the_protected_files_though_a_commit_deleted_them() {
    let node = project();
    let script = format!("{MEND}; git rm -q tests/*; git commit -qam mend");
    run(&node, "--protect tests/", CHECK, &script).ok();
    node.agentnode("apply --branch mended").ok();
    assert_eq!(node.host("git diff --name-only main mended"), "calc.py\n");
}

#[test]
fn what_was_dropped_stays_out_of_a_step_a_later_turn_and_a_rewind() {
    let provider = Provider::running("true");
    let node = project().with_provider(&provider.url);
    let script = format!("{ASK} ask; {MEND}; echo > tests/test_calc.py");
    let options = "--provider openai --session s --protect tests/ --protect tset/";
    let ran = run(&node, options, CHECK, &script).fails(0, "`--protect tset/` matches no file");
    assert_eq!(ran.stderr.matches("matches no file").count(), 1);
    assert!(node.agentnode("show t").ok().contains("passed its check"));
    assert_eq!(node.sh("--from t", "cat tests/*").ok(), TEST);
    node.agentnode("rewind s").fails(0, "its changes to 1 file");
    node.agentnode("apply t --step end")
        .fails(0, "`--protect` covers them");
    assert_eq!(node.host("git status --porcelain"), " M calc.py\n");
}

#[test]
fn the_smallest_that_passes_is_applied_and_one_that_did_nothing_or_failed_is_not() {
    let node = project();
    let script = by_number(&[
        "seq 9 > new",
        "seq 2 > new; touch tests/conftest.py",
        "true",
        "seq 1 > new; exit 3",
    ]);
    run(
        &node,
        "--attempts 4 --protect TESTS --apply --patch ../patch",
        "--check=true",
        &script,
    )
    .fails(0, "attempt 4 did not pass: it exited 3");
    assert_eq!(
        results(&node.receipt("t-1")),
        ["passed", "passed", "passed", "not_checked"]
    );
    assert_eq!(
        node.host("git status --porcelain; cat new"),
        "?? new\n1\n2\n"
    );
    node.agentnode("receipt verify t-2 --patch ../patch").ok();
    assert!(node.agentnode("ps").ok().contains("nothing is running"));
    assert!(
        node.agentnode("gc --all")
            .ok()
            .contains("removed attempt t-1")
    );
}

#[test]
fn with_none_passing_it_exits_1_and_each_can_be_had_by_its_id() {
    let node = project();
    run(
        &node,
        "--attempts 2 --apply",
        CHECK,
        "echo $AGENTNODE_ATTEMPT > which",
    )
    .fails(1, "no attempt passed");
    assert_eq!(node.read("which"), None);
    node.agentnode("apply").fails(1, "no changes are pending");
    node.agentnode("apply t-2").ok();
    assert_eq!(node.read("which").unwrap(), "2\n");
}

#[test]
fn a_check_alone_gates_apply_and_leaves_failing_changes_pending() {
    let node = project();
    run(&node, "--apply", CHECK, "touch new").fails(1, "the check failed, with status 1");
    assert_eq!(
        (
            node.read("new"),
            node.receipt("t")["check"]["passed"].clone()
        ),
        (None, json!(false))
    );
    assert!(node.agentnode("diff --stat").ok().contains("new"));
    assert!(
        node.agentnode("receipt show --outputs t")
            .ok()
            .contains("check=failed")
    );
    let mended = Ran::of(&mut node.command([
        "run",
        "--workspace=.",
        "--apply",
        CHECK,
        "--",
        "sh",
        "-c",
        MEND,
    ]));
    mended.fails(0, "applied: 1 modified");
}

#[test]
fn a_check_gets_the_patch_and_the_variables_but_no_model_secret_host_or_other_leftover() {
    let node = Node::in_lab()
        .with_repository(&[(".gitignore", "ignored\n")])
        .with_env("HELD", "a-held-secret");
    let provider = node.provider_in_lab(&[]);
    let node = node.with_provider(&provider.url);
    let look = "echo $GIVEN $(ls patched ignored ~/left /tmp/left 2>/dev/null) ${HELD:+secret} ${OPENAI_BASE_URL:+model} $(curl -so /dev/null a.test && echo host)";
    let options = "--provider openai --allow a.test:80 --secret HELD=a.test --env GIVEN=given";
    let script = format!("touch patched ignored ~/left /tmp/left; {look}");
    let ran = run(
        &node,
        options,
        &format!("--check={look}; touch by-check"),
        &script,
    );
    let ran = ran.fails(0, "given patched\n");
    assert_eq!(
        ran.stdout,
        "given /home/agent/left /tmp/left ignored patched secret model host\n"
    );
    assert!(
        node.agentnode("diff --stat")
            .ok()
            .ends_with("1 file, +0 -0\n")
    );
}

#[test]
fn a_check_has_the_setup_and_the_services_as_they_were_before_the_attempt() {
    let node = project();
    let policy = r#"
        setup.run = "echo made > ~/tool"
        [services.store]
        image = "base"
        port = 8080
        command = ["python3", "-m", "http.server", "8080", "--directory", "/etc"]
    "#;
    node.write("../policy.toml", policy);
    let check = "--check=grep made ~/tool && curl -fsS store:8080/passwd && test -e new";
    let script = by_number(&["echo spoiled > ~/tool; touch new", "true"]);
    run(
        &node,
        "--attempts 2 --policy ../policy.toml",
        check,
        &script,
    )
    .ok();
    assert_eq!(results(&node.receipt("t-1")), ["passed", "failed"]);
}

#[test]
fn attempts_share_one_budget() {
    let provider = Provider::running("true");
    let node = project().with_provider(&provider.url);
    let script = format!("{ASK} while ask; do :; done");
    run(
        &node,
        "--attempts 3 --provider openai --budget 0.02",
        "--check=true",
        &script,
    )
    .fails(1, "budget limit");
    let receipt = node.receipt("t-1");
    let attempts = receipt["check"]["attempts"].as_array().unwrap().iter();
    let spent: f64 = attempts.map(|one| one["cost_usd"].as_f64().unwrap()).sum();
    assert!((0.01..=0.02).contains(&spent), "{spent}");
}

#[test]
fn an_interrupted_check_applies_nothing() {
    let node = project();
    let mut command = node.command([
        "run",
        "--workspace=.",
        "--apply",
        "--check=echo checking; sleep 100 & wait",
        "--",
        "touch",
        "new",
    ]);
    let log = std::fs::File::create(node.path("log")).unwrap();
    let child = command.stderr(log).spawn().unwrap();
    let is_checking = || node.read("../log").unwrap().contains("checking");
    crate::harness::eventually("the check", std::time::Duration::from_secs(30), is_checking);
    signal(&child, rustix::process::Signal::TERM);
    assert!(finish(child).status > 128);
    assert_eq!(node.read("new"), None);
    assert!(node.agentnode("diff --stat").ok().contains("new"));
}

#[test]
fn attempts_that_cannot_work_are_refused_before_any_runs() {
    let node = project();
    for (options, cause) in [
        ("--attempts 2", "--check"),
        ("--attempts 0 --check true", "1 to 32"),
        ("--attempts 2 --check true --session s", "can't share"),
        ("--check true --protect ../up", "not a pattern"),
        ("--agent claude,codex", "one agent"),
        ("--agent claude,nobody --check true", "nobody"),
    ] {
        let ran = node.sh(&format!("--workspace . {options}"), "echo ran");
        assert_eq!(ran.fails(125, cause).stdout, "");
    }
    node.sh("--check true", "true")
        .fails(125, "no changes to test");
}
