//! Notices that the user's checkout is no longer the one that a turn began on.

use std::io;
use std::path::Path;

use super::git::{answer, git};
use super::pending::Pending;

/// What to tell the user. `None` if nothing has changed, or git can't say: this stops no apply.
pub fn branch_drift(pending: &Pending) -> Option<String> {
    let base = pending.origin()?.base.as_deref();
    let root = pending.directory();
    let turn = &pending.turn;
    // With none, HEAD was detached or the turn is from a release that noted no branch.
    if let Some(began_on) = pending.branch() {
        let reference = ask(root, &["symbolic-ref", "--quiet", "HEAD"]).ok()?;
        let reference = reference.as_deref();
        match reference.and_then(|name| name.strip_prefix("refs/heads/")) {
            Some(branch) if branch == began_on => {}
            Some(branch) => {
                return Some(format!(
                    "turn {turn} began on the branch {began_on}, and {branch} is checked out now"
                ));
            }
            None => {
                return Some(format!(
                    "turn {turn} began on the branch {began_on}, and HEAD is detached now"
                ));
            }
        }
    }
    let head = ask(root, &["rev-parse", "--verify", "--quiet", "HEAD"]).ok()?;
    if head.as_deref() == base {
        return None;
    }
    Some(format!(
        "HEAD has moved since turn {turn} began, from {} to {}",
        short(base),
        short(head.as_deref())
    ))
}

fn ask(root: &Path, question: &[&str]) -> io::Result<Option<String>> {
    let said = answer(git(root).args(question))?;
    Ok(said.map(|said| String::from_utf8_lossy(&said).trim_end().to_owned()))
}

fn short(commit: Option<&str>) -> String {
    format!("{:.12}", commit.unwrap_or("no commit"))
}
