//! Reads a patch into changes, so that it is applied as a turn's are. Git applies it to a scratch copy.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufRead, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::Path;

use super::changes::{Change, Collector, Pending, Side};
use super::git::{git, output};
use super::path::RelPath;
use super::tree::{Entry, Parent, Tree, entry_in};
use crate::error::{Code, Context, Result};
use crate::policy::Name;
use crate::state::files::sha256_of;
use crate::wire::files::FileKind;

const MAX_PATCH: u64 = 1 << 30;

/// The changes last as long as `scratch`. `None` if the patch is empty.
pub fn read_patch(patch: &Path, root: &Path, scratch: &Path) -> Result<Option<Pending>> {
    let made = try_read(patch, root, scratch)
        .context(Code::ApplyConflict, || format!("nothing of `{}` was applied", patch.display()))
        .map_err(|error| {
            error.fix(if was_saved_with_crlf(patch) {
                "its line endings were changed to CRLF; use it as it was written"
            } else {
                "apply it in the directory that it was made from, as that was then"
            })
        })?;
    if made { Pending::at(scratch.join("changes"), &patch_name(patch)) } else { Ok(None) }
}

fn was_saved_with_crlf(patch: &Path) -> bool {
    let mut first = Vec::new();
    let _ = File::open(patch).and_then(|file| io::BufReader::new(file.take(16 << 10)).read_until(b'\n', &mut first));
    first.ends_with(b"\r\n")
}

/// The same for the same patch, so that another try can undo one that was killed.
fn patch_name(patch: &Path) -> Name {
    let hash = File::open(patch).and_then(|mut file| sha256_of(&mut file)).unwrap_or_default();
    Name::parse(&format!("patch-{hash:.12}")).unwrap_or_else(|_| Name::random())
}

fn try_read(patch: &Path, root: &Path, scratch: &Path) -> io::Result<bool> {
    match patch.metadata()?.len() {
        0 => return Ok(false),
        size if size > MAX_PATCH => return Err(io::Error::other("it is larger than 1 GiB")),
        _ => {}
    }
    let (copy, patch) = (scratch.join("copy"), patch.canonicalize()?);
    fs::create_dir(&copy)?;
    let git_apply = |options: &[&str]| {
        let mut command = git(&copy);
        command
            .env("GIT_CEILING_DIRECTORIES", scratch)
            .env("GIT_CONFIG_GLOBAL", "/dev/null")
            .env("GIT_CONFIG_NOSYSTEM", "1");
        output(command.args(["apply", "--whitespace=nowarn"]).args(options).arg("--").arg(&patch))
    };
    // In reverse, it gives the old names of renamed files.
    let listing = [git_apply(&["--numstat", "-z"])?, git_apply(&["--numstat", "-z", "--reverse"])?].concat();
    let names = listing.split(|byte| *byte == 0).filter_map(|row| row.splitn(3, |byte| *byte == b'\t').nth(2));
    let unsafe_name = |name: &[u8]| {
        io::Error::other(format!("`{}` is outside the directory, or in .git", String::from_utf8_lossy(name)))
    };
    let paths =
        names.map(|name| RelPath::new(name).ok_or_else(|| unsafe_name(name))).collect::<io::Result<BTreeSet<_>>>()?;

    let (mut changes, users, copied) = (Collector::new(scratch)?, Tree::open(root)?, Tree::open(&copy)?);
    let befores = paths.iter().map(|path| store(&mut changes, &users, path)).collect::<io::Result<Vec<_>>>()?;
    for (path, side) in paths.iter().zip(&befores).filter_map(|(path, side)| Some((path, side.as_ref()?))) {
        copied.make_parent_of(path)?;
        let (file, content) = (copy.join(path.as_path()), changes.content());
        match side.kind {
            FileKind::Link => symlink(std::ffi::OsStr::from_bytes(&side.content.read(content)?), file)?,
            kind => {
                let mode = if kind == FileKind::File { 0o644 } else { 0o755 };
                io::copy(
                    &mut side.content.reader(content),
                    &mut File::options().write(true).create_new(true).mode(mode).open(file)?,
                )?;
            }
        }
    }
    git_apply(&[])?;
    for (path, before) in paths.into_iter().zip(befores) {
        let after = store(&mut changes, &copied, &path)?;
        if before.as_ref().map(Side::identity) != after.as_ref().map(Side::identity) {
            changes.push(Change { path, before, after });
        }
    }
    changes.finish(&scratch.join("changes"), root, Default::default()).map(|_| true)
}

fn store(changes: &mut Collector, tree: &Tree, path: &RelPath) -> io::Result<Option<Side>> {
    let Parent::Open(dir) = tree.parent_of(path)? else { return Ok(None) };
    let Entry::File(file) = entry_in(&dir, path.name())? else { return Ok(None) };
    changes.store(file.kind, file.content).map(Some)
}
