//! Remote MCP servers as connectors, in the stateless version of the protocol and in the older ones.

use serde_json::json;

use crate::connectors::call;
use crate::harness::Node;
use crate::harness::packages::downloaded;
use crate::harness::provider::{Provider, last_request};
use crate::harness::server::Server;

const TOKEN: &str = "mcp-canary-61b7d0e4";
/// The virtual environment that has a server of each version.
const SERVERS: [(&str, &str); 2] = [("clients", "2026-07-28"), ("clouds", "2025-11-25")];

fn with_tracker(packages: &str) -> (Node, Server, String) {
    let node = Node::new()
        .with_env("TRACKER_TOKEN", TOKEN)
        .with_repository(&[("a", "")]);
    let server = node.serve(packages, "remote_mcp.py", &[TOKEN, "../requests"]);
    let added = node.agentnode(&format!(
        "mcp add Tracker {} --token-env TRACKER_TOKEN",
        server.greeting
    ));
    (node, server, added.ok())
}

#[test]
fn real_agents_call_a_remote_server_of_either_version_and_never_hold_its_token() {
    for (packages, version) in SERVERS {
        let (node, _server, added) = with_tracker(packages);
        assert_eq!(
            added,
            format!(
                "added tracker: MCP {version}, 2 tools\n  reads  find_ticket\n  writes close_ticket\n"
            )
        );
        let tool = "mcp__agentnode__tracker__find_ticket";
        let provider = Provider::with(&["--tool", tool, "--run", r#"{"number": 7}"#]);
        let node = node.with_provider(&provider.url);
        let ran = node.agentnode("run -vv --agent claude --connector tracker go");
        let told = last_request(&provider);
        assert!(
            told.contains("ticket 7 was opened by *******************"),
            "{ran:?} {told}"
        );

        let requests = node.read("../requests").unwrap();
        assert!(
            requests.contains(TOKEN)
                && requests.contains(&format!(r#""mcp-protocol-version": "{version}""#))
        );
        // A server that keeps sessions is told of the end of both.
        assert_eq!(
            requests.matches("DELETE").count(),
            if packages == "clouds" { 2 } else { 0 }
        );
        let stored =
            node.host("find $AGENTNODE_CONFIG -type f -exec cat {} + | tr -cd '[:print:]'");
        assert!(stored.contains("call tracker:find_ticket"));
        assert!(
            [told, stored, ran.stderr]
                .iter()
                .all(|place| !place.contains(TOKEN))
        );
    }
}

#[test]
fn an_agents_client_of_either_version_reaches_a_server_of_either() {
    let code = r#"
import asyncio, os, sys
from mcp import Client
async def main():
    async with Client(os.environ["AGENTNODE_MCP_URL"], mode=sys.argv[1]) as client:
        tools = await client.list_tools()
        result = await client.call_tool("tracker__close_ticket", {"number": 7})
        print(client.protocol_version, len(tools.tools), result.structured_content["result"])
asyncio.run(main())
"#;
    for (packages, _) in SERVERS {
        let (node, _server, _) = with_tracker(packages);
        node.host(&format!(
            "cp -r {} ../mcp; rm -r ../mcp/grpc",
            downloaded("protocols").display()
        ));
        node.write("../mcp/client.py", code);
        for (mode, version) in [("auto", "2026-07-28"), ("legacy", "2025-11-25")] {
            let options = "--connector tracker=admin --workspace ../mcp";
            let said = node
                .sh(options, &format!("python3 -B client.py {mode}"))
                .ok();
            assert_eq!(said, format!("{version} 2 closed 7\n"));
        }
    }
}

#[test]
fn levels_the_ceiling_and_denials_hold_for_a_remote_server() {
    let (node, server, _) = with_tracker("clients");
    // Nobody is waited for there.
    let node = node.with_env("CI", "1");
    let (find, close) = ["find", "close"]
        .map(|verb| call(&format!("tracker__{verb}_ticket"), json!({"number": 7})))
        .into();
    let said = node
        .sh(
            "--connector tracker",
            &format!("{find} {close} env | grep -c mcp-canary; true"),
        )
        .ok();
    let lines: Vec<_> = said.lines().collect();
    assert!(
        lines[0].starts_with("False ticket 7")
            && lines[1].starts_with("True agentnode: refused")
            && lines[2] == "0",
        "{said}"
    );
    assert!(
        node.sh("--connector tracker=write", &close)
            .ok()
            .contains("it needs a yes")
    );
    assert!(!node.read("../requests").unwrap().contains("close_ticket"));
    assert_eq!(
        node.sh("--connector tracker=admin", &close).ok(),
        "False closed 7\n"
    );
    // What it answered is both private and a stranger's, so nothing more goes out unasked.
    assert!(
        node.sh("--connector tracker=admin", &format!("{find} {close}"))
            .ok()
            .contains("it needs a yes")
    );

    let port = server
        .greeting
        .trim_end_matches("/mcp")
        .rsplit(':')
        .next()
        .unwrap();
    node.sh(
        &format!("--connector tracker --deny localhost:{port}"),
        "true",
    )
    .fails(125, "the policy denies it");
    for (ceiling, status) in [
        ("network.allow = ['a.test']".to_owned(), 125),
        ("connectors = {other = 'admin'}".to_owned(), 125),
        (format!("network.allow = ['localhost:{port}']"), 0),
    ] {
        node.write("../state/policy.toml", &ceiling);
        node.sh("--connector tracker", "true")
            .fails(status, if status == 0 { "" } else { "ceiling" });
    }
}

#[test]
fn a_trusted_server_takes_many_calls_unasked_and_its_token_cannot_be_passed_in() {
    let (node, server, _) = with_tracker("clients");
    let node = node
        .with_env("CI", "1")
        .with_env("COPY", format!("Bearer {TOKEN}"));
    let calls = call("tracker__find_ticket", json!({"number": 7})).repeat(15);
    let answered = |options: &str| {
        let ran = node.sh(
            &format!("--connector tracker --workspace . {options}"),
            &calls,
        );
        (
            ran.stdout.matches("False ticket 7").count(),
            ran.stderr.contains("--trusted"),
        )
    };
    assert_eq!(answered(""), (1, true));
    let url = &server.greeting;
    node.agentnode(&format!(
        "mcp add tracker {url} --token-env TRACKER_TOKEN --trusted"
    ))
    .ok();
    assert!(node.agentnode("mcp list").ok().ends_with("trusted\n"));
    assert_eq!(answered(""), (15, false));
    // Content from anywhere else still counts.
    node.write("../fetching.toml", "model.url_inputs = true");
    assert_eq!(answered("--policy ../fetching.toml"), (0, true));

    for variable in ["TRACKER_TOKEN", "COPY"] {
        node.sh(&format!("--connector tracker --env {variable}"), "true")
            .fails(125, "would put the token of tracker");
    }
    node.sh("--connector tracker --env CI", "true").ok();
}

#[test]
fn a_server_that_cannot_be_used_is_refused_with_its_cause_and_is_not_stored() {
    let (node, server, _) = with_tracker("clients");
    let url = server.greeting.clone();
    let node = node.with_env("OLD_TOKEN", "an-older-token");
    for (words, cause) in [
        (url.clone(), "other wants a token"),
        (
            format!("{url} --token-env OLD_TOKEN"),
            "rejected the token from OLD_TOKEN",
        ),
        (
            format!("{url} --token-env UNSET"),
            "agentnode auth set unset",
        ),
        (
            format!("{url} --token-env {TOKEN}"),
            "never the token itself",
        ),
        (format!("{url}/else --token-env TRACKER_TOKEN"), "404"),
        ("http://a.test/mcp".into(), "unencrypted"),
    ] {
        let ran = node.agentnode(&format!("mcp add other {words}"));
        assert!(
            ran.status != 0 && ran.stderr.contains(cause) && !ran.stderr.contains(TOKEN),
            "{ran:?}"
        );
    }
    node.agentnode(&format!(
        "mcp add keyed {url} --token-env TRACKER_TOKEN --header X-Api-Key"
    ))
    .ok();
    node.agentnode("mcp remove keyed").ok();
    let listed = node.agentnode("mcp list --json").json();
    let origin = url.trim_end_matches("/mcp");
    assert_eq!(
        listed,
        json!([{"name": "tracker", "origin": origin, "token_env": "TRACKER_TOKEN", "trusted": false}])
    );
    drop(server);
    node.sh("--connector tracker", "true")
        .fails(125, "the MCP server tracker failed");
}
