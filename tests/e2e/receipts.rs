//! Signed receipts, and the audit log's chain.

use crate::harness::Node;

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
