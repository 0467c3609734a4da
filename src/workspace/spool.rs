//! The file that holds all that a workspace was sent, as the requests that send it.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::Path;

use cap_std::fs::{Dir, Metadata, MetadataExt};

use super::changes::{Side, Span};
use super::contents::Sent;
use super::path::RelPath;
use super::tree::{Entry, Opened, entry_in};
use crate::state::files::sha256_of;
use crate::text;
use crate::wire::codec::Codec;
use crate::wire::files::FileRequest;

const BUFFER: usize = 64 << 10;
const NANOS_PER_SECOND: u64 = 1_000_000_000;
/// A file that changed this recently may change again within the same tick of the clock.
const MAY_CHANGE_UNSEEN_NANOS: i128 = 50_000_000;

pub struct Spool {
    out: BufWriter<File>,
    length: u64,
    /// How much this turn may send, and how much of that is left.
    limit: u64,
    room: u64,
}

impl Spool {
    /// Drops what a turn that never started left after `length`.
    pub fn continuing(mut file: &File, length: u64, limit: u64) -> io::Result<Self> {
        file.set_len(length)?;
        file.seek(SeekFrom::End(0))?;
        Ok(Self {
            out: BufWriter::with_capacity(BUFFER, file.try_clone()?),
            length,
            limit,
            room: limit,
        })
    }

    /// Returns its length.
    pub fn finish(mut self) -> io::Result<u64> {
        self.out.flush()?;
        Ok(self.length)
    }

    /// With `must_not_be_read`, it gets a time that the copy's git trusts.
    pub fn add_file(
        &mut self,
        path: &RelPath,
        file: Opened,
        must_not_be_read: bool,
    ) -> io::Result<Sent> {
        let size = file.metadata.len();
        let mut modified = modified_at(&file.metadata);
        if must_not_be_read {
            modified = modified.min(trusted_by_git());
        }
        self.take_room(size)?;
        self.request(&FileRequest::Put {
            path: path.as_bytes().into(),
            kind: file.kind,
            size,
            modified,
        })?;
        let sent = Sent {
            path: path.clone(),
            kind: file.kind,
            content: Span {
                offset: self.length,
                size,
            },
            stamp: 0,
            seen: seen(&file.metadata),
            modified_seconds: modified / NANOS_PER_SECOND,
        };
        if io::copy(&mut file.content.take(size), &mut self.out)? != size {
            return Err(io::Error::other("it changed while it was being copied"));
        }
        self.length += size;
        Ok(sent)
    }

    /// One side of a change, whose content is in `content`. No stamp matches it.
    pub fn add_side(&mut self, path: &RelPath, side: &Side, content: &File) -> io::Result<Sent> {
        let size = side.content.size;
        self.request(&FileRequest::Put {
            path: path.as_bytes().into(),
            kind: side.kind,
            size,
            modified: 0,
        })?;
        let offset = self.length;
        self.length += io::copy(&mut side.content.reader(content), &mut self.out)?;
        Ok(Sent {
            path: path.clone(),
            kind: side.kind,
            content: Span { offset, size },
            stamp: 0,
            seen: 0,
            modified_seconds: 0,
        })
    }

    pub fn add_directory(&mut self, path: &RelPath) -> io::Result<()> {
        self.request(&FileRequest::MakeDirectory {
            path: path.as_bytes().into(),
        })
    }

    /// Holds a directory that is sent apart from the spool to the same limit.
    pub fn count_directory(&mut self, dir: &Path) -> io::Result<()> {
        for entry in ignore::WalkBuilder::new(dir)
            .standard_filters(false)
            .build()
        {
            let found = entry
                .and_then(|entry| entry.metadata())
                .map_err(io::Error::other)?;
            self.take_room(found.len())?;
        }
        Ok(())
    }

    fn take_room(&mut self, size: u64) -> io::Result<()> {
        let Some(room) = self.room.checked_sub(size) else {
            let limit = text::size(self.limit);
            return Err(io::Error::other(format!(
                "the workspace is larger than the turn's `--disk` of {limit}"
            )));
        };
        self.room = room;
        Ok(())
    }

    fn request(&mut self, request: &FileRequest) -> io::Result<()> {
        let bytes = request.to_bytes();
        self.length += bytes.len() as u64;
        self.out.write_all(&bytes)
    }
}

impl Sent {
    /// Where the spool has the request that sends it, with its content.
    pub fn request(&self) -> Span {
        let put = FileRequest::Put {
            path: self.path.as_bytes().into(),
            kind: self.kind,
            size: 0,
            modified: 0,
        };
        let length = put.to_bytes().len() as u64;
        Span {
            offset: self.content.offset.saturating_sub(length),
            size: self.content.size + length,
        }
    }

    /// Whether nobody has touched the user's file in `dir` since it was sent.
    pub fn is_untouched(&self, dir: &Dir) -> bool {
        self.seen != 0
            && dir
                .symlink_metadata(self.path.name())
                .is_ok_and(|metadata| seen(&metadata) == self.seen)
    }

    /// Whether the user's file in `dir` is what was sent.
    pub fn is_still(&mut self, dir: &Dir, spool: &File) -> io::Result<bool> {
        if self.is_untouched(dir) {
            return Ok(true);
        }
        let Entry::File(mut file) = entry_in(dir, self.path.name())? else {
            return Ok(false);
        };
        let is_same = (file.kind, file.metadata.len()) == (self.kind, self.content.size)
            && sha256_of(&mut file.content)? == sha256_of(&mut self.content.reader(spool))?;
        if is_same {
            self.seen = seen(&file.metadata);
        }
        Ok(is_same)
    }
}

/// In nanoseconds.
pub fn modified_at(metadata: &Metadata) -> u64 {
    let seconds = u64::try_from(metadata.mtime()).unwrap_or(0);
    seconds
        .saturating_mul(NANOS_PER_SECOND)
        .saturating_add(metadata.mtime_nsec() as u64)
}

/// Git reads a file that is as new as its index, whatever the index says of it. This time is before that.
fn trusted_by_git() -> u64 {
    u64::try_from(jiff::Timestamp::now().as_second() - 2).unwrap_or(0) * NANOS_PER_SECOND
}

fn seen(metadata: &Metadata) -> u64 {
    let changed = i128::from(metadata.ctime()) * 1_000_000_000 + i128::from(metadata.ctime_nsec());
    let tick = if metadata.ctime_nsec() == 0 {
        2_000_000_000
    } else {
        MAY_CHANGE_UNSEEN_NANOS
    };
    if jiff::Timestamp::now().as_nanosecond() - changed < tick {
        return 0;
    }
    let parts = [
        changed as u64,
        metadata.mtime() as u64,
        metadata.ino(),
        metadata.len(),
    ];
    parts.iter().fold(0, |mixed, part| {
        (mixed ^ part)
            .wrapping_mul(0x9e37_79b9_7f4a_7c15)
            .rotate_left(29)
    })
}
