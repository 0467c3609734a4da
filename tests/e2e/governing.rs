//! Caps, metering and tool lists, with real agents and SDKs.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use serde_json::{Value, json};

use crate::harness::provider::{Provider, key};
use crate::harness::pty::Terminal;
use crate::harness::{Node, Ran, eventually, finish};

fn agent(node: &Node, options: &str) -> Ran {
    Ran::of(&mut node.command(["run"].into_iter().chain(options.split(' ')).chain(["go"])))
}

fn spend(node: &Node) -> Value {
    serde_json::from_str(&node.agentnode("spend --json").ok()).unwrap()
}

/// A provider that takes its time, and bills every token of output that it is allowed.
fn greedy_provider() -> (String, Arc<AtomicU64>) {
    let (listener, billed) = (
        TcpListener::bind("127.0.0.1:0").unwrap(),
        Arc::new(AtomicU64::new(0)),
    );
    let (url, total) = (
        format!("http://{}", listener.local_addr().unwrap()),
        Arc::clone(&billed),
    );
    std::thread::spawn(move || {
        for connection in listener.incoming().flatten() {
            let billed = Arc::clone(&billed);
            std::thread::spawn(move || {
                let mut reader = BufReader::new(&connection);
                let head: Vec<_> = (&mut reader)
                    .lines()
                    .map_while(Result::ok)
                    .take_while(|line| !line.is_empty())
                    .collect();
                let length = head
                    .iter()
                    .find_map(|line| line.strip_prefix("content-length: ")?.parse().ok())
                    .unwrap_or(0);
                let Ok(body) = serde_json::from_reader::<_, Value>(reader.take(length)) else {
                    return;
                };
                billed.fetch_add(body["max_tokens"].as_u64().unwrap(), Ordering::SeqCst);
                std::thread::sleep(Duration::from_millis(500));
                let _ = write!(
                    &connection,
                    "HTTP/1.0 200 OK\r\n\r\n{}",
                    json!({"usage": {"input_tokens": 1, "output_tokens": body["max_tokens"]}})
                );
            });
        }
    });
    (url, total)
}

#[test]
fn fifty_calls_from_five_processes_stay_within_a_shared_cap_even_if_one_is_killed() {
    let (url, billed) = greedy_provider();
    let node = Node::new().with_provider(&url);
    node.host(r#"$AGENTNODE config set llm.prices.m '{"input": 0, "output": 1000}'; echo 'model.daily_budget_usd = 3.05' > ../state/policy.toml"#);
    let script = r#"echo up; read; touch kept; for n in $(seq 10); do curl -s -o /dev/null -d '{"model": "m", "max_tokens": 100}' $ANTHROPIC_BASE_URL/v1/messages & done; wait"#;
    let mut turns: Vec<_> = (0..5)
        .map(|_| node.start("--provider anthropic --workspace .", script))
        .collect();
    let mut victim = turns.pop().unwrap();
    drop(victim.stdin.take());
    eventually("a call is under way", Duration::from_secs(30), || {
        billed.load(Ordering::SeqCst) > 0
    });
    for turn in &mut turns {
        drop(turn.stdin.take());
    }
    victim.kill().unwrap();
    victim.wait().unwrap();

    let limited: Vec<_> = turns
        .into_iter()
        .map(finish)
        .filter(|ran| ran.status != 0)
        .collect();
    assert!(!limited.is_empty());
    for ran in limited {
        ran.fails(124, "budget limit (model.daily_budget_usd)")
            .fails(124, "pending: 1 added");
    }
    let (total, billed) = (
        spend(&node)["total"].clone(),
        billed.load(Ordering::SeqCst) as f64 / 1000.0,
    );
    assert!(
        (2.0..=3.05).contains(&billed)
            && (billed..=3.05).contains(&total["cost_usd"].as_f64().unwrap()),
        "{billed} {total}"
    );
    assert!(total["unmetered_calls"].as_u64().unwrap() > 0);
}

#[test]
fn ordinary_turns_fit_under_a_dollar_and_a_cent_ends_one() {
    let provider = Provider::running("touch made");
    let node = Node::new()
        .with_provider(&provider.url)
        .with_repository(&[]);
    for name in ["claude", "codex"] {
        agent(&node, &format!("--agent {name} --budget 1")).fails(0, "pending: 1 added");
        assert_eq!(node.last_receipt()["model"]["withheld"], json!([]));
    }
    assert!(
        (8000..50_000).contains(
            &provider.requests()[0]["body"]["max_tokens"]
                .as_u64()
                .unwrap()
        )
    );
    assert!(
        agent(&node, "--agent aider --budget 1")
            .ok()
            .contains("MOCK_DONE")
    );
    assert_eq!(node.last_receipt()["changes"]["added"], 1);
    let agents: Vec<_> = spend(&node)["rows"]
        .as_array()
        .unwrap()
        .iter()
        .map(|row| format!("{} {}", row["agent"], row["calls"]))
        .collect();
    assert_eq!(agents, [r#""claude" 2"#, r#""aider" 1"#, r#""codex" 2"#]);

    agent(&node, "--agent aider --budget 0.01").fails(124, "reached its budget limit");
    assert_eq!(
        (
            provider.requests().len(),
            node.last_receipt()["outcome"]["limit"].clone()
        ),
        (5, json!("budget"))
    );
}

#[test]
fn an_agent_cannot_run_a_tool_outside_the_list_even_when_the_provider_calls_it() {
    let provider = Provider::with(&["--run", "touch made", "--insist"]);
    let node = Node::new()
        .with_provider(&provider.url)
        .with_repository(&[]);
    agent(&node, "--agent claude --tools Read,Bash").fails(0, "pending: 1 added");
    agent(&node, "--agent claude --tools Read --model claude-haiku-*")
        .fails(0, "withheld: a call to Bash")
        .fails(0, "no changes");
    let sent = provider.requests().pop().unwrap()["body"].take();
    assert!(
        sent["model"] == "claude-haiku-5-5"
            && sent["tools"]
                .as_array()
                .unwrap()
                .iter()
                .map(|tool| &tool["name"])
                .eq([&json!("Read")]),
        "{}",
        sent["tools"]
    );
    agent(&node, "--agent codex --tools=")
        .fails(0, "withheld: a call to exec")
        .fails(0, "no changes");
}

#[test]
fn the_official_sdks_need_no_configuration_and_the_receipt_has_the_providers_counts() {
    let provider = Provider::running("true");
    let node = Node::new()
        .with_provider(&provider.url)
        .with_gemini(&provider.url);
    let script = r#"PYTHONPATH=. python3 -B -c '
import anthropic, openai
from google import genai
said = [{"role": "user", "content": "hi"}]
claude, gpt, gemini = anthropic.Anthropic(), openai.OpenAI(), genai.Client()
for stream in (False, True):
    replies = [
        claude.messages.create(model="m", max_tokens=50, messages=said, stream=stream),
        gpt.chat.completions.create(model="m", messages=said, stream=stream),
        gpt.responses.create(model="m", input="hi", stream=stream),
        (gemini.models.generate_content_stream if stream else gemini.models.generate_content)(model="m", contents="hi"),
    ]
    assert all("DONE" in str(list(reply)) for reply in replies)'"#;
    node.host(
        r#"$AGENTNODE config set llm.prices.m '{"input": 1, "output": 10, "cache_read": 0.5, "cache_write": 2}'"#,
    );
    let sdks = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("sdks");
    node.host(&format!("cp -r {}/. .", sdks.display()));
    node.sh(
        "--provider anthropic --provider openai --provider gemini --workspace .",
        script,
    )
    .ok();
    let model = node.last_receipt()["model"].take();
    let counts = [
        "calls",
        "input_tokens",
        "cache_read_tokens",
        "cache_write_tokens",
        "output_tokens",
        "cost_usd",
    ]
    .map(|key| model[key].clone());
    assert_eq!(json!(counts), json!([8, 800, 320, 20, 160, 0.0026]));
}

#[test]
fn hosted_tools_urls_and_other_models_do_not_reach_the_provider() {
    let provider = Provider::running("true");
    let script = r#"call() { curl -s -o /dev/null -w '%{http_code} ' -d "$1" $OPENAI_BASE_URL/responses; }
        call '{"model": "m", "tools": [{"type": "web_search"}]}'; call '{"model": "other"}'; call '{"model": "m", "input": [{"image_url": "https://a.test"}]}'"#;
    assert_eq!(
        Node::new()
            .with_provider(&provider.url)
            .sh("--provider openai --model m", script)
            .fails(0, "hosted tool web_search")
            .stdout,
        "200 403 403 "
    );
    assert_eq!(
        provider
            .requests()
            .iter()
            .map(|request| request["body"].clone())
            .collect::<Vec<_>>(),
        [json!({"model": "m", "store": false})]
    );
}

#[test]
fn a_breaker_ends_an_unattended_loop_and_is_off_on_a_terminal() {
    let provider = Provider::with(&["--run", "ls /no/such/file", "--loop"]);
    let node = Node::new()
        .with_provider(&provider.url)
        .with_repository(&[]);
    for name in ["claude", "codex"] {
        agent(&node, &format!("--agent {name} --timeout 120s"))
            .fails(124, "raise `breakers.repeated_failures`")
            .fails(124, "ls /no/such/file");
        assert_eq!(node.last_receipt()["model"]["calls"], 10);
        assert!(!node.last_receipt().to_string().contains("/no/such/file"));
    }
    let terminal =
        Terminal::run(node.command(["run", "--agent", "claude", "--policy", "ci", "--dry-run"]));
    terminal.expect("providers");
    assert!(!terminal.screen().contains("breakers"));
}

#[test]
fn real_agents_may_run_silent_commands_and_poll_a_server() {
    let silent = [
        "touch d/a",
        "chmod +x d/a",
        "cp d/a d/b",
        "mv d/b d/c",
        "touch d/e",
        "rm d/e",
        "git add d",
    ];
    let polls = ["curl -sS localhost:8000"; 5];
    let later = silent
        .into_iter()
        .chain(polls)
        .flat_map(|command| ["--then", command]);
    let provider = Provider::with(
        &["--run", "mkdir d"]
            .into_iter()
            .chain(later)
            .collect::<Vec<_>>(),
    );
    let node = Node::new()
        .with_provider(&provider.url)
        .with_repository(&[]);
    for name in ["claude", "codex"] {
        agent(&node, &format!("--agent {name}")).fails(0, "pending: 2 added");
        assert_eq!(node.last_receipt()["model"]["calls"], 14);
    }
}

#[test]
fn a_provider_of_the_users_own_serves_the_openai_variables() {
    let provider = Provider::running("true");
    let node = Node::new().with_env("MINE_API_KEY", key());
    node.agentnode(&format!(
        "config set llm.providers.mine.base_url {}/v1",
        provider.url
    ))
    .ok();
    node.sh(
        "--provider mine",
        "curl -sf -d {} $OPENAI_BASE_URL/chat/completions",
    )
    .fails(0, "1 model call (cost unknown)");
}
