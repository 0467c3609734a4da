//! What an agent is told about its sandbox, so that it doesn't spend its budget finding out.

use crate::policy::Policy;
use crate::policy::network::Pattern;
use crate::wire::message::{HOME, WORKSPACE};

const FILE: &str = ".agentnode/sandbox.md";
const HOSTS_NAMED: usize = 40;

/// Its path in `HOME`, and its content.
pub fn as_file(policy: &Policy) -> (String, Vec<u8>) {
    (FILE.into(), text(policy).into_bytes())
}

pub fn text(policy: &Policy) -> String {
    let mut lines = vec![
        "# Your sandbox\n".to_owned(),
        format!(
            "- You run in an agentnode sandbox. You are not root, and can write only in {WORKSPACE}, {HOME} and /tmp."
        ),
    ];
    if policy.workspace.is_some() {
        lines.push(format!(
            "- {WORKSPACE} is a copy. The user reviews your changes before they land."
        ));
    }
    let network = &policy.network;
    lines.push(match named(network.allow.iter()) {
        Some(hosts) => format!("- The only hosts that you may reach are: {hosts}."),
        None => "- You can reach no host on the network.".into(),
    });
    lines.extend(
        named(network.ask.iter())
            .map(|hosts| format!("- The user is asked before you reach: {hosts}.")),
    );
    lines.push(format!(
        "- Any other name fails to resolve, and retrying won't help. If you need a host, say which: the user can add it with \
        `agentnode allow`. ~/{FILE} has the current list."
    ));
    for (name, service) in &policy.services {
        lines.push(format!(
            "- The service `{name}` is running, at {name}:{}.",
            service.port
        ));
    }
    for published in &network.publish {
        lines.push(format!(
            "- The user can open a server that you start on port {}.",
            published.port
        ));
    }
    lines.push("- System packages can't be installed from here. The user adds them under [environment] in the policy.".into());
    lines.join("\n") + "\n"
}

fn named<'a>(patterns: impl Iterator<Item = &'a Pattern>) -> Option<String> {
    let mut hosts: Vec<_> = patterns.map(Pattern::as_grant).collect();
    if hosts.len() > HOSTS_NAMED {
        hosts.truncate(HOSTS_NAMED);
        hosts.push("and more".into());
    }
    (!hosts.is_empty()).then(|| hosts.join(", "))
}
