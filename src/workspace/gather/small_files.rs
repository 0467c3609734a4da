//! Reads a few files of the copy's git into memory.

use std::collections::BTreeMap;
use std::io::{self, BufReader, Read, Write};

use super::next_reply;
use crate::wire::codec::{Codec, malformed};
use crate::wire::files::{FileKind, FileReply, FileRequest};
use crate::workspace::index::{self, IndexEntry};
use crate::workspace::repository::Origin;

const MAX_FILES: usize = 100_000;
const MAX_INDEX: u64 = 128 << 20;
/// What is over a limit is still read, and dropped, so that the stream can serve the next request.
const MAX_DROPPED: u64 = 4 << 30;

/// The files at or beneath `names` in the guest's directory `dir`, by their paths from there.
pub fn read(
    guest: &mut BufReader<impl Read + Write>,
    dir: &[u8],
    names: &[&str],
    mut room: u64,
) -> io::Result<BTreeMap<String, Vec<u8>>> {
    let request = FileRequest::Export {
        path: dir.into(),
        only: names.iter().map(|name| name.as_bytes().into()).collect(),
        except: Vec::new(),
    };
    request.write_to(guest.get_mut())?;
    let mut files = BTreeMap::new();
    let mut dropped = 0u64;
    for _ in 0..MAX_FILES {
        let (path, kind, size) = match next_reply(guest)? {
            FileReply::Entry {
                path, kind, size, ..
            } => (path, kind, size),
            FileReply::Done => return Ok(files),
            _ => return Err(malformed("a reply out of turn")),
        };
        let cost = size.saturating_add(path.len() as u64);
        let mut content = guest.take(size);
        if let (Ok(name), FileKind::File | FileKind::Executable) = (String::from_utf8(path), kind)
            && cost <= room
        {
            room -= cost;
            content.read_to_end(files.entry(name).or_default())?;
        } else {
            dropped = dropped.saturating_add(size);
            if dropped > MAX_DROPPED {
                break;
            }
            io::copy(&mut content, &mut io::sink())?;
        }
    }
    Err(io::Error::other(
        "its git has more than 100,000 refs, or a file of over 4 GiB",
    ))
}

/// Empty if the agent left none that can be read.
pub fn read_index(
    guest: &mut BufReader<impl Read + Write>,
    origin: &Origin,
) -> io::Result<Vec<IndexEntry>> {
    let id_length = origin.pack.as_ref().map_or(20, |name| name.len() / 2);
    let files = read(guest, b".git", &["index"], MAX_INDEX)?;
    Ok(files
        .get("index")
        .and_then(|bytes| index::parse(bytes, id_length))
        .unwrap_or_default())
}
