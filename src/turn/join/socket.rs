//! The socket of a running turn. It is in a directory that only its owner can enter.

use std::fs::{self, File, Permissions};
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use rustix::io::FdFlags;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

use super::protocol::VERSION;
use crate::policy::Name;
use crate::state::State;

const FILE: &str = "socket";
/// A command's three, and a connection to go with them.
const MAX_STREAMS: usize = 4;
/// The most that every system takes for a socket's path.
const MAX_PATH: usize = 100;
#[cfg(target_os = "linux")]
const NOT_INHERITED: RecvFlags = RecvFlags::CMSG_CLOEXEC;
#[cfg(not(target_os = "linux"))]
const NOT_INHERITED: RecvFlags = RecvFlags::empty();

/// A long path is reached through a descriptor of its directory.
fn at<T>(dir: &Path, open: impl FnOnce(PathBuf) -> io::Result<T>) -> io::Result<T> {
    let path = dir.join(FILE);
    if path.as_os_str().len() <= MAX_PATH || !cfg!(target_os = "linux") {
        return open(path);
    }
    let dir = File::open(dir)?;
    open(format!("/proc/self/fd/{}/{FILE}", dir.as_raw_fd()).into())
}

pub fn bind(scratch: &Path) -> io::Result<UnixListener> {
    let listener = at(scratch, UnixListener::bind)?;
    fs::set_permissions(scratch.join(FILE), Permissions::from_mode(0o600))?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// Sends the first byte, and with it `streams`.
pub fn connect(state: &State, turn: &Name, streams: &[BorrowedFd<'_>]) -> io::Result<UnixStream> {
    let socket = at(&state.scratch_path(turn), UnixStream::connect)?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_STREAMS))];
    let mut attached = SendAncillaryBuffer::new(&mut space);
    if !streams.is_empty() {
        attached.push(SendAncillaryMessage::ScmRights(streams));
    }
    rustix::net::sendmsg(
        &socket,
        &[IoSlice::new(&[VERSION])],
        &mut attached,
        SendFlags::empty(),
    )?;
    Ok(socket)
}

/// The first byte, and the streams that came with it.
pub fn receive_first(socket: impl AsFd) -> io::Result<(u8, Vec<UnixStream>)> {
    let mut version = [0];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_STREAMS))];
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    rustix::net::recvmsg(
        socket,
        &mut [IoSliceMut::new(&mut version)],
        &mut attached,
        NOT_INHERITED,
    )?;
    let mut streams = Vec::new();
    for message in attached.drain() {
        let RecvAncillaryMessage::ScmRights(descriptors) = message else {
            continue;
        };
        for descriptor in descriptors {
            rustix::io::fcntl_setfd(&descriptor, FdFlags::CLOEXEC)?;
            streams.push(UnixStream::from(descriptor));
        }
    }
    Ok((version[0], streams))
}

pub fn exists(state: &State, turn: &Name) -> bool {
    state.scratch_path(turn).join(FILE).exists()
}
