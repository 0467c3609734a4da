//! The Rust API.

use std::io::{Read, Write};
use std::time::Duration;

use agentnode::{Event, Exec, Sandbox, Turn};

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

#[test]
fn a_program_works_in_a_sandbox_from_many_threads() {
    let node = Node::new().with_repository(&[("a", "old\n")]);
    let policy = format!("workspace.dir = {:?}", node.path("project"));
    let idle = || Turn::idle().state_dir(node.path("state"));
    assert_eq!(
        Sandbox::start(idle().policy("image = 'missing'"))
            .unwrap_err()
            .code(),
        "image_missing"
    );
    let sandbox = Sandbox::start(idle().policy(&policy)).unwrap();
    let sh = |script: &str| Exec::new(["sh", "-c", script]);
    std::thread::scope(|scope| {
        for number in 0..8u8 {
            let sandbox = &sandbox;
            scope.spawn(move || {
                let input = vec![number; 300_000];
                let command = sh("cat; pwd >&2; exit $N")
                    .env("N", number.to_string())
                    .cwd("/tmp")
                    .input(input.clone());
                let done = sandbox.exec(command).unwrap();
                assert!(done.status == number && done.stdout == input && done.stderr == b"/tmp\n");
            });
        }
    });
    let slow = sandbox
        .exec(sh("sleep 60").timeout(Duration::from_millis(100)))
        .unwrap();
    assert!(slow.timed_out && slow.status == 124);
    assert_eq!(
        sandbox.exec(Exec::new(["missing"])).unwrap_err().code(),
        "command_not_found"
    );

    let joined = Sandbox::join_in(node.path("state"), sandbox.id()).unwrap();
    let mut server = joined
        .spawn(sh(
            "read name; echo new > $name; echo up; exec python3 -m http.server 8004",
        ))
        .unwrap();
    server.stdin().unwrap().write_all(b"a\n").unwrap();
    server.stdout().unwrap().read_exact(&mut [0; 3]).unwrap();
    crate::harness::live::assert_serves(&joined.port(8004).unwrap().to_string(), "/a", "new\n");
    server.kill();
    assert_eq!(server.wait().unwrap().status, 137);
    joined.allow("a.test").unwrap();
    assert_eq!(joined.exec(sh("getent hosts a.test")).unwrap().status, 0);
    joined.copy_in(node.path("project/a"), "/tmp/in").unwrap();
    joined
        .copy_out("/tmp/in", node.path("project/../out"))
        .unwrap();
    assert_eq!(node.read("../out").unwrap(), "old\n");
    assert!(
        String::from_utf8(joined.diff().unwrap())
            .unwrap()
            .ends_with("-old\n+new\n")
    );
    joined.apply().unwrap();
    assert_eq!(node.read("a").unwrap(), "new\n");
    sandbox.stop().unwrap();
    assert_eq!(joined.exec(sh("true")).unwrap_err().code(), "turn_ended");
    node.assert_nothing_left();
}
