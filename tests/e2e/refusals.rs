//! Bad input: the cause, the fix, exit status 125, a receipt, and nothing run.

use crate::harness::provider::key;
use crate::harness::{Node, Ran};

#[test]
fn bad_input_is_refused_with_its_cause_and_its_fix() {
    let absent = format!("sha256:{}", "0".repeat(64));
    let mut transcript = String::new();
    for (variable, options, code) in [
        ("DOCKER_HOST=unix:///no/such.sock", "", "engine_unavailable"),
        (
            "DOCKER_HOST=npipe:////./pipe/docker_engine",
            "",
            "engine_unsupported",
        ),
        ("", &format!("--image {absent}"), "image_missing"),
        ("", "--image rust", "image_missing"),
        ("", "--image python", "image_missing"),
        ("", "--image python:3.13", "image_not_pinned"),
        ("ANTHROPIC_API_KEY=", "--provider anthropic", "key_missing"),
        ("", "--provider antropic", "usage"),
        ("", "--agent cluade", "usage"),
        ("", "--workspace missing", "workspace_invalid"),
        ("", "--workspace /", "workspace_invalid"),
        ("", "--workspace ../home", "workspace_invalid"),
        ("", "--apply", "usage"),
        ("", "--env OPENAI_API_KEY=x", "usage"),
        (
            &format!("OPENAI_API_KEY={}", key()),
            &format!("--env AUTH=Bearer:{}", key()),
            "usage",
        ),
        ("", "--env UNSET", "usage"),
        ("", "--memory 512", "usage"),
        ("", "--timeout -1", "usage"),
        ("", "--id ../up", "usage"),
        ("", "--engine podmn", "usage"),
        ("", "--engine kubernetes", "engine_unavailable"),
        ("", "--waive disk", "usage"),
        ("", "--network host", "usage"),
    ] {
        let (name, value) = variable.split_once('=').unwrap_or(("NOTHING", ""));
        let node = Node::on_docker().with_env(name, value);
        let ran = node.sh(
            &format!("--receipt ../receipt.json {options}"),
            &format!("echo ran; touch {}", node.path("ran").display()),
        );
        assert!(
            ran.status == 125 && ran.stdout.is_empty() && !node.path("ran").exists(),
            "{options}: {ran:#?}"
        );
        let receipt: serde_json::Value =
            serde_json::from_str(&node.read("../receipt.json").unwrap()).unwrap();
        assert!(
            receipt["outcome"]["kind"] == "refused" && receipt["outcome"]["code"] == code,
            "{options}: {receipt}"
        );
        assert_eq!((node.audit().len(), node.last_receipt()), (1, receipt));
        node.assert_nothing_left();
        transcript += &format!(
            "$ {}\n{}\n",
            format!("{variable} agentnode run {options} -- ...").trim(),
            ran.stderr
        );
    }
    // `make test SLOW=no` pins none of these.
    let transcript = transcript
        .replace("one of: aider, ", "one of: ")
        .replace("codex, mini, openhands, vibe", "codex");
    insta::assert_snapshot!(transcript);
}

#[test]
fn run_never_pulls_or_builds_but_names_the_command() {
    let node = Node::bare().with_env("ANTHROPIC_API_KEY", key());
    node.agentnode("run --agent claude hello")
        .fails(125, "run `agentnode sandbox build claude`");
    node.agentnode("run --agent claude")
        .fails(125, "needs a prompt");
    node.agentnode("run --agent claude two words")
        .fails(125, "put quotes around it");
    node.agentnode("run ls")
        .fails(125, "a command goes after `--`");
    node.agentnode("diff --nonsense").fails(2, "--nonsense");
}

#[test]
fn a_turn_that_could_not_be_recorded_does_not_run() {
    let node = Node::new();
    node.sh("--id taken", "true").ok();
    assert_eq!(
        node.sh("--id taken", "echo ran")
            .fails(125, "already a turn named")
            .stdout,
        ""
    );
    assert_eq!(node.receipt("taken")["outcome"]["kind"], "exited");
    assert_eq!(
        node.sh("--receipt missing/receipt.json", "echo ran")
            .fails(125, "nothing can be written")
            .stdout,
        ""
    );
    node.host("cd $AGENTNODE_CONFIG; rm audit.jsonl; mkdir audit.jsonl");
    assert_eq!(
        node.sh("", "echo ran")
            .fails(125, "cannot write the audit log")
            .stdout,
        ""
    );
}

#[test]
fn a_docker_context_is_followed() {
    let node = Node::on_docker();
    node.host("docker context create dead --docker host=unix:///no/context.sock 2>&1");
    Ran::of(
        node.turn("", "true")
            .env_remove("DOCKER_HOST")
            .env("DOCKER_CONTEXT", "dead"),
    )
    .fails(125, "/no/context.sock");
    Ran::of(
        node.turn("", "true")
            .env_remove("DOCKER_HOST")
            .env("DOCKER_CONTEXT", "typo"),
    )
    .fails(125, "no Docker context `typo`");
}

#[test]
fn a_receipt_has_its_documented_shape_and_no_arguments() {
    let node = Node::new();
    node.sh(
        "--id shape --workspace . --env GIVEN=private-value --cpus 1",
        "touch made # private-argument",
    )
    .ok();
    let stored = node
        .host("cd $AGENTNODE_CONFIG; cat receipts/shape.json audit.jsonl; stat -c %a receipts/shape.json audit.jsonl");
    let varying = r#""(signature|signed_by|started_at|ts|duration_ms|engine|image|image_id|policy_sha256|workspace|peak_memory_bytes|env)": ?("[^"]+"|\d+)"#;
    insta::with_settings!({filters => [(varying, r#""$1": "…""#)]}, { insta::assert_snapshot!(stored) });
}
