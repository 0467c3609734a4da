use super::*;
use crate::policy::Dialect;

const CALL: &str = "POST /v1/messages HTTP/1.1\r\nhost: x\r\ncontent-length: 2\r\n\r\n{}";

async fn call(request: &str) -> (DuplexStream, TcpStream, String) {
    let rig = Rig::new("anthropic", "").await;
    let agent = rig.raw(request).await;
    let (provider, head, _) = rig.accept().await;
    // The ledger's directory must outlast the call.
    tokio::spawn(async move { rig.provider.accept().await.map(|_| drop(rig)) });
    (agent, provider, head)
}

#[tokio::test]
async fn the_real_key_replaces_whatever_the_agent_sent() {
    let (_agent, _provider, received) = call(
        "POST http://elsewhere.test/v1/messages?beta=true HTTP/1.1\r\nhost: elsewhere.test\r\nx-api-key: theirs\r\n\
         authorization: Bearer theirs\r\ncookie: theirs\r\nx-http-method-override: theirs\r\n\
         anthropic-beta: one\r\naccept-encoding: br\r\ncontent-length: 2\r\n\r\n{}",
    )
    .await;
    assert!(
        received.starts_with("POST /prefix/v1/messages?beta=true HTTP/1.1\r\n"),
        "{received}"
    );
    for expected in [
        &format!("x-api-key: {KEY}"),
        "anthropic-beta: one",
        "accept-encoding: identity",
    ] {
        assert!(received.contains(expected), "{received}");
    }
    assert!(
        !received.contains("theirs") && !received.contains("elsewhere"),
        "{received}"
    );
}

#[tokio::test]
async fn an_event_is_passed_on_before_the_next_exists_however_long_that_takes() {
    let (mut agent, mut provider, _) = call(CALL).await;
    provider
        .write_all(format!("{CHUNKED}5\r\none\n\n\r\n").as_bytes())
        .await
        .unwrap();
    assert!(read_until(&mut agent, "one\n\n").await.contains("one\n\n"));
    wait(3600).await;
    provider
        .write_all(b"5\r\ntwo\n\n\r\n0\r\n\r\n")
        .await
        .unwrap();
    assert!(
        read_until(&mut agent, "0\r\n\r\n")
            .await
            .ends_with("two\n\n\r\n0\r\n\r\n")
    );
}

#[tokio::test]
async fn an_upstream_cut_is_not_given_a_clean_ending() {
    let (mut agent, mut provider, _) = call(CALL).await;
    provider
        .write_all(format!("{CHUNKED}5\r\none\n\n\r\n").as_bytes())
        .await
        .unwrap();
    read_until(&mut agent, "one\n\n\r\n").await;
    drop(provider);
    assert_eq!(read_until(&mut agent, "0\r\n\r\n").await, "");
}

#[tokio::test]
async fn a_redirect_is_neither_followed_nor_shown() {
    let elsewhere = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    elsewhere.set_nonblocking(true).unwrap();
    let (mut agent, mut provider, _) = call(CALL).await;
    let redirect = format!(
        "HTTP/1.1 307 X\r\nlocation: http://{}/\r\ncontent-length: 0\r\n\r\n",
        elsewhere.local_addr().unwrap()
    );
    provider.write_all(redirect.as_bytes()).await.unwrap();
    let reply = read_until(&mut agent, "}}").await;
    assert!(
        reply.starts_with("HTTP/1.1 502") && !reply.contains("location"),
        "{reply}"
    );
    assert!(elsewhere.accept().is_err());
}

#[tokio::test]
async fn a_key_that_the_provider_echoes_is_masked() {
    let (mut agent, mut provider, _) = call(CALL).await;
    let reply = format!(
        "HTTP/1.1 401 X\r\nrequest-id: {KEY}\r\nset-cookie: a\r\ncontent-length: {}\r\n\r\n{KEY}!",
        KEY.len() + 1
    );
    provider.write_all(reply.as_bytes()).await.unwrap();
    let reply = read_until(&mut agent, "!").await;
    assert!(
        reply.starts_with("HTTP/1.1 401") && reply.contains("***!"),
        "{reply}"
    );
    assert!(!reply.contains(KEY) && !reply.contains("cookie"), "{reply}");
}

#[tokio::test]
async fn refusals_come_in_the_providers_shape() {
    let oversized = format!(
        "POST /v1/responses HTTP/1.1\r\ncontent-length: {}\r\n\r\n{}",
        MAX_REQUEST + 1,
        " ".repeat(MAX_REQUEST + 1)
    );
    for (provider, request, status, shape) in [
        (
            "anthropic",
            "GET /v1/files HTTP/1.1\r\n\r\n",
            "404",
            r#"{"type":"error","error":{"type":"not_found_error""#,
        ),
        (
            "openai",
            "GET /v1/responses HTTP/1.1\r\nupgrade: WebSocket\r\n\r\n",
            "426",
            r#"{"error":{"message":"agentnode:"#,
        ),
        ("openai", &oversized, "413", "32 MiB"),
    ] {
        let mut agent = Rig::new(provider, "").await.raw(request).await;
        let reply = read_until(&mut agent, "}}").await;
        assert!(
            reply.starts_with(&format!("HTTP/1.1 {status}")) && reply.contains(shape),
            "{reply}"
        );
    }
}

#[test]
fn only_listed_routes_match() {
    let found =
        |method: &str, path| Route::find(Dialect::OpenAi, &method.parse().unwrap(), path).is_some();
    assert!(found("POST", "/responses") && found("GET", "/models/gpt-6.1-sol"));
    for (method, path) in [
        ("GET", "/responses"),
        ("DELETE", "/models/x"),
        ("POST", "/responses/resp_1/cancel"),
        ("POST", "/responses/../files"),
        ("GET", "/models/../files"),
        ("GET", "/models/.."),
        ("GET", "/models/a%2f..%2f..%2ffiles"),
        ("GET", "/models/a\\..\\..\\files"),
    ] {
        assert!(!found(method, path), "{method} {path}");
    }
}

#[test]
fn a_base_url_that_would_expose_the_key_is_refused_without_being_quoted() {
    let providers = Providers::default();
    let provider = providers.named("openai").unwrap();
    for url in [
        "http://hidden.test/v1",
        "https://user:hidden@a.test",
        "hidden.test",
        "ftp://hidden.test",
    ] {
        let error = Upstream::new(provider, url, real_key()).err().unwrap();
        assert!(
            error.message.contains("OPENAI_BASE_URL") && !error.message.contains("hidden"),
            "{error}"
        );
    }
}

#[test]
fn a_bearer_token_is_sent_as_one() {
    let providers = Providers::default();
    for (key, source, flags) in [
        (
            "token",
            KeySource::Variable("ANTHROPIC_AUTH_TOKEN".into()),
            None,
        ),
        (
            "sk-ant-oat01-fake",
            KeySource::Store,
            Some("oauth-2025-04-20"),
        ),
    ] {
        let upstream = Upstream::new(
            providers.named("anthropic").unwrap(),
            "http://localhost",
            Key {
                value: key.into(),
                source,
            },
        )
        .unwrap();
        let asked = crate::broker::request::Asked {
            method: &hyper::Method::POST,
            path: MESSAGES,
            query: Some("key=theirs&beta=true"),
            headers: &Default::default(),
            model: "m",
        };
        let endpoint = upstream.endpoint(Dialect::Anthropic).unwrap();
        let request = endpoint.prepare(asked, json!({})).unwrap();
        let header = |name| {
            request
                .headers
                .get(name)
                .map(|value| value.to_str().unwrap())
        };
        assert_eq!(
            (
                header("authorization"),
                header("x-api-key"),
                header("anthropic-beta")
            ),
            (Some(&*format!("Bearer {key}")), None, flags)
        );
        assert_eq!(request.url.query(), Some("beta=true"));
    }
}
