//! The CI step, signed records, triggers, and the Rust API.

use std::process::Stdio;
use std::time::Duration;

use agentnode::{Event, Turn};
use rustix::process::Signal;

use crate::harness::provider::{Provider, key};
use crate::harness::{AGENTNODE, Node, Ran, eventually, finish, signal};

const STEP: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/ci/step.sh");

#[test]
fn a_ci_job_keeps_its_token_out_and_a_second_one_verifies_and_applies_its_patch() {
    let look = "echo fixed > a; grep -rs 'ghs_[c]heckout' .git /proc/self/environ ~ > found; touch '```\n![x](y) ##[error]'";
    let provider = Provider::running(look);
    let node = Node::new()
        .with_provider(&provider.url)
        .with_repository(&[("a", "broken\n")]);
    node.host("git clone -q . ../second; git config http.extraheader 'Authorization: ghs_checkout'; mkdir ../temp");
    let prompt = "--allow=evil.test $(touch ../pwned) `touch ../pwned`";
    let path = format!(
        "{}:{}",
        std::path::Path::new(AGENTNODE).parent().unwrap().display(),
        std::env::var("PATH").unwrap()
    );
    let mut job = node.program(STEP);
    job.envs([
        ("PATH", path.as_str()),
        ("GITHUB_ACTIONS", "true"),
        ("INPUT_PROMPT", prompt),
        ("INPUT_RESULTS", "../out"),
    ]);
    job.envs([
        ("GITHUB_OUTPUT", "../outputs"),
        ("GITHUB_STEP_SUMMARY", "../summary"),
        ("INPUT_ALLOW", "a.test,\r\n b.test\n"),
    ]);
    let mut job = job
        .env("RUNNER_TEMP", node.path("temp"))
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut owner = String::new();
    eventually("it has a container", Duration::from_secs(30), || {
        owner = node.host("docker ps --filter label=agentnode.role=turn --format '{{.Label \"agentnode.owner\"}} {{.Names}}' | grep -e '-job$' || true");
        !owner.is_empty() || job.try_wait().unwrap().is_some()
    });
    assert!(finish(job).ok().contains("MOCK_DONE"));
    let ours = format!(
        "-q --filter label=agentnode.owner={}",
        owner.split_once(' ').unwrap().0
    );
    assert_eq!(
        node.host(&format!(
            "docker ps -a {ours}; docker volume ls {ours}; ls ../temp; ls .. | grep pwned || true"
        )),
        ""
    );
    let sent = provider
        .requests()
        .iter()
        .map(ToString::to_string)
        .collect::<String>();
    assert!(sent.contains(prompt) && !sent.contains("ghs_checkout"));

    let (outputs, summary) = (
        node.read("../outputs").unwrap(),
        node.read("../summary").unwrap(),
    );
    assert!(
        outputs.contains("outcome=exited\nexit_code=0\n") && outputs.contains("files_changed=3\n"),
        "{outputs}"
    );
    assert!(
        summary.contains("````text\n")
            && summary.contains("##_[error]")
            && summary.contains("MOCK_DONE"),
        "{summary}"
    );
    let key = outputs
        .lines()
        .find_map(|line| line.strip_prefix("key="))
        .unwrap();
    let verify = |options: &str| {
        node.agentnode(&format!(
            "receipt verify ../out/receipt.json --patch ../out/changes.patch {options}"
        ))
    };
    verify("").fails(1, "signed by another key");
    verify(&format!("--key {key}")).ok();
    assert_eq!(
        node.host("cd ../second; git apply ../out/changes.patch; cat a found"),
        "fixed\n"
    );
    for (file, words) in [
        ("changes.patch", "is not the patch"),
        ("receipt.json", "was changed"),
    ] {
        let mut bytes = std::fs::read(node.path("out").join(file)).unwrap();
        bytes[40] ^= 1;
        std::fs::write(node.path("out").join(file), bytes).unwrap();
        verify(&format!("--key {key}")).fails(1, words);
    }
}

#[test]
fn output_issues_no_workflow_command_under_a_runner_and_is_exact_elsewhere() {
    let (node, script) = (
        Node::new(),
        "echo ' ::add-mask::x ##[error]' | tee /dev/stderr",
    );
    assert_eq!(node.sh("", script).ok(), " ::add-mask::x ##[error]\n");
    let node = node.with_env("GITHUB_ACTIONS", "true");
    assert_eq!(
        node.sh("", script)
            .fails(0, " :_:add-mask::x ##_[error]\n")
            .stdout,
        " :_:add-mask::x ##_[error]\n"
    );
    assert_eq!(
        node.host("$AGENTNODE run -- echo ::kept > file; cat file"),
        "::kept\n"
    );
}

#[test]
fn records_verify_until_they_are_changed() {
    let node = Node::new();
    node.sh("--id one", "true").ok();
    node.sh("--id two --memory bad", "true").fails(125, "bad");
    node.host(
        "for turn in one two; do $AGENTNODE receipt verify $turn; done; $AGENTNODE receipt show one | grep 'exited 0'",
    );
    assert!(
        node.agentnode("audit verify")
            .ok()
            .contains("verified 2 lines")
    );
    node.host("sed -i 1d $AGENTNODE_CONFIG/audit.jsonl; echo junk > $AGENTNODE_CONFIG/machine_key");
    let ran = node.agentnode("audit verify");
    assert!(ran.status == 1 && ran.stdout.contains("line 1"), "{ran:#?}");
    node.sh("", "true").fails(125, "machine_key");
}

#[test]
fn a_trigger_runs_only_while_armed_and_once_however_many_watch() {
    let provider = Provider::running("touch made");
    let node = Node::new()
        .with_provider(&provider.url)
        .with_repository(&[]);
    node.host("$AGENTNODE trigger add sum --example summary; $AGENTNODE trigger add nightly --cron '0 3 * * *' --agent claude --prompt go");
    node.agentnode("trigger add bad --cron never --agent claude --prompt go")
        .fails(1, "is not a schedule");
    node.sh("--id unheard", "true").ok();
    let armed = node.agentnode("trigger arm nightly").ok();
    assert!(
        armed.contains("rounds = 30") && armed.contains("budget_usd = 1"),
        "{armed}"
    );
    node.agentnode("trigger arm sum").ok();
    node.host("sed -i -E 's/(done_until\": \")[0-9]+/\\12020/' $AGENTNODE_CONFIG/triggers/nightly/armed.json");
    node.sh("--id heard --workspace .", "echo some-change > new")
        .ok();

    let watch = || {
        node.command(["trigger", "watch"])
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    };
    let (watchers, turns) = ([watch(), watch()], || node.audited("turn").len());
    eventually("both have run", Duration::from_secs(90), || turns() == 4);
    node.host("echo '# edited' >> $AGENTNODE_CONFIG/triggers/sum/trigger.toml");
    node.sh("", "true").ok();
    std::thread::sleep(Duration::from_millis(2500));
    for watcher in watchers {
        signal(&watcher, Signal::TERM);
        finish(watcher).ok();
    }
    assert_eq!(
        (
            turns(),
            node.audited("trigger")
                .iter()
                .filter(|it| it["reason"].to_string().contains("started"))
                .count()
        ),
        (5, 2)
    );
    let listed = node.agentnode("trigger list --json").json();
    assert!(
        listed[0]["state"] == "armed" && listed[1]["state"] == "disarmed",
        "{listed}"
    );
    assert!(
        node.host("cat $AGENTNODE_CONFIG/triggers/nightly/answers/*")
            .contains("MOCK_DONE")
    );
    let summing = provider
        .requests()
        .into_iter()
        .find(|it| it["body"].to_string().contains("+some-change"))
        .unwrap();
    assert!(
        summing["body"]["tools"]
            .as_array()
            .is_none_or(Vec::is_empty)
    );
    node.host("$AGENTNODE trigger run nightly; $AGENTNODE trigger remove nightly; $AGENTNODE trigger watch --systemd | grep ExecStart=");
}

/// The API reads the process's own variables, so this runs as a process of its own, started by the next test.
#[test]
#[ignore = "started by a_program_gives_keys_streams_events_answers_and_cancels"]
fn embedding() {
    let (_site, ask, fetch) = crate::approvals::asked_about();
    let policy = format!(
        "model.providers = ['openai']\nnetwork.ask = ['{}']",
        ask.trim_start_matches("--ask ")
    );
    let call = r#"curl -sf $OPENAI_BASE_URL/chat/completions -d '{"model": "gpt-4o-mini", "messages": []}' >&2"#;
    let turn = || {
        Turn::command([
            "sh",
            "-c",
            &format!("{call} && {fetch} && {fetch}; sleep 60"),
        ])
        .policy(&policy)
    };
    let refused = turn().key("anthropic", "other").start().unwrap();
    let (others_handle, refusal) = (refused.handle(), refused.wait().unwrap_err());
    assert_eq!(
        (refusal.code().as_str(), refusal.is_retryable()),
        ("key_missing", false)
    );

    let output = |name| std::fs::File::create(name).unwrap();
    let mut turn = turn()
        .key("openai", &key())
        .output(output("out"), output("err"))
        .start()
        .unwrap();
    let (handle, mut seen) = (turn.handle(), Vec::new());
    for event in turn.by_ref() {
        match &event {
            Event::Question { .. } if seen.len() > 3 => handle.cancel(),
            Event::Question { id, .. } => {
                others_handle
                    .answer(id, agentnode::Answer::Deny)
                    .unwrap_err();
                handle.answer(id, agentnode::Answer::Once).unwrap();
            }
            _ => {}
        }
        seen.push(
            serde_json::json!(event)["event"]
                .as_str()
                .unwrap()
                .to_owned(),
        );
    }
    assert_eq!(
        seen.join(" "),
        "start model_call question answer question answer end"
    );
    assert_eq!(
        (
            turn.wait().unwrap(),
            std::fs::read_to_string("out").unwrap()
        ),
        (137, "hello\n".into())
    );
}

#[test]
fn a_program_gives_keys_streams_events_answers_and_cancels() {
    let provider = Provider::running("true");
    let node = Node::new()
        .with_provider(&provider.url)
        .with_env("OPENAI_API_KEY", "this-machines-own");
    let mut program = node.program(std::env::current_exe().unwrap().to_str().unwrap());
    assert!(
        Ran::of(program.args(["--ignored", "--exact", "unattended::embedding"]))
            .ok()
            .contains("1 passed")
    );
    node.assert_nothing_left();
}
