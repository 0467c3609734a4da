//! A request reaches the provider meaning what it meant, or not at all; and it is charged as it was
//! served.

use super::*;

#[tokio::test]
async fn fields_that_grant_nothing_or_that_restrict_are_passed_as_they_are() {
    let cache = json!({"mode": "explicit"});
    let function = json!({"type": "function", "name": "f"});
    let only_f = json!({"type": "allowed_tools", "mode": "auto", "tools": [function]});
    for ((provider, path), body) in [
        (
            ANTHROPIC,
            json!({"inference_geo": "us", "compaction": {"type": "summarize"}, "speed": "standard"}),
        ),
        (
            ANTHROPIC,
            json!({"tools": [{"type": "browser_toolset_20260801"}, {"type": "wait_20261101", "name": "wait"}]}),
        ),
        (
            CHAT,
            json!({"moderation": {"model": "omni"}, "prompt_cache_options": cache, "store": false}),
        ),
        (
            RESPONSES,
            json!({"moderation": {"model": "omni"}, "prompt_cache_options": cache, "store": false}),
        ),
        (
            GEMINI,
            json!({"store": false, "continuationToken": "dG9rZW4=", "labels": {"cost_centre": "a"}}),
        ),
    ] {
        let rig = Rig::new(provider, "").await;
        assert_eq!(rig.exchange(path, body.clone(), "{}").await.0, body);
        assert!(rig.record().await.withheld.is_empty());
    }
    let body = json!({"tools": [function, {"type": "function", "name": "g"}, {"type": "web_search"}], "tool_choice": only_f});
    assert_eq!(
        Rig::new("openai", "")
            .await
            .exchange(RESPONSES.1, body, "{}")
            .await
            .0["tool_choice"],
        only_f
    );
}

#[tokio::test]
async fn an_unknown_field_is_refused_by_name_until_the_user_vouches_for_it() {
    let body = json!({"zeroRetention": true});
    for (provider, path) in [ANTHROPIC, CHAT, RESPONSES, GEMINI] {
        let rig = Rig::new(provider, "").await;
        let fix =
            format!("`agentnode config set llm.providers.{provider}.extra_fields zeroRetention`");
        assert!(rig.refusal(path, &body).await.contains(&fix));
        assert!(rig.warnings.try_recv().unwrap().contains(&fix));

        crate::state::config::set(
            &rig.state,
            &format!("llm.providers.{provider}.extra_fields"),
            "zeroRetention",
        )
        .unwrap();
        let providers = crate::state::config::llm(&rig.state).unwrap().providers;
        let vouched = Rig::with(
            providers.named(provider).unwrap(),
            &policy(&[""]),
            SharedBudget::default(),
        )
        .await;
        assert_eq!(
            vouched.exchange(path, body.clone(), "{}").await.0["zeroRetention"],
            true
        );
    }
}

#[tokio::test]
async fn a_name_that_the_agent_chose_is_inert_in_a_suggested_command() {
    let rig = Rig::new("anthropic", "model.budget_usd = 1").await;
    rig.refusal(MESSAGES, json!({"model": "m", "a; touch $(b)": 1}))
        .await;
    rig.refusal(MESSAGES, json!({"model": "a; touch $(b)"}))
        .await;
    let warnings: Vec<_> = rig.warnings.try_iter().collect();
    assert!(
        warnings.len() == 2
            && warnings
                .iter()
                .all(|warning| warning.contains("a__touch___b_")),
        "{warnings:?}"
    );
}

#[tokio::test]
async fn a_thread_is_turned_down_in_the_way_that_sdks_understand_unless_it_is_granted() {
    let body = json!({"model": "m", "thread": {"type": "create"}});
    for source in ["", "model = {account_state = true, budget_usd = 1}"] {
        let refusal = Rig::new("anthropic", source)
            .await
            .refusal(MESSAGES, &body)
            .await;
        assert!(
            refusal.contains(" 400 ")
                && refusal.contains(r#""error_code":"thread_unsupported_request""#)
        );
    }
    let granted = Rig::new("anthropic", "model.account_state = true").await;
    assert_eq!(granted.exchange(MESSAGES, body.clone(), "{}").await.0, body);
}

#[tokio::test]
async fn a_reply_is_charged_at_the_tier_and_in_the_region_that_served_it() {
    let anthropic = |key: &str, value: &str| json!({"usage": {"output_tokens": 1000, key: value}});
    let gemini = json!({"candidatesTokenCount": 1000, "serviceTier": "PRIORITY"});
    for ((provider, path), reply, cost) in [
        (ANTHROPIC, anthropic("service_tier", "standard"), 1.0),
        (ANTHROPIC, anthropic("inference_geo", "global"), 1.0),
        (ANTHROPIC, anthropic("inference_geo", "us"), 1.1),
        (ANTHROPIC, anthropic("service_tier", "priority"), 2.0),
        (ANTHROPIC, anthropic("speed", "fast"), 2.0),
        (
            CHAT,
            json!({"service_tier": "priority", "usage": {"completion_tokens": 1000}}),
            2.0,
        ),
        (
            RESPONSES,
            json!({"service_tier": "priority", "usage": {"output_tokens": 1000}}),
            2.0,
        ),
        (
            RESPONSES,
            json!({"service_tier": "ultrafast", "usage": {"output_tokens": 1000}}),
            6.0,
        ),
        (
            GEMINI,
            json!({"candidates": [{"finishReason": "STOP"}], "usageMetadata": gemini}),
            2.0,
        ),
    ] {
        let rig = Rig::new(provider, "").await;
        rig.exchange(path, json!({"model": "m"}), &reply.to_string())
            .await;
        assert_eq!(rig.record().await.cost_usd, Some(cost), "{reply}");
    }
}

#[tokio::test]
async fn a_dearer_service_is_reserved_for_once_it_is_asked_for_or_has_been_seen() {
    let rig = Rig::new("anthropic", "model.budget_usd = 2.2").await;
    let reply =
        json!({"usage": {"input_tokens": 1, "output_tokens": 0, "service_tier": "priority"}})
            .to_string();
    let (sent, _) = rig
        .exchange(
            MESSAGES,
            json!({"model": "m", "inference_geo": "us"}),
            &reply,
        )
        .await;
    assert_eq!(sent["max_tokens"], 1999);
    assert_eq!(
        rig.exchange(MESSAGES, json!({"model": "m"}), &reply)
            .await
            .0["max_tokens"],
        1099
    );
}
