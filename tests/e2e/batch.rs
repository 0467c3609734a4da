//! `agentnode batch`

use std::collections::BTreeMap;
use std::process::{Child, Stdio};
use std::time::Duration;

use serde_json::{Value, json};

use crate::harness::provider::Provider;
use crate::harness::pty::Terminal;
use crate::harness::{Node, Ran, eventually, finish, signal};

fn write_batch(node: &Node, lines: impl IntoIterator<Item = Value>) {
    node.write(
        "../b.jsonl",
        &lines
            .into_iter()
            .map(|line| format!("{line}\n"))
            .collect::<String>(),
    );
}

fn shell(script: &str) -> Value {
    json!({"command": ["sh", "-c", script]})
}

fn call_model(words: &str) -> String {
    let request = json!({"model": "claude-sonnet-4-5", "max_tokens": 100, "messages": [{"role": "user", "content": words}]});
    format!("curl -sf $ANTHROPIC_BASE_URL/v1/messages -o /dev/null -d '{request}'")
}

fn start(node: &Node, options: &str) -> Child {
    let mut batch = node.command(
        ["batch", "../b.jsonl"]
            .into_iter()
            .chain(options.split_whitespace()),
    );
    batch
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap()
}

fn with_receipts(node: &Node, turns: usize) -> Vec<usize> {
    (1..=turns)
        .filter(|id| node.path(&format!("b.results/{id}.receipt.json")).exists())
        .collect()
}

/// The provider counts how often each turn's command really ran.
pub fn completes_across_a_kill(node: Node, turns: usize, parallel: usize) {
    let provider = Provider::running("true");
    let node = node
        .with_provider(&provider.url)
        .with_repository(&[("file", "")]);
    write_batch(
        &node,
        (1..=turns).map(|id| {
            shell(&format!(
                "{} && echo {id} | tee file",
                call_model(&id.to_string())
            ))
        }),
    );
    let options =
        format!("--provider anthropic --workspace . --budget 5 --memory 256m --json -j {parallel}");
    let mut batch = start(&node, &options);
    eventually(
        "a third is done",
        Duration::from_secs(5 * turns as u64),
        || with_receipts(&node, turns).len() >= turns / 3,
    );
    node.agentnode(&format!("batch ../b.jsonl {options} --resume"))
        .fails(1, "a batch is running");
    batch.kill().unwrap();
    batch.wait().unwrap();
    let finished = with_receipts(&node, turns);
    assert!(finished.len() < turns);

    node.agentnode(&format!("batch ../b.jsonl {options}"))
        .fails(2, "--resume");
    let tally = node
        .agentnode(&format!("batch ../b.jsonl {options} --resume"))
        .json();
    assert!(tally["succeeded"] == turns && tally["left"] == 0, "{tally}");
    let mut runs = BTreeMap::<usize, usize>::new();
    for request in provider.requests() {
        *runs
            .entry(
                request["body"]["messages"][0]["content"]
                    .as_str()
                    .unwrap()
                    .parse()
                    .unwrap(),
            )
            .or_default() += 1;
    }
    assert!(
        runs.len() == turns && runs.values().sum::<usize>() <= turns + parallel,
        "{runs:?}"
    );
    assert!(finished.iter().all(|id| runs[id] == 1), "{runs:?}");
    for id in 1..=turns {
        assert!(
            node.read(&format!("../b.results/{id}.patch"))
                .unwrap()
                .ends_with(&format!("+{id}\n"))
        );
        assert_eq!(
            node.read(&format!("../b.results/{id}.stdout")).unwrap(),
            format!("{id}\n")
        );
    }
    node.agentnode(&format!("receipt verify ../b.results/{turns}.receipt.json"))
        .ok();
    node.agentnode("audit verify").ok();
    assert!(node.path("state/pending").read_dir().unwrap().count() <= parallel);
    node.assert_nothing_left();
}

#[test]
fn a_batch_completes_across_a_kill_and_runs_no_finished_turn_again() {
    completes_across_a_kill(Node::new(), 15, 3);
}

#[test]
fn changes_stay_pending_unless_their_patch_can_be_applied() {
    let node = Node::new().with_repository(&[("a", "old\n")]);
    // Git refuses a patch that makes a link of this name.
    write_batch(
        &node,
        [
            shell("echo new > a"),
            shell("echo new > a; ln -s a .gitmodules"),
        ],
    );
    node.agentnode("batch ../b.jsonl --workspace .")
        .fails(0, "the changes of 2 stay pending");
    node.agentnode("apply ../b.results/2.patch --apply-sensitive")
        .fails(1, "nothing of");
    node.agentnode("apply --apply-sensitive")
        .fails(0, "1 added, 1 modified");
}

#[test]
fn one_budget_holds_for_all_turns_and_across_a_resume() {
    let provider = Provider::running("true");
    let node = Node::new().with_provider(&provider.url);
    node.agentnode(r#"config set llm.prices.claude-sonnet-4-5 {"input":0,"output":1000}"#)
        .ok();
    write_batch(&node, (0..8).map(|_| shell(&call_model("hi"))));
    let run = |options: &str| {
        node.agentnode(&format!(
            "batch ../b.jsonl --provider anthropic --json -j 2 {options}"
        ))
    };
    let tally: Value = serde_json::from_str(
        &run("--budget 0.05")
            .fails(1, "budget_usd is used up")
            .stdout,
    )
    .unwrap();
    assert!(
        tally["succeeded"] == 2 && tally["cost_usd"] == 0.04 && tally["left"] == 6,
        "{tally}"
    );
    run("--budget 0.05 --resume").fails(1, "budget_usd is used up");
    assert_eq!(provider.requests().len(), 2);
    assert_eq!(run("--budget 1 --resume").json()["cost_usd"], 0.16);
}

#[test]
fn an_interrupt_stops_the_batch_and_a_failure_is_not_run_again_unasked() {
    let node = Node::new();
    let waits = shell("trap 'exit 0' QUIT; echo up; test $GO || sleep 60 & wait");
    write_batch(&node, [shell("exit 3"), waits, shell("true")]);
    let batch = start(&node, "-j 1");
    eventually("the second runs", Duration::from_secs(60), || {
        node.read("../b.results/2.stdout")
            .is_some_and(|it| it == "up\n")
    });
    signal(&batch, rustix::process::Signal::QUIT);
    assert_eq!((finish(batch).status, node.audit().len()), (130, 2));
    let terminal =
        Terminal::run(node.command(["batch", "../b.jsonl", "--resume", "--env", "GO=1"]));
    terminal.expect("1/3");
    terminal.expect("3 turns: 2 succeeded, 1 failed, 0 left");
    assert_eq!(node.audit().len(), 4);
    write_batch(&node, [shell("exit 0")]);
    node.agentnode("batch ../b.jsonl --resume")
        .fails(1, "line 1: `1` has finished");
    node.agentnode("batch ../b.jsonl --retry-failed").ok();
}

#[test]
fn a_bad_line_is_named_before_anything_runs_and_a_dead_engine_stops_the_batch() {
    let node = Node::on_docker();
    for (line, cause) in [
        ("{", "line 3"),
        ("[]", "not an object"),
        (r#"{"promt": "x"}"#, "unknown field `promt`"),
        (r#"{"command": "make test"}"#, "command: invalid type"),
        (
            r#"{"prompt": "x", "agent": "cluade"}"#,
            "did you mean `claude`",
        ),
        (r#"{"command": ["true"], "workspace": "nope"}"#, "nope"),
        (r#"{"command": ["true"],}"#, "a comma too many\n"),
        (r#"{"prompt": "x"}"#, "needs an agent"),
        (
            r#"{"id": "../up", "command": ["true"]}"#,
            "not a valid name",
        ),
        (r#"{"id": "A", "command": ["true"]}"#, "used twice"),
    ] {
        node.write(
            "b.jsonl",
            &format!("{{\"id\": \"a\", \"command\": [\"true\"]}}\n\n{line}\n"),
        );
        node.agentnode("batch b.jsonl")
            .fails(1, "b.jsonl, line 3")
            .fails(1, cause);
    }
    assert!(node.audit().is_empty());
    write_batch(&node, (0..50).map(|_| shell("true")));
    node.agentnode("batch ../b.jsonl --out .")
        .fails(2, "holds other files");
    node.with_env("DOCKER_HOST", "unix:///no/such.sock")
        .agentnode("batch ../b.jsonl")
        .fails(1, "stopped early: no container engine")
        .fails(1, "50 left");
}

#[test]
fn a_line_brings_its_own_agent_workspace_and_variables() {
    let provider = Provider::running("echo $WORD > made");
    let node = Node::new()
        .with_provider(&provider.url)
        .with_repository(&[("inner/file", "")]);
    node.write("b.jsonl", "\u{feff}{\"id\": 7, \"agent\": \"claude\", \"prompt\": \"go\", \"workspace\": \"inner\", \"env\": {\"WORD\": \"hi\"}} \r\n\r\n");
    node.agentnode("batch b.jsonl").ok();
    assert!(
        node.read("b.results/7.stdout")
            .unwrap()
            .contains("MOCK_DONE")
            && node.read("b.results/7.patch").unwrap().ends_with("+hi\n")
    );
    assert_eq!(node.host("git status --short"), "?? b.jsonl\n");
}

#[test]
fn a_batch_does_not_follow_a_context_to_another_engine() {
    let node = Node::on_docker().with_env("DOCKER_HOST", "");
    let [first, second] = ["first", "second"].map(|name| node.forgetful_engine(name, name));
    node.host(&format!(
        "docker context create one --docker host={first}; docker context create two --docker host={second}
         docker context use one"
    ));
    write_batch(&node, [shell("echo up; sleep 3"), shell("true")]);
    let batch = start(&node, "-j 1 --json");
    eventually("the first runs", Duration::from_secs(60), || {
        node.read("../b.results/1.stdout")
            .is_some_and(|it| it == "up\n")
    });
    node.host("docker context use two");
    let tally: Value = serde_json::from_str(&finish(batch).stdout).unwrap();
    assert!(
        tally["left"] == 1 && tally["stopped_by"].as_str().unwrap().contains(&second),
        "{tally}"
    );
    node.agentnode("batch ../b.jsonl --resume").ok();
}

#[test]
fn a_turn_whose_container_cannot_be_removed_still_counts_as_done() {
    let node = Node::on_docker();
    node.sh("", "true").ok();
    write_batch(&node, [shell("true")]);
    let mut batch = node.command(["batch", "../b.jsonl", "--json"]);
    assert_eq!(
        Ran::of(batch.env("DOCKER_HOST", node.forgetful_engine("DELETE /", "DELETE?/"))).json()["succeeded"],
        1
    );
    assert_eq!(node.path("state/live").read_dir().unwrap().count(), 1);
}
