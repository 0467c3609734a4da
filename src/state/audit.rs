//! The audit log: one JSON line for each decision, in the layout that the Python SDK reads.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;

use serde::Serialize;
use serde_json::Value;

use super::audit_chain::{self, Head, Link, Verified};
use super::{State, files, switched_on};
use crate::error::{Code, Context, Result};
use crate::policy::Name;
use crate::policy::{Trust, Verdict};

const FILE: &str = "audit.jsonl";
const ROTATE_ABOVE: u64 = 10 << 20;
const OLD_FILES_KEPT: u32 = 5;

pub enum Subject<'a> {
    Turn(&'a Name),
    /// `source` names the check that decided.
    Package {
        slug: &'a str,
        tool: Option<&'a str>,
        trust: Option<Trust>,
        source: &'a str,
        run: Option<&'a str>,
    },
}

pub struct Record<'a, D> {
    pub event: &'static str,
    pub subject: Subject<'a>,
    pub action: Verdict,
    pub reason: String,
    /// Further fields. Never a secret, a prompt, a reply or a command's arguments.
    pub details: D,
}

#[derive(Serialize)]
struct Line<'a, D> {
    ts: String,
    event: &'a str,
    slug: &'a str,
    tool_name: Option<&'a str>,
    action: &'a str,
    source: &'a str,
    reason: &'a str,
    trust: &'a str,
    env: String,
    request_id: Option<&'a str>,
    version: u32,
    #[serde(flatten)]
    details: &'a D,
}

/// Lets a turn be refused before it runs, if it could not be recorded afterwards.
pub fn check_writable(state: &State) -> Result<()> {
    let path = state.root().join(FILE);
    open(&path).map(drop).context(Code::StateFailed, || {
        format!("cannot write the audit log `{}`", path.display())
    })
}

pub fn append<D: Serialize>(state: &State, record: &Record<'_, D>) -> Result<()> {
    let _lock = state.lock("audit")?;
    let (slug, tool_name, trust, source, request_id) = match record.subject {
        Subject::Turn(turn) => ("", None, None, "agentnode", Some(turn.as_str())),
        Subject::Package {
            slug,
            tool,
            trust,
            source,
            run,
        } => (slug, tool, trust, source, run),
    };
    let line = Line {
        ts: super::now(),
        event: record.event,
        slug,
        tool_name,
        action: record.action.as_str(),
        source,
        reason: &record.reason,
        trust: trust.map_or("unknown", Trust::as_str),
        env: environment(),
        request_id,
        version: 1,
        details: &record.details,
    };
    let path = state.root().join(FILE);
    write_line(
        &path,
        &line,
        &super::config::load(state).unwrap_or_default()["audit"],
    )
    .context(Code::StateFailed, || {
        format!("cannot write the audit log `{}`", path.display())
    })
}

/// The last lines of the current file that match, oldest first. A line that was torn is skipped.
pub fn last(state: &State, count: usize, matches: impl Fn(&Value) -> bool) -> Result<Vec<Value>> {
    let (path, mut lines) = (state.root().join(FILE), VecDeque::new());
    let step = || format!("cannot read the audit log `{}`", path.display());
    let log = match File::open(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        log => log.context(Code::StateFailed, step)?,
    };
    for line in BufReader::new(log).split(b'\n') {
        let line = serde_json::from_slice::<Value>(&line.context(Code::StateFailed, step)?);
        lines.extend(line.ok().filter(|line| line.is_object() && matches(line)));
        lines.drain(..lines.len().saturating_sub(count));
    }
    Ok(lines.into())
}

/// Whether the current file has the line that ends this turn.
pub fn has_turn(state: &State, turn: &Name) -> bool {
    let (path, id) = (state.root().join(FILE), format!(r#""request_id":"{turn}""#));
    let is_its_line = |line: Vec<u8>| {
        memchr::memmem::find(&line, id.as_bytes()).is_some()
            && serde_json::from_slice::<Value>(&line).is_ok_and(|line| line["event"] == "turn")
    };
    // A link to a device would never end.
    path.is_file()
        && File::open(path).is_ok_and(|log| {
            BufReader::new(log)
                .split(b'\n')
                .map_while(Result::ok)
                .any(is_its_line)
        })
}

fn open(path: &Path) -> io::Result<File> {
    files::private_options()
        .read(true)
        .append(true)
        .create(true)
        .open(path)
}

pub fn verify(state: &State, anchor: Option<&str>) -> Result<Verified> {
    let (_lock, path) = (state.lock("audit")?, state.root().join(FILE));
    audit_chain::verify(
        &path,
        old_files(&super::config::load(state).unwrap_or_default()["audit"]),
        anchor,
    )
    .context(Code::StateFailed, || {
        format!("cannot read the audit log `{}`", path.display())
    })
}

fn old_files(settings: &Value) -> u32 {
    settings["max_files"]
        .as_u64()
        .map_or(OLD_FILES_KEPT, |count| count.clamp(1, 1000) as u32)
}

fn write_line(path: &Path, line: &impl Serialize, settings: &Value) -> io::Result<()> {
    #[derive(Serialize)]
    struct Chained<'a, L> {
        #[serde(flatten)]
        line: &'a L,
        #[serde(flatten)]
        link: Link,
    }
    let head = Head::load(path)?;
    if head.sha256.is_empty() && !head.was_lost {
        Head::begin(path)?;
    }
    let largest = settings["max_size_mb"]
        .as_f64()
        .filter(|size| *size > 0.0)
        .map_or(ROTATE_ABOVE, |size| (size * 1_048_576.0) as u64);
    if fs::metadata(path).is_ok_and(|metadata| metadata.len() > largest) {
        rotate(path, old_files(settings))?;
    }
    let mut file = open(path)?;
    let metadata = file.metadata()?;
    if metadata.is_file() && metadata.permissions().mode() & 0o077 != 0 {
        let _ = file.set_permissions(fs::Permissions::from_mode(0o600));
    }
    // A line that a crash cut short must not swallow this one.
    let mut last = [b'\n'];
    if let Some(offset) = metadata.len().checked_sub(1) {
        file.read_exact_at(&mut last, offset)?;
    }
    let link = Link {
        prev: head.sha256,
        starts_file: metadata.len() == 0,
        after_lost_head: head.was_lost,
    };
    let line = serde_json::to_vec(&Chained { line, link })?;
    let bytes = [
        if last == [b'\n'] {
            b"".as_slice()
        } else {
            b"\n"
        },
        &line,
        b"\n",
    ]
    .concat();
    file.write_all(&bytes)
        .inspect_err(|_| _ = file.set_len(metadata.len()))?;
    Head::save(path, &line, metadata.len() + bytes.len() as u64)
}

fn rotate(path: &Path, kept: u32) -> io::Result<()> {
    let numbered = |number: u32| path.with_added_extension(number.to_string());
    for number in (1..kept).rev().filter(|number| numbered(*number).exists()) {
        fs::rename(numbered(number), numbered(number + 1))?;
    }
    fs::rename(path, numbered(1))
}

/// The SDK's summary of where a decision was made, such as `linux/user/no_ci/no_secrets`.
fn environment() -> String {
    let user = if rustix::process::geteuid().is_root() {
        "root"
    } else {
        "user"
    };
    let ci = if switched_on("CI") { "ci" } else { "no_ci" };
    format!(
        "{}/{user}/{ci}/{}",
        std::env::consts::OS,
        if super::has_secrets() {
            "secrets"
        } else {
            "no_secrets"
        }
    )
}

#[cfg(test)]
mod tests {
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
        std::thread::scope(|scope| (0..16).for_each(|_| drop(scope.spawn(|| record_one(&state)))));
        let log = fs::read_to_string(scratch.path().join(FILE)).unwrap();
        let whole = log
            .lines()
            .filter(|line| serde_json::from_str::<serde_json::Value>(line).is_ok());
        assert_eq!(whole.count(), 16);
    }

    #[test]
    fn the_chain_holds_across_writers_rotation_a_crash_and_the_sdks_lines_and_shows_any_change() {
        let scratch = tempfile::tempdir().unwrap();
        let (state, path) = (State::open(scratch.path()).unwrap(), |name: &str| {
            scratch.path().join(name)
        });
        fs::write(
            path("config.json"),
            r#"{"audit": {"max_size_mb": 0.04, "max_files": 2}}"#,
        )
        .unwrap();
        std::thread::scope(|scope| (0..22).for_each(|_| drop(scope.spawn(|| record_one(&state)))));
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
                let (mut edited, mut removed, mut moved) =
                    (lines.clone(), lines.clone(), lines.clone());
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
            let (state, head) = (
                State::open(scratch.path()).unwrap(),
                scratch.path().join("audit.head"),
            );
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
                fault(None).contains("line 2: audit.head was lost")
                    && !fault(Some(&before)).is_empty()
            );
            let accepted = verify(&state, None).unwrap().head;
            record_one(&state);
            assert_eq!(fault(Some(&accepted)), "");
        }
    }

    #[test]
    fn a_full_log_is_rotated() {
        let scratch = tempfile::tempdir().unwrap();
        let (state, path) = (
            State::open(scratch.path()).unwrap(),
            scratch.path().join(FILE),
        );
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
}
