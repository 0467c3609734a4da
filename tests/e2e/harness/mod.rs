//! A user's machine in a temporary directory: a home, a state directory and a project.

pub mod engine;
pub mod engines;
pub mod impostor;
pub mod lab;
pub mod live;
pub mod locks;
pub mod native;
pub mod packages;
pub mod provider;
pub mod pty;
pub mod registry;
pub mod server;

use std::ffi::OsStr;
use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;

pub const AGENTNODE: &str = env!("CARGO_BIN_EXE_agentnode");

pub struct Node {
    lab: Option<lab::Lab>,
    root: tempfile::TempDir,
    env: Vec<(String, String)>,
    /// Where the test itself looks, if not at the machine's Docker.
    engine_url: Option<String>,
    namespace: Option<String>,
}

#[derive(Debug)]
pub struct Ran {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    pub fn of(command: &mut Command) -> Self {
        command.output().unwrap().into()
    }

    /// The stdout of a command that must have succeeded.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.status, 0, "{self:#?}");
        self.stdout
    }

    #[track_caller]
    pub fn fails(self, status: i32, words: &str) -> Self {
        assert!(
            self.status == status && self.stderr.contains(words),
            "expected {status} and `{words}`: {self:#?}"
        );
        self
    }
}

pub fn as_a_shell_sees(status: ExitStatus) -> i32 {
    status
        .code()
        .or(status.signal().map(|number| 128 + number))
        .unwrap()
}

impl From<std::process::Output> for Ran {
    fn from(output: std::process::Output) -> Self {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self {
            status: as_a_shell_sees(output.status),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }
}

impl Node {
    /// With nothing pinned.
    pub fn bare() -> Self {
        let node = Self {
            lab: None,
            root: tempfile::tempdir().unwrap(),
            env: Vec::new(),
            engine_url: None,
            namespace: None,
        };
        for dir in ["home", "state", "project"] {
            fs::create_dir(node.path(dir)).unwrap();
        }
        node
    }

    /// With `base`, `claude` and `codex` pinned. Their turns run on the native engine, unless `TEST_ENGINE` is
    /// `docker`. An image that a test makes with Docker runs there.
    pub fn new() -> Self {
        let node = Self::on_docker();
        if std::env::var("TEST_ENGINE").is_ok_and(|engine| engine == "docker") {
            return node;
        }
        node.with_native_images()
    }

    /// With the same pins, and no image in its native store.
    pub fn on_docker() -> Self {
        let node = Self::bare();
        let pins = native::shared_state().join("images.json");
        fs::copy(pins, node.path("state/images.json"))
            .expect("the images are missing: run `make test`");
        node
    }

    pub fn with_env(mut self, name: &str, value: impl Into<String>) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// Adds the agent `helper`, which runs its prompt as a script and calls no model.
    pub fn with_scripted_agent(self) -> Self {
        let command = serde_json::json!(["bash", "-c", r#"eval "$2""#, "bash"]);
        let agent =
            format!("version = 1\nimage = 'base'\nprovider = 'openai'\ncommand = {command}\n");
        self.write("../state/agents/helper.toml", &agent);
        self.with_provider("http://127.0.0.1:1")
    }

    /// Makes the project a git repository with these files committed.
    pub fn with_repository(self, files: &[(&str, &str)]) -> Self {
        for (path, content) in files {
            self.write(path, content);
        }
        self.host("git init -q -b main && git add -A && git commit -q --allow-empty -m first");
        self
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.root.path().join(relative)
    }

    pub fn write(&self, path: &str, content: &str) {
        let path = self.path("project").join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    pub fn read(&self, path: &str) -> Option<String> {
        fs::read_to_string(self.path("project").join(path)).ok()
    }

    /// A program on the host, in the project, with none of this machine's keys or settings.
    pub fn program(&self, program: &str) -> Command {
        let mut command = self.lab.as_ref().map_or_else(
            || Command::new(program),
            |lab| lab.program(program, &self.path("project")),
        );
        command
            .env_clear()
            .current_dir(self.path("project"))
            .stdin(Stdio::null());
        command.envs(
            ["PATH", "DOCKER_HOST"]
                .iter()
                .filter_map(|name| Some((name, std::env::var_os(name)?))),
        );
        command
            .env("HOME", self.path("home"))
            .env("AGENTNODE_CONFIG", self.path("state"))
            .env("AGENTNODE", AGENTNODE);
        command.env("AGENTNODE_WARM", "0");
        for role in ["AUTHOR", "COMMITTER"] {
            command
                .env(format!("GIT_{role}_NAME"), "test")
                .env(format!("GIT_{role}_EMAIL"), "test@localhost");
        }
        command.envs(self.env.iter().cloned());
        // A suite that is run in the background, or under `nohup`, inherits these as ignored.
        // SAFETY: `signal` is a plain system call, which may be made between fork and exec.
        unsafe {
            command.pre_exec(|| {
                for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT] {
                    libc::signal(signal, libc::SIG_DFL);
                }
                Ok(())
            })
        };
        command
    }

    /// A shell script on the host, where `$AGENTNODE` is the binary.
    #[track_caller]
    pub fn host(&self, script: &str) -> String {
        Ran::of(self.program("bash").args(["-ec", script])).ok()
    }

    pub fn command<S: AsRef<OsStr>>(&self, arguments: impl IntoIterator<Item = S>) -> Command {
        let mut command = self.program(AGENTNODE);
        command.args(arguments);
        command
    }

    /// It dies if its heap and its stacks together pass the bound in `docs/reference/limits.md`.
    pub fn in_memory_cap(&self, words: &str) -> Command {
        let mut command = self.program("prlimit");
        command
            .args([&format!("--data={}", 256 << 20), AGENTNODE])
            .args(words.split_whitespace());
        command
    }

    /// `words` are split at spaces.
    pub fn agentnode(&self, words: &str) -> Ran {
        Ran::of(&mut self.command(words.split_whitespace()))
    }

    pub fn turn(&self, options: &str, script: &str) -> Command {
        self.command(
            ["run"]
                .into_iter()
                .chain(options.split_whitespace())
                .chain(["--", "bash", "-c", script]),
        )
    }

    /// A shell script in a turn.
    pub fn sh(&self, options: &str, script: &str) -> Ran {
        Ran::of(&mut self.turn(options, script))
    }

    /// Starts a turn, and returns once its script has printed a line.
    pub fn start(&self, options: &str, script: &str) -> Child {
        let mut turn = self.turn(options, script);
        let mut child = turn
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut line = String::new();
        BufReader::with_capacity(1, child.stdout.as_mut().unwrap())
            .read_line(&mut line)
            .unwrap();
        assert!(!line.is_empty(), "{:#?}", finish(child));
        child
    }

    pub fn receipt(&self, id: &str) -> Value {
        serde_json::from_slice(&fs::read(self.path(&format!("state/receipts/{id}.json"))).unwrap())
            .unwrap()
    }

    pub fn audit(&self) -> Vec<Value> {
        let log = fs::read_to_string(self.path("state/audit.jsonl")).unwrap_or_default();
        log.lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    pub fn last_receipt(&self) -> Value {
        let line = self
            .audit()
            .into_iter()
            .rfind(|line| line["event"] == "turn")
            .unwrap();
        self.receipt(line["request_id"].as_str().unwrap())
    }

    pub fn pin(&self, name: &str) -> String {
        let pins: Value =
            serde_json::from_slice(&fs::read(self.path("state/images.json")).unwrap()).unwrap();
        pins["pins"][name]["image"].as_str().unwrap().to_owned()
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.settle();
        self.remove_native_containers();
        self.remove_everything_owned();
    }
}

/// Closes the child's stdin, and waits for it.
pub fn finish(child: Child) -> Ran {
    child.wait_with_output().unwrap().into()
}

pub fn signal(child: &Child, signal: rustix::process::Signal) {
    rustix::process::kill_process(rustix::process::Pid::from_child(child), signal).unwrap();
}

#[track_caller]
pub fn eventually(what: &str, within: Duration, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < within, "not within {within:?}: {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// The most memory that a running process has held, in kilobytes, less its unoptimised code.
pub fn peak_resident(pid: impl std::fmt::Display) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let field = |name| -> u64 {
        status
            .lines()
            .find_map(|line| line.strip_prefix(name))
            .unwrap()
            .trim()
            .trim_end_matches(" kB")
            .parse()
            .unwrap()
    };
    field("VmHWM:") - field("RssFile:")
}

/// None if it has ended.
pub fn children_of(pid: &str) -> Vec<String> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter();
    let mut children = Vec::new();
    for thread in threads.flatten().flatten() {
        let listed = fs::read_to_string(thread.path().join("children")).unwrap_or_default();
        children.extend(listed.split_whitespace().map(String::from));
    }
    children
}

/// The command line of every process on this machine, containers' included.
pub fn command_lines() -> Vec<String> {
    let lines = fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter_map(|process| fs::read(process.path().join("cmdline")).ok());
    lines
        .map(|line| String::from_utf8_lossy(&line).replace('\0', " "))
        .collect()
}
