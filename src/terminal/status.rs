//! Lines of ours at the foot of the terminal. They give way to all else that is written there.

use std::io::{self, Write};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::floor::{SCREEN, hold};
use super::raw_mode::terminal_size;
use crate::text::escape;

/// How many are on the screen. The cursor is at the start of the row beneath them.
static SHOWN: AtomicUsize = AtomicUsize::new(0);
/// Whether the last thing written left a row unfinished, which the lines would wipe out.
static IS_MID_ROW: Mutex<bool> = Mutex::new(false);

fn erasure() -> String {
    match SHOWN.swap(0, Ordering::Relaxed) {
        0 => String::new(),
        rows => format!("\r\x1b[{rows}A\x1b[J"),
    }
}

/// Takes the lines away until they are next drawn.
pub fn erase() {
    if SHOWN.load(Ordering::Relaxed) > 0 {
        let _held = hold(&IS_MID_ROW);
        let _ = io::stderr().write_all(erasure().as_bytes());
    }
}

/// For a write of `bytes` to the terminal.
pub fn give_way<T>(bytes: &[u8], write: impl FnOnce() -> T) -> T {
    let mut is_mid_row = hold(&IS_MID_ROW);
    let _ = io::stderr().write_all(erasure().as_bytes());
    if let Some(last) = bytes.last() {
        *is_mid_row = *last != b'\n';
    }
    write()
}

/// In the place of those that are there. They may quote an agent.
pub fn draw(lines: &[String]) {
    let is_foreground = rustix::termios::tcgetpgrp(io::stderr())
        .map_or(true, |group| group == rustix::process::getpgrp());
    if lines.is_empty() || !is_foreground {
        return erase();
    }
    // A question may have the terminal.
    let Ok(_screen) = SCREEN.try_lock() else {
        return;
    };
    let is_mid_row = hold(&IS_MID_ROW);
    if *is_mid_row {
        return;
    }
    let (rows, columns) = terminal_size(io::stderr());
    let lines = &lines[..lines.len().min(usize::from(rows).saturating_sub(1))];
    let mut drawing = erasure();
    for line in lines {
        let line = escape(line).replace('\t', " ");
        // One that wrapped would take more rows than are erased.
        drawing += &console::truncate_str(&line, usize::from(columns).saturating_sub(1), "…");
        drawing += "\r\n";
    }
    SHOWN.store(lines.len(), Ordering::Relaxed);
    let _ = io::stderr().write_all(drawing.as_bytes());
}
