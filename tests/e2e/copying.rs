//! What goes in and out besides the usual files, and the setup step.

use crate::harness::packages::Site;
use crate::harness::provider::{Provider, last_request, with_agent};
use crate::harness::pty::Terminal;
use crate::harness::{AGENTNODE, Node, Ran};

#[test]
fn an_excluded_file_is_not_even_in_the_history_and_an_included_one_comes_in() {
    let node = Node::new().with_repository(&[
        ("a", ""),
        ("private/key.txt", "canary"),
        (".gitignore", "built/\n"),
    ]);
    node.write(".env", "wanted");
    node.write("built/x", "");
    let look = "ls -A | tr '\\n' ' '; git cat-file --batch-all-objects --batch | grep -ac canary; git status --porcelain";
    assert_eq!(
        node.sh("--workspace .", look).ok(),
        ".git .gitignore a private 1\n"
    );
    let options =
        "--workspace . --exclude ./private --include .env --include built/ --include private";
    let ran = node.sh(
        &format!("{options} --apply"),
        &format!("{look}; mkdir private; echo x > private/key.txt; touch built/y"),
    );
    assert_eq!(ran.ok(), ".env .git .gitignore a built 0\n?? .env\n");
    assert_eq!(node.host("cat private/key.txt; ls built"), "canaryx\ny\n");
    node.sh(r"--workspace . --exclude private\key.txt", "true")
        .fails(125, "is not a pattern");
}

#[test]
fn named_files_go_in_and_outputs_come_out_and_neither_is_a_change() {
    let node = Node::new().with_repository(&[(".gitignore", "report/\n")]);
    node.write("../data/in.txt", "data");
    node.write("../data/.env", "secret");
    let options = "--workspace . --file ../data/in.txt:given/ --file ../data:~/all --output /tmp/one:../one.txt --output report:../report";
    let script = "cat given/in.txt > /tmp/one; ls -A ~/all; mkdir -p report/sub; echo r > report/sub/r; chmod +x report/sub/r; ln -s /etc report/l; exit 3";
    for _ in 0..2 {
        assert_eq!(
            node.sh(options, script).fails(3, "no changes").stdout,
            "in.txt\n"
        );
    }
    assert_eq!(
        node.host("cat ../one.txt; cd ../report; find . ! -type d ! -perm -u+x -o -type l | sort"),
        "data./report/sub/r\n./sub/r\n"
    );
    node.sh("--output /tmp/none:none", "true")
        .fails(125, "left no file there");
    node.sh("--file ../data:/etc/x", "true")
        .fails(125, "not a place that a turn can write");
    node.sh("--file ../state:/tmp/x", "true")
        .fails(125, "own state");
    node.write("../state/policy.toml", "workspace.files = []");
    node.sh("--file ../data:/tmp/x", "true")
        .fails(125, "your ceiling doesn't allow copying");
}

#[test]
fn git_works_in_a_submodule_and_above_one_and_neither_repository_is_changed() {
    let node = Node::new().with_repository(&[("top", "")]);
    node.host(
        "git init -q ../inner; cd ../inner; echo 1 > f; git add f; git commit -qm inner; cd ../project
        git -c protocol.file.allow=always submodule -q add ../inner sub; git commit -qm sub",
    );
    let all_of_git = "find .git -type f ! -name index -exec md5sum {} + | sort";
    let before = node.host(all_of_git);
    assert_eq!(
        node.sh(
            "--workspace sub --apply",
            "git status --porcelain; git log --format=%s; echo 2 > f"
        )
        .ok(),
        "inner\n"
    );
    assert_eq!(
        node.sh(
            "--workspace . --apply",
            "git status --porcelain; cat sub/f; echo 3 > sub/f"
        )
        .ok(),
        " M sub\n2\n"
    );
    assert_eq!(
        (node.read("sub/f").unwrap(), node.host(all_of_git)),
        ("3\n".into(), before)
    );
}

#[test]
fn whoever_the_caller_is_the_agent_can_write_and_the_caller_can_delete_the_result() {
    for uid in [0, 1000, 1001] {
        let node = Node::new();
        node.write("old/file", "");
        let as_caller =
            "./agentnode run -q --workspace project --apply -- sh -c 'mkdir new; echo x | tee new/file old/file'
            stat -c %u project/new project/*/file; rm -r project/*";
        let script = format!(
            r#"cd ..; cp {AGENTNODE} .; owner=$(stat -c %u .); trap 'chown -R $owner .' EXIT; chown -R {uid} .
            setpriv --reuid {uid} --regid {uid} --groups $(stat -Lc %g /var/run/docker.sock) env HOME=$PWD/home AGENTNODE_CONFIG=state sh -ec "$0""#
        );
        let mut root = node.program(if rustix::process::geteuid().is_root() {
            "env"
        } else {
            "sudo"
        });
        assert_eq!(
            Ran::of(root.args(["bash", "-ec", &script, as_caller])).ok(),
            format!("x\n{uid}\n{uid}\n{uid}\n")
        );
    }
}

#[test]
fn setup_has_its_own_network_and_is_cached_and_the_turn_then_needs_none() {
    let index = Site::start();
    let node = index
        .as_index_of(Node::new())
        .with_env("TOKEN", "canary")
        .with_repository(&[("requirements.txt", "dep==1"), ("code.py", "")]);
    for version in ["1", "2"] {
        index.add_wheel(node.wheel("dep", version, &format!("def main(): print({version})")));
    }
    let policy = r#"workspace.enabled = true
        env = ["TOKEN"]
        [setup]
        run = "echo saw $(ls) $TOKEN.; pip install -q --prefix vendor -r requirements.txt; cp -r vendor/local/lib ~/.local; mv ~/.local ~/lib; mkdir ~/.local; mv ~/lib ~/.local; mv ~/.local/lib/*/dist-packages ~/.local/lib/python3.11/site-packages"
        files = ["requirements.txt"]
        allow = ["@pip"]
        path = ["vendor/local/bin"]"#;
    node.write("../p.toml", policy);
    let script = format!(
        "dep; touch vendor/more; curl -s {} || echo offline",
        index.url
    );
    let turn = |options: &str| node.sh(&format!("--policy ../p.toml {options}"), &script);
    for (options, runs_setup) in [
        ("", true),
        ("", false),
        ("--session s", false),
        ("--session s", false),
    ] {
        let ran = turn(options);
        assert!(
            ran.stderr.contains("saw requirements.txt .") == runs_setup
                && ran.stderr.contains("no changes"),
            "{ran:#?}"
        );
        assert_eq!(ran.ok(), "1\noffline\n");
        node.write("code.py", options);
    }
    node.write("requirements.txt", "dep==2");
    assert_eq!(
        [turn("").ok(), turn("--session s").ok()],
        ["2\noffline\n"; 2]
    );
    assert!(!node.host("cat ../state/receipts/*").contains("pip install"));
    node.write("requirements.txt", "absent");
    turn("").fails(125, "the setup step exited 1");
    assert_eq!(
        node.agentnode("gc --all")
            .ok()
            .matches("removed setup")
            .count(),
        2
    );
    node.assert_nothing_left();
}

#[test]
fn workdir_starts_the_command_in_one_part_of_the_whole_workspace() {
    let node = Node::new().with_repository(&[
        ("lib/shared", "shared\n"),
        ("app/run", "#!/bin/sh\necho ran\n"),
        (".gitignore", "build/\n"),
    ]);
    node.host("chmod +x app/run; mkdir build; touch build/x; ln -s app inner; ln -s .. outer");
    let absolute = node.host("printf %s $PWD/app");
    for dir in ["app", "./app/", "inner", &absolute] {
        let printed = node.agentnode(&format!(
            "run --workspace . --workdir {dir} -- printenv PWD"
        ));
        assert_eq!(printed.ok(), "/workspace/app\n");
        assert_eq!(node.last_receipt()["grants"]["workdir"], "app");
    }
    assert_eq!(
        node.agentnode("run --workspace . --workdir app -- ./run")
            .ok(),
        "ran\n"
    );
    let ignored = node.sh("--workspace . --workdir build", "pwd; ls");
    assert_eq!(ignored.fails(0, "no changes").stdout, "/workspace/build\n");

    let options = "--workspace . --workdir app --session part --output lib/shared:../out";
    node.sh(options, "cp ../lib/shared copy").ok();
    assert_eq!(
        node.host("$AGENTNODE apply; cat app/copy ../out"),
        "shared\nshared\n"
    );
    assert_eq!(
        node.sh("--session part --workdir .", "pwd").ok(),
        "/workspace\n"
    );
    assert_eq!(node.sh("--session part", "pwd").ok(), "/workspace/app\n");

    for (dir, why) in [
        ("app/../lib", "without `..`"),
        ("outer", "outside the workspace"),
        ("/tmp", "outside the workspace"),
        ("app/run", "not a directory"),
        ("missing", "No such file"),
        (".git", "git's own"),
    ] {
        node.sh(&format!("--workspace . --workdir {dir}"), "true")
            .fails(125, why);
    }
    node.sh("--workdir app", "true")
        .fails(125, "has no workspace");
}

#[test]
fn real_agents_resume_in_a_workdir_and_claude_code_trusts_it() {
    for agent in ["claude", "codex"] {
        let provider = Provider::running("echo turn >> count");
        let node = with_agent(&provider);
        node.write("my_app/v1.0/a", "");
        let options = format!("--agent {agent} --workdir my_app/v1.0");
        node.agentnode(&format!("run {options} --session talk remember-the-zebra"))
            .ok();
        node.agentnode("run --session talk and-the-giraffe").ok();
        assert!(
            last_request(&provider).contains("remember-the-zebra"),
            "{agent}"
        );
        assert_eq!(
            node.host("$AGENTNODE apply; cat my_app/v1.0/count"),
            "turn\nturn\n"
        );
        if agent == "claude" {
            let terminal = Terminal::run(node.command(format!("run {options}").split(' ')));
            terminal.expect("shift+tab");
            crate::harness::signal(&terminal.child, rustix::process::Signal::TERM);
            terminal.expect("no changes");
        }
    }
}
