//! `diff` and `apply` while a turn runs, the user's edits going in, and `exec` on what a turn left.

use crate::harness::Node;
use crate::harness::engines::Kind;

const LINES: &str = "1\n2\n3\n4\n5\n6\n7\n8\n9\n";

pub fn changes_are_shown_and_applied_while_the_turn_goes_on(kind: Kind) {
    let node = Node::on(kind).with_repository(&[("a", LINES), ("gone", "x")]);
    let turn = node.idle("--workspace .");
    turn.agentnode("diff").fails(0, "no changes so far");
    turn.sh("sed -i s/1/one/ a; rm gone; echo first > new").ok();
    assert!(turn.agentnode("diff $T --stat").ok().contains("3 files"));
    turn.agentnode("apply $T")
        .fails(0, "1 added, 1 modified, 1 deleted");
    assert_eq!(node.host("head -1 a; cat new; ls"), "one\nfirst\na\nnew\n");
    assert_eq!(turn.agentnode("diff $T").ok(), "");

    // The same lines again, which would conflict if the first apply were still among the changes.
    turn.sh("sed -i s/one/uno/ a; echo second > new").ok();
    turn.agentnode("stop $T").fails(0, "pending: 2 modified");
    turn.agentnode("apply").ok();
    assert_eq!(node.host("head -1 a; cat new"), "uno\nsecond\n");
}

#[test]
fn apply_lands_what_diff_showed_and_not_what_the_turn_wrote_since() {
    let node = Node::new().with_repository(&[("a", "old\n")]);
    let turn = node.idle("--workspace .");
    turn.sh("echo reviewed > a; touch b").ok();
    assert!(turn.agentnode("diff").ok().contains("+reviewed"));
    turn.sh("echo unseen > a; mkdir -p .github/workflows; touch .github/workflows/x.yml")
        .ok();
    turn.agentnode("apply -- a").ok();
    turn.agentnode("apply")
        .fails(0, "the turn has changed more since");
    assert_eq!(node.host("cat a; ls -A"), "reviewed\n.git\na\nb\n");
    turn.agentnode("apply").fails(1, "--apply-sensitive");
    turn.agentnode("apply $T --branch x")
        .fails(1, "still running");
    turn.agentnode("discard $T").fails(1, "agentnode stop");
    turn.agentnode("apply --skip-sensitive").ok();
    assert_eq!(node.read("a").unwrap(), "unseen\n");
}

#[test]
fn undo_takes_a_live_apply_back_and_loses_no_work() {
    let node = Node::new().with_repository(&[("a", "old\n")]);
    let turn = node.idle("--workspace .");
    turn.sh("echo new > a").ok();
    turn.agentnode("apply $T").ok();
    turn.agentnode("undo").ok();
    assert_eq!(node.read("a").unwrap(), "old\n");
    turn.sh("touch later").ok();
    turn.agentnode("stop $T").fails(0, "pending: 1 added;");
    turn.agentnode("apply $T").ok();
    turn.agentnode("apply").ok();
    assert_eq!(node.host("cat a later"), "new\n");
}

#[test]
fn the_users_edits_go_in_except_where_the_turn_has_its_own() {
    let files = [
        ("mine", "old\n"),
        ("both", LINES),
        ("dir/gone", ""),
        (".gitignore", "ignored\n"),
    ];
    let node = Node::new().with_repository(&files);
    let turn = node.idle("--workspace .");
    turn.sh("sed -i s/1/agent/ both; touch mine").ok();
    node.host("echo new > mine; sed -i s/9/user/ both; rm -r dir; mkdir empty; touch ignored .env");
    let ran = turn.sh("cat mine; tail -1 both; ls -A").fails(
        0,
        "the turn has changed these too; `apply` merges them: both",
    );
    assert_eq!(ran.stdout, "new\n9\n.git\n.gitignore\nboth\nmine\n");
    node.write("empty/added", "here\n");
    assert_eq!(turn.sh("cat empty/added").ok(), "here\n");
    assert!(
        turn.agentnode("diff --stat")
            .ok()
            .ends_with("1 file, +1 -1\n")
    );
    turn.agentnode("apply")
        .fails(0, "merged with your own edit: both");
    assert_eq!(
        turn.sh("sed -n '1p;$p' both; echo more >> mine").ok(),
        "agent\nuser\n"
    );

    // What is rescued starts from the files as they are now.
    turn.kill_runner();
    crate::harness::eventually("it is dead", std::time::Duration::from_secs(30), || {
        turn.runner().is_none()
    });
    let rescued = turn.agentnode("diff $T").ok();
    assert!(
        rescued.ends_with(" new\n+more\n") && rescued.matches("diff --git").count() == 1,
        "{rescued}"
    );
}

#[test]
fn a_turn_with_a_command_keeps_the_files_that_it_was_given() {
    let node = Node::new().with_repository(&[("a", "old")]);
    let running = node.start("--workspace . --id t", "touch made; echo up; cat");
    node.write("a", "new");
    assert_eq!(node.exec("t", "cat a").ok(), "old");
    assert!(node.agentnode("diff t").ok().contains("b/made"));
    crate::harness::finish(running).fails(0, "1 added");
    assert_eq!(node.receipt("t")["commands"], 2);
}

#[test]
fn files_that_never_stop_changing_can_still_be_shown() {
    let node = Node::new().with_repository(&[]);
    let turn = node.idle("--workspace .");
    turn.sh("(i=0; while :; do echo line >> log; touch t$((++i)); rm -f t$((i - 20)); done) &> /dev/null &").ok();
    for _ in 0..3 {
        assert!(turn.agentnode("diff --stat").ok().contains(" log "));
    }
    turn.sh("size=$(stat -c %s log); while [ $(stat -c %s log) = $size ]; do sleep 0.01; done")
        .ok();
}

#[test]
fn exec_runs_on_pending_changes_with_their_grants_and_no_model() {
    let node = Node::new().with_scripted_agent().with_repository(&[
        ("a", "old\n"),
        ("gone", ""),
        (".gitignore", "cache\n"),
    ]);
    let agent = [
        "run",
        "--id",
        "t",
        "--agent",
        "helper",
        "--env",
        "KEPT=yes",
        "--allow",
        "a.test",
        "echo new > a; rm gone",
    ];
    crate::harness::Ran::of(&mut node.command(agent)).ok();
    node.write("later", "");
    let look = "cat a; ls; echo $KEPT $ONE ${OPENAI_API_KEY-none}; getent hosts a.test | wc -l; touch cache; exit 3";
    let ran = node.exec("--env ONE=1 t", look);
    assert_eq!(
        (ran.status, ran.stdout.as_str(), ran.stderr.as_str()),
        (3, "new\na\nlater\nyes 1 none\n1\n", "")
    );
    assert_eq!(node.host("cat a; ls ../state/pending"), "old\nt\n");
    node.exec("--timeout 1s t", "sleep 60")
        .fails(124, "time limit");

    // Those of an earlier release have only their receipt.
    node.host("rm ../state/pending/t/grants.json");
    node.exec("t", "echo fixed >> a")
        .fails(0, "have those of turn t in them");
    node.agentnode("apply last").ok();
    assert_eq!(node.host("cat a; ls"), "new\nfixed\na\nlater\n");
}

#[test]
fn exec_on_an_idle_session_is_a_turn_of_it_that_runs_no_agent() {
    let node = Node::new().with_scripted_agent().with_repository(&[]);
    crate::harness::Ran::of(&mut node.command([
        "run",
        "--session",
        "s",
        "--agent",
        "helper",
        "touch ~/kept by-agent",
    ]))
    .ok();
    assert_eq!(
        node.exec("--cwd ~ --timeout 1m s", "ls; touch /workspace/by-user")
            .fails(0, "2 added")
            .stdout,
        "kept\n"
    );
    assert!(node.last_receipt()["widened"].is_null());
    let turn = node.idle("--session s");
    node.exec("s", "echo more > by-agent").ok();
    node.agentnode("apply s").fails(0, "2 added");
    turn.agentnode("stop s").fails(0, "no changes");
    node.agentnode("stop s").fails(1, "has no turn running");
    node.agentnode("diff s").fails(1, "no pending changes");
    assert_eq!(node.exec("s", "cat by-agent; ls ~").ok(), "more\nkept\n");
}

#[test]
fn a_dev_server_gets_the_users_edits_with_no_command() {
    let node = Node::new().with_repository(&[("page", "old"), ("both", "")]);
    let turn = node.idle("--workspace .");
    turn.sh("echo agent > both; python3 -m http.server 8005 &> /dev/null &")
        .ok();
    let address = turn.agentnode("port $T 8005").ok();
    node.host("echo user > both; echo -n new > page");
    crate::harness::live::assert_serves(&address, "/page", "new");
    turn.agentnode("exec -it $T true")
        .fails(0, "`apply` merges them: both");
}
