//! `start`, `exec` and `stop`.

use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::Signal;

use crate::harness::engines::Kind;
use crate::harness::live::{assert_serves, fetch};
use crate::harness::provider::{Provider, key, with_agent};
use crate::harness::pty::Terminal;
use crate::harness::{Node, Ran, eventually, finish, signal};

const SOON: Duration = Duration::from_secs(30);

pub fn two_hundred_commands_at_once_each_get_their_own_output_and_status(kind: Kind) {
    let node = Node::on(kind);
    let turn = node.idle("");
    // None ends before its stdin does, so all of them run together.
    let script = "echo out $0; echo err $0 >&2; : > /tmp/up-$0; read line; echo $line; exit $0";
    let start = |number: i32| {
        let mut exec = node.command([
            "exec",
            &turn.id,
            "--",
            "sh",
            "-c",
            script,
            &number.to_string(),
        ]);
        exec.stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    };
    let mut all: Vec<_> = (0..200).map(start).collect();
    eventually("all are running", Duration::from_secs(120), || {
        turn.sh("ls /tmp | wc -l").ok() == "200\n"
    });
    for (number, exec) in all.iter_mut().enumerate() {
        std::io::Write::write_all(
            &mut exec.stdin.take().unwrap(),
            format!("in {number}\n").as_bytes(),
        )
        .unwrap();
    }
    for (number, exec) in (0..).zip(all) {
        let Ran {
            status,
            stdout,
            stderr,
        } = finish(exec);
        assert_eq!(
            (status, stdout, stderr),
            (
                number,
                format!("out {number}\nin {number}\n"),
                format!("err {number}\n")
            )
        );
    }
    turn.agentnode("stop $T").ok();
    let receipt = node.receipt(&turn.id);
    assert!(
        receipt["commands"].as_u64().unwrap() > 200 && receipt["outcome"]["exit_code"] == 0,
        "{receipt}"
    );
}

pub fn a_timeout_kills_the_commands_whole_tree_and_nothing_else(kind: Kind) {
    let node = Node::on(kind);
    let turn = node.idle("");
    // It holds the command's stdout open, and goes on writing there.
    turn.sh("(while echo tick; do sleep 0.05; done; echo broken > /tmp/pipe) & sleep 901 &")
        .ok();
    let hiding = "(setsid sleep 902 &); (trap '' TERM HUP; exec sleep 903) & echo began; sleep 904";
    let ran = node
        .exec(&format!("--timeout 2s {}", turn.id), hiding)
        .fails(124, "reached its `--timeout`");
    assert_eq!(ran.stdout, "began\n");
    assert_eq!(
        turn.sh("pgrep -fa '^sleep 9' | cut -d' ' -f2-; ls /tmp")
            .ok(),
        "sleep 901\n"
    );
    assert_eq!(
        node.exec(&format!("--timeout 60s {}", turn.id), "exit 3")
            .status,
        3
    );
}

pub fn nothing_is_left_after_stop_or_the_runners_death(kind: Kind) {
    let node = Node::on(kind).with_repository(&[("page", "served")]);
    for is_killed in [false, true] {
        let mark = format!(
            "sleep 7{}{}{}",
            std::process::id(),
            kind as u8,
            u8::from(is_killed)
        );
        let service = format!(
            "[services.db]\nimage = 'base'\nport = 81\ncommand = ['sh', '-c', '{mark} & exec python3 -m http.server 81']"
        );
        node.write("../policy.toml", &service);
        let turn = node.idle("--policy ../policy.toml --workspace .");
        turn.sh(&format!(
            "echo work > made; (setsid {mark} &); python3 -m http.server 8000 &> /dev/null &"
        ))
        .ok();
        let address = turn.agentnode("port $T 8000").ok();
        assert_serves(&address, "/page", "served");
        let mut waiting = node.command([
            "exec",
            &turn.id,
            "--",
            "sh",
            "-c",
            &format!("touch /tmp/up; exec {mark}"),
        ]);
        let waiting = waiting.stderr(Stdio::piped()).spawn().unwrap();
        eventually("it runs", SOON, || turn.sh("test -e /tmp/up").status == 0);
        assert!(kind.runs(&mark));
        if is_killed {
            turn.kill_runner();
            finish(waiting).fails(125, "the turn has ended");
            eventually("its processes end", SOON, || !kind.runs(&mark));
        } else {
            turn.agentnode("stop $T").fails(0, "pending: 1 added");
            finish(waiting).fails(143, "has ended, and the command with it");
            eventually(
                "its processes end",
                if kind.is_cluster() {
                    SOON
                } else {
                    Duration::ZERO
                },
                || !kind.runs(&mark),
            );
        }
        assert_ne!(fetch(&address, "/page").as_deref(), Some("served"));
        assert!(turn.agentnode("diff $T").ok().contains("+work"));
        eventually("its containers go", SOON, || node.containers().is_empty());
        node.assert_nothing_left();
    }
}

#[test]
fn a_command_gets_its_input_directory_variables_and_signals() {
    let node = Node::new()
        .with_repository(&[("sub/a", "")])
        .with_env("MINE", "passed");
    let turn = node.idle("--workspace . --env OF_TURN=kept");
    turn.host(
        "head -c 20M /dev/urandom > ../sent; $AGENTNODE exec $T cat < ../sent | cmp - ../sent",
    );
    let asked = format!("--cwd sub --env MINE --env ONE=1 {}", &turn.id[..5]);
    assert_eq!(
        node.exec(&asked, "echo $(pwd) $OF_TURN $MINE $ONE").ok(),
        "/workspace/sub kept passed 1\n"
    );
    assert_eq!(
        node.exec("--cwd ~ last", "echo $(pwd) $ONE").ok(),
        "/home/agent\n"
    );
    assert_eq!(
        turn.host("echo 'echo $0' | $AGENTNODE exec $T; $AGENTNODE exec $T -- yes | head -1"),
        "bash\ny\n"
    );
    turn.agentnode("exec $T -- missing")
        .fails(127, "`missing` was not found");
    turn.agentnode("exec $T -- /etc/passwd")
        .fails(126, "can't be executed");
    turn.agentnode("exec --cwd gone $T -- true")
        .fails(126, "no directory /workspace/gone");
    turn.agentnode("exec --timeout soon $T -- true")
        .fails(125, "not a valid time limit");

    for (sent, status) in [(Signal::TERM, 9), (Signal::KILL, 137)] {
        let script = "trap 'exit 9' TERM; sleep 905 & touch /tmp/up; wait";
        let exec = node
            .command(["exec", &turn.id, "--", "bash", "-c", script])
            .spawn()
            .unwrap();
        eventually("it runs", SOON, || turn.sh("rm /tmp/up").status == 0);
        signal(&exec, sent);
        assert_eq!(finish(exec).status, status);
        eventually("it is gone", SOON, || {
            turn.sh("pgrep -f '^sleep 905'").status == 1
        });
    }
}

#[test]
fn a_joined_command_is_as_sealed_as_the_turns_own_and_no_key_comes_with_it() {
    let node = Node::new()
        .with_provider("http://127.0.0.1:1")
        .with_env("TOKEN", "a-secret-value");
    let turn = node.idle("--provider openai --secret TOKEN=a.test");
    let look = "id -u; grep -E 'CapBnd|NoNewPrivs|Seccomp:' /proc/self/status | cut -f2; ls /proc/self/fd | wc -l; \
        cat /proc/self/oom_score_adj; unshare -U true || touch /a || ls /proc/1/fd || echo refused";
    let sealed = node.sh("", look).ok();
    assert!(
        sealed.starts_with("1000\n0000000000000000\n1\n2\n") && sealed.ends_with("1000\nrefused\n"),
        "{sealed}"
    );
    assert_eq!(turn.sh(look).ok(), sealed);
    assert_eq!(
        node.exec(&format!("--timeout 1m {}", turn.id), look).ok(),
        sealed
    );

    for words in [
        "--env OPENAI_API_KEY $T -- true",
        &format!("--env A={} $T -- true", key()),
        &format!("$T -- echo {}", key()),
    ] {
        turn.agentnode(&format!("exec {words}"))
            .fails(125, "would put a provider's key");
    }
    turn.agentnode("exec --env TOKEN $T -- true")
        .fails(125, "would put the secret TOKEN");
    node.write("../state/policy.toml", "env = ['LISTED']");
    turn.agentnode("exec --env LISTED=1 $T -- true").ok();
    turn.agentnode("exec --env OTHER=1 $T -- true")
        .fails(125, "your ceiling doesn't allow passing the variable OTHER");
}

#[test]
fn only_the_owner_can_join_a_turn_however_long_the_state_directorys_path_is() {
    let node = Node::new();
    let deep = node.path(&"deep/".repeat(30));
    node.host(&format!(
        "chmod 755 ..; mkdir -p {0}; cp ../state/images.json {0}",
        deep.display()
    ));
    let long = node.host(&format!(
        "export AGENTNODE_CONFIG={}; T=$($AGENTNODE start); $AGENTNODE exec $T -- echo joined; $AGENTNODE stop $T; $AGENTNODE gc --all >&2",
        deep.display()
    ));
    assert_eq!(long, "joined\n");

    let turn = node.idle("");
    let socket = node.path(&format!("state/scratch/{}/socket", turn.id));
    assert_eq!(
        socket.metadata().unwrap().permissions().mode() & 0o777,
        0o600
    );
    let ask_to_stop = r#"import socket, sys; s = socket.socket(socket.AF_UNIX); s.connect(sys.argv[1]); s.sendall(b'\1"Stop"\n'); print(s.recv(99))"#;
    let as_user = |user: u32| {
        let mut python = node.program("/usr/bin/python3");
        Ran::of(
            std::os::unix::process::CommandExt::uid(&mut python, user)
                .args(["-c", ask_to_stop])
                .arg(&socket),
        )
    };
    as_user(4242).fails(1, "Permission denied");
    node.host("chmod -R a+rwX ../state/scratch; chmod a+x ../state");
    assert!(!as_user(4242).stdout.contains("Done"));
    turn.sh("true").ok();
    assert!(
        as_user(rustix::process::geteuid().as_raw())
            .ok()
            .contains("Done")
    );
}

#[test]
fn a_turn_that_has_ended_or_never_started_says_so_and_an_idle_one_ends_at_its_limit() {
    let node = Node::new();
    node.agentnode("start --image missing")
        .fails(1, "no image is pinned as `missing`");
    node.agentnode("start --memory lots")
        .fails(2, "not a valid memory limit");
    node.agentnode("start -- true").fails(2, "takes no command");
    node.agentnode("exec nowhere")
        .fails(125, "there is no turn or session `nowhere`");
    let turn = node.idle("--timeout 3s");
    turn.sh("sleep 60").fails(124, "reached its time limit");
    eventually("its runner ends", SOON, || turn.runner().is_none());
    assert_eq!(node.receipt(&turn.id)["outcome"]["limit"], "time");
    turn.sh("true").fails(125, "has ended");
    for words in ["stop $T", "port $T 80", "allow $T a.test", "cp $T:a ."] {
        turn.agentnode(words).fails(1, "has ended");
    }
    node.assert_nothing_left();
}

#[test]
fn beside_claude_code_a_second_terminal_has_a_shell_the_page_and_the_edits() {
    let provider = Provider::running(
        "cat mine >> index.html; echo by the agent >> index.html; (setsid python3 -m http.server 3000 &> /dev/null &)",
    );
    let node = with_agent(&provider);
    let mut agent = Terminal::run(node.command(["run", "--agent", "claude", "--session", "s"]));
    agent.expect("shift+tab");
    node.write("mine", "by the user\n");
    agent.press("zebra");
    agent.expect("zebra");
    agent.press("\r");
    agent.expect("MOCK_DONE");
    assert!(provider.requests().iter().any(|request| {
        request["body"]
            .to_string()
            .contains("You run in an agentnode sandbox")
    }));

    let mut shell = Terminal::run(node.command(["exec", "s"]));
    shell.expect("agent@agentnode");
    assert!(shell.is_raw());
    shell.resize(30, 90);
    shell.press("sleep 0.5; stty size; echo agents: $(pgrep -xc claude); exit 7\r");
    shell.expect("30 90");
    shell.expect("agents: 1");
    assert_eq!(shell.status(), 7);
    assert!(!shell.is_raw());

    let address = node.agentnode("port s 3000").ok();
    assert_serves(&address, "/", "by the user\nby the agent\n");
    let diff = node.agentnode("diff").ok();
    assert!(
        diff.contains("+by the agent") && !diff.contains("b/mine"),
        "{diff}"
    );
    node.agentnode("stop s").fails(0, "pending: 1 added");
    agent.expect("1 added");
    node.agentnode("run --session s again").ok();
    assert!(crate::harness::provider::last_request(&provider).contains("zebra"));
}
