//! Carries the command's stdin, stdout and stderr, each on a thread, since any of them may block.

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Read};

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
        streams: [Stream; 3],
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
