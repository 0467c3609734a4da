//! Embeddings, a gateway's headers, and model calls over WebSockets.

use serde_json::json;

use crate::clouds::header;
use crate::harness::Node;
use crate::harness::packages::downloaded;
use crate::harness::provider::Provider;

#[test]
fn the_sdks_embeddings_are_metered_and_a_model_call_over_a_websocket_is_declined() {
    let provider = Provider::running("true");
    let node = Node::new()
        .with_provider(&provider.url)
        .with_gemini(&provider.url);
    node.host(&format!("cp -r {}/. .", downloaded("sdks").display()));
    let script = r#"python3 -B -c '
import openai
from google import genai
gpt, gemini = openai.OpenAI(), genai.Client()
print(gpt.embeddings.create(model="text-embedding-3-large", input=["a", "b"]).data[1].embedding)
print(gemini.models.embed_content(model="gemini-embedding-001", contents=["a", "b", "c"]).embeddings[2].values)
for connect in (gpt.responses.connect, lambda: gpt.realtime.connect(model="m")):
    try: connect().enter()
    except Exception as error: print("426" in str(error))'"#;
    let options = "--provider openai --provider gemini --tools Read --budget 1 --workspace .";
    assert_eq!(
        node.sh(options, script).ok(),
        "[0.5, -0.25]\n[0.5, -0.25]\nTrue\nTrue\n"
    );
    let model = node.last_receipt()["model"].take();
    // 200 tokens at $0.13 a million, and 300 at $0.15.
    assert_eq!(
        json!([model["calls"], model["input_tokens"], model["cost_usd"]]),
        json!([2, 500, 0.000071])
    );
    assert_eq!(provider.requests().len(), 2);
}

#[test]
fn embeddings_are_held_to_the_lists_and_the_cap() {
    let provider = Provider::running("true");
    let node = Node::new()
        .with_provider(&provider.url)
        .with_gemini(&provider.url);
    let script = r#"call() { curl -s -o /dev/null -w '%{http_code} ' -d @- $1; }
        batch=$GOOGLE_GEMINI_BASE_URL/v1beta/models/gemini-embedding-001:batchEmbedContents
        echo '{"model": "text-embedding-3-large", "input": "a"}' | call $OPENAI_BASE_URL/embeddings
        echo '{"requests": [{"model": "models/gemini-embedding-2"}]}' | call $batch
        echo '{"requests": [{"content": {"parts": [{"file_data": {"file_uri": "https://a.test"}}]}}]}' | call $batch
        for size in 10 900000; do
            python3 -c "print('{\"model\": \"text-embedding-3-small\", \"input\": \"%s\"}' % ('a' * $size))" | call $OPENAI_BASE_URL/embeddings
        done"#;
    let models = "--model text-embedding-3-small --model gemini-embedding-001";
    let ran = node.sh(
        &format!("--provider openai --provider gemini {models} --budget 0.01"),
        script,
    );
    assert!(
        ran.stdout.starts_with("403 403 403 200 ") && ran.stderr.contains("budget"),
        "{ran:?}"
    );
    assert_eq!(provider.requests().len(), 1);
}

#[test]
fn a_gateways_headers_are_added_on_the_host_and_go_to_their_own_provider_alone() {
    let provider = Provider::running("true");
    let node = Node::new()
        .with_provider(&provider.url)
        .with_env("DEEPSEEK_BASE_URL", &provider.url)
        .with_env("DEEPSEEK_API_KEY", crate::harness::provider::key())
        .with_env(
            "ANTHROPIC_CUSTOM_HEADERS",
            "X-Team: platform\r\nGateway-Key: gw-0123456789\r\n",
        )
        .with_env("OPENAI_ORG_ID", "org-acme")
        .with_env("OPENAI_PROJECT_ID", "proj_agents");
    let script = r#"env | grep -c -e gw-0123 -e org-acme -e proj_agents
        for url in $ANTHROPIC_BASE_URL/v1/messages $OPENAI_BASE_URL/responses $DEEPSEEK_BASE_URL/responses; do
            curl -s -H 'X-Team: other' -H 'OpenAI-Project: other' -d '{"model": "gw-0123456789"}' $url | grep -o '"model": "[^"]*"'
        done"#;
    let said = node
        .sh(
            "--provider anthropic --provider openai --provider deepseek",
            script,
        )
        .ok();
    assert!(
        said.starts_with("0\n\"model\": \"*************\"\n"),
        "{said}"
    );
    let requests = provider.requests();
    let names = [
        "x-team",
        "gateway-key",
        "openai-organization",
        "openai-project",
    ];
    let sent: Vec<_> = requests
        .iter()
        .map(|request| names.map(|name| header(request, name).unwrap_or("")))
        .collect();
    assert_eq!(
        sent,
        [
            ["platform", "gw-0123456789", "", ""],
            ["", "", "org-acme", "proj_agents"],
            [""; 4]
        ]
    );
}
