//! The scripted provider, on loopback.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use serde_json::Value;

use super::Node;
use super::packages::downloaded;

/// The fake key. In two parts, so that a script can look for it without holding it.
pub const KEY_PARTS: [&str; 2] = ["sk-canary-7f3a", "91c4e2d86b05"];

pub fn key() -> String {
    KEY_PARTS.concat()
}

pub fn in_stack(script: &str) -> String {
    format!("{}/tests/stack/{script}", env!("CARGO_MANIFEST_DIR"))
}

pub struct Provider {
    process: Child,
    pub url: String,
    log: tempfile::NamedTempFile,
}

impl Provider {
    /// A provider whose model has the agent run `command`. It takes the fake key and no other.
    pub fn running(command: &str) -> Self {
        Self::with(&["--run", command])
    }

    /// The top of `tests/stack/scripted_provider.py` describes the options, such as `--faults 529,429@start`.
    pub fn with(options: &[&str]) -> Self {
        Self::on(Command::new("python3"), options)
    }

    /// As Bedrock, Vertex and Azure, with the options at the top of `tests/stack/scripted_cloud.py` too.
    pub fn cloud(options: &[&str]) -> Self {
        let python = Command::new(downloaded("clouds/bin/python"));
        Self::start(python, "scripted_cloud.py", options)
    }

    fn on(python: Command, options: &[&str]) -> Self {
        Self::start(python, "scripted_provider.py", options)
    }

    fn start(mut python: Command, script: &str, options: &[&str]) -> Self {
        let log = tempfile::NamedTempFile::new().unwrap();
        let mut process = python
            .args(["-B", &in_stack(script)])
            .args(options)
            .args(["--key-from", "KEY", "--log"])
            .arg(log.path())
            .env("KEY", key())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let url = BufReader::new(process.stdout.take().unwrap())
            .lines()
            .next()
            .unwrap()
            .unwrap();
        Self { process, url, log }
    }

    pub fn requests(&self) -> Vec<Value> {
        std::fs::read_to_string(self.log.path())
            .unwrap()
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }
}

impl Drop for Provider {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

impl Node {
    /// On the loopback of the node's lab.
    pub fn provider_in_lab(&self, options: &[&str]) -> Provider {
        Provider::on(self.program("python3"), options)
    }

    pub fn with_provider(self, url: &str) -> Self {
        self.with_env("ANTHROPIC_API_KEY", key())
            .with_env("ANTHROPIC_BASE_URL", url)
            .with_env("OPENAI_API_KEY", key())
            .with_env("OPENAI_BASE_URL", format!("{url}/v1"))
    }

    pub fn with_gemini(self, url: &str) -> Self {
        self.with_env("GEMINI_API_KEY", key())
            .with_env("GOOGLE_GEMINI_BASE_URL", url)
    }
}

/// A small repository whose agents call this provider.
pub fn with_agent(provider: &Provider) -> Node {
    Node::new()
        .with_provider(&provider.url)
        .with_repository(&[("a", "")])
}

pub fn last_request(provider: &Provider) -> String {
    provider.requests().pop().unwrap()["body"].to_string()
}

/// Defines `ask`, with which a script makes one model call.
pub const ASK: &str = r#"ask() { curl -sS -o /dev/null "$OPENAI_BASE_URL/chat/completions" -H "Authorization: Bearer $OPENAI_API_KEY" \
    -d '{"model": "gpt-5.2", "max_tokens": 100, "messages": [{"role": "user", "content": "'"${1:-hi}"'"}]}'; }
"#;

impl Node {
    /// A turn on the project, whose script has `ask`.
    pub fn asking(&self, options: &str, script: &str) -> super::Ran {
        let options = format!("--workspace . --provider openai {options}");
        self.sh(&options, &format!("{ASK}{script}"))
    }

    #[track_caller]
    pub fn shown(&self, name: &str) -> Value {
        serde_json::from_str(&self.agentnode(&format!("show --json {name}")).ok()).unwrap()
    }
}
