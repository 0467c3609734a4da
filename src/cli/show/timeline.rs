//! A record as lines of text. What an agent wrote is escaped, and never starts a line.

use std::io::{self, Write};

use super::{Shown, unreadable};
use crate::cli::console;
use crate::error::Result;
use crate::record::{Record, Step};
use crate::terminal::ci_log::defused;
use crate::text::{cost, count, duration, escape};
use crate::workspace::steps::Delta;

const BOLD: &str = "1";
const DIM: &str = "2";
const RED: &str = "31";
const GREEN: &str = "32";
const CYAN: &str = "36";
/// How many lines of each kind of text are shown, and how many characters of each.
const OF_WORDS: usize = 20;
const OF_TOOLS: usize = 6;
const OF_FILES: usize = 20;
const WIDTH: usize = 400;

/// It can go on with a record that has grown.
pub struct Timeline {
    is_full: bool,
    has_colour: bool,
    has_heading: bool,
    /// How many steps are written whole; and whether the next is, but for what its tools did.
    written: usize,
    has_begun_next: bool,
}

impl Timeline {
    pub fn new(is_full: bool) -> Self {
        Self {
            is_full,
            has_colour: console::has_colour(&io::stdout()),
            has_heading: false,
            written: 0,
            has_begun_next: false,
        }
    }

    /// Unless the record `is_whole`, it stops at a step that may still gain something.
    pub fn write_steps(
        &mut self,
        record: &Record,
        is_whole: bool,
        out: &mut dyn Write,
    ) -> Result<()> {
        if !std::mem::replace(&mut self.has_heading, true) {
            self.write_heading(record, out)?;
        }
        while let Some(step) = record.steps.get(self.written) {
            let is_settled = is_whole || record.is_settled(self.written);
            if !self.has_begun_next && (is_settled || step.reply.is_some()) {
                self.write_call(record, step, out)?;
                self.has_begun_next = true;
            }
            if !is_settled {
                break;
            }
            self.write_effects(step, out);
            self.written += 1;
            self.has_begun_next = false;
        }
        Ok(())
    }

    pub fn write_end(&self, shown: &Shown, out: &mut dyn Write) -> Result<()> {
        let record = &shown.record;
        let heading = format!(
            "{}; {}, {}, {}",
            shown.ending(),
            duration(shown.duration_ms()),
            count(record.steps.len(), "step"),
            cost(record.cost_usd())
        );
        self.line(BOLD, "", out);
        self.line(BOLD, &heading, out);
        if let Some(end) = &record.end {
            self.write_files(record, &end.delta, out)?;
        }
        if let Some(check) = shown.check().filter(|check| check.attempts.len() > 1) {
            self.text("check", "", &check.table().join("\n"), usize::MAX, out);
        }
        Ok(())
    }

    fn write_heading(&self, record: &Record, out: &mut dyn Write) -> Result<()> {
        let header = &record.header;
        let facts = [
            Some(format!("turn {}", header.id)),
            header.agent.clone(),
            Some(
                header
                    .started_at
                    .strftime("%Y-%m-%d %H:%M:%S UTC")
                    .to_string(),
            ),
            header.directory().map(|dir| dir.display().to_string()),
        ];
        self.line(
            BOLD,
            &Vec::from_iter(facts.into_iter().flatten()).join("  "),
            out,
        );
        self.text(
            "prompt",
            "",
            header.prompt.as_deref().unwrap_or_default(),
            OF_WORDS,
            out,
        );
        if let changed @ 1.. = unreadable(record.start.list(&record.content))?.len() {
            let earlier = format!(
                "it began with earlier changes to {}",
                count(changed, "file")
            );
            self.text("files", DIM, &earlier, 1, out);
        }
        Ok(())
    }

    fn write_call(&self, record: &Record, step: &Step, out: &mut dyn Write) -> Result<()> {
        let call = &step.call;
        let at = duration(call.at_ms);
        let heading = format!(
            "step {}  at {at}  {}  {}",
            call.step,
            cost(step.cost_usd()),
            call.model
        );
        self.line(BOLD, "", out);
        self.line(BOLD, &heading, out);
        self.write_files(record, &step.delta, out)?;
        self.text(
            "prompt",
            "",
            call.prompt.as_deref().unwrap_or_default(),
            OF_TOOLS,
            out,
        );
        let Some(reply) = &step.reply else {
            return Ok(());
        };
        if self.is_full {
            self.text("thought", DIM, &reply.reasoning, OF_WORDS, out);
        }
        self.text("said", "", &reply.text, OF_WORDS, out);
        self.text(
            "failed",
            RED,
            reply.error.as_deref().unwrap_or_default(),
            OF_TOOLS,
            out,
        );
        for call in &reply.tool_calls {
            let arguments = if self.is_full {
                call.arguments.clone()
            } else {
                call.subject()
            };
            self.text(
                "called",
                CYAN,
                &format!("{} {arguments}", call.name),
                OF_TOOLS,
                out,
            );
        }
        Ok(())
    }

    fn write_effects(&self, step: &Step, out: &mut dyn Write) {
        for returned in step.returned.values() {
            let (label, colour) = if returned.is_error {
                ("error", RED)
            } else {
                ("got", DIM)
            };
            let output = Some(returned.output.as_str()).filter(|output| !output.trim().is_empty());
            self.text(label, colour, output.unwrap_or("(nothing)"), OF_TOOLS, out);
        }
        for host in &step.hosts {
            let (label, colour) = if host.allowed {
                ("reached", GREEN)
            } else {
                ("denied", RED)
            };
            self.text(label, colour, &host.place(), 1, out);
        }
    }

    fn write_files(&self, record: &Record, delta: &Delta, out: &mut dyn Write) -> Result<()> {
        let mut lines = Vec::new();
        for file in unreadable(delta.list(&record.content))? {
            lines.push(format!(
                "{} {}  {}",
                file.status,
                escape(&file.path),
                file.size()
            ));
        }
        if delta.left_out > 0 {
            lines.push(format!("{} not recorded", count(delta.left_out, "file")));
        }
        self.text("files", GREEN, &lines.join("\n"), OF_FILES, out);
        Ok(())
    }

    fn text(
        &self,
        mut label: &str,
        colour: &str,
        text: &str,
        most_lines: usize,
        out: &mut dyn Write,
    ) {
        let text = text.trim_start_matches('\n').trim_end();
        let (most_lines, width) = if self.is_full {
            (usize::MAX, usize::MAX)
        } else {
            (most_lines, WIDTH)
        };
        for line in text.lines().take(most_lines) {
            let shown = String::from_iter(line.chars().take(width));
            let cut = if shown.len() < line.len() { "…" } else { "" };
            self.line(colour, &format!("  {label:7} | {shown}{cut}"), out);
            label = "";
        }
        if let more @ 1.. = text.lines().count().saturating_sub(most_lines) {
            self.line(
                DIM,
                &format!("  {:7}   ({}; see `--full`)", "", count(more, "more line")),
                out,
            );
        }
    }

    fn line(&self, colour: &str, text: &str, out: &mut dyn Write) {
        let text = escape(text);
        let line = if self.has_colour && !colour.is_empty() {
            format!("\x1b[{colour}m{text}\x1b[0m\n")
        } else {
            text + "\n"
        };
        // As in `console`, a closed stream is no failure.
        let _ = out.write_all(&defused(line));
    }
}
