//! Carries the command's stdin, stdout and stderr, each on a thread, since any of them may block.

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use futures::executor::block_on;
use rustix::event::{PollFd, PollFlags};
use rustix::termios::{self, OptionalActions, Termios};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{mpsc, oneshot};

use super::Control;
use super::screen::ScreenFilter;
use super::screen_modes::{Interlude, Modes};
use crate::error::{Code, Error, Result};
use crate::turn::ci_log::Defuser;
use crate::wire::frame::MAX_DATA;
use crate::wire::link::Stream;

const MAX_LOG: u64 = 64 << 20;
const KEPT_OF_FULL_LOG: usize = 1 << 20;

/// Held for each read from the terminal and each write to it, so that a question can have it alone.
static KEYS: Mutex<()> = Mutex::new(());
static SCREEN: LazyLock<Mutex<Modes>> = LazyLock::new(Mutex::default);

fn hold<T>(part: &'static Mutex<T>) -> MutexGuard<'static, T> {
    part.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Until this is dropped, no command's output is shown, and no key reaches one.
pub struct Floor {
    screen: MutexGuard<'static, Modes>,
    _keys: MutexGuard<'static, ()>,
}

impl Floor {
    pub fn interlude(&self) -> Interlude {
        self.screen.interlude()
    }
}

pub fn take_the_floor() -> Floor {
    Floor {
        screen: hold(&SCREEN),
        _keys: hold(&KEYS),
    }
}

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
    pub on_start: Option<Box<dyn FnOnce() + Send>>,
    /// Lets other commands signal and resize it.
    pub is_remote: bool,
}

pub struct Handover {
    pub streams: [Stream; 3],
    pub brokers: Vec<std::sync::Arc<crate::broker::Broker>>,
}

#[derive(Default)]
pub struct Output {
    /// `None` discards it.
    file: Option<File>,
    pub(super) is_terminal: bool,
    is_log: bool,
}

impl Output {
    pub fn to(destination: impl AsFd) -> Self {
        let file = destination
            .as_fd()
            .try_clone_to_owned()
            .ok()
            .map(File::from);
        Self {
            is_terminal: file.as_ref().is_some_and(File::is_terminal),
            file,
            is_log: false,
        }
    }

    pub fn discards(&self) -> bool {
        self.file.is_none()
    }

    /// A file, open to read and to append, that is cut to its last part whenever it is full.
    pub(super) fn log(file: File, is_terminal: bool) -> Self {
        Self {
            file: Some(file),
            is_terminal,
            is_log: true,
        }
    }

    pub(super) fn again(&self) -> Self {
        Self {
            file: self.file.as_ref().and_then(|file| file.try_clone().ok()),
            ..*self
        }
    }

    pub(super) fn note(&self, words: &str) {
        let _ = write_all(self, format!("agentnode: {words}\n").as_bytes());
    }
}

impl Io {
    /// No input and no signals.
    pub fn detached(stdout: Output, stderr: Output) -> Self {
        Self {
            stdin: None,
            stdout,
            stderr,
            terminal: None,
            controls: None,
            handover: None,
            on_start: None,
            is_remote: false,
        }
    }

    pub fn none() -> Self {
        Self::detached(Output::default(), Output::default())
    }

    pub(super) fn take_controls(&mut self) -> mpsc::Receiver<Control> {
        self.controls.take().unwrap_or_else(|| mpsc::channel(1).1)
    }
}

/// Rows and columns.
pub fn terminal_size(terminal: impl AsFd) -> (u16, u16) {
    let size = termios::tcgetwinsize(terminal)
        .ok()
        .filter(|size| size.ws_row > 0 && size.ws_col > 0);
    size.map_or((24, 80), |size| (size.ws_row, size.ws_col))
}

#[derive(Default)]
pub struct Pumps {
    outputs: Vec<oneshot::Receiver<io::Result<()>>>,
    _raw_mode: Option<RawMode>,
}

impl Pumps {
    pub(super) fn start(io: Io, [stdin, stdout, stderr]: [Stream; 3]) -> Self {
        let raw_mode = io.terminal.and(io.stdin.as_ref()).and_then(RawMode::enter);
        std::thread::spawn(move || pump_in(io.stdin, stdin));
        let outputs = [(stdout, io.stdout), (stderr, io.stderr)].map(|(stream, output)| {
            let (done, outcome) = oneshot::channel();
            std::thread::spawn(move || done.send(pump_out(stream, &output)));
            outcome
        });
        Self {
            outputs: outputs.into(),
            _raw_mode: raw_mode,
        }
    }

    /// Waits until the output is written. It may be cancelled, and called again.
    pub(super) async fn finish(&mut self) -> Result<()> {
        while let Some(output) = self.outputs.last_mut() {
            let outcome = output.await;
            self.outputs.pop();
            // A reader that has seen enough is no failure: the command gets SIGPIPE, as it would outside.
            if let Ok(Err(error)) = outcome
                && error.kind() != ErrorKind::BrokenPipe
            {
                return Err(Error::new(
                    Code::OutputFailed,
                    format!("cannot write the command's output: {error}"),
                ));
            }
        }
        Ok(())
    }
}

fn pump_in(input: Option<File>, mut stream: Stream) {
    let (mut buffer, is_terminal) = (
        vec![0; MAX_DATA],
        input.as_ref().is_some_and(File::is_terminal),
    );
    let read = |mut file: &File, buffer: &mut [u8]| {
        let _floor = is_terminal.then(|| hold(&KEYS));
        // Waiting here would keep the floor.
        if is_terminal
            && rustix::event::poll(
                &mut [PollFd::new(file, PollFlags::IN)],
                Some(&Default::default()),
            )? == 0
        {
            return Err(ErrorKind::WouldBlock.into());
        }
        file.read(buffer)
    };
    while let Some(file) = &input
        && let Ok(count @ 1..) = patiently(file, PollFlags::IN, |file| read(file, &mut buffer))
        && block_on(stream.write_all(&buffer[..count])).is_ok()
    {}
    let _ = block_on(stream.shutdown());
}

fn pump_out(mut stream: Stream, output: &Output) -> io::Result<()> {
    let mut buffer = vec![0; MAX_DATA];
    let mut screen = output.is_terminal.then(ScreenFilter::default);
    let is_saved = output
        .file
        .as_ref()
        .is_none_or(|file| file.metadata().is_ok_and(|it| it.is_file()));
    let mut defuser = Defuser::if_needed().filter(|_| !is_saved);
    // A broken wire is reported by the turn itself.
    while let Ok(count @ 1..) = block_on(stream.read(&mut buffer)) {
        let shown = screen
            .as_mut()
            .map(|screen| screen.filter(&buffer[..count]));
        let shown = shown.as_deref().unwrap_or(&buffer[..count]);
        let defused = defuser.as_mut().map(|defuser| defuser.filter(shown));
        // A pipe may lead to the terminal too, but its reader may never read.
        let mut floor = Some(hold(&SCREEN)).filter(|_| output.is_terminal);
        if let Some((shown, screen)) = floor.as_mut().zip(screen.as_ref()) {
            shown.clone_from(&screen.modes);
        }
        write_all(output, defused.as_deref().unwrap_or(shown))?;
    }
    let Some(screen) = screen else { return Ok(()) };
    let reset = screen.restore();
    if reset.is_empty() {
        return Ok(());
    }
    // A question that is still open would switch these modes on again as it ends.
    let mut floor = hold(&SCREEN);
    *floor = Modes::default();
    write_all(output, &reset)
}

fn write_all(output: &Output, mut data: &[u8]) -> io::Result<()> {
    if let Some(mut log) = output.file.as_ref().filter(|_| output.is_log)
        && let size @ MAX_LOG.. = log.metadata()?.len()
    {
        let mut last = vec![0; KEPT_OF_FULL_LOG];
        log.read_exact_at(&mut last, size - KEPT_OF_FULL_LOG as u64)?;
        log.set_len(0)?;
        log.write_all(&[b"[earlier output was dropped]\n".as_slice(), &last].concat())?;
    }
    while let Some(file) = output.file.as_ref().filter(|_| !data.is_empty()) {
        data = &data[patiently(file, PollFlags::OUT, |mut file| file.write(data))?..];
    }
    Ok(())
}

/// Node and others hand their children descriptors that don't block.
fn patiently(
    file: &File,
    ready: PollFlags,
    mut step: impl FnMut(&File) -> io::Result<usize>,
) -> io::Result<usize> {
    loop {
        match step(file) {
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
            {
                let _ = rustix::event::poll(&mut [PollFd::new(file, ready)], None);
            }
            result => return result,
        }
    }
}

/// Restores the terminal when dropped.
pub(super) struct RawMode {
    terminal: File,
    saved: Termios,
}

impl RawMode {
    pub(super) fn enter(terminal: &File) -> Option<Self> {
        let (terminal, saved) = (
            terminal.try_clone().ok()?,
            termios::tcgetattr(terminal).ok()?,
        );
        let mut raw = saved.clone();
        raw.make_raw();
        termios::tcsetattr(&terminal, OptionalActions::Now, &raw).ok()?;
        Some(Self { terminal, saved })
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _floor = hold(&KEYS);
        // Unread input is dropped: answers that the command provoked must not reach the user's shell.
        let _ = termios::tcsetattr(&self.terminal, OptionalActions::Flush, &self.saved);
    }
}
