//! Puts files into a build, where a Dockerfile's `COPY` would.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::context::{BuildContext, Match, SourceGlob, patterns};
use crate::wire::bundle::{self, MAX_REPLY, Member};
use crate::wire::codec::Codec;
use crate::wire::files::{FileKind, FileReply, FileRequest};
use crate::workspace::await_stamps;

pub enum Origin {
    Context(Arc<BuildContext>),
    /// Its names start at that image's root.
    Image(File),
    Text(String),
}

fn is_directory(path: &str, guest: &mut (impl Read + Write)) -> io::Result<bool> {
    FileRequest::Look {
        path: format!("{path}/").into(),
    }
    .write_to(guest)?;
    Ok(FileReply::read_from(guest, MAX_REPLY)? == FileReply::Directory)
}

/// Returns whether it is new.
pub fn make_directory(dir: &str, guest: &mut (impl Read + Write)) -> io::Result<bool> {
    let is_new = !is_directory(dir, guest)?;
    FileRequest::MakeDirectory { path: dir.into() }.write_to(guest)?;
    await_stamps(&mut BufReader::new(guest), 0)?;
    Ok(is_new)
}

fn put(
    member: &Member,
    content: &mut dyn Read,
    path: &Path,
    guest: &mut impl Write,
) -> io::Result<()> {
    let request = FileRequest::Put {
        path: path.as_os_str().as_bytes().into(),
        kind: member.kind,
        size: member.size,
        modified: member.modified.saturating_mul(1_000_000_000),
    };
    request.write_to(guest)?;
    io::copy(content, guest).map(drop)
}

/// Sends each file of `bundle` to where `place_for` says, if anywhere. Returns how many that were.
fn send(
    bundle: &File,
    guest: &mut (impl Read + Write),
    mut place_for: impl FnMut(&Path) -> Option<PathBuf>,
) -> io::Result<usize> {
    let mut out = BufWriter::new(&mut *guest);
    let mut count = 0;
    bundle::each(bundle, |member, content| {
        let Some(path) = place_for(Path::new(OsStr::from_bytes(&member.name))) else {
            return Ok(());
        };
        count += 1;
        put(member, content, &path, &mut out)
    })?;
    out.into_inner()?;
    await_stamps(&mut BufReader::new(guest), count).map(|_| count)
}

pub fn copy_matching(
    context: &BuildContext,
    globs: &[String],
    dir: &str,
    guest: &mut (impl Read + Write),
) -> io::Result<()> {
    let wanted = patterns(globs)?;
    match send(&context.files, guest, |path| {
        wanted
            .matched_path_or_any_parents(path, false)
            .is_ignore()
            .then(|| Path::new(dir).join(path))
    })? {
        0 => Err(io::Error::other("no file of the workspace matches")),
        _ => Ok(()),
    }
}

/// Returns the tops of what it made, for `--chown` and `--chmod`.
pub fn copy(
    origin: &Origin,
    sources: &[String],
    destination: &str,
    guest: &mut (impl Read + Write),
) -> io::Result<Vec<String>> {
    let existed = is_directory(destination, guest)?;
    let into_directory =
        existed || destination.ends_with('/') || destination.ends_with("/.") || sources.len() > 1;
    let top = Path::new(destination);
    let bundle = match origin {
        Origin::Context(context) => &context.files,
        Origin::Image(bundle) => bundle,
        Origin::Text(_) if existed => {
            return Err(io::Error::other(format!("{destination} is a directory")));
        }
        Origin::Text(text) => {
            put(
                &Member::undated(b"", FileKind::File, text.len() as u64),
                &mut text.as_bytes(),
                top,
                guest,
            )?;
            return await_stamps(&mut BufReader::new(guest), 1).map(|_| vec![destination.into()]);
        }
    };
    let mut made = BTreeSet::new();
    for source in sources {
        let glob = SourceGlob::new(source)?;
        let count = send(bundle, guest, |path| {
            let name = match origin {
                Origin::Context(context) => context.name_of(path)?,
                _ => path,
            };
            let inner = match glob.matches(name)? {
                Match::Beneath(inner) => inner,
                Match::Itself if into_directory => Path::new(name.file_name()?),
                Match::Itself => Path::new(""),
            };
            let kept = if existed { 1 } else { 0 };
            made.insert(
                top.iter()
                    .chain(inner.iter().take(kept))
                    .collect::<PathBuf>(),
            );
            Some(top.iter().chain(inner).collect())
        })?;
        if count == 0 && !source.contains(['*', '?', '[']) {
            let why = "a build sees only what a turn would be sent, less what .dockerignore lists";
            return Err(io::Error::other(format!("`{source}` was not found; {why}")));
        }
    }
    Ok(made
        .iter()
        .map(|path| path.to_string_lossy().into())
        .collect())
}
