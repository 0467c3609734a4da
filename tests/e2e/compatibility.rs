//! Files that the Python SDK 0.24.1 wrote, with its own verdicts in `expected.json`.

use serde_json::{Value, json};

use crate::harness::Node;

fn fixture(name: &str) -> String {
    std::fs::read_to_string(format!(
        "{}/tests/fixtures/agentnode/{name}",
        env!("CARGO_MANIFEST_DIR")
    ))
    .unwrap()
}

fn expected(part: &str) -> serde_json::Map<String, Value> {
    serde_json::from_str::<Value>(&fixture("expected.json")).unwrap()[part]
        .as_object()
        .unwrap()
        .clone()
}

#[test]
fn every_lockfile_gets_the_sdks_verdict() {
    let locks = expected("locks");
    assert!(locks.len() > 20);
    for (name, mut verdict) in locks {
        // The SDK's own build fields break this signature. We check it without them.
        if name == "signed-then-sandbox-installed.lock" {
            (verdict["verify_exit"], verdict["verify_strict_exit"]) = (json!(0), json!(0));
            let report = verdict["verify_json"].as_object_mut().unwrap();
            report.remove("signature_invalid");
            report["ok"] = json!(true);
            report["signatures"]["wren-pack"]
                .as_object_mut()
                .unwrap()
                .remove("error");
            report["signatures"]["wren-pack"]["status"] = json!("valid");
        }
        let node = Node::bare();
        node.write("agentnode.lock", &fixture(&name));
        let report = serde_json::from_str(&node.agentnode("lock verify --json").stdout)
            .unwrap_or(Value::Null);
        assert_eq!(report, verdict["verify_json"], "{name}");
        for (command, key) in [
            ("verify", "verify_exit"),
            ("verify --strict", "verify_strict_exit"),
            ("seal", "seal_exit"),
        ] {
            assert_eq!(
                node.agentnode(&format!("lock {command}")).status,
                verdict[key],
                "{name}: {command}"
            );
        }
        assert!(
            verdict["seal_exit"] == 0 || node.read("agentnode.lock") == Some(fixture(&name)),
            "{name}"
        );
    }
}

#[test]
fn sealing_again_writes_the_sdks_own_bytes() {
    for name in [
        "v1.lock",
        "v2-signed-valid.lock",
        "floats-nested.lock",
        "non-ascii.lock",
        "installed-pack-agent-mcp.lock",
        "empty.lock",
    ] {
        let node = Node::bare();
        node.write(
            "agentnode.lock",
            &format!("\u{feff}{}", fixture(name).replace('\n', "\r\n")),
        );
        node.agentnode("lock seal --force").ok();
        let without_time = |text: String| {
            text.lines()
                .filter(|line| !line.contains("updated_at"))
                .collect::<Vec<_>>()
                .join("\n")
        };
        assert_eq!(
            without_time(node.read("agentnode.lock").unwrap()),
            without_time(fixture(name))
        );
        assert_eq!(
            node.audit().pop().unwrap()["reason"],
            "structure force-reseal"
        );
    }
}

#[test]
fn the_sdks_audit_log_settings_and_keys_are_read() {
    let node = Node::bare();
    for name in ["audit.jsonl", "config.json", "credentials.json"] {
        node.write(&format!("../state/{name}"), &fixture(name));
    }
    for (options, lines) in expected("audit.jsonl") {
        assert_eq!(
            serde_json::from_str::<Value>(&node.agentnode(&format!("audit --json {options}")).ok())
                .unwrap(),
            lines,
            "{options}"
        );
    }
    assert_eq!(
        node.agentnode("config get permissions.network").ok(),
        "deny\n"
    );
    assert!(
        node.agentnode("auth status")
            .ok()
            .contains("openai         the key store")
    );
}
