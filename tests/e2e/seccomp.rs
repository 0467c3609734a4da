//! Each container asks for a seccomp filter where the engine's default may be none.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::mpsc;

use serde_json::{Value, json};

use crate::harness::Node;
use crate::wire::message::WRITABLE;

/// Plays an engine as far as the request for a container, which it hands over and refuses.
fn answer(
    socket: UnixStream,
    security: &Value,
    requests: &mpsc::Sender<Value>,
) -> std::io::Result<()> {
    let mut socket = BufReader::new(socket);
    let head: Vec<_> = (&mut socket)
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty())
        .collect();
    let length = head
        .iter()
        .find_map(|line| line.strip_prefix("content-length: ")?.parse().ok())
        .unwrap_or(0);
    let mut body = vec![0; length];
    socket.read_exact(&mut body)?;
    let asks = |words: &str| head.first().is_some_and(|line| line.contains(words));
    let reply = if asks("/info") {
        json!({"ServerVersion": "28.0.1", "OSType": "linux", "Architecture": std::env::consts::ARCH,
            "SecurityOptions": security, "MemoryLimit": true, "SwapLimit": true, "CpuCfsQuota": true, "PidsLimit": true})
    } else if asks("/images/") {
        json!({"Id": "sha256:0"})
    } else if asks("/volumes/") {
        json!({"Name": "support", "Driver": "", "Mountpoint": "", "Options": {}, "Scope": "local",
            "Labels": {"agentnode.ready-dirs": WRITABLE.join(":")}})
    } else if asks("/containers/json") {
        json!([])
    } else {
        json!({})
    };
    let mut status = 200;
    if asks("/containers/create") {
        let _ = requests.send(serde_json::from_slice(&body)?);
        status = 500;
    }
    let reply = reply.to_string();
    write!(
        socket.get_mut(),
        "HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{reply}",
        reply.len()
    )
}

#[test]
fn the_built_in_filter_is_asked_for_unless_the_engine_is_old_or_has_its_own() {
    let builtin = json!(["no-new-privileges", "seccomp=builtin"]);
    let default = json!(["no-new-privileges"]);
    for (security, asked) in [
        (json!(["name=seccomp,profile=unconfined"]), Some(&builtin)),
        (json!(["name=seccomp,profile=builtin"]), Some(&builtin)),
        (json!(["name=seccomp,profile=default"]), Some(&default)),
        (
            json!(["name=seccomp,profile=/etc/docker/strict.json"]),
            Some(&default),
        ),
        (json!(["name=apparmor"]), None),
    ] {
        let node = Node::on_docker();
        let socket = node.path("engine.sock");
        let listener = UnixListener::bind(&socket).unwrap();
        let (sender, requests) = mpsc::channel();
        let served = security.clone();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let _ = answer(client, &served, &sender);
            }
        });
        let node = node.with_env("DOCKER_HOST", format!("unix://{}", socket.display()));
        node.sh("", "true").fails(
            125,
            if asked.is_some() {
                "failed to create"
            } else {
                "built with seccomp"
            },
        );
        let request = requests.try_recv().ok();
        assert_eq!(
            request
                .as_ref()
                .map(|request| &request["HostConfig"]["SecurityOpt"]),
            asked,
            "{security}"
        );
    }
}
