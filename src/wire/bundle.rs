//! Bundles: trees of files as plain tar, on their way into a turn or out of one.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, ErrorKind, Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};

use tar::{EntryType, Header};

use crate::text;
use crate::wire::codec::{Codec, malformed};
use crate::wire::files::{FileKind, FileReply, FileRequest};

pub const MAX_FILES: u64 = 500_000;
pub const MAX_REPLY: u64 = 16 << 10;
pub const MAX_LINK_TARGET: u64 = 4095;
/// 2020-01-01. A zip file, and so a wheel, can't hold a time before 1980.
const FIXED_TIME: u64 = 1_577_836_800;
const BUFFER: usize = 64 << 10;

/// What to bring out of a turn. If nothing is there, the bundle is empty.
pub struct Collection {
    /// An absolute path in the container.
    from: String,
    /// The names beneath it to take, if not all; and the beginnings of names to leave.
    pub only: Vec<Vec<u8>>,
    pub except: Vec<Vec<u8>>,
    pub keeps_times: bool,
    pub into: File,
    max_bytes: u64,
}

impl Collection {
    pub fn new(from: String, into: File, max_bytes: u64) -> Self {
        Self {
            from,
            only: Vec::new(),
            except: Vec::new(),
            keeps_times: false,
            into,
            max_bytes,
        }
    }

    pub fn collect(&self, guest: impl Read + Write) -> io::Result<()> {
        collect(self, guest)
    }
}

pub struct Member {
    pub name: Vec<u8>,
    pub kind: FileKind,
    /// A link's content is its target.
    pub size: u64,
    /// In seconds.
    pub modified: u64,
}

impl Member {
    pub fn undated(name: &[u8], kind: FileKind, size: u64) -> Self {
        Self {
            name: name.into(),
            kind,
            size,
            modified: FIXED_TIME,
        }
    }
}

/// The same files, added in the same order, give the same bytes.
pub struct Writer(tar::Builder<BufWriter<File>>);

impl Writer {
    pub fn new(file: File) -> Self {
        Self(tar::Builder::new(BufWriter::with_capacity(BUFFER, file)))
    }

    pub fn add_bytes(&mut self, name: &str, is_executable: bool, content: &[u8]) -> io::Result<()> {
        let kind = if is_executable {
            FileKind::Executable
        } else {
            FileKind::File
        };
        self.add(
            &Member::undated(name.as_bytes(), kind, content.len() as u64),
            content,
        )
    }

    pub fn add(&mut self, member: &Member, content: impl Read) -> io::Result<()> {
        let name = OsStr::from_bytes(&member.name);
        let kind = member.kind;
        let size = member.size;
        let mut header = Header::new_gnu();
        let mut content = content.take(size);
        header.set_mode(if kind == FileKind::File { 0o644 } else { 0o755 });
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(member.modified);
        header.set_size(if kind == FileKind::Link { 0 } else { size });
        if kind == FileKind::Link {
            let mut target = Vec::new();
            content.read_to_end(&mut target)?;
            header.set_entry_type(EntryType::Symlink);
            self.0
                .append_link(&mut header, name, OsStr::from_bytes(&target))?;
        } else {
            header.set_entry_type(EntryType::Regular);
            self.0.append_data(&mut header, name, &mut content)?;
        }
        if content.limit() == 0 {
            Ok(())
        } else {
            Err(io::ErrorKind::UnexpectedEof.into())
        }
    }

    pub fn finish(self) -> io::Result<File> {
        self.0.into_inner()?.into_inner().map_err(io::Error::from)
    }
}

pub fn each(
    mut bundle: &File,
    mut visit: impl FnMut(&Member, &mut dyn Read) -> io::Result<()>,
) -> io::Result<()> {
    bundle.rewind()?;
    for entry in tar::Archive::new(BufReader::with_capacity(BUFFER, bundle)).entries()? {
        let mut entry = entry?;
        let kind = if entry.header().mode()? & 0o100 == 0 {
            FileKind::File
        } else {
            FileKind::Executable
        };
        let member = Member {
            name: entry.path_bytes().into(),
            kind,
            size: entry.size(),
            modified: entry.header().mtime()?,
        };
        match entry.link_name_bytes().map(|target| target.into_owned()) {
            Some(target) => visit(
                &Member {
                    kind: FileKind::Link,
                    size: target.len() as u64,
                    ..member
                },
                &mut target.as_slice(),
            )?,
            None => visit(&member, &mut entry)?,
        }
    }
    Ok(())
}

/// Without reading their content.
pub fn names(mut bundle: &File) -> io::Result<Vec<Vec<u8>>> {
    bundle.rewind()?;
    let mut archive = tar::Archive::new(bundle);
    archive
        .entries_with_seek()?
        .map(|entry| Ok(entry?.path_bytes().into()))
        .collect()
}

fn collect(collection: &Collection, guest: impl Read + Write) -> io::Result<()> {
    let export = Export {
        from: collection.from.as_bytes(),
        only: &collection.only,
        except: &collection.except,
        keeps_times: collection.keeps_times,
        max_bytes: collection.max_bytes,
    };
    let mut out = Writer::new(collection.into.try_clone()?);
    // The rest is still read then, so that the stream can serve the next request.
    let mut full_disk = None;
    receive(&export, guest, |member, content| {
        if full_disk.is_some() {
            return Ok(());
        }
        match out.add(member, content) {
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::StorageFull | ErrorKind::QuotaExceeded
                ) =>
            {
                full_disk = Some(error);
                Ok(())
            }
            added => added,
        }
    })?;
    full_disk.map_or_else(|| out.finish().map(drop), Err)
}

/// `Collection` describes the fields.
pub struct Export<'a> {
    pub from: &'a [u8],
    pub only: &'a [Vec<u8>],
    pub except: &'a [Vec<u8>],
    pub keeps_times: bool,
    pub max_bytes: u64,
}

/// Every name is relative and plain, none is given twice, and none lies beneath a link or a file.
pub fn receive(
    export: &Export<'_>,
    guest: impl Read + Write,
    mut visit: impl FnMut(&Member, &mut dyn BufRead) -> io::Result<()>,
) -> io::Result<()> {
    let mut guest = BufReader::with_capacity(BUFFER, guest);
    FileRequest::Export {
        path: export.from.into(),
        only: export.only.into(),
        except: export.except.into(),
    }
    .write_to(guest.get_mut())?;
    let mut bytes = 0u64;
    // Hashes, so that long names can't fill the memory.
    let hasher = std::hash::RandomState::new();
    let mut files = HashSet::new();
    let mut dirs = HashSet::new();
    let hash = |path: &Path| std::hash::BuildHasher::hash_one(&hasher, path);
    loop {
        let member = match FileReply::read_from(&mut guest, MAX_REPLY)? {
            FileReply::Entry {
                path,
                kind,
                size,
                stamp,
            } if export.keeps_times => Member {
                name: path,
                kind,
                size,
                modified: stamp,
            },
            FileReply::Entry {
                path, kind, size, ..
            } => Member::undated(&path, kind, size),
            FileReply::Done => return Ok(()),
            FileReply::Failed { reason } => return Err(io::Error::other(reason)),
            _ => return Err(malformed("a reply out of turn")),
        };
        let Member {
            ref name,
            kind,
            size,
            ..
        } = member;
        let is_plain = !name.contains(&0)
            && name
                .split(|byte| *byte == b'/')
                .all(|part| !matches!(part, b"" | b"." | b".."));
        let name = Path::new(OsStr::from_bytes(name));
        let is_asked_for = export.only.is_empty()
            || export
                .only
                .iter()
                .any(|asked| name.starts_with(OsStr::from_bytes(asked)));
        let is_new = !dirs.contains(&hash(name))
            && name.ancestors().all(|path| !files.contains(&hash(path)));
        if !is_plain
            || !is_asked_for
            || !is_new
            || (kind == FileKind::Link && !(1..=MAX_LINK_TARGET).contains(&size))
        {
            return Err(malformed("a file that can't be in a tree"));
        }
        files.insert(hash(name));
        dirs.extend(name.ancestors().skip(1).map(hash));
        bytes = bytes.saturating_add(size);
        if bytes > export.max_bytes || (files.len() + dirs.len()) as u64 > MAX_FILES {
            let limit = text::size(export.max_bytes);
            return Err(io::Error::other(format!(
                "it has more than 500,000 files and directories, or more than {limit}"
            )));
        }
        let mut content = (&mut guest).take(size);
        visit(&member, &mut content)?;
        io::copy(&mut content, &mut io::sink())?;
    }
}

/// Whether the link at `name` leads to a place inside its tree, going up before it goes down.
pub fn link_stays_inside(name: &[u8], target: &[u8]) -> bool {
    let parts: Vec<_> = Path::new(OsStr::from_bytes(target))
        .components()
        .filter(|part| *part != Component::CurDir)
        .collect();
    let up = parts
        .iter()
        .take_while(|part| **part == Component::ParentDir)
        .count();
    up <= name.iter().filter(|byte| **byte == b'/').count()
        && parts[up..]
            .iter()
            .all(|part| matches!(part, Component::Normal(_)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn collected(names: &[(&str, FileKind)]) -> io::Result<()> {
        let (ours, mut theirs) = std::os::unix::net::UnixStream::pair()?;
        for (name, kind) in names {
            FileReply::Entry {
                path: name.as_bytes().into(),
                kind: *kind,
                size: 1,
                stamp: 0,
            }
            .write_to(&mut theirs)?;
            theirs.write_all(b"x")?;
        }
        FileReply::Done.write_to(&mut theirs)?;
        collect(
            &Collection::new("/x".into(), tempfile::tempfile()?, 2),
            ours,
        )
    }

    #[test]
    fn a_guest_cannot_hand_over_a_tree_that_writes_outside_itself() {
        use FileKind::{File, Link};
        assert!(collected(&[("a/b", File), ("a/c", Link)]).is_ok());
        for bad in [
            &[("../a", File)][..],
            &[("/a", File)],
            &[("a", Link), ("a/b", File)],
            &[("a/b", File), ("a", Link)],
        ] {
            assert!(collected(bad).is_err(), "{bad:?}");
        }
        assert!(collected(&[("a", File), ("b", File), ("c", File)]).is_err());
        assert!(link_stays_inside(b"bin/x", b"../lib/x"));
        assert!(
            ![&b"../../x"[..], b"/etc/passwd", b"up/../../x"]
                .iter()
                .any(|target| link_stays_inside(b"bin/x", target))
        );
    }
}
