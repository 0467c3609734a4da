//! Lets another command signal or resize a running turn, through a FIFO that lasts as long as the turn.
//! A process id would not do: it may be reused, or belong to another namespace.

use std::ffi::CString;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::sync::mpsc;

use crate::error::{Code, Context, Result};
use crate::policy::Name;
use crate::sandbox::Control;
use crate::state::State;

const RESIZE: u8 = 0;
const TERMINATE: u8 = 1;

fn path(state: &State, turn: &Name) -> PathBuf {
    state.scratch_path(turn).join("control")
}

/// Open for writing too, so that its reader never sees an end.
pub fn make_fifo(path: &Path) -> io::Result<File> {
    let name = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: `name` is a valid C string. rustix has this call for Linux alone.
    if unsafe { libc::mkfifo(name.as_ptr(), 0o600) } != 0 {
        return Err(io::Error::last_os_error());
    }
    File::options().read(true).write(true).open(path)
}

/// Fails if nobody reads it.
pub fn open_fifo(path: &Path) -> io::Result<File> {
    File::options()
        .write(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)
}

/// Passes on what other commands send.
pub(super) fn listen(state: &State, turn: &Name, controls: mpsc::Sender<Control>) -> Result<()> {
    let fifo = make_fifo(&path(state, turn)).and_then(pipe::Receiver::from_file);
    let mut fifo = fifo.context(Code::StateFailed, || "cannot make the turn's FIFO")?;
    tokio::spawn(async move {
        // Each is written whole, so a read gives a whole one.
        let mut order = [0; 5];
        loop {
            tokio::select! {
                Ok(1..) = fifo.read(&mut order) => drop(controls.try_send(decode(order))),
                () = controls.closed() => return,
            }
        }
    });
    Ok(())
}

/// Anything but a resize asks the turn to end.
pub fn send(state: &State, turn: &Name, control: Control) -> io::Result<()> {
    open_fifo(&path(state, turn))?.write_all(&encode(control))
}

fn encode(control: Control) -> [u8; 5] {
    let Control::Resize((rows, columns)) = control else {
        return [TERMINATE, 0, 0, 0, 0];
    };
    let [a, b] = rows.to_be_bytes();
    let [c, d] = columns.to_be_bytes();
    [RESIZE, a, b, c, d]
}

fn decode(order: [u8; 5]) -> Control {
    match order {
        [RESIZE, a, b, c, d] => {
            Control::Resize((u16::from_be_bytes([a, b]), u16::from_be_bytes([c, d])))
        }
        _ => Control::Stop,
    }
}
