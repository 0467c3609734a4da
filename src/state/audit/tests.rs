use std::fs::{self, File};
use std::io::Write;

use super::write::{ROTATE_ABOVE, open};
use super::*;

fn record_one(state: &State) {
    let record = Record {
        event: "turn",
        subject: Subject::Turn(&Name::random()),
        action: Verdict::Allow,
        reason: "x".repeat(9000),
        details: (),
    };
    append(state, &record).unwrap();
}

#[test]
fn lines_stay_whole_across_writers_and_after_a_torn_one() {
    let scratch = tempfile::tempdir().unwrap();
    let state = State::open(scratch.path()).unwrap();
    fs::write(scratch.path().join(FILE), "{\"torn").unwrap();
    std::thread::scope(|scope| {
        for _ in 0..16 {
            scope.spawn(|| record_one(&state));
        }
    });
    let log = fs::read_to_string(scratch.path().join(FILE)).unwrap();
    let whole = log
        .lines()
        .filter(|line| serde_json::from_str::<serde_json::Value>(line).is_ok());
    assert_eq!(whole.count(), 16);
}

#[test]
fn the_chain_holds_across_writers_rotation_a_crash_and_the_sdks_lines_and_shows_any_change() {
    let scratch = tempfile::tempdir().unwrap();
    let state = State::open(scratch.path()).unwrap();
    let path = |name: &str| scratch.path().join(name);
    fs::write(
        path("config.json"),
        r#"{"audit": {"max_size_mb": 0.04, "max_files": 2}}"#,
    )
    .unwrap();
    std::thread::scope(|scope| {
        for _ in 0..22 {
            scope.spawn(|| record_one(&state));
        }
    });
    let behind = fs::read(path("audit.head")).unwrap();
    record_one(&state);
    fs::write(path("audit.head"), behind).unwrap();
    open(&path(FILE))
        .unwrap()
        .write_all(b"{\"event\": \"of the SDK\"}\n")
        .unwrap();
    record_one(&state);
    let found = verify(&state, None).unwrap();
    assert_eq!((found.lines, found.unchained, found.fault), (14, 1, None));
    assert!(
        verify(&state, Some(&found.head)).unwrap().fault.is_none()
            && verify(&state, Some("0")).unwrap().fault.is_some()
    );

    for name in [FILE, "audit.jsonl.1", "audit.jsonl.2"] {
        let whole = fs::read_to_string(path(name)).unwrap();
        let lines: Vec<_> = whole.split_inclusive('\n').map(String::from).collect();
        for place in (0..lines.len()).filter(|place| lines[*place].contains("prev")) {
            let mut edited = lines.clone();
            let mut removed = lines.clone();
            let mut moved = lines.clone();
            edited[place] = edited[place].replace("allow", "deny");
            removed.remove(place);
            moved.swap(place, usize::from(place == 0));
            for changed in [edited, removed, moved] {
                fs::write(path(name), changed.concat()).unwrap();
                assert!(
                    verify(&state, None).unwrap().fault.is_some(),
                    "{name} {place}"
                );
            }
        }
        fs::write(path(name), whole).unwrap();
    }
}

#[test]
fn a_head_that_is_torn_or_gone_is_reported_even_after_later_lines() {
    for damage in [
        Some(&b"{\"version\": 1, \"sha"[..]),
        Some(b""),
        Some(&[b'x'; 300]),
        None,
    ] {
        let scratch = tempfile::tempdir().unwrap();
        let state = State::open(scratch.path()).unwrap();
        let head = scratch.path().join("audit.head");
        let fault = |anchor| verify(&state, anchor).unwrap().fault.unwrap_or_default();
        assert_eq!(fault(None), "");
        record_one(&state);
        let before = verify(&state, None).unwrap().head;
        match damage {
            Some(bytes) => fs::write(&head, bytes).unwrap(),
            None => fs::remove_file(&head).unwrap(),
        }
        assert!(
            fault(None).contains("audit.head is missing or damaged"),
            "{damage:?}"
        );

        record_one(&state);
        assert!(
            fault(None).contains("line 2: audit.head was lost") && !fault(Some(&before)).is_empty()
        );
        let accepted = verify(&state, None).unwrap().head;
        record_one(&state);
        assert_eq!(fault(Some(&accepted)), "");
    }
}

#[test]
fn a_full_log_is_rotated() {
    let scratch = tempfile::tempdir().unwrap();
    let state = State::open(scratch.path()).unwrap();
    let path = scratch.path().join(FILE);
    File::create(&path)
        .unwrap()
        .set_len(ROTATE_ABOVE + 1)
        .unwrap();
    fs::write(scratch.path().join("audit.jsonl.1"), "older").unwrap();
    record_one(&state);
    assert_eq!(fs::read_to_string(&path).unwrap().lines().count(), 1);
    assert_eq!(
        fs::read_to_string(scratch.path().join("audit.jsonl.2")).unwrap(),
        "older"
    );
}
