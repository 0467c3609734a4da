//! `--publish` and `port`.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};

use crate::harness::Node;
use crate::harness::engines::Kind;
use crate::harness::live::{assert_serves, fetch};

/// It speaks first, echoes, and has a last word after the client's end, as no request-and-answer relay could carry.
const ECHO: &str = "
import socketserver
class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        self.request.sendall(b'hello')
        while data := self.request.recv(65536):
            self.request.sendall(data)
        self.request.sendall(b'bye')
socketserver.ThreadingTCPServer(('127.0.0.1', 7000), Echo).serve_forever()";

pub fn a_published_port_leads_from_loopback_alone_to_a_server_on_the_turns_own(kind: Kind) {
    let node = Node::on(kind).with_repository(&[("page", "served"), ("echo.py", ECHO)]);
    let turn = node.idle("--workspace . --publish 8001");
    let address = turn.agentnode("port $T 8001").ok();
    assert_eq!(fetch(&address, "/page"), None);
    turn.sh("python3 echo.py & python3 -m http.server --bind 127.0.0.1 8001 &")
        .ok();
    assert_serves(&address, "/page", "served");
    let (loopback, port) = address.trim().split_once(':').unwrap();
    assert_eq!(loopback, "127.0.0.1");
    // A listener on every address would take this too.
    assert!(TcpStream::connect(format!("127.0.0.2:{port}")).is_err());

    turn.sh("until (: < /dev/tcp/127.0.0.1/7000) 2> /dev/null; do sleep 0.05; done")
        .ok();
    let address = turn.agentnode("port $T 7000").ok();
    // More than the server's backlog holds.
    let mut clients: Vec<_> = (0..40)
        .map(|_| TcpStream::connect(address.trim()).unwrap())
        .collect();
    for (number, client) in clients.iter_mut().enumerate() {
        let sent = number.to_string().repeat(10_000);
        client.write_all(sent.as_bytes()).unwrap();
        client.shutdown(Shutdown::Write).unwrap();
        let mut answer = String::new();
        client.read_to_string(&mut answer).unwrap();
        assert_eq!(answer, format!("hello{sent}bye"));
    }
    turn.agentnode("stop $T").ok();
    let receipt = node.receipt(&turn.id);
    assert!(
        receipt["published"][0]["port"] == 8001 && receipt["published"][1]["connections"] == 40,
        "{receipt}"
    );
    assert_eq!(receipt["widened"][0]["value"][0], "7000");
}

#[test]
fn a_port_that_is_taken_spoken_for_or_above_the_ceiling_is_refused() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = taken.local_addr().unwrap().port();
    let node = Node::new().with_provider("http://127.0.0.1:1");
    node.sh(&format!("--publish {taken}:80"), "true")
        .fails(125, "Address already in use");
    assert_eq!(node.last_receipt()["outcome"]["code"], "port_unavailable");
    node.sh(&format!("--publish {taken}"), "true")
        .fails(0, &format!("port {taken} is published at 127.0.0.1:"));
    assert_ne!(node.last_receipt()["published"][0]["host_port"], taken);
    for typed in ["0", "0.0.0.0:80:80", "80/udp", "70000"] {
        node.sh(&format!("--publish {typed}"), "true")
            .fails(125, "not a port to publish");
    }

    let turn = node.idle("--provider openai --allow localhost:9");
    let broker = turn
        .sh("echo $OPENAI_BASE_URL | tr -dc '0-9:/' | cut -d: -f3 | cut -d/ -f1")
        .ok();
    for port in [broker.trim(), "9"] {
        turn.agentnode(&format!("port $T {port}"))
            .fails(2, "leads to the broker or to your own machine");
    }
    turn.agentnode("port $T 2375:80")
        .fails(1, "a provider, the engine");
    node.write("../state/policy.toml", "network.publish = [8002]");
    turn.agentnode("port $T 8003")
        .fails(1, "your ceiling doesn't allow publishing 8003");
    turn.agentnode("port $T 8002").ok();
    turn.agentnode("allow $T localhost:8002")
        .fails(2, "the turn publishes that port");
    node.sh("--publish 8003", "true")
        .fails(125, "your ceiling doesn't allow publishing 8003");
}
