//! The record of a turn's steps: what it holds, when there is none, and how it is shown.

use std::process::Stdio;
use std::time::Duration;

use serde_json::{Value, json};

use crate::harness::provider::{ASK, Provider, key, with_agent};
use crate::harness::pty::Terminal;
use crate::harness::{Node, Ran, eventually, finish};

fn paths(changes: &Value) -> Vec<String> {
    let changes = changes.as_array().unwrap().iter();
    changes
        .map(|file| format!("{} {}", file["status"], file["path"]).replace('"', ""))
        .collect()
}

fn lists_each_step_and_gives_its_files(agent: &str) {
    let provider = Provider::with(&[
        "--run",
        "echo one > a; echo first > gone; echo seen-$((6 * 7))",
        "--then",
        "echo two > a; rm gone; echo late > b",
    ]);
    let node = with_agent(&provider);
    node.agentnode(&format!("run --agent {agent} --id t mend-it"))
        .fails(0, "agentnode show t");
    let shown = node.shown("");
    let steps = shown["steps"].as_array().unwrap();
    assert_eq!((&shown["version"], &shown["id"]), (&json!(1), &json!("t")));
    assert_eq!(steps.len(), provider.requests().len());
    let call = &steps[0]["tool_calls"][0];
    assert!(call["input"].to_string().contains("echo one > a"), "{call}");
    assert!(
        call["output"].as_str().unwrap().contains("seen-42"),
        "{call}"
    );
    assert_eq!(paths(&steps[1]["changes"]), ["modified a", "added gone"]);
    assert!(steps[2]["text"].as_str().unwrap().contains("MOCK_DONE"));
    let costs = steps.iter().map(|step| step["cost_usd"].as_f64().unwrap());
    let billed = node.receipt("t")["model"]["cost_usd"].as_f64().unwrap();
    assert!(billed > 0.0 && (costs.sum::<f64>() - billed).abs() < 1e-9);
    let timeline = node.agentnode("show").ok();
    for words in ["mend-it", "step 3", "seen-42", "deleted gone", "exited 0"] {
        assert!(timeline.contains(words), "{words}: {timeline}");
    }

    node.agentnode("apply --step 2").ok();
    assert_eq!(node.host("cat a gone; ls | xargs"), "one\nfirst\na gone\n");
}

#[test]
fn each_step_of_claude_code_is_listed_and_can_be_applied() {
    lists_each_step_and_gives_its_files("claude");
}

#[test]
fn each_step_of_codex_is_listed_and_can_be_applied() {
    lists_each_step_and_gives_its_files("codex");
}

#[test]
fn each_step_of_aider_is_listed_and_can_be_applied_and_gone_on_from() {
    let provider = Provider::running("true");
    let node = with_agent(&provider);
    // It calls the model again while its tests fail.
    let tests = "--test-cmd=sh -c 'echo ran >> runs; test $(wc -l < runs) -gt 1'";
    let run = [
        "run",
        "--agent=aider",
        "--id=t",
        "the-zebra",
        "--",
        "--auto-test",
        tests,
    ];
    Ran::of(&mut node.command(run)).ok();
    let shown = node.shown("t");
    assert_eq!(shown["steps"].as_array().unwrap().len(), 2, "{shown}");
    assert!(
        shown["steps"][0]["text"]
            .as_str()
            .unwrap()
            .contains("MOCK_DONE")
    );
    node.agentnode("apply --step 2").ok();
    assert_eq!(node.host("cat runs; ls | xargs"), "ran\na hello.txt runs\n");
    node.agentnode("run --from t the-giraffe").ok();
    assert!(crate::harness::provider::last_request(&provider).contains("the-zebra"));
}

#[test]
fn a_step_has_the_hosts_of_its_tools_and_the_receipt_only_the_hash() {
    let node = Node::in_lab().with_repository(&[("a", "")]);
    let provider = node.provider_in_lab(&["--say", "a-private-answer"]);
    let node = node.with_provider(&provider.url);
    let script =
        "ask a-private-question; curl -s a.test; ask; curl -s b.test; ask; curl -s b.test; true";
    node.asking("--id t --allow a.test:80", script).ok();
    let shown = node.shown("t");
    let hosts = |step: usize| &shown["steps"][step]["egress"];
    let reached = json!([{"host": "a.test", "port": 80, "allowed": true, "reason": null}]);
    assert_eq!(hosts(0), &reached);
    for step in [1, 2] {
        assert_eq!(hosts(step)[0]["host"], "b.test");
        assert_eq!(hosts(step)[0]["reason"], "not_allowed");
    }

    let hash = node.host("sha256sum < ../state/records/t/steps.jsonl | cut -c-64");
    let record = json!({"sha256": hash.trim(), "steps": 3, "is_whole": true});
    assert_eq!(node.receipt("t")["record"], record);
    let holders = node.host(
        "cd ../state; grep -rl --exclude-dir=native a-private- .; stat -c %a records/t records/t/*",
    );
    assert_eq!(holders, "./records/t/steps.jsonl\n700\n600\n600\n");
    assert_eq!(node.agentnode("show t").stderr, "");
    node.host("sed -i s/private-answer/changed-answer/ ../state/records/t/steps.jsonl");
    node.agentnode("show t")
        .fails(0, "not the one that the turn's receipt names");
}

#[test]
fn no_key_or_secret_is_in_a_record_and_no_masked_file_is_applied() {
    let [secret, passed, password] = [
        "held-back-5d1e77b2",
        "passed-in-0c9a41f7",
        "in-a-url-77aa01",
    ];
    let provider = Provider::with(&["--say", &format!("{secret} {passed}")]);
    let node = with_agent(&provider)
        .with_env("HELD", secret)
        .with_env("MY_TOKEN", passed);
    node.write("notes", &format!("{} {secret}\n", key()));
    let options = format!(
        "--id t --secret HELD=a.test --env MY_TOKEN --env DB=pg://u:{password}@db --env MODE=an-honest-value"
    );
    let script = r#"ask "$(cat notes) $MY_TOKEN $DB"; echo more >> notes; env > listed; touch $MY_TOKEN; echo $MODE > plain; ask"#;
    node.asking(&options, script).ok();
    let stored = node.host("cat ../state/records/t/*");
    for value in [&key(), secret, passed, password] {
        assert!(!stored.contains(value), "{value}");
    }
    assert!(stored.contains("an-honest-value") && stored.contains("pg://u:***"));

    node.agentnode("apply t --step 2")
        .fails(0, "only with a secret masked: listed, notes");
    assert_eq!(
        node.host("cat plain; ls | xargs"),
        "an-honest-value\na notes plain\n"
    );
    node.agentnode("apply t").ok();
    assert!(node.read("listed").unwrap().contains(passed));
}

#[test]
fn an_option_the_ceiling_and_ci_each_turn_the_record_off() {
    let provider = Provider::running("true");
    let is_recorded = |node: &Node, options: &str| {
        node.asking(options, "ask").ok();
        let id = node.last_receipt()["id"].as_str().unwrap().to_owned();
        let has_record = node.path("state/records").join(&id).exists();
        assert_eq!(
            node.agentnode(&format!("show {id}")).status == 0,
            has_record
        );
        assert_eq!(node.last_receipt()["record"].is_object(), has_record);
        has_record
    };
    let node = with_agent(&provider);
    assert!(is_recorded(&node, "") && !is_recorded(&node, "--no-record"));
    let node = node.with_env("CI", "true");
    assert!(!is_recorded(&node, "") && is_recorded(&node, "--record"));
    node.write("../state/policy.toml", "record = false\n");
    assert!(!is_recorded(&node, "--record"));
}

#[test]
fn a_full_disk_ends_the_recording_and_not_the_turn() {
    let provider = Provider::running("true");
    let node = with_agent(&provider);
    let turn = "for step in 1 2 3 4 5 6 7 8; do head -c 3M /dev/urandom > big; ask; done; rm big; echo new > a; echo finished";
    node.write("../turn.sh", &format!("{ASK}{turn}"));
    let script = r#"cp -a ../state ../before; mount -t tmpfs -o size=24m none ../state; cp -a ../before/images.json ../state
        trap 'cp -a ../state ../after; umount ../state; cp -a ../after/. ../state' EXIT
        CI=1 $AGENTNODE run --record --id t --workspace . --provider openai -- bash -c "$(cat ../turn.sh)""#;
    let unshared = ["--mount", "--map-root-user", "bash", "-ec", script];
    let ran = Ran::of(node.program("unshare").args(unshared));
    assert_eq!(
        ran.fails(0, "the recording ends at step").stdout,
        "finished\n"
    );
    let receipt = node.receipt("t");
    assert_eq!(
        (&receipt["model"]["calls"], &receipt["record"]["is_whole"]),
        (&json!(8), &json!(false))
    );
    assert!(
        node.agentnode("diff t --step 1 --stat")
            .ok()
            .contains("big")
    );
    assert!(node.agentnode("show t").ok().contains("cut short"));
    node.agentnode("apply t").ok();
    assert_eq!(node.read("a").unwrap(), "new\n");
}

#[test]
fn a_content_is_stored_once_and_gc_bounds_age_and_size() {
    let provider = Provider::running("true");
    let node = with_agent(&provider);
    let script = "head -c 1M /dev/urandom > big; for copy in 1 2 3; do ask; cp big $copy; touch big; done; ask";
    for id in ["older", "newer"] {
        node.asking(&format!("--id {id}"), script).ok();
    }
    assert_eq!(
        node.host("stat -c %s ../state/records/newer/content"),
        "1048576\n"
    );
    let left = |options: &str| {
        node.agentnode(&format!("gc {options}")).ok();
        node.host("ls ../state/records | xargs")
    };
    assert_eq!(left(""), "newer older\n");
    assert_eq!(left("--max-records 2m"), "newer\n");
    node.host("touch -d '8 days ago' ../state/records/newer/*");
    assert_eq!(left(""), "\n");
    node.agentnode("show newer").fails(1, "has no record");
}

#[test]
fn progress_is_on_the_terminal_and_in_ps_and_the_steps_can_be_followed() {
    let wait = "until [ -e /tmp/go ]; do sleep 0.1; done; echo let-go";
    let provider = Provider::running(wait);
    let node = with_agent(&provider);
    let mut terminal = Terminal::run(node.command(["run", "--agent=claude", "--id=t", "wait"]));
    terminal.expect("Bash: until");
    let listed: Value = serde_json::from_str(&node.agentnode("ps --json").ok()).unwrap();
    let progress = &listed[0]["progress"];
    assert_eq!(
        (&progress["calls"], &progress["action"]),
        (&json!(1), &json!(format!("Bash: {wait}")))
    );
    assert!(node.agentnode("ps").ok().contains("1 call, $0."));

    let followed = std::fs::File::create(node.path("followed")).unwrap();
    let mut follower = node.command(["show", "--follow"]);
    let follower = follower
        .stdout(followed)
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let seen = || node.read("../followed").unwrap();
    eventually("the first step", Duration::from_secs(30), || {
        seen().contains("Bash until")
    });
    assert!(!seen().contains("step 2"));
    node.exec("t", "touch /tmp/go").ok();
    assert_eq!(terminal.status(), 0);
    finish(follower).ok();
    assert_eq!(seen(), node.agentnode("show").ok());
    terminal.expect("no changes");
    let mut emulator = vt100::Parser::new(50, 200, 0);
    emulator.process(terminal.screen().as_bytes());
    let screen = emulator.screen().contents();
    assert!(
        screen.contains("MOCK_DONE") && !screen.contains("Bash:"),
        "{screen}"
    );
}

#[test]
fn what_a_model_wrote_stays_text_in_the_timeline() {
    let provider = Provider::with(&[
        "--say",
        "\x1b]0;title\x07\u{202e}\nstep 9  forged\r::error::x",
    ]);
    let node = with_agent(&provider);
    node.asking("", r"ask; touch $'b\nstep 8'; ask").ok();
    let timeline = node.agentnode("show --full").ok();
    assert!(!timeline.contains(['\x1b', '\r', '\u{202e}']), "{timeline}");
    assert!(timeline.contains("forged"));
    assert_eq!(timeline.matches("\nstep ").count(), 2, "{timeline}");
}
