//! `allow`, and what a session's later turn may change.

use std::io::{BufRead, BufReader};

use serde_json::json;

use crate::harness::engines::Kind;
use crate::harness::packages::Site;
use crate::harness::provider::{Provider, last_request, with_agent};
use crate::harness::{Node, finish};

fn site() -> (Site, String) {
    let site = Site::start();
    site.put("/page", "", "served");
    let port = site.url.rsplit(':').next().unwrap().to_owned();
    (site, port)
}

pub fn a_running_turn_is_allowed_one_more_host_and_no_other(kind: Kind) {
    let [(_one, port), (_other, other_port)] = [site(), site()];
    let node = Node::on(kind);
    let turn = node.idle("--resolve a.test=127.0.0.1 --resolve b.test=127.0.0.1 --allow b.test");
    let get = |place: &str| turn.sh(&format!("curl -sS {place}/page"));
    get(&format!("a.test:{port}")).fails(6, &format!("`agentnode allow {} a.test` lets", turn.id));
    assert_eq!(get(&format!("b.test:{port}")).status, 7);
    turn.agentnode(&format!(
        "allow $T a.test:{port} b.test:{port},localhost:{port}"
    ))
    .ok();
    for host in ["a.test", "b.test", "localhost"] {
        assert_eq!(get(&format!("{host}:{port}")).ok(), "served");
        assert_ne!(get(&format!("{host}:{other_port}")).status, 0);
    }
    assert!(
        turn.sh("cat ~/.agentnode/sandbox.md")
            .ok()
            .contains(&format!("a.test:{port}"))
    );
    turn.agentnode("stop $T")
        .fails(0, "blocked a.test, until you allowed it");
    let widened = &node.receipt(&turn.id)["widened"][0];
    assert!(
        widened["key"] == "network.allow" && widened["value"][0] == format!("a.test:{port}"),
        "{widened}"
    );
}

#[test]
fn allow_never_passes_the_ceiling_a_denial_a_provider_or_the_engine() {
    let node = Node::new();
    node.write("../state/policy.toml", "[network]\nallow = ['*.ok.test', 'api.openai.com', 'localhost:2375']\ndeny = ['no.ok.test']");
    let turn = node.idle("--deny own.ok.test");
    for (host, why) in [
        ("other.test", "your ceiling doesn't allow other.test"),
        ("no.ok.test", "your ceiling doesn't allow no.ok.test"),
        ("own.ok.test", "policy denies"),
        ("api.openai.com", "only through the broker"),
        ("localhost:2375", "the container engine's"),
    ] {
        turn.agentnode(&format!("allow $T first.ok.test {host}"))
            .fails(1, why);
    }
    turn.agentnode("allow $T *.com").fails(2, "com");
    let found = "for name in first.ok no.ok own.ok other; do getent hosts $name.test > /dev/null && echo $name; done; true";
    assert_eq!(turn.sh(found).ok(), "");
    turn.agentnode("allow $T @public").fails(1, "your ceiling");
    turn.agentnode("allow $T *.ok.test").ok();
    assert_eq!(turn.sh(found).ok(), "first.ok\n");
}

#[test]
fn a_denial_shows_while_the_command_still_runs() {
    let node = Node::new();
    let mut running = node.start(
        "--id t",
        "echo up; getent hosts a.test; read; getent hosts a.test",
    );
    let mut line = String::new();
    BufReader::with_capacity(1, running.stderr.as_mut().unwrap())
        .read_line(&mut line)
        .unwrap();
    assert_eq!(
        line,
        "agentnode: denied a.test; `agentnode allow t a.test` lets this turn reach it\n"
    );
    node.agentnode("allow t a.test").ok();
    assert!(finish(running).ok().contains("a.test"));
}

#[test]
fn a_session_keeps_new_hosts_models_budget_and_limits_and_takes_nothing_else() {
    let node = Node::new().with_provider("http://127.0.0.1:1");
    let turn = node.idle("--session s --provider openai --allow a.test --budget 1");
    turn.agentnode("allow s b.test").ok();
    turn.agentnode("stop s").ok();
    node.agentnode("allow s c.test")
        .fails(1, "give its next turn `--allow c.test`");
    node.sh(
        "--session s --allow c.test --budget 5 --model gpt-4o* --memory 1g",
        "true",
    )
    .fails(0, "from this turn on");
    let changed: Vec<_> = node.last_receipt()["widened"]
        .as_array()
        .unwrap()
        .iter()
        .map(|change| json!([change["key"], change["value"]]))
        .collect();
    assert_eq!(
        json!(changed),
        json!([
            ["limits.memory", "1g"],
            ["model.budget_usd", 5.0],
            ["model.models", ["gpt-4o*"]],
            ["network.allow", ["c.test:443"]]
        ])
    );
    node.sh("--session s --provider anthropic --allow d.test", "true")
        .fails(125, "would change model.providers");

    node.sh("--session s", "true").ok();
    let receipt = node.last_receipt();
    let grants = &receipt["grants"];
    assert_eq!(
        grants["network"]["allow"],
        json!(["a.test:443", "b.test:443", "c.test:443"])
    );
    assert!(
        grants["model"]["budget_usd"] == 5.0
            && grants["limits"]["memory_bytes"] == 1 << 30
            && receipt["widened"].is_null(),
        "{receipt}"
    );
    node.write("../state/policy.toml", "limits.memory = '1g'");
    node.sh("--session s --memory 8g", "true")
        .fails(0, "your ceiling lowers memory to 1g");
}

#[test]
fn each_agent_is_told_of_its_sandbox_and_its_hosts() {
    for agent in ["claude", "codex"] {
        let provider = Provider::running("true");
        with_agent(&provider)
            .agentnode(&format!("run --agent {agent} --allow a.test:8443 hello"))
            .ok();
        assert!(
            last_request(&provider).contains("The only hosts that you may reach are: a.test:8443"),
            "{agent}"
        );
    }
}
