//! The form of `run` that has `--check`.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};

use super::options::Options;
use super::status::StatusLines;
use super::{reads_input, standard_streams};
use crate::app::attempts::{self, Entry, MAX_ATTEMPTS, Order, Outcome};
use crate::app::triggers;
use crate::cli::prompter::Prompter;
use crate::cli::{console, signals, summary};
use crate::error::{Code, Context, Error, Result};
use crate::events::Events;
use crate::policy::{FromText, Name, PathPattern};
use crate::receipt::{Attempt, Verdict};
use crate::sandbox::Runner;
use crate::state::State;
use crate::terminal::Output;
use crate::terminal::ci_log::defused;
use crate::text::escape;
use crate::turn::{Io, Recording, Report};

const LINES_SHOWN: usize = 8;
const BYTES_READ: i64 = 8 << 10;

/// What one of several attempts printed. They would garble one terminal.
struct Logs {
    stdout: File,
    stderr: File,
    of_check: File,
}

impl Options {
    /// One for each agent, unless it is given.
    fn attempt_count(&self) -> usize {
        self.attempts.unwrap_or(self.grants.agent.len().max(1))
    }

    pub(super) fn check_attempts(&self, has_prompt: bool) -> Result<()> {
        let Some(check) = &self.check else {
            return Ok(());
        };
        let count = self.attempt_count();
        let refuse = |cause: &str, fix: &str| Err(Error::usage(cause, fix));
        if check.trim().is_empty() {
            return refuse(
                "`--check` is empty, so anything would pass",
                "give a command",
            );
        }
        if !(1..=MAX_ATTEMPTS).contains(&count) {
            return refuse(
                &format!("`--attempts` takes 1 to {MAX_ATTEMPTS}"),
                "give such a number",
            );
        }
        if count < self.grants.agent.len() {
            return refuse(
                "there are more agents than attempts",
                "raise `--attempts`, or leave it out",
            );
        }
        if count > 1 && (self.session.is_some() || self.detach || self.grants.has_outputs()) {
            return refuse(
                "several attempts can't share `--session`, `--detach` or `--output`",
                "leave that out; `--from TURN` goes on with the one that is chosen",
            );
        }
        if count > 1 && !has_prompt && self.command.is_empty() {
            return refuse("several attempts can't share a terminal", "give a prompt");
        }
        self.protected().map(drop)
    }

    fn protected(&self) -> Result<Vec<String>> {
        let patterns = self.protect.iter().map(|glob| PathPattern::from_text(glob));
        patterns.map(|pattern| Ok(pattern?.0)).collect()
    }

    /// `alone` is for the only attempt of a turn in the background.
    pub(super) async fn run_attempts(
        &mut self,
        runner: &Runner,
        events: Events,
        prompt: Option<OsString>,
        attended: bool,
        mut alone: Option<Io>,
    ) -> Result<u8> {
        let state = &runner.state;
        let count = self.attempt_count();
        let logs = (0..count).filter(|_| count > 1).map(|_| Logs::new(state));
        let logs: Vec<_> = logs.collect::<Result<_>>()?;
        let prompter = Prompter::default();
        let status = StatusLines::default();
        let recording = self.recording(prompter.listen(state, events));
        let stem = recording.id.clone().unwrap_or(Name::random().to_string());

        let agents = std::mem::take(&mut self.grants.agent);
        let mut entries = Vec::new();
        for place in 0..count {
            self.grants.agent = Vec::from_iter(agents.iter().cycle().nth(place).cloned());
            // Several attempts run on their own, so each has a time limit and breakers.
            let grants = self.resolve(runner, attended && count == 1).await;
            let request = grants.and_then(|grants| self.request(grants, prompt.clone()));
            if let (0, Ok(request)) = (place, &request) {
                attempts::warn_of_unmatched(state, &request.grants.policy, &self.protected()?);
            }
            let mut recording = recording.clone();
            let mut io = match (logs.get(place), alone.take()) {
                (Some(logs), _) => {
                    recording.id = Some(format!("{stem}-{}", place + 1));
                    Io::detached(log(&logs.stdout), log(&logs.stderr))
                }
                (None, Some(io)) => io,
                (None, None) => standard_streams(request.as_ref().is_ok_and(reads_input)),
            };
            io.shows_news = !self.quiet;
            if !self.quiet && io.terminal.is_none() {
                let label = (count > 1).then(|| format!("attempt {}", place + 1));
                recording.events = status.listen(state, label, recording.events);
            }
            let is_refused = request.is_err();
            entries.push(Entry {
                recording,
                request,
                io: io.controlled_by(signals::forward()),
            });
            // The others would be refused too, or would spend for a run that isn't as it was asked.
            if is_refused {
                entries.drain(..place);
                break;
            }
        }

        let stderr = entries[0].io.stderr.again();
        let io_of_check = |number: usize| {
            let output = match logs.get(number - 1) {
                Some(logs) => log(&logs.of_check),
                None => stderr.again(),
            };
            status.note_check(number - 1);
            Io::detached(output.again(), output).controlled_by(signals::forward())
        };
        let order = Order {
            check: self.check.clone().unwrap_or_default(),
            protect: self.protected()?,
            handling: self.handling(),
            receipt_copy: checked_copy_path(&recording)?,
            io_of_check: &io_of_check,
        };
        let outcome = attempts::run(runner, &order, entries).await;
        drop(status);
        let main = &outcome.reports[outcome.main];
        triggers::note_turn_ended(state, main);
        if outcome.reports.len() > 1 {
            show_others(&outcome, &logs, self.quiet);
        }
        summary::show(state, main, self.quiet);
        Ok(main.exit_status())
    }
}

fn checked_copy_path(recording: &Recording) -> Result<Option<std::path::PathBuf>> {
    if let Some(path) = &recording.receipt_copy {
        crate::receipt::check_copy_path(path)?;
    }
    Ok(recording.receipt_copy.clone())
}

fn log(file: &File) -> Output {
    match file.try_clone() {
        Ok(file) => Output::log(file, false),
        Err(_) => Output::default(),
    }
}

impl Logs {
    fn new(state: &State) -> Result<Self> {
        let scratch = state.dir("scratch")?;
        let file = || {
            let named = tempfile::Builder::new().append(true).tempfile_in(&scratch);
            let file = named.map(tempfile::NamedTempFile::into_file);
            file.context(Code::StateFailed, || "cannot make a temporary file")
        };
        Ok(Self {
            stdout: file()?,
            stderr: file()?,
            of_check: file()?,
        })
    }
}

/// The chosen attempt's own words, and why each other did not pass.
fn show_others(outcome: &Outcome, logs: &[Logs], quiet: bool) {
    for (place, (report, logs)) in outcome.reports.iter().zip(logs).enumerate() {
        let check = report.receipt.check.as_ref();
        let row = check.and_then(|check| check.of(&report.receipt.id));
        match row.map(|row| row.result) {
            Some(Verdict::Passed) if place == outcome.main => print_whole(&logs.stdout),
            Some(Verdict::Passed) => {}
            _ if quiet && report.errors.is_empty() => {}
            _ => explain(place + 1, report, row, logs),
        }
        if place != outcome.main {
            summary::tell_of_protected(report);
            for error in &report.errors {
                console::report(error);
            }
        }
    }
}

fn explain(number: usize, report: &Report, row: Option<&Attempt>, logs: &Logs) {
    let (cause, lines) = match row.and_then(|row| row.check_status) {
        Some(_) if report.was_stopped() => ("its check was interrupted".into(), Vec::new()),
        Some(status) => (
            format!("its check exited {status}"),
            last_lines(&logs.of_check),
        ),
        None if report.receipt.outcome.exit_code.is_none() => ("it did not run".into(), Vec::new()),
        None => (
            format!("it {}", report.receipt.ending()),
            [last_lines(&logs.stdout), last_lines(&logs.stderr)].concat(),
        ),
    };
    console::say(&format!("attempt {number} did not pass: {cause}"));
    for line in lines {
        let _ = io::stderr().write_all(&defused(format!("  | {}\n", escape(&line))));
    }
}

fn last_lines(mut log: &File) -> Vec<String> {
    let mut end = Vec::new();
    let _ = log
        .seek(SeekFrom::End(-BYTES_READ))
        .or_else(|_| log.seek(SeekFrom::Start(0)));
    let _ = log.read_to_end(&mut end);
    let end = String::from_utf8_lossy(&end);
    let lines = Vec::from_iter(end.trim_end().lines().map(String::from));
    lines[lines.len().saturating_sub(LINES_SHOWN)..].to_vec()
}

fn print_whole(mut log: &File) {
    let mut whole = Vec::new();
    let _ = log.rewind().and_then(|()| log.read_to_end(&mut whole));
    console::print_lines(&String::from_utf8_lossy(&whole));
}
