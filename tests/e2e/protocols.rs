//! WebSockets, HTTP/2 and gRPC on hosts that have rules or secrets, with real clients and servers.

use crate::harness::Node;
use crate::harness::packages::downloaded;
use crate::harness::server::Server;

/// It starts with a letter that the tests end a message with, so that a mask which waits for more would hang.
const TOKEN: &str = "tok_5d1e77b20c9a";
const MASKED: &str = "Bearer ****************";

/// The turn's policy has the secret, and these rules.
fn lab_with(rules: &str) -> (Node, Server) {
    let node = Node::in_lab().with_env("TOKEN", TOKEN);
    let servers = node.serve(
        "clouds",
        "protocol_servers.py",
        &[node.path("lab").to_str().unwrap()],
    );
    let policy = format!(
        "network.allow = ['a.test', 'a.test:7443', 'a.test:7444', 'a.test:7445']\nnetwork.rule = [{rules}]\nsecrets.TOKEN.hosts = ['a.test']"
    );
    node.write("../policy.toml", &policy);
    (node, servers)
}

fn in_python(node: &Node, packages: &str, code: &str) -> crate::harness::Ran {
    let from = downloaded("protocols");
    node.host(&format!(
        "cd {}; cp -r {packages} \"$OLDPWD\"",
        from.display()
    ));
    node.write("client.py", code);
    node.sh(
        "--policy ../policy.toml --workspace .",
        "timeout 60 python3 -B client.py",
    )
}

#[test]
fn a_websocket_needs_a_rule_that_says_so_and_carries_a_secret_that_it_never_shows() {
    let (node, _servers) = lab_with(
        "{host = 'a.test', paths = ['/live/*'], websocket = true}, {host = 'a.test', methods = ['GET']}",
    );
    let code = r#"
import os
from websockets.sync.client import connect
login = {"Authorization": "Bearer " + os.environ["TOKEN"]}
with connect("wss://a.test:7444/live/feed", additional_headers=login, max_size=None) as socket:
    print(socket.recv())
    for message in ("a short", "é" * 400_000, os.urandom(3_000_000), ""):
        socket.send(message)
        print(socket.recv() == message, socket.ping().wait(10))
    for size in range(10_000, 300_000, 10_000):
        socket.send(bytes(size))
        assert len(socket.recv(20)) == size
print(socket.close_code)
try: connect("wss://a.test:7444/admin", additional_headers=login)
except Exception as error: print(error.response.status_code, error.response.body.decode(), end="")
"#;
    let said = in_python(&node, "websockets", code).ok();
    let refusal = "403 agentnode: blocked a request to a.test: no rule that matches the request has `websocket = true`";
    assert_eq!(
        said,
        format!(
            "you are {MASKED}\n{}1000\n{refusal}\n",
            "True True\n".repeat(4)
        )
    );
    let events = node.events();
    assert!(
        events.contains(&format!("websocket /live/feed Bearer {TOKEN}"))
            && !events.contains("admin"),
        "{events}"
    );
    for (url, status) in [
        ("wss://a.test:7444/live/a", 0),
        ("wss://a.test:7444/admin", 1),
        ("https://a.test/admin", 0),
    ] {
        node.agentnode(&format!("policy explain --policy ../policy.toml {url}"))
            .fails(status, "");
    }
}

#[test]
fn a_host_with_a_secret_and_no_rules_takes_any_websocket() {
    let (node, _servers) = lab_with("");
    let code = r#"
import os
from websockets.sync.client import connect
with connect("wss://a.test:7444/any", additional_headers={"Authorization": "Bearer " + os.environ["TOKEN"]}) as socket:
    print(socket.recv())
"#;
    assert_eq!(
        in_python(&node, "websockets", code).ok(),
        format!("you are {MASKED}\n")
    );
}

#[test]
fn grpc_is_held_to_rules_and_its_streams_trailers_and_errors_carry_through() {
    let (node, _servers) = lab_with(
        "{host = 'a.test', paths = ['/toy.Toy/Whoami', '/toy.Toy/Chat', '/toy.Toy/Fail']}",
    );
    let code = r#"
import os, queue, grpc
channel = grpc.secure_channel("a.test:7443", grpc.ssl_channel_credentials())
login = [("authorization", "Bearer " + os.environ["TOKEN"])]
reply, call = channel.unary_unary("/toy.Toy/Whoami").with_call(b"", metadata=login)
print(reply.decode().strip(), *dict(call.trailing_metadata()).values())
outgoing = queue.Queue()
replies = channel.stream_stream("/toy.Toy/Chat")(iter(outgoing.get, None))
for message in (b"a short", os.urandom(2_000_000), b""):
    outgoing.put(message)
    print(next(replies) == message)
outgoing.put(None)
print(list(replies), replies.code().name)
try: channel.unary_unary("/toy.Toy/Fail")(b"")
except grpc.RpcError as error: print(error.code().name, error.details())
try: next(channel.stream_stream("/toy.Toy/Delete")(iter(outgoing.get, None)))
except grpc.RpcError as error: print(error.code().name, flush=True)
os._exit(0)
"#;
    let said = in_python(&node, "grpc typing_extensions.py", code)
        .fails(0, "a.test")
        .stdout;
    let expected = format!(
        "you are {MASKED} {MASKED}\nTrue\nTrue\nTrue\n[] OK\nNOT_FOUND no such thing\nPERMISSION_DENIED\n"
    );
    assert_eq!(said, expected);
    assert!(node.events().contains(&format!("grpc Bearer {TOKEN}")));
}

#[test]
fn http2_reaches_servers_with_and_without_it_and_names_no_other_host() {
    let (node, _servers) =
        lab_with("{host = 'a.test', methods = ['GET']}, {host = 'a.test', paths = ['/up']}");
    let script = r#"send() { curl -sS --http2 -H "Authorization: Bearer $TOKEN" -w '%{http_version} %{http_code}\n' "$@"; }
        send https://a.test:7445/get; head -c 5000000 /dev/zero | send -T - https://a.test:7445/up
        send --http1.1 https://a.test:7445/old
        send -o /dev/null -d x https://a.test:7445/get; send -o /dev/null -H 'Host: b.test' https://a.test:7445/get
        send -o /dev/null --request-target https://b.test/ https://a.test
        echo piped | send -o /dev/null -T - -H 'Cookie: a=1' -H 'Cookie: b=2' https://a.test/up
        send -Z --no-progress-meter -o /dev/null 'https://a.test/[1-60]' | sort | uniq -c"#;
    let ran = node.sh("--policy ../policy.toml", script);
    let lines: Vec<_> = ran.stdout.lines().map(str::trim).collect();
    let (get, put, old) = (
        format!("HTTP/2 GET /get 0 {MASKED}"),
        format!("HTTP/2 PUT /up 5000000 {MASKED}"),
        format!("HTTP/1.1 GET /old 0 {MASKED}"),
    );
    assert_eq!(
        lines[..8],
        [
            &get, "2 200", &put, "2 200", &old, "1.1 200", "2 403", "2 403"
        ],
        "{ran:?}"
    );
    assert!(
        lines[8] != "2 200" && lines[9..] == ["2 200", "60 2 200"],
        "{ran:?}"
    );
    let events = node.events();
    assert!(
        events.contains(&format!("HTTP/2 GET /get 0 Bearer {TOKEN}")) && !events.contains("b.test"),
        "{events}"
    );
    assert!(
        events.contains("('Cookie', 'a=1; b=2')") && events.contains("piped"),
        "{events}"
    );
}
