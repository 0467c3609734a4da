//! `agentnode diff`

use std::io::{ErrorKind, Write};

use serde_json::json;

use super::{Which, flag_sensitive, pager, style};
use crate::app::review::ShownCommits;
use crate::cli::console;
use crate::error::{Code, Error, Result};
use crate::state::State;
use crate::terminal::ci_log::defused;
use crate::text::{count, escape, size};
use crate::workspace::{Detail, Review, Style, Summary};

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
    /// Also show what each of the agent's commits changes
    #[arg(long, conflicts_with_all = ["stat", "json", "binary", "paths"])]
    commits: bool,
    /// Show the files as they stood at this step of `agentnode show`, or at the `end`
    #[arg(long, value_name = "N", conflicts_with = "commits")]
    step: Option<String>,
    /// Leave out what was changed before that step; without `--step`, before the turn
    #[arg(long, conflicts_with = "commits")]
    alone: bool,
    /// Print straight to the terminal
    #[arg(long)]
    no_pager: bool,
    #[command(flatten)]
    which: Which,
}

pub fn diff(state: &State, options: DiffOptions) -> Result<u8> {
    let selection = options
        .which
        .at_step(options.step.as_deref(), options.alone)?;
    let Some(shown) = selection.to_show(state)? else {
        if options.json {
            console::print_json(&json!({"turn": null, "files": [], "commits": []}));
        }
        return Ok(0);
    };
    let pending = &shown.pending;
    let mut review = selection.review(pending)?;
    let mut log = None;
    // A whole patch is the one that `run --patch` writes, which has each file's content.
    if !options.binary {
        review.find_renames(state);
        log = selection.commits(state, pending)?;
    }
    if options.json {
        console::print_json(&json!({
            "turn": pending.turn,
            "session": pending.session(),
            "directory": pending.directory().to_string_lossy(),
            "has_commits": pending.has_commits(),
            "files": review.summaries_by_path()?,
            "commits": log.as_ref().map(|shown| shown.log.listed()).unwrap_or_default(),
        }));
        return Ok(0);
    }
    let pager = if options.no_pager {
        None
    } else {
        pager::users_choice()
    };
    if options.stat {
        let files = review.summaries()?;
        pager::show(pager, |out| {
            write_commits(log.as_ref(), Detail::Subjects, out)?;
            write_stat(&files, out);
            Ok(())
        })?;
    } else {
        let detail = if options.commits {
            Detail::Patches
        } else {
            Detail::Messages
        };
        pager::show(pager, |out| {
            write_commits(log.as_ref(), detail, out)?;
            write_changes(&review, options.binary, out)
        })?;
        // Once the pager has ended, so that it is the last thing on the screen.
        flag_sensitive(&review);
    }
    Ok(0)
}

fn write_commits(shown: Option<&ShownCommits>, detail: Detail, out: &mut dyn Write) -> Result<()> {
    let Some(shown) = shown else {
        return Ok(());
    };
    let colour = matches!(style(), Style::Terminal { colour: true });
    match shown.log.write(detail, colour, out) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(Error::new(
            Code::OutputFailed,
            format!("cannot show the agent's commits: {error}"),
        )
        .fix("`agentnode diff -- .` shows the files alone")),
        _ => Ok(()),
    }
}

fn write_changes(review: &Review<'_>, with_binary: bool, out: &mut dyn Write) -> Result<()> {
    let style = match style() {
        Style::Exact { .. } => Style::Exact { with_binary },
        style => style,
    };
    review.write_diff(style, out)
}

fn write_stat(files: &[Summary], out: &mut dyn Write) {
    let width = files
        .iter()
        .map(|file| file.path.chars().count())
        .max()
        .unwrap_or(0)
        .min(60);
    // As in `console`, a closed stream is no failure.
    let mut print = |line: String| _ = out.write_all(&defused(escape(&line) + "\n"));
    for file in files {
        let lines = file
            .lines_added
            .zip(file.lines_removed)
            .map(|(added, removed)| format!("+{added} -{removed}"));
        let lines = lines.unwrap_or(format!("binary, {}", size(file.size.unwrap_or(0))));
        print(format!(
            "{:8} {:width$}  {lines}{}",
            file.status,
            file.path,
            if file.sensitive { "  sensitive" } else { "" }
        ));
    }
    let added: usize = files.iter().filter_map(|file| file.lines_added).sum();
    let removed: usize = files.iter().filter_map(|file| file.lines_removed).sum();
    print(format!(
        "{}, +{added} -{removed}",
        count(files.len(), "file")
    ));
}
