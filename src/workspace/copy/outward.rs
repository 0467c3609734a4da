//! From a turn into the user's files. The names are the agent's.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufRead, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use super::{LeftOut, look, look_for_directory};
use crate::error::{Code, Context, Error, Result};
use crate::wire::bundle::{self, Export, Member, link_stays_inside};
use crate::wire::files::{FileKind, FileReply};
use crate::workspace::path::RelPath;
use crate::workspace::transfer::sensitive_among;

/// What has been written beside the destination, and is not yet in its place.
struct Received {
    top: PathBuf,
    names: Vec<Vec<u8>>,
    /// They are made last, so that nothing is written through one.
    links: Vec<(PathBuf, Vec<u8>)>,
    left_out: LeftOut,
}

/// As `cp -r` would, except that no directory is merged into one that has files. No sensitive file is written in
/// `guarded`.
pub fn copy_out(
    source: &Path,
    destination: &Path,
    guarded: Option<&Path>,
    max_bytes: u64,
    guest: &mut (impl Read + Write),
) -> Result<LeftOut> {
    let step = || format!("cannot copy {} out", source.display());
    let refuse =
        |why: &str, fix: &str| Error::new(Code::CopyFailed, format!("{}: {why}", step())).fix(fix);
    let inside = source.as_os_str().as_bytes();
    let is_directory =
        look_for_directory(inside, guest).context(Code::CopyFailed, step)? == FileReply::Directory;
    match look(inside, guest).context(Code::CopyFailed, step)? {
        _ if is_directory => {}
        FileReply::Entry {
            kind: FileKind::Link,
            ..
        } => return Err(refuse("it is a link", "name the file that it leads to")),
        FileReply::Entry { .. } => {}
        _ => {
            return Err(refuse(
                "the turn has no such file or directory",
                "check the path; a relative one starts in the workspace",
            ));
        }
    }
    let mut destination = destination.to_owned();
    if let Some(name) = source.file_name()
        && (destination.is_dir() || destination.as_os_str().as_bytes().ends_with(b"/"))
    {
        destination.push(name);
    }
    let is_taken = match destination.read_dir() {
        Ok(mut entries) => !is_directory || entries.next().is_some(),
        Err(_) => is_directory && destination.symlink_metadata().is_ok(),
    };
    if is_taken {
        return Err(refuse(
            &format!("`{}` is there already", destination.display()),
            "remove it, or choose another place",
        ));
    }

    let destination = std::path::absolute(destination).context(Code::CopyFailed, step)?;
    let parent = destination.parent().unwrap_or(&destination);
    fs::create_dir_all(parent).context(Code::CopyFailed, step)?;
    let scratch = tempfile::Builder::new()
        .prefix(".agentnode-part-")
        .tempdir_in(parent)
        .context(Code::CopyFailed, step)?;
    let received = receive(source, is_directory, scratch.path(), max_bytes, guest)
        .context(Code::CopyFailed, step)?;
    if let Some(workspace) = guarded
        && let Some(path) = sensitive_among(&received.names, &destination, workspace)
            .context(Code::CopyFailed, step)?
            .first()
    {
        let cause = format!(
            "{}: your machine would run or obey `{path}` by itself",
            step()
        );
        return Err(Error::new(Code::ApplySensitive, cause)
            .fix("copy it outside the workspace, or add `--apply-sensitive`"));
    }
    fs::rename(&received.top, &destination).context(Code::CopyFailed, step)?;
    Ok(received.left_out)
}

fn receive(
    source: &Path,
    is_directory: bool,
    scratch: &Path,
    max_bytes: u64,
    guest: impl Read + Write,
) -> io::Result<Received> {
    let mut received = Received {
        top: scratch.join("copy"),
        names: Vec::new(),
        links: Vec::new(),
        left_out: LeftOut {
            names: Vec::new(),
            why: "as they are git's own, links that lead outside, or have names that aren't safe",
        },
    };
    let (from, only) = match source.parent().zip(source.file_name()) {
        Some((dir, name)) if !is_directory => (dir, vec![name.as_bytes().to_vec()]),
        _ => (source, Vec::new()),
    };
    if is_directory {
        fs::create_dir(&received.top)?;
    }
    let export = Export {
        from: from.as_os_str().as_bytes(),
        only: &only,
        except: &[],
        keeps_times: true,
        max_bytes,
    };
    bundle::receive(&export, guest, |member, content| {
        if is_directory {
            received.add(member, content)
        } else if member.kind == FileKind::Link || !only.contains(&member.name) {
            Err(io::Error::other("it changed while it was being copied"))
        } else {
            received.names.push(b"copy".into());
            write_file(&received.top, member, content)
        }
    })?;
    for (path, target) in &received.links {
        symlink(OsStr::from_bytes(target), path)?;
    }
    Ok(received)
}

impl Received {
    fn add(&mut self, member: &Member, content: &mut dyn BufRead) -> io::Result<()> {
        let mut target = Vec::new();
        if member.kind == FileKind::Link {
            content.read_to_end(&mut target)?;
        }
        let Some(name) = RelPath::new(member.name.as_slice())
            .filter(|_| link_stays_inside(&member.name, &target))
        else {
            self.left_out.names.push(
                String::from_utf8_lossy(&member.name)
                    .chars()
                    .take(120)
                    .collect(),
            );
            return Ok(());
        };
        self.names.push([b"copy/", name.as_bytes()].concat());
        let path = self.top.join(name.as_path());
        fs::create_dir_all(path.parent().unwrap_or(&self.top))?;
        if member.kind == FileKind::Link {
            self.links.push((path, target));
            return Ok(());
        }
        write_file(&path, member, content)
    }
}

fn write_file(path: &Path, member: &Member, content: &mut dyn BufRead) -> io::Result<()> {
    let mode = if member.kind == FileKind::Executable {
        0o777
    } else {
        0o666
    };
    let mut file = File::options()
        .write(true)
        .create_new(true)
        .mode(mode)
        .open(path)?;
    let mut left = member.size;
    while left > 0 {
        let chunk = content.fill_buf()?;
        let count = chunk.len();
        if count == 0 {
            return Err(io::Error::other(
                "it changed while it was being copied, or the turn ended",
            ));
        }
        file.write_all(chunk)?;
        content.consume(count);
        left -= count as u64;
    }
    match UNIX_EPOCH.checked_add(Duration::from_secs(member.modified)) {
        Some(modified) => file.set_modified(modified),
        None => Ok(()),
    }
}
