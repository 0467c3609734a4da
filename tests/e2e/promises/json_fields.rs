//! The fields of each `--json`, of receipts, of events and of the audit log.
//!
//! Each test uses the binary, and notes a line for each field that it sees: `SOURCE: PATH` and `SOURCE: PATH is TYPE`.
//! The release's lines must all be among them. Those that were seen are left in `target/tmp`, for the next release's fixture.

use std::collections::BTreeSet;

use serde_json::Value;

use super::promised;
use crate::approvals::{asked_about, next_question};
use crate::harness::packages::Site;
use crate::harness::provider::Provider;
use crate::harness::{Node, Ran, finish};

/// Scripts branch on these fields, so their values are promised too.
const ENUMERATED: [&str; 8] = [
    "kind",
    "code",
    "error_code",
    "limit",
    "outcome",
    "mode_used",
    "answer",
    "by",
];
const MODEL_CALL: &str = r#"curl -s -o /dev/null $ANTHROPIC_BASE_URL/v1/messages \
    -d '{"model": "claude-haiku-4-5", "max_tokens": 99, "messages": []}'"#;

struct Seen<'a> {
    node: &'a Node,
    fields: BTreeSet<String>,
}

impl<'a> Seen<'a> {
    fn on(node: &'a Node) -> Self {
        Self {
            node,
            fields: BTreeSet::new(),
        }
    }

    fn note(&mut self, source: &str, value: &Value) {
        self.note_at(&format!("{source}: "), value);
    }

    fn note_at(&mut self, path: &str, value: &Value) {
        let kind = match value {
            // A field that is unknown must still be there.
            Value::Null => return self.fields.extend([path.into()]),
            Value::Bool(_) => "boolean",
            Value::Number(_) => "number",
            Value::String(_) => "string",
            Value::Array(_) => "array",
            Value::Object(_) => "object",
        };
        self.fields
            .extend([path.into(), format!("{path} is {kind}")]);
        match value {
            Value::String(text)
                if ENUMERATED
                    .iter()
                    .any(|name| path.ends_with(&format!(".{name}"))) =>
            {
                self.fields.insert(format!("{path} = {text}"));
            }
            Value::Array(items) => {
                for item in items {
                    self.note_at(&format!("{path}[]"), item);
                }
            }
            Value::Object(fields) => {
                for (name, field) in fields {
                    let is_hash = name.starts_with("sha256:") || name.starts_with("ed25519:");
                    self.note_at(
                        &format!("{path}.{}", if is_hash { "HASH" } else { name }),
                        field,
                    );
                }
            }
            _ => {}
        }
    }

    /// A command that reports a failure prints its JSON too, so its status is not looked at.
    #[track_caller]
    fn note_output(&mut self, source: &str, ran: Ran) {
        let value =
            serde_json::from_str(&ran.stdout).unwrap_or_else(|_| panic!("{source}: {ran:#?}"));
        self.note(source, &value);
    }

    #[track_caller]
    fn ask(&mut self, words: &str) {
        self.note_output(words, self.node.agentnode(&format!("{words} --json")));
    }

    fn note_lines(&mut self, source: &str, lines: &str) {
        for line in lines.lines() {
            let line: Value = serde_json::from_str(line).unwrap();
            self.note(
                &format!("{source} {}", line["event"].as_str().unwrap()),
                &line,
            );
        }
    }

    #[track_caller]
    fn holds(mut self, fixture: &str) {
        self.note_lines(
            "audit line",
            &self.node.read("../state/audit.jsonl").unwrap_or_default(),
        );
        let seen: String = self
            .fields
            .iter()
            .map(|field| format!("{field}\n"))
            .collect();
        std::fs::write(format!("{}/{fixture}", env!("CARGO_TARGET_TMPDIR")), seen).unwrap();
        let lost: Vec<_> = promised(fixture)
            .into_iter()
            .filter(|field| !self.fields.contains(field))
            .collect();
        assert!(
            lost.is_empty(),
            "the release had these:\n{}",
            lost.join("\n")
        );
    }
}

#[test]
fn turns_keep_their_fields() {
    let provider = Provider::running("true");
    let (_site, ask, fetch) = asked_about();
    let node = Node::new()
        .with_provider(&provider.url)
        .with_repository(&[("edited", "old\n"), ("deleted", "old\n")]);
    let mut seen = Seen::on(&node);
    let options = format!(
        "--id full --session kept --workspace . --provider anthropic --budget 1 --model claude-* --tools Read {ask} \
        --deny b.test --env A=b --exclude *.log --patch ../full.patch --events ../events"
    );
    let script = format!(
        "echo; {MODEL_CALL}; {fetch}; getent hosts a.test; echo new | tee edited > added; rm deleted"
    );
    let turn = node.start(&options, &script);
    let question = next_question(&node);
    seen.ask("approvals list");
    seen.ask("ps");
    node.agentnode(&format!("approvals allow {question} --for 30d"))
        .ok();
    finish(turn).ok();
    node.sh("--id limited --timeout 1s --events ../events", "sleep 60")
        .fails(124, "time limit");
    node.sh("--id refused --image a:tag --events ../events", "true")
        .fails(125, "is a tag");

    seen.note_lines("event", &node.read("../events").unwrap());
    for id in ["full", "limited", "refused"] {
        seen.note("receipt", &node.receipt(id));
    }
    node.write("../tasks.jsonl", r#"{"command": ["true"]}"#);
    for words in [
        "approvals list",
        "ps",
        "diff kept",
        "receipt show full",
        "spend",
        "spend --by day",
        "spend --by agent",
        "audit",
        "audit verify",
        "batch ../tasks.jsonl",
        "sandbox doctor",
        "gc --all --dry-run",
    ] {
        seen.ask(words);
    }
    node.agentnode("apply kept").ok();
    seen.holds("turn_fields.txt");
}

const SERVER: &str = r#"
import json, sys
def main():
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            result = {"tools": [{"name": "get", "inputSchema": {}}], "content": []}
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
"#;

#[test]
fn packages_keep_their_fields() {
    let index = Site::start();
    let node = index
        .as_index_of(Node::new())
        .with_env("PARCEL_TOKEN", "not-a-real-token");
    let mut seen = Seen::on(&node);
    let otter = "capabilities: {tools: [{name: get, entrypoint: 'toy:run'}]}\nenv_requirements: [{name: PARCEL_TOKEN}]\n\
        permissions: {network: {level: restricted, allowed_domains: [a.test]}}";
    node.write_package("otter", otter, "def run(): return 1");
    node.host(
        "$AGENTNODE key new; $AGENTNODE trust add $($AGENTNODE key show) --name friend
        $AGENTNODE pack otter --sign -o otter.tar.gz; $AGENTNODE install otter.tar.gz --yes; $AGENTNODE mcp grant otter",
    );
    let planner =
        "package_type: agent\nagent: {goal: go, tool_access: {allowed_packages: [otter]}}";
    node.install(
        "planner",
        planner,
        "def run(context): return context.run_tool('otter').result",
    );
    index.add_wheel(node.wheel("served", "1", SERVER));
    node.install(
        "server",
        "runtime: mcp\nmcp_server: {install: {manager: pypi, package: served, version: '1'}}",
        "",
    );

    for words in [
        "run otter --input {}",
        "run otter --input {\"unknown\":1}",
        "run otter --input {} --dry-run",
        "run absent --input {}",
        "run planner --input {} --id planned",
        "logs",
        "logs planned",
        "list",
        "inspect otter",
        "inspect server",
        "lock verify",
        "trust list",
        "guard check otter/get",
        "guard status",
        "mcp grants",
        "mcp doctor server",
        "sandbox doctor otter",
    ] {
        seen.ask(words);
    }
    seen.note("lockfile", &node.lockfile());
    seen.holds("package_fields.txt");
}

#[test]
fn settings_keep_their_fields() {
    let node = Node::bare();
    let mut seen = Seen::on(&node);
    node.write(
        "full.toml",
        "extends = 'review'\nagent = 'claude'\nenv = ['HOME']\nlimits.waive = ['swap']\nsetup.run = 'true'
        model = {models = ['claude-*'], budget_usd = 1}\nsecrets.TOKEN.hosts = ['a.test']
        network = {allow = ['a.test'], ask = ['b.test'], deny = ['c.test'], rule = [{host = 'a.test', methods = ['GET']}]}",
    );
    node.host(
        "echo not-a-real-key | $AGENTNODE auth set anthropic; $AGENTNODE config set permissions.network deny
        $AGENTNODE trigger add nightly --cron @daily --agent claude --prompt look; $AGENTNODE trigger arm nightly",
    );
    for words in [
        "policy list",
        "policy show full.toml",
        "policy explain https://a.test/page --policy full.toml",
        "policy explain c.test --policy full.toml",
        "auth list",
        "auth status",
        "config list",
        "trigger list",
        "guard policy",
    ] {
        seen.ask(words);
    }
    // With no package manager and no image, nothing is asked of any index.
    let presets = Ran::of(
        node.command(["policy", "presets", "--json"])
            .env("PATH", "/nonexistent"),
    );
    seen.note_output("policy presets", presets);
    seen.holds("setting_fields.txt");
}
