//! A server from `tests/stack` that runs for as long as a test holds it.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use super::Node;
use super::packages::downloaded;
use super::provider::in_stack;

pub struct Server {
    process: Child,
    /// The first line that it printed, which it does once it listens.
    pub greeting: String,
}

impl Node {
    /// `packages` names the virtual environment of `scripts/sdks.sh` to run it in.
    pub fn serve(&self, packages: &str, script: &str, arguments: &[&str]) -> Server {
        let python = downloaded(packages).join("bin/python");
        let mut command = self.program(python.to_str().unwrap());
        command.args(["-B", &in_stack(script)]).args(arguments);
        let mut process = command.stdout(Stdio::piped()).spawn().unwrap();
        let greeting = BufReader::new(process.stdout.take().unwrap())
            .lines()
            .next();
        Server {
            greeting: greeting.expect("the server did not start").unwrap(),
            process,
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
