//! Prompts that run on a schedule, or after other turns.

use std::process::Stdio;
use std::time::Duration;

use rustix::process::Signal;

use crate::harness::provider::Provider;
use crate::harness::{Node, eventually, finish, signal};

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
