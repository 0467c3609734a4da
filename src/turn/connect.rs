//! All that a turn is joined to before it has a sandbox: its engine, its streams, its signals and its ports.

use std::fs::File;
use std::io::{Seek, Write};
use std::path::Path;

use tokio::sync::mpsc;

use super::io::Io;
use super::join::{Joiners, Listener, Ports};
use super::plan::Plan;
use super::remote;
use crate::engine::Engine;
use crate::error::{Code, Context, Result};
use crate::policy::Name;
use crate::sandbox::{Control, Runner};
use crate::terminal::Output;

pub struct Connected {
    pub engine: Engine,
    pub(super) io: Io,
    pub controls: mpsc::Receiver<Control>,
    pub(super) joiners: Joiners,
}

impl Connected {
    pub(super) async fn new(runner: &Runner, turn: &Name, plan: &Plan, mut io: Io) -> Result<Self> {
        let scratch = runner.state.scratch_dir(turn)?;
        let (sender, controls) = mpsc::channel(16);
        let listener = Listener::bind(&scratch, sender.clone()).context(Code::StateFailed, || {
            format!("cannot make the turn's socket in `{}`", scratch.display())
        });
        let listener = match listener {
            Err(error) if plan.is_idle() => {
                return Err(error.fix("set AGENTNODE_CONFIG to a short path on a local disk"));
            }
            listener => listener.ok(),
        };
        let engine = runner.connect().await?;
        if let Some(prompt) = &plan.stdin {
            io.stdin = Some(as_file(&scratch, prompt)?);
            io.terminal = None;
        }
        if io.is_remote || plan.session.is_some() {
            remote::listen(&runner.state, turn, sender.clone())?;
        }
        if let Some(own) = io.controls.take() {
            tokio::spawn(pass_on(own, sender));
        }
        let ports = Ports::of(plan)?;
        Ok(Self {
            engine,
            io,
            controls,
            joiners: Joiners { listener, ports },
        })
    }

    pub fn stderr(&self) -> Output {
        self.io.stderr.again()
    }
}

async fn pass_on(mut own: mpsc::Receiver<Control>, all: mpsc::Sender<Control>) {
    loop {
        tokio::select! {
            Some(control) = own.recv() => drop(all.try_send(control)),
            () = all.closed() => return,
        }
    }
}

fn as_file(scratch: &Path, content: &[u8]) -> Result<File> {
    let step = || "cannot write a temporary file";
    let mut file = tempfile::tempfile_in(scratch).context(Code::StateFailed, step)?;
    file.write_all(content).context(Code::StateFailed, step)?;
    file.rewind().context(Code::StateFailed, step)?;
    Ok(file)
}
