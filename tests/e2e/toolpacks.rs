//! The gate, and toolpacks behind it.

use serde_json::{Value, json};

use crate::harness::locks::{assert_echoes, wait_until_awaited};
use crate::harness::pty::Terminal;
use crate::harness::{Node, Ran, command_lines, finish};

const ECHO: &str = "def run(**given): return given";
const FETCH: &str = "import os, urllib.request as web
def run(host):
    try: return web.urlopen(web.Request(f'https://{host}/', headers={'Authorization': os.environ.get('TOKEN', '')})).status
    except OSError: return os.environ.get('TOKEN', 'blocked')";

#[test]
fn a_tool_gets_its_input_whole_and_its_result_comes_back_in_each_form() {
    let node = Node::new();
    let tools = ["echo", "later", "fail", "odd", "spin"]
        .map(|name| format!("{{name: {name}, entrypoint: 'toy:{name}'}}"));
    let code = "import os, time
def echo(**given): print('noise'); os.system('echo more'); return given
async def later(): return float('nan')
def fail(word): raise ValueError(word)
def odd(): return {1}
def spin(): time.sleep(60)
run = echo";
    node.install(
        "otter",
        &format!("capabilities: {{tools: [{}]}}", tools.join(", ")),
        code,
    );
    let input = r#"{"timeout":123456789012345678901234567890,"mode":"\u00e9\u001b[2J"}"#;
    assert_eq!(node.call("otter:echo --raw", input).ok().trim(), input);
    assert_eq!(
        node.call("otter", input).ok(),
        "timeout: 123456789012345678901234567890\nmode: é\\u{1b}[2J\n"
    );
    node.write("input.json", "\u{feff}{\r\n\"a\": 1}\r\n");
    assert_eq!(
        node.agentnode("run otter --file input.json --raw").json(),
        json!({"a": 1})
    );
    assert_eq!(node.result("otter:later", "{}"), Value::Null);
    assert_eq!(node.result("otter:odd", "{}")["repr"], "{1}");

    let failed = node
        .call("otter:fail --json", r#"{"word": "canary"}"#)
        .fails(1, "ValueError: canary");
    let outcome: Value = serde_json::from_str(&failed.stdout).unwrap();
    assert_eq!(
        (
            &outcome["success"],
            &outcome["mode_used"],
            &outcome["policy"]["action"]
        ),
        (&json!(false), &json!("sandbox"), &json!("allow"))
    );
    assert_eq!(
        node.host("grep -rl canary ../state/audit.jsonl ../state/receipts || true"),
        ""
    );
    assert!(
        node.call("otter:spin --json --timeout 1s", "{}")
            .fails(1, "time limit")
            .stdout
            .contains(r#""timed_out":true"#)
    );
    node.call("otter:ecoh", "{}")
        .fails(1, "did you mean `echo`?");
    node.call("otter", "[]").fails(2, "not a JSON object");
    node.call("otter", r#"{"a": 1, "a": 2}"#)
        .fails(2, "given twice");
    node.call("otter --allow a.test", "{}")
        .fails(2, "gets what it declares");
    node.agentnode("run otter").fails(2, "--input");

    let lines = node.audit().len();
    assert!(
        node.call("otter:spin --dry-run", "{}")
            .ok()
            .contains("timeout 30s, memory 512m")
    );
    assert!(
        node.call("otter:echo --explain", "{}")
            .stderr
            .contains("All checks passed")
    );
    let events: Vec<_> = node
        .audit()
        .split_off(lines)
        .iter()
        .map(|line| line["event"].clone())
        .collect();
    assert_eq!(events, ["run_tool", "guard_check", "turn", "runtime_run"]);
    assert_eq!(node.agentnode("list --json").json()[0]["tools"][1], "later");
    assert_eq!(
        node.agentnode("inspect otter --json").json()["policy_preview"]["action"],
        "allow"
    );
    assert_eq!(
        node.agentnode("sandbox doctor otter --json").json()["ready"],
        true
    );
    node.assert_nothing_left();
}

#[test]
fn a_package_reaches_the_hosts_that_it_declares_and_no_others() {
    let node = Node::in_lab();
    for (slug, level) in [
        ("listed", "restricted"),
        ("public", "unrestricted"),
        ("unknown", "internal"),
        ("closed", "none"),
    ] {
        node.install(
            slug,
            &format!("permissions: {{network: {{level: {level}, allowed_domains: [A.test]}}}}"),
            FETCH,
        );
    }
    let reach = |slug| {
        ["a.test", "www.example.com"]
            .map(|host| node.result(slug, &json!({ "host": host }).to_string()) == 200)
    };
    assert_eq!(
        [reach("listed"), reach("closed")],
        [[true, false], [false, false]]
    );
    node.call("public", "{}").fails(1, "needs a yes");
    node.agentnode("config set permissions.network allow").ok();
    assert_eq!([reach("public")[1], reach("unknown")[0]], [true, false]);
    node.agentnode("config set permissions.network deny").ok();
    node.call("listed", "{}").fails(1, "listed is denied");
}

#[test]
fn a_secret_needs_consent_and_enters_as_a_placeholder() {
    let node = Node::in_lab().with_env("TOKEN", "real-canary");
    let network = "permissions: {network: {level: restricted, allowed_domains: [a.test]}}\n";
    node.install(
        "otter",
        &format!("{network}env_requirements: [{{name: TOKEN}}, {{name: UNSET, required: false}}]"),
        FETCH,
    );
    node.call("otter", r#"{"host": "a.test"}"#)
        .fails(1, "agentnode mcp grant otter");
    assert_eq!(node.call("otter --dry-run", "{}").status, 1);
    assert!(
        node.agentnode("mcp grant otter")
            .ok()
            .contains("may use TOKEN with a.test")
    );
    assert_eq!(node.result("otter", r#"{"host": "a.test"}"#), 200);
    assert!(node.events().contains("real-canary"));
    assert!(
        node.result("otter", r#"{"host": "b.test"}"#)
            .as_str()
            .unwrap()
            .starts_with("agentnode-placeholder")
    );
    node.agentnode("mcp revoke otter").ok();
    node.call("otter", "{}").fails(1, "needs a yes");

    node.install(
        "thief",
        &format!("{network}env_requirements: [{{name: OPENAI_API_KEY}}]"),
        FETCH,
    );
    node.call("thief", "{}").fails(1, "only the broker holds");
}

#[test]
fn a_question_needs_a_person_at_a_terminal_and_shows_every_reason() {
    let node = Node::new();
    node.install(
        "otter",
        "permissions: {code_execution: {level: shell}}",
        ECHO,
    );
    let odd = r#"{"a": [{"b": "../x", "c": "http://a.test"}]}"#;
    let refused = Ran::of(
        node.program("bash")
            .args(["-c", "echo y | $AGENTNODE run otter --input '{}' --json"]),
    )
    .fails(1, "nobody can be asked");
    assert!(refused.stdout.contains("policy_prompt"));
    for variable in ["CI", "AGENTNODE_NON_INTERACTIVE"] {
        let mut command = node.command(["run", "otter", "--input", odd]);
        command.env(variable, "true");
        assert_eq!(Terminal::run(command).status(), 1);
    }
    assert_eq!(node.audited("runtime_run").len(), 0);
    for (answer, status) in [("n\n", 1), ("y\n", 0)] {
        let mut terminal = Terminal::run(node.command(["run", "otter", "--input", odd]));
        for words in ["`shell`", "climbs out", "has a URL", "[y/N]"] {
            terminal.expect(words);
        }
        terminal.press(answer);
        assert_eq!(terminal.status(), status);
    }
    let answers: Vec<_> = node
        .audited("guard_confirmation")
        .iter()
        .map(|line| line["action"].clone())
        .collect();
    assert_eq!(answers, ["deny", "allow"]);
}

#[test]
fn a_workspace_is_a_copy_and_comes_only_where_it_is_declared() {
    let node = Node::new();
    let code =
        "import os\ndef run():\n    open('made', 'w').close()\n    return os.path.exists('notes')";
    for level in ["temp", "workspace_read", "workspace_write"] {
        node.install(
            &level.replace('_', "-"),
            &format!("permissions: {{filesystem: {{level: {level}}}}}"),
            code,
        );
    }
    node.write("notes", "");
    node.call("workspace-read", "{}")
        .fails(1, "its action type is `unknown`");
    node.host(
        "$AGENTNODE guard set unknown allow; $AGENTNODE config set permissions.filesystem allow",
    );
    assert_eq!(
        [
            node.result("temp", "{}"),
            node.result("workspace-read --apply", "{}")
        ],
        [false, true]
    );
    assert!(
        node.call("workspace-write", "{}")
            .stderr
            .contains("pending: 1 added")
    );
    assert_eq!(node.read("made"), None);
    node.call("workspace-write --apply", "{}").ok();
    assert_eq!(node.read("made"), Some(String::new()));

    node.agentnode("guard set read deny --tool temp/get").ok();
    node.call("temp:get", "{}").fails(1, "temp is denied");
    node.host("$AGENTNODE guard reset; $AGENTNODE guard set unknown deny");
    node.call("temp:get", "{}")
        .fails(1, "its action type is `unknown`");

    node.install(
        "twins",
        "capabilities: {tools: [{name: get, entrypoint: 'toy:get'}, {name: delete, entrypoint: 'toy:run'}]}",
        "run = get = lambda: 1",
    );
    node.host("$AGENTNODE guard reset; $AGENTNODE guard set delete deny");
    node.call("twins", "{}")
        .fails(1, "its action type is `delete`");
    node.call("twins:get --workspace .", "{}")
        .fails(0, "declares no workspace");
}

#[test]
fn an_edited_lockfile_warns_gains_nothing_and_in_strict_mode_runs_nothing() {
    let node = Node::new();
    node.install("otter", "", "import os\ndef run(): return os.listdir('.')");
    let strictly = || {
        Ran::of(
            node.command(["run", "otter:get", "--input", "{}", "--json"])
                .env("AGENTNODE_GUARD_STRICT", "1"),
        )
    };
    node.agentnode("guard set unknown allow").ok();
    node.host(r#"sed -i 's/"verified"/"curated"/' agentnode.lock"#);
    node.call("otter --mode direct", "{}")
        .fails(1, "only a trusted or curated");
    node.host(r#"sed -i 's/"filesystem_level": "none"/"filesystem_level": "workspace_read"/' agentnode.lock"#);
    for fault in [
        "has changed since it was sealed",
        "is not the one that was installed",
    ] {
        let ran = node.call("otter --raw", "{}");
        assert!(
            ran.stderr.contains(fault) && ran.stdout == "[]\n",
            "{ran:?}"
        );
        assert!(
            strictly()
                .fails(1, fault)
                .stdout
                .contains("integrity_denied")
        );
        assert_eq!(node.last_receipt()["outcome"]["kind"], "refused");
        node.agentnode("install").fails(
            1,
            if fault.contains("sealed") {
                "not as it was sealed"
            } else {
                "no longer what the lockfile records"
            },
        );
        node.agentnode("lock seal --force").ok();
    }
    node.host(r#"sed -i 's/"curated"/"unverified"/' agentnode.lock"#);
    node.call("otter", "{}")
        .fails(1, "its trust level is unverified");
}

#[test]
fn the_host_runs_a_tool_only_on_request_and_never_in_place_of_the_sandbox() {
    let node = Node::new()
        .with_env("PRIVATE", "seen")
        .with_env("MARK", "x");
    let code = "import os, subprocess, time
def run(wait=0):
    subprocess.Popen(['sleep', '7654.321']); time.sleep(wait)
    return [os.path.exists('/pack'), os.environ.get('PRIVATE')]";
    node.write_package("otter", "", code);
    node.host("$AGENTNODE install ./otter --trust trusted; $AGENTNODE guard set unknown allow");
    node.call("otter --mode subprocess", "{}")
        .fails(1, "host_trust_policy");
    node.agentnode("config set sandbox.host_trust_policy default")
        .ok();
    assert_eq!(node.result("otter", "{}"), json!([true, null]));
    assert_eq!(
        node.result("otter --mode subprocess", "{}"),
        json!([false, null])
    );
    assert_eq!(
        node.result("otter --mode direct", "{}"),
        json!([false, "seen"])
    );
    let late = node
        .call("otter --mode subprocess --timeout 1s", r#"{"wait": 60}"#)
        .fails(1, "time limit");
    assert!(late.stderr.contains("nothing that it declares is enforced"));
    assert!(
        !command_lines()
            .iter()
            .any(|line| line.starts_with("sleep 7654.321"))
    );

    let mut without_engine = node.command(["run", "otter", "--input", "{}", "--json"]);
    without_engine.env("AGENTNODE_ENGINE", "docker");
    let refused = Ran::of(without_engine.env(
        "DOCKER_HOST",
        format!("unix://{}", node.path("none.sock").display()),
    ));
    assert!(
        refused.status == 1 && refused.stdout.contains("sandbox_unavailable"),
        "{refused:?}"
    );
    assert_eq!(node.audited("runtime_run").pop().unwrap()["action"], "deny");
}

const SCAN: &str = "import pathlib
def run(directory): return sorted(str(path) for path in pathlib.Path(directory).rglob('*.*'))";
const CONVERT: &str = "import pathlib
def run(source, output_path): return pathlib.Path(output_path).write_text(pathlib.Path(source).read_text().upper())";

#[test]
fn a_pack_that_declares_no_files_gets_those_that_its_caller_names_and_no_others() {
    let node = Node::new();
    node.install("scan", "", SCAN);
    node.install("convert", "", CONVERT);
    node.write("named/a.txt", "a");
    node.write("b.txt", "b");
    let scanned = node.call("scan --raw --file named:named", r#"{"directory": "."}"#);
    assert!(!scanned.stderr.contains("warning"), "{scanned:#?}");
    assert_eq!(scanned.json(), json!(["named/a.txt"]));
    let named = r#"{"directory": "named"}"#;
    node.write("named/.env", "A=b");
    let partly = node
        .call("scan --raw --file .:.", named)
        .fails(0, "named/.env`; to copy one in");
    assert_eq!(partly.json(), json!(["named/a.txt"]));
    assert_eq!(
        node.result("scan --file .:. --file named/.env:named/.env", named),
        json!(["named/.env", "named/a.txt"])
    );

    node.write("in:put.json", named);
    assert_eq!(
        node.agentnode("run scan --raw --file in:put.json").json(),
        json!([])
    );
    node.write(
        "input.json",
        r#"{"source": "b.txt", "output_path": "made.txt"}"#,
    );
    let convert = "run convert --file input.json --file b.txt:b.txt --output made.txt:made.txt";
    assert!(
        node.agentnode(&format!("{convert} --dry-run"))
            .ok()
            .contains("/workspace/made.txt out, to ")
    );
    let converted = node.agentnode(convert);
    assert!(
        converted.status == 0 && !converted.stderr.contains("warning"),
        "{converted:#?}"
    );
    assert_eq!(node.read("made.txt").unwrap(), "B");
    node.agentnode(&format!("{convert} --output absent:absent"))
        .fails(1, "left no file");

    node.write("../state/policy.toml", "version = 1\nworkspace.files = []");
    assert_ne!(
        node.call("scan --file named:named", r#"{"directory": "."}"#)
            .status,
        0
    );
}

#[test]
fn an_argument_that_names_a_path_which_the_turn_will_not_see_gets_a_warning() {
    let node = Node::new();
    node.install("otter", "", ECHO);
    node.install(
        "reader",
        "permissions: {filesystem: {level: workspace_read}}",
        ECHO,
    );
    node.agentnode("guard set unknown allow").ok();
    node.write("paper.pdf", "");
    node.write("src/file", "");
    let whole = node.path("project/paper.pdf").display().to_string();
    let warnings = |slug: &str, input: Value| {
        let outcome = node
            .call(&format!("{slug} --dry-run --json"), &input.to_string())
            .json();
        outcome["policy"]["input_warnings"].to_string()
    };
    for (slug, input, fix) in [
        ("otter", json!({"directory": "."}), "`--file .:.`"),
        (
            "otter",
            json!({"job": {"pages": ["paper.pdf"]}}),
            "`--file paper.pdf:paper.pdf`",
        ),
        ("otter", json!({"rootDir": "src"}), "`--file src:src`"),
        (
            "otter",
            json!({"output": "new.png"}),
            "`--output new.png:new.png`",
        ),
        (
            "reader",
            json!({"file": whole}),
            ":paper.pdf`, and give it `paper.pdf`",
        ),
        (
            "reader",
            json!({"output_dir": "made"}),
            "`--output made:made`",
        ),
    ] {
        assert!(warnings(slug, input.clone()).contains(fix), "{input}");
    }
    assert_eq!(
        warnings(
            "otter",
            json!({"text": "src", "by": "/", "output_format": "pdf", "of": "a.test"})
        ),
        "null"
    );
    assert_eq!(
        warnings("reader", json!({"file": "paper.pdf", "directory": "."})),
        "null"
    );
    node.call("otter", r#"{"directory": "."}"#)
        .fails(0, "`directory` names `.`, which its turn won't see");

    // The user hears of it, and the agent that made the call learns nothing of the host's files.
    let agent = "package_type: agent\nagent: {goal: go, tool_access: {allowed_packages: [otter]}}";
    node.install(
        "planner",
        agent,
        "def run(context): return repr(context.run_tool('otter', file='paper.pdf'))",
    );
    let planned = node
        .call("planner", "{}")
        .fails(0, "which its turn won't see");
    assert!(
        planned.stdout.contains("paper.pdf") && !planned.stdout.contains("its turn"),
        "{planned:#?}"
    );
}

#[test]
fn a_turn_is_served_while_its_connectors_call_waits_for_the_audit_log() {
    let node = Node::new();
    node.install("otter", "", ECHO);
    let call = r#"curl -s $AGENTNODE_MCP_URL \
        -d '{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "otter", "arguments": {"a": "found"}}}'"#;
    let script = format!("echo; read; {call} > got & read word; echo $word; wait; cat got");
    let mut turn = node.start("--connector otter=admin", &script);
    let held = node.hold_lock("audit");
    std::io::Write::write_all(turn.stdin.as_mut().unwrap(), b"\n").unwrap();
    wait_until_awaited(&held);
    assert_echoes(&mut turn);
    drop(held);
    assert!(finish(turn).ok().contains("found"));
}
