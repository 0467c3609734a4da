//! Each of our lines in the audit log names the hash of our line before it. `audit.head` names the last.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::files;

const HEAD: &str = "audit.head";
/// It is written in place, so always at this width.
const HEAD_WIDTH: usize = 127;

#[derive(Default, Serialize, Deserialize)]
pub struct Head {
    version: u32,
    /// Empty before the first line.
    pub sha256: String,
    /// Of the current file, after that line.
    length: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Link {
    pub prev: String,
    /// A file's first line, whose predecessor may have been rotated away.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub starts_file: bool,
}

#[derive(Default, Serialize)]
pub struct Verified {
    pub lines: u64,
    /// The Python SDK's, and any that were torn.
    pub unchained: u64,
    pub head: String,
    pub fault: Option<String>,
}

fn hash(line: &[u8]) -> String {
    hex::encode(Sha256::digest(line))
}

fn lines_from(log: &Path, offset: u64) -> io::Result<impl Iterator<Item = io::Result<Vec<u8>>> + use<>> {
    let mut file = match File::open(log) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        file => Some(file?),
    };
    file.as_mut().map(|file| file.seek(SeekFrom::Start(offset))).transpose()?;
    Ok(file.into_iter().flat_map(|file| BufReader::new(file).split(b'\n')))
}

impl Head {
    /// Under the log's lock. A writer may have died between its line and the head.
    pub fn load(log: &Path) -> io::Result<Self> {
        let stored = std::fs::read(log.with_file_name(HEAD)).unwrap_or_default();
        let mut head: Self = serde_json::from_slice(&stored).unwrap_or_default();
        let length = log.metadata().map_or(0, |metadata| metadata.len());
        if length != head.length {
            for line in lines_from(log, if length > head.length { head.length } else { 0 })? {
                let line = line?;
                if serde_json::from_slice::<Link>(&line).is_ok_and(|link| link.prev == head.sha256) {
                    head.sha256 = hash(&line);
                }
            }
        }
        Ok(head)
    }

    pub fn save(log: &Path, line: &[u8], length: u64) -> io::Result<()> {
        let head = serde_json::to_string(&Self { version: 1, sha256: hash(line), length })?;
        let file = files::private_options().write(true).create(true).open(log.with_file_name(HEAD))?;
        file.write_all_at(format!("{head:HEAD_WIDTH$}\n").as_bytes(), 0)
    }
}

/// Under the log's lock. With `anchor`, one of the lines must have that hash.
pub fn verify(log: &Path, old_files: u32, anchor: Option<&str>) -> io::Result<Verified> {
    let old = (1..=old_files).rev().map(|number| log.with_added_extension(number.to_string()));
    let (mut found, mut is_anchored) = (Verified::default(), anchor.is_none());
    for path in old.chain([log.to_owned()]) {
        for (number, line) in (1..).zip(lines_from(&path, 0)?) {
            let line = line?;
            let Ok(link) = serde_json::from_slice::<Link>(&line) else {
                found.unchained += 1;
                continue;
            };
            // The SDK rotates the log too, and then its line is the first.
            let is_oldest_kept = found.lines == 0 && path != log && (link.starts_file || number > 1);
            if link.prev != found.head && !is_oldest_kept {
                let name = path.file_name().unwrap_or_default().display();
                found.fault = Some(format!("{name}, line {number}: the line before it was edited, removed or moved"));
                return Ok(found);
            }
            (found.lines, found.head) = (found.lines + 1, hash(&line));
            is_anchored |= anchor.is_some_and(|anchor| anchor.trim().eq_ignore_ascii_case(&found.head));
        }
    }
    found.fault = if Head::load(log)?.sha256 != found.head {
        Some("its last line was edited or removed".into())
    } else {
        (!is_anchored).then(|| "no line has that hash".into())
    };
    Ok(found)
}
