//! Adds a line to the audit log's file, and rotates the file when it is full.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;

use serde::Serialize;

use super::chain::{Head, Link};
use crate::state::{State, config, files};

pub const ROTATE_ABOVE: u64 = 10 << 20;
const OLD_FILES_KEPT: u32 = 5;

pub struct Rotation {
    /// In bytes.
    largest: u64,
    pub old_files: u32,
}

impl Rotation {
    /// Settings that can't be read don't keep a line from being written.
    pub fn load(state: &State) -> Self {
        let settings = &config::load(state).unwrap_or_default()["audit"];
        let largest = match settings["max_size_mb"].as_f64() {
            Some(size) if size > 0.0 => (size * 1_048_576.0) as u64,
            _ => ROTATE_ABOVE,
        };
        let old_files = match settings["max_files"].as_u64() {
            Some(count) => count.clamp(1, 1000) as u32,
            None => OLD_FILES_KEPT,
        };
        Self { largest, old_files }
    }
}

#[derive(Serialize)]
struct Chained<'a, L> {
    #[serde(flatten)]
    line: &'a L,
    #[serde(flatten)]
    link: Link,
}

/// Under the log's lock.
pub fn append_line(path: &Path, line: &impl Serialize, rotation: &Rotation) -> io::Result<()> {
    let head = Head::load(path)?;
    if head.sha256.is_empty() && !head.was_lost {
        Head::begin(path)?;
    }
    if fs::metadata(path).is_ok_and(|metadata| metadata.len() > rotation.largest) {
        rotate(path, rotation.old_files)?;
    }
    let mut file = open(path)?;
    let metadata = file.metadata()?;
    if metadata.is_file() && metadata.permissions().mode() & 0o077 != 0 {
        let _ = file.set_permissions(fs::Permissions::from_mode(0o600));
    }
    let mut bytes = Vec::new();
    // A line that a crash cut short must not swallow this one.
    if let Some(offset) = metadata.len().checked_sub(1) {
        let mut last = [0];
        file.read_exact_at(&mut last, offset)?;
        if last != [b'\n'] {
            bytes.push(b'\n');
        }
    }
    let link = Link {
        prev: head.sha256,
        starts_file: metadata.len() == 0,
        after_lost_head: head.was_lost,
    };
    let line = serde_json::to_vec(&Chained { line, link })?;
    bytes.extend(&line);
    bytes.push(b'\n');
    if let Err(error) = file.write_all(&bytes) {
        let _ = file.set_len(metadata.len());
        return Err(error);
    }
    Head::save(path, &line, metadata.len() + bytes.len() as u64)
}

pub fn open(path: &Path) -> io::Result<File> {
    files::private_options()
        .read(true)
        .append(true)
        .create(true)
        .open(path)
}

fn rotate(path: &Path, kept: u32) -> io::Result<()> {
    let numbered = |number: u32| path.with_added_extension(number.to_string());
    for number in (1..kept).rev().filter(|number| numbered(*number).exists()) {
        fs::rename(numbered(number), numbered(number + 1))?;
    }
    fs::rename(path, numbered(1))
}
