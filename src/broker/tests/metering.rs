use super::*;
use crate::broker::format::Seen;
use crate::broker::reply::Reader;
use crate::policy::Dialect;

#[test]
fn every_dialect_is_counted_the_same_way_plain_or_a_byte_at_a_time() {
    let anthropic = json!({"input_tokens": 90, "cache_read_input_tokens": 40, "cache_creation_input_tokens": 10, "output_tokens": 1});
    let compacted = json!({"output_tokens": 15, "input_tokens": null, "iterations": [{"type": "compaction", "input_tokens": 10, "output_tokens": 5}, {"type": "message", "output_tokens": 15}]});
    let details = json!({"cached_tokens": 40, "cache_write_tokens": 10});
    let chat = json!({"choices": [], "usage": {"prompt_tokens": 150, "prompt_tokens_details": details, "completion_tokens": 15, "total_tokens": 170}});
    let response = json!({"usage": {"input_tokens": 150, "input_tokens_details": details, "output_tokens": 20}});
    let gemini = [
        json!({"usageMetadata": {"promptTokenCount": 140, "cachedContentTokenCount": 40, "thoughtsTokenCount": 5}}),
        json!({"candidates": [{"finishReason": "STOP"}], "usageMetadata": {"candidatesTokenCount": 15}}),
    ];
    for (dialect, path, reply, cache_write) in [
        (
            Dialect::Anthropic,
            MESSAGES,
            events(&[
                json!({"message": {"usage": anthropic}}),
                json!({"usage": compacted}),
            ]),
            10,
        ),
        (
            Dialect::OpenAi,
            "/chat/completions",
            events(std::slice::from_ref(&chat)),
            10,
        ),
        (Dialect::OpenAi, "/chat/completions", chat.to_string(), 10),
        (
            Dialect::OpenAi,
            "/responses",
            events(&[json!({"response": response})]),
            10,
        ),
        (Dialect::OpenAi, "/responses", response.to_string(), 10),
        (
            Dialect::Gemini,
            "/v1/models/m:generateContent",
            events(&gemini),
            0,
        ),
        (
            Dialect::Gemini,
            "/v1/models/m:generateContent",
            json!(gemini).to_string(),
            0,
        ),
    ] {
        let Some((Route::Completion(format), _)) = Route::find(dialect, &hyper::Method::POST, path)
        else {
            panic!("{path}")
        };
        let mut reader = Reader::new(format, None, reply.starts_with("event"));
        let mut seen = Seen::default();
        let passed: Vec<_> = reply
            .bytes()
            .flat_map(|byte| reader.push(vec![byte].into(), &mut seen).unwrap())
            .collect();
        reader.finish(&mut seen).unwrap();
        let counts = [
            seen.usage.input_tokens,
            seen.usage.cache_read_tokens,
            seen.usage.cache_write_tokens,
            seen.usage.output_tokens,
        ];
        assert_eq!(
            (passed, counts, seen.usage_is_final),
            (reply.into_bytes(), [100, 40, cache_write, 20], true),
            "{path}"
        );
    }
}

#[tokio::test]
async fn a_compressed_reply_is_counted() {
    use async_compression::tokio::bufread::{GzipEncoder, ZstdEncoder};
    let rig = Rig::new("anthropic", "").await;
    let reply = used(7);
    let encoders: [(_, Box<dyn AsyncRead + Unpin>); 2] = [
        ("gzip", Box::new(GzipEncoder::new(reply.as_bytes()))),
        ("zstd", Box::new(ZstdEncoder::new(reply.as_bytes()))),
    ];
    for (encoding, mut encoder) in encoders {
        let mut agent = rig.post(MESSAGES, json!({"model": "m"})).await;
        let (mut provider, ..) = rig.accept().await;
        provider
            .write_all(
                format!("HTTP/1.0 200 OK\r\ncontent-encoding: {encoding}\r\n\r\n").as_bytes(),
            )
            .await
            .unwrap();
        tokio::io::copy(&mut encoder, &mut provider).await.unwrap();
        drop(provider);
        assert!(read_all(&mut agent).await.ends_with(&reply));
    }
    assert_eq!(rig.record().await.cost_usd, Some(0.0142));
}

#[tokio::test]
async fn missing_usage_is_never_charged_as_zero() {
    let started =
        events(&[json!({"message": {"usage": {"input_tokens": 100, "output_tokens": 1}}})]);
    for (source, reply) in [
        ("model.budget_usd = 5", "{}"),
        ("model.budget_usd = 5", &started),
        ("", "{}"),
    ] {
        let rig = Rig::new("anthropic", source).await;
        rig.exchange(MESSAGES, json!({"model": "m", "max_tokens": 1000}), reply)
            .await;
        let record = rig.record().await;
        assert_eq!(
            (
                record.unmetered_calls,
                record.output_tokens,
                record.cost_usd.map(f64::floor)
            ),
            (1, None, (!source.is_empty()).then_some(1.0))
        );
        assert!(
            crate::state::ledger::Month::read(&rig.state, &crate::state::ledger::today())
                .unwrap()
                .totals("")
                .0
                > 0
        );
    }
}

#[tokio::test]
async fn a_call_that_the_agent_cancels_gives_its_reservation_back_once_its_usage_is_known() {
    let rig = Rig::new("anthropic", "model.budget_usd = 5").await;
    let agent = rig.post(MESSAGES, json!({"model": "m"})).await;
    let (provider, ..) = rig.accept().await;
    drop(agent);
    wait(5).await;
    answer(provider, &used(1)).await;
    assert_eq!(rig.record().await.cost_usd, Some(0.0011));
}

#[tokio::test]
async fn an_abandoned_call_that_never_ends_is_cut_and_charged_in_full() {
    let rig = Rig::new("anthropic", "model.budget_usd = 5").await;
    let agent = rig.post(MESSAGES, json!({"model": "m"})).await;
    let (mut provider, ..) = rig.accept().await;
    drop(agent);
    wait(31).await;
    assert_eq!(provider.read(&mut [0]).await.unwrap(), 0);
    assert!((4.99..=5.0).contains(&rig.record().await.cost_usd.unwrap()));
}

#[tokio::test]
async fn the_chunk_with_the_usage_reaches_only_an_agent_that_asked_for_it() {
    let reply = events(&[
        json!({"choices": [{"delta": {"content": "hi"}}]}),
        json!({"choices": [], "usage": {"completion_tokens": 5}}),
    ]);
    for asked in [false, true] {
        let rig = Rig::new("openai", "").await;
        let (_, got) = rig
            .exchange(
                "/v1/chat/completions",
                json!({"stream": true, "stream_options": {"include_usage": asked}}),
                &reply,
            )
            .await;
        assert_eq!(
            (
                got.contains("hi"),
                got.contains("usage"),
                rig.record().await.output_tokens
            ),
            (true, asked, Some(5))
        );
    }
}
