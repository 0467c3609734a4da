//! The key store and the settings.

use std::os::unix::fs::PermissionsExt;

use crate::harness::provider::{Provider, key};
use crate::harness::{Node, Ran};

const CALL: &str = "curl -sf -d {} $ANTHROPIC_BASE_URL/v1/messages";

#[test]
fn a_key_is_kept_in_a_real_keychain_under_the_sdks_names() {
    let provider = Provider::running("true");
    let node = Node::new()
        .with_env("ANTHROPIC_BASE_URL", &provider.url)
        .with_env("FAKE", key());
    let script = format!(
        r#"coproc KEYRING {{ exec gnome-keyring-daemon --foreground --unlock --components=secrets <<< password >/dev/null 2>&1; }}
        trap "kill $KEYRING_PID" EXIT
        for try in $(seq 100); do dbus-send --session --print-reply --dest=org.freedesktop.DBus / org.freedesktop.DBus.ListNames | grep -q secrets && break; sleep 0.1; done
        $AGENTNODE auth set Anthropic --from-env FAKE
        test "$(secret-tool lookup service agentnode:anthropic username token)" = $FAKE
        test $(grep -rl $FAKE $AGENTNODE_CONFIG | wc -l) = 0
        $AGENTNODE auth test anthropic; $AGENTNODE run --provider anthropic -- sh -c '{CALL}' >/dev/null
        {{ $AGENTNODE run --env OTHER=$FAKE -- true || true; }} 2>&1 | grep -q "key (the key store)"
        $AGENTNODE run --env OTHER=not-a-key-but-as-long-as-one -- true
        $AGENTNODE auth remove anthropic; secret-tool lookup service agentnode:anthropic username token || echo gone"#
    );
    let said = Ran::of(
        node.program("dbus-run-session")
            .args(["--", "bash", "-ec", &script]),
    )
    .ok();
    assert_eq!(
        said,
        "stored anthropic (…6b05) in the OS keychain\nanthropic: the key from the key store is valid\nremoved anthropic\ngone\n"
    );
}

#[test]
fn without_a_keychain_a_key_goes_into_a_private_file_and_a_variable_beats_it() {
    let provider = Provider::running("true");
    let node = Node::new()
        .with_env("ANTHROPIC_BASE_URL", &provider.url)
        .with_env("DBUS_SESSION_BUS_ADDRESS", "unix:path=/no/bus");
    assert_eq!(node.agentnode("auth test anthropic").status, 2);
    node.agentnode("auth set anthropic").fails(1, "empty");
    assert!(
        node.host("printf 'wrong-key\\r\\n' | $AGENTNODE auth set anthropic")
            .contains("credentials.json, as plain text")
    );
    assert_eq!(
        std::fs::metadata(node.path("state/credentials.json"))
            .unwrap()
            .permissions()
            .mode()
            & 0o777,
        0o600
    );
    assert_eq!(node.agentnode("auth test anthropic").status, 1);
    assert!(
        !node
            .host("$AGENTNODE auth; $AGENTNODE auth status; $AGENTNODE auth list --json")
            .contains("wrong-key")
    );

    let node = node.with_env("CLAUDE_CODE_OAUTH_TOKEN", key());
    assert_eq!(
        node.sh(
            "--provider anthropic",
            &format!("{CALL} >/dev/null && env | grep -c OAUTH")
        )
        .stdout,
        "0\n"
    );
    let headers = provider.requests().pop().unwrap()["headers"].to_string();
    assert!(
        headers.contains(&format!("Bearer {}", key())) && headers.contains("oauth-"),
        "{headers}"
    );
    drop(provider);
    assert_eq!(node.agentnode("auth test anthropic").status, 3);
    node.agentnode("auth remove openai")
        .fails(1, "nothing is stored");
}

#[test]
fn settings_are_checked_and_unknown_ones_are_kept() {
    let node = Node::new();
    node.write(
        "../state/config.json",
        "\u{feff}{\"version\": \"1\", \"audit\": {\"max_files\": 9}}",
    );
    let script = r#"c() { $AGENTNODE config "$@"; }; c get agent_sandbox.enabled; c set guard.read DENY; c get guard.read; c get audit.max_files
        c set llm.prices.gpt-4.1 '{"input": 1, "output": 2}'; c set llm.prices.gpt-4.1.output 3; c list | grep prices"#;
    assert_eq!(
        node.host(script),
        "True\ndeny\n9\nllm.prices.gpt-4.1.input = 1\nllm.prices.gpt-4.1.output = 3\n"
    );
    node.agentnode("config set guard.read maybe")
        .fails(1, "allow, prompt, deny");
    node.agentnode("config set guard.raed deny")
        .fails(1, "did you mean `guard.read`?");
    node.agentnode("config set llm.prices.gpt-4.1.input -1")
        .fails(1, "negative");
    node.write("../state/config.json", "{");
    node.sh("", "true").fails(125, "config.json` is not valid");
}

#[test]
fn a_key_is_refused_by_its_value_wherever_it_is_kept_and_however_it_is_passed() {
    let [stored, in_dotenv, in_variable] =
        ["stored", "dotenv", "variable"].map(|place| format!("{}-{place}", key()));
    // The variable hides the other two from the broker, and they are keys all the same.
    let node = Node::new()
        .with_env("DBUS_SESSION_BUS_ADDRESS", "unix:path=/no/bus")
        .with_env("ANTHROPIC_API_KEY", &in_variable)
        .with_env("COPY", &stored);
    node.host(&format!("echo {stored} | $AGENTNODE auth set anthropic; echo a-token-of-mine | $AGENTNODE auth set gh"));
    node.write(
        "../state/.env",
        &format!("export ANTHROPIC_API_KEY='{in_dotenv}'\r\n"),
    );
    for key in [&stored, &in_dotenv, &in_variable] {
        node.write("../p.toml", &format!("env = ['HEADER=Bearer {key}']"));
        for ran in [
            node.sh(&format!("--env OTHER={key}"), "echo ran"),
            node.sh("--policy ../p.toml --session s", "echo ran"),
            node.sh("", &format!("echo ran {key}")),
            node.agentnode(&format!("run --agent claude use:{key}")),
        ] {
            let ran = ran.fails(125, "would put a provider's key");
            assert!(
                ran.stdout.is_empty() && !ran.stderr.contains(key),
                "{ran:#?}"
            );
        }
    }
    node.sh("--env COPY", "true").fails(125, "(the key store)");
    assert_eq!(
        node.sh("--env GH=a-token-of-mine", "echo $GH").ok(),
        "a-token-of-mine\n"
    );

    node.write("../state/credentials.json", "{");
    node.sh("--env OTHER=might-be-a-key", "true")
        .fails(125, "can't be checked for keys");
    node.sh("--env SHORT=1", "true").ok();
}
