//! Takes up the ignore rules and the index as the agent left them, since they decide what
//! `git add -A` would take. A rule can only keep a new file out, and never hides one that comes back.

use std::collections::{BTreeSet, HashSet};
use std::io::{self, BufReader, Read, Write};

use super::{next_reply, small_files};
use crate::wire::codec::{Codec, malformed};
use crate::wire::files::{FileKind, FileReply, FileRequest};
use crate::wire::message::HOME;
use crate::workspace::path::RelPath;
use crate::workspace::snapshot::Snapshot;

const NAME: &str = ".gitignore";
/// Past these, a file's rules are passed over. More files then come back, and `diff` shows them.
const MAX_FILES: usize = 10_000;
const MAX_BYTES: u64 = 2 << 20;

/// The `.gitignore` files that are new or were written to, each with its depth and its size.
#[derive(Default)]
pub struct IgnoreFiles(BTreeSet<(usize, RelPath, u64)>);

impl IgnoreFiles {
    pub fn note(&mut self, path: &RelPath, kind: FileKind, size: u64) {
        if path.name() == NAME && kind != FileKind::Link {
            self.0
                .insert((path.ancestors().count(), path.clone(), size));
            if self.0.len() > MAX_FILES {
                self.0.pop_last();
            }
        }
    }

    /// Returns whether any rule may have changed. `deleted` has places among the files that were sent.
    pub fn take_up(
        &self,
        snapshot: &mut Snapshot,
        deleted: &[usize],
        guest: &mut BufReader<impl Read + Write>,
    ) -> io::Result<bool> {
        let mut has_changed = false;
        for place in deleted {
            let path = snapshot.contents.files[*place].path.clone();
            if path.name() == NAME {
                set(snapshot, &path, b"");
                has_changed = true;
            }
        }
        let mut room = MAX_BYTES;
        // From the top down, since git reads no file in an ignored directory.
        for (_, path, size) in &self.0 {
            if *size <= room && snapshot.rules.ignored_directory_of(path).is_none() {
                room -= size;
                set(snapshot, path, &fetch(path, *size, guest)?);
                has_changed = true;
            }
        }
        Ok(has_changed)
    }
}

fn set(snapshot: &mut Snapshot, file: &RelPath, content: &[u8]) {
    let file = snapshot.root.join(file.as_path());
    snapshot
        .rules
        .set(file.parent().unwrap_or(&snapshot.root), content);
}

fn fetch(
    path: &RelPath,
    size: u64,
    guest: &mut BufReader<impl Read + Write>,
) -> io::Result<Vec<u8>> {
    FileRequest::Fetch {
        paths: vec![path.as_bytes().into()],
    }
    .write_to(guest.get_mut())?;
    if next_reply(guest)? != (FileReply::Content { size }) {
        return Err(malformed("a file unlike its listing"));
    }
    let mut content = vec![0; size as usize];
    guest.read_exact(&mut content)?;
    Ok(content)
}

/// The rules of the copy's git that are in no `.gitignore`.
pub fn take_up_excludes(
    snapshot: &mut Snapshot,
    guest: &mut BufReader<impl Read + Write>,
) -> io::Result<()> {
    if snapshot.contents.origin.is_none() {
        return Ok(());
    }
    let mut excludes = Vec::new();
    for (dir, name) in [(HOME, ".config/git/ignore"), (".git", "info/exclude")] {
        let mut files = small_files::read(guest, dir.as_bytes(), &[name], MAX_BYTES)?;
        excludes.extend(files.remove(name).unwrap_or_default());
        excludes.push(b'\n');
    }
    snapshot.rules.set_copys_excludes(&excludes);
    Ok(())
}

/// The ignored files in the copy's index that were not sent.
pub fn newly_tracked(
    snapshot: &mut Snapshot,
    guest: &mut BufReader<impl Read + Write>,
) -> io::Result<HashSet<RelPath>> {
    let mut tracked = HashSet::new();
    let Some(origin) = &snapshot.contents.origin else {
        return Ok(tracked);
    };
    for entry in small_files::read_index(guest, origin)? {
        if !entry.skips_worktree
            && let Some(path) = RelPath::new(entry.path)
            && snapshot.contents.position_of(&path).is_none()
            && snapshot.rules.ignores(&path)
        {
            tracked.insert(path);
        }
    }
    Ok(tracked)
}
