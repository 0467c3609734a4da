//! The API for a program that runs turns itself.
//!
//! It trusts its caller as the command line trusts its user. Start reading at [`Turn`]; `sandbox.rs` has the turn
//! that a program works in.

mod exec;
mod sandbox;

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsString;
use std::fmt;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread::JoinHandle;

use crate::app::{grants, run};
use crate::approvals::{self, Answer, Question};
use crate::events::{Event, Events};
use crate::policy::{self, Layer, Name, Text};
use crate::sandbox::background::Removal;
use crate::sandbox::{Control, Runner};
use crate::state::State;
use crate::terminal::Output;
use crate::turn::{self, Io, Main, Recording, Request};
pub use exec::{Child, Exec, Exit, Finished};
pub use sandbox::Sandbox;

/// A turn that has yet to start. It is granted nothing but what its policy says, under the user's
/// ceiling.
///
/// ```no_run
/// let mut turn = agentnode::Turn::agent("claude", "fix the failing test")
///     .policy("[workspace]\ndir = '/srv/project'\n[model]\nbudget_usd = 2")
///     .key("anthropic", "a key")
///     .patch("fix.patch")
///     .start()?;
/// for event in turn.by_ref() {
///     println!("{event:?}");
/// }
/// println!("it exited {}", turn.wait()?);
/// # Ok::<(), agentnode::Error>(())
/// ```
#[derive(Default)]
#[must_use]
pub struct Turn {
    agent: Option<String>,
    prompt: Option<OsString>,
    words: Vec<OsString>,
    policy: String,
    keys: BTreeMap<String, secrecy::SecretString>,
    state_dir: Option<PathBuf>,
    engine: Option<String>,
    patch: Option<PathBuf>,
    receipt: Option<PathBuf>,
    stdout: Output,
    stderr: Output,
    lacks_descriptors: bool,
    is_idle: bool,
}

impl Turn {
    /// Runs a program of the image, with its arguments.
    pub fn command(words: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        Self {
            words: words.into_iter().map(Into::into).collect(),
            ..Self::default()
        }
    }

    /// Runs an agent such as `claude`, on the current directory unless the policy names another.
    pub fn agent(name: &str, prompt: &str) -> Self {
        Self {
            agent: Some(name.into()),
            prompt: Some(prompt.into()),
            ..Self::default()
        }
    }

    /// Runs no command of its own, and waits for those of a [`Sandbox`].
    pub fn idle() -> Self {
        Self {
            is_idle: true,
            ..Self::default()
        }
    }

    /// Sets the policy, as the text of a policy file.
    pub fn policy(self, toml: &str) -> Self {
        Self {
            policy: toml.into(),
            ..self
        }
    }

    /// Gives the broker a provider's key, for this turn alone. It is not stored, and never enters
    /// the container. A turn that is given any key uses none of this machine's.
    pub fn key(mut self, provider: &str, key: &str) -> Self {
        self.keys
            .insert(provider.trim().to_ascii_lowercase(), key.trim().into());
        self
    }

    /// Uses this state directory, in place of `AGENTNODE_CONFIG` or `~/.agentnode`.
    pub fn state_dir(self, dir: impl Into<PathBuf>) -> Self {
        Self {
            state_dir: Some(dir.into()),
            ..self
        }
    }

    /// Runs it on this engine, named as for `--engine`.
    pub fn engine(self, name: &str) -> Self {
        Self {
            engine: Some(name.into()),
            ..self
        }
    }

    /// Writes the changes there, as `run --patch` does.
    pub fn patch(self, file: impl Into<PathBuf>) -> Self {
        Self {
            patch: Some(file.into()),
            ..self
        }
    }

    /// Writes the signed receipt there too.
    pub fn receipt(self, file: impl Into<PathBuf>) -> Self {
        Self {
            receipt: Some(file.into()),
            ..self
        }
    }

    /// Sends the command's stdout and stderr to these files or pipes. Otherwise they are dropped.
    pub fn output(self, stdout: impl AsFd, stderr: impl AsFd) -> Self {
        let stdout = Output::to(stdout);
        let stderr = Output::to(stderr);
        Self {
            lacks_descriptors: stdout.discards() || stderr.discards(),
            stdout,
            stderr,
            ..self
        }
    }

    /// Starts it on a thread of its own. A refusal is no error here: it comes as [`Event::End`],
    /// with a receipt.
    pub fn start(mut self) -> Result<Running, Error> {
        if self.lacks_descriptors {
            return Err(cannot_start(std::io::Error::other(
                "no file descriptor is left for its output",
            )));
        }
        let state = match &self.state_dir {
            Some(dir) => State::open(dir),
            None => State::from_environment(),
        };
        let state = state.map_err(Error)?;
        let mut runner = Runner::new(state).map_err(Error)?;
        runner.engine.name = self.engine.take().or(runner.engine.name);
        let (sender, events) = mpsc::channel();
        let (orders, controls) = tokio::sync::mpsc::channel(1);
        let handle = Handle {
            runner: runner.clone(),
            id: Name::random(),
            orders,
            questions: Arc::default(),
        };
        let questions = Arc::clone(&handle.questions);
        let listener = move |_: &str, event: &Event| {
            if let Event::Question { id, .. } = event {
                questions
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner)
                    .insert(id.clone());
            }
            let _ = sender.send(event.clone());
        };
        let recording = Recording {
            id: Some(handle.id.to_string()),
            receipt_copy: self.receipt.take(),
            events: Events::default().heard_by(listener),
            parent: None,
        };
        let io = Io::detached(
            std::mem::take(&mut self.stdout),
            std::mem::take(&mut self.stderr),
        );
        let io = io.controlled_by(controls);
        let thread = std::thread::Builder::new()
            .stack_size(8 << 20)
            .spawn(move || self.run_to_end(&runner, recording, io))
            .map_err(cannot_start)?;
        Ok(Running {
            handle,
            events,
            thread: Some(thread),
        })
    }

    fn run_to_end(self, runner: &Runner, recording: Recording, io: Io) -> Result<u8, Error> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .map_err(cannot_start)?;
        let report = runtime.block_on(Box::pin(async {
            let request = self.request(runner).await;
            run::run(runner, recording, request, io).await
        }));
        runtime.shutdown_background();
        let status = report.exit_status();
        match report.errors.into_iter().next() {
            Some(error) if status == turn::OUR_FAILURE => Err(Error(error)),
            _ => Ok(status),
        }
    }

    async fn request(self, runner: &Runner) -> crate::error::Result<Request> {
        let written = policy::parse(self.policy.trim_start_matches('\u{feff}'), "the policy")?;
        let named = written.extends.clone();
        let agent = match &self.agent {
            Some(name) => Some(Text::parse(name)?),
            None => written.agent.clone(),
        };
        let grants =
            grants::resolve(runner, named.as_deref(), Layer { agent, ..written }, false).await?;
        if !self.is_idle
            && self.words.is_empty()
            && self.prompt.as_ref().is_none_or(|prompt| prompt.is_empty())
        {
            return Err(crate::error::Error::usage(
                "there is nothing to run",
                "give a command or a prompt",
            ));
        }
        let mut request = Request::for_command(grants, self.words);
        request.prompt = self.prompt;
        if self.is_idle {
            request.main = Main::Nothing;
        }
        request.removal = Removal::for_library();
        request.handling.patch = self.patch;
        request.models.keys = self.keys;
        Ok(request)
    }
}

fn cannot_start(cause: std::io::Error) -> Error {
    Error(crate::error::Error::new(
        crate::error::Code::StateFailed,
        format!("cannot start the turn: {cause}"),
    ))
}

/// A turn that has started. As an iterator it waits for each [`Event`], up to the last. Dropping it
/// cancels the turn.
#[must_use = "dropping it cancels the turn"]
pub struct Running {
    handle: Handle,
    events: mpsc::Receiver<Event>,
    thread: Option<JoinHandle<Result<u8, Error>>>,
}

impl Running {
    /// Returns what answers and cancels it, from any thread.
    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    /// Waits for its end. The status is that of `agentnode run`; where that would be 125 for an
    /// error, this is the error.
    pub fn wait(mut self) -> Result<u8, Error> {
        let ended = self.thread.take().and_then(|thread| thread.join().ok());
        ended.unwrap_or_else(|| Err(cannot_start(std::io::Error::other("its thread panicked"))))
    }
}

impl Iterator for Running {
    type Item = Event;

    fn next(&mut self) -> Option<Event> {
        self.events.recv().ok()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.handle.cancel();
    }
}

/// Steers a running turn.
#[derive(Clone)]
pub struct Handle {
    runner: Runner,
    id: Name,
    orders: tokio::sync::mpsc::Sender<Control>,
    /// Those that it has asked. Other turns may share the state directory.
    questions: Arc<Mutex<HashSet<String>>>,
}

impl Handle {
    /// The turn's id, for `agentnode diff`, `apply` and `receipt`.
    pub fn id(&self) -> &str {
        self.id.as_str()
    }

    /// Answers an [`Event::Question`] of this turn. It fails if that is already answered.
    pub fn answer(&self, question: &str, answer: Answer) -> Result<(), Error> {
        if !self
            .questions
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .contains(question)
        {
            return Err(Error(approvals::not_waiting(question)));
        }
        let question = Question::find(&self.runner.state, question).map_err(Error)?;
        question
            .give_answer(&self.runner.state, answer)
            .map_err(Error)
    }

    /// Kills the command. Its changes so far are kept, and it gets its receipt.
    pub fn cancel(&self) {
        let _ = self.orders.try_send(Control::Kill);
    }
}

/// Keys, the prompt and the command are left out.
impl fmt::Debug for Turn {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Turn")
            .field("agent", &self.agent)
            .field("engine", &self.engine)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for Running {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_tuple("Running")
            .field(&self.handle.id())
            .finish()
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Handle").field(&self.id()).finish()
    }
}

/// A refusal or a failure. Its text names the cause and the fix, and may quote the agent.
#[derive(Debug)]
pub struct Error(crate::error::Error);

impl Error {
    /// A stable name, such as `key_missing`. `docs/reference/receipts.md` lists them.
    pub fn code(&self) -> String {
        self.0.code.name()
    }

    /// Whether another try could succeed with nothing changed.
    pub fn is_retryable(&self) -> bool {
        !self.0.code.is_refusal()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fix = self
            .0
            .fix
            .as_ref()
            .map(|fix| format!("; {fix}"))
            .unwrap_or_default();
        formatter.write_str(&crate::text::escape(&format!("{}{fix}", self.0.message)))
    }
}

impl std::error::Error for Error {}
