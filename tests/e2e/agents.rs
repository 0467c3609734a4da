//! Real agents and real clients, through the broker.

use std::io::{Read, Write};
use std::net::TcpListener;

use crate::harness::provider::{KEY_PARTS, Provider, key};
use crate::harness::pty::Terminal;
use crate::harness::{Node, Ran, command_lines, finish};

const BROKEN: &str = "def add(a, b):\n    return a - b\n";
const FIX: &str = "sed -i 's/a - b/a + b/' calc.py && python3 -B -c 'import calc; assert calc.add(2, 3) == 5' && git commit -qam fix && touch committed";

fn edits_a_repository(agent: &str, route: &str) {
    let provider = Provider::running(FIX);
    let node = Node::new()
        .with_provider(&provider.url)
        .with_repository(&[("calc.py", BROKEN)]);
    let said = Ran::of(&mut node.command(["run", "--agent", agent, "fix the failing test"])).ok();
    assert!(said.contains("MOCK_DONE"), "{said}");
    assert_eq!(
        node.host("git status --porcelain --ignored; git log --oneline | wc -l"),
        "1\n"
    );

    let requests = provider.requests();
    assert!(
        requests.iter().all(|request| request["status"] == 200
            && request["path"].as_str().unwrap().starts_with(route))
    );
    assert!(
        requests[0]["body"]
            .to_string()
            .contains("fix the failing test")
    );
    assert!(
        !requests[0]["body"]["tools"]
            .to_string()
            .to_lowercase()
            .replace('_', "")
            .contains("\"websearch")
    );
    let receipt = node.last_receipt();
    assert!(
        receipt["model"]["calls"] == requests.len()
            && receipt["model"]["output_tokens"] == 20 * requests.len(),
        "{receipt}"
    );
    assert!(
        !node
            .host("cat $AGENTNODE_CONFIG/audit.jsonl $AGENTNODE_CONFIG/receipts/*")
            .contains("failing test")
    );

    assert!(
        node.agentnode("diff")
            .ok()
            .contains("-    return a - b\n+    return a + b\n")
    );
    node.agentnode("apply").ok();
    assert_eq!(
        node.host("git status --porcelain"),
        " M calc.py\n?? committed\n"
    );
    node.assert_nothing_left();
}

#[test]
fn claude_code_edits_a_repository_and_the_files_wait_for_apply() {
    edits_a_repository("claude", "/v1/messages");
}

#[test]
fn codex_edits_a_repository_and_the_files_wait_for_apply() {
    edits_a_repository("codex", "/v1/responses");
}

#[test]
fn an_agent_with_no_prompt_is_interactive_on_a_terminal() {
    let provider = Provider::running("touch made");
    let node = Node::new()
        .with_provider(&provider.url)
        .with_repository(&[]);
    let mut terminal = Terminal::run(node.command(["run", "--agent", "claude"]));
    terminal.expect("shift+tab");
    terminal.press("\x1a");
    terminal.expect("suspended");
    crate::harness::eventually("it resumes", std::time::Duration::from_secs(30), || {
        terminal
            .screen()
            .split_once("suspended")
            .is_some_and(|(_, after)| after.contains("shift+tab"))
    });
    terminal.press("zebra");
    terminal.expect("zebra");
    terminal.press("\r");
    terminal.expect("MOCK_DONE");
    crate::harness::signal(&terminal.child, rustix::process::Signal::TERM);
    terminal.expect("1 added");
}

#[test]
fn an_untested_agent_says_so_when_it_is_run() {
    let node = Node::new().with_scripted_agent();
    let tested = node.agentnode("run --agent helper true").fails(0, "");
    assert!(!tested.stderr.contains("untested"), "{tested:#?}");
    node.host("echo 'untested = true' >> ../state/agents/helper.toml");
    node.agentnode("run --agent helper true")
        .fails(0, "the agent helper is untested");
}

#[test]
fn the_key_reaches_the_provider_and_nowhere_else() {
    let provider = Provider::running("true");
    let node = Node::new()
        .with_provider(&provider.url)
        .with_env("RUST_LOG", "trace")
        .with_repository(&[("a", "a")]);
    node.write(".env", &format!("ANTHROPIC_API_KEY={}", key()));
    let [first, second] = KEY_PARTS;
    let script = format!(
        r#"for url in $ANTHROPIC_BASE_URL/v1/messages $OPENAI_BASE_URL/chat/completions $OPENAI_BASE_URL/responses; do
            curl -sSf -i -H "authorization: Bearer $OPENAI_API_KEY" -d '{{"stream": true}}' $url >> /tmp/replies || exit
        done
        echo called; read
        search() {{ grep -rlsaF -D skip -f <(printf %s%s $1 $2) /proc/[0-9]*/{{environ,cmdline}} /dev/shm $(ls -d /* | grep -vE '^/(proc|sys|dev)$'); }}
        search agentnode-bro kered-0 | grep -c environ | sed 's/^[1-9].*/the placeholder is found/'
        search {first} {second}; echo searched"#
    );
    let turn = node.start(
        "-vv --provider anthropic --provider openai --workspace .",
        &script,
    );
    let outside = [node.description(), command_lines().join("\n")].concat();
    assert!(node.description().contains("/workspace"));
    let ran = finish(turn);
    assert_eq!(
        ran.stdout, "the placeholder is found\nsearched\n",
        "{ran:#?}"
    );

    node.settle();
    let stored = node.host("find $AGENTNODE_CONFIG -type f -exec cat {} +");
    for (place, expected) in [
        (outside, "/etc/agentnode/guest"),
        (ran.stderr, "model call"),
        (stored, "\"calls\":3"),
    ] {
        assert!(
            place.contains(expected) && !place.contains(&key()),
            "{place}"
        );
    }
    let requests = provider.requests();
    assert!(
        requests.len() == 3
            && requests
                .iter()
                .all(|request| request["headers"].to_string().contains(&key()))
    );
}

#[test]
fn only_granted_providers_and_listed_routes_answer() {
    let provider = Provider::running("true");
    let node = Node::new().with_provider(&provider.url);
    let script = r#"status() { curl -s --path-as-is -o /dev/null -w '%{http_code} ' "$@"; }
        status -d {} $ANTHROPIC_BASE_URL/v1/messages
        status $ANTHROPIC_BASE_URL/v1/files
        status -d {} $ANTHROPIC_BASE_URL/v1/messages/batches
        status $ANTHROPIC_BASE_URL/v1/models/../organizations/api_keys
        status -d {} http://127.0.0.1:29102/v1/responses; echo ${OPENAI_API_KEY:-unset}"#;
    assert_eq!(
        node.sh("--provider anthropic", script).ok(),
        "200 404 404 404 000 unset\n"
    );
    assert_eq!(provider.requests().len(), 1);
}

#[test]
fn a_stream_arrives_as_it_is_sent_with_no_key_and_a_cut_is_an_error() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let node = Node::new().with_provider(&format!("http://{}", listener.local_addr().unwrap()));
    let (client_saw_it, wait) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        let (mut connection, _) = listener.accept().unwrap();
        assert!(connection.read(&mut [0; 4096]).unwrap() > 0);
        let event = format!("data: one\ndata: {}\n\n", key());
        write!(
            connection,
            "HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n{:x}\r\n{event}\r\n",
            event.len()
        )
        .unwrap();
        wait.recv().unwrap()
    });
    let turn = node.start(
        "--provider anthropic",
        "curl -sN -d {} $ANTHROPIC_BASE_URL/v1/messages",
    );
    client_saw_it.send(()).unwrap();
    let ran = finish(turn);
    assert_eq!(ran.stdout, format!("data: {}\n\n", "*".repeat(key().len())));
    assert!(
        [18, 56].contains(&ran.status),
        "curl must report a partial transfer or a reset: {ran:#?}"
    );
}

#[test]
fn a_users_own_agent_outlasts_a_built_in_one_of_its_name() {
    let node = Node::new().with_scripted_agent().with_repository(&[]);
    node.host("cd ../state/agents; cp helper.toml gemini.toml; cp helper.toml Vibe.toml");
    node.write("../policy.toml", "agent = 'vibe'");
    for options in ["--agent gemini", "--policy ../policy.toml"] {
        let ran = node.agentnode(&format!("run {options} whoami"));
        assert!(!ran.stderr.contains("untested"), "{ran:?}");
        assert_eq!(ran.ok(), "agent\n");
    }
}
