//! A turn whose runner is in the background. Its output goes to files, which others follow.

use std::fs::{self, File};
use std::io::{self, IsTerminal, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::error::{Code, Context, Error, Result};
use crate::policy::Name;
use crate::sandbox::Control;
use crate::state::{State, files};
use crate::terminal::{Output, RawMode, ScreenFilter, terminal_size};
use crate::turn::{Io, remote};

const DIR: &str = "detached";
const VERSION: u32 = 1;
const LOOK_AGAIN_AFTER: Duration = Duration::from_millis(8);
const REPLAYED: u64 = 1 << 20;
/// The replay may hold questions to the terminal, whose answers the command no longer wants.
const ANSWERS_WITHIN: Duration = Duration::from_millis(150);
/// Ctrl-], plain and in the two extended keyboard protocols.
const DETACH_KEYS: [&[u8]; 3] = [b"\x1d", b"\x1b[93;5u", b"\x1b[27;5;93~"];

#[derive(Clone, Serialize, Deserialize)]
pub struct Detached {
    version: u32,
    pub id: Name,
    pub session: Option<Name>,
    pub started_at: Timestamp,
    /// The first size of its terminal, if it has one.
    pub terminal: Option<(u16, u16)>,
    #[serde(skip)]
    dir: PathBuf,
}

impl Detached {
    /// Also returns the file for the runner's own words. The runner is alive while that is open.
    pub fn create(
        state: &State,
        id: Name,
        session: Option<Name>,
        terminal: Option<(u16, u16)>,
    ) -> Result<(Self, File)> {
        let dir = state.dir(DIR)?.join(id.as_str());
        let detached = Self {
            version: VERSION,
            id,
            session,
            started_at: Timestamp::now(),
            terminal,
            dir,
        };
        let create = || {
            std::os::unix::fs::DirBuilderExt::mode(&mut fs::DirBuilder::new(), 0o700)
                .create(&detached.dir)?;
            ["stdout", "stderr"]
                .into_iter()
                .try_for_each(|name| detached.log(name).map(drop))?;
            let messages = detached.log("messages")?;
            messages.lock()?;
            files::write_atomically(
                &detached.dir.join("turn.json"),
                &files::pretty_json(&detached),
            )
            .map(|()| messages)
        };
        let messages = create().context(Code::StateFailed, || {
            format!("cannot make `{}`", detached.dir.display())
        })?;
        Ok((detached, messages))
    }

    fn log(&self, name: &str) -> io::Result<File> {
        files::private_options()
            .read(true)
            .append(true)
            .create(true)
            .open(self.dir.join(name))
    }

    fn load(state: &State, id: &Name) -> Option<Self> {
        let dir = state.root().join(DIR).join(id.as_str());
        Some(Self {
            dir: dir.clone(),
            ..files::read_json(&dir.join("turn.json"), VERSION).ok()??
        })
    }

    /// Oldest first.
    pub fn all(state: &State) -> Vec<Self> {
        let mut all: Vec<_> = files::names_in(&state.root().join(DIR))
            .iter()
            .filter_map(|id| Self::load(state, id))
            .collect();
        all.sort_by_key(|turn| turn.started_at);
        all
    }

    /// By its id, or the latest of a session.
    pub fn find(state: &State, name: &Name) -> Option<Self> {
        Self::load(state, name).or_else(|| {
            Self::all(state)
                .into_iter()
                .rfind(|turn| turn.session.as_ref() == Some(name))
        })
    }

    /// The runner's side.
    pub fn streams(&self) -> Result<Io> {
        let open = || {
            let [stdout, stderr] = ["stdout", "stderr"].map(|name| {
                self.log(name)
                    .map(|log| Output::log(log, self.terminal.is_some()))
            });
            let stdin = self
                .terminal
                .map(|_| remote::make_fifo(&self.dir.join("input")))
                .transpose()?;
            let started = self.dir.join("started");
            let on_start = Some(
                Box::new(move || _ = File::create(started)) as Box<dyn FnOnce() + Send + Sync>
            );
            Ok::<_, io::Error>(Io {
                stdin,
                terminal: self.terminal,
                on_start,
                is_remote: true,
                ..Io::detached(stdout?, stderr?)
            })
        };
        open().context(Code::StateFailed, || {
            format!("cannot write in `{}`", self.dir.display())
        })
    }

    pub fn note_status(&self, status: u8) {
        let _ = files::write_atomically(&self.dir.join("status"), status.to_string().as_bytes());
    }

    pub fn has_started(&self) -> bool {
        self.dir.join("started").exists()
    }

    pub fn is_running(&self) -> bool {
        File::open(self.dir.join("messages")).is_ok_and(|file| file.try_lock_shared().is_err())
    }

    /// `None` while it runs, and if its runner was killed.
    pub fn status(&self) -> Option<u8> {
        fs::read_to_string(self.dir.join("status"))
            .ok()?
            .parse()
            .ok()
    }

    /// They were escaped when they were written.
    pub fn messages(&self) -> Vec<u8> {
        fs::read(self.dir.join("messages")).unwrap_or_default()
    }

    /// Whether it is gone.
    pub fn delete(&self) -> bool {
        fs::remove_dir_all(&self.dir).is_ok()
    }

    /// Prints its output, and with `follows` goes on until it ends.
    pub async fn show(&self, follows: bool) -> Result<()> {
        let mut tails = Tails::of(self, u64::MAX)?;
        if follows {
            tails.follow(self).await
        } else {
            tails.catch_up().map(drop)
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
        match self.0.iter_mut().try_for_each(Tail::catch_up) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
            copied => copied
                .map(|()| true)
                .context(Code::OutputFailed, || "cannot show the turn's output"),
        }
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
        let (end, mut buffer) = (self.log.metadata()?.len(), [0; 32 << 10]);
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
        let restoring = self
            .screen
            .take()
            .map(ScreenFilter::restore)
            .unwrap_or_default();
        let _ = self
            .out
            .write_all(&restoring)
            .and_then(|()| self.out.flush());
    }
}
