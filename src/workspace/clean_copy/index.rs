//! Writes sizes and times into an index that git has just made, which git can do only with the files at hand.
//!
//! Git takes a file whose size and time match its entry for unchanged: it neither reads nor rewrites it.
//! The layout is that of versions 2 and 3 in `gitformat-index(5)`.

use std::io;

use ring::digest::{Algorithm, digest};

const HEADER: usize = 12;
const MODIFIED_AT: usize = 8;
const SIZE_AT: usize = 36;
const ID_AT: usize = 40;
const HAS_MORE_FLAGS: u8 = 0x40;

pub struct Index {
    bytes: Vec<u8>,
    algorithm: &'static Algorithm,
}

pub struct IndexEntry {
    pub path: Vec<u8>,
    pub id: String,
    offset: usize,
}

impl Index {
    pub fn parse(
        bytes: Vec<u8>,
        algorithm: &'static Algorithm,
    ) -> io::Result<(Self, Vec<IndexEntry>)> {
        let entries = entries(&bytes, algorithm.output_len());
        let entries =
            entries.ok_or_else(|| io::Error::other("git made an index of an unknown form"))?;
        Ok((Self { bytes, algorithm }, entries))
    }

    /// Git keeps the low 32 bits of each.
    pub fn set_stat(&mut self, entry: &IndexEntry, modified_seconds: u64, size: u64) {
        for (field, value) in [(MODIFIED_AT, modified_seconds), (SIZE_AT, size)] {
            self.bytes[entry.offset + field..][..4].copy_from_slice(&(value as u32).to_be_bytes());
        }
    }

    pub fn into_bytes(mut self) -> Vec<u8> {
        self.bytes
            .truncate(self.bytes.len().saturating_sub(self.algorithm.output_len()));
        let checksum = digest(self.algorithm, &self.bytes);
        self.bytes.extend(checksum.as_ref());
        self.bytes
    }
}

fn entries(bytes: &[u8], id_length: usize) -> Option<Vec<IndexEntry>> {
    let [b'D', b'I', b'R', b'C', 0, 0, 0, 2 | 3, count @ ..] = *bytes.first_chunk::<HEADER>()?
    else {
        return None;
    };
    let mut entries = Vec::new();
    let mut offset = HEADER;
    for _ in 0..u32::from_be_bytes(count) {
        let entry = bytes.get(offset..)?;
        let flags_at = ID_AT + id_length;
        let path_at = flags_at
            + if entry.get(flags_at)? & HAS_MORE_FLAGS == 0 {
                2
            } else {
                4
            };
        let path_end = path_at + memchr::memchr(0, entry.get(path_at..)?)?;
        let id = hex::encode(&entry[ID_AT..flags_at]);
        entries.push(IndexEntry {
            path: entry[path_at..path_end].into(),
            id,
            offset,
        });
        offset += (path_end + 1).next_multiple_of(8);
    }
    Some(entries)
}
