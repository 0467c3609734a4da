//! Each of our lines in the audit log names the hash of our line before it. `audit.head` names the
//! last.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::state::files;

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
    #[serde(skip)]
    pub was_lost: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Link {
    pub prev: String,
    /// A file's first line, whose predecessor may have been rotated away.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub starts_file: bool,
    /// The head was lost before this line was written, so lines may have been cut from before it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub after_lost_head: bool,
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

fn lines_from(
    log: &Path,
    offset: u64,
) -> io::Result<impl Iterator<Item = io::Result<Vec<u8>>> + use<>> {
    let mut lines = None;
    match File::open(log) {
        Ok(mut file) => {
            // A log that is a link to a device has no length, and may have no end.
            let rest = file.metadata()?.len().saturating_sub(offset);
            file.seek(SeekFrom::Start(offset))?;
            lines = Some(BufReader::new(file.take(rest)).split(b'\n'));
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        Err(error) => return Err(error),
    }
    Ok(lines.into_iter().flatten())
}

impl Head {
    /// Under the log's lock. A writer may have died between its line and the head.
    pub fn load(log: &Path) -> io::Result<Self> {
        let stored = match std::fs::read(log.with_file_name(HEAD)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            stored => serde_json::from_slice::<Self>(&stored?).ok(),
        };
        let Some(mut head) = stored else {
            return Self::rebuild(log);
        };
        let length = log.metadata().map_or(0, |metadata| metadata.len());
        if length != head.length {
            for line in lines_from(log, if length > head.length { head.length } else { 0 })? {
                let line = line?;
                if serde_json::from_slice::<Link>(&line).is_ok_and(|link| link.prev == head.sha256)
                {
                    head.sha256 = hash(&line);
                }
            }
        }
        Ok(head)
    }

    /// From the log alone, which can't show that lines were cut from its end.
    fn rebuild(log: &Path) -> io::Result<Self> {
        let mut head = Self::default();
        for path in [log.with_added_extension("1"), log.to_owned()] {
            for line in lines_from(&path, 0)? {
                let line = line?;
                if serde_json::from_slice::<Link>(&line).is_ok() {
                    head.sha256 = hash(&line);
                }
            }
        }
        // Something that is neither missing nor whole was damaged, even beside an empty log.
        let is_torn = log
            .with_file_name(HEAD)
            .metadata()
            .is_ok_and(|metadata| metadata.len() > 0);
        head.was_lost = is_torn || !head.sha256.is_empty();
        Ok(head)
    }

    /// Makes the file before the first line, so that a missing one is never taken for a crash at
    /// that line.
    pub fn begin(log: &Path) -> io::Result<()> {
        Self {
            version: 1,
            ..Self::default()
        }
        .write(log)
    }

    pub fn save(log: &Path, line: &[u8], length: u64) -> io::Result<()> {
        Self {
            version: 1,
            sha256: hash(line),
            length,
            was_lost: false,
        }
        .write(log)
    }

    fn write(&self, log: &Path) -> io::Result<()> {
        let head = serde_json::to_string(self)?;
        let file = files::private_options()
            .write(true)
            .create(true)
            .open(log.with_file_name(HEAD))?;
        file.write_all_at(format!("{head:HEAD_WIDTH$}\n").as_bytes(), 0)?;
        file.set_len(HEAD_WIDTH as u64 + 1)
    }
}

/// Under the log's lock. With `anchor`, one of the lines must have that hash.
pub fn verify(log: &Path, old_files: u32, anchor: Option<&str>) -> io::Result<Verified> {
    let old = (1..=old_files)
        .rev()
        .map(|number| log.with_added_extension(number.to_string()));
    let mut found = Verified::default();
    let mut is_anchored = anchor.is_none();
    let mut gap = None;
    for path in old.chain([log.to_owned()]) {
        for (number, line) in (1..).zip(lines_from(&path, 0)?) {
            let line = line?;
            let Ok(link) = serde_json::from_slice::<Link>(&line) else {
                found.unchained += 1;
                continue;
            };
            // The SDK rotates the log too, and then its line is the first.
            let is_oldest_kept =
                found.lines == 0 && path != log && (link.starts_file || number > 1);
            let name = path.file_name().unwrap_or_default().display();
            if link.after_lost_head {
                gap = Some(format!(
                    "{name}, line {number}: {HEAD} was lost, so lines before it may have been removed"
                ));
            }
            if link.prev != found.head && !is_oldest_kept {
                found.fault = Some(format!(
                    "{name}, line {number}: the line before it was edited, removed or moved"
                ));
                return Ok(found);
            }
            found.lines += 1;
            found.head = hash(&line);
            if anchor.is_some_and(|anchor| anchor.trim().eq_ignore_ascii_case(&found.head)) {
                is_anchored = true;
                // The user has vouched for the log up to here.
                gap = None;
            }
        }
    }
    let head = Head::load(log)?;
    found.fault = if head.was_lost {
        Some(format!(
            "{HEAD} is missing or damaged, so lines may have been removed from the log's end"
        ))
    } else if head.sha256 != found.head {
        Some("its last line was edited or removed".into())
    } else if !is_anchored {
        Some("no line has that hash".into())
    } else {
        gap.map(|gap| {
            format!(
                "{gap}; `--head {}` accepts the log as it is now",
                found.head
            )
        })
    };
    Ok(found)
}
