//! Bedrock, Vertex and Azure, with the clouds' own SDKs as the judge of what is sent.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::harness::packages::downloaded;
use crate::harness::provider::{KEY_PARTS, Provider, in_stack, key};
use crate::harness::{Node, Ran};

/// Defines `ask MODEL [STREAM]`, which prints the reply of one call in Anthropic's dialect.
pub const ASK: &str = r#"ask() { curl -sS "$ANTHROPIC_BASE_URL/v1/messages" -H "x-api-key: $ANTHROPIC_API_KEY" \
    -d '{"model": "'"$1"'", "stream": '"${2:-false}"', "max_tokens": 100, "messages": [{"role": "user", "content": "hi"}]}'; echo; }
"#;

impl Node {
    /// Points every cloud's addresses at the scripted one, and gives no credentials.
    pub fn at_cloud(self, cloud: &Provider) -> Self {
        let url = &cloud.url;
        self.with_env("AWS_REGION", "eu-west-1")
            .with_env("AWS_ENDPOINT_URL_BEDROCK_RUNTIME", url)
            .with_env("AWS_BEDROCK_BASE_URL", format!("{url}/mantle/openai/v1"))
            .with_env("CLOUD_ML_REGION", "europe-west1")
            .with_env("ANTHROPIC_VERTEX_PROJECT_ID", "acme-ai")
            .with_env("ANTHROPIC_VERTEX_BASE_URL", format!("{url}/v1"))
            .with_env("GOOGLE_VERTEX_BASE_URL", url)
            .with_env("AZURE_OPENAI_ENDPOINT", url)
            .with_env("ANTHROPIC_FOUNDRY_BASE_URL", format!("{url}/anthropic"))
    }

    pub fn with_lasting_keys(self) -> Self {
        self.with_env("AWS_ACCESS_KEY_ID", "AKIDLASTING")
            .with_env("AWS_SECRET_ACCESS_KEY", key())
            .with_env("CLOUDSDK_AUTH_ACCESS_TOKEN", key())
            .with_env("AZURE_OPENAI_API_KEY", key())
            .with_env("ANTHROPIC_FOUNDRY_API_KEY", key())
    }
}

pub fn header<'a>(request: &'a Value, name: &str) -> Option<&'a str> {
    let mut headers = request["headers"].as_array().unwrap().iter();
    let found = headers.find(|header| header[0].as_str().unwrap().eq_ignore_ascii_case(name))?;
    found[1].as_str()
}

/// What must be the same, whoever sent the request.
fn essence(request: &Value) -> Value {
    let scheme = header(request, "authorization").and_then(|value| value.split(' ').next());
    let path = request["path"].as_str().unwrap();
    let signature = &request["signature"];
    assert_eq!(signature["sent"], signature["botocore"], "{request}");
    json!({
        // boto3 escapes a colon, and Anthropic's client doesn't.
        "path": path.replace("%3A", ":"),
        "body": request["body"],
        "status": request["status"],
        "betas": header(request, "anthropic-beta"),
        "scheme": scheme,
        "has_key": header(request, "api-key").or(header(request, "x-api-key")).is_some(),
        "scope": [signature["region"], signature["service"]],
    })
}

/// Returns the requests of the turn.
fn sends_what_the_sdks_send(
    node: &Node,
    cloud: &Provider,
    case: &str,
    provider: &str,
) -> Vec<Value> {
    let clients = in_stack("cloud_clients.py");
    let python = downloaded("clouds/bin/python");
    node.host(&format!(
        "AWS_EC2_METADATA_DISABLED=true AWS_DEFAULT_REGION=$AWS_REGION ANTHROPIC_BEDROCK_BASE_URL={} \
         {} -B {clients} {case} direct",
        cloud.url,
        python.display()
    ));
    let direct = cloud.requests();
    node.host(&format!(
        "cp -r {}/. {clients} .",
        downloaded("sdks").display()
    ));
    let options = format!("--provider {provider} --workspace .");
    node.sh(
        &options,
        &format!("python3 -B cloud_clients.py {case} brokered"),
    )
    .ok();
    let brokered = cloud.requests().split_off(direct.len());
    assert!(direct.len() >= 4 && direct.len() == brokered.len());
    for (theirs, ours) in direct.iter().zip(&brokered) {
        assert_eq!(essence(ours), essence(theirs));
    }
    brokered
}

fn cost_and_calls(node: &Node) -> Value {
    let model = node.last_receipt()["model"].take();
    json!([model["cost_usd"], model["calls"], model["output_tokens"]])
}

#[test]
fn bedrock_gets_what_boto3_and_anthropics_client_send_under_botocores_signature() {
    let cloud = Provider::cloud(&[]);
    let node = Node::new().at_cloud(&cloud).with_lasting_keys();
    let arn = "arn:aws:bedrock:eu-west-1:123456789012:application-inference-profile/a1b2";
    node.agentnode(&format!(
        "config set llm.providers.bedrock.model_ids.claude-sonnet-5-5 {arn}"
    ))
    .ok();
    let sent = sends_what_the_sdks_send(&node, &cloud, "bedrock", "bedrock");
    assert!(
        sent.iter()
            .all(|request| request["signature"]["service"] == "bedrock")
    );
    // Two calls to Opus at $0.000858, and one to Sonnet at $0.000429, each a tenth dearer in a region.
    assert_eq!(cost_and_calls(&node), json!([0.0023595, 3, 60]));
}

#[test]
fn mantle_gets_what_anthropics_and_openais_clients_for_it_send() {
    let cloud = Provider::cloud(&[]);
    let node = Node::new().at_cloud(&cloud).with_lasting_keys();
    let url = format!("{}/mantle/anthropic", cloud.url);
    let node = node.with_env("ANTHROPIC_BEDROCK_MANTLE_BASE_URL", url);
    let sent = sends_what_the_sdks_send(&node, &cloud, "mantle", "bedrock");
    assert!(
        sent.iter()
            .all(|request| request["signature"]["service"] == "bedrock-mantle")
    );
}

#[test]
fn vertex_gets_what_anthropics_and_googles_clients_for_it_send() {
    let cloud = Provider::cloud(&[]);
    let node = Node::new().at_cloud(&cloud).with_lasting_keys();
    sends_what_the_sdks_send(&node, &cloud, "vertex", "vertex");
    let model = node.last_receipt()["model"].take();
    // Four completions, and four texts that were embedded.
    assert_eq!(
        json!([model["calls"], model["input_tokens"]]),
        json!([6, 800])
    );
    assert!(model["cost_usd"].is_number(), "{model}");
}

#[test]
fn azure_gets_what_openais_and_anthropics_clients_for_it_send() {
    let cloud = Provider::cloud(&[]);
    let node = Node::new().at_cloud(&cloud).with_lasting_keys();
    let node = node.with_env("OPENAI_API_VERSION", "2025-04-01-preview");
    node.agentnode("config set llm.providers.azure.model_ids.gpt-6.1-sol prod-coder")
        .ok();
    let sent = sends_what_the_sdks_send(&node, &cloud, "azure", "azure");
    let path = "/openai/deployments/prod-coder/chat/completions?api-version=2025-04-01-preview";
    assert_eq!(sent[3]["path"], path);
    assert!(node.last_receipt()["model"]["cost_usd"].is_number());
}

#[test]
fn real_agents_work_on_each_cloud_with_no_key_of_their_makers() {
    for (agent, provider, path) in [
        (
            "claude",
            "bedrock",
            "/model/eu.anthropic.claude-opus-5-5/invoke-with-response-stream",
        ),
        (
            "claude",
            "vertex",
            "/v1/projects/acme-ai/locations/europe-west1/publishers/anthropic/models/claude-opus-5-5:streamRawPredict",
        ),
        ("claude", "azure", "/anthropic/v1/messages?beta=true"),
        ("codex", "azure", "/openai/v1/responses"),
        ("codex", "bedrock", "/mantle/openai/v1/responses"),
    ] {
        let cloud = Provider::cloud(&["--run", "echo new > a"]);
        let node = Node::new()
            .at_cloud(&cloud)
            .with_lasting_keys()
            .with_repository(&[("a", "old\n")]);
        node.write(
            "../state/policy.toml",
            &format!("model.providers = ['{provider}']"),
        );
        let said = node
            .agentnode(&format!(
                "run --agent {agent} --provider {provider} --budget 5 go"
            ))
            .ok();
        assert!(said.contains("MOCK_DONE"), "{said}");
        assert!(node.agentnode("diff").ok().contains("-old\n+new\n"));
        let requests = cloud.requests();
        assert!(
            requests.len() == 2 && requests.iter().all(|request| request["path"] == path),
            "{requests:?}"
        );
        let model = node.last_receipt()["model"].take();
        assert!(
            model["output_tokens"] == 40 && model["cost_usd"].as_f64() > Some(0.0),
            "{model}"
        );
    }
}

#[test]
fn claude_code_asks_bedrock_for_what_it_would_ask_for_by_itself() {
    let cloud = Provider::cloud(&["--run", "true"]);
    let node = Node::new()
        .at_cloud(&cloud)
        .with_lasting_keys()
        .with_repository(&[]);
    let fields_and_betas = || {
        let body = cloud.requests().pop().unwrap()["body"].take();
        let betas = body["anthropic_beta"].as_array().unwrap().iter();
        let betas = betas.map(|beta| beta.as_str().unwrap().to_owned());
        BTreeSet::from_iter(body.as_object().unwrap().keys().cloned().chain(betas))
    };
    let place = cloud.url.replace("http://127.0.0.1", "localhost");
    let [start, end] = KEY_PARTS;
    let by_itself = format!(
        "CLAUDE_CODE_USE_BEDROCK=1 CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1 AWS_REGION=eu-west-1 \
         ANTHROPIC_BEDROCK_BASE_URL=http://{place} AWS_BEARER_TOKEN_BEDROCK={start}''{end} \
         claude --model eu.anthropic.claude-opus-5-5 --print go < /dev/null"
    );
    node.sh(&format!("--image claude --allow {place}"), &by_itself)
        .ok();
    let own = fields_and_betas();
    node.agentnode("run --agent claude --provider bedrock go")
        .ok();
    // Bedrock takes that flag too. It names a setting that both requests have.
    let extra = Vec::from_iter(fields_and_betas().difference(&own).cloned());
    assert_eq!(extra, ["effort-2025-11-24"]);
}

#[test]
fn claude_code_retries_a_stream_that_bedrock_throttles() {
    let cloud = Provider::cloud(&["--faults", "429@first,529"]);
    let node = Node::new()
        .at_cloud(&cloud)
        .with_lasting_keys()
        .with_repository(&[]);
    let run = "run --agent claude --provider bedrock --session work go";
    assert!(node.agentnode(run).ok().contains("MOCK_DONE"));
    let requests = cloud.requests();
    assert_eq!(node.last_receipt()["model"]["output_tokens"], 40);
    // A later turn of the session needs no key of Anthropic's either.
    node.agentnode("run --session work again").ok();
    assert!(cloud.requests().len() > requests.len());
}

#[test]
fn caps_and_lists_hold_at_a_cloud() {
    let cloud = Provider::cloud(&["--insist"]);
    let node = Node::new().at_cloud(&cloud).with_lasting_keys();
    let options = "--provider bedrock --model claude-opus-5-5 --tools Read";
    let script = format!("{ASK} ask eu.anthropic.claude-fable-5-2; ask claude-opus-5-5 true");
    let said = node.sh(options, &script).ok();
    assert!(
        said.contains("doesn't allow the model") && said.contains("message_stop"),
        "{said}"
    );
    assert!(
        !said.contains("\"tool_use\"") && cloud.requests().len() == 1,
        "{said}"
    );

    let script =
        format!("{ASK} ask some-arn; for call in $(seq 20); do ask claude-opus-5-5 true; done");
    let ran = node.sh("--provider bedrock --budget 0.006", &script);
    assert!(
        ran.stderr
            .contains("llm.providers.bedrock.model_ids.MODEL some-arn"),
        "{ran:?}"
    );
    let receipt = node.last_receipt();
    assert!(
        receipt["model"]["cost_usd"].as_f64() <= Some(0.006),
        "{receipt}"
    );
    assert!(
        (2..8).contains(&cloud.requests().len()) && ran.stderr.contains("budget"),
        "{ran:?}"
    );
}

#[test]
fn a_models_name_cannot_lead_to_another_route_and_a_missing_one_is_named() {
    let cloud = Provider::cloud(&[]);
    let node = Node::new().at_cloud(&cloud).with_lasting_keys();
    for provider in ["bedrock", "vertex", "azure"] {
        let script =
            format!("{ASK} for name in .. a?b a%2F.. 'a#' ''; do ask \"$name\"; done; ask missing");
        let ran = node.sh(&format!("--provider {provider}"), &script);
        assert_eq!(
            ran.stdout.matches("is not the id of a model").count(),
            5,
            "{ran:?}"
        );
        ran.fails(
            0,
            &format!("config set llm.providers.{provider}.model_ids.missing ID"),
        );
    }
    let said = node
        .sh(
            "--provider vertex",
            &format!("{ASK} ask a/../../b; ask m:other"),
        )
        .ok();
    assert_eq!(said.matches("is not the id of a model").count(), 2);
    assert_eq!(cloud.requests().len(), 3);
}

#[test]
fn a_clouds_credentials_and_hosts_are_kept_from_the_turns_that_have_it_and_from_no_others() {
    let cloud = Provider::cloud(&[]);
    let node = Node::new().at_cloud(&cloud).with_lasting_keys();
    let port = cloud.url.rsplit(':').next().unwrap();
    for (option, refusal) in [
        (
            "--env AWS_SECRET_ACCESS_KEY".to_owned(),
            "would put a provider's key",
        ),
        (
            format!("--allow localhost:{port}"),
            "only through the broker",
        ),
    ] {
        node.sh(&option, "true").ok();
        node.sh(&format!("--provider bedrock {option}"), "true")
            .fails(125, refusal);
    }
    // The key of a stand-in for S3 is no secret of the user's.
    node.sh(
        "--provider bedrock --env AWS_SECRET_ACCESS_KEY=minioadmin",
        "true",
    )
    .ok();
}

#[test]
fn a_makers_own_provider_serves_its_agent_if_it_is_named_beside_a_cloud() {
    let (cloud, maker) = (Provider::cloud(&[]), Provider::running("true"));
    let node = Node::new()
        .at_cloud(&cloud)
        .with_lasting_keys()
        .with_repository(&[]);
    let node = node.with_env("CLAUDE_CODE_USE_BEDROCK", "1");
    node.agentnode("run --agent claude go")
        .fails(125, "add `--provider bedrock`");
    let node = node.with_provider(&maker.url);
    Ran::of(
        &mut node
            .command("run --agent claude --provider anthropic --provider bedrock go".split(' ')),
    )
    .ok();
    assert_eq!((maker.requests().len(), cloud.requests().len()), (2, 0));
}

#[test]
fn the_cloud_that_is_named_gets_the_agents_calls_or_nobody_does() {
    let (cloud, maker) = (
        Provider::cloud(&["--run", "touch new"]),
        Provider::running("touch old"),
    );
    let node = Node::new().at_cloud(&cloud).with_lasting_keys();
    let node = node.with_provider(&maker.url).with_repository(&[]);
    node.agentnode("run --agent codex --provider vertex go")
        .fails(125, "vertex can't serve the agent codex");

    node.agentnode("run --agent claude --id direct go").ok();
    node.agentnode("run --from direct --provider bedrock --id moved again")
        .ok();
    node.agentnode("run --from moved --provider vertex again")
        .ok();
    assert_eq!((maker.requests().len(), cloud.requests().len()), (2, 4));
    assert_eq!(
        node.last_receipt()["model"]["at_clouds"],
        json!([{"provider": "vertex", "host": "127.0.0.1", "model": "claude-opus-5-5"}])
    );
    let shown = node.agentnode("receipt show moved").ok();
    assert!(
        shown.contains("eu.anthropic.claude-opus-5-5 at 127.0.0.1"),
        "{shown}"
    );

    node.write("../state/policy.toml", "model.providers = ['bedrock']");
    node.agentnode("run --agent claude go")
        .fails(125, "use `--provider bedrock`");
}

#[test]
fn a_list_of_bedrocks_ids_keeps_calls_in_a_geography_in_a_project_that_is_set_up_for_bedrock() {
    let cloud = Provider::cloud(&["--run", "true"]);
    let settings = r#"{"env": {"CLAUDE_CODE_USE_BEDROCK": "1", "AWS_REGION": "us-east-1"}}"#;
    let node = Node::new().at_cloud(&cloud).with_lasting_keys();
    let node = node.with_repository(&[(".claude/settings.json", settings)]);
    node.write("../state/policy.toml", "model.models = ['eu.anthropic.*']");
    let last_model = || node.last_receipt()["model"]["at_clouds"][0]["model"].take();
    for (option, model) in [
        ("", "eu.anthropic.claude-opus-5-5"),
        (
            "--model eu.anthropic.claude-haiku-*",
            "eu.anthropic.claude-haiku-5-5",
        ),
        (
            "--model claude-sonnet-4-5",
            "eu.anthropic.claude-sonnet-4-5-20250929-v1:0",
        ),
    ] {
        node.agentnode(&format!(
            "run --agent claude --provider bedrock {option} go"
        ))
        .ok();
        assert_eq!(last_model(), model);
    }
    let script = format!("{ASK} ask global.anthropic.claude-opus-5-5");
    let said = node.sh("--provider bedrock", &script).ok();
    assert!(said.contains("doesn't allow the model"), "{said}");

    let set = |name: &str, model: &str| {
        node.agentnode(&format!(
            "config set llm.providers.{name}.model_ids.{model} own"
        ))
    };
    set("bedrock", "claude-opus-5-5").ok();
    assert!(
        set("bedrock", "claude-haiku-5-5")
            .stderr
            .contains("gives one id to both")
    );
    assert!(
        set("bedrok", "claude-haiku-5-5")
            .stderr
            .contains("there is no provider")
    );
}
