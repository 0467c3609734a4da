use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use proptest::prelude::*;

use super::*;
use crate::policy::Name;
use crate::state::State;
use crate::wire::files::FileKind;
use crate::workspace::changes::Collector;

type Files = BTreeMap<String, (FileKind, String)>;

struct Scene {
    scratch: tempfile::TempDir,
    dir: PathBuf,
    pending: Pending,
}

fn apply(pending: &Pending) -> Result<Applied> {
    Review::of(pending)?.apply()
}

fn files(entries: &[(&str, &str)]) -> Files {
    entries.iter().map(|(path, content)| (path.to_string(), (FileKind::File, content.to_string()))).collect()
}

/// A directory that holds `before`, and pending changes that lead to `after`.
fn scene(before: &Files, after: &Files) -> Scene {
    let scratch = tempfile::tempdir().unwrap();
    let (dir, state) = (scratch.path().join("work"), State::open(&scratch.path().join("state")).unwrap());
    fs::create_dir(&dir).unwrap();
    for (path, (kind, content)) in before {
        let path = dir.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        if *kind == FileKind::Link {
            symlink(content, path).unwrap();
        } else {
            fs::write(&path, content).unwrap();
            fs::set_permissions(path, fs::Permissions::from_mode(if *kind == FileKind::File { 0o640 } else { 0o750 }))
                .unwrap();
        }
    }
    let mut collector = Collector::new(state.root()).unwrap();
    let paths: std::collections::BTreeSet<_> = before.keys().chain(after.keys()).collect();
    for path in paths.into_iter().filter(|path| before.get(*path) != after.get(*path)) {
        let [before, after] = [before, after]
            .map(|side| side.get(path).map(|(kind, content)| collector.store(*kind, content.as_bytes()).unwrap()));
        collector.push(Change { path: RelPath::new(path.as_str()).unwrap(), before, after });
    }
    let turn = Name::random();
    collector.finish(&Pending::place_for(&state, &turn), &dir, Default::default()).unwrap();
    Scene { pending: Pending::of_turn(&state, &turn).unwrap().unwrap(), scratch, dir }
}

fn read(dir: &Path) -> Files {
    let entries = ignore::WalkBuilder::new(dir).standard_filters(false).build().map(Result::unwrap);
    let found = entries.filter(|entry| !entry.file_type().unwrap().is_dir()).map(|entry| {
        let name = entry.path().strip_prefix(dir).unwrap().to_str().unwrap().to_owned();
        if let Ok(target) = fs::read_link(entry.path()) {
            return (name, (FileKind::Link, target.to_str().unwrap().to_owned()));
        }
        let executable = entry.metadata().unwrap().permissions().mode() & 0o100 != 0;
        (
            name,
            (if executable { FileKind::Executable } else { FileKind::File }, fs::read_to_string(entry.path()).unwrap()),
        )
    });
    found.collect()
}

fn any_tree() -> impl Strategy<Value = Files> {
    let kind = prop::sample::select(vec![FileKind::File, FileKind::Executable, FileKind::Link]);
    prop::collection::btree_map("[abc](/[abc]){0,2}", (kind, "[abc]"), 0..8).prop_map(|mut tree| {
        let paths: Vec<_> = tree.keys().cloned().collect();
        tree.retain(|path, _| !paths.iter().any(|other| path.starts_with(&format!("{other}/"))));
        tree
    })
}

proptest! {
    #![proptest_config(crate::testing::seeded(150))]

    #[test]
    fn applying_gives_the_turns_tree(before in any_tree(), after in any_tree()) {
        prop_assume!(before != after);
        let scene = scene(&before, &after);
        apply(&scene.pending).unwrap();
        prop_assert_eq!(read(&scene.dir), after);
    }

    #[test]
    fn an_apply_killed_at_any_step_can_be_finished_or_undone(before in any_tree(), after in any_tree(), steps in 0..12usize, finish: bool) {
        prop_assume!(before != after);
        let scene = scene(&before, &after);
        let (tree, (changes, content)) = (Tree::open(&scene.dir).unwrap(), scene.pending.load().unwrap());
        let (due, _) = survey(&tree, &changes).unwrap();
        let mut staging = Staging::create(&tree, &scene.pending.turn, due).unwrap();
        staging.prepare(&content).unwrap();
        staging.changes.truncate(steps);
        staging.swap().unwrap();

        if finish { apply(&scene.pending).unwrap(); } else { discard(&scene.pending).unwrap() }
        prop_assert_eq!(read(&scene.dir), if finish { after } else { before });
    }
}

#[test]
fn any_change_by_the_user_to_a_touched_file_stops_everything() {
    let (before, after) =
        (files(&[("edit", "1"), ("gone", "1"), ("other", "1")]), files(&[("edit", "2"), ("new", "2"), ("other", "2")]));
    for path in ["edit", "gone", "new"] {
        let scene = scene(&before, &after);
        fs::write(scene.dir.join(path), "mine").unwrap();
        let untouched = read(&scene.dir);
        let error = apply(&scene.pending).unwrap_err();
        assert_eq!((error.code, error.details), (Code::ApplyConflict, vec![path.to_owned()]));
        assert_eq!(read(&scene.dir), untouched);
        assert!(scene.pending.load().is_ok());
    }
}

#[test]
fn an_edit_that_comes_after_the_survey_is_kept_too() {
    let scene = scene(&files(&[("a", "1"), ("b", "1")]), &files(&[("a", "2"), ("b", "2")]));
    let (tree, (changes, content)) = (Tree::open(&scene.dir).unwrap(), scene.pending.load().unwrap());
    fs::write(scene.dir.join("b"), "mine").unwrap();
    assert!(Staging::create(&tree, &scene.pending.turn, changes).unwrap().commit(&content).is_err());
    assert_eq!(read(&scene.dir), files(&[("a", "1"), ("b", "mine")]));
}

#[test]
fn nothing_is_written_through_a_link_whoever_made_it() {
    let mut by_the_guest = files(&[("out/x", "2")]);
    by_the_guest.insert("out".into(), (FileKind::Link, "../outside".into()));
    for (after, by_the_user) in [(by_the_guest, false), (files(&[("out/x", "2")]), true)] {
        let scene = scene(&Files::new(), &after);
        let outside = scene.scratch.path().join("outside");
        fs::create_dir(&outside).unwrap();
        if by_the_user {
            symlink(&outside, scene.dir.join("out")).unwrap();
        }
        assert!(apply(&scene.pending).is_err());
        assert_eq!(read(&outside), Files::new());
    }
}

#[test]
fn a_changed_file_keeps_its_permissions() {
    let scene = scene(&files(&[("a", "1")]), &files(&[("a", "2")]));
    apply(&scene.pending).unwrap();
    assert_eq!(fs::metadata(scene.dir.join("a")).unwrap().permissions().mode() & 0o777, 0o640);
}
