//! The places in a workspace that a setup step or `--file` made. Nothing in them is ever a change.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};

use super::contents::{Contents, UsersDirs};
use super::path::RelPath;
use super::snapshot::Snapshot;
use crate::wire::bundle::{self, MAX_FILES, MAX_REPLY};
use crate::wire::codec::{Codec, malformed};
use crate::wire::files::{FileReply, FileRequest};

/// It keeps the request small. Any others are listed.
const MAX_UNLISTED: usize = 1000;

/// Sets aside a file that was built, or the highest directory that holds only such files. Returns false if it
/// must give way to the user's files.
pub fn note_built(contents: &mut Contents, users_dirs: &UsersDirs, file: RelPath) -> bool {
    let is_users = |path: &RelPath| contents.position_of(path).is_some();
    if is_users(&file) || users_dirs.contains(&file) || file.ancestors().any(|dir| is_users(&dir)) {
        return false;
    }
    let made = file
        .ancestors()
        .take_while(|dir| !users_dirs.contains(dir))
        .last();
    contents.set_aside.insert(made.unwrap_or(file));
    true
}

/// For a workspace that starts with the files of `built` in it. Nothing else may have been sent yet.
pub fn take_as_sent(
    snapshot: &mut Snapshot,
    built: &File,
    guest: impl Read + Write,
) -> io::Result<()> {
    let mut guest = BufReader::new(guest);
    let users_dirs = UsersDirs::of(&snapshot.contents);
    for name in bundle::names(built)? {
        let Some(file) = RelPath::new(name.as_slice()) else {
            continue;
        };
        // If it were a link, the user's files would be written through it.
        if users_dirs.contains(&file) {
            FileRequest::Remove { path: name }.write_to(guest.get_mut())?;
        }
        note_built(&mut snapshot.contents, &users_dirs, file);
    }
    FileRequest::List {
        except: not_worth_listing(snapshot),
    }
    .write_to(guest.get_mut())?;
    for _ in 0..=MAX_FILES {
        match FileReply::read_from(&mut guest, MAX_REPLY)? {
            FileReply::Entry { stamp, .. } => snapshot.contents.delivered.insert(stamp),
            FileReply::Done => return Ok(()),
            FileReply::Failed { reason } => return Err(io::Error::other(reason)),
            _ => break,
        };
    }
    Err(malformed("a reply out of turn"))
}

/// The directories that are both set aside and ignored. Nothing in them is a change, or is even mentioned.
pub fn not_worth_listing(snapshot: &Snapshot) -> Vec<Vec<u8>> {
    let contents = &snapshot.contents;
    let mut ignored = Vec::from_iter(&contents.set_aside);
    ignored.retain(|place| snapshot.rules.matches(place.as_path(), true));
    if !ignored.is_empty() {
        // The user may have put a file there since.
        let users_dirs = UsersDirs::of(contents);
        ignored.retain(|dir| !users_dirs.contains(dir));
    }
    ignored
        .iter()
        .take(MAX_UNLISTED)
        .map(|dir| dir.as_bytes().into())
        .collect()
}
