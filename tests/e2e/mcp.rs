//! MCP servers as packages, and `mcp serve` before the official client.

use serde_json::{Value, json};

use crate::harness::packages::{Site, downloaded};
use crate::harness::{Node, Ran};

/// Prints the names of the tools, and then the result of each call.
const CLIENT: &str = "
import asyncio, json, os, sys
from mcp import ClientSession, StdioServerParameters, stdio_client
async def main():
    server = StdioServerParameters(command=os.environ['AGENTNODE'], args=sys.argv[1].split(), env=dict(os.environ))
    async with stdio_client(server) as streams, ClientSession(*streams) as session:
        await session.initialize()
        seen = [[tool.name for tool in (await session.list_tools()).tools]]
        for name, arguments in json.loads(sys.argv[2]):
            seen.append((await session.call_tool(name, arguments)).model_dump(mode='json', by_alias=True))
    print(json.dumps(seen))
asyncio.run(main())";

const TOY_SERVER: &str = r#"
import json, socket, sys
def say(**message): print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)
def main():
    calls = 0
    for request in map(json.loads, sys.stdin):
        if "method" not in request or "id" not in request: continue
        print("not JSON"); say(method="notifications/message"); say(id=request["id"], method="roots/list")
        result = {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in ("count", "get_error", "get_host")]}
        if request["method"] == "tools/call":
            calls += 1
            name, text = request["params"]["name"], f"{calls} {sys.argv[1:]}"
            if name == "get_host":
                try: text = socket.gethostbyname(request["params"]["arguments"]["host"])[:4]
                except OSError: text = "unknown"
            result = {"content": [{"type": "text", "text": text}], "isError": name == "get_error"}
        say(id=request["id"], result=result)
"#;

fn through_client(node: &Node, words: &str, calls: Value) -> Value {
    let python = downloaded("clients/bin/python");
    Ran::of(
        node.program(python.to_str().unwrap())
            .args(["-c", CLIENT, words, &calls.to_string()]),
    )
    .json()
}

fn server(package: &str, version: &str, more: &str) -> String {
    format!(
        "runtime: mcp\nmcp_server: {{install: {{manager: pypi, package: {package}, version: '{version}'}}, {more}}}"
    )
}

fn text(result: &Value) -> &str {
    result["content"][0]["text"].as_str().unwrap()
}

#[test]
fn the_real_time_server_answers_the_official_client() {
    let (index, mut version) = (Site::start(), String::new());
    for wheel in std::fs::read_dir(downloaded("wheels")).unwrap().flatten() {
        let name = wheel.file_name().into_string().unwrap();
        if let Some(rest) = name.strip_prefix("mcp_server_time-") {
            version = rest.split('-').next().unwrap().into();
        }
        index.add_wheel((name, std::fs::read(wheel.path()).unwrap()));
    }
    let node = index.as_index_of(Node::new());
    node.install(
        "time",
        &server(
            "mcp-server-time",
            &version,
            "command: [uvx, mcp-server-time, --local-timezone, UTC]",
        ),
        "",
    );
    let arguments =
        json!({"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"});
    let seen = through_client(
        &node,
        "mcp serve time",
        json!([["convert_time", arguments], ["convert_time", {}]]),
    );
    assert_eq!(seen[0], json!(["get_current_time", "convert_time"]));
    assert!(
        text(&seen[1]).contains("+9.0h") && seen[2]["isError"] == true,
        "{seen}"
    );
    node.assert_nothing_left();
}

#[test]
fn a_server_is_pinned_sealed_and_behind_the_gate_for_every_client() {
    let index = Site::start();
    let node = index.as_index_of(Node::new());
    index.add_wheel(node.wheel("toyserver", "1.0", TOY_SERVER));
    node.write_package(
        "loose",
        "runtime: mcp\nmcp_server: {command: [uvx, toyserver]}",
        "",
    );
    node.agentnode("install ./loose --trust verified")
        .fails(1, "must be pinned");
    node.install(
        "vole",
        &server(
            "toyserver",
            "1.0",
            "command: [uvx, toyserver==1.0, -x], allowed_domains: [a.test]",
        ),
        "",
    );
    node.install("adder", "", "def run(a, b): return {'sum': a + b}");
    assert_eq!(text(&node.result("vole", "{}")), "1 ['-x']");
    node.call("vole:get_error", "{}").fails(1, "1 ['-x']");
    let address_of =
        |host| text(&node.result("vole:get_host", &json!({ "host": host }).to_string())).to_owned();
    assert_eq!(
        [address_of("a.test"), address_of("b.test")],
        ["127.", "unknown"]
    );
    assert_eq!(
        node.agentnode("mcp doctor vole --json").json()["ready"],
        true
    );
    assert_eq!(node.agentnode("mcp doctor adder").status, 1);

    let calls = json!([["vole__count", {}], ["vole__count", {"a": ["/etc/passwd"]}], ["vole__count", {}], ["adder", {"a": 1, "b": 2}]]);
    let seen = through_client(&node, "serve", calls);
    assert_eq!(
        seen[0],
        json!(["vole__count", "vole__get_error", "vole__get_host", "adder"])
    );
    assert_eq!([text(&seen[1]), text(&seen[3])], ["1 ['-x']", "2 ['-x']"]);
    assert!(
        seen[2]["isError"] == true && text(&seen[2]).contains("absolute path"),
        "{seen}"
    );
    assert_eq!(seen[4]["structuredContent"], json!({"sum": 3}));
    node.agentnode("config set permissions.network deny").ok();
    node.call("vole", "{}").fails(1, "vole is denied");
    node.assert_nothing_left();
}

#[test]
fn a_server_that_takes_no_greeting_answers_a_client_that_gives_none() {
    let code = r#"
import json, sys
def say(**message): print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)
def main():
    for request in map(json.loads, sys.stdin):
        version = request["params"].get("_meta", {}).get("io.modelcontextprotocol/protocolVersion")
        if version != "2026-07-28":
            say(id=request["id"], error={"code": -32022, "message": "no", "data": {"supported": ["2026-07-28"]}})
            continue
        tools = [{"name": "get_version", "inputSchema": {"type": "object"}}]
        results = {"server/discover": {}, "tools/list": {"tools": tools}, "tools/call": {"content": [{"type": "text", "text": version}]}}
        say(id=request["id"], result={"resultType": "complete", **results[request["method"]]})
"#;
    let index = Site::start();
    let node = index.as_index_of(Node::new());
    index.add_wheel(node.wheel("toy", "1.0", code));
    node.install("toy", &server("toy", "1.0", "command: [uvx, toy]"), "");
    let client = "
import asyncio, os
from mcp import Client, StdioServerParameters, stdio_client
async def main():
    server = StdioServerParameters(command=os.environ['AGENTNODE'], args=['mcp', 'serve', 'toy'], env=dict(os.environ))
    async with Client(stdio_client(server), mode='auto') as client:
        [tool] = (await client.list_tools()).tools
        print(client.protocol_version, (await client.call_tool(tool.name, {})).content[0].text)
asyncio.run(main())";
    let python = downloaded("clients/bin/python");
    let said = Ran::of(node.program(python.to_str().unwrap()).args(["-c", client]));
    assert_eq!(said.ok(), "2026-07-28 2026-07-28\n");
}
