//! Reading and writing stored files: private, whole or not at all, and versioned.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

use crate::error::{Code, Context, Error, Result};
use crate::text;

/// The largest file of settings that is read.
const MAX_SETTINGS: u64 = 1 << 20;

pub fn create_private_dir(dir: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir)
}

pub fn private_options() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.mode(0o600);
    options
}

/// On the disk that holds `file`. One that gives no numbers still says so when it is full.
pub fn free_bytes(file: &File) -> Option<u64> {
    let disk = rustix::fs::fstatvfs(file)
        .ok()
        .filter(|disk| disk.f_blocks > 0)?;
    // Root may also use the blocks that are kept back from others.
    let blocks = if rustix::process::geteuid().is_root() {
        disk.f_bfree
    } else {
        disk.f_bavail
    };
    Some(blocks.saturating_mul(disk.f_frsize))
}

fn staged(path: &Path, content: &[u8]) -> io::Result<NamedTempFile> {
    let dir = path
        .parent()
        .filter(|dir| !dir.as_os_str().is_empty())
        .unwrap_or(Path::new("."));
    let mut file = NamedTempFile::new_in(dir)?;
    file.write_all(content)?;
    file.as_file().sync_data()?;
    Ok(file)
}

pub fn write_atomically(path: &Path, content: &[u8]) -> io::Result<()> {
    staged(path, content)?.persist(path)?;
    Ok(())
}

/// Whole or not at all if this process is killed, but perhaps empty after a loss of power. It waits
/// for no disk.
pub fn write_unsynced(path: &Path, content: &[u8]) -> io::Result<()> {
    let mut file = NamedTempFile::new_in(path.parent().unwrap_or(Path::new(".")))?;
    file.write_all(content)?;
    file.persist(path)?;
    Ok(())
}

/// Fails if the file exists.
pub fn create_atomically(path: &Path, content: &[u8]) -> io::Result<()> {
    staged(path, content)?.persist_noclobber(path)?;
    Ok(())
}

/// A file that the user named: whole or not at all, and with the usual permissions.
pub fn write_for_user(
    path: &Path,
    write: impl FnOnce(&mut File) -> io::Result<()>,
) -> io::Result<()> {
    // Replacing `/dev/stdout`, a pipe or a link would not be writing to it.
    if path
        .symlink_metadata()
        .is_ok_and(|metadata| !metadata.is_file())
    {
        return write(&mut File::create(path)?);
    }
    let usual = std::os::unix::fs::PermissionsExt::from_mode(0o666);
    let mut file = tempfile::Builder::new()
        .permissions(usual)
        .tempfile_in(Path::new(".").join(path).with_file_name(""))?;
    write(file.as_file_mut())?;
    file.persist(path)?;
    Ok(())
}

pub fn pretty_json(value: &impl Serialize) -> Vec<u8> {
    // Our types have string keys and no fallible serialisers.
    let mut json = serde_json::to_vec_pretty(value).unwrap_or_default();
    json.push(b'\n');
    json
}

pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    write_atomically(path, &pretty_json(value)).context(Code::StateFailed, || {
        format!("cannot write `{}`", path.display())
    })
}

/// Reads a file that a person may have edited. `None` if it doesn't exist.
pub fn read_text(path: &Path) -> Result<Option<String>> {
    read_text_within(path, MAX_SETTINGS)
}

pub fn read_text_within(path: &Path, limit: u64) -> Result<Option<String>> {
    let invalid = |cause: &str, fix: &str| {
        Error::new(Code::ConfigInvalid, format!("`{}` {cause}", path.display())).fix(fix)
    };
    let mut bytes = Vec::new();
    match File::open(path).and_then(|file| file.take(limit + 1).read_to_end(&mut bytes)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(invalid(
            &format!("can't be read: {error}"),
            "check that it is a file, and its permissions",
        )),
        Ok(size) if size as u64 > limit => Err(invalid(
            &format!("is larger than {}", text::size(limit)),
            "check that it is the right file",
        )),
        Ok(_) => text::decode(&bytes)
            .map(Some)
            .ok_or_else(|| invalid("is not UTF-8 text", "save it as UTF-8")),
    }
}

pub fn read_json<T: DeserializeOwned>(path: &Path, version: u32) -> Result<Option<T>> {
    match read_text(path)? {
        Some(json) => Ok(Some(parse_versioned(&json, path, version)?)),
        None => Ok(None),
    }
}

pub fn damaged(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::new(
        Code::ConfigInvalid,
        format!("`{}` is not valid: {cause}", path.display()),
    )
    .fix("correct it, or move it away")
}

pub fn too_new(path: &Path) -> Error {
    Error::new(
        Code::ConfigInvalid,
        format!(
            "`{}` is in a later format than this agentnode reads",
            path.display()
        ),
    )
    .fix("upgrade agentnode")
}

/// Parses a JSON object, unless its `version` is later than ours.
pub fn parse_versioned<T: DeserializeOwned>(json: &str, path: &Path, version: u32) -> Result<T> {
    #[derive(serde::Deserialize)]
    struct Versioned {
        version: u32,
    }
    let damaged = |cause| damaged(path, cause);
    if serde_json::from_str::<Versioned>(json)
        .map_err(damaged)?
        .version
        > version
    {
        return Err(too_new(path));
    }
    serde_json::from_str(json).map_err(damaged)
}

/// The entries of a directory whose names are valid, and none if it doesn't exist.
pub fn names_in(dir: &Path) -> Vec<crate::policy::Name> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries
        .filter_map(|entry| crate::policy::Name::parse(entry.file_name().to_str()?).ok())
        .collect()
}

/// Copies `from` to `to`, and returns the number of bytes and their SHA-256.
pub fn copy_hashing(from: &mut dyn Read, to: &mut dyn Write) -> io::Result<(u64, String)> {
    let mut hash = Sha256::new();
    let mut size = 0;
    let mut buffer = [0; 32 << 10];
    loop {
        match from.read(&mut buffer)? {
            0 => return Ok((size, hex::encode(hash.finalize()))),
            count => {
                hash.update(&buffer[..count]);
                to.write_all(&buffer[..count])?;
                size += count as u64;
            }
        }
    }
}

pub fn sha256_of(content: &mut impl Read) -> io::Result<String> {
    copy_hashing(content, &mut io::sink()).map(|(_, sha256)| sha256)
}
