//! A prompt is text, whatever it holds, and an agent's own habits don't get in its way.

use std::fs::File;
use std::time::Duration;

use serde_json::json;

use crate::harness::provider::Provider;
use crate::harness::pty::Terminal;
use crate::harness::{Node, Ran, eventually};

/// With an agent that prints the prompt that it was given.
fn with_echo() -> Node {
    let node = Node::new().with_provider("http://127.0.0.1:1");
    let command = json!([
        "bash",
        "-c",
        r#"if [ $# = 0 ]; then cat; else printf %s "$2"; fi"#,
        "bash"
    ]);
    let agent = format!(
        "version = 1\nimage = 'base'\nprovider = 'openai'\ncommand = {command}\nprompt_on_stdin = []"
    );
    node.write("../state/agents/echo.toml", &agent);
    node
}

#[test]
fn a_prompt_arrives_whole_from_a_word_a_file_or_stdin() {
    let node = with_echo();
    let run = |words: &[&str]| Ran::of(node.command(["run", "--agent", "echo"]).args(words));
    for prompt in [
        "- [ ] fix it\n- [ ] test it",
        "---\ntitle: x\n---\n$(id) `id`",
        "--force is broken",
        "-1 ≠ 1",
    ] {
        assert_eq!(run(&[prompt, "--timeout", "1m"]).ok(), prompt);
    }
    assert_eq!(run(&["--prompt=--help"]).ok(), "--help");
    run(&["--bugdet", "2", "go"]).fails(125, "--budget");

    node.write("../task.md", "\u{feff}---\r\n- [ ] one\r\n");
    assert_eq!(
        run(&["--prompt-file", "../task.md"]).ok(),
        "---\n- [ ] one\n"
    );
    for words in [&[][..], &["-"], &["--prompt-file", "-"]] {
        let mut piped = node.command(["run", "--agent", "echo"]);
        piped
            .args(words)
            .stdin(File::open(node.path("task.md")).unwrap());
        assert_eq!(Ran::of(&mut piped).ok(), "---\n- [ ] one\n");
    }
    let id = node.host("$AGENTNODE run --agent echo --detach < ../task.md");
    assert_eq!(
        node.agentnode(&format!("attach {id}")).ok(),
        "---\n- [ ] one\n"
    );

    let long = "a long task\n".repeat(30_000);
    node.write("../task.md", &long);
    assert!(run(&["--prompt-file", "../task.md"]).ok() == long);
}

#[test]
fn a_prompt_that_is_no_text_is_refused_with_its_cause() {
    let node = with_echo();
    for (content, cause) in [
        (&b" \n"[..], "is empty"),
        (b"caf\xe9", "not UTF-8"),
        (&[b'a'; 5 << 20], "longer than"),
    ] {
        std::fs::write(node.path("task.md"), content).unwrap();
        node.agentnode("run --agent echo --prompt-file ../task.md")
            .fails(125, cause);
    }
    node.agentnode("run --agent echo --prompt-file absent.md")
        .fails(125, "cannot read the prompt from `absent.md`");
    node.agentnode("run --agent echo")
        .fails(125, "needs a prompt");
}

#[test]
fn real_agents_take_a_checklist_a_long_file_and_the_name_of_a_subcommand() {
    let long = format!("---\n{}the end", "- [ ] a task\n".repeat(12_000));
    for (agent, subcommand) in [("claude", "update"), ("codex", "review")] {
        for prompt in ["- [ ] one task", subcommand, &long] {
            let provider = Provider::running("true");
            let node = Node::new().with_provider(&provider.url);
            node.write("../task.md", prompt);
            assert!(
                node.host(&format!("$AGENTNODE run --agent {agent} < ../task.md"))
                    .contains("MOCK_DONE")
            );
            assert!(
                provider.requests()[0]["body"]
                    .to_string()
                    .contains(&json!(prompt).to_string()),
                "{agent}"
            );
        }
    }
}

#[test]
fn claude_codes_own_names_for_models_work_under_a_cap() {
    for alias in ["sonnet", "Opus", "haiku"] {
        let provider = Provider::running("true");
        let node = Node::new().with_provider(&provider.url);
        assert!(
            node.agentnode(&format!("run --agent claude --model {alias} --budget 2 go"))
                .ok()
                .contains("MOCK_DONE")
        );
        let family = format!("claude-{}-", alias.to_lowercase());
        assert!(
            provider
                .requests()
                .iter()
                .all(|it| it["body"]["model"].as_str().unwrap().starts_with(&family))
        );
    }
}

#[test]
fn claude_code_fetches_a_page_from_an_allowed_host() {
    let node = Node::in_lab();
    let arguments = json!({"url": "https://a.test/", "prompt": "what does it say?"}).to_string();
    let provider = node.provider_in_lab(&["--tool", "WebFetch", "--run", &arguments]);
    let node = node.with_provider(&provider.url);
    // Otherwise the model would have to search for the tool first.
    let ran = node.agentnode("run --agent claude --allow a.test --env ENABLE_TOOL_SEARCH=false go");
    let ran = ran.fails(0, "reached a.test");
    assert!(!ran.stderr.contains("blocked"), "{ran:#?}");
    assert!(
        provider
            .requests()
            .iter()
            .any(|it| it["body"].to_string().contains("hello from a.test"))
    );
}

#[test]
fn leaving_an_interactive_agent_brings_no_advice_to_allow_its_own_traffic() {
    let provider = Provider::running("true");
    let node = Node::new().with_provider(&provider.url);
    let mut terminal = Terminal::run(node.command(["run", "--agent", "claude"]));
    terminal.expect("shift+tab");
    terminal.press("zebra");
    terminal.expect("zebra");
    terminal.press("\r");
    terminal.expect("MOCK_DONE");
    eventually("it has left", Duration::from_secs(30), || {
        terminal.press("\x04");
        terminal.screen().contains("exited 0")
    });
    terminal.expect("no changes");
    assert!(
        !terminal.screen().contains("--allow"),
        "{}",
        node.last_receipt()["egress"]
    );
}

#[test]
fn many_blocked_hosts_are_ten_lines_and_a_count_and_an_agents_chatter_is_none() {
    let node = Node::new().with_scripted_agent();
    node.host("echo \"chatter = ['updates.test']\" >> ../state/agents/helper.toml");
    let script = "getent hosts updates.test {1..30}.test; true";
    let said =
        Ran::of(&mut node.command(["run", "--agent", "helper", "--id", "many", script])).stderr;
    assert_eq!(said.matches("add `--allow").count(), 10, "{said}");
    assert!(
        said.contains("blocked 20 more hosts") && !said.contains("updates.test"),
        "{said}"
    );
    assert!(
        node.receipt("many")["egress"]["denied"]
            .to_string()
            .contains("updates.test")
    );
    let learnt = node.agentnode("policy learn many").ok();
    assert!(
        learnt.contains("30.test") && !learnt.contains("updates.test"),
        "{learnt}"
    );
}
