//! One policy gives one turn, whichever front end asks for it.

use std::fs::File;
use std::process::Stdio;

use agentnode::Turn;
use serde_json::json;

use crate::connectors::call;
use crate::harness::provider::key;
use crate::harness::{Node, Ran};

/// What each turn is asked, through an agent that runs its prompt.
const LOOK: &str = "python3 -m pip download -q -d /tmp/t toy; ls /tmp/t; cat file; echo $MODE
    cat /sys/fs/cgroup/{pids/,}pids.max 2>/dev/null; curl -s https://b.test || echo sealed; echo changed > file";
const SEEN: &str = "toy-1-py3-none-any.whl\nsent\npassed\n100\nsealed\n";

/// Each front end's output and errors, by its name.
fn run_everywhere(node: &Node, prompt: &str) -> [(&'static str, String); 5] {
    let both = |ran: Ran| ran.stdout + &ran.stderr;
    let policy = ["--policy", "../policy.toml"];

    let command_line = Ran::of(node.command(["run", prompt]).args(policy));

    node.write("../prompt", prompt);
    let mut program = node.program(std::env::current_exe().unwrap().to_str().unwrap());
    Ran::of(program.args(["--ignored", "--exact", "front_ends::embedding"])).ok();

    node.write(
        "../tasks.jsonl",
        &json!({"id": "one", "prompt": prompt}).to_string(),
    );
    let batch = both(Ran::of(
        node.command(["batch", "../tasks.jsonl"]).args(policy),
    ));
    let batch = node.read("../tasks.results/one.stdout").unwrap_or_default()
        + &node.read("../tasks.results/one.stderr").unwrap_or_default()
        + &batch;

    let added = Ran::of(
        node.command([
            "trigger", "add", "t", "--cron", "@daily", "--prompt", prompt,
        ])
        .args(policy),
    );
    let trigger = both(node.agentnode("trigger run t")) + &both(added);
    let trigger = node.host("cat ../state/triggers/t/answers/* 2>/dev/null || true") + &trigger;

    let parent = call("hand_off", json!({"agent": "helper", "task": prompt}));
    let hand_off = both(Ran::of(
        node.command(["run", "--hand-off", "helper", &parent])
            .args(policy),
    ));
    [
        ("the command line", both(command_line)),
        ("the library", node.read("../said").unwrap()),
        ("a batch", batch),
        ("a trigger", trigger),
        ("a hand-off", hand_off.trim_start_matches("False ").into()),
    ]
}

/// The API reads the process's own variables, so this runs as a process of its own.
#[test]
#[ignore = "started by the other tests here"]
fn embedding() {
    let read = |name| std::fs::read_to_string(name).unwrap();
    let said = File::create("../said").unwrap();
    let turn = Turn::agent("helper", &read("../prompt")).policy(&read("../policy.toml"));
    if let Err(error) = turn
        .output(&said, &said)
        .patch("../library.patch")
        .start()
        .unwrap()
        .wait()
    {
        std::fs::write("../said", error.to_string()).unwrap();
    }
}

#[test]
fn every_front_end_gets_the_mirror_the_files_the_variables_and_the_ceiling() {
    let node = Node::in_lab()
        .with_scripted_agent()
        .with_repository(&[("file", "sent\n")]);
    let node = node.with_env("MODE", "passed");
    node.publish_wheel("store");
    let link = "<!DOCTYPE html><a href='https://downloads.b.test/files/store/toy-1-py3-none-any.whl'>toy</a>";
    for package in ["pip", "toy"] {
        node.write(
            &format!("../lab/www/files/simple/{package}/index.html"),
            link,
        );
    }
    node.write(
        "../home/.config/pip/pip.conf",
        "[global]\nindex-url = https://mirror.a.test/files/simple",
    );
    node.write("../state/policy.toml", "limits.pids = 100");
    node.write(
        "../policy.toml",
        "agent = 'helper'\nnetwork.allow = ['@pip']\nenv = ['MODE']",
    );

    for (front_end, said) in run_everywhere(&node, LOOK) {
        assert!(said.starts_with(SEEN), "{front_end}: {said}");
    }
    for patch in ["../library.patch", "../tasks.results/one.patch"] {
        assert!(
            node.read(patch).unwrap().contains("-sent\n+changed\n"),
            "{patch}"
        );
    }
    assert_eq!(node.read("file").unwrap(), "sent\n");
    node.assert_nothing_left();
}

#[test]
fn every_front_end_keeps_a_key_out_and_keeps_under_the_ceiling() {
    for (policy, ceiling, refusal) in [
        ("env = ['OTHER']", "", "would put a provider's key"),
        (
            "",
            "model.providers = []",
            "your ceiling doesn't allow the provider",
        ),
    ] {
        let node = Node::new().with_scripted_agent().with_env("OTHER", key());
        node.write("../state/policy.toml", ceiling);
        node.write("../policy.toml", &format!("agent = 'helper'\n{policy}"));
        for (front_end, said) in run_everywhere(&node, "echo it-$((6 * 7))") {
            assert!(
                said.contains(refusal) && !said.contains("it-42"),
                "{front_end}: {said}"
            );
        }
    }
}

#[test]
fn the_library_refuses_a_patch_that_could_only_be_empty() {
    for (policy, refusal) in [
        ("workspace.enabled = false", "has no workspace"),
        ("extends = 'review'", "read-only"),
    ] {
        let node = Node::new().with_scripted_agent();
        node.write("../policy.toml", policy);
        node.write("../prompt", "touch made");
        let mut program = node.program(std::env::current_exe().unwrap().to_str().unwrap());
        Ran::of(program.args(["--ignored", "--exact", "front_ends::embedding"])).ok();
        assert!(
            node.read("../said").unwrap().contains(refusal)
                && node.read("../library.patch").is_none()
        );
    }
}

#[test]
fn no_turn_reaches_an_engine_that_is_set_up_here_whichever_it_runs_on() {
    let node = Node::new().with_env("CONTAINER_HOST", "tcp://127.0.0.1:4243");
    node.sh("--session work --engine docker", "true").ok();
    node.sh("--session work --allow localhost:4243", "true")
        .fails(125, "engine");
    node.sh("--allow localhost:4243", "true")
        .fails(125, "engine");
    node.sh("--allow localhost:4244", "true").ok();
}

#[test]
fn a_session_goes_on_with_the_engine_that_it_was_made_on() {
    let node = Node::new();
    node.sh("--session work --engine docker --allow a.test", "true")
        .ok();
    node.agentnode("config set engine kubernetes").ok();
    node.sh("", "true").fails(125, "");
    node.sh("--session work", "true").ok();
}

#[test]
fn a_dry_run_and_a_refusal_by_the_ceiling_start_no_container() {
    // With no package manager on the host, only the image's could say where the index is.
    let node = Node::on_docker();
    node.host("mkdir ../bin");
    let path = node.path("bin").display().to_string();
    let run = |options: &str| {
        Ran::of(
            node.turn(options, "true")
                .env("PATH", &path)
                .stdin(Stdio::null()),
        )
    };
    let has_used_the_engine = || !node.volumes("support").is_empty();

    run("--dry-run --allow @pip").fails(0, "@pip is not known yet");
    assert!(!has_used_the_engine());
    node.write("../state/policy.toml", "image = 'base'");
    run("--image claude --allow @pip").fails(125, "your ceiling");
    assert!(!has_used_the_engine());
    run("--image base --allow @go").fails(0, "@go is no host");
    assert!(has_used_the_engine());
}
