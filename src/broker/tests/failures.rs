//! Providers that stumble: what is charged, and what the user is told.

use super::*;

/// A stream's events up to the model's first word, those of its first words, and an error.
fn stream_of(route: (&str, &str)) -> [Vec<Value>; 3] {
    let words = "x".repeat(30);
    let error = json!({"message": "Overloaded"});
    match route {
        ANTHROPIC => [
            vec![
                json!({"type": "message_start", "message": {"usage": {"input_tokens": 100, "output_tokens": 1}}}),
            ],
            vec![
                json!({"type": "content_block_delta", "delta": {"type": "text_delta", "text": words}}),
            ],
            vec![json!({"type": "error", "error": error})],
        ],
        RESPONSES => [
            vec![
                json!({"type": "response.created", "response": {"status": "in_progress", "error": null}}),
            ],
            vec![json!({"type": "response.output_text.delta", "delta": words})],
            vec![
                json!({"type": "response.failed", "response": {"status": "failed", "usage": null, "error": error}}),
            ],
        ],
        CHAT => [
            vec![json!({"choices": [{"delta": {"role": "assistant"}}]})],
            vec![json!({"choices": [{"delta": {"content": words}}]})],
            vec![json!({"error": error})],
        ],
        _ => [
            vec![json!({"candidates": [{}], "usageMetadata": {"promptTokenCount": 100}})],
            vec![json!({"candidates": [{"content": {"parts": [{"text": words}]}}]})],
            vec![json!({"error": error})],
        ],
    }
}

/// With no last chunk, the stream is cut.
fn streamed(parts: &[&[Value]], last_chunk: &str) -> String {
    let body = events(&parts.concat());
    let head = CHUNKED.replace("OK\r\n", "OK\r\nconnection: close\r\n");
    format!("{head}{:x}\r\n{body}\r\n{last_chunk}", body.len())
}

#[tokio::test]
async fn a_call_that_the_provider_fails_costs_what_it_used_and_the_retry_goes_through() {
    const END: &str = "0\r\n\r\n";
    for route @ (provider, path) in [ANTHROPIC, RESPONSES, CHAT, GEMINI] {
        let [opening, words, error] = stream_of(route);
        // Ten tokens of words cost a cent. A slow machine adds to the estimate, and the reservation
        // is $2.
        for (reply, cost) in [
            (error_reply(429, "Slow down"), 0.0..=0.0),
            (error_reply(529, "Overloaded"), 0.0..=0.0),
            (streamed(&[&error], END), 0.0..=0.0),
            (streamed(&[&opening, &error], END), 0.0..=0.0011),
            (streamed(&[&opening, &words, &error], END), 0.01..=0.5),
            (streamed(&[&opening, &words], ""), 0.01..=0.5),
            (streamed(&[&opening, &words], END), 0.01..=0.5),
            (String::new(), 0.000_001..=0.5),
        ] {
            let rig = Rig::new(provider, "model.budget_usd = 2").await;
            rig.exchange_raw(path, json!({"model": "m"}), &reply).await;
            let retried = rig
                .exchange_raw(path, json!({"model": "m"}), &error_reply(418, "Reached"))
                .await;
            assert!(retried.contains("Reached"), "{reply}");

            let charged = rig.record().await.cost_usd.unwrap();
            assert!(cost.contains(&charged), "{charged} for {reply}");
            assert_eq!(ledger::totals(&rig), (crate::policy::money(charged), 0));
        }
    }
}

#[tokio::test]
async fn a_failed_response_that_reports_its_usage_is_charged_that() {
    let rig = Rig::new("openai", "model.budget_usd = 2").await;
    let failed = json!({"status": "failed", "usage": {"input_tokens": 100, "output_tokens": 70}});
    let reply = events(&[json!({"type": "response.failed", "response": failed})]);
    rig.exchange(RESPONSES.1, json!({"model": "m"}), &reply)
        .await;
    assert_eq!(rig.record().await.cost_usd, Some(0.0701));
}

#[tokio::test]
async fn a_wrong_key_or_an_empty_account_is_reported_at_the_first_reply_and_once() {
    for ((provider, path), status, words, told) in [
        (
            ANTHROPIC,
            401,
            "invalid x-api-key",
            "anthropic rejected the key from a test; correct it there, or remove it",
        ),
        (
            ("anthropic", "/v1/messages/count_tokens"),
            401,
            "invalid x-api-key",
            "rejected the key",
        ),
        (
            CHAT,
            401,
            "Incorrect API key",
            "run `agentnode auth set openai`",
        ),
        (
            GEMINI,
            400,
            "API key not valid",
            "run `agentnode auth set gemini`",
        ),
        (
            ANTHROPIC,
            400,
            "Your credit balance is too low",
            "out of credit",
        ),
        (
            RESPONSES,
            429,
            "You exceeded your current quota",
            "out of credit",
        ),
    ] {
        let rig = Rig::new(provider, "").await;
        let reply = rig
            .exchange_raw(path, json!({}), &error_reply(status, words))
            .await;
        assert_eq!(reply.contains("x-should-retry: false"), status == 401);
        assert!(rig.warnings.try_recv().unwrap().contains(told), "{words}");
        rig.exchange_raw(path, json!({}), &error_reply(status, words))
            .await;
        assert!(rig.warnings.try_recv().is_err());
        assert_eq!(rig.record().await.warnings.len(), 1);
    }
}

#[tokio::test]
async fn only_a_run_of_failures_is_reported() {
    let rig = Rig::new("anthropic", "").await;
    for status in [529, 429, 200, 500, 400, 529] {
        let reply = if status == 200 {
            "HTTP/1.0 200 OK\r\n\r\n{}".into()
        } else {
            error_reply(status, "a prompt")
        };
        rig.exchange_raw(MESSAGES, json!({}), &reply).await;
    }
    assert!(rig.warnings.try_recv().is_err());
    rig.exchange_raw(MESSAGES, json!({}), &error_reply(503, "a prompt"))
        .await;
    assert_eq!(
        rig.warnings.try_recv().unwrap(),
        "anthropic failed 3 calls running, the last with status 503"
    );
}

#[tokio::test]
async fn a_provider_that_cannot_be_reached_costs_nothing_and_is_reported() {
    let mut rig = Rig::new("anthropic", "model.budget_usd = 2").await;
    // It holds the port, and doesn't listen.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let url = format!("http://{}", socket.local_addr().unwrap());
    rig.broker = Broker::new(
        Upstream::new(&rig.broker.upstream.provider, &url, real_key()).unwrap(),
        &rig.broker.governor,
    );

    assert!(
        rig.refusal(MESSAGES, json!({"model": "m"}))
            .await
            .contains("502")
    );
    assert!(
        rig.warnings
            .try_recv()
            .unwrap()
            .starts_with("cannot reach anthropic")
    );
    assert_eq!(
        (rig.record().await.cost_usd, ledger::totals(&rig)),
        (Some(0.0), (0, 0))
    );
}
