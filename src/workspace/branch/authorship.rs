//! Who a new commit is by, and what it says. Each is the user's, with a trailer for the agent.

use std::collections::HashSet;
use std::io;

use super::plan::Kind;
use super::work::Work;
use crate::workspace::commits::Commit;
use crate::workspace::git::{git, line, output_given};

/// Who commits in a turn, and here for a user who has given git no name.
const NOBODY: &str = "agentnode <agentnode@localhost>";
const LONGEST_SUBJECT: usize = 72;
const MAX_EARLIER_AUTHORS: &str = "--max-count=20000";

pub struct Authorship<'a> {
    work: &'a Work<'a>,
    /// The user, and the time now.
    author: String,
    pub committer: String,
    /// The author lines of the commits that were sent. An amended or rebased commit keeps its own.
    earlier: HashSet<Vec<u8>>,
    /// The author line and the message of a cherry-pick that is left to be committed.
    picked: Option<(String, String)>,
    trailer: String,
    /// What the user gave with `-m`.
    given: Option<&'a str>,
}

impl<'a> Authorship<'a> {
    pub fn of(work: &'a Work<'a>, agent: Option<&str>, given: Option<&'a str>) -> io::Result<Self> {
        let root = &work.repository.dir;
        let user = |role: &str| {
            let now = jiff::Timestamp::now().as_second();
            line(git(root).args(["var", role])).unwrap_or(format!("{NOBODY} {now} +0000"))
        };
        let mut earlier = HashSet::new();
        if work
            .commits
            .iter()
            .any(|commit| !commit.author.starts_with(NOBODY.as_bytes()))
        {
            let sent: String = work
                .origin
                .tips
                .iter()
                .chain(&work.origin.base)
                .map(|id| format!("{id}\n"))
                .collect();
            let mut list = git(root);
            list.args([
                "rev-list",
                MAX_EARLIER_AUTHORS,
                "--date=raw",
                "--format=%an <%ae> %ad",
            ]);
            let listing = output_given(
                list.args(["--ignore-missing", "--stdin"]),
                sent.as_bytes(),
                work.scratch,
            )?;
            earlier.extend(
                listing
                    .split(|byte| *byte == b'\n')
                    .filter(|row| row.contains(&b'<'))
                    .map(Vec::from),
            );
        }
        let mut picked = None;
        if let Some(id) = work
            .history
            .picked
            .as_ref()
            .filter(|_| !work.origin.has_stand_ins())
        {
            let mut log = git(root);
            log.args([
                "log",
                "-1",
                "--no-show-signature",
                "--date=raw",
                "--format=%an <%ae> %ad%n%B",
                id,
                "--",
            ]);
            picked = line(&mut log)?
                .split_once('\n')
                .map(|(author, message)| (author.into(), message.into()));
        }
        Ok(Self {
            work,
            picked,
            author: user("GIT_AUTHOR_IDENT"),
            committer: user("GIT_COMMITTER_IDENT"),
            earlier,
            trailer: match agent {
                Some(agent) => format!("Assisted-by: {} (agentnode)", crate::text::escape(agent)),
                None => "Assisted-by: agentnode".into(),
            },
            given,
        })
    }

    /// An agent can't put a commit in the name of someone whose work it didn't get.
    pub fn author(&self, kind: &Kind<'_>) -> Vec<u8> {
        let commit = match (kind, &self.picked) {
            (Kind::Agents(commit), _) => commit,
            (Kind::Uncommitted, Some((author, _))) => return author.clone().into(),
            _ => return self.author.clone().into(),
        };
        if self.earlier.contains(&commit.author) {
            return commit.author.clone();
        }
        match (self.author.rsplit_once("> "), date_of(commit)) {
            (Some((user, _)), Some(date)) => format!("{user}> {date}").into(),
            _ => self.author.clone().into(),
        }
    }

    pub fn message(&self, kind: &Kind<'_>) -> String {
        let text = |commit: &Commit| {
            String::from_utf8_lossy(&commit.message)
                .replace('\0', "")
                .trim()
                .to_owned()
        };
        let mut message = match (kind, self.given) {
            (Kind::Agents(commit), _) => text(commit),
            (_, Some(given)) => given.trim().into(),
            (Kind::Squashed(commits), None) => commits
                .iter()
                .map(|commit| text(commit))
                .collect::<Vec<_>>()
                .join("\n\n"),
            (Kind::Uncommitted, None) => self.message_of_operation().unwrap_or_default(),
        };
        if message.is_empty() {
            message = self.usual_message();
        }
        with_trailer(&message, &self.trailer)
    }

    fn message_of_operation(&self) -> Option<String> {
        let history = &self.work.history;
        if history.merge_heads.is_empty() {
            self.picked.as_ref().map(|(_, message)| message.clone())
        } else {
            history.merge_message.clone()
        }
    }

    fn usual_message(&self) -> String {
        let pending = self.work.review.pending;
        match (pending.prompt(), &pending.patch) {
            (Some(prompt), _) if prompt.chars().count() > LONGEST_SUBJECT => {
                format!("{prompt:.*}...", LONGEST_SUBJECT - 3)
            }
            (Some(prompt), _) => prompt.into(),
            (None, Some(patch)) => format!(
                "Changes of {}",
                patch.file_name().unwrap_or_default().display()
            ),
            (None, None) => format!("Changes of turn {}", pending.turn),
        }
    }
}

/// `None` unless it is one that git accepts.
fn date_of(commit: &Commit) -> Option<String> {
    let author = String::from_utf8_lossy(&commit.author);
    let (seconds, zone) = author.rsplit_once("> ")?.1.split_once(' ')?;
    let seconds: u32 = seconds.parse().ok()?;
    let zone = zone
        .parse::<i16>()
        .ok()
        .filter(|zone| (-1400..=1400).contains(zone))?;
    Some(format!("{seconds} {zone:+05}"))
}

/// Git reads trailers from the last paragraph alone, so ours joins any that are there.
fn with_trailer(message: &str, trailer: &str) -> String {
    let last = message.rsplit_once("\n\n").map(|(_, last)| last);
    let is_trailer = |line: &str| {
        line.split_once(": ")
            .is_some_and(|(key, _)| !key.contains(' '))
    };
    match last {
        Some(last) if last.lines().any(|line| line == trailer) => format!("{message}\n"),
        Some(last) if last.lines().all(is_trailer) => format!("{message}\n{trailer}\n"),
        _ => format!("{message}\n\n{trailer}\n"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_trailer_joins_others_and_is_never_repeated() {
        for (message, whole) in [
            ("fix: it", "fix: it\n\nT: x\n"),
            ("Fix\n\nSee this: that", "Fix\n\nSee this: that\n\nT: x\n"),
            ("Fix\n\nCloses: #1", "Fix\n\nCloses: #1\nT: x\n"),
            ("Fix\n\nT: x", "Fix\n\nT: x\n"),
        ] {
            assert_eq!(with_trailer(message, "T: x"), whole);
        }
    }
}
