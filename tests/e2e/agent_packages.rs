//! Agent packages: their tools, their model and their limits.

use serde_json::{Value, json};

use crate::harness::Node;
use crate::harness::provider::{Provider, key};

const ADD: &str = "def run(a=0, b=0, slug=0): return a + b + slug";
const CAUGHT: &str = "def caught(step):
    try: return step()
    except RuntimeError as error: return f'{type(error).__name__}: {error}'
";

fn agent(terms: &str) -> String {
    format!("package_type: agent\nagent: {{goal: usual, {terms}}}")
}

#[test]
fn an_agent_calls_the_listed_tools_alone_in_either_style_and_within_its_limits() {
    let node = Node::new();
    node.install("adder", "", ADD);
    node.install("other", "", ADD);
    let code = "def run(context, timeout):
    first = context.run_tool('adder', 'canary', a=1, slug=timeout)
    context.next_iteration()
    context.allowed_packages.append('other'); context.max_tool_calls = 99
    try: context.run_tool('other')
    except PermissionError: pass
    return [context.goal, first.result, first['success'], context.try_tool('other'), caught(context.next_iteration),
        context.run_tool('adder', a='../x').mode_used, caught(lambda: context.run_tool('adder')),
        caught(lambda: context.call_llm_text([{'role': 'user', 'content': 'hi'}]))]";
    let limits =
        "tool_access: {allowed_packages: [adder]}, limits: {max_tool_calls: 2, max_iterations: 1}";
    node.install("heron", &agent(limits), &format!("{CAUGHT}{code}"));
    assert_eq!(
        node.result("heron --id parent", r#"{"timeout": 2}"#),
        json!([
            "usual",
            3,
            true,
            null,
            "AgentLimitExceeded: the agent is past max_iterations, 1",
            "policy_denied",
            "AgentLimitExceeded: the agent has used its max_tool_calls, 2",
            "RuntimeError: this agent has no model access",
        ])
    );
    assert_eq!(
        node.host("grep -rl canary ../state/audit.jsonl ../state/runs || true"),
        ""
    );
    let [run] = &node.audited("agent_run")[..] else {
        panic!("not one record")
    };
    assert_eq!(
        [
            &run["tool_calls"],
            &run["tool_refusals"],
            &run["llm"]["refused_disabled"]
        ],
        [2, 3, 1]
    );
    let child = &node.agentnode("logs parent --json").json()[1]["turn"];
    assert_eq!(node.receipt(child.as_str().unwrap())["parent_id"], "parent");
    node.assert_nothing_left();
}

#[test]
fn the_host_ends_an_agent_at_its_depth_and_at_its_time() {
    let node = Node::new();
    let code = "def run(context): return caught(lambda: [context.run_tool('heron').result])";
    node.install(
        "heron",
        &agent("tool_access: {allowed_packages: [heron]}"),
        &format!("{CAUGHT}{code}"),
    );
    assert_eq!(
        node.result("heron", "{}"),
        json!([[["AgentLimitExceeded: calls may be nested 3 deep at most"]]])
    );

    node.install("sleeper", "", "import time\ndef run(): time.sleep(25)");
    let terms = "tool_access: {allowed_packages: [sleeper]}, limits: {max_runtime_seconds: 2}";
    node.install(
        "waiter",
        &agent(terms),
        "def run(context): context.run_tool('sleeper')",
    );
    node.call("waiter", "{}").fails(1, "time limit");
    let of_tool = node
        .audited("runtime_run")
        .into_iter()
        .find(|line| line["slug"] == "sleeper")
        .unwrap();
    assert!(
        of_tool["reason"].as_str().unwrap().ends_with("interrupted"),
        "{of_tool}"
    );
    node.assert_nothing_left();
}

#[test]
fn an_agents_model_calls_pass_the_broker_under_its_caps() {
    let provider = Provider::running("true");
    let node = Node::new().with_provider(&provider.url);
    let code = "import os, socket
def run(context):
    say = lambda text: caught(lambda: context.call_llm([{'role': 'user', 'content': text}])['content'])
    direct = [socket.socket().connect_ex(('127.0.0.1', port)) == 0 for port in (29101, 29102)]
    return [say('x' * 101), say('hi'), context.call_llm_text([{'role': 'user', 'content': 'hi'}]), say('hi'), direct, str(os.environ)]";
    let access =
        "system_prompt: Be brief, llm_access: {enabled: true, max_calls: 2, max_input_chars: 100}";
    node.install("heron", &agent(access), &format!("{CAUGHT}{code}"));
    for options in ["", "--provider anthropic"] {
        let mut result = node
            .result(&format!("heron {options}"), "{}")
            .as_array()
            .unwrap()
            .clone();
        assert!(!result.pop().unwrap().as_str().unwrap().contains(&key()));
        let refused = [
            "the messages are longer than 100 characters",
            "the agent has used its 2 model calls",
        ]
        .map(|why| format!("RuntimeError: {why}"));
        assert_eq!(
            Value::from(result),
            json!([
                refused[0],
                "MOCK_DONE",
                "MOCK_DONE",
                refused[1],
                [false, false]
            ])
        );
        assert!(
            provider
                .requests()
                .pop()
                .unwrap()
                .to_string()
                .contains("Be brief")
        );
        assert!(node.last_receipt()["model"]["cost_usd"].as_f64().unwrap() > 0.0);
    }
    assert_eq!(provider.requests().len(), 4);
    node.call("heron --budget 0.0000001", "{}")
        .fails(1, "budget limit");
    node.write(
        "../state/config.json",
        r#"{"agent_sandbox": {"llm": {"allowed_models": []}}}"#,
    );
    node.call("heron", "{}").fails(1, "is not allowed");
    assert_eq!(provider.requests().len(), 4);
}

#[test]
fn a_passing_failure_is_retried_and_a_lasting_one_comes_in_the_providers_words() {
    let provider = Provider::with(&["--faults", "429,529,cut,ok,400,401"]);
    let node = Node::new().with_provider(&provider.url);
    let code = "def run(context):
    return [caught(lambda: context.call_llm_text([{'role': 'user', 'content': 'hi'}])) for _ in range(3)]";
    node.install(
        "heron",
        &agent("llm: {required: true}"),
        &format!("{CAUGHT}{code}"),
    );
    let ran = node
        .call("heron --budget 1 --raw", "{}")
        .fails(0, "openai rejected the key from OPENAI_API_KEY");
    let failure =
        |status| format!("RuntimeError: openai answered {status}: scripted failure {status}");
    assert_eq!(ran.json(), json!(["MOCK_DONE", failure(400), failure(401)]));
    assert_eq!(provider.requests().len(), 6);
}

#[test]
fn a_model_can_drive_an_agents_tools_and_gets_its_reasoning_back() {
    let provider = Provider::with(&["--run", "from the model", "--then", "again", "--reasons"]);
    let node = Node::new()
        .with_provider(&provider.url)
        .with_gemini(&provider.url);
    let tool = "capabilities: {tools: [{name: Bash, input_schema: {type: object, properties: {command: {type: string}}}}]}";
    node.install(
        "shell",
        tool,
        "def run(command, **_): return command.upper()",
    );
    let code = "def run(context): return [context.run_llm_tool_loop([{'role': 'user', 'content': 'go'}]).content, context.tool_calls_made]";
    node.install(
        "heron",
        &agent("llm: {required: true}, tool_access: {allowed_packages: [shell]}"),
        code,
    );
    for (options, reasoning) in [
        ("", "reasoning_content"),
        ("--provider gemini", "thought_signature"),
        ("--provider anthropic", "signature"),
    ] {
        assert_eq!(
            node.result(&format!("heron {options}"), "{}"),
            json!(["MOCK_DONE", 2])
        );
        let sent = provider.requests().pop().unwrap()["body"].to_string();
        assert!(
            sent.contains("FROM THE MODEL") && sent.matches(reasoning).count() == 2,
            "{sent}"
        );
    }
}

#[test]
fn a_sequential_agent_follows_its_steps_through_the_gate() {
    let node = Node::new();
    node.install("adder", "", ADD);
    let steps = "[{name: one, tool: adder, input_mapping: {a: $input.n, b: 1}},
        {tool: adder, input_mapping: {a: $steps.one, b: 10}, when: $steps.one != 3},
        {tool: unlisted, when: $input.more is not null}]";
    node.install(
        "heron",
        &agent(&format!(
            "tool_access: {{allowed_packages: [adder]}}, orchestration: {{mode: sequential, steps: {steps}}}"
        )),
        "",
    );
    assert_eq!(
        [
            node.result("heron", r#"{"n": 1}"#),
            node.result("heron", r#"{"n": 2}"#)
        ],
        [12, 3]
    );
    node.call("heron", r#"{"n": 2, "more": 1}"#)
        .fails(1, "unlisted is not in allowed_packages");
    node.call("heron", "{}").fails(1, "$input.n has no value");
}
