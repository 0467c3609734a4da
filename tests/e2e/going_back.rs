//! `diff` and `apply` of a step, `run --from`, and `rewind`.

use crate::harness::Node;
use crate::harness::provider::{Provider, last_request, with_agent};

/// Step 2 has `a` changed, `kept` deleted and `new` added. Step 3 has `a` and `new` changed again, and `kept` back.
fn with_steps(provider: &Provider) -> Node {
    let node = Node::new()
        .with_provider(&provider.url)
        .with_repository(&[("a", "0\n"), ("kept", "kept\n")]);
    let script = "ask; echo 1 > a; echo 1 > new; mv kept /tmp; ask; echo 2 > a; echo 2 > new; mv /tmp/kept .; ask; echo end > last";
    node.asking("--id t --env GIVEN=value", script).ok();
    node
}

fn files(node: &Node) -> String {
    node.host("grep '' * | xargs")
}

#[test]
fn the_files_of_any_step_can_be_had_in_any_order_and_undone() {
    let provider = Provider::running("true");
    let node = with_steps(&provider);
    let stat = |options: &str| {
        node.host(&format!(
            "$AGENTNODE diff --stat {options} | cut -c-16 | xargs"
        ))
    };
    assert_eq!(stat("--step 1"), "\n");
    assert!(
        stat("--step 2").starts_with("modified a + deleted kept"),
        "{}",
        stat("--step 2")
    );
    assert!(
        node.agentnode("diff --step 3 --alone -- a")
            .ok()
            .ends_with("-1\n+2\n")
    );
    node.agentnode("diff --step 4").fails(2, "has 3 steps");
    node.agentnode("diff --step 0").fails(2, "is not a step");

    for (options, expected) in [
        ("--step 2 -- new", "a:0 kept:kept new:1\n"),
        ("--step 2", "a:1 new:1\n"),
        ("--step end", "a:2 kept:kept last:end new:2\n"),
        ("--step 1", "a:0 kept:kept\n"),
        ("--step 3", "a:2 kept:kept new:2\n"),
    ] {
        node.agentnode(&format!("apply {options}")).ok();
        assert_eq!(files(&node), expected, "{options}");
    }
    node.agentnode("undo").ok();
    assert_eq!(files(&node), "a:0 kept:kept\n");

    // The rest of the turn follows a step with no conflict, but the user's own edit is one.
    node.agentnode("apply --step 2 -- a new").ok();
    node.agentnode("apply").ok();
    assert_eq!(files(&node), "a:2 kept:kept last:end new:2\n");
    node.write("a", "mine\n");
    node.agentnode("apply t --step 2")
        .fails(1, "would overwrite your own work");
    assert_eq!(files(&node), "a:mine kept:kept last:end new:2\n");
}

#[test]
fn a_sensitive_file_of_a_step_needs_its_option_and_a_step_can_be_a_branch() {
    let provider = Provider::running("true");
    let node = with_agent(&provider);
    node.asking(
        "--id t",
        "echo 1 > a; ask; echo true > .envrc; ask; rm .envrc",
    )
    .ok();
    node.agentnode("apply --step 2")
        .fails(1, "--apply-sensitive");
    node.agentnode("apply t@1").ok();
    node.agentnode("apply --step 1 --branch half").ok();
    assert_eq!(node.host("git show half:a; ls -A | xargs"), "1\n.git a\n");
}

#[test]
fn a_turn_starts_from_a_steps_files_with_the_grants_that_it_had() {
    let provider = Provider::running("true");
    let node = with_steps(&provider);
    let look = "grep '' * | xargs; echo $GIVEN ${OPENAI_BASE_URL:+model}";
    assert_eq!(node.sh("--from t@2", look).ok(), "a:1 new:1\nvalue model\n");
    node.agentnode("apply t").ok();
    assert_eq!(
        node.sh("--from t@1", look).ok(),
        "a:0 kept:kept\nvalue model\n"
    );
    // What has been applied is no change of the next turn's.
    node.sh("--from t --id next", "echo 3 > a").ok();
    assert!(
        node.agentnode("diff --stat next")
            .ok()
            .ends_with("1 file, +1 -1\n")
    );
    node.sh("--from t@9", "true").fails(125, "has 3 steps");
    node.sh("--from t --no-workspace", "true")
        .fails(125, "leave `--workspace`");

    node.sh("--workspace . --id plain", "echo p > p").ok();
    assert_eq!(node.sh("--from plain --apply", "cat p").ok(), "p\n");
    assert_eq!(node.read("p").unwrap(), "p\n");
}

#[test]
fn claude_code_and_codex_go_on_with_a_conversation_that_had_no_session() {
    for agent in ["claude", "codex"] {
        let provider = Provider::running("echo turn >> count");
        let node = with_agent(&provider);
        node.agentnode(&format!("run --agent {agent} --id first the-zebra"))
            .ok();
        node.agentnode("run --from first --id second the-giraffe")
            .ok();
        node.agentnode("run --from second --id third the-okapi")
            .ok();
        let heard = |word: &str| last_request(&provider).contains(word);
        assert!(
            ["zebra", "giraffe", "okapi"].into_iter().all(heard),
            "{agent}"
        );
        node.agentnode("run --from second@2 the-tapir").ok();
        assert!(heard("tapir") && !heard("giraffe"), "{agent}");
        assert_eq!(node.host("$AGENTNODE apply third; wc -l < count"), "3\n");
    }
}

#[test]
fn a_sessions_turns_are_listed_and_taken_back_one_by_one() {
    for agent in ["claude", "codex"] {
        let provider = Provider::running("echo turn >> count; touch made-$(wc -l < count)");
        let node = with_agent(&provider);
        for (id, prompt) in [
            ("one", "the-zebra"),
            ("two", "the-giraffe"),
            ("three", "the-okapi"),
        ] {
            node.agentnode(&format!(
                "run --agent {agent} --session s --id {id} {prompt}"
            ))
            .ok();
        }
        assert!(
            node.agentnode("diff two --alone --stat")
                .ok()
                .ends_with("2 files, +1 -0\n")
        );
        node.agentnode("rewind s").fails(0, "took back turn three");
        node.agentnode("rewind s").fails(0, "goes on from turn one");
        let turns = &node.shown("s")["turns"];
        let taken_back = [0, 1, 2].map(|place| turns[place]["taken_back"] == true);
        assert_eq!(taken_back, [false, true, true]);
        assert!(
            node.agentnode("diff s --stat")
                .ok()
                .ends_with("2 files, +1 -0\n")
        );

        node.agentnode("run --session s the-tapir").ok();
        let heard = |word: &str| last_request(&provider).contains(word);
        assert!(
            heard("zebra") && heard("tapir") && !heard("giraffe"),
            "{agent}"
        );
        node.agentnode("apply s").ok();
        assert_eq!(
            node.host("wc -l < count; ls | xargs"),
            "2\na count made-1 made-2\n"
        );
        node.agentnode("rewind s").fails(1, "have been applied");
        node.agentnode("undo").ok();
        node.agentnode("rewind s").ok();
        node.agentnode("rewind s")
            .fails(0, "starts a new conversation");
        node.agentnode("rewind s").fails(1, "no recorded turn left");
        assert_eq!(node.exec("s", "ls").ok(), "a\n");
    }
}
