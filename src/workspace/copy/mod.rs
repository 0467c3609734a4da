//! `cp`: files and directories into a running turn and out of it, as a stream.
//!
//! It trusts the user's paths, and no name, size or content that comes out. Nothing is replaced until its
//! successor is whole. Start reading at `outward.rs`.

mod inward;
mod outward;

use std::io::{self, Read, Write};

use crate::wire::bundle::MAX_REPLY;
use crate::wire::codec::Codec;
use crate::wire::files::{FileReply, FileRequest};
pub use inward::copy_in;
pub use outward::copy_out;

/// What a copy passed over.
pub struct LeftOut {
    pub names: Vec<String>,
    pub why: &'static str,
}

fn look(path: &[u8], guest: &mut (impl Read + Write)) -> io::Result<FileReply> {
    FileRequest::Look { path: path.into() }.write_to(guest)?;
    guest.flush()?;
    match FileReply::read_from(guest, MAX_REPLY)? {
        FileReply::Failed { reason } => Err(io::Error::other(reason)),
        reply => Ok(reply),
    }
}

/// With a slash after it, a link to a directory counts as one.
fn look_for_directory(path: &[u8], guest: &mut (impl Read + Write)) -> io::Result<FileReply> {
    look(&[path, b"/"].concat(), guest)
}
