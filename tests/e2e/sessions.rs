//! Sessions, turns in the background, and `gc`.

use std::time::Duration;

use rustix::process::Signal;

use crate::harness::provider::Provider;
use crate::harness::pty::Terminal;
use crate::harness::{Node, Ran, eventually, finish, signal};

const IN_SESSION: &str = "--session work";

#[test]
fn a_session_keeps_its_files_in_fresh_containers_and_is_sent_only_what_changed() {
    let node = Node::new().with_repository(&[
        ("a", "1\n"),
        ("b", "1\n"),
        ("c", "1\n"),
        (".gitignore", "cache\n"),
    ]);
    node.sh(
        "--session work --workspace .",
        "echo agent > a; echo kept | tee new cache ~/note /tmp/gone",
    )
    .ok();
    node.host("echo user | tee a b; rm c");
    let ran = node.sh(
        IN_SESSION,
        "cat a b cache ~/note; ls c /tmp/gone 2>/dev/null; echo more >> new",
    );
    assert!(
        ran.stderr.contains(
            "your edits were not sent, as the session's own changes to these are pending: a"
        ),
        "{ran:#?}"
    );
    assert_eq!(
        (ran.ok(), &node.last_receipt()["files_sent"]),
        ("agent\nuser\nkept\nkept\n".into(), &1.into())
    );
    assert_eq!(
        node.agentnode("diff work --stat").ok(),
        "modified a    +1 -1\nadded    new  +2 -0\n2 files, +3 -1\n"
    );

    node.host(
        "$AGENTNODE apply -- new; $AGENTNODE discard work; git add -A; git commit -qm by-user",
    );
    let ran = node.sh(
        IN_SESSION,
        "cat a new; git status --porcelain; git log -1 --format=%s",
    );
    assert!(ran.stderr.contains("no changes"), "{ran:#?}");
    assert_eq!(ran.ok(), "user\nkept\nmore\nby-user\n");
    assert_eq!(node.sh("--session other", "ls ~/note").status, 2);
    node.assert_nothing_left();
}

#[test]
fn a_sessions_grants_are_settled_when_it_is_made_and_it_takes_one_turn_at_a_time() {
    let node = Node::new();
    node.write(
        "../p.toml",
        "network.allow = ['a.test']\nenv = ['WORD=kept']",
    );
    node.sh(
        "--session work --policy ../p.toml --provider openai",
        "true",
    )
    .fails(125, "no key");
    node.sh("--session work --policy ../p.toml", "true").ok();
    node.sh("--session work --policy ../p.toml --timeout 1m", "true")
        .ok();
    node.write("../p.toml", "env = ['OTHER=1']");
    for (options, key) in [
        ("--policy ../p.toml", "env"),
        ("--allow b.test --env OTHER=1", "env"),
        ("--workspace .", "workspace"),
    ] {
        node.sh(&format!("{IN_SESSION} {options}"), "true")
            .fails(125, &format!("this would change {key}"));
    }
    let first = node.start(
        IN_SESSION,
        "echo; read; echo $WORD; getent hosts a.test b.test | wc -l",
    );
    node.sh(IN_SESSION, "true")
        .fails(125, "is busy with another turn");
    assert_eq!(node.last_receipt()["outcome"]["code"], "session_busy");
    node.agentnode("apply work").fails(1, "has no workspace");
    assert_eq!(node.agentnode("ps --json").json()[1]["state"], "running");
    assert_eq!(finish(first).ok(), "kept\n1\n");

    node.lose_volumes("session");
    node.sh(IN_SESSION, "true")
        .fails(125, "doesn't have the volumes");
    node.agentnode("collect work").ok();
    node.agentnode("collect work")
        .fails(1, "there is no session");
}

#[test]
fn collect_ends_a_session_and_keeps_its_changes_even_after_a_crash() {
    for (name, crashes) in [("running", false), ("crashed", true)] {
        let node = Node::new();
        let turn = node.start(
            &format!("--session {name} --workspace ."),
            "touch made; echo; sleep 60",
        );
        if crashes {
            signal(&turn, Signal::KILL);
            eventually("it is gone", Duration::from_secs(20), || {
                node.has_no_container_left()
            });
            assert!(
                node.agentnode("gc --all")
                    .ok()
                    .contains("kept session crashed")
            );
        }
        node.agentnode(&format!("collect {name}"))
            .fails(0, "pending: 1 added");
        finish(turn);
        node.agentnode(&format!("apply {name}")).ok();
        assert!(node.read("made").is_some() && node.volumes("session").is_empty());
        node.assert_nothing_left();
    }
}

#[test]
fn a_session_loses_no_work_to_a_crash_an_ignore_rule_or_a_new_commit() {
    let node = Node::new().with_repository(&[("a", "1\n2\n3\n4\n")]);
    let script = "echo x >> a; git stash -q; mkdir gen; touch gen/x";
    node.sh("--session work --workspace .", script)
        .fails(0, "stash doesn't come back");
    node.host("echo gen > .gitignore");
    let turn = node.start(IN_SESSION, "echo precious >> a; echo; sleep 60");
    node.agentnode("discard work").fails(1, "is busy");
    signal(&turn, Signal::KILL);
    finish(turn);
    eventually("it is gone", Duration::from_secs(20), || {
        node.has_no_container_left()
    });
    assert_eq!(node.agentnode("ps --json").json()[0]["state"], "crashed");
    node.host("sed -i s/1/mine/ a");
    node.sh(&format!("{IN_SESSION} --apply"), "true").ok();
    assert_eq!(
        node.host("cat a gen/x; git commit -qam new"),
        "mine\n2\n3\n4\nprecious\n"
    );
    assert_eq!(node.sh(IN_SESSION, "git stash list | wc -l").ok(), "1\n");
}

#[test]
fn exclusions_hold_however_they_are_typed_and_lost_files_are_named() {
    let node = Node::new().with_repository(&[("secrets/k", ""), ("a", "")]);
    node.host("touch .npmrc .env-prod id_rsa.bak id_rsa.pub ../extra");
    for pattern in ["Secrets".into(), node.host("printf %s $PWD/secrets")] {
        assert_eq!(
            node.sh(&format!("--workspace . --exclude {pattern}"), "ls -A")
                .ok(),
            ".git\na\nid_rsa.pub\n"
        );
    }
    node.sh("--workspace . --exclude secrets,a", "true")
        .fails(125, "a list of patterns");
    let files = "--workspace . --file ../extra:edited --file ../extra:untouched";
    node.sh(files, "echo x > edited")
        .fails(0, "made that place: edited\n");
}

#[test]
fn gc_drops_unapplied_changes_only_when_asked() {
    let node = Node::new();
    for (options, script) in [
        ("--session clean", "true"),
        ("--session dirty", "touch a"),
        ("--id loose", "touch b"),
    ] {
        node.sh(&format!("--workspace . {options}"), script).ok();
    }
    let names = || {
        node.agentnode("ps --json")
            .json()
            .as_array()
            .unwrap()
            .iter()
            .map(|row| row["name"].clone())
            .collect::<Vec<_>>()
    };
    node.host("$AGENTNODE gc; $AGENTNODE gc --all --unapplied --dry-run");
    assert_eq!(names(), ["clean", "dirty", "loose"]);
    node.agentnode("gc --older-than 7").fails(2, "write `7d`");
    node.agentnode("gc --all").ok();
    assert_eq!(
        (names(), node.volumes("session").len()),
        (
            vec!["dirty".into(), "loose".into()],
            node.volumes_of_one_session()
        )
    );
    node.agentnode("gc --all --unapplied").ok();
    assert!(names().is_empty() && node.volumes("session").is_empty());
}

#[test]
fn a_detached_turn_outlives_its_command_line_and_keeps_its_output() {
    let node = Node::new();
    node.sh("--detach --provider openai", "true")
        .fails(125, "no key");
    let id = node
        .sh(
            "--detach --workspace .",
            "trap 'echo bye >&2; exit 7' TERM; touch made; echo up; sleep 60 & wait",
        )
        .ok();
    eventually("its output", Duration::from_secs(20), || {
        node.agentnode(&format!("logs {id}")).ok() == "up\n"
    });
    assert_eq!(node.agentnode("ps --json").json()[0]["state"], "detached");
    assert!(
        node.agentnode(&format!("collect {id}"))
            .stderr
            .contains("1 added")
    );
    let ran = node.agentnode(&format!("attach {id}")).fails(7, "bye");
    assert!(
        ran.stdout == "up\n" && ran.stderr.contains("exited 7"),
        "{ran:#?}"
    );
    assert!(node.agentnode("gc --all").ok().contains("removed log"));
    node.assert_nothing_left();
}

#[test]
fn a_terminal_is_left_and_joined_again_with_its_new_size() {
    let node = Node::new();
    let script = r"printf '\e[?25l'; while read line; do echo got $line $(stty size); done; exit 5";
    assert_eq!(
        Terminal::run(node.turn("--detach --session work", script)).status(),
        0
    );
    for (word, key, status) in [("one", "\x1d", 0), ("two", "\x04", 5)] {
        let mut terminal = Terminal::run(node.command(["attach", "work"]));
        terminal.expect("\x1b[?25l");
        terminal.resize(30, 90);
        eventually("its answer", Duration::from_secs(20), || {
            terminal.press(&format!("{word}\r"));
            terminal.screen().contains(&format!("got {word} 30 90"))
        });
        assert!(terminal.is_raw() && terminal.screen().contains("got one"));
        terminal.press(key);
        assert_eq!(terminal.status(), status);
        terminal.expect("\x1b[?25h");
        assert!(!terminal.is_raw());
    }
}

#[test]
fn a_damaged_session_stops_nothing_else_and_discard_removes_it() {
    let node = Node::new();
    node.sh("--session broken --workspace .", "touch its").ok();
    node.sh("--session sound --workspace .", "touch other").ok();
    node.host(
        "cp ../state/sessions/broken/session.json ../whole; truncate -s 20 ../state/sessions/broken/session.json",
    );
    for command in ["ps", "gc --all"] {
        let ran = node
            .agentnode(command)
            .fails(0, "`agentnode discard broken` removes it");
        assert!(ran.stdout.contains("sound"), "{ran:#?}");
    }
    assert!(
        node.agentnode("diff sound").ok().contains("other")
            && node.agentnode("diff broken").ok().contains("its")
    );
    node.sh("--session broken", "true")
        .fails(125, "`agentnode discard broken`");
    // `gc` has left its files, so it works again once it is mended.
    node.host("cp ../whole ../state/sessions/broken/session.json");
    assert_eq!(node.sh("--session broken", "ls").ok(), "its\n");

    node.settle();
    node.write("../state/sessions/broken/session.json", "");
    node.agentnode("discard broken")
        .fails(0, "removed the damaged session");
    let volumes = node.volumes_of_one_session();
    assert_eq!(
        node.agentnode("gc --json").json().as_array().unwrap().len(),
        volumes
    );
    assert!(
        node.agentnode("diff broken").ok().contains("its")
            && node.volumes("session").len() == volumes
    );
}

#[test]
fn a_real_agent_whose_conversation_is_gone_or_torn_starts_afresh_and_says_so() {
    for (agent, saved) in [
        ("claude", "~/.claude/projects"),
        ("codex", "~/.codex/sessions"),
    ] {
        let provider = Provider::running("true");
        let node = Node::new().with_provider(&provider.url);
        let ask = |prompt: &str| {
            let ran = node.agentnode(&format!("run --agent {agent} --session work {prompt}"));
            (
                ran.fails(0, "exited 0").stderr,
                provider.requests().pop().unwrap()["body"].to_string(),
            )
        };
        ask("one-zebra");
        let (said, sent) = ask("two-zebras");
        assert!(
            sent.contains("one-zebra") && !said.contains("afresh"),
            "{agent}: {said}"
        );

        for damage in ["truncate -s 40", "rm"] {
            let script =
                format!("find {saved} -name '*.jsonl' -exec {damage} {{}} +").replace('~', ".");
            node.tamper_with_volume("session", "home", &script);
            let (said, sent) = ask("three-zebras");
            assert!(
                said.contains("starts afresh") && !sent.contains("one-zebra"),
                "{agent}: {said}"
            );
        }
        assert!(ask("four-zebras").1.contains("three-zebras"), "{agent}");
    }
}

#[test]
fn a_session_goes_on_after_a_limit_ended_its_first_model_call() {
    for agent in ["claude", "codex"] {
        let provider = Provider::running("true");
        let node = Node::new().with_provider(&provider.url);
        node.write("../p.toml", "breakers.rounds = 1");
        for _ in 0..2 {
            let asked = provider.requests().len();
            node.agentnode(&format!(
                "run --agent {agent} --session work --policy ../p.toml go"
            ))
            .fails(124, "rounds");
            assert!(provider.requests().len() > asked, "{agent}");
        }
    }
}

#[test]
fn any_agent_that_cannot_resume_a_conversation_that_was_cut_short_starts_afresh() {
    let provider = Provider::running("true");
    let node = Node::new().with_provider(&provider.url);
    let script = r#"[ $1 != --continue ] || { echo continuing; test -e ~/saved && shift || exit; }; eval "$2""#;
    let command = serde_json::json!(["bash", "-c", script, "bash"]);
    let agent = format!(
        "version = 1\nimage = 'base'\nprovider = 'openai'\nto_continue = ['--continue']\ncommand = {command}"
    );
    node.write("../state/agents/own.toml", &agent);
    let ask = |prompt: &str| {
        Ran::of(&mut node.command(["run", "--agent", "own", "--session", "work", prompt]))
    };
    let call = "curl -sf -o /dev/null -d {} $OPENAI_BASE_URL/responses";

    let mut first = node.command([
        "run",
        "--agent",
        "own",
        "--session",
        "work",
        "--timeout",
        "5s",
    ]);
    Ran::of(first.arg(format!("{call}; sleep 60"))).fails(124, "time");
    assert_eq!(
        ask("true").fails(1, "the next prompt starts afresh").stdout,
        "continuing\n"
    );
    assert_eq!(ask(&format!("{call}; touch ~/saved")).ok(), "");
    // A conversation that has worked is not dropped for an agent that fails.
    assert!(!ask("exit 2").fails(2, "exited 2").stderr.contains("afresh"));
    assert_eq!(ask("true").ok(), "continuing\n");
}
