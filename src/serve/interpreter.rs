//! `run_code`, and its contexts. Each is one `kernel.py` in the sandbox, which keeps its variables.

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use hyper::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::inside::Inside;
use super::lock;
use super::reply::{self, Answer, Fault, Request, read_json};
use crate::app::joining::{self, Spawned};
use crate::error::Code;
use crate::policy::Name;
use crate::sandbox::{Control, Signal};
use crate::turn::join::{JoinedCommand, as_line};
use crate::wire::message::WORKSPACE;

const KERNEL: &str = include_str!("kernel.py");
/// The kernel's last line for each piece of code.
const DONE: &[u8] = b"done\n";
const LANGUAGES: [&str; 2] = ["python", "bash"];
const MAX_CONTEXTS: usize = 16;
/// Of one result, such as a picture.
const MAX_LINE: u64 = 32 << 20;
const INTERRUPTED_WITHIN: Duration = Duration::from_secs(5);

/// By their ids. The usual one of a language has its name.
#[derive(Default)]
pub struct Contexts(Mutex<BTreeMap<String, Arc<Context>>>);

struct Context {
    language: String,
    cwd: Option<String>,
    /// `None` until code comes, and after a kernel has died.
    kernel: tokio::sync::Mutex<Option<Kernel>>,
    /// Whether a kernel was lost after its client had gone.
    has_untold_loss: AtomicBool,
    removed: CancellationToken,
}

struct Kernel {
    command: JoinedCommand,
    stdin: UnixStream,
    stdout: BufReader<UnixStream>,
    /// As much of the next one as has come.
    line: Vec<u8>,
}

#[derive(Deserialize)]
struct Execution {
    code: String,
    context_id: Option<String>,
    language: Option<String>,
    env_vars: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
struct NewContext {
    language: Option<String>,
    cwd: Option<String>,
}

pub async fn answer(inside: &Arc<Inside>, contexts: &Contexts, request: Request) -> Answer {
    let (method, path) = (request.method().clone(), request.uri().path().to_owned());
    let steps: Vec<_> = path.split('/').skip(1).collect();
    match (method.as_str(), steps.as_slice()) {
        ("POST", ["execute"]) => execute(inside, contexts, read_json(request).await?).await,
        ("POST", ["contexts"]) => {
            let NewContext { language, cwd } = read_json(request).await?;
            let id = Name::random().to_string();
            let context = contexts.add(&id, Context::new(language.as_deref(), cwd)?)?;
            // So that a directory that isn't there is refused now.
            match Kernel::start(inside, &context).await {
                Ok(kernel) => *context.kernel.lock().await = Some(kernel),
                Err(fault) => return contexts.remove(&id).and(Err(fault)),
            }
            reply::ok(&context.described(&id))
        }
        ("GET", ["contexts"]) => {
            contexts.usual(None)?;
            let all = lock(&contexts.0);
            reply::ok(&all.iter().map(|(id, one)| one.described(id)).collect())
        }
        ("DELETE", ["contexts", id]) => contexts.remove(id).and_then(|_| reply::nothing()),
        ("POST", ["contexts", id, "restart"]) => {
            let old = contexts.remove(id)?;
            contexts.add(id, Context::new(Some(&old.language), old.cwd.clone())?)?;
            reply::nothing()
        }
        _ => Err(Fault::unsupported(format!("{method} {path}"))),
    }
}

impl Contexts {
    fn add(&self, id: &str, context: Context) -> Answer<Arc<Context>> {
        let mut all = lock(&self.0);
        if all.len() >= MAX_CONTEXTS && !LANGUAGES.contains(&id) {
            return Err(Fault::too_many(MAX_CONTEXTS, "contexts"));
        }
        Ok(Arc::clone(all.entry(id.into()).or_insert(context.into())))
    }

    fn usual(&self, language: Option<&str>) -> Answer<Arc<Context>> {
        let context = Context::new(language, None)?;
        self.add(&context.language.clone(), context)
    }

    fn remove(&self, id: &str) -> Answer<Arc<Context>> {
        let context = lock(&self.0).remove(id).ok_or_else(|| no_context(id))?;
        context.removed.cancel();
        Ok(context)
    }
}

fn no_context(id: &str) -> Fault {
    Fault::not_found(format!("the context {id}"))
}

impl Context {
    fn new(language: Option<&str>, cwd: Option<String>) -> Answer<Self> {
        let language = language.unwrap_or(LANGUAGES[0]).trim().to_lowercase();
        if !LANGUAGES.contains(&language.as_str()) {
            return Err(Fault::unsupported(format!("the language `{language}`")));
        }
        Ok(Self {
            language,
            cwd,
            kernel: None.into(),
            has_untold_loss: false.into(),
            removed: CancellationToken::new(),
        })
    }

    fn described(&self, id: &str) -> Value {
        let cwd = self.cwd.as_deref().unwrap_or(WORKSPACE);
        json!({"id": id, "language": self.language, "cwd": cwd})
    }
}

async fn execute(inside: &Arc<Inside>, contexts: &Contexts, asked: Execution) -> Answer {
    let context = match &asked.context_id {
        Some(id) => {
            let found = lock(&contexts.0).get(id).cloned();
            found.ok_or_else(|| no_context(id))?
        }
        None => contexts.usual(asked.language.as_deref())?,
    };
    let env = asked.env_vars.unwrap_or_default();
    if !env.is_empty() {
        // They are held to what a command's would be.
        inside.command(vec!["true".into()], env.clone()).await?;
    }
    if let Ok(mut kernel) = context.kernel.try_lock()
        && kernel.is_none()
    {
        *kernel = Some(Kernel::start(inside, &context).await?);
    }
    let cell = as_line(&json!({"code": asked.code, "env": env}));
    let (lines, reply) = reply::streamed("application/x-ndjson");
    let inside = Arc::clone(inside);
    tokio::spawn(async move {
        let mut place = tokio::select! {
            place = context.kernel.lock() => place,
            () = lines.closed() => return,
        };
        if context.has_untold_loss.swap(false, Ordering::Relaxed) {
            let text = "The earlier code could not be interrupted, so its kernel was killed, and its variables are lost.\n";
            let timestamp = jiff::Timestamp::now().as_nanosecond() as u64;
            let line = as_line(&json!({"type": "stderr", "text": text, "timestamp": timestamp}));
            let _ = lines.send(Ok(line.into())).await;
        }
        let running = async {
            let mut kernel = match place.take() {
                Some(kernel) => kernel,
                None => Kernel::start(&inside, &context).await.ok()?,
            };
            kernel.run(&cell, &lines).await.ok().map(|()| kernel)
        };
        *place = context.removed.run_until_cancelled(running).await.flatten();
        if place.is_none() && lines.send(Ok(lost_kernel())).await.is_err() {
            context.has_untold_loss.store(true, Ordering::Relaxed);
        }
    });
    Ok(reply)
}

fn lost_kernel() -> Bytes {
    let value = "the kernel has ended, and its variables are lost; it may have run out of memory, or its sandbox may have ended";
    as_line(&json!({"type": "error", "name": "DeadKernelError", "value": value, "traceback": ""}))
        .into()
}

impl Kernel {
    async fn start(inside: &Inside, context: &Context) -> Answer<Self> {
        let argv = ["python3", "-c", KERNEL, &context.language].map(String::from);
        let mut exec = inside.command(argv.into(), BTreeMap::new()).await?;
        exec.cwd = context.cwd.clone();
        match joining::spawn(&inside.client, exec).await {
            Ok(Spawned {
                command,
                stdin,
                stdout,
                ..
            }) => Ok(Self {
                command,
                stdin,
                stdout: BufReader::new(stdout),
                line: Vec::new(),
            }),
            Err(error) if error.code == Code::CommandNotFound => Err(Fault::new(
                StatusCode::NOT_IMPLEMENTED,
                "`run_code` is not supported in a template whose image has no `python3`",
            )),
            Err(error) => Err(error.into()),
        }
    }

    /// If the client goes, the code is interrupted, as by Ctrl-C.
    async fn run(
        &mut self,
        cell: &[u8],
        lines: &mpsc::Sender<io::Result<Bytes>>,
    ) -> io::Result<()> {
        self.stdin.write_all(cell).await?;
        tokio::select! {
            done = self.relay(lines) => return done,
            () = lines.closed() => {}
        }
        // A second SIGINT would kill a joined command, so the kernel takes this one for it.
        let steering = self.command.steering().map_err(io::Error::other)?;
        steering.send(Control::Signal(Signal::User1));
        tokio::time::timeout(INTERRUPTED_WITHIN, self.relay(lines)).await?
    }

    /// It may be cancelled, and called again.
    async fn relay(&mut self, lines: &mpsc::Sender<io::Result<Bytes>>) -> io::Result<()> {
        loop {
            let room = MAX_LINE.saturating_sub(self.line.len() as u64);
            let mut bounded = (&mut self.stdout).take(room);
            bounded.read_until(b'\n', &mut self.line).await?;
            let line = std::mem::take(&mut self.line);
            if line == DONE {
                return Ok(());
            }
            if !line.starts_with(b"{") || !line.ends_with(b"}\n") {
                return Err(io::ErrorKind::InvalidData.into());
            }
            let _ = lines.send(Ok(line.into())).await;
        }
    }
}
