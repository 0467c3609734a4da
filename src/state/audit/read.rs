//! Finds lines in the current file of the audit log.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader};

use serde_json::Value;

use super::FILE;
use crate::error::{Code, Context, Result};
use crate::policy::Name;
use crate::state::State;

/// The last lines of the current file that match, oldest first. A line that was torn is skipped.
pub fn last(state: &State, count: usize, matches: impl Fn(&Value) -> bool) -> Result<Vec<Value>> {
    let path = state.root().join(FILE);
    let mut lines = VecDeque::new();
    let step = || format!("cannot read the audit log `{}`", path.display());
    let log = match File::open(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        log => log.context(Code::StateFailed, step)?,
    };
    for line in BufReader::new(log).split(b'\n') {
        let line = serde_json::from_slice::<Value>(&line.context(Code::StateFailed, step)?);
        if let Ok(line) = line
            && line.is_object()
            && matches(&line)
        {
            lines.push_back(line);
        }
        if lines.len() > count {
            lines.pop_front();
        }
    }
    Ok(lines.into())
}

/// Whether the current file has the line that ends this turn.
pub fn has_turn(state: &State, turn: &Name) -> bool {
    let path = state.root().join(FILE);
    let id = format!(r#""request_id":"{turn}""#);
    // A link to a device would never end.
    if !path.is_file() {
        return false;
    }
    let Ok(log) = File::open(path) else {
        return false;
    };
    let mut lines = BufReader::new(log).split(b'\n').map_while(Result::ok);
    lines.any(|line| {
        memchr::memmem::find(&line, id.as_bytes()).is_some()
            && serde_json::from_slice::<Value>(&line).is_ok_and(|line| line["event"] == "turn")
    })
}
