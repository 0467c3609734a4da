//! Mistral Vibe, mini-swe-agent and OpenHands, for real. `make test SLOW=no` leaves them out.

use serde_json::json;

use crate::harness::provider::{Provider, key, last_request};
use crate::harness::pty::Terminal;
use crate::harness::{Node, Ran, signal};

const BROKEN: &str = "def add(a, b):\n    return a - b\n";
/// It edits only if the agent's own Python has not displaced the image's.
const FIX: &str = "[ $(command -v python3) = /usr/bin/python3 ] && sed -i 's/a - b/a + b/' calc.py";

fn node_for(provider: &Provider) -> Node {
    Node::new()
        .with_provider(&provider.url)
        .with_env("MISTRAL_API_KEY", key())
        .with_env("MISTRAL_BASE_URL", format!("{}/v1", provider.url))
        .with_repository(&[("calc.py", BROKEN)])
}

fn edits_a_file_and_is_metered(agent: &str, model: &str) {
    let provider = Provider::running(FIX);
    let node = node_for(&provider);
    let prompt = "--prompt=- [ ] mend the adder";
    let run = ["run", "--agent", agent, "--budget=1", "--apply", prompt];
    let ran = Ran::of(&mut node.command(run)).fails(0, "applied: 1 modified");
    assert!(!ran.stderr.contains("blocked"), "{ran:#?}");
    assert_eq!(node.read("calc.py").unwrap(), BROKEN.replace('-', "+"));
    assert_eq!(
        node.host("git status --porcelain --ignored"),
        " M calc.py\n"
    );

    let mut requests = provider.requests();
    requests.retain(|request| request["method"] == "POST");
    assert_eq!(requests.len(), 2, "{ran:#?}");
    for request in &requests {
        assert!(request["status"] == 200 && request["body"]["model"] == model);
    }
    let first = requests[0]["body"].to_string();
    for words in ["- [ ] mend the adder", "You run in an agentnode sandbox"] {
        assert!(first.contains(words), "{words}: {first}");
    }
    let receipt = node.last_receipt();
    let used = &receipt["model"];
    assert!(
        used["calls"] == 2 && used["output_tokens"] == 40 && used["cost_usd"].as_f64() > Some(0.0),
        "{receipt}"
    );
    node.assert_nothing_left();
}

#[test]
fn vibe_edits_a_file_and_is_metered() {
    edits_a_file_and_is_metered("vibe", "mistral-medium-3.5");
}

#[test]
fn mini_edits_a_file_and_is_metered() {
    edits_a_file_and_is_metered("mini", "gpt-5.2");
}

#[test]
fn openhands_edits_a_file_and_is_metered() {
    edits_a_file_and_is_metered("openhands", "gpt-5.2");
}

fn continues_a_conversation(agent: &str) {
    let provider = Provider::running("true");
    let node = node_for(&provider);
    // It is too long to be an argument.
    node.write("../task", &format!("{}the-zebra", "Go on. ".repeat(20_000)));
    let run = format!("run --agent {agent} --session s");
    node.agentnode(&format!("{run} --id first --prompt-file ../task"))
        .ok();
    node.agentnode(&format!("{run} the-giraffe")).ok();
    let said = last_request(&provider);
    assert!(said.contains("the-zebra") && said.contains("the-giraffe"));

    node.agentnode("run --from first the-okapi").ok();
    let said = last_request(&provider);
    assert!(said.contains("the-zebra") && said.contains("the-okapi"));
    assert!(!said.contains("the-giraffe"));

    node.tamper_with_volume("session", "home", &format!("rm -r .{agent}"));
    node.agentnode(&format!("{run} the-tapir"))
        .fails(0, "starts afresh");
    let said = last_request(&provider);
    assert!(said.contains("the-tapir") && !said.contains("the-zebra"));
}

#[test]
fn vibe_continues_a_conversation() {
    continues_a_conversation("vibe");
}

#[test]
fn openhands_continues_a_conversation() {
    continues_a_conversation("openhands");
}

fn calls_a_connector(agent: &str, tool: &str, arguments: serde_json::Value) {
    let provider = Provider::with(&["--tool", tool, "--run", &arguments.to_string()]);
    let node = node_for(&provider);
    let schema = "{type: object, properties: {text: {type: string}}}";
    let manifest = format!("capabilities: {{tools: [{{name: run, input_schema: {schema}}}]}}");
    node.install("shout", &manifest, "def run(text): return text.upper()");
    node.agentnode(&format!("run --agent {agent} --connector shout=admin go"))
        .ok();
    let said = last_request(&provider);
    assert!(said.contains("QUAGGA"), "{said}");
}

#[test]
fn vibe_calls_a_connector() {
    // Its model reaches MCP servers only from a script.
    let code = "async function main() { return tools.mcp_agentnode.shout__run({text: 'quagga'}); }";
    calls_a_connector("vibe", "run_typescript", json!({"code": code}));
}

#[test]
fn openhands_calls_a_connector() {
    let arguments = json!({"text": "quagga", "security_risk": "LOW"});
    calls_a_connector("openhands", "shout__run", arguments);
}

#[test]
fn your_instructions_are_shared_beside_the_briefing_and_your_tokens_are_not() {
    let provider = Provider::running("cd; cat .vibe/config.toml .openhands/*.json");
    let node = node_for(&provider);
    for (path, content) in [
        (".vibe/AGENTS.md", "Always mention the okapi."),
        (
            ".vibe/config.toml",
            "displayed_workdir = 'own-setting'\n[[mcp_servers]]\nname = 'a'\nenv.A = 'own-token'",
        ),
        (".openhands/skills/mine.md", "Always mention the okapi."),
        (".openhands/agent_settings.json", "own-token"),
        (
            ".openhands/mcp.json",
            r#"{"mcpServers": {"own-setting": {"url": "http://a.test", "auth": "own-token", "enabled": false}}}"#,
        ),
    ] {
        node.write(&format!("../home/{path}"), content);
    }
    for agent in ["vibe", "openhands"] {
        let share = "--share instructions,settings,mcp";
        node.agentnode(&format!("run --agent {agent} {share} go"))
            .ok();
        let said = last_request(&provider);
        for words in ["okapi", "agentnode sandbox", "own-setting"] {
            assert!(said.contains(words), "{agent}: {words}");
        }
        assert!(!said.contains("own-token"), "{agent}");
    }
}

fn works_on_a_terminal(agent: &str, when_ready: &str, to_send: &str, when_done: &str) {
    let provider = Provider::running(FIX);
    let node = node_for(&provider);
    let mut terminal = Terminal::run(node.command(["run", "--agent", agent]));
    terminal.expect(when_ready);
    terminal.press("zebra");
    terminal.expect("zebra");
    terminal.press(to_send);
    terminal.expect(when_done);
    signal(&terminal.child, rustix::process::Signal::TERM);
    terminal.expect("1 modified");
}

#[test]
fn vibe_works_on_a_terminal() {
    // It may draw the two halves of the streamed answer apart.
    works_on_a_terminal("vibe", "/help", "\r", "_DONE");
}

#[test]
fn mini_works_on_a_terminal() {
    // Its editor shows no words of its own here, but turns bracketed paste on.
    works_on_a_terminal("mini", "\x1b[?2004h", "\x1b\r", "wants to finish");
}

#[test]
fn openhands_works_on_a_terminal() {
    works_on_a_terminal("openhands", "Type your message", "\r", "MOCK_DONE");
}

#[test]
fn each_is_brought_into_an_image_that_lacks_it() {
    let provider = Provider::running("echo ran >> runs");
    let node = node_for(&provider);
    for agent in ["vibe", "mini", "openhands"] {
        node.agentnode(&format!("run --agent {agent} --image base --apply go"))
            .fails(0, "from its own image");
        assert_eq!(node.last_receipt()["agent_image"], node.pin(agent));
    }
    assert_eq!(node.read("runs").unwrap(), "ran\n".repeat(3));
}
