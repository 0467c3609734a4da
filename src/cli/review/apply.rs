//! `agentnode apply` and `discard`

use super::{Which, flag_sensitive, interactive};
use crate::app::collect::Wreck;
use crate::app::review::{self, Done, Outcome, Reviewer, origin_of};
use crate::cli::{FAILED, console, signals};
use crate::error::Result;
use crate::policy::Name;
use crate::sandbox::Runner;
use crate::state::State;
use crate::text::count;
use crate::workspace::{Branches, Pending, Review};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  # Apply all that is pending for this directory.
  agentnode apply
  # Apply the changes beneath src, and leave the rest pending.
  agentnode apply -- src
  # Put the changes on a branch, ready to push.
  agentnode apply --branch fix-tests
  # The same, as one commit.
  agentnode apply --branch fix-tests --squash -m 'Fix the tests'")]
pub struct ApplyOptions {
    /// Make the files as they stood at this step of `agentnode show`, or at the `end`
    #[arg(long, value_name = "N")]
    step: Option<String>,
    /// Show each hunk, and ask
    #[arg(short, long)]
    interactive: bool,
    /// Commit the agent's work in your name: on a new branch, or on the one that this work made
    #[arg(
        long,
        value_name = "NAME",
        conflicts_with_all = ["interactive", "paths", "skip_sensitive"]
    )]
    branch: Option<String>,
    /// Make one commit of it all
    #[arg(long, requires = "branch")]
    squash: bool,
    /// The message of that commit, or of the one for what the agent left uncommitted
    #[arg(short, long, requires = "branch", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    message: Option<String>,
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
        is_squashed: given.squash,
        message: given.message,
        is_interactive: given.interactive,
        marks_conflicts: given.conflict_markers,
        applies_sensitive: given.apply_sensitive,
        skips_sensitive: given.skip_sensitive,
    };
    let selection = given.which.at_step(given.step.as_deref(), false)?;
    match review::apply(state, &selection, &options, &AtTerminal).await? {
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
                branches,
            } => {
                for notice in branches.iter().flat_map(Branches::notices) {
                    console::say(&notice);
                }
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
                branches,
                session,
            } => announce_branch(name, &branches, session, &origin),
            Done::Discarded(counts) => {
                console::say(&format!(
                    "discarded turn {} in {directory}: {counts}",
                    pending.turn
                ));
            }
        }
    }
}

fn announce_branch(name: &str, branches: &Branches, session: Option<&Name>, origin: &str) {
    for notice in branches.notices() {
        console::say(&notice);
    }
    if branches.is_message_unused {
        console::say(
            "your message wasn't used, as the agent had committed everything; `--squash` would use it",
        );
    }
    if branches.is_rewritten && branches.is_new {
        console::say(&format!(
            "the agent rewrote or left your history, so {name} doesn't have the commit that the turn began on"
        ));
    } else if branches.is_rewritten {
        console::say(&format!(
            "the agent rewrote the history of {name}; if you have pushed it, push again with `--force-with-lease`"
        ));
    }
    if branches.has_operation {
        console::say(&format!(
            "{name} has the result; if your own merge or rebase is still under way, you can abort it"
        ));
    }
    let commits = count(branches.commits, "commit");
    let files = if branches.refs.iter().any(|moved| moved.has_index) {
        "it is checked out, so your files have them too"
    } else {
        "your files are as they were"
    };
    if branches.is_new {
        console::say(&format!(
            "made the branch {name} from {origin}, with {commits}; {files}"
        ));
    } else if branches.is_rewritten {
        console::say(&format!(
            "replaced the branch {name} from {origin}, with {commits}; {files}"
        ));
    } else {
        console::say(&format!(
            "added {commits} to the branch {name} from {origin}; {files}"
        ));
    }
    if let Some(session) = session {
        console::say(&format!("the session `{session}` goes on from {name}"));
    }
}
