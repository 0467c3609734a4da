use serde::Deserialize;
use serde_json::{Value, json};

use super::*;
use crate::json::Json;

fn settings(config: &Value) -> Settings {
    Settings::deserialize(crate::state::config::with_defaults(config.clone()).unwrap()).unwrap()
}

/// The SDK's own verdicts, for each row whose levels it knows.
#[test]
fn every_sample_gets_the_sdks_verdict_or_a_listed_difference() {
    let mut same = 0;
    let mut differing = 0;
    for row in include_str!("../../../tests/fixtures/agentnode/check_run.jsonl").lines() {
        let sample: Value = serde_json::from_str(row).unwrap();
        let verdict_with = |permissions: &str| {
            let settings = Settings {
                has_secrets: sample["has_secrets"] == true,
                ..settings(&sample["config"])
            };
            let Ok(trust) =
                Trust::parse(sample["entry"]["trust_level"].as_str().unwrap_or_default())
            else {
                return json!(["deny", "trust_level"]);
            };
            let permissions: Option<Permissions> = serde_json::from_str(permissions).unwrap();
            let first = check_run(trust, permissions.as_ref(), &settings)
                .into_iter()
                .next();
            first.map_or(json!(["allow", "default"]), |decision| {
                json!([decision.action, decision.source])
            })
        };
        let declared = sample["entry"]["permissions"].to_string();
        let recorded = json!([sample["action"], sample["source"]]);
        if verdict_with(&declared) == recorded {
            same += 1;
            continue;
        }
        // The SDK takes the manifest's own levels for unknown ones.
        let as_the_sdk_reads_it = declared
            .replace("workspace_read", "?")
            .replace("limited_subprocess", "?");
        assert_eq!(verdict_with(&as_the_sdk_reads_it), recorded, "{row}");
        differing += 1;
    }
    assert_eq!(same + differing, 60);
    assert!(same > 50, "{same}");
}

fn action(tool: &'static str, is_granted_nothing: bool) -> Action<'static> {
    Action {
        slug: "otter",
        tool: Some(tool),
        declared_type: None,
        trust: Trust::Verified,
        permissions: Permissions::default(),
        capabilities: &[],
        has_connector: false,
        pre_approved: None,
        is_granted_nothing,
    }
}

#[test]
fn a_run_that_is_granted_nothing_is_not_asked_about_but_can_be_denied() {
    let usual = settings(&json!({}));
    assert_eq!(
        action("Delete_all", false).check(&usual).action,
        Verdict::Prompt
    );
    assert_eq!(
        action("Delete_all", true).check(&usual).action,
        Verdict::Allow
    );
    assert_eq!(
        action("delete", true)
            .check(&settings(&json!({"guard": {"delete": "deny"}})))
            .action,
        Verdict::Deny
    );
    assert_eq!(
        action("frob", true)
            .check(&Settings {
                strict: true,
                ..usual
            })
            .action,
        Verdict::Deny
    );
}

#[test]
fn an_agents_own_approval_waives_a_question_and_never_a_denial() {
    let approved = ["delete".to_owned()];
    let agent = Action {
        pre_approved: Some(&approved),
        ..action("delete", false)
    };
    let verdict = |guard| agent.check(&settings(&json!({ "guard": guard }))).action;
    assert_eq!(verdict(json!({})), Verdict::Allow);
    assert_eq!(verdict(json!({"delete": "deny"})), Verdict::Deny);
    assert_eq!(
        verdict(json!({"agent_overrides": {"otter": {"pre_approved_actions": []}}})),
        Verdict::Prompt
    );
    assert_eq!(
        verdict(json!({"tool_overrides": {"otter/delete": {"delete": "deny"}}})),
        Verdict::Deny
    );
}

#[test]
fn the_input_guard_reads_every_depth_and_keys_too() {
    let objections = |input: &str, has_network| {
        Findings::of(&Json::parse(input).unwrap(), has_network)
            .objections()
            .len()
    };
    for odd in [
        r#"{"a":[{"b":"x/../y"}]}"#,
        r#"{"a":{"..\\x":1}}"#,
        r#"{"a":["see HTTPS://a.test"]}"#,
    ] {
        assert_eq!(objections(odd, false), 1, "{odd}");
    }
    assert_eq!(
        objections(
            r#"{"a":"wait... a..b/c", "b":"é://", "c":"https://a.test"}"#,
            true
        ),
        0
    );
    let large = Json::object([("a", Json::List(vec![Json::Null; 10_001]))]);
    assert_eq!(Findings::of(&large, false).warnings().len(), 1);
}
