use super::*;

#[tokio::test]
async fn every_kind_of_output_limit_is_lowered_to_what_is_left() {
    for (provider, path, asked, lowered) in [
        (
            "anthropic",
            MESSAGES,
            json!({"max_tokens": 9000, "thinking": {"budget_tokens": 8000}}),
            json!({"max_tokens": 1999, "thinking": {"budget_tokens": 1024}}),
        ),
        (
            "openai",
            "/v1/chat/completions",
            json!({"n": 2, "stream": true}),
            json!({"max_completion_tokens": 999, "stream_options": {"include_usage": true}}),
        ),
        (
            "ollama",
            "/v1/chat/completions",
            json!({"max_tokens": 5000, "n_predict": -1}),
            json!({"max_tokens": 1999, "n_predict": 1999}),
        ),
        (
            "openai",
            "/v1/responses",
            json!({"service_tier": "priority"}),
            json!({"max_output_tokens": 1999, "service_tier": null, "store": false}),
        ),
        (
            "gemini",
            "/v1/models/m:generateContent",
            json!({"generation_config": {"max_output_tokens": 9000}}),
            json!({"generationConfig": {"maxOutputTokens": 1999}}),
        ),
    ] {
        let rig = Rig::new(provider, "model.budget_usd = 2").await;
        let mut asked = asked;
        asked["model"] = "m".into();
        let (sent, _) = rig.exchange(path, asked, "{}").await;
        for (key, value) in lowered.as_object().unwrap() {
            assert_eq!(sent[key], *value, "{sent}");
        }
    }
}

#[tokio::test]
async fn a_burst_waits_for_change_and_only_an_empty_purse_ends_the_turn() {
    let rig = Rig::new("anthropic", "model.budget_usd = 1").await;
    let mut agents = futures::future::join_all(
        (0..20).map(|_| rig.post(MESSAGES, json!({"model": "m", "max_tokens": 128_000}))),
    )
    .await;
    for call in 0..20 {
        let (provider, _, sent) = rig.accept().await;
        answer(
            provider,
            &used(if call < 19 {
                10
            } else {
                sent["max_tokens"].as_u64().unwrap()
            }),
        )
        .await;
    }
    assert!(
        futures::future::join_all(agents.iter_mut().map(read_all))
            .await
            .iter()
            .all(|reply| reply.contains("200 OK"))
    );
    assert_eq!(rig.broker.governor.stop(), None);

    let refusal = rig.refusal(MESSAGES, json!({"model": "m"})).await;
    assert!(
        ["429", "x-should-retry: false", "insufficient_quota"]
            .iter()
            .all(|part| refusal.contains(part)),
        "{refusal}"
    );
    assert_eq!(rig.broker.governor.stop(), Some(Stop::Cap("budget_usd")));
    assert!((0.99..=1.0).contains(&rig.record().await.cost_usd.unwrap()));
}

#[tokio::test]
async fn warn_only_goes_on_and_a_limit_on_calls_does_not() {
    let rig = Rig::new(
        "anthropic",
        "model = {budget_usd = 0.01, warn_only = true, max_calls = 2}",
    )
    .await;
    for _ in 0..2 {
        assert_eq!(
            rig.exchange(
                MESSAGES,
                json!({"model": "m", "max_tokens": 900}),
                &used(900)
            )
            .await
            .0["max_tokens"],
            900
        );
    }
    assert!(
        rig.refusal(MESSAGES, "{}")
            .await
            .contains("model.max_calls")
    );
    assert_eq!(
        rig.record().await.warnings,
        ["spend is past model.budget_usd, $0.01".into()].into()
    );
}

#[tokio::test]
async fn a_cap_refuses_a_model_with_no_price_and_a_damaged_ledger() {
    let rig = Rig::new("anthropic", "model.daily_budget_usd = 1").await;
    assert!(
        rig.refusal(MESSAGES, json!({"model": "unknown"}))
            .await
            .contains("llm.prices")
    );
    let path = rig
        .state
        .dir("spend")
        .unwrap()
        .join(format!("{}.json", &crate::state::ledger::today()[..7]));
    std::fs::write(&path, "").unwrap();
    assert!(
        rig.refusal(MESSAGES, json!({"model": "m"}))
            .await
            .contains("ledger")
    );
    assert_eq!(std::fs::read(path).unwrap(), b"");
}

#[tokio::test]
async fn a_rate_queues() {
    let rig = Rig::new("anthropic", "model.tokens_per_minute = 500").await;
    rig.exchange(MESSAGES, json!({}), &used(900)).await;
    let _agent = rig.post(MESSAGES, "{}").await;
    wait(50).await;
    assert!(
        tokio::time::timeout(Duration::from_millis(200), rig.accept())
            .await
            .is_err()
    );
    wait(11).await;
    rig.accept().await;
    assert_eq!(rig.broker.governor.stop(), None);
}
