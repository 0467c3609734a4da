//! `agentnode apply` and `discard`

use super::{Which, flag_sensitive, interactive};
use crate::app::collect::Wreck;
use crate::app::review::{self, Done, Outcome, Reviewer, origin_of};
use crate::cli::console::{self, some_of};
use crate::cli::{FAILED, signals};
use crate::error::Result;
use crate::policy::Name;
use crate::sandbox::Runner;
use crate::state::State;
use crate::text::count;
use crate::workspace::{Branch, Pending, Review};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  # Apply all that is pending for this directory.
  agentnode apply
  # Apply the changes beneath src, and leave the rest pending.
  agentnode apply -- src
  # Put the changes on a new branch.
  agentnode apply --branch fix-tests")]
pub struct ApplyOptions {
    /// Show each hunk, and ask
    #[arg(short, long)]
    interactive: bool,
    /// Make a branch with the agent's commits and changes, and leave your files alone
    #[arg(
        long,
        value_name = "NAME",
        conflicts_with_all = ["interactive", "paths", "skip_sensitive"]
    )]
    branch: Option<String>,
    /// Where your edits and the turn's collide, write both between markers, and exit 1
    #[arg(long, conflicts_with = "branch")]
    conflict_markers: bool,
    /// Also apply files that your machine would run or obey by itself
    #[arg(long)]
    apply_sensitive: bool,
    /// Leave such files pending, and apply the rest
    #[arg(long, conflicts_with = "apply_sensitive")]
    skip_sensitive: bool,
    #[command(flatten)]
    which: Which,
}

pub async fn apply(state: &State, given: ApplyOptions) -> Result<u8> {
    let options = review::ApplyOptions {
        branch: given.branch,
        is_interactive: given.interactive,
        marks_conflicts: given.conflict_markers,
        applies_sensitive: given.apply_sensitive,
        skips_sensitive: given.skip_sensitive,
    };
    match review::apply(state, &given.which.into(), &options, &AtTerminal).await? {
        Outcome::Clean => Ok(0),
        Outcome::Conflicts => Ok(FAILED),
    }
}

pub async fn discard(runner: &Runner, which: Which) -> Result<u8> {
    match review::discard(runner, &which.into(), &AtTerminal).await? {
        Some((name, Wreck::DamagedSession)) => console::say(&format!(
            "removed the damaged session {name}; any changes of its turns are still pending"
        )),
        Some((name, Wreck::CrashedTurn)) => {
            console::say(&format!(
                "discarded turn {name}, whose changes were never gathered"
            ));
        }
        None => {}
    }
    Ok(0)
}

struct AtTerminal;

impl Reviewer for AtTerminal {
    fn skipping_sensitive(&self, review: &Review<'_>) {
        flag_sensitive(review);
    }

    async fn choose(&self, review: &mut Review<'_>) -> Result<()> {
        interactive::choose(review).await
    }

    fn before_writing(&self) {
        signals::hold_off();
    }

    fn done(&self, pending: &Pending, done: Done<'_>) {
        let origin = origin_of(pending);
        let directory = pending.directory().display();
        match done {
            Done::Applied {
                counts,
                merged,
                marked,
                left,
                partial,
            } => {
                for path in merged {
                    console::say(&format!("merged with your own edit: {path}"));
                }
                for path in &marked {
                    console::say(&format!("conflict markers in: {path}"));
                }
                let mut line = format!("applied {origin} in {directory}: {counts}");
                if partial > 0 {
                    line += &format!("; {} only in part", count(partial, "file"));
                }
                if left > partial {
                    line += &format!("; {} not applied", count(left - partial, "file"));
                }
                console::say(&line);
                if !marked.is_empty() {
                    console::say(&format!(
                        "resolve the conflicts in {}, or take it all back with `agentnode undo`",
                        count(marked.len(), "file")
                    ));
                }
            }
            Done::Branched {
                name,
                branch,
                session,
            } => announce_branch(name, &branch, session, &origin),
            Done::Discarded(counts) => {
                console::say(&format!(
                    "discarded turn {} in {directory}: {counts}",
                    pending.turn
                ));
            }
        }
    }
}

fn announce_branch(name: &str, branch: &Branch, session: Option<&Name>, origin: &str) {
    if !branch.unreviewed.is_empty() {
        let names = some_of(&branch.unreviewed);
        console::say(&format!(
            "left out of the commits, as no change to them is pending: {names}"
        ));
    }
    if !branch.with_unseen_versions.is_empty() {
        let names = some_of(&branch.with_unseen_versions);
        console::say(&format!(
            "the agent's commits hold versions that `diff` didn't show, which `git log -p {name}` does: {names}"
        ));
    }
    if let Some(session) = session {
        console::say(&format!(
            "the session `{session}` gets your files again: to go on from this work, check out {name} first"
        ));
    }
    let commits = count(branch.commits, "commit");
    console::say(&format!(
        "made the branch {name} from {origin}, with {commits}; your files are as they were"
    ));
}
