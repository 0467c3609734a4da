//! From the user's files into a turn.

use std::fs::{self, File, Metadata};
use std::io::{self, BufReader, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::{LeftOut, look_for_directory};
use crate::policy::Name;
use crate::state::secret_files::is_likely_secret;
use crate::text;
use crate::wire::codec::Codec;
use crate::wire::files::{FileKind, FileReply, FileRequest};
use crate::workspace::send::await_stamps;

const MAX_FILES: usize = 500_000;
const BUFFER: usize = 256 << 10;

/// As `cp -r` would: into `destination` if that is a directory or `wants_directory`, and otherwise as it. A source
/// with no `name` gives its contents. It fails before it sends anything if the files are larger than `room`.
pub fn copy_in(
    source: &Path,
    name: Option<&Path>,
    destination: &Path,
    wants_directory: bool,
    room: u64,
    guest: &mut (impl Read + Write),
) -> io::Result<LeftOut> {
    let (entries, left_out) = list(source)?;
    let size: u64 = entries
        .iter()
        .filter(|(_, found)| found.is_file())
        .map(|(_, found)| found.len())
        .sum();
    if size > room {
        let [size, room] = [size, room].map(text::size);
        return Err(io::Error::other(format!(
            "it is {size}, and the turn's `--disk` leaves room for {room}"
        )));
    }
    let is_directory =
        look_for_directory(destination.as_os_str().as_bytes(), guest)? == FileReply::Directory;
    let top = match name {
        Some(name) if is_directory || wants_directory => destination.join(name),
        _ => destination.into(),
    };
    check_directory(top.parent().unwrap_or(&top), guest)?;
    let part = format!(".agentnode-part-{}", Name::random());
    for (path, found) in &entries {
        let target: PathBuf = top
            .iter()
            .chain(path.strip_prefix(source).unwrap_or(path))
            .collect();
        if found.is_dir() {
            check_directory(&target, guest)?;
            FileRequest::MakeDirectory {
                path: bytes_of(&target),
            }
            .write_to(guest)?;
        } else {
            let part = target.with_file_name(&part);
            put(path, found, &part, guest)
                .map_err(|error| io::Error::other(format!("{}: {error}", path.display())))?;
            FileRequest::Rename {
                from: bytes_of(&part),
                to: bytes_of(&target),
            }
            .write_to(guest)?;
        }
    }
    await_stamps(&mut BufReader::new(guest), entries.len())?;
    Ok(left_out)
}

fn bytes_of(path: &Path) -> Vec<u8> {
    path.as_os_str().as_bytes().into()
}

/// The guest would remove a file that is in a directory's way.
fn check_directory(dir: &Path, guest: &mut (impl Read + Write)) -> io::Result<()> {
    match look_for_directory(&bytes_of(dir), guest)? {
        FileReply::Directory | FileReply::Done => Ok(()),
        _ => Err(io::Error::other(format!(
            "{} is not a directory there",
            dir.display()
        ))),
    }
}

/// Directories come before what is in them.
fn list(source: &Path) -> io::Result<(Vec<(PathBuf, Metadata)>, LeftOut)> {
    let mut left_out = LeftOut {
        names: Vec::new(),
        why: "as they may hold secrets; to copy one, name it",
    };
    let top = source.metadata()?;
    if !top.is_file() && !top.is_dir() {
        return Err(io::Error::other("it is neither a file nor a directory"));
    }
    let mut entries = vec![(source.to_owned(), top)];
    let mut next = 0;
    while let Some((dir, found)) = entries.get(next).cloned() {
        next += 1;
        if !found.is_dir() {
            continue;
        }
        for entry in dir.read_dir()? {
            let entry = entry?;
            let (path, found) = (entry.path(), entry.metadata()?);
            if entry.file_name() == ".git" || (found.is_file() && is_likely_secret(&path)) {
                left_out.names.push(
                    path.strip_prefix(source)
                        .unwrap_or(&path)
                        .display()
                        .to_string(),
                );
            } else if found.is_dir() || found.is_file() || found.is_symlink() {
                entries.push((path, found));
            }
        }
        if entries.len() > MAX_FILES {
            return Err(io::Error::other("it has more than 500,000 files"));
        }
    }
    Ok((entries, left_out))
}

fn put(path: &Path, found: &Metadata, to: &Path, guest: &mut impl Write) -> io::Result<()> {
    let request = |kind, size| FileRequest::Put {
        path: bytes_of(to),
        kind,
        size,
        modified: u64::try_from(found.mtime())
            .unwrap_or(0)
            .saturating_mul(1_000_000_000),
    };
    if found.is_symlink() {
        let target = bytes_of(&fs::read_link(path)?);
        request(FileKind::Link, target.len() as u64).write_to(guest)?;
        return guest.write_all(&target);
    }
    let file = File::open(path)?;
    let kind = if found.mode() & 0o100 == 0 {
        FileKind::File
    } else {
        FileKind::Executable
    };
    request(kind, found.len()).write_to(guest)?;
    let buffer = BUFFER.min(found.len() as usize + 1);
    if io::copy(
        &mut BufReader::with_capacity(buffer, file.take(found.len())),
        guest,
    )? != found.len()
    {
        return Err(io::Error::other("it changed while it was being copied"));
    }
    Ok(())
}
