use std::fs;

use super::*;
use crate::wire::files::FileKind;
use crate::workspace::{Review, Style};

/// A directory, pending changes that add a large binary file to it, and their patch.
fn scene() -> (tempfile::TempDir, Pending, Vec<u8>) {
    let top = tempfile::tempdir().unwrap();
    let root = top.path().join("work");
    let place = top.path().join("pending");
    fs::create_dir(&root).unwrap();
    let mut changes = Collector::new(top.path()).unwrap();
    let after = changes
        .store(
            FileKind::Executable,
            io::repeat(0).take(17 << 20).chain(&b"the end"[..]),
        )
        .unwrap();
    changes.push(Change {
        path: RelPath::new("dir/large é").unwrap(),
        before: None,
        after: Some(after),
    });
    changes.finish(&place, &root, Default::default()).unwrap();
    let pending = Pending::at(place, &Name::random()).unwrap().unwrap();
    let mut patch = Vec::new();
    Review::of(&pending)
        .unwrap()
        .write_diff(Style::Exact { with_binary: true }, &mut patch)
        .unwrap();
    (top, pending, patch)
}

#[test]
fn a_patch_replaces_pending_changes_only_if_it_makes_them() {
    let (top, pending, patch) = scene();
    let file = top.path().join("patch");
    let check = |text: &[u8]| {
        fs::write(&file, text).unwrap();
        check_patch(&file, &pending, top.path()).map_err(|error| error.message)
    };
    assert_eq!(check(&patch), Ok(()));
    assert!(
        check(&patch[..patch.len() / 2])
            .unwrap_err()
            .contains("damaged")
    );
    assert!(check(b"").unwrap_err().contains("would give other files"));

    fs::create_dir(top.path().join("work/dir")).unwrap();
    fs::write(top.path().join("work/dir/large é"), "mine").unwrap();
    assert!(
        check(&patch)
            .unwrap_err()
            .contains("not the file that the patch was made for")
    );

    // The size of the patch for 850 MB that don't compress.
    File::options()
        .write(true)
        .open(&file)
        .unwrap()
        .set_len(1_095_000_000)
        .unwrap();
    assert!(
        check_patch(&file, &pending, top.path())
            .unwrap_err()
            .message
            .contains("larger than 1 GiB")
    );
}
