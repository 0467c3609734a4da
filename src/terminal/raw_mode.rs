//! The settings of the user's terminal.

use std::fs::File;
use std::os::fd::AsFd;

use rustix::termios::{self, OptionalActions, Termios};

use super::floor::{KEYS, hold};

/// Rows and columns.
pub fn terminal_size(terminal: impl AsFd) -> (u16, u16) {
    let size = termios::tcgetwinsize(terminal)
        .ok()
        .filter(|size| size.ws_row > 0 && size.ws_col > 0);
    size.map_or((24, 80), |size| (size.ws_row, size.ws_col))
}

/// Restores the terminal when dropped.
pub struct RawMode {
    terminal: File,
    saved: Termios,
}

impl RawMode {
    pub fn enter(terminal: &File) -> Option<Self> {
        let saved = termios::tcgetattr(terminal).ok()?;
        let terminal = terminal.try_clone().ok()?;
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
