//! `init`, a project's approved policy, and the setup step of a real project.

use crate::harness::engines::Kind;
use crate::harness::packages::Site;
use crate::harness::{Node, Ran};

const SETTING_UP: &str = "running the policy's setup step";

#[test]
fn a_projects_policy_counts_only_while_it_is_exactly_what_was_approved() {
    let policy = "extends = './more.toml'\nagent = 'helper'\nenv = ['FROM_PROJECT=yes']";
    let node = Node::new().with_scripted_agent().with_repository(&[
        ("agentnode.toml", policy),
        ("more.toml", ""),
        ("sub/a", ""),
    ]);
    let look = "echo ${FROM_PROJECT-no} ${OPENAI_API_KEY:+model} $PWD $(ls)";
    assert_eq!(
        node.sh("", look).fails(0, "you haven't approved it").stdout,
        "no /workspace\n"
    );
    node.agentnode("run pwd")
        .fails(125, "a prompt needs an agent");
    node.agentnode("policy trust").ok();
    assert_eq!(
        node.sh("", look).ok(),
        "yes /workspace agentnode.toml more.toml sub\n"
    );
    assert_eq!(
        Ran::of(
            node.command(["run", look])
                .current_dir(node.path("project/sub"))
        )
        .ok(),
        "yes model /workspace/sub a\n"
    );
    assert_eq!(node.sh("--policy sealed", look).ok(), "no /workspace\n");
    assert_eq!(
        node.host(
            "cp -r . ../clone; cd ../clone; $AGENTNODE run -- sh -c 'echo ${FROM_PROJECT-no}'"
        ),
        "no\n"
    );
    node.agentnode("run --session s true").ok();
    assert_eq!(node.agentnode("run --session s -- echo $0").ok(), "$0\n");
    assert_eq!(
        node.idle("").sh(look).ok(),
        "yes /workspace agentnode.toml more.toml sub\n"
    );

    for file in ["more.toml", "agentnode.toml"] {
        node.host(&format!(
            "printf '\\nnetwork.allow = [\"@public\"]' >> {file}"
        ));
        node.sh("", "true")
            .fails(125, "has changed since you approved it");
        node.agentnode("policy trust .").ok();
    }
    node.agentnode("run --session s true").ok();
    assert_eq!(
        node.last_receipt()["grants"]["network"]["allow"],
        serde_json::json!([])
    );
    node.agentnode("policy trust --revoke").ok();
    assert_eq!(node.sh("", look).ok(), "no /workspace\n");

    // Otherwise an agent's edit would wait for the user's next approval, among their own.
    node.sh("--workspace . --apply", "echo >> agentnode.toml")
        .fails(125, "--apply-sensitive");
}

#[test]
fn init_writes_a_valid_policy_for_each_kind_of_project() {
    let devcontainer = "\u{feff}{ // a comment\r\n \"build\": {\"dockerfile\": \"Dockerfile\", \"context\": \"..\"},\r\n}";
    let kinds: [(&[(&str, &str)], &str); 9] = [
        (&[], "# [setup]"),
        (
            &[
                (
                    "pyproject.toml",
                    "[project]\noptional-dependencies.tests = []",
                ),
                ("requirements.txt", ""),
            ],
            "pip install pytest -e '.[tests]' -r requirements.txt",
        ),
        (
            &[("pyproject.toml", "[project]"), ("uv.lock", "")],
            "uv sync",
        ),
        (
            &[
                ("package.json", "{}"),
                ("package-lock.json", ""),
                ("go.mod", ""),
            ],
            "npm ci\ngo mod download",
        ),
        (&[("Cargo.toml", "")], "packages = [\"cargo\"]"),
        (
            &[
                ("Dockerfile", "FROM base"),
                ("Dockerfile.dev", "FROM python:3.12-slim"),
            ],
            "sandbox pull python:3.12-slim --as python-3.12-slim",
        ),
        (
            &[(
                ".devcontainer.json",
                "{\"image\": \"a.test/tools/node:22\"}",
            )],
            "base = \"node-22\"",
        ),
        (
            &[
                (".devcontainer/devcontainer.json", devcontainer),
                (".devcontainer/Dockerfile", "FROM base"),
            ],
            "dockerfile = \".devcontainer/Dockerfile\"\nallow",
        ),
        (
            &[(".devcontainer.json", "{\"image\": \"a\\\"\\n[network]\"}")],
            "passed over",
        ),
    ];
    for (files, expected) in kinds {
        let node = Node::new().with_repository(files);
        let ran = node
            .agentnode("init")
            .fails(0, "approve it with `agentnode policy trust`");
        let written = node.read("agentnode.toml").unwrap();
        assert!(
            (written.clone() + &ran.stderr).contains(expected) && written.lines().count() < 35,
            "{ran:#?}"
        );
        node.agentnode("policy check agentnode.toml").ok();
        node.agentnode("init").fails(1, "here already");
        assert_eq!(node.agentnode("init --dry-run").ok(), written);
    }
}

#[test]
fn after_init_a_prompt_is_all_that_is_typed_and_the_agent_can_run_the_tests() {
    let provider = crate::harness::provider::Provider::running("python -m pytest > result");
    let index = Site::start();
    let node = index.as_index_of(
        Node::new()
            .with_provider(&provider.url)
            .with_repository(&[("test_a.py", "")]),
    );
    index.add_wheel(node.wheel("pytest", "1.0", "print('1 passed')"));
    let mut terminal = crate::harness::pty::Terminal::run(node.command(["init"]));
    terminal.expect("[y/N]");
    terminal.press("y\r");
    assert_eq!(terminal.status(), 0);
    Ran::of(&mut node.command(["run", "fix the failing test"])).fails(0, SETTING_UP);
    assert!(node.agentnode("diff").ok().contains("+1 passed"));
    let by_hand = node.agentnode("run -- python -m pytest").fails(0, "");
    assert!(by_hand.stdout == "1 passed\n" && !by_hand.stderr.contains(SETTING_UP));
}

#[test]
fn a_setup_step_can_see_the_whole_workspace_and_be_keyed_by_a_few_files() {
    let node = Node::new()
        .with_repository(&[("deps", "1"), ("src/a", "old"), ("src/gone", "")])
        .with_env("PASSED", "one");
    let policy = r#"workspace.dir = "."
[setup]
run = "ls src > ~/saw; git log --format=%s >> ~/saw; echo $GIVEN $PASSED >> ~/saw; mkdir src/a.egg-info; touch src/a.egg-info/x"
files = ["deps", "mistyped"]
whole_workspace = true
env = ["GIVEN=a-given-value", "PASSED"]"#;
    node.write("../policy.toml", policy);
    let turn = || {
        node.turn(
            "--policy ../policy.toml",
            "cat ~/saw src/a; echo ${GIVEN-}; ls src",
        )
    };
    let first = Ran::of(&mut turn())
        .fails(
            0,
            "`mistyped`, in `files` under [setup], matches no file\nagentnode: running",
        )
        .fails(0, "no changes");
    assert_eq!(
        first.stdout,
        "a\ngone\nfirst\na-given-value one\nold\na\na.egg-info\ngone\n"
    );
    assert!(!node.last_receipt().to_string().contains("a-given-value"));
    node.host("echo -n new > src/a; rm src/gone");
    let second = Ran::of(&mut turn());
    assert!(
        !second.stderr.contains(SETTING_UP) && second.stdout.ends_with("new\na\na.egg-info\n"),
        "{second:#?}"
    );
    Ran::of(turn().env("PASSED", "two")).fails(0, SETTING_UP);
    node.write("deps", "2");
    Ran::of(&mut turn()).fails(0, SETTING_UP);
}

const LARGE_SETUP: &str = r#"workspace.dir = "."
[setup]
run = """
mkdir -p deps/lib ~/deps; head -c 20M /dev/zero | tee deps/big > ~/deps/big
echo built | tee deps/lib/a generated mine > ~/deps/a; ln -s deps src
"""
"#;

/// Docker starts such a turn over the result, and the other engines copy it.
pub fn a_large_setups_result_is_each_turns_own_to_change(kind: Kind) {
    let node = Node::on(kind).with_repository(&[
        ("mine", "the user's\n"),
        ("src/a", ""),
        (".gitignore", "deps/\n"),
    ]);
    node.write("../policy.toml", LARGE_SETUP);
    let look = "cat deps/lib/a ~/deps/a generated mine; ls src deps; stat -c %u . ~ deps/lib/a";
    let seen = "built\nbuilt\nbuilt\nthe user's\ndeps:\nbig\nlib\n\nsrc:\na\n1000\n1000\n1000\n";
    let spoil = "echo spoiled | tee deps/lib/a ~/deps/a > generated; python3 -c 'import os; os.rename(\"deps/lib\", \"deps/b\")'; rm deps/big; touch new";
    let first = node
        .sh(
            "--policy ../policy.toml",
            &format!("{look}; set -e; {spoil}"),
        )
        .fails(0, "pending: 1 added;");
    assert_eq!(first.fails(0, "made that place: generated\n").stdout, seen);
    let second = node
        .sh("--policy ../policy.toml", look)
        .fails(0, "no changes");
    assert!(
        second.stdout == seen
            && !second.stderr.contains(SETTING_UP)
            && !second.stderr.contains("generated"),
        "{second:#?}"
    );
    node.assert_nothing_left();
}

#[test]
fn a_large_setup_is_not_copied_and_survives_a_crash_a_prune_and_gc() {
    let node = Node::on_docker().with_repository(&[("a", "")]);
    node.write("../policy.toml", LARGE_SETUP);
    let look =
        "stat -fc %T . ~; cat deps/lib/a; find /.agentnode/layers -writable 2> /dev/null; true";
    let assert_is_laid_under = |options: &str| {
        assert_eq!(
            node.sh(&format!("--policy ../policy.toml {options}"), look)
                .ok(),
            "overlayfs\noverlayfs\nbuilt\n"
        );
    };
    assert_is_laid_under("");
    assert_is_laid_under(&node.awkward());
    let kept = node.volumes("session");
    assert!(kept.len() == 4 && !node.agentnode("gc").ok().contains("volume"));
    node.docker(&format!("volume rm {}", kept.join(" ")));
    assert_is_laid_under("");

    let turn = node.idle("--policy ../policy.toml");
    turn.sh("echo work > a").ok();
    let unused = node.docker("volume ls --quiet --filter dangling=true");
    assert!(
        !unused.contains(&turn.id)
            && !node
                .volumes("session")
                .iter()
                .any(|volume| unused.contains(volume))
    );
    turn.kill_runner();
    crate::harness::eventually("it is dead", std::time::Duration::from_secs(30), || {
        turn.runner().is_none()
    });
    assert_eq!(
        turn.agentnode("diff $T --stat").ok(),
        "modified a  +1 -0\n1 file, +1 -0\n"
    );
    node.agentnode("gc --all").ok();
    assert_eq!(node.volumes("session"), [""; 0]);
    node.assert_nothing_left();
}

#[test]
fn a_setup_step_logs_in_by_a_placeholder_and_the_turn_gets_neither() {
    let node = Node::in_lab().with_env("TOKEN", "the-indexs-own-token");
    let policy = r#"[setup]
run = 'echo $TOKEN > ~/saw; curl -fsS -o /dev/null -H "Authorization: Bearer $TOKEN" https://a.test/simple'
allow = ["a.test"]
secrets.TOKEN.hosts = ["a.test"]"#;
    node.write("../policy.toml", policy);
    let seen = node
        .sh("--policy ../policy.toml", "cat ~/saw; echo ${TOKEN-none}")
        .ok();
    assert!(
        seen.contains("placeholder") && seen.ends_with("\nnone\n"),
        "{seen}"
    );
    assert!(node.events().contains("Bearer the-indexs-own-token"));
}
