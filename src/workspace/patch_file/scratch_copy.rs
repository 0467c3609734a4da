//! A copy of the files that a patch names, to which it is applied.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufReader, Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use cap_std::fs::{OpenOptions, OpenOptionsExt};

use super::pieces::{Binary, Piece, by_file};
use crate::wire::files::FileKind;
use crate::workspace::binary_patch::read_literal;
use crate::workspace::blob::{algorithm_of, blob_id};
use crate::workspace::changes::Span;
use crate::workspace::git::{git, output};
use crate::workspace::path::RelPath;
use crate::workspace::tree::{Entry, Tree, entry_in};

const MAX_HEADER: u64 = 1 << 20;
/// The most that a turn's changes hold.
const MAX_BINARY: u64 = 2 << 30;
/// Git is run for each file of a piece that doesn't apply as a whole, up to this many.
const MAX_TRIED_SINGLY: usize = 10_000;

pub struct ScratchCopy<'a> {
    pub tree: Tree,
    scratch: &'a Path,
    patch: &'a File,
    /// Whether some file had the patch's result beforehand.
    pub found_applied: Cell<bool>,
}

impl<'a> ScratchCopy<'a> {
    pub fn new(scratch: &'a Path, patch: &'a File) -> io::Result<Self> {
        fs::create_dir(scratch.join("copy"))?;
        Ok(Self {
            tree: Tree::open(&scratch.join("copy"))?,
            scratch,
            patch,
            found_applied: Cell::new(false),
        })
    }

    pub fn add_file(
        &self,
        path: &RelPath,
        kind: FileKind,
        mut content: impl Read,
    ) -> io::Result<()> {
        let parent = self.tree.make_parent_of(path)?;
        if kind == FileKind::Link {
            let mut target = Vec::new();
            content.read_to_end(&mut target)?;
            return parent.symlink_contents(OsStr::from_bytes(&target), path.name());
        }
        let mode = if kind == FileKind::File { 0o644 } else { 0o755 };
        let mut file = parent.open_with(
            path.name(),
            OpenOptions::new().write(true).create_new(true).mode(mode),
        )?;
        io::copy(&mut content, &mut file).map(drop)
    }

    pub fn paths_in(&self, piece: &Piece) -> io::Result<BTreeSet<RelPath>> {
        let mut paths = BTreeSet::new();
        // In reverse, it gives the old names of renamed files.
        for options in [&["--numstat", "-z"][..], &["--numstat", "-z", "--reverse"]] {
            for row in self.git_apply(piece, options)?.split(|byte| *byte == 0) {
                let Some(name) = row.splitn(3, |byte| *byte == b'\t').nth(2) else {
                    continue;
                };
                let Some(path) = RelPath::new(name) else {
                    let name = String::from_utf8_lossy(name);
                    return Err(io::Error::other(format!(
                        "`{name}` is outside the directory, or in .git"
                    )));
                };
                paths.insert(path);
            }
        }
        Ok(paths)
    }

    pub fn apply(&self, piece: &Piece) -> io::Result<()> {
        let binary = match piece {
            Piece::Binary(binary) => binary,
            Piece::Sections(spans) => {
                if self.git_apply(piece, &[]).is_err() {
                    self.undo_applied(spans)?;
                    self.git_apply(piece, &[])?;
                    self.found_applied.set(true);
                }
                return Ok(());
            }
        };
        let paths = Vec::from_iter(self.paths_in(piece)?);
        let [path] = paths.as_slice() else {
            return Err(io::Error::other("a binary change has two names"));
        };
        self.apply_binary(binary, path)
            .map_err(|error| io::Error::other(format!("{path}: {error}")))
    }

    /// Puts back the files that already have the patch's result, so that it leaves them as the user has them.
    fn undo_applied(&self, spans: &[Span]) -> io::Result<()> {
        for file in by_file(spans, self.patch)?.iter().take(MAX_TRIED_SINGLY) {
            if self.git_apply(file, &["--check"]).is_err() {
                // If this fails too, applying the piece says what is wrong with the file.
                let _ = self.git_apply(file, &["--reverse"]);
            }
        }
        Ok(())
    }

    /// Of a large binary file, git gets only the header, which is enough for its name.
    fn git_apply(&self, piece: &Piece, options: &[&str]) -> io::Result<Vec<u8>> {
        let mut input = tempfile::tempfile_in(self.scratch)?;
        match piece {
            Piece::Sections(spans) => {
                for span in spans {
                    io::copy(&mut span.reader(self.patch), &mut input)?;
                }
            }
            Piece::Binary(binary) => {
                io::copy(&mut binary.header.reader(self.patch), &mut input)?;
                input.write_all(b"Binary files a and b differ\n")?;
            }
        }
        input.rewind()?;
        let mut command = git(&self.scratch.join("copy"));
        command.env("GIT_CEILING_DIRECTORIES", self.scratch);
        command
            .env("GIT_CONFIG_GLOBAL", "/dev/null")
            .env("GIT_CONFIG_NOSYSTEM", "1");
        output(
            command
                .args(["apply", "--whitespace=nowarn"])
                .args(options)
                .stdin(input),
        )
    }

    /// Checks the hashes of both sides, as git would.
    fn apply_binary(&self, binary: &Binary, path: &RelPath) -> io::Result<()> {
        if binary.size > MAX_BINARY {
            return Err(io::Error::other("it is larger than 2 GiB"));
        }
        let mut header = Vec::new();
        binary
            .header
            .reader(self.patch)
            .take(MAX_HEADER)
            .read_to_end(&mut header)?;
        let header = String::from_utf8_lossy(&header);
        let field = |start: &str| {
            header
                .lines()
                .rev()
                .find_map(|line| line.strip_prefix(start)?.split(' ').next())
        };
        let ids = field("index ").and_then(|ids| ids.split_once(".."));
        let (old_id, new_id) = ids.ok_or_else(|| io::Error::other("its change has no hashes"))?;

        let (old_kind, found_id) = self.identity_of(path, old_id)?;
        if found_id != old_id && found_id == new_id {
            self.found_applied.set(true);
            return Ok(());
        }
        if found_id != old_id {
            return Err(io::Error::other(
                "it is not the file that the patch was made for",
            ));
        }
        let kind = match field("new file mode ").or(field("new mode ")) {
            Some("100644") => FileKind::File,
            Some("100755") => FileKind::Executable,
            None if old_kind != FileKind::Link => old_kind,
            _ => return Err(io::Error::other("it is not a plain file")),
        };
        if old_id.bytes().any(|digit| digit != b'0') {
            self.tree.make_parent_of(path)?.remove_file(path.name())?;
        }
        if field("deleted file mode ").is_some() {
            for dir in path.ancestors() {
                // As git does. This fails for a directory that isn't empty.
                let _ = self.tree.root.remove_dir(dir.as_path());
            }
            return Ok(());
        }
        self.add_file(
            path,
            kind,
            read_literal(BufReader::new(binary.data.reader(self.patch))).take(binary.size),
        )?;
        if self.identity_of(path, new_id)?.1 != new_id {
            return Err(io::Error::other("its binary data is damaged"));
        }
        Ok(())
    }

    /// The file's kind, and its id in the form of `model`. That of a missing file is all zeros.
    fn identity_of(&self, path: &RelPath, model: &str) -> io::Result<(FileKind, String)> {
        match entry_in(&self.tree.make_parent_of(path)?, path.name())? {
            Entry::File(file) => Ok((
                file.kind,
                blob_id(algorithm_of(model), file.metadata.len(), file.content)?,
            )),
            _ => Ok((FileKind::File, "0".repeat(model.len()))),
        }
    }
}
