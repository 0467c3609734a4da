//! Where a turn can connect. The hosts are those of `tests/stack/lab.py`.

use serde_json::json;

use crate::harness::{Node, finish, peak_resident};

/// Prints the status of each URL, or 000.
const STATUS: &str = r#"status() { curl -s --path-as-is -m 20 -o /dev/null -w '%{http_code} ' "$@"; }
"#;

fn statuses(node: &Node, options: &str, requests: &[&str]) -> String {
    let script: String = requests
        .iter()
        .map(|request| format!("status {request}\n"))
        .collect();
    node.sh(options, &format!("{STATUS}{script}true"))
        .ok()
        .trim()
        .into()
}

#[test]
fn only_the_listed_port_answers_and_a_port_denial_beats_a_wildcard() {
    let node = Node::in_lab();
    let script = "for place in a.test/7001 a.test/7002 x.b.test/7001 x.b.test/7002 y.b.test/7002; do head -n 1 < /dev/tcp/$place || echo shut; done";
    let ran = node.sh(
        "--allow a.test:7001 --allow *.b.test:7001 --allow *.b.test:7002 --deny x.b.test:7002",
        script,
    );
    assert_eq!(
        ran.fails(0, "add `--allow a.test:7002`").stdout,
        "greetings\nshut\ngreetings\nshut\ngreetings\n"
    );
    assert_eq!(node.events().matches("connection 7002").count(), 1);
    let egress = &node.last_receipt()["egress"];
    assert_eq!(
        egress["allowed"][0],
        json!({"host": "a.test", "port": 7001, "connections": 1})
    );
    assert_eq!(
        egress["denied"][1],
        json!({"host": "x.b.test", "port": 7002, "reason": "denied"})
    );
}

#[test]
fn every_spelling_of_a_name_gets_one_verdict() {
    let node = Node::in_lab();
    let options =
        "--allow A.Test. --allow a.test:80 --allow *.a.test --allow *.a.test:80 --deny NO.a.test.";
    let allowed = [
        "https://a.test",
        "https://A.TEST.",
        "http://A.test.",
        "https://x.a.test",
    ];
    assert_eq!(statuses(&node, options, &allowed), "200 200 200 200");
    node.events();
    assert_eq!(
        statuses(
            &node,
            options,
            &[
                "https://no.a.test.",
                "http://No.A.test.",
                "https://xa.test",
                "https://x..a.test"
            ]
        ),
        "000 000 000 000"
    );
    assert_eq!(
        statuses(&node, "--allow *.a.test", &["https://a.test"]),
        "000"
    );
    assert_eq!(node.events(), "");
}

#[test]
fn an_address_is_no_way_round_the_list() {
    let node = Node::in_lab();
    let addresses = [
        "http://11.22.33.44",
        "http://185999660",
        "'http://[::ffff:11.22.33.44]'",
        "'http://[::ffff:b16:212c]'",
        "http://127.64.0.2",
    ];
    assert_eq!(
        statuses(
            &node,
            "--allow a.test:80",
            &[&["http://a.test"], addresses.as_slice()].concat()
        ),
        "200 000 000 000 000 000"
    );
    assert_eq!(node.events().matches("connection").count(), 1);
}

#[test]
fn a_name_that_resolves_to_loopback_is_refused_unless_declared() {
    let node = Node::in_lab();
    assert_eq!(
        statuses(
            &node,
            "--allow @public",
            &["https://loopback.a.test", "https://a.test"]
        ),
        "000 200"
    );
    let events = node.events();
    assert_eq!(
        events
            .lines()
            .filter(|line| line.starts_with("dns A") || line.starts_with("conn"))
            .collect::<Vec<_>>(),
        ["dns A loopback.a.test", "dns A a.test", "connection 443"]
    );
    assert_eq!(
        node.last_receipt()["egress"]["denied"][0]["reason"],
        "private_address"
    );

    let declared =
        "--allow loopback.a.test --resolve loopback.a.test=127.0.0.1 --allow localhost:80";
    assert_eq!(
        statuses(
            &node,
            declared,
            &[
                "https://loopback.a.test",
                "http://localhost",
                "http://127.0.0.1",
                "-k https://localhost"
            ]
        ),
        "200 200 200 000"
    );
    assert!(!node.events().contains("dns"));
}

#[test]
fn no_query_leaves_for_a_name_until_it_is_allowed_and_dialled() {
    let node = Node::in_lab();
    let script = r#"for n in $(seq 70); do getent hosts $n.a.test; done | wc -l; for n in $(seq 150); do getent hosts data-$n.b.test; done
        printf '\0\0\1\0\0\1\0\0\0\0\0\0\5\0\e[2J\4test\0\0\1\0\1' > /dev/udp/127.0.0.1/53; getent hosts last.test; true"#;
    assert_eq!(
        node.sh("--allow *.a.test", script)
            .fails(0, "more attempts")
            .stdout,
        "64\n"
    );
    assert_eq!(node.events(), "");
    assert_eq!(
        node.last_receipt()["egress"]["denied"]
            .as_array()
            .unwrap()
            .len(),
        100
    );
    let ran = node.sh("", script.lines().last().unwrap()).fails(
        0,
        r"blocked \x00\x1b[2j.test, as it is not a valid host name",
    );
    assert!(!ran.stderr.contains('\x1b'));
}

#[test]
fn another_tenant_of_the_same_address_is_out_of_reach() {
    let node = Node::in_lab().with_env("TOKEN", "any-value-will-do");
    let options = "--allow a.test --allow a.test:8443 --allow a.test:80 --allow x.a.test --secret TOKEN=x.a.test";
    let requests = [
        "https://a.test:8443",
        "--connect-to ::a.test: https://b.test",
        "--connect-to ::a.test: https://b.test:8443",
        "-H 'Host: b.test' http://a.test",
        "--request-target http://b.test/ http://a.test",
        "-H 'Host: b.test' https://x.a.test",
    ];
    assert_eq!(
        statuses(&node, options, &requests),
        "200 000 000 403 403 403"
    );
    assert!(!node.events().contains("b.test"));
}

#[test]
fn a_redirect_is_blocked_and_named_and_a_learned_policy_allows_just_what_was_needed() {
    let node = Node::in_lab();
    let fetch = "curl -sL 'https://a.test/redirect?https://b.test/'";
    node.sh(
        "--id first --allow *.example.com --allow a.test --resolve unused.example.com=127.0.0.1",
        fetch,
    )
    .fails(6, "add `--allow b.test`");
    let draft = node.agentnode("policy learn first").ok();
    insta::assert_snapshot!(draft, @r#"
    # b.test was blocked. The agent chose that name: check it.
    version = 1

    [network]
    allow = [
        "a.test",
        "b.test",
    ]
    "#);
    node.write("learned.toml", &draft);
    assert_eq!(
        node.sh("--policy learned.toml", fetch).ok(),
        "hello from b.test\n"
    );
}

#[test]
fn rules_hold_and_explain_agrees_with_them() {
    let node = Node::in_lab();
    node.write("p.toml", "network.allow = ['a.test', 'a.test:80', 'a.test:7001']\n[[network.rule]]\nhost = 'a.test'\nmethods = ['GET']\npaths = ['/pub/**', '/@s/*']");
    let requests = [
        ("GET", "https://a.test/pub/x", true),
        ("GET", "https://a.test/@s%2fp", true),
        ("GET", "http://a.test/pub/x?hidden", true),
        ("POST", "https://a.test/pub/x", false),
        ("GET", "http://a.test/other?hidden", false),
        ("GET", "https://a.test/pub/../other", false),
        ("GET", "https://a.test/pub/%2e%2e%2fother", false),
    ];
    let sent: Vec<_> = requests
        .iter()
        .map(|(method, url, _)| format!("-X {method} -H 'X-HTTP-Method-Override: DELETE' '{url}'"))
        .collect();
    let enforced = statuses(
        &node,
        "--policy p.toml",
        &sent.iter().map(String::as_str).collect::<Vec<_>>(),
    );
    for ((method, url, allowed), status) in requests.into_iter().zip(enforced.split(' ')) {
        let explained = node.agentnode(&format!(
            "policy explain {url} --method {method} --policy p.toml"
        ));
        assert_eq!(
            (status, explained.status),
            if allowed { ("200", 0) } else { ("403", 1) },
            "{url}"
        );
        assert!(!explained.stdout.contains("hidden"));
    }
    node.sh(
        "--policy p.toml",
        "exec 3<>/dev/tcp/a.test/7001; echo SSH-2.0-x >&3; cat <&3",
    )
    .fails(0, "takes only plain HTTP");
    let events = node.events();
    assert!(
        events.contains("GET /@s%2fp")
            && !["/other", "DELETE", "POST", "7001"]
                .iter()
                .any(|word| events.contains(word)),
        "{events}"
    );
    assert!(
        !node
            .host("cat $AGENTNODE_CONFIG/audit.jsonl")
            .contains("hidden")
    );
}

#[test]
fn a_company_proxy_sees_the_right_target_and_nothing_that_is_denied() {
    let proxy = "http://u:p@127.0.0.1:3128";
    let node = Node::in_lab()
        .with_env("HTTPS_PROXY", proxy)
        .with_env("http_proxy", proxy)
        .with_env("NO_PROXY", "b.test")
        .with_env("TOKEN", "any-value-will-do");
    let options = "--allow *.a.test:8443 --allow a.test --allow a.test:80 --allow b.test --secret TOKEN=a.test";
    let urls = [
        "https://proxied.a.test:8443",
        "https://a.test",
        "http://a.test/x",
        "https://b.test",
        "https://c.test",
        "https://loopback.a.test:8443",
    ];
    assert_eq!(statuses(&node, options, &urls), "200 200 200 200 000 000");
    let events = node.events();
    assert_eq!(
        events
            .lines()
            .filter(|line| line.starts_with("proxy"))
            .collect::<Vec<_>>(),
        [
            "proxy CONNECT proxied.a.test:8443 with login",
            "proxy CONNECT a.test:443 with login",
            "proxy GET http://a.test/x with login"
        ]
    );
}

#[test]
fn half_closes_cuts_and_websockets_carry_through() {
    let script = r#"python3 -c '
import socket
raw = socket.create_connection(("a.test", 7001))
raw.sendall(b"ping\n")
raw.shutdown(socket.SHUT_WR)
print(raw.makefile().read().split())
web = socket.create_connection(("a.test", 80)).makefile("rwb", 0)
web.write(b"GET /websocket HTTP/1.1\r\nHost: a.test\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n")
while web.readline().strip(): pass
web.write(b"frame\n")
print(web.readline())'
        curl -s http://a.test/cut >/dev/null || echo cut"#;
    assert_eq!(
        Node::in_lab()
            .sh("--allow a.test:7001 --allow a.test:80", script)
            .ok(),
        "['greetings', 'ping', 'goodbye']\nb'frame\\n'\ncut\n"
    );
}

#[test]
fn a_provider_and_the_engine_are_out_of_reach() {
    let node = Node::in_lab()
        .with_env("OPENAI_BASE_URL", "https://llm.a.test/v1")
        .with_env("ANTHROPIC_BASE_URL", "http://127.0.0.1:7001");
    assert_eq!(
        statuses(
            &node,
            "--allow @public --allow *.a.test",
            &[
                "https://x.a.test",
                "https://llm.a.test",
                "-k https://api.anthropic.com"
            ]
        ),
        "200 000 000"
    );
    assert_eq!(node.events().matches("connection").count(), 1);
    for options in [
        "--allow llm.a.test",
        "--allow localhost:7001",
        "--allow x.test:7001 --resolve x.test=127.0.0.1",
        "--allow localhost:2375",
    ] {
        node.sh(options, "true").fails(125, "can't be allowed");
    }
}

#[test]
fn five_hundred_connections_and_a_stalled_reader_hold_up_nothing() {
    let node = Node::in_lab();
    let script = r#"python3 -u -c '
import socket, sys
stalled = [socket.create_connection(("a.test", 7003)) for _ in range(20)]
for round in range(2):
    many = [socket.create_connection(("a.test", 7001), timeout=60).makefile("rwb") for _ in range(500)]
    assert all(each.readline() == b"greetings\n" for each in many)
    for number, each in enumerate(many):
        each.write(b"%d" % number * 9000 + b"\n")
        each.flush()
    assert all(each.readline() == b"%d" % number * 9000 + b"\n" for number, each in enumerate(many))
    del many, each
flood = socket.create_connection(("a.test", 7003)).makefile("rb")
assert all(len(flood.read(1 << 20)) == 1 << 20 for _ in range(200))
print("done")
sys.stdin.read()'"#;
    let turn = node.start("--allow a.test:7001 --allow a.test:7003", script);
    let guest = node.guest_pid();
    for (pid, most_kilobytes) in [(turn.id().to_string(), 60_000), (guest, 8_000)] {
        assert!(
            peak_resident(&pid) < most_kilobytes,
            "{} kB",
            peak_resident(&pid)
        );
        // Only root may list the guest's.
        let descriptors = std::fs::read_dir(format!("/proc/{pid}/fd")).map_or(0, Iterator::count);
        assert!(descriptors < 80, "{descriptors} descriptors");
    }
    finish(turn).ok();
    assert_eq!(
        node.last_receipt()["egress"]["allowed"][0]["connections"],
        1000
    );
}
