//! Carries the command's stdin, stdout and stderr, each on a thread, since any of them may block.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use futures::executor::block_on;
use rustix::event::{PollFd, PollFlags};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::oneshot;

use super::ci_log::Defuser;
use super::filter::ScreenFilter;
use super::floor::{KEYS, SCREEN, hold};
use super::modes::Modes;
use super::output::{Output, patiently, write_all};
use super::raw_mode::RawMode;
use crate::error::{Code, Error, Result};
use crate::wire::frame::MAX_DATA;
use crate::wire::link::Stream;

/// One of a command's three streams: of the wire, or of the socket to another runner.
pub trait CommandStream: Send + 'static {
    fn receive(&mut self, buffer: &mut [u8]) -> io::Result<usize>;
    fn send(&mut self, data: &[u8]) -> io::Result<()>;
    fn end(&mut self) -> io::Result<()>;
}

impl CommandStream for Stream {
    fn receive(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        block_on(self.read(buffer))
    }

    fn send(&mut self, data: &[u8]) -> io::Result<()> {
        block_on(self.write_all(data))
    }

    fn end(&mut self) -> io::Result<()> {
        block_on(self.shutdown())
    }
}

impl CommandStream for UnixStream {
    fn receive(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.read(buffer)
    }

    fn send(&mut self, data: &[u8]) -> io::Result<()> {
        self.write_all(data)
    }

    fn end(&mut self) -> io::Result<()> {
        self.shutdown(Shutdown::Write)
    }
}

#[derive(Default)]
pub struct Pumps {
    outputs: Vec<oneshot::Receiver<io::Result<()>>>,
    _raw_mode: Option<RawMode>,
}

impl Pumps {
    /// With `is_terminal`, `input` is in raw mode until this is dropped.
    pub fn start(
        input: Option<File>,
        out: Output,
        err: Output,
        is_terminal: bool,
        streams: [impl CommandStream; 3],
    ) -> Self {
        let [stdin, stdout, stderr] = streams;
        let raw_mode = if is_terminal {
            input.as_ref().and_then(RawMode::enter)
        } else {
            None
        };
        std::thread::spawn(move || pump_in(input, stdin));
        let outputs = [(stdout, out), (stderr, err)].map(|(stream, output)| {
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
    pub async fn finish(&mut self) -> Result<()> {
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

fn pump_in(input: Option<File>, mut stream: impl CommandStream) {
    if let Some(file) = &input {
        let mut buffer = vec![0; MAX_DATA];
        let read = if file.is_terminal() {
            read_keys
        } else {
            read_file
        };
        while let Ok(count @ 1..) = patiently(file, PollFlags::IN, |file| read(file, &mut buffer)) {
            if stream.send(&buffer[..count]).is_err() {
                break;
            }
        }
    }
    let _ = stream.end();
}

fn read_file(mut file: &File, buffer: &mut [u8]) -> io::Result<usize> {
    file.read(buffer)
}

/// It never waits, since that would keep the keyboard from a question.
fn read_keys(mut terminal: &File, buffer: &mut [u8]) -> io::Result<usize> {
    let _floor = hold(&KEYS);
    let mut keys = [PollFd::new(terminal, PollFlags::IN)];
    if rustix::event::poll(&mut keys, Some(&Default::default()))? == 0 {
        return Err(ErrorKind::WouldBlock.into());
    }
    terminal.read(buffer)
}

fn pump_out(mut stream: impl CommandStream, output: &Output) -> io::Result<()> {
    let mut buffer = vec![0; MAX_DATA];
    let mut screen = output.is_terminal.then(ScreenFilter::default);
    let mut defuser = if output.may_be_obeyed() {
        Defuser::if_needed()
    } else {
        None
    };
    // A broken wire is reported by the turn itself.
    while let Ok(count @ 1..) = stream.receive(&mut buffer) {
        let mut shown = Cow::from(&buffer[..count]);
        if let Some(screen) = &mut screen {
            shown = screen.filter(&shown).into();
        }
        if let Some(defuser) = &mut defuser {
            shown = defuser.filter(&shown).into();
        }
        match &screen {
            Some(screen) => write_to_screen(output, &shown, &screen.modes)?,
            // A pipe may lead to the terminal too, but its reader may never read.
            None => write_all(output, &shown)?,
        }
    }
    if let Some(screen) = screen {
        let reset = screen.restore();
        if !reset.is_empty() {
            // A question that is still open would switch the command's modes on again as it ends.
            write_to_screen(output, &reset, &Modes::default())?;
        }
    }
    Ok(())
}

/// `modes` are the terminal's once it has taken `bytes`.
fn write_to_screen(output: &Output, bytes: &[u8], modes: &Modes) -> io::Result<()> {
    let mut floor = hold(&SCREEN);
    floor.clone_from(modes);
    write_all(output, bytes)
}
