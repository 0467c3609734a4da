//! The broker, against real clients and providers that stumble.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Duration;

use serde_json::{Value, json};

use crate::harness::packages::downloaded;
use crate::harness::provider::Provider;
use crate::harness::{Node, eventually, finish};

const CALL: &str = r#"curl -s -o /dev/null -w '%{http_code}\n' -d '{"model": "claude-haiku-5-5", "max_tokens": 100}' $ANTHROPIC_BASE_URL/v1/messages"#;

/// Runs a function of `sdk_clients.py` in a turn. Returns its result, and the `model` of the receipt.
fn with_sdks(provider: &Provider, options: &str, function: &str) -> (Value, Value) {
    let node = Node::new()
        .with_provider(&provider.url)
        .with_gemini(&provider.url);
    node.host(&format!("cp -r {}/. .", downloaded("sdks").display()));
    node.write("sdk_clients.py", include_str!("../stack/sdk_clients.py"));
    let options =
        format!("--provider anthropic --provider openai --provider gemini --workspace . {options}");
    let result = node
        .sh(&options, &format!("python3 -B sdk_clients.py {function}"))
        .json();
    (result, node.last_receipt()["model"].take())
}

#[test]
fn each_sdks_own_agent_loop_works_with_its_defaults() {
    let provider = Provider::with(&["--run", "one", "--then", "two"]);
    let (result, model) = with_sdks(&provider, "--budget 2", "agent_loops");
    assert_eq!(
        result,
        json!({"said": (["MOCK_DONE"].repeat(6)), "commands": (["one", "two"].repeat(6))})
    );
    assert_eq!(
        json!([model["calls"], model["withheld"], model["warnings"]]),
        json!([18, [], []])
    );
}

#[test]
fn a_long_reply_from_gemini_takes_two_calls() {
    let provider = Provider::with(&["--faults", "continuation,ok,continuation"]);
    let (result, model) = with_sdks(&provider, "--budget 2", "long_reply");
    assert_eq!(
        (result, &model["calls"]),
        (json!(["MOCK_DONE", "MOCK_DONE"]), &json!(4))
    );
}

#[test]
fn the_broker_knows_every_field_of_the_sdks_but_one_that_bills_another_account() {
    assert_eq!(
        with_sdks(&Provider::running("true"), "", "unknown_fields").0,
        json!(["billing_policy"])
    );
}

#[test]
fn real_agents_finish_under_a_cap_through_every_kind_of_stumble() {
    for (agent, faults) in [
        ("claude", "529@start,429,ok,500@middle,cut@middle"),
        ("codex", "529@start,cut@middle,ok,500@middle,503"),
    ] {
        let provider = Provider::with(&["--run", "touch made", "--faults", faults]);
        let node = Node::new()
            .with_provider(&provider.url)
            .with_repository(&[]);
        let ran = node
            .agentnode(&format!("run --agent {agent} --budget 2 go"))
            .fails(0, "pending: 1 added");
        let model = &node.last_receipt()["model"];
        assert!(
            ran.stdout.contains("MOCK_DONE") && model["calls"] == 6,
            "{ran:#?}"
        );
        assert!(model["cost_usd"].as_f64().unwrap() < 0.25, "{model}");
    }
}

#[test]
fn a_wrong_key_is_reported_with_its_fix_while_the_turn_runs() {
    let provider = Provider::running("true");
    let node = Node::new()
        .with_provider(&provider.url)
        .with_env("ANTHROPIC_API_KEY", "sk-mistyped")
        .with_repository(&[]);
    let told = "anthropic rejected the key from ANTHROPIC_API_KEY; correct it there, or remove it and run `agentnode auth set";
    let mut turn = node.start(
        "--provider anthropic --timeout 60s",
        &format!("{CALL}; read; exit 7"),
    );
    let mut stderr = BufReader::new(turn.stderr.take().unwrap()).lines();
    assert!(stderr.any(|line| line.unwrap().contains(told)));
    assert_eq!(finish(turn).status, 7);

    node.agentnode("run --agent claude go").fails(1, told);
    assert_eq!(provider.requests().len(), 2);
}

#[test]
fn a_batch_loses_nothing_while_the_ledger_is_held_for_half_a_minute() {
    let provider = Provider::running("true");
    let node = Node::new()
        .with_provider(&provider.url)
        .with_repository(&[]);
    node.sh("--provider anthropic", CALL).ok();
    let lock = File::open(node.path("state/locks/spend")).unwrap();
    lock.lock().unwrap();

    let calls =
        json!({"id": "calls", "command": ["sh", "-c", format!("echo up; {CALL} > status")]});
    let works = json!({"id": "works", "command": ["sh", "-c", "sleep 20; echo kept > file"]});
    node.write("../tasks.jsonl", &format!("{calls}\n{works}\n"));
    let mut batch = node.command(
        "batch ../tasks.jsonl -j 2 --provider anthropic --workspace . --budget 2".split(' '),
    );
    let batch = batch
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let result = |name: &str| {
        node.read(&format!("../tasks.results/{name}"))
            .unwrap_or_default()
    };
    let soon = Duration::from_secs(90);
    eventually("the call is about to be made", soon, || {
        result("calls.stdout") == "up\n"
    });
    std::thread::sleep(Duration::from_secs(30));
    eventually("the other turn has ended", soon, || {
        result("works.patch").ends_with("+kept\n")
    });
    assert_eq!(provider.requests().len(), 1);

    drop(lock);
    finish(batch).fails(0, "waiting for the spend ledger");
    assert!(result("calls.patch").ends_with("+200\n"));
    assert_eq!(node.agentnode("spend --json").json()["total"]["calls"], 2);
}
