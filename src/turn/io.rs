//! Where a command's streams go, and where its signals come from.

use std::fs::File;
use std::sync::Arc;

use tokio::sync::{mpsc, oneshot};

use crate::broker::Broker;
use crate::sandbox::{Command, Control, Handle};
use crate::terminal::Output;
use crate::wire::link::Stream;

#[derive(Default)]
pub struct Io {
    /// `None` gives the command an empty stdin.
    pub stdin: Option<File>,
    pub stdout: Output,
    pub stderr: Output,
    /// Gives the command a terminal of this size, and puts `stdin` into raw mode.
    pub terminal: Option<(u16, u16)>,
    pub controls: Option<mpsc::Receiver<Control>>,
    /// Takes the command's streams in place of the three above, once it has started.
    pub handover: Option<oneshot::Sender<Handover>>,
    pub on_start: Option<Box<dyn FnOnce() + Send + Sync>>,
    /// Gets a way into the sandbox, and the command with its variables, once that has started.
    pub on_handle: Option<oneshot::Sender<(Handle, Command)>>,
    /// Whether `stderr` gets a line for each denied host or ended service, as that happens.
    pub shows_news: bool,
    /// Lets other commands signal and resize it.
    pub is_remote: bool,
}

pub struct Handover {
    /// The command's stdin, stdout and stderr.
    pub streams: [Stream; 3],
    pub brokers: Vec<Arc<Broker>>,
}

impl Io {
    /// No input and no signals.
    pub fn detached(stdout: Output, stderr: Output) -> Self {
        Self {
            stdout,
            stderr,
            ..Self::default()
        }
    }

    pub fn controlled_by(self, controls: mpsc::Receiver<Control>) -> Self {
        Self {
            controls: Some(controls),
            ..self
        }
    }
}
