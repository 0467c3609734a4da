//! `agentnode diff`, `apply` and `discard`

use std::collections::HashSet;
use std::io::{self, BufWriter, IsTerminal};
use std::path::PathBuf;

use serde_json::json;

use super::console::some_of;
use super::{console, signals};
use crate::app::collect::Wreck;
use crate::app::review::{self, Done, Reviewer, Selection, origin_of};
use crate::error::{Code, Error, Result};
use crate::policy::Name;
use crate::sandbox::Runner;
use crate::state::State;
use crate::text::{count, size};
use crate::workspace::{Branch, Pending, Review, Style, Summary};

#[derive(clap::Args)]
pub struct Which {
    /// A turn's id or a session; for `diff` and `apply`, also a patch file [default: the one with
    /// pending changes for this directory]
    #[arg(value_name = "TURN|SESSION")]
    turn: Option<String>,
    /// Only the changes at or beneath these paths
    #[arg(last = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
}

#[derive(clap::Args)]
pub struct DiffOptions {
    /// List the files, with the lines added and removed
    #[arg(long, conflicts_with = "json")]
    stat: bool,
    /// Print that list as JSON
    #[arg(long)]
    json: bool,
    /// Print a whole patch, binary files included
    #[arg(long, conflicts_with_all = ["stat", "json"])]
    binary: bool,
    #[command(flatten)]
    which: Which,
}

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
    /// Show each file's change, and ask
    #[arg(short, long)]
    interactive: bool,
    /// Make a branch with the agent's commits and changes, and leave your files alone
    #[arg(
        long,
        value_name = "NAME",
        conflicts_with_all = ["interactive", "paths", "skip_sensitive"]
    )]
    branch: Option<String>,
    /// Also apply files that your machine would run or obey by itself
    #[arg(long)]
    apply_sensitive: bool,
    /// Leave such files pending, and apply the rest
    #[arg(long, conflicts_with = "apply_sensitive")]
    skip_sensitive: bool,
    #[command(flatten)]
    which: Which,
}

impl From<Which> for Selection {
    fn from(which: Which) -> Self {
        Self {
            name: which.turn,
            paths: which.paths,
            tell: console::say,
        }
    }
}

fn style() -> Style {
    let stdout = io::stdout();
    if stdout.is_terminal() {
        Style::Terminal {
            colour: console::has_colour(&stdout),
        }
    } else {
        Style::Exact { with_binary: false }
    }
}

pub fn diff(state: &State, options: DiffOptions) -> Result<u8> {
    let selection = Selection::from(options.which);
    let Some(shown) = selection.to_show(state)? else {
        if options.json {
            console::print_json(&json!({"turn": null, "files": []}));
        }
        return Ok(0);
    };
    let pending = &shown.pending;
    let review = selection.review(pending)?;
    if options.json {
        console::print_json(&json!({
            "turn": pending.turn,
            "session": pending.session(),
            "directory": pending.directory().to_string_lossy(),
            "has_commits": pending.has_commits(),
            "files": summaries(&review)?,
        }));
    } else if options.stat {
        stat(&summaries(&review)?);
    } else {
        let style = match style() {
            Style::Exact { .. } => Style::Exact {
                with_binary: options.binary,
            },
            style => style,
        };
        review.write_diff(None, style, &mut BufWriter::new(io::stdout().lock()))?;
        flag_sensitive(&review);
    }
    Ok(0)
}

fn summaries(review: &Review<'_>) -> Result<Vec<Summary>> {
    (0..review.count())
        .map(|place| review.summary(place))
        .collect()
}

pub fn flag_sensitive(review: &Review<'_>) {
    if let Some(doubt) = review.doubt() {
        return console::say(&format!(
            "cannot tell which files your machine would run or obey, so all need `--apply-sensitive`: {doubt}"
        ));
    }
    let paths: Vec<_> = review
        .sensitive_paths()
        .iter()
        .map(ToString::to_string)
        .collect();
    if !paths.is_empty() {
        let names = some_of(&paths);
        console::say(&format!(
            "your machine would run or obey these by itself, so they need `--apply-sensitive`: {names}"
        ));
    }
}

fn stat(files: &[Summary]) {
    let width = files
        .iter()
        .map(|file| file.path.chars().count())
        .max()
        .unwrap_or(0)
        .min(60);
    for file in files {
        let lines = file
            .lines_added
            .zip(file.lines_removed)
            .map(|(added, removed)| format!("+{added} -{removed}"));
        let lines = lines.unwrap_or(format!("binary, {}", size(file.size.unwrap_or(0))));
        console::print(&format!(
            "{:8} {:width$}  {lines}{}",
            file.status,
            file.path,
            if file.sensitive { "  sensitive" } else { "" }
        ));
    }
    let added: usize = files.iter().filter_map(|file| file.lines_added).sum();
    let removed: usize = files.iter().filter_map(|file| file.lines_removed).sum();
    console::print(&format!(
        "{}, +{added} -{removed}",
        count(files.len(), "file")
    ));
}

pub async fn apply(state: &State, given: ApplyOptions) -> Result<u8> {
    let options = review::ApplyOptions {
        branch: given.branch,
        is_interactive: given.interactive,
        applies_sensitive: given.apply_sensitive,
        skips_sensitive: given.skip_sensitive,
    };
    review::apply(state, &given.which.into(), &options, &AtTerminal).await?;
    Ok(0)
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

    /// Nothing is written until every answer is in.
    async fn choose(&self, review: &mut Review<'_>) -> Result<()> {
        if !console::is_attended() {
            return Err(Error::usage(
                "`--interactive` needs a person at a terminal",
                "name the files instead: `agentnode apply -- PATH`",
            ));
        }
        let mut chosen = HashSet::new();
        for place in 0..review.count() {
            review.write_diff(Some(place), style(), &mut io::stdout())?;
            let question = format!(
                "Apply {} ({} of {})? [y]es, [n]o, [a]ll the rest, [d]one, [q]uit",
                review.summary(place)?.path,
                place + 1,
                review.count()
            );
            match console::ask(&question).await.chars().next() {
                Some('y') => {
                    chosen.insert(place);
                }
                Some('a') => {
                    chosen.extend(place..review.count());
                    break;
                }
                Some('d') => break,
                Some('q') => return Err(Error::new(Code::Interrupted, "nothing was applied")),
                _ => {}
            }
        }
        review.keep(|place| chosen.contains(&place));
        Ok(())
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
                left,
            } => {
                for path in merged {
                    console::say(&format!("merged with your own edit: {path}"));
                }
                let mut line = format!("applied {origin} in {directory}: {counts}");
                if left > 0 {
                    line += &format!("; {} not applied", count(left, "file"));
                }
                console::say(&line);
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
