use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::{Path, PathBuf};

use proptest::prelude::*;

use super::*;
use crate::policy::Name;
use crate::state::State;
use crate::wire::files::FileKind;
use crate::workspace::changes::Collector;

type Files = BTreeMap<String, (FileKind, String)>;

thread_local! {
    /// How many more kill points this thread passes.
    static STEPS_LEFT: Cell<Option<usize>> = const { Cell::new(None) };
}

struct Killed;

/// Nothing in an apply cleans up when it is dropped, so unwinding leaves the disk as a kill does.
pub(super) fn kill_point() {
    match STEPS_LEFT.get() {
        Some(0) => resume_unwind(Box::new(Killed)),
        left => STEPS_LEFT.set(left.map(|left| left - 1)),
    }
}

/// Returns whether `work` was killed, which it is after this many steps.
fn is_killed_after(steps: usize, work: impl FnOnce()) -> bool {
    STEPS_LEFT.set(Some(steps));
    let ended = catch_unwind(AssertUnwindSafe(work));
    STEPS_LEFT.set(None);
    match ended {
        Ok(()) => false,
        Err(cause) if cause.is::<Killed>() => true,
        Err(cause) => resume_unwind(cause),
    }
}

struct Scene {
    scratch: tempfile::TempDir,
    dir: PathBuf,
    pending: Pending,
}

fn apply(pending: &Pending) -> Result<Applied> {
    let scratch = tempfile::tempdir().unwrap();
    Ok(Review::of(pending)?.apply(scratch.path())?.0)
}

fn files(entries: &[(&str, &str)]) -> Files {
    entries
        .iter()
        .map(|(path, content)| (path.to_string(), (FileKind::File, content.to_string())))
        .collect()
}

/// A directory that holds `before`, and pending changes that lead to `after`.
fn scene(before: &Files, after: &Files) -> Scene {
    let scratch = tempfile::tempdir().unwrap();
    let dir = scratch.path().join("work");
    let state = State::open(&scratch.path().join("state")).unwrap();
    fs::create_dir(&dir).unwrap();
    for (path, (kind, content)) in before {
        let path = dir.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        if *kind == FileKind::Link {
            symlink(content, path).unwrap();
        } else {
            fs::write(&path, content).unwrap();
            fs::set_permissions(
                path,
                fs::Permissions::from_mode(if *kind == FileKind::File {
                    0o640
                } else {
                    0o750
                }),
            )
            .unwrap();
        }
    }
    let mut collector = Collector::new(state.root()).unwrap();
    let paths: BTreeSet<_> = before.keys().chain(after.keys()).collect();
    for path in paths
        .into_iter()
        .filter(|path| before.get(*path) != after.get(*path))
    {
        let [before, after] = [before, after].map(|side| {
            side.get(path)
                .map(|(kind, content)| collector.store(*kind, content.as_bytes()).unwrap())
        });
        collector.push(Change {
            path: RelPath::new(path.as_str()).unwrap(),
            before,
            after,
        });
    }
    let turn = Name::random();
    collector
        .finish(&Pending::place_for(&state, &turn), &dir, Default::default())
        .unwrap();
    Scene {
        pending: Pending::of_turn(&state, &turn).unwrap().unwrap(),
        scratch,
        dir,
    }
}

fn read(dir: &Path) -> Files {
    let entries = ignore::WalkBuilder::new(dir)
        .standard_filters(false)
        .build()
        .map(Result::unwrap);
    let found = entries
        .filter(|entry| !entry.file_type().unwrap().is_dir())
        .map(|entry| {
            let name = entry
                .path()
                .strip_prefix(dir)
                .unwrap()
                .to_str()
                .unwrap()
                .to_owned();
            if let Ok(target) = fs::read_link(entry.path()) {
                return (name, (FileKind::Link, target.to_str().unwrap().to_owned()));
            }
            let executable = entry.metadata().unwrap().permissions().mode() & 0o100 != 0;
            (
                name,
                (
                    if executable {
                        FileKind::Executable
                    } else {
                        FileKind::File
                    },
                    fs::read_to_string(entry.path()).unwrap(),
                ),
            )
        });
    found.collect()
}

fn any_tree() -> impl Strategy<Value = Files> {
    let kind = prop::sample::select(vec![FileKind::File, FileKind::Executable, FileKind::Link]);
    prop::collection::btree_map("[abc](/[abc]){0,2}", (kind, "[abc]"), 0..8).prop_map(|mut tree| {
        let paths: Vec<_> = tree.keys().cloned().collect();
        tree.retain(|path, _| {
            !paths
                .iter()
                .any(|other| path.starts_with(&format!("{other}/")))
        });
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
}

/// What a user does at a path between a kill and the next command.
#[derive(Clone, Copy, Debug)]
enum Edit {
    Write,
    Delete,
    /// Brings back the content from before the apply, as `git checkout` does.
    CheckOut,
}

fn any_edits() -> impl Strategy<Value = Vec<(Edit, String)>> {
    let edit = prop::sample::select(vec![Edit::Write, Edit::Write, Edit::Delete, Edit::CheckOut]);
    prop::collection::vec((edit, "[ab](/[ab])?"), 0..3)
}

/// Few paths, so that the user and the turn often meet. No two files have the same content.
fn any_small_tree(side: &'static str) -> impl Strategy<Value = Files> {
    let kind = prop::sample::select(vec![
        FileKind::File,
        FileKind::File,
        FileKind::Executable,
        FileKind::Link,
    ]);
    prop::collection::btree_map("[ab](/[ab])?", kind, 1..5).prop_map(move |tree| {
        let is_file = |path: &String| {
            !tree
                .keys()
                .any(|other| path.starts_with(&format!("{other}/")))
        };
        let files = tree.iter().filter(|(path, _)| is_file(path));
        files
            .map(|(path, kind)| (path.clone(), (*kind, format!("{side} {path}"))))
            .collect()
    })
}

fn is_at_or_under(path: &str, other: &str) -> bool {
    Path::new(path).starts_with(other)
}

/// A user, who knows what they may expect to find.
struct User<'a> {
    dir: &'a Path,
    before: &'a Files,
    /// Every content of theirs that they have not destroyed themselves.
    owned: BTreeSet<String>,
    /// What they wrote since the first kill.
    written: BTreeMap<String, String>,
    touched: Vec<String>,
}

impl User<'_> {
    fn edit(&mut self, edit: Edit, path: &str) {
        let content = match (edit, self.before.get(path)) {
            (Edit::Write, _) => Some(format!("edit {}", self.touched.len())),
            (Edit::Delete, _) => None,
            (Edit::CheckOut, Some((_, content))) => Some(content.clone()),
            (Edit::CheckOut, None) => return,
        };
        self.touched.push(path.to_owned());
        for (other, (_, content)) in read(self.dir) {
            if is_at_or_under(&other, path) || is_at_or_under(path, &other) {
                fs::remove_file(self.dir.join(&other)).unwrap();
                self.owned.remove(&content);
                self.written.remove(&other);
            }
        }
        let file = self.dir.join(path);
        if file.is_dir() {
            fs::remove_dir_all(&file).unwrap();
        }
        if let Some(content) = content {
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, &content).unwrap();
            self.owned.insert(content.clone());
            self.written.insert(path.to_owned(), content);
        }
    }

    fn has_touched(&self, path: &str) -> bool {
        self.touched
            .iter()
            .any(|other| is_at_or_under(path, other) || is_at_or_under(other, path))
    }
}

/// Kills an apply after `steps[0]` and its recovery after `steps[1]`, with edits after each. Returns which were killed.
fn kill_twice(
    before: &Files,
    after: &Files,
    edits: &[Vec<(Edit, String)>; 2],
    steps: [usize; 2],
) -> [bool; 2] {
    let scene = scene(before, after);
    if !is_killed_after(steps[0], || drop(apply(&scene.pending).unwrap())) {
        return [false, false];
    }
    let staging = scene.dir.join(staging::name_for(&scene.pending.turn));
    let mut in_place = read(&scene.dir);
    in_place.retain(|path, _| !path.starts_with('.'));
    let has_finished = in_place == *after && !staging.join("journal").exists();
    // An apply that has finished has replaced the user's files, as it was asked to.
    let expected = if has_finished { after } else { before };
    let owned = expected
        .values()
        .map(|(_, content)| content.clone())
        .collect();
    let mut user = User {
        dir: &scene.dir,
        before,
        owned,
        written: BTreeMap::new(),
        touched: Vec::new(),
    };

    for (edit, path) in &edits[0] {
        user.edit(*edit, path);
    }
    let was_recovery_killed =
        is_killed_after(steps[1], || undo_interrupted(&scene.pending).unwrap());
    for (edit, path) in &edits[1] {
        user.edit(*edit, path);
    }
    undo_interrupted(&scene.pending).unwrap();

    let found = read(&scene.dir);
    let case = format!("killed after {steps:?}: {found:#?}");
    assert!(!staging.exists(), "{case}");
    for content in &user.owned {
        assert!(
            found.values().any(|(_, found)| found == content),
            "`{content}` is lost; {case}"
        );
    }
    for (path, content) in &user.written {
        assert_eq!(
            found.get(path).map(|(_, found)| found),
            Some(content),
            "{case}"
        );
    }
    for path in before
        .keys()
        .chain(after.keys())
        .filter(|path| !user.has_touched(path))
    {
        assert_eq!(found.get(path), expected.get(path), "{path}; {case}");
    }
    if user.touched.is_empty() {
        assert_eq!(&found, expected, "{case}");
        apply(&scene.pending).unwrap();
        assert_eq!(&read(&scene.dir), after, "{case}");
    } else {
        discard(&scene.pending).unwrap();
        assert_eq!(read(&scene.dir), found, "{case}");
    }
    [true, was_recovery_killed]
}

proptest! {
    #![proptest_config(crate::testing::seeded(24))]

    #[test]
    fn no_content_is_lost_wherever_an_apply_and_its_recovery_are_killed(
        before in any_small_tree("old"),
        after in any_small_tree("new"),
        edits in [any_edits(), any_edits()],
    ) {
        'apply: for apply_steps in 0.. {
            for recovery_steps in 0.. {
                match kill_twice(&before, &after, &edits, [apply_steps, recovery_steps]) {
                    [false, _] => {
                        prop_assert!(apply_steps > 3);
                        break 'apply;
                    }
                    [true, false] => break,
                    [true, true] => {}
                }
            }
        }
    }
}

#[test]
fn a_damaged_journal_loses_no_file_and_blocks_nothing() {
    let scene = scene(&files(&[("a", "mine")]), &files(&[("a", "theirs")]));
    let staging = scene.dir.join(staging::name_for(&scene.pending.turn));
    fs::create_dir(&staging).unwrap();
    fs::rename(scene.dir.join("a"), staging.join("old-0")).unwrap();
    fs::write(staging.join("journal"), "[{\"pa").unwrap();
    discard(&scene.pending).unwrap();
    assert!(
        !staging.exists()
            && read(&scene.dir)
                .values()
                .any(|(_, content)| content == "mine")
    );
}

#[test]
fn a_file_whose_lines_nearly_all_changed_is_merged() {
    let lines = |word: &str| {
        (0..100_000)
            .map(|number| format!("{word} {number}\n"))
            .collect::<String>()
    };
    let version = |first: &str, word: &str| format!("{first}\nbetween\n{}", lines(word));
    let scene = scene(
        &files(&[("a", &version("first", "old"))]),
        &files(&[("a", &version("first", "new"))]),
    );
    fs::write(scene.dir.join("a"), version("mine", "old")).unwrap();
    apply(&scene.pending).unwrap();
    assert!(read(&scene.dir) == files(&[("a", &version("mine", "new"))]));
}

#[test]
fn a_merge_keeps_every_byte_and_never_joins_two_lines() {
    let merged = merge::merge_texts(
        b"1\r\n\xff\r2\n3",
        b"\xe9\r\n\xff\r2\n3",
        b"1\r\n\xff\r2\nlast",
    )
    .unwrap();
    assert_eq!(merged.unwrap(), b"\xe9\r\n\xff\r2\nlast");
    assert_eq!(merge::merge_texts(b"1\n", b"1", b"1\n2\n").unwrap(), None);
}

#[test]
fn any_change_by_the_user_to_a_touched_file_stops_everything() {
    let before = files(&[("edit", "1"), ("gone", "1"), ("other", "1")]);
    let after = files(&[("edit", "2"), ("new", "2"), ("other", "2")]);
    for path in ["edit", "gone", "new"] {
        let scene = scene(&before, &after);
        fs::write(scene.dir.join(path), "mine").unwrap();
        let untouched = read(&scene.dir);
        let error = apply(&scene.pending).unwrap_err();
        assert_eq!(
            (error.code, error.details),
            (Code::ApplyConflict, vec![path.to_owned()])
        );
        assert_eq!(read(&scene.dir), untouched);
        assert!(scene.pending.load().is_ok());
    }
}

#[test]
fn an_edit_that_comes_after_the_survey_is_kept_too() {
    let scene = scene(
        &files(&[("a", "1"), ("b", "1")]),
        &files(&[("a", "2"), ("b", "2")]),
    );
    let tree = Tree::open(&scene.dir).unwrap();
    let (changes, content) = scene.pending.load().unwrap();
    fs::write(scene.dir.join("b"), "mine").unwrap();
    assert!(
        Staging::create(&tree, &scene.pending.turn)
            .unwrap()
            .commit(changes, &content, &Permissions::default())
            .is_err()
    );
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
    assert_eq!(
        fs::metadata(scene.dir.join("a"))
            .unwrap()
            .permissions()
            .mode()
            & 0o777,
        0o640
    );
}
