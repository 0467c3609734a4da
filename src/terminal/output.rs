//! Where one of a command's outputs is written: a terminal, a pipe, a file, a log, or nowhere.

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use rustix::event::{PollFd, PollFlags};

use super::ci_log::defused;
use super::status;

const MAX_LOG: u64 = 64 << 20;
const KEPT_OF_FULL_LOG: usize = 1 << 20;

#[derive(Default)]
pub struct Output {
    /// `None` discards it.
    file: Option<File>,
    pub(super) is_terminal: bool,
    is_log: bool,
    is_for_program: bool,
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
            is_for_program: false,
        }
    }

    /// For a reader that is no CI runner, and wants each byte as it was written.
    pub fn for_program(destination: impl AsFd) -> Self {
        Self {
            is_for_program: true,
            ..Self::to(destination)
        }
    }

    pub fn is_terminal(&self) -> bool {
        self.is_terminal
    }

    pub fn discards(&self) -> bool {
        self.file.is_none()
    }

    /// Whether a CI runner may read it as it is written.
    pub(super) fn may_be_obeyed(&self) -> bool {
        let is_saved = |file: &File| file.metadata().is_ok_and(|found| found.is_file());
        !self.is_for_program && !self.file.as_ref().is_none_or(is_saved)
    }

    /// A file, open to read and to append, that is cut to its last part whenever it is full.
    pub fn log(file: File, is_terminal: bool) -> Self {
        Self {
            file: Some(file),
            is_terminal,
            is_log: true,
            is_for_program: false,
        }
    }

    pub fn again(&self) -> Self {
        Self {
            file: self.file.as_ref().and_then(|file| file.try_clone().ok()),
            ..*self
        }
    }

    pub fn note(&self, words: &str) {
        // The terminal may be in raw mode.
        let end = if self.is_terminal { "\r\n" } else { "\n" };
        let _ = write_all(self, &defused(format!("agentnode: {words}{end}")));
    }
}

pub(super) fn write_all(output: &Output, data: &[u8]) -> io::Result<()> {
    if output.is_terminal && !output.is_log {
        return status::give_way(data, || write_plainly(output, data));
    }
    // A pipe may lead to the terminal too.
    if !output.is_log {
        status::erase();
    }
    write_plainly(output, data)
}

fn write_plainly(output: &Output, mut data: &[u8]) -> io::Result<()> {
    let Some(file) = &output.file else {
        return Ok(());
    };
    if output.is_log {
        cut_if_full(file)?;
    }
    while !data.is_empty() {
        let written = patiently(file, PollFlags::OUT, |mut file| file.write(data))?;
        data = &data[written..];
    }
    Ok(())
}

fn cut_if_full(mut log: &File) -> io::Result<()> {
    let size = log.metadata()?.len();
    if size < MAX_LOG {
        return Ok(());
    }
    let mut last = vec![0; KEPT_OF_FULL_LOG];
    log.read_exact_at(&mut last, size - KEPT_OF_FULL_LOG as u64)?;
    log.set_len(0)?;
    log.write_all(&[b"[earlier output was dropped]\n".as_slice(), &last].concat())
}

/// Node and others hand their children descriptors that don't block.
pub(super) fn patiently(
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
