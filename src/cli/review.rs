//! `agentnode diff`, `apply` and `discard`

use std::io::{self, BufWriter, IsTerminal};
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::{console, signals};
use crate::app::review::{self, here, only_one_here};
use crate::error::{Code, Context, Error, Result};
use crate::policy::Name;
use crate::sandbox::Runner;
use crate::state::{State, sessions};
use crate::text::{count, size};
use crate::workspace::{self, Pending, Review, Style, Summary};

#[derive(clap::Args)]
pub struct Which {
    /// A turn's id or a session; for `diff` and `apply`, also a patch file [default: the one with pending changes for this directory]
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
    /// The same, as JSON
    #[arg(long)]
    json: bool,
    /// Print a whole patch, binary files included
    #[arg(long, conflicts_with_all = ["stat", "json"])]
    binary: bool,
    #[command(flatten)]
    which: Which,
}

#[derive(clap::Args)]
pub struct ApplyOptions {
    /// Show each file's change, and ask
    #[arg(short, long)]
    interactive: bool,
    /// Make a branch with the agent's commits and changes, and leave your files alone
    #[arg(long, value_name = "NAME", conflicts_with_all = ["interactive", "paths", "skip_sensitive"])]
    branch: Option<String>,
    /// Also apply files that your machine would run or obey by itself
    #[arg(long)]
    apply_sensitive: bool,
    /// Leave those files pending, and apply the rest
    #[arg(long, conflicts_with = "apply_sensitive")]
    skip_sensitive: bool,
    #[command(flatten)]
    which: Which,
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

pub fn diff(state: &State, options: &DiffOptions) -> Result<u8> {
    let scratch;
    let found = match options.which.patch(state) {
        Some(patch) => {
            scratch = scratch_dir(state)?;
            read_patch(
                patch,
                &format!(
                    "`{}` can't be shown as changes to this directory",
                    patch.display()
                ),
                &scratch,
            )?
        }
        None => match options.which.find(state) {
            // As with `git diff`, having nothing to show is no failure.
            Err(error) if error.code == Code::NothingPending && options.which.turn.is_none() => {
                console::say(&error.message);
                None
            }
            found => Some(found?),
        },
    };
    let Some(pending) = found else {
        if options.json {
            console::print_json(&serde_json::json!({"turn": null, "files": []}));
        }
        return Ok(0);
    };
    let review = options.which.review(&pending)?;
    let summaries = || {
        (0..review.count())
            .map(|place| review.summary(place))
            .collect::<Result<Vec<_>>>()
    };
    if options.json {
        let (directory, files) = (pending.directory().to_string_lossy(), summaries()?);
        let (turn, session, has_commits) =
            (&pending.turn, pending.session(), pending.has_commits());
        console::print_json(
            &serde_json::json!({"turn": turn, "session": session, "directory": directory, "has_commits": has_commits, "files": files}),
        );
    } else if options.stat {
        stat(&summaries()?);
    } else {
        let style = if options.binary && !io::stdout().is_terminal() {
            Style::Exact { with_binary: true }
        } else {
            style()
        };
        review.write_diff(None, style, &mut BufWriter::new(io::stdout().lock()))?;
        flag_sensitive(&review);
    }
    Ok(0)
}

fn scratch_dir(state: &State) -> Result<TempDir> {
    tempfile::tempdir_in(state.dir("scratch")?)
        .context(Code::StateFailed, || "cannot make a temporary directory")
}

/// `None` if it changes nothing. `failure` starts the message of an error.
fn read_patch(patch: &Path, failure: &str, scratch: &TempDir) -> Result<Option<Pending>> {
    let read = workspace::read_patch(patch, &here()?, scratch.path());
    let pending = read.map_err(|error| Error {
        message: format!("{failure}: {}", error.message),
        ..error
    })?;
    if pending.is_none() {
        console::say(&format!("{} changes nothing", patch.display()));
    }
    Ok(pending)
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
        let names = super::summary::some_of(&paths, paths.len() as u64);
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
    let [added, removed] = [
        |it: &Summary| it.lines_added,
        |it: &Summary| it.lines_removed,
    ]
    .map(|lines| files.iter().filter_map(lines).sum::<usize>());
    console::print(&format!(
        "{}, +{added} -{removed}",
        count(files.len(), "file")
    ));
}

pub async fn apply(state: &State, options: &ApplyOptions) -> Result<u8> {
    let scratch = scratch_dir(state)?;
    let pending = match options.which.patch(state) {
        Some(patch) if options.branch.is_some() => {
            let fix = format!(
                "make the branch with git, and run `agentnode apply {}` on it",
                patch.display()
            );
            return Err(Error::new(
                Code::ApplyFailed,
                "`--branch` takes a turn or a session, not a patch",
            )
            .fix(fix));
        }
        Some(patch) => read_patch(
            patch,
            &format!("nothing of `{}` was applied", patch.display()),
            &scratch,
        )?,
        None => Some(options.which.find(state)?),
    };
    let Some(pending) = pending else { return Ok(0) };
    let what = if pending.is_patch() {
        pending.as_typed()
    } else {
        format!("turn {}", pending.turn)
    };
    if let Some(branch) = &options.branch {
        return recorded(state, "apply", &pending, || {
            let workspace::Branch {
                commits,
                unreviewed,
                with_unseen_versions: unseen,
            } = workspace::apply_as_branch(
                &pending,
                branch,
                options.apply_sensitive,
                scratch.path(),
            )?;
            if !unreviewed.is_empty() {
                let names = super::summary::some_of(&unreviewed, unreviewed.len() as u64);
                console::say(&format!(
                    "left out of the commits, as no change to them is pending: {names}"
                ));
            }
            if !unseen.is_empty() {
                let names = super::summary::some_of(&unseen, unseen.len() as u64);
                console::say(&format!(
                    "the agent's commits hold versions that `diff` didn't show, which `git log -p {branch}` does: {names}"
                ));
            }
            if let Some(session) = pending
                .session()
                .filter(|name| sessions::dir(state, name).exists())
            {
                console::say(&format!(
                    "the session `{session}` gets your files again: to go on from this work, check out {branch} first"
                ));
            }
            Ok(format!(
                "made the branch {branch} from {what}, with {}; your files are as they were",
                count(commits, "commit")
            ))
        });
    }
    let mut review = options.which.review(&pending)?;
    if review.count() == 0 && pending.has_commits() {
        return Err(Error::new(
            Code::ApplyFailed,
            format!("{what} made commits, and changed no file"),
        )
        .fix("keep them with `--branch NAME`, or discard them"));
    }
    if options.skip_sensitive || (options.interactive && !options.apply_sensitive) {
        if review.doubt().is_none() {
            flag_sensitive(&review);
        }
        review.skip_sensitive()?;
    }
    if options.interactive {
        choose(&mut review).await?;
    }
    let counts = pending.counts();
    let left = (counts.added + counts.modified + counts.deleted) as usize - review.count();
    recorded(state, "apply", &pending, || {
        if !options.apply_sensitive {
            review.refuse_sensitive()?;
        }
        let applied = crate::workspace::applying::apply(state, &review)?;
        applied
            .merged
            .iter()
            .for_each(|path| console::say(&format!("merged with your own edit: {path}")));
        let rest = if left > 0 {
            format!("; {} not applied", count(left, "file"))
        } else {
            String::new()
        };
        Ok(format!(
            "applied {what} in {}: {}{rest}",
            pending.directory().display(),
            applied.counts
        ))
    })
}

/// Nothing is written until every answer is in.
async fn choose(review: &mut Review<'_>) -> Result<()> {
    if !console::is_attended() {
        return Err(Error::usage(
            "`--interactive` needs a person at a terminal",
            "name the files instead: `agentnode apply -- PATH`",
        ));
    }
    let (mut chosen, mut place) = (std::collections::HashSet::new(), 0);
    while place < review.count() {
        review.write_diff(Some(place), style(), &mut io::stdout())?;
        let question = format!(
            "Apply {} ({} of {})? [y]es, [n]o, [a]ll the rest, [d]one, [q]uit",
            review.summary(place)?.path,
            place + 1,
            review.count()
        );
        match console::ask(&question).await.chars().next() {
            Some('y') => drop(chosen.insert(place)),
            Some('a') => {
                chosen.extend(place..review.count());
                break;
            }
            Some('d') => break,
            Some('q') => return Err(Error::new(Code::Interrupted, "nothing was applied")),
            _ => {}
        }
        place += 1;
    }
    review.keep(|place| chosen.contains(&place));
    Ok(())
}

pub async fn discard(runner: &Runner, which: &Which) -> Result<u8> {
    let state = &runner.state;
    if let Some(typed) = &which.turn
        && which.paths.is_empty()
        && super::ps::discard_wreck(runner, typed).await?
    {
        return Ok(0);
    }
    let pending = which.find(state)?;
    recorded(state, "discard", &pending, || {
        let counts = if which.paths.is_empty() {
            workspace::discard(&pending).map(|()| pending.counts())?
        } else {
            which.review(&pending)?.discard()?
        };
        Ok(format!(
            "discarded turn {} in {}: {counts}",
            pending.turn,
            pending.directory().display()
        ))
    })
}

/// `action` returns what to say.
fn recorded(
    state: &State,
    event: &'static str,
    pending: &Pending,
    action: impl FnOnce() -> Result<String>,
) -> Result<u8> {
    // A running turn would bring the same changes back when it ends.
    let _idle = pending
        .session()
        .map(|name| sessions::lock(state, name))
        .transpose()?;
    signals::hold_off();
    let result = action().map(|done| console::say(&done));
    let recorded = review::record(state, event, pending, &result);
    result.and(recorded).map(|()| 0)
}

impl Which {
    /// The file that was named, unless a turn or a session with pending changes has that name.
    fn patch(&self, state: &State) -> Option<&Path> {
        let typed = self.turn.as_deref()?;
        (Path::new(typed).is_file() && review::named(state, typed).is_err())
            .then_some(Path::new(typed))
    }

    fn find(&self, state: &State) -> Result<Pending> {
        self.look_up(state).inspect(|pending| {
            if pending.left_out() > 0 {
                let files = count(pending.left_out(), "file");
                console::say(&format!(
                    "these changes are incomplete: {files} went past the limits or found no room on the disk"
                ));
            }
        })
    }

    fn look_up(&self, state: &State) -> Result<Pending> {
        let Some(typed) = &self.turn else {
            return only_one_here(state);
        };
        if let Ok(name) = Name::parse(typed.trim())
            && let Ok(Some(record)) = sessions::Record::load(state, &name)
            && record.is_unfinished
            && sessions::lock(state, &name).is_ok()
        {
            console::say(&format!(
                "the last turn of `{name}` crashed; its next turn, or `agentnode collect {name}`, gathers what that changed"
            ));
        }
        review::named(state, typed)
    }

    /// From outside the workspace, paths start at its top.
    fn review<'a>(&self, pending: &'a Pending) -> Result<Review<'a>> {
        let start = here()
            .ok()
            .filter(|here| here.starts_with(pending.directory()))
            .unwrap_or(pending.directory().into());
        let mut review = Review::of(pending)?;
        review
            .narrow_to(
                &self
                    .paths
                    .iter()
                    .map(|path| start.join(path))
                    .collect::<Vec<_>>(),
            )
            .map(|()| review)
    }
}
