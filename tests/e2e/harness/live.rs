//! A turn that has been started, to be joined.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use rustix::process::{Pid, Signal};

use super::{Node, Ran, eventually};

/// Its runner is killed when this is dropped, so that a failed test leaves nothing running.
pub struct Live<'a> {
    node: &'a Node,
    pub id: String,
}

impl Node {
    /// `agentnode start`
    #[track_caller]
    pub fn idle(&self, options: &str) -> Live<'_> {
        let id = self.agentnode(&format!("start {options}")).ok();
        Live {
            node: self,
            id: id.trim().into(),
        }
    }

    /// A shell script, by `agentnode exec`. `words` end with the turn's name.
    pub fn exec(&self, words: &str, script: &str) -> Ran {
        let words = ["exec"].into_iter().chain(words.split_whitespace());
        Ran::of(&mut self.command(words.chain(["--", "bash", "-c", script])))
    }
}

impl Live<'_> {
    pub fn sh(&self, script: &str) -> Ran {
        self.node.exec(&self.id, script)
    }

    /// `$T` in `words` is its id.
    pub fn agentnode(&self, words: &str) -> Ran {
        self.node.agentnode(&words.replace("$T", &self.id))
    }

    /// A script on the host, where `$T` is its id.
    #[track_caller]
    pub fn host(&self, script: &str) -> String {
        self.node.host(&format!("T={}\n{script}", self.id))
    }

    pub fn runner(&self) -> Option<Pid> {
        let mark = format!("--in-background={}\0", self.id);
        let is_its = |process: &std::fs::DirEntry| {
            let has = |file, text: &str| {
                std::fs::read(process.path().join(file))
                    .is_ok_and(|bytes| String::from_utf8_lossy(&bytes).contains(text))
            };
            has("cmdline", &mark) && has("environ", self.node.path("state").to_str().unwrap())
        };
        let process = std::fs::read_dir("/proc").unwrap().flatten().find(is_its)?;
        Pid::from_raw(process.file_name().to_str()?.parse().ok()?)
    }

    pub fn kill_runner(&self) {
        if let Some(runner) = self.runner() {
            let _ = rustix::process::kill_process(runner, Signal::KILL);
        }
    }
}

impl Drop for Live<'_> {
    fn drop(&mut self) {
        self.kill_runner();
    }
}

/// The answer to one request. `None` if nothing answers.
pub fn fetch(address: &str, path: &str) -> Option<String> {
    let mut server = TcpStream::connect(address.trim()).ok()?;
    server
        .write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())
        .ok()?;
    let mut answer = String::new();
    server.read_to_string(&mut answer).ok()?;
    Some(answer.split_once("\r\n\r\n")?.1.into())
}

/// For a server that may still be starting.
#[track_caller]
pub fn assert_serves(address: &str, path: &str, body: &str) {
    eventually("the page is served", Duration::from_secs(30), || {
        fetch(address, path).as_deref() == Some(body)
    });
}
