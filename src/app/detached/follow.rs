//! Shows a detached turn's output, and passes the user's keys to it.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use super::Detached;
use crate::error::{Code, Context, Error, Result};
use crate::sandbox::Control;
use crate::state::State;
use crate::terminal::{RawMode, ScreenFilter, terminal_size};
use crate::turn::remote;

const LOOK_AGAIN_AFTER: Duration = Duration::from_millis(8);
const REPLAYED: u64 = 1 << 20;
/// The replay may hold questions to the terminal, whose answers the command no longer wants.
const ANSWERS_WITHIN: Duration = Duration::from_millis(150);
/// Ctrl-], plain and in the two extended keyboard protocols.
const DETACH_KEYS: [&[u8]; 3] = [b"\x1d", b"\x1b[93;5u", b"\x1b[27;5;93~"];

impl Detached {
    /// Prints its output, and with `follows` goes on until it ends.
    pub async fn show(&self, follows: bool) -> Result<()> {
        let mut tails = Tails::of(self, u64::MAX)?;
        if follows {
            tails.follow(self).await
        } else {
            tails.catch_up().map(drop)
        }
    }

    /// Prints the output of the steps before its command, until that has started or its runner has ended.
    pub async fn show_until_started(&self) -> Result<()> {
        let mut tails = Tails::of(self, u64::MAX)?;
        loop {
            let is_over = self.has_started() || !self.is_running();
            tails.catch_up()?;
            if is_over {
                return Ok(());
            }
            tokio::time::sleep(LOOK_AGAIN_AFTER).await;
        }
    }

    /// Joins this terminal to the turn's. Returns when it ends, or when the user detaches.
    pub async fn attach(
        &self,
        state: &State,
        mut controls: tokio::sync::mpsc::Receiver<Control>,
    ) -> Result<()> {
        let step = || "cannot reach the turn's terminal";
        let input = remote::open_fifo(&self.dir.join("input")).context(Code::StateFailed, step)?;
        let keyboard = File::from(
            std::os::fd::AsFd::as_fd(&io::stdin())
                .try_clone_to_owned()
                .context(Code::OutputFailed, step)?,
        );
        let _raw = RawMode::enter(&keyboard);
        let mut tails = Tails::of(self, REPLAYED)?;
        tails.catch_up()?;
        tokio::time::sleep(ANSWERS_WITHIN).await;
        let _ = rustix::termios::tcflush(&keyboard, rustix::termios::QueueSelector::IFlush);
        let resizing = async {
            // A change of size makes a full-screen program draw itself again.
            let (rows, columns) = terminal_size(io::stdout());
            let _ = remote::send(state, &self.id, Control::Resize((rows, columns.max(2) - 1)));
            tokio::time::sleep(ANSWERS_WITHIN).await;
            let _ = remote::send(state, &self.id, Control::Resize((rows, columns)));
            while let Some(size @ Control::Resize(_)) = controls.recv().await {
                let _ = remote::send(state, &self.id, size);
            }
        };
        tokio::select! {
            followed = tails.follow(self) => followed,
            _ = tokio::task::spawn_blocking(move || pass_keys(keyboard, input)) => Ok(()),
            () = resizing => Ok(()),
        }
    }
}

fn pass_keys(mut keyboard: File, mut input: File) -> io::Result<()> {
    rustix::fs::fcntl_setfl(&input, rustix::fs::OFlags::empty())?;
    let mut keys = [0; 4096];
    while let count @ 1.. = keyboard.read(&mut keys)? {
        let detach = DETACH_KEYS
            .iter()
            .filter_map(|key| memchr::memmem::find(&keys[..count], key))
            .min();
        // If the turn has ended, its last output is still to be shown.
        let _ = input.write_all(&keys[..detach.unwrap_or(count)]);
        if detach.is_some() {
            break;
        }
    }
    Ok(())
}

/// Copies the two logs to our own stdout and stderr.
struct Tails([Tail; 2]);

struct Tail {
    log: File,
    offset: u64,
    out: Box<dyn Write>,
    screen: Option<ScreenFilter>,
}

impl Tails {
    fn of(turn: &Detached, last_bytes: u64) -> Result<Self> {
        let tail = |name, is_terminal: bool, out| {
            let log = File::open(turn.dir.join(name))
                .context(Code::StateFailed, || "cannot read the turn's output")?;
            let offset = log
                .metadata()
                .map_or(0, |log| log.len().saturating_sub(last_bytes));
            Ok::<_, Error>(Tail {
                log,
                offset,
                out,
                screen: is_terminal.then(ScreenFilter::default),
            })
        };
        Ok(Self([
            tail("stdout", io::stdout().is_terminal(), Box::new(io::stdout()))?,
            tail("stderr", io::stderr().is_terminal(), Box::new(io::stderr()))?,
        ]))
    }

    /// Returns whether anyone still reads.
    fn catch_up(&mut self) -> Result<bool> {
        for tail in &mut self.0 {
            match tail.catch_up() {
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(false),
                copied => copied.context(Code::OutputFailed, || "cannot show the turn's output")?,
            }
        }
        Ok(true)
    }

    async fn follow(&mut self, turn: &Detached) -> Result<()> {
        loop {
            let is_running = turn.is_running();
            if !self.catch_up()? || !is_running {
                return Ok(());
            }
            tokio::time::sleep(LOOK_AGAIN_AFTER).await;
        }
    }
}

impl Tail {
    fn catch_up(&mut self) -> io::Result<()> {
        let end = self.log.metadata()?.len();
        let mut buffer = [0; 32 << 10];
        // A log that was full has been cut.
        self.offset = self.offset.min(end);
        while self.offset < end
            && let count @ 1.. = self.log.read_at(&mut buffer, self.offset)?
        {
            self.offset += count as u64;
            match &mut self.screen {
                Some(screen) => self.out.write_all(&screen.filter(&buffer[..count]))?,
                None => self.out.write_all(&buffer[..count])?,
            }
        }
        self.out.flush()
    }
}

impl Drop for Tail {
    fn drop(&mut self) {
        if let Some(screen) = self.screen.take() {
            let _ = self.out.write_all(&screen.restore());
        }
        let _ = self.out.flush();
    }
}
