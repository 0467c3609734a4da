//! The release's commands, arguments and flags, the hidden ones too.

use super::promised;
use crate::harness::Node;

/// With a state directory that can't be made, a command that was understood stops there, and names it.
const UNUSABLE_STATE: &str = "/dev/null/unusable";

/// What the binary said, if it didn't understand the line.
fn complaint_about(node: &Node, line: &str) -> Option<String> {
    let ran = node.agentnode(line);
    let is_understood = ran.status == 0 || ran.stderr.contains(UNUSABLE_STATE);
    (!is_understood).then(|| format!("agentnode {line}\n{}", ran.stderr))
}

#[test]
fn every_command_line_of_the_release_is_understood() {
    let node = Node::bare().with_env("AGENTNODE_CONFIG", UNUSABLE_STATE);
    node.write("file", "{}");
    // The check must be able to fail.
    for line in [
        "no-such-command",
        "run --no-such-flag -- true",
        "ps --json=word",
        "gc --older-than",
        "audit -z",
    ] {
        assert!(complaint_about(&node, line).is_some(), "{line}");
    }
    let complaints: Vec<_> = promised("commands.txt")
        .iter()
        .filter_map(|line| complaint_about(&node, line))
        .collect();
    assert!(complaints.is_empty(), "{}", complaints.join("\n"));
}
