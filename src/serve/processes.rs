//! A sandbox's commands and terminals. One goes on when its client has gone, and its output is then dropped.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use super::connect::{self, Messages};
use super::inside::Inside;
use super::reply::{self, Answer, Fault, Request, read_json};
use super::{Server, lock};
use crate::app::joining::{self, Spawned};
use crate::sandbox::{Control, Signal, TerminalUse};
use crate::turn::join::{Cut, JoinedCommand, Steering};

const MAX_PROCESSES: usize = 256;
const MAX_FOLLOWERS: usize = 16;
const BUFFER: usize = 32 << 10;

pub struct Processes {
    /// By their ids in the sandbox.
    running: Mutex<BTreeMap<u32, Arc<Process>>>,
    /// The guest chooses those ids, so they can't be what is counted.
    places: Arc<Semaphore>,
}

struct Process {
    pid: u32,
    config: Config,
    tag: Option<String>,
    steering: Steering,
    stdin: tokio::sync::Mutex<Option<UnixStream>>,
    /// `None` once it has ended.
    followers: Mutex<Option<Vec<mpsc::Sender<Answer<Value>>>>>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Config {
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cwd: Option<String>,
}

#[derive(Deserialize)]
struct Start {
    process: Config,
    pty: Option<Terminal>,
    tag: Option<String>,
    stdin: Option<bool>,
}

#[derive(Deserialize)]
struct Terminal {
    size: Size,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Size {
    rows: u16,
    cols: u16,
}

/// The other calls. Each has the fields that it needs.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Call {
    process: Selector,
    input: Input,
    signal: String,
    pty: Option<Terminal>,
}

#[derive(Default, Deserialize)]
struct Selector {
    pid: Option<u32>,
    tag: Option<String>,
}

#[derive(Default, Deserialize)]
struct Input {
    stdin: Option<String>,
    pty: Option<String>,
}

#[derive(Deserialize)]
struct StreamedInput {
    start: Option<Call>,
    data: Option<Call>,
}

impl Default for Processes {
    fn default() -> Self {
        Self {
            running: Mutex::default(),
            places: Arc::new(Semaphore::new(MAX_PROCESSES)),
        }
    }
}

impl Processes {
    fn find(&self, Selector { pid, tag }: &Selector) -> Answer<Arc<Process>> {
        let running = lock(&self.running);
        let mut all = running.values();
        let found = all.find(|one| Some(one.pid) == *pid || (tag.is_some() && one.tag == *tag));
        found
            .cloned()
            .ok_or_else(|| Fault::not_found("the process"))
    }
}

pub async fn answer(
    server: &Server,
    inside: &Inside,
    processes: &Arc<Processes>,
    call: &str,
    request: Request,
) -> Answer {
    connect::refuse_binary(&request)?;
    let limit = connect::time_limit(&request);
    match call {
        "Start" => {
            let order = Messages::of(request).only().await?;
            server.metrics.count_command();
            Ok(follow(start(inside, processes, order, limit).await, limit))
        }
        "Connect" => {
            let Call { process, .. } = Messages::of(request).only().await?;
            let following = processes.find(&process).and_then(|found| found.follow());
            Ok(follow(following, limit))
        }
        "StreamInput" => {
            let taken = take_input(processes, Messages::of(request)).await;
            Ok(connect::stream(None, None, |events| async move {
                taken?;
                events.send(&json!({})).await;
                Ok(())
            }))
        }
        "List" => {
            let described =
                |one: &Arc<Process>| json!({"pid": one.pid, "config": one.config, "tag": one.tag});
            let all: Vec<_> = lock(&processes.running).values().map(described).collect();
            reply::ok(&json!({"processes": all}))
        }
        "SendInput" | "CloseStdin" | "SendSignal" | "Update" => {
            let asked: Call = read_json(request).await?;
            processes.find(&asked.process)?.obey(call, asked).await?;
            reply::ok(&json!({}))
        }
        _ => Err(Fault::unsupported(format!("the call `{call}`"))),
    }
}

type Following = mpsc::Receiver<Answer<Value>>;

fn follow(following: Answer<Following>, limit: Option<Duration>) -> reply::Reply {
    let keepalive = json!({"event": {"keepalive": {}}});
    connect::stream(limit, Some(keepalive), |events| async move {
        let mut following = following?;
        while let Some(event) = following.recv().await {
            events.send(&json!({"event": event?})).await;
        }
        Ok(())
    })
}

async fn start(
    inside: &Inside,
    processes: &Arc<Processes>,
    order: Start,
    limit: Option<Duration>,
) -> Answer<Following> {
    let place = Arc::clone(&processes.places).try_acquire_owned();
    let place = place.map_err(|_| Fault::too_many(MAX_PROCESSES, "commands"))?;
    let config = order.process;
    let argv = [&config.cmd].into_iter().chain(&config.args).cloned();
    let mut exec = inside.command(argv.collect(), config.envs.clone()).await?;
    exec.cwd = config.cwd.clone().filter(|cwd| !cwd.is_empty());
    let size = order.pty.map(|Terminal { size }| (size.rows, size.cols));
    exec.terminal = TerminalUse {
        size,
        has_stderr: size.is_some(),
    };
    let Spawned {
        command,
        stdin,
        stdout,
        stderr,
    } = joining::spawn(&inside.client, exec).await?;
    let has_input = size.is_some() || order.stdin != Some(false);
    let process = Arc::new(Process {
        pid: command.pid,
        config,
        tag: order.tag,
        steering: command.steering()?,
        stdin: has_input.then_some(stdin).into(),
        followers: Mutex::new(Some(Vec::new())),
    });
    let following = process.follow();
    lock(&processes.running).insert(process.pid, Arc::clone(&process));
    let name = if size.is_some() { "pty" } else { "stdout" };
    let outputs = [(name, stdout), ("stderr", stderr)];
    tokio::spawn(attend(
        Arc::clone(processes),
        process,
        command,
        outputs,
        limit,
        place,
    ));
    following
}

/// As E2B does, it kills a command whose time is up.
async fn attend(
    processes: Arc<Processes>,
    process: Arc<Process>,
    mut command: JoinedCommand,
    outputs: [(&'static str, UnixStream); 2],
    limit: Option<Duration>,
    _place: OwnedSemaphorePermit,
) {
    let running = async {
        let [stdout, stderr] = outputs.map(|(name, stream)| process.pass_on(name, stream));
        let ((), (), ending) = tokio::join!(stdout, stderr, command.ended());
        match ending? {
            ending if matches!(ending.cut, Some(Cut::EndOfTurn(_))) => Err(Fault::gone()),
            ending => Ok(end_event(ending.status)),
        }
    };
    let last = tokio::select! {
        last = running => last,
        fault = connect::time_up(limit) => Err(fault),
    };
    drop(command);
    lock(&processes.running).remove(&process.pid);
    let followers = lock(&process.followers).take();
    for follower in followers.unwrap_or_default() {
        let _ = follower.send(last.clone()).await;
    }
}

fn end_event(status: u8) -> Value {
    let words = format!("exit status {status}");
    let error = (status != 0).then_some(&words);
    json!({"end": {"exitCode": status, "exited": true, "status": words, "error": error}})
}

async fn take_input(processes: &Processes, mut messages: Messages) -> Answer<()> {
    let mut process = None;
    while let Some(StreamedInput { start, data }) = messages.next().await? {
        if let Some(start) = start {
            process = Some(processes.find(&start.process)?);
        }
        if let Some(data) = data {
            let process = process.as_ref();
            let process = process.ok_or_else(|| Fault::invalid("no process was named"))?;
            process.write(data.input).await?;
        }
    }
    Ok(())
}

impl Process {
    fn follow(&self) -> Answer<Following> {
        let mut followers = lock(&self.followers);
        let followers = followers.as_mut();
        let followers = followers.ok_or_else(|| Fault::not_found("the process"))?;
        followers.retain(|follower| !follower.is_closed());
        if followers.len() == MAX_FOLLOWERS {
            return Err(Fault::too_many(MAX_FOLLOWERS, "clients of one command"));
        }
        let (follower, following) = mpsc::channel(2);
        let _ = follower.try_send(Ok(json!({"start": {"pid": self.pid}})));
        followers.push(follower);
        Ok(following)
    }

    async fn pass_on(&self, name: &str, mut output: UnixStream) {
        let mut unsent = Vec::new();
        loop {
            unsent.reserve(BUFFER);
            let has_ended = !matches!(output.read_buf(&mut unsent).await, Ok(1..));
            let kept = if has_ended { 0 } else { unfinished(&unsent) };
            let whole = unsent.len() - kept;
            if whole > 0 {
                let event = json!({"data": {name: STANDARD.encode(&unsent[..whole])}});
                unsent.drain(..whole);
                let followers = lock(&self.followers).clone();
                for follower in followers.unwrap_or_default() {
                    let _ = follower.send(Ok(event.clone())).await;
                }
            }
            if has_ended {
                return;
            }
        }
    }

    async fn obey(&self, call: &str, asked: Call) -> Answer<()> {
        match (call, asked.signal.as_str(), asked.pty) {
            ("SendInput", ..) => return self.write(asked.input).await,
            ("CloseStdin", ..) => drop(self.stdin.lock().await.take()),
            ("SendSignal", "SIGNAL_SIGKILL", _) => self.steering.send(Control::Kill),
            ("SendSignal", "SIGNAL_SIGTERM", _) => {
                self.steering.send(Control::Signal(Signal::Terminate));
            }
            ("SendSignal", other, _) => {
                return Err(Fault::unsupported(format!("the signal `{other}`")));
            }
            (_, _, Some(Terminal { size })) => {
                self.steering.send(Control::Resize((size.rows, size.cols)));
            }
            (_, _, None) => {}
        }
        Ok(())
    }

    async fn write(&self, input: Input) -> Answer<()> {
        let bytes = STANDARD
            .decode(input.stdin.or(input.pty).unwrap_or_default())
            .map_err(|_| Fault::invalid("the input is not in base64"))?;
        let closed = || Fault::invalid("the command's stdin is closed; start it with `stdin=True`");
        let mut stdin = self.stdin.lock().await;
        let stdin = stdin.as_mut().ok_or_else(closed)?;
        stdin.write_all(&bytes).await.map_err(|_| closed())
    }
}

/// How many bytes at the end only begin a character. An older SDK decodes each piece by itself.
fn unfinished(bytes: &[u8]) -> usize {
    let last = bytes.utf8_chunks().last();
    let invalid = last.map(|chunk| chunk.invalid()).unwrap_or_default();
    match str::from_utf8(invalid) {
        Err(error) if error.error_len().is_none() => invalid.len(),
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use super::unfinished;

    #[test]
    fn only_the_start_of_a_character_is_held_back() {
        let text = "a€😀".as_bytes();
        let held: Vec<_> = (0..=text.len())
            .map(|end| unfinished(&text[..end]))
            .collect();
        assert_eq!(held, [0, 0, 1, 2, 0, 1, 2, 3, 0]);
        assert_eq!(unfinished(b"a\xff"), 0);
    }
}
