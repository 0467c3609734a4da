//! `[services]`.

use crate::harness::Node;
use crate::harness::engines::Kind;

/// It takes a moment to start, counts its starts, and serves what it finds of its own sandbox.
const STORE: &str = r#"
[services.store]
image = "base"
port = 8080
env = { GREETING = "a-value-of-its-own", NUMBER = 7 }
writable = ["/var/lib/store", "/run/store"]
ready = ["test", "-e", "/run/store/ready"]
command = ["bash", "-c", """
cd /var/lib/store; echo start >> starts
{ id -u; echo $GREETING $NUMBER ${OPENAI_API_KEY-none}; ls /workspace /run/store; touch /var/lib/x || getent hosts a.test || echo sealed; } > seen
python3 -m http.server 8081 & python3 -m http.server --bind 127.0.0.1 8080 &
sleep 1; touch /run/store/ready; echo ready > state; wait
"""]
"#;

pub fn a_service_is_sealed_reached_by_name_and_kept_by_a_session(kind: Kind) {
    let node = Node::on(kind)
        .with_provider("http://127.0.0.1:1")
        .with_repository(&[("source", "")]);
    node.write("../policy.toml", STORE);
    let options = "--policy ../policy.toml --workspace . --allow a.test --provider openai";
    let look = "curl -s store:8080/{state,seen}; curl -s store:8081; echo other port $?; curl -s localhost:8080; echo local $?";
    assert_eq!(
        node.sh(options, look).ok(),
        "ready\n1000\na-value-of-its-own 7 none\n/run/store:\n\n/workspace:\nsealed\nother port 7\nlocal 7\n"
    );
    let receipt = node.last_receipt();
    assert!(
        receipt["grants"]["services"]["store"]["port"] == 8080
            && !receipt.to_string().contains("a-value-of-its-own")
    );
    for (options, starts) in [
        (&format!("{options} --session s"), "start\n"),
        (&"--session s".into(), "start\nstart\n"),
    ] {
        assert_eq!(
            node.sh(
                options,
                "curl -s store:8080/starts; curl -s store:8080/seen | grep -c ready; true"
            )
            .ok(),
            format!("{starts}0\n")
        );
    }
    if !kind.is_cluster() {
        assert!(!node.agentnode("gc").ok().contains("volume"));
        node.agentnode("collect s").ok();
        assert_eq!(node.volumes("session"), [""; 0]);
        node.assert_nothing_left();
    }
}

fn with_service(node: &Node, keys: &str, script: &str) -> crate::harness::Ran {
    node.write(
        "../policy.toml",
        &format!("[services.db]\nport = 5432\n{keys}"),
    );
    node.sh("--policy ../policy.toml", script)
}

#[test]
fn a_service_that_never_gets_ready_fails_the_turn_with_its_last_lines() {
    let node = Node::new();
    let failing = |keys: &str, words: &str| {
        let ran =
            with_service(&node, &format!("image = 'base'\n{keys}"), "echo ran").fails(125, words);
        assert_eq!(ran.stdout, "");
        ran.stderr
    };
    let said = failing(
        r#"command = ["sh", "-c", "seq 100; printf 'no \\033]52;space\\n' >&2; exit 3"]"#,
        "the service `db` exited 3 before it was ready",
    );
    assert!(
        said.contains(" 100\n")
            && said.contains("space")
            && !said.contains(" 50\n")
            && !said.contains('\x1b'),
        "{said}"
    );
    assert_eq!(node.last_receipt()["outcome"]["code"], "service_failed");
    let said = failing(
        "command = ['sh', '-c', 'echo waiting; sleep 60']\nready_within = '1s'",
        "not ready in 1 s: nothing listens on its port 5432",
    );
    assert!(said.contains("waiting"));
    let server = "command = ['python3', '-m', 'http.server', '5432']";
    failing(
        &format!("{server}\nready = ['false']\nready_within = '4s'"),
        "its `ready` command keeps failing",
    );
    failing(
        &format!("{server}\nready = ['missing']"),
        "`missing` was not found",
    );
    failing(
        "command = ['missing']",
        "the service `db` can't start: `missing` was not found",
    );
    failing("", "names no command");
    failing("writable = ['/etc/db']", "can't be made writable");
    failing("writable = ['/var']", "can't be made writable");
    with_service(&node, "image = 'postgres'", "true").fails(125, "agentnode sandbox pull");
    node.assert_nothing_left();
}

#[test]
fn a_service_starts_as_its_image_says_and_its_end_is_reported() {
    let node = Node::new();
    let image = crate::harness::engine::TestImage::on_base(
        &node,
        r#"WORKDIR /data
VOLUME /data
ENV FROM_IMAGE=yes
ENTRYPOINT ["sh", "-c", "echo $FROM_IMAGE $1 > page; python3 -m http.server 5432 & until [ -e /tmp/end ]; do sleep 0.1; done; echo farewell", "sh"]
CMD ["usual"]"#,
    );
    let image = format!("image = '{}'", image.0);
    assert_eq!(
        with_service(&node, &image, "curl -s db:5432/page").ok(),
        "yes usual\n"
    );
    node.write(
        "../policy.toml",
        &format!("[services.db]\nport = 5432\n{image}\ncommand = ['own']"),
    );
    let turn = node.idle("--policy ../policy.toml");
    assert_eq!(turn.sh("curl -s db:5432/page").ok(), "yes own\n");
    let rows = node.agentnode("ps --json").json();
    let service = rows
        .as_array()
        .unwrap()
        .iter()
        .find(|row| row["service"] == "db")
        .unwrap();
    node.exec(service["name"].as_str().unwrap(), "touch /tmp/end");
    turn.sh("while curl -s db:5432 > /dev/null; do sleep 0.1; done; sleep 1")
        .ok();
    let said = turn
        .agentnode("stop $T")
        .fails(0, "the service `db` exited 0 while the turn ran");
    assert!(said.stderr.contains("db: farewell"));
}

#[test]
fn the_ceiling_bounds_a_services_image_and_its_limits() {
    let node = Node::new();
    let keys = "image = 'base'\ncommand = ['python3', '-m', 'http.server', '5432']\nmemory = '8g'";
    node.write("../state/policy.toml", "services = {}");
    with_service(&node, keys, "true").fails(
        125,
        "your ceiling doesn't allow the image of the service `db`",
    );
    node.write(
        "../state/policy.toml",
        "limits.memory = '256m'\n[services.any]\nimage = 'base'\nport = 1",
    );
    with_service(&node, keys, "true").ok();
    let turns = node
        .audit()
        .into_iter()
        .filter(|line| line["event"] == "turn");
    let mut receipts = turns.map(|line| node.receipt(line["request_id"].as_str().unwrap()));
    let of_service = receipts
        .find(|receipt| !receipt["parent_id"].is_null())
        .unwrap();
    assert_eq!(of_service["grants"]["limits"]["memory_bytes"], 256 << 20);
}
