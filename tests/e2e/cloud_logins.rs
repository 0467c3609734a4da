//! The clouds' credentials: where they come from, their renewal, and that none enters a turn.

use serde_json::{Value, json};

use crate::clouds::{ASK, header};
use crate::harness::provider::{KEY_PARTS, Provider, key};
use crate::harness::{Node, command_lines, finish};

/// What every issued secret starts with. In two parts, so that a script can look for it without holding it.
const ISSUED: [&str; 2] = ["issued-", "canary-"];
const TENANT: &str = "72f988bf-0000";

/// A login for each cloud, whose credentials the scripted one issues.
fn signed_in(cloud: &Provider) -> Node {
    let node = Node::new().at_cloud(cloud);
    let url = &cloud.url;
    node.write(
        "../home/.aws/config",
        "[profile work]\r\nrole_arn = arn:aws:iam::123456789012:role/agent\r\nsource_profile = own\r\n",
    );
    let own = format!(
        "[own]\naws_access_key_id = AKIDLASTING\naws_secret_access_key = {}\n",
        key()
    );
    node.write("../home/.aws/credentials", &own);
    let user = json!({
        "type": "authorized_user",
        "client_id": "gcloud",
        "client_secret": "public",
        "refresh_token": key(),
        "quota_project_id": "acme-billing",
        "token_uri": format!("{url}/issue/google"),
    });
    let path = "../home/.config/gcloud/application_default_credentials.json";
    node.write(path, &format!("\u{feff}{user}\r\n"));
    node.with_env("AWS_PROFILE", "work")
        .with_env("AWS_ENDPOINT_URL_STS", format!("{url}/issue/sts"))
        .with_env("AZURE_AUTHORITY_HOST", url)
        .with_env("AZURE_TENANT_ID", TENANT)
        .with_env("AZURE_CLIENT_ID", "app")
        .with_env("AZURE_CLIENT_SECRET", key())
}

/// `i` for a credential that was issued, and the first digit of each call's status.
fn story(cloud: &Provider) -> String {
    let told = |request: &Value| match request["issuer"] == true {
        true => 'i',
        false => request["status"].to_string().remove(0),
    };
    cloud.requests().iter().map(told).collect()
}

#[test]
fn a_token_that_expires_while_claude_code_works_is_renewed_and_the_call_goes_again() {
    for provider in ["bedrock", "vertex", "azure"] {
        let cloud = Provider::cloud(&["--uses", "2", "--run", "touch one", "--then", "touch two"]);
        let node = signed_in(&cloud).with_repository(&[]);
        let ran = node.agentnode(&format!(
            "run --agent claude --provider {provider} --budget 5 go"
        ));
        assert!(
            ran.stdout.contains("MOCK_DONE") && !ran.stderr.contains("rejected"),
            "{ran:?}"
        );
        assert_eq!(story(&cloud), "i224i2", "{provider}");
        let model = node.last_receipt()["model"].take();
        assert_eq!(
            json!([model["calls"], model["output_tokens"]]),
            json!([3, 60])
        );
    }
}

#[test]
fn a_token_is_renewed_before_the_end_that_its_issuer_gave() {
    for provider in ["bedrock", "azure"] {
        let cloud = Provider::cloud(&["--life", "4"]);
        let script = format!("{ASK} sleep 4; ask m");
        let said = signed_in(&cloud)
            .sh(&format!("--provider {provider}"), &script)
            .ok();
        assert!(said.contains("MOCK_DONE"), "{said}");
        assert_eq!(story(&cloud), "ii2", "{provider}");
    }
}

#[test]
fn no_credential_is_in_the_container_in_an_echo_or_in_what_is_stored() {
    let [key_start, key_end] = KEY_PARTS;
    let [issued_start, issued_end] = ISSUED;
    let script = format!(
        r#"{ASK} ask echo > /tmp/replies; ask echo true >> /tmp/replies; grep -c '\*\*\*\*\*\*\*\*' /tmp/replies > /tmp/masked
        echo called; read; cat /tmp/masked
        search() {{ grep -rlsaF -D skip -f <(printf %s%s $1 $2) /proc/[0-9]*/{{environ,cmdline}} /dev/shm /tmp /home /workspace /etc /run /var; }}
        search agentnode-bro kered-0 | grep -c environ | sed 's/^[1-9].*/the placeholder is found/'
        search {key_start} {key_end}; search {issued_start} {issued_end}; search ASIA ISSUED; search AKID LASTING; echo searched"#
    );
    for provider in ["bedrock", "vertex", "azure"] {
        let cloud = Provider::cloud(&[]);
        let node = signed_in(&cloud)
            .with_env("RUST_LOG", "trace")
            .with_repository(&[("a", "a")]);
        let turn = node.start(&format!("-vv --provider {provider} --workspace ."), &script);
        let outside = [node.description(), command_lines().join("\n")].concat();
        let ran = finish(turn);
        assert_eq!(
            ran.stdout, "3\nthe placeholder is found\nsearched\n",
            "{ran:#?}"
        );
        node.settle();
        let stored =
            node.host("find $AGENTNODE_CONFIG -type f -exec cat {} + | tr -cd '[:print:]'");
        assert!(stored.contains("********") && ran.stderr.contains("model call"));
        for place in [outside, ran.stderr, stored] {
            assert!(
                !place.contains(&key()) && !place.contains(&ISSUED.concat()),
                "{place}"
            );
        }
        let last = cloud.requests().pop().unwrap();
        assert!(last["headers"].to_string().contains(&ISSUED.concat()));
        let billed = (provider == "vertex").then_some("acme-billing");
        assert_eq!(header(&last, "x-goog-user-project"), billed);
    }
}

/// `set_up` is a script on the host, in which `$URL` is the scripted cloud and `$KEY` its key.
fn auth_test(provider: &str, set_up: &str) -> String {
    let cloud = Provider::cloud(&[]);
    let node = Node::bare()
        .at_cloud(&cloud)
        .with_env("URL", &cloud.url)
        .with_env("KEY", key());
    // Only the programs that the test puts there, and none that this machine has signed in.
    let path = "mkdir ~/bin; ln -s /bin/sh ~/bin; only() { PATH=~/bin $AGENTNODE \"$@\"; }";
    node.host(&format!(
        "{path}\n{set_up}\nonly auth test {provider} 2>&1 || echo status $?"
    ))
}

/// What `aws sso login` leaves behind.
fn single_sign_on(end: &str) -> String {
    format!(
        r#"mkdir -p ~/.aws/sso/cache; export AWS_PROFILE=work AWS_ENDPOINT_URL_SSO=$URL/issue/sso AWS_ENDPOINT_URL_SSO_OIDC=$URL/issue/oidc
        printf '%s\n' '[profile work]' 'sso_session = acme' 'sso_account_id = 123456789012' 'sso_role_name = agent' \
            '[sso-session acme]' 'sso_region = us-east-1' "sso_start_url = $URL/start" > ~/.aws/config
        printf '{{"accessToken": "%s", "expiresAt": "{end}"}}' $KEY > ~/.aws/sso/cache/$(printf acme | sha1sum | cut -c-40).json"#
    )
}

/// A key file, of whose key or of another the scripted cloud knows.
fn service_account(known: &str) -> String {
    format!(
        r#"cd; for name in own other; do openssl genpkey -quiet -algorithm RSA -out $name.pem; done
        openssl pkey -in {known}.pem -pubout | curl -sf --data-binary @- $URL/issue/public-key
        export GOOGLE_APPLICATION_CREDENTIALS=~/key.json
        printf '{{"type": "service_account", "project_id": "acme-ai", "client_email": "agent@iam.test",
            "private_key_id": "1", "private_key": "%s"}}' "$(sed -z 's/\n/\\n/g' own.pem)" > key.json"#
    )
}

#[test]
fn a_sign_on_that_has_ended_and_a_key_that_the_cloud_does_not_know_are_reported() {
    let said = auth_test("bedrock", &single_sign_on("2020-01-01T00:00:00Z"));
    assert!(
        said.contains("expired") && said.contains("aws sso login"),
        "{said}"
    );
    let said = auth_test("vertex", &service_account("other"));
    assert!(
        said.contains("rejected") && said.contains("status"),
        "{said}"
    );
}

#[test]
fn each_of_azures_keys_is_tried_and_a_profile_that_needs_a_person_says_what_to_do() {
    let keys = "export AZURE_OPENAI_API_KEY=$KEY ANTHROPIC_FOUNDRY_API_KEY=an-older-key \
        AZURE_OPENAI_ENDPOINT=$URL/openai/deployments/prod/chat/completions?api-version=2024-10-21";
    assert_eq!(
        auth_test("azure", keys),
        "azure: the key from AZURE_OPENAI_API_KEY is valid\n\
         azure: the key from ANTHROPIC_FOUNDRY_API_KEY was rejected\nstatus 1\n"
    );
    for lines in ["login_session = me", "role_arn = a\nmfa_serial = b"] {
        let set_up = format!("mkdir ~/.aws; echo '[default]\n{lines}' > ~/.aws/config");
        let said = auth_test("bedrock", &set_up);
        assert!(said.contains("aws configure export-credentials"), "{said}");
    }
}

#[test]
fn each_of_the_sdks_sources_of_credentials_is_used() {
    let machine =
        |cloud: &str| format!("only config set llm.providers.{cloud}.machine_identity true;");
    let process = r#"mkdir ~/.aws; printf '[default]\ncredential_process = /bin/cat %s/issued\n' ~ > ~/.aws/config
        printf '{"Version": 1, "AccessKeyId": "AKIDLASTING", "SecretAccessKey": "%s"}' $KEY > ~/issued"#;
    let web_identity = "printf %s $KEY > ~/jwt; export AWS_WEB_IDENTITY_TOKEN_FILE=~/jwt AWS_ENDPOINT_URL_STS=$URL/issue/sts \
        AWS_ROLE_ARN=arn:aws:iam::123456789012:role/ci";
    let container = "export AWS_CONTAINER_CREDENTIALS_FULL_URI=$URL/issue/container AWS_CONTAINER_AUTHORIZATION_TOKEN=$KEY";
    let federated_at_google = r#"printf %s $KEY > ~/jwt; export GOOGLE_APPLICATION_CREDENTIALS=~/adc.json
        printf '{"type": "external_account", "audience": "//iam.test/pool", "token_url": "%s/issue/google",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt", "credential_source": {"file": "%s/jwt"}}' $URL ~ > ~/adc.json"#;
    let impersonated = r#"export GOOGLE_APPLICATION_CREDENTIALS=~/as.json
        printf '{"type": "impersonated_service_account", "delegates": [],
            "service_account_impersonation_url": "%s/issue/serviceAccounts/agent@iam.test:generateAccessToken",
            "source_credentials": {"type": "authorized_user", "client_id": "gcloud", "client_secret": "public",
            "refresh_token": "%s", "token_uri": "%s/issue/google"}}' $URL $KEY $URL > ~/as.json"#;
    let federated = format!(
        "echo $KEY > ~/jwt; export AZURE_FEDERATED_TOKEN_FILE=~/jwt AZURE_AUTHORITY_HOST=$URL AZURE_TENANT_ID={TENANT} AZURE_CLIENT_ID=app"
    );
    let az = r#"printf '#!/bin/sh\necho %s\n' "'{\"accessToken\": \"$KEY\", \"expires_on\": 4102444800}'" > ~/bin/az; chmod +x ~/bin/az"#;
    for (provider, set_up, source) in [
        (
            "bedrock",
            "export AWS_BEARER_TOKEN_BEDROCK=$KEY",
            "AWS_BEARER_TOKEN_BEDROCK",
        ),
        (
            "bedrock",
            "echo $KEY | only auth set bedrock",
            "the key store",
        ),
        ("bedrock", process, "the AWS profile `default`"),
        (
            "bedrock",
            &single_sign_on("2099-01-01T00:00:00Z"),
            "the AWS profile `work`",
        ),
        (
            "bedrock",
            &format!(
                "{process}; sed -i 's/default/profile own/' ~/.aws/config; export AWS_DEFAULT_PROFILE=own"
            ),
            "the AWS profile `own`",
        ),
        ("bedrock", web_identity, "AWS_WEB_IDENTITY_TOKEN_FILE"),
        ("bedrock", container, "AWS_CONTAINER_CREDENTIALS_FULL_URI"),
        (
            "bedrock",
            &format!(
                "{} export AWS_EC2_METADATA_SERVICE_ENDPOINT=$URL",
                machine("bedrock")
            ),
            "this machine's role",
        ),
        (
            "bedrock",
            "export ANTHROPIC_BEDROCK_BASE_URL=$URL CLAUDE_CODE_SKIP_BEDROCK_AUTH=1 ANTHROPIC_AUTH_TOKEN=$KEY",
            "ANTHROPIC_AUTH_TOKEN",
        ),
        ("vertex", federated_at_google, "adc.json`"),
        ("vertex", &service_account("own"), "key.json`"),
        ("vertex", impersonated, "as.json`"),
        (
            "vertex",
            &format!(
                "{} export GCE_METADATA_HOST=${{URL#http://}}",
                machine("vertex")
            ),
            "this machine's service account",
        ),
        (
            "azure",
            "export AZURE_OPENAI_AD_TOKEN=$KEY AZURE_OPENAI_API_KEY=older",
            "AZURE_OPENAI_AD_TOKEN",
        ),
        (
            "azure",
            "export AZURE_OPENAI_API_KEY=$KEY AZURE_OPENAI_ENDPOINT=$URL/openai/v1/",
            "AZURE_OPENAI_API_KEY",
        ),
        ("azure", &federated, "AZURE_FEDERATED_TOKEN_FILE"),
        ("azure", az, "the `az` command"),
        (
            "azure",
            &format!(
                "{} export IDENTITY_ENDPOINT=$URL/issue/app IDENTITY_HEADER=$KEY",
                machine("azure")
            ),
            "this machine's managed identity",
        ),
        (
            "azure",
            &format!(
                "{} export AZURE_POD_IDENTITY_AUTHORITY_HOST=$URL",
                machine("azure")
            ),
            "this machine's managed identity",
        ),
    ] {
        let said = auth_test(provider, set_up);
        assert!(
            said.ends_with(&format!("{source} is valid\n")),
            "{set_up}: {said}"
        );
    }
}

#[test]
fn no_metadata_service_is_asked_unless_the_user_says_so() {
    let services = "export AWS_EC2_METADATA_SERVICE_ENDPOINT=$URL GCE_METADATA_HOST=${URL#http://} AZURE_POD_IDENTITY_AUTHORITY_HOST=$URL";
    for provider in ["bedrock", "vertex", "azure"] {
        let said = auth_test(provider, services);
        assert!(
            said.contains(&format!("{provider}.machine_identity true"))
                && said.ends_with("status 2\n"),
            "{said}"
        );
    }
}

#[test]
fn a_set_up_that_is_wrong_is_refused_with_its_cause_before_the_turn_starts() {
    let cloud = Provider::cloud(&[]);
    for (provider, variable, value, cause) in [
        ("bedrock", "AWS_REGION", "", "bedrock has no region"),
        (
            "bedrock",
            "AWS_REGION",
            "a.test/",
            "AWS_REGION is not a plain name",
        ),
        ("bedrock", "AWS_PROFILE", "wrok", "`work`"),
        ("vertex", "CLOUD_ML_REGION", "", "set CLOUD_ML_REGION"),
        (
            "vertex",
            "ANTHROPIC_VERTEX_BASE_URL",
            "http://a.test/v1",
            "unencrypted",
        ),
        (
            "vertex",
            "GOOGLE_APPLICATION_CREDENTIALS",
            "/nowhere.json",
            "does not exist",
        ),
        (
            "azure",
            "AZURE_CLIENT_SECRET",
            "an-older-secret",
            "the login has ended",
        ),
        (
            "azure",
            "ANTHROPIC_FOUNDRY_BASE_URL",
            "",
            "set ANTHROPIC_FOUNDRY_RESOURCE",
        ),
    ] {
        let node = signed_in(&cloud)
            .with_env(variable, value)
            .with_repository(&[]);
        node.agentnode(&format!("run --agent claude --provider {provider} go"))
            .fails(125, cause);
    }
    assert!(
        cloud
            .requests()
            .iter()
            .all(|request| request["issuer"] == true)
    );
}

#[test]
fn a_wrong_secret_is_reported_and_awss_echo_of_the_request_is_masked() {
    let cloud = Provider::cloud(&[]);
    let node = Node::new().at_cloud(&cloud).with_lasting_keys();
    let node = node
        .with_env("AWS_SECRET_ACCESS_KEY", "an-older-secret")
        .with_env("AWS_SESSION_TOKEN", "a-session-token");
    let ran = node.sh("--provider bedrock", &format!("{ASK} ask m"));
    let said = ran
        .fails(0, "bedrock rejected the credentials from AWS_ACCESS_KEY_ID")
        .stdout;
    assert!(
        said.contains("permission_error") && said.contains("***************"),
        "{said}"
    );
    assert!(
        !said.contains("a-session-token") && !said.contains("AKIDLASTING"),
        "{said}"
    );
}
