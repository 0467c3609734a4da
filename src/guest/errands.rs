//! Reads, writes and lists files as any command could. `wire/errand.rs` describes the output.

use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use crate::wire::codec::Codec;
use crate::wire::errand::Finding;
use crate::wire::message::HOME;
use crate::{pod, watcher};

const EEXIST: i32 = 17;
const ENOTDIR: i32 = 20;
const EISDIR: i32 = 21;
const EINVAL: i32 = 22;

pub fn run(words: &[&str]) -> ExitCode {
    let Err(error) = carry_out(words) else {
        return ExitCode::SUCCESS;
    };
    eprint!("{error}");
    ExitCode::from(error.raw_os_error().unwrap_or(EINVAL) as u8)
}

fn carry_out(words: &[&str]) -> io::Result<()> {
    let [input, output] = pod::standard_streams()?;
    let mut out = BufWriter::new(output);
    match *words {
        ["read", path] => read(&whole(path)?, &mut out)?,
        ["write", path] => write(&whole(path)?, input, &mut out)?,
        ["look", path] => look(&whole(path)?, &mut out)?,
        ["list", path, depth] => list(&whole(path)?, depth.parse().unwrap_or(1), &mut out)?,
        ["make-directory", path] => make_directory(&whole(path)?, &mut out)?,
        ["rename", from, to] => rename(&whole(from)?, &whole(to)?, &mut out)?,
        ["remove", path] => remove(&whole(path)?)?,
        ["watch", path, reach] => watcher::watch(&whole(path)?, reach == "deep", &mut out)?,
        _ => return Err(ErrorKind::InvalidInput.into()),
    }
    out.flush()
}

fn whole(path: &str) -> io::Result<PathBuf> {
    match path.strip_prefix('~') {
        Some(rest) if rest.is_empty() || rest.starts_with('/') => {
            Ok(format!("{HOME}{rest}").into())
        }
        _ if path.is_empty() => std::env::current_dir(),
        _ => std::path::absolute(path),
    }
}

pub fn report(finding: &Finding, out: &mut impl Write) -> io::Result<()> {
    finding.to_bytes().write_to(out)
}

fn entry(path: &Path, metadata: &Metadata) -> Finding {
    let modified = i128::from(metadata.mtime()) * 1_000_000_000 + i128::from(metadata.mtime_nsec());
    Finding::Entry {
        path: path.as_os_str().as_bytes().to_vec(),
        mode: metadata.mode(),
        size: metadata.len(),
        modified: modified.try_into().unwrap_or(0),
        user: metadata.uid(),
        group: metadata.gid(),
        target: fs::read_link(path)
            .ok()
            .map(|target| target.into_os_string().into_vec()),
        is_directory: path.is_dir(),
    }
}

fn look(path: &Path, out: &mut impl Write) -> io::Result<()> {
    report(&entry(path, &path.symlink_metadata()?), out)
}

/// The content follows the entry.
fn read(path: &Path, out: &mut impl Write) -> io::Result<()> {
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    if metadata.is_dir() {
        return Err(io::Error::from_raw_os_error(EISDIR));
    }
    report(&entry(path, &metadata), out)?;
    pod::pass_on(file, out)
}

fn write(path: &Path, content: impl Read, out: &mut impl Write) -> io::Result<()> {
    make_parents(path)?;
    let mut file = File::create(path)?;
    pod::pass_on(content, &mut file)?;
    report(&entry(path, &file.metadata()?), out)
}

fn make_parents(path: &Path) -> io::Result<()> {
    match path.parent().map(fs::create_dir_all) {
        Some(Err(error)) if error.kind() == ErrorKind::AlreadyExists => {
            Err(io::Error::from_raw_os_error(ENOTDIR))
        }
        Some(made) => made,
        None => Ok(()),
    }
}

/// It follows no link beneath `dir`, and passes over what it can't enter there.
fn list(dir: &Path, depth: u32, out: &mut impl Write) -> io::Result<()> {
    let mut paths = Vec::new();
    for found in fs::read_dir(dir)? {
        paths.push(found?.path());
    }
    paths.sort();
    for path in paths {
        let Ok(metadata) = path.symlink_metadata() else {
            continue;
        };
        report(&entry(&path, &metadata), out)?;
        if metadata.is_dir() && depth > 1 && fs::read_dir(&path).is_ok() {
            list(&path, depth - 1, out)?;
        }
    }
    Ok(())
}

fn make_directory(path: &Path, out: &mut impl Write) -> io::Result<()> {
    if path.is_dir() {
        return Err(io::Error::from_raw_os_error(EEXIST));
    }
    make_parents(&path.join("_"))?;
    look(path, out)
}

fn rename(from: &Path, to: &Path, out: &mut impl Write) -> io::Result<()> {
    let metadata = from.symlink_metadata()?;
    make_parents(to)?;
    match fs::rename(from, to) {
        // Each writable directory is a mount of its own.
        Err(error) if error.kind() == ErrorKind::CrossesDevices => {
            copy_tree(from, &metadata, to)?;
            remove(from)?;
        }
        renamed => renamed?,
    }
    look(to, out)
}

fn copy_tree(from: &Path, metadata: &Metadata, to: &Path) -> io::Result<()> {
    if metadata.is_symlink() {
        return std::os::unix::fs::symlink(fs::read_link(from)?, to);
    }
    if !metadata.is_dir() {
        return fs::copy(from, to).map(drop);
    }
    fs::create_dir(to)?;
    for found in fs::read_dir(from)? {
        let found = found?;
        copy_tree(
            &found.path(),
            &found.metadata()?,
            &to.join(found.file_name()),
        )?;
    }
    fs::set_permissions(to, metadata.permissions())
}

/// What isn't there needs no removing.
fn remove(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(metadata) if metadata.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error),
    }
}
