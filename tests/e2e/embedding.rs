//! The Rust API.

use agentnode::{Event, Turn};

use crate::harness::provider::{Provider, key};
use crate::harness::{Node, Ran};

/// The API reads the process's own variables, so this runs as a process of its own, started by the next test.
#[test]
#[ignore = "started by a_program_gives_keys_streams_events_answers_and_cancels"]
fn embedding() {
    let (_site, ask, fetch) = crate::approvals::asked_about();
    let policy = format!(
        "model.providers = ['openai']\nnetwork.ask = ['{}']",
        ask.trim_start_matches("--ask ")
    );
    let call = r#"curl -sf $OPENAI_BASE_URL/chat/completions -d '{"model": "gpt-4o-mini", "messages": []}' >&2"#;
    let turn = || {
        Turn::command([
            "sh",
            "-c",
            &format!("{call} && {fetch} && {fetch}; sleep 60"),
        ])
        .policy(&policy)
    };
    let refused = turn().key("anthropic", "other").start().unwrap();
    let (others_handle, refusal) = (refused.handle(), refused.wait().unwrap_err());
    assert_eq!(
        (refusal.code().as_str(), refusal.is_retryable()),
        ("key_missing", false)
    );

    let output = |name| std::fs::File::create(name).unwrap();
    let mut turn = turn()
        .key("openai", &key())
        .output(output("out"), output("err"))
        .start()
        .unwrap();
    let (handle, mut seen) = (turn.handle(), Vec::new());
    for event in turn.by_ref() {
        match &event {
            Event::Question { .. } if seen.len() > 3 => handle.cancel(),
            Event::Question { id, .. } => {
                others_handle
                    .answer(id, agentnode::Answer::Deny)
                    .unwrap_err();
                handle.answer(id, agentnode::Answer::Once).unwrap();
            }
            _ => {}
        }
        seen.push(
            serde_json::json!(event)["event"]
                .as_str()
                .unwrap()
                .to_owned(),
        );
    }
    assert_eq!(
        seen.join(" "),
        "start model_call question answer question answer end"
    );
    assert_eq!(
        (
            turn.wait().unwrap(),
            std::fs::read_to_string("out").unwrap()
        ),
        (137, "hello\n".into())
    );
}

#[test]
fn a_program_gives_keys_streams_events_answers_and_cancels() {
    let provider = Provider::running("true");
    let node = Node::new()
        .with_provider(&provider.url)
        .with_env("OPENAI_API_KEY", "this-machines-own");
    let mut program = node.program(std::env::current_exe().unwrap().to_str().unwrap());
    assert!(
        Ran::of(program.args(["--ignored", "--exact", "embedding::embedding"]))
            .ok()
            .contains("1 passed")
    );
    node.assert_nothing_left();
}
