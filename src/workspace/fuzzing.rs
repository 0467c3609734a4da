//! See `crate::fuzzing`.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use super::{Destination, Pending, Review, Selection, Snapshot, Style, gather};
use crate::fuzzing::Target;
use crate::policy::{Name, Policy};
use crate::state::State;
use crate::wire::codec::Codec;
use crate::wire::files::{FileKind, FileReply};

/// A guest that says these bytes, whatever it is asked.
struct Reciting<'a>(&'a [u8]);

impl Read for Reciting<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Write for Reciting<'_> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        Ok(data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn contents(dir: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let entries = dir.read_dir().into_iter().flatten().flatten();
    let of_entry = |entry: std::fs::DirEntry| match entry.file_type().unwrap() {
        kind if kind.is_dir() => contents(&entry.path()),
        kind if kind.is_file() => [(entry.path(), std::fs::read(entry.path()).unwrap())].into(),
        _ => [(entry.path(), Vec::new())].into(),
    };
    entries.flat_map(of_entry).collect()
}

/// Whatever a guest says of its files can be shown, is applied whole or not at all, and stays in the workspace.
pub const CHANGE_SETS: Target = Target {
    check: |said| {
        let dir = tempfile::tempdir().unwrap();
        let state = State::open(&dir.path().join("s")).unwrap();
        let top = dir.path().canonicalize().unwrap().join("t");
        let root = top.join("w");
        let turn = Name::random();
        for (file, content) in [
            ("w/a", "old\n"),
            ("w/d/b", "old\n"),
            ("w/.gitignore", "i\n"),
            ("o/kept", ""),
        ] {
            std::fs::create_dir_all(top.join(file).with_file_name(""))
                .and_then(|()| std::fs::write(top.join(file), content))
                .unwrap();
        }
        std::os::unix::fs::symlink("../o", root.join("l")).unwrap();
        let selection = Selection::of(
            &Policy {
                workspace: Some(root.clone()),
                ..Policy::default()
            },
            &state,
        )
        .unwrap()
        .unwrap();
        let before = contents(&top);
        let mut snapshot = Snapshot::take(&selection, state.root(), 1 << 20, None).unwrap();
        let destination = Destination {
            place: Pending::place_for(&state, &turn),
            scratch: state.root().into(),
            session: None,
            session_id: None,
            agent: None,
            prompt: None,
            max_bytes: 1 << 20,
        };
        let gathered = gather(&mut snapshot, &selection, Reciting(said), destination);
        let Some(pending) = Pending::of_turn(&state, &turn).unwrap() else {
            return;
        };
        let review = Review::of(&pending).unwrap();
        review
            .write_diff(Style::Exact { with_binary: true }, &mut io::sink())
            .unwrap();
        let applied = review.apply(state.root());
        let after = contents(&top);
        assert!(gathered.is_ok() && (applied.is_ok() || after == before));
        let is_guarded = |path: &&PathBuf| {
            !path.starts_with(&root) || path.iter().any(|name| name.eq_ignore_ascii_case(".git"))
        };
        assert!(
            after
                .keys()
                .filter(is_guarded)
                .eq(before.keys().filter(is_guarded))
        );
    },
    seeds: || {
        // A guest is asked for the smallest first.
        let said = |files: &[(&str, FileKind, &str)]| {
            let listed = files.iter().map(|(path, kind, content)| FileReply::Entry {
                path: (*path).into(),
                kind: *kind,
                size: content.len() as u64,
                stamp: 1,
            });
            let fetched = files.iter().flat_map(|(.., content)| {
                [
                    FileReply::Content {
                        size: content.len() as u64,
                    }
                    .to_bytes(),
                    (*content).into(),
                ]
            });
            listed
                .chain([FileReply::Done])
                .map(|reply| reply.to_bytes())
                .chain(fetched)
                .flatten()
                .collect()
        };
        use FileKind::{Executable, File, Link};
        vec![
            said(&[
                ("d", Executable, "xy"),
                ("l/kept", File, "xyz"),
                ("a", File, "x"),
            ]),
            said(&[("n", Link, "../o"), ("n/x", File, "beneath")]),
            said(&[
                ("a/gi.t/x", File, "\0"),
                ("d/b", Link, ".."),
                ("l", Link, "../o"),
            ]),
        ]
    },
};
