//! Shell completions, and the manual page.

use crate::harness::Node;

#[test]
fn completions_load_and_the_manual_has_every_command() {
    let node = Node::bare();
    let complete = "source <($AGENTNODE completions bash); COMP_WORDS=(agentnode run --ses); COMP_CWORD=2; _agentnode agentnode --ses run; echo $COMPREPLY";
    assert_eq!(node.host(complete), "--session\n");
    let page = node.agentnode("man").ok();
    assert!(
        page.contains(".TH agentnode 1")
            && page.contains("AGENTNODE SANDBOX DOCTOR")
            && page.contains(r"\-\-apply\-sensitive")
    );
}
