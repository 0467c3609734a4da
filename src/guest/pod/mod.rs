//! The guest in a pod. A container's own output is logged on the node, so the wire comes by `exec`.
//!
//! That process would share the command's uid, and be its to kill. It therefore runs in a second container,
//! and meets the guest on a socket that takes one connection, before any command has started.

pub mod canary;
pub mod prepare;

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::thread;
use std::time::{Duration, Instant};

use crate::sys::{self, PollFd};
use crate::wire::frame::MAX_DATA;
use crate::{freezer, supervisor};

const WIRE: &str = "agentnode-wire";
/// Nothing is accepted there. A connection ends when the guest does.
const LIFE: &str = "agentnode-life";
const LISTENS_WITHIN: Duration = Duration::from_secs(30);

fn connect(name: &str) -> io::Result<UnixStream> {
    let address = SocketAddr::from_abstract_name(name)?;
    let started = Instant::now();
    loop {
        match UnixStream::connect_addr(&address) {
            Err(_) if started.elapsed() < LISTENS_WITHIN => {
                thread::sleep(Duration::from_millis(10))
            }
            connected => return connected,
        }
    }
}

/// The first process of the command's container.
pub fn supervise(runner_comes_within: Duration) -> io::Result<()> {
    let listen = |name| UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?);
    let _life = listen(LIFE)?;
    let mut patience = runner_comes_within;
    while !patience.is_zero() {
        let listener = listen(WIRE)?;
        sys::poll(&mut [PollFd::new(&listener, sys::READABLE)], patience)?;
        listener.set_nonblocking(true)?;
        let wire = File::from(OwnedFd::from(
            listener
                .accept()
                .map_err(|_| io::Error::other("no runner came"))?
                .0,
        ));
        drop(listener);
        patience = supervisor::run(wire.try_clone()?, wire, false)?;
        // No process of the command's may be there when the socket is opened again.
        freezer::kill_everything();
    }
    Ok(())
}

/// The first process of the second container. The pod is over, and its quota free, when both have ended.
pub fn hold() -> io::Result<()> {
    let _ = connect(LIFE)?.read(&mut [0]);
    Ok(())
}

pub fn relay() -> io::Result<()> {
    let guest = connect(WIRE)?;
    let [input, output] = standard_streams()?;
    let to_guest = guest.try_clone()?;
    thread::Builder::new().spawn(move || {
        let _ = pass_on(input, &to_guest);
        to_guest.shutdown(Shutdown::Both)
    })?;
    pass_on(&guest, output)
}

/// For the runner that comes for a dead one's files. That one's relay may still wait on a link that was lost.
pub fn relay_again() -> io::Result<()> {
    // Outside the pod's second container, these would be someone else's processes.
    if !std::fs::read("/proc/1/cmdline")?.starts_with(b"/etc/agentnode/guest\0hold\0") {
        return Err(io::Error::other("this is not a turn's pod"));
    }
    sys::signal(-1, sys::SIGKILL);
    relay()
}

/// Unbuffered.
pub fn standard_streams() -> io::Result<[File; 2]> {
    Ok([
        io::stdin().as_fd().try_clone_to_owned()?.into(),
        io::stdout().as_fd().try_clone_to_owned()?.into(),
    ])
}

/// `io::copy` would splice, which holds a pipe's lock while it waits.
pub fn pass_on(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut buffer = vec![0; MAX_DATA];
    loop {
        match from.read(&mut buffer)? {
            0 => return Ok(()),
            count => to.write_all(&buffer[..count])?,
        }
    }
}
