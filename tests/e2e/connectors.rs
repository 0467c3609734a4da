//! Packages that are shared with a turn, and tasks that it hands on.

use serde_json::{Value, json};

use crate::approvals::next_question;
use crate::harness::packages::{Site, downloaded};
use crate::harness::provider::Provider;
use crate::harness::{Node, finish};

/// A shell command that prints whether the call failed, and what it said.
pub fn call(tool: &str, arguments: Value) -> String {
    let request = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": tool, "arguments": arguments}});
    let show = r#"import json, sys; it = json.load(sys.stdin)["result"]; print(it["isError"], it["content"][0]["text"].strip())"#;
    format!("curl -s $AGENTNODE_MCP_URL -d '{request}' | python3 -c '{show}';")
}

#[test]
fn claude_code_reads_through_the_real_git_server_and_is_refused_a_commit() {
    let (index, mut version) = (Site::start(), String::new());
    for wheel in std::fs::read_dir(downloaded("git-wheels"))
        .unwrap()
        .flatten()
    {
        let name = wheel.file_name().into_string().unwrap();
        if let Some(rest) = name.strip_prefix("mcp_server_git-") {
            version = rest.split('-').next().unwrap().into();
        }
        index.add_wheel((name, std::fs::read(wheel.path()).unwrap()));
    }
    let mut node = index.as_index_of(Node::new()).with_repository(&[("a", "")]);
    let install = format!("{{manager: pypi, package: mcp-server-git, version: '{version}'}}");
    let manifest =
        format!("runtime: mcp\nmcp_server: {{install: {install}, command: [uvx, mcp-server-git]}}");
    node.install(
        "git",
        &format!("{manifest}\npermissions: {{filesystem: {{level: workspace_write}}}}"),
        "",
    );
    node.host("git commit -q --allow-empty -m only-in-the-log");
    for (tool, said) in [
        ("git_log", "only-in-the-log"),
        ("git_commit", "refused to call git:git_commit"),
    ] {
        let arguments = json!({"repo_path": "/workspace", "message": "m"}).to_string();
        let provider = Provider::with(&[
            "--tool",
            &format!("mcp__agentnode__git__{tool}"),
            "--run",
            &arguments,
        ]);
        node = node.with_provider(&provider.url);
        node.agentnode("run --agent claude --connector git=read go")
            .ok();
        let last = provider.requests().pop().unwrap();
        let result = last["body"]["messages"]
            .as_array()
            .unwrap()
            .iter()
            .rfind(|it| it["role"] == "user")
            .unwrap()
            .to_string();
        assert!(
            result.contains("tool_result") && result.contains(said),
            "{result}"
        );
    }
    assert_eq!(
        node.audited("connector")
            .iter()
            .map(|line| line["action"].clone())
            .collect::<Value>(),
        json!(["allow", "deny"])
    );
    let stage = call(
        "git__git_create_branch",
        json!({"repo_path": "/workspace", "branch_name": "b"}),
    );
    assert!(
        node.sh("--workspace . --connector git=write", &stage)
            .ok()
            .starts_with("False Created")
    );
    assert!(
        node.sh(
            "--connector git=read",
            &call("git__git_log", json!({"repo_path": "/workspace"}))
        )
        .ok()
        .starts_with("True")
    );
    node.assert_nothing_left();
}

#[test]
fn a_call_that_could_send_data_out_asks_and_after_exposure_no_earlier_yes_counts() {
    let node = Node::new();
    let network = "permissions: {network: {level: restricted, allowed_domains: [a.test]}}";
    node.install("mail", network, "def run(text): return text");
    node.install("other", "", "def run(): return 1");
    let send = call("mail", json!({"text": "sent"}));
    assert_eq!(
        node.sh("", "echo ${AGENTNODE_MCP_URL:-none}").ok(),
        "none\n"
    );
    let ran = node.sh(
        "--connector mail=admin",
        &[send.as_str(), &send, &call("other", json!({}))].concat(),
    );
    assert_eq!(
        ran.ok(),
        "False sent\nFalse sent\nTrue agentnode: there is no such tool\n"
    );

    // With a workspace, the first result completes the exposure.
    let turn = node.start(
        "--connector mail=write --workspace .",
        &format!("echo; {}", send.repeat(3)),
    );
    for answer in ["allow ID --for 30d", "allow ID --for turn", "deny ID"] {
        let id = next_question(&node);
        assert!(node.agentnode("approvals list").ok().contains("sent"));
        node.agentnode(&format!("approvals {}", answer.replace("ID", &id)))
            .ok();
    }
    assert_eq!(
        finish(turn).ok(),
        "False sent\nFalse sent\nTrue agentnode: refused to call mail:run, as it needs a yes, and got none\n"
    );
    node.write("../state/policy.toml", "connectors.mail = 'write'");
    node.sh("--connector mail=admin", "true")
        .fails(125, "your ceiling doesn't allow the connector mail");
}

#[test]
fn a_hand_off_gets_no_more_than_its_parent_and_is_bounded_in_number_and_depth() {
    let node = Node::new().with_scripted_agent().with_env("CI", "true");
    node.write("unshared", "");
    let hand_off = |task: &str| call("hand_off", json!({"agent": "helper", "task": task}));
    node.sh("--hand-off helper", "true")
        .fails(125, "needs the provider openai");
    let options = "--hand-off helper --provider openai --allow a.test";
    let look = hand_off("ls | wc -l; getent hosts a.test b.test | wc -l");
    let ran = node
        .sh(
            options,
            &[hand_off("Deploy it"), look, hand_off("echo ran").repeat(8)].concat(),
        )
        .ok();
    let refused = "True agentnode: refused to hand a task to helper, as";
    let ran_out = format!(
        "{}{refused} the turn's policy doesn't allow it\n",
        "False ran\n".repeat(7)
    );
    assert_eq!(
        ran,
        format!("{refused} it needs a yes, and got none\nFalse 0\n1\n{ran_out}")
    );

    node.write("again", &hand_off("bash /tmp/again"));
    let ran = node
        .sh(
            &format!("{options} --file again:/tmp/again"),
            "bash /tmp/again",
        )
        .ok();
    assert!(
        ran.starts_with("False False False True agentnode: refused"),
        "{ran}"
    );
    node.assert_nothing_left();
}

#[test]
fn a_hand_off_shares_its_parents_clock_and_denials_and_an_own_agent_can_be_triggered() {
    let (node, (_site, ask, fetch)) = (
        Node::new().with_scripted_agent(),
        crate::approvals::asked_about(),
    );
    let hand_off = call(
        "hand_off",
        json!({"agent": "helper", "task": format!("{fetch} || ls /absent")}),
    );
    let turn = node.start(
        &format!("{ask} --hand-off helper --provider openai --timeout 10s"),
        &format!("echo; {hand_off} {fetch}; true"),
    );
    let id = next_question(&node);
    std::thread::sleep(std::time::Duration::from_secs(10));
    node.agentnode(&format!("approvals deny {id}")).ok();
    assert!(finish(turn).ok().starts_with("True ls: cannot access"));
    node.host("$AGENTNODE trigger add own --cron @daily --agent helper --prompt true; $AGENTNODE trigger run own");
}
