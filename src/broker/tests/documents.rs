//! Input that its size doesn't bound well, under a cap.

use std::io::Write;

use base64::Engine;

use super::*;

/// Its whole context would cost $5.
const MODEL: &str = "claude-opus-5-5";

fn pdf(pages: usize) -> String {
    pdf_with(pages, b"BT /F1 12 Tf (An invoice) Tj ET")
}

fn pdf_with(pages: usize, stream: &[u8]) -> String {
    let mut drawing = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::default());
    drawing.write_all(stream).unwrap();
    let objects = "3 0 obj << /Type /Page /Parent 2 0 R /Contents 4 0 R >> endobj\n".repeat(pages);
    let head = format!(
        "%PDF-1.7\n2 0 obj << /Type /Pages /Count {pages} >> endobj\n{objects}4 0 obj <<>> stream\n"
    );
    let file = [
        head.as_bytes(),
        &drawing.finish().unwrap(),
        b"\nendstream endobj\n%%EOF",
    ]
    .concat();
    base64::engine::general_purpose::STANDARD.encode(file)
}

fn asking_about(base64: &str) -> Value {
    let source = json!({"type": "base64", "media_type": "application/pdf", "data": base64});
    json!({"model": MODEL, "max_tokens": 1000, "messages": [{"content": [{"type": "document", "source": source}]}]})
}

/// Plays the provider's route for counting. Without a count, it is a server that has no such route.
async fn count(rig: &Rig, route: &str, tokens: Option<u64>) {
    let (mut provider, head, _) = rig.accept().await;
    assert!(head.lines().next().unwrap().contains(route), "{head}");
    match tokens {
        Some(tokens) => answer(provider, &json!({"input_tokens": tokens}).to_string()).await,
        None => provider
            .write_all(error_reply(404, "No such route").as_bytes())
            .await
            .unwrap(),
    }
}

/// In dollars, for the call that is now sent.
async fn reserved(rig: &Rig) -> f64 {
    let _call = rig.accept().await;
    crate::policy::usd(ledger::totals(rig).1)
}

#[tokio::test]
async fn a_short_pdf_fits_a_small_cap_whether_or_not_the_provider_counts_it() {
    for (tokens, expected) in [(Some(2000), 0.03..0.04), (None, 0.05..0.06)] {
        let rig = Rig::new("anthropic", "model.budget_usd = 4").await;
        let _agent = rig.post(MESSAGES, asking_about(&pdf(1))).await;
        count(&rig, "/v1/messages/count_tokens", tokens).await;
        let reserved = reserved(&rig).await;
        assert!(expected.contains(&reserved), "{reserved}");
    }
}

#[tokio::test]
async fn a_pdf_in_openais_formats_fits_too() {
    let file = json!({"file_data": format!("data:application/pdf;base64,{}", pdf(1))});
    for (path, key) in [(CHAT.1, "messages"), (RESPONSES.1, "input")] {
        let rig = Rig::new("openai", "model.budget_usd = 4").await;
        let _agent = rig
            .post(
                path,
                json!({"model": "gpt-6.3-astra", key: [{"content": [file]}]}),
            )
            .await;
        if path == RESPONSES.1 {
            count(&rig, "/responses/input_tokens", Some(2000)).await;
        }
        assert!(
            rig.accept()
                .await
                .1
                .contains(path.trim_start_matches("/v1"))
        );
    }
}

#[tokio::test]
async fn a_document_that_could_pass_the_cap_is_not_sent() {
    for (document, tokens) in [
        (pdf(1), Some(900_000)),
        (pdf(150), None),
        ("bm90IGEgUERG".into(), None),
    ] {
        let rig = Rig::new("anthropic", "model.budget_usd = 4").await;
        let mut agent = rig.post(MESSAGES, asking_about(&document)).await;
        count(&rig, "count_tokens", tokens).await;
        assert!(read_all(&mut agent).await.contains("model.budget_usd"));
        assert!(
            rig.record()
                .await
                .warnings
                .iter()
                .any(|warning| warning.contains("could have cost $"))
        );
    }
}

#[test]
fn a_stream_too_large_to_unpack_may_be_a_picture_and_may_not_be_text() {
    let tokens = |byte| {
        let base64 = pdf_with(1, &vec![byte; 5 << 20]).into();
        media::tokens(&[media::Media {
            media_type: "application/pdf".into(),
            base64,
        }])
    };
    assert_eq!([tokens(0xff), tokens(b' ')], [Some(6000), None]);
}

#[tokio::test]
async fn a_count_that_the_provider_is_too_busy_for_is_asked_for_again() {
    let rig = Rig::new("anthropic", "model.budget_usd = 4").await;
    let _agent = rig.post(MESSAGES, asking_about(&pdf(150))).await;
    rig.accept()
        .await
        .0
        .write_all(error_reply(529, "Overloaded").as_bytes())
        .await
        .unwrap();
    let counted = tokio::time::timeout(
        Duration::from_secs(60),
        count(&rig, "count_tokens", Some(200_000)),
    );
    counted.await.unwrap();
    assert!((1.0..1.1).contains(&reserved(&rig).await));
}

#[tokio::test]
async fn a_long_resumed_conversation_is_counted_before_it_is_refused() {
    let rig = Rig::new("anthropic", "model.budget_usd = 2").await;
    let history = json!({"model": MODEL, "max_tokens": 1000, "messages": [{"content": "word ".repeat(168_000)}]});
    let (_agent, ()) = tokio::join!(
        rig.post(MESSAGES, history),
        count(&rig, "count_tokens", Some(210_000))
    );
    assert!((1.05..1.2).contains(&reserved(&rig).await));
}
