//! Git's conversion of CRLF on the way into a commit. Git itself does it in full only for a file on disk.

use std::fs::File;
use std::io;
use std::path::Path;

use crate::wire::files::FileKind;
use crate::workspace::changes::Side;
use crate::workspace::git::{git, output};
use crate::workspace::path::RelPath;
use crate::workspace::settings::Settings;

const MAX_TEXT: u64 = 64 << 20;

/// `None` if the content is committed as it is.
pub(super) fn as_committed(
    root: &Path,
    settings: &Settings,
    path: &RelPath,
    side: &Side,
    content: &File,
) -> io::Result<Option<Vec<u8>>> {
    if side.kind == FileKind::Link || side.content.size > MAX_TEXT {
        return Ok(None);
    }
    let bytes = side.content.read(content)?;
    if memchr::memmem::find(&bytes, b"\r\n").is_none()
        || bytes.contains(&0)
        || !is_normalised(root, settings, path)?
    {
        return Ok(None);
    }
    let is_kept =
        |(place, byte): &(usize, &u8)| **byte != b'\r' || bytes.get(place + 1) != Some(&b'\n');
    Ok(Some(
        bytes
            .iter()
            .enumerate()
            .filter(is_kept)
            .map(|(_, byte)| *byte)
            .collect(),
    ))
}

fn is_normalised(root: &Path, settings: &Settings, path: &RelPath) -> io::Result<bool> {
    let attributes = output(
        git(root)
            .args(["check-attr", "-z", "text", "eol", "--"])
            .arg(path.as_path()),
    )?;
    let values: Vec<_> = attributes
        .split(|byte| *byte == 0)
        .skip(2)
        .step_by(3)
        .collect();
    let is_automatic = match values[..] {
        [b"set", _] | [b"unspecified", b"lf" | b"crlf"] => return Ok(true),
        [b"unspecified", _] => settings.autocrlf() != "false",
        [text, _] => text == b"auto",
        _ => false,
    };
    // Git leaves a file alone that was committed with CRLF.
    let indexed = output(
        git(root)
            .args(["--literal-pathspecs", "ls-files", "--eol", "--"])
            .arg(path.as_path()),
    )?;
    Ok(is_automatic && !indexed.starts_with(b"i/crlf") && !indexed.starts_with(b"i/mixed"))
}
