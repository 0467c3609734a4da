//! Runs a command that has joined the turn.

use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio_util::task::AbortOnDropHandle;

use super::listener::Asker;
use super::live::{Live, out_of_turn};
use super::protocol::{Answer, Ask, Cut, Ending, Exec};
use crate::error::Result;
use crate::sandbox::{Command, Control, ExecOptions, Joined, Signal, Spawned};
use crate::turn::plan::{self, Joining};
use crate::{blocking, clock};

const BUFFER: usize = 32 << 10;
/// A command that a signal ended may have gone with its turn, whose own end is reported a little later.
const TURN_FOLLOWS_WITHIN: Duration = Duration::from_millis(100);

impl Live<'_> {
    pub(super) async fn exec(
        &self,
        exec: Exec,
        asker: &mut Asker,
        streams: Vec<UnixStream>,
    ) -> Result<Answer> {
        let [their_stdin, their_stdout, their_stderr] =
            streams.try_into().map_err(|_| out_of_turn())?;
        let command = self.command_for(&exec).await?;
        for notice in self.workspace.send_edits(&self.handle, false).await {
            asker.tell(Answer::Notice(notice)).await;
        }
        let options = ExecOptions {
            terminal: exec.terminal,
            keeps_orphans: exec.timeout_ms.is_some(),
            user: None,
        };
        let news = self.plan.news.subscribe();
        let (joined, [stdin, stdout, stderr]) = match self.handle.exec(&command, options).await? {
            Spawned::Started(started) => started,
            Spawned::NotStarted { cause, .. } => return Err(cause),
        };
        self.commands
            .fetch_add((!exec.is_errand).into(), Ordering::Relaxed);
        asker.tell(Answer::Started { pid: joined.pid }).await;

        let _input = AbortOnDropHandle::new(tokio::spawn(pass_on(their_stdin, stdin)));
        let outputs = [(stdout, their_stdout), (stderr, their_stderr)]
            .map(|(from, to)| AbortOnDropHandle::new(tokio::spawn(pass_on(from, to))));
        let ending = self.attend(joined, exec.timeout_ms, asker, news).await?;
        let written = futures::future::join_all(outputs);
        tokio::pin!(written);
        loop {
            tokio::select! {
                _ = &mut written => break,
                // It may be stuck behind a reader that never reads.
                ask = asker.next() => if !matches!(ask, Some(Ask::Steer(Control::Resize(_)))) {
                    break;
                },
            }
        }
        Ok(Answer::Ended(ending))
    }

    async fn command_for(&self, exec: &Exec) -> Result<Command> {
        let joining = Joining::to(self.state, self.plan);
        let checked = exec.clone();
        blocking::run(move || joining.check(&checked.argv, &checked.env)).await?;
        let mut command = self.plan.command.clone();
        command.argv = exec.argv.clone();
        command.inherited = exec.inherited.clone();
        command.env.extend(self.added().env.clone());
        plan::start_in(&mut command, exec.cwd.as_deref());
        command.env.extend(exec.env.clone());
        Ok(command)
    }

    /// Until the command has exited.
    async fn attend(
        &self,
        mut joined: Joined,
        timeout_ms: Option<u64>,
        asker: &mut Asker,
        mut news: tokio::sync::broadcast::Receiver<String>,
    ) -> Result<Ending> {
        let time_up = clock::timeout(
            timeout_ms.map_or(Duration::MAX, Duration::from_millis),
            std::future::pending::<()>(),
        );
        tokio::pin!(time_up);
        let mut cut = None;
        let mut was_interrupted = false;
        let mut is_there = true;
        let status = loop {
            tokio::select! {
                biased;
                Ok(line) = news.recv() => asker.tell(Answer::Notice(line)).await,
                status = joined.wait() => break status?,
                _ = &mut time_up, if cut.is_none() => {
                    cut = Some(Cut::Timeout);
                    joined.obey(Control::Kill);
                }
                ask = asker.next(), if is_there => match ask {
                    Some(Ask::Steer(Control::Signal(Signal::Interrupt))) if was_interrupted => joined.obey(Control::Kill),
                    Some(Ask::Steer(control)) => {
                        was_interrupted |= matches!(control, Control::Signal(Signal::Interrupt));
                        joined.obey(control);
                    }
                    _ => {
                        is_there = false;
                        joined.obey(Control::Kill);
                    }
                },
            }
        };
        if cut.is_none() && status > 128 {
            cut = tokio::time::timeout(TURN_FOLLOWS_WITHIN, self.ended())
                .await
                .ok()
                .map(Cut::EndOfTurn);
        }
        Ok(Ending { status, cut })
    }
}

/// If the reader has gone, dropping `from` gives the writer its broken pipe.
async fn pass_on(from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) {
    let _ = tokio::io::copy_buf(&mut BufReader::with_capacity(BUFFER, from), &mut to).await;
    let _ = to.shutdown().await;
}
