//! Shows pending changes in git's format.

use std::fs::File;
use std::io::{self, Write};

use similar::{ChangeTag, TextDiff};

use super::changes::{Change, Side};
use super::lines::{TIME_PER_FILE, lines, text_of};
use super::path::RelPath;
use super::review::Review;
use crate::error::{Code, Error, Result};
use crate::text;
use crate::wire::files::FileKind;

const BOLD: &str = "1";
const RED: &str = "31";
const GREEN: &str = "32";
const YELLOW: &str = "1;33";
const CYAN: &str = "36";

#[derive(Clone, Copy)]
pub enum Style {
    /// Byte for byte, for `git apply`.
    Exact { with_binary: bool },
    /// Characters that could hide or reorder a change are escaped.
    Terminal { colour: bool },
}

impl Review<'_> {
    /// All the chosen changes, or the one at this place.
    pub fn write_diff(&self, only: Option<usize>, style: Style, out: &mut dyn Write) -> Result<()> {
        let mut printer = Printer {
            style,
            out,
            content: &self.content,
        };
        let changes = only.map_or(&self.chosen[..], |place| &self.chosen[place..=place]);
        self.check(changes)?;
        match self.print(changes, &mut printer) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(Error::new(
                Code::OutputFailed,
                format!("cannot write the changes: {error}"),
            )),
            _ => Ok(()),
        }
    }

    fn print(&self, changes: &[Change], printer: &mut Printer<'_>) -> io::Result<()> {
        for change in changes {
            if matches!(printer.style, Style::Terminal { .. })
                && self.doubt().is_none()
                && self.sensitive.has(change, &self.content)
            {
                printer.line(
                    YELLOW,
                    "",
                    b"sensitive: your machine would run or obey this file by itself",
                )?;
            }
            printer.change(change)?;
        }
        printer.out.flush()
    }
}

struct Printer<'a> {
    style: Style,
    out: &'a mut dyn Write,
    content: &'a File,
}

impl Printer<'_> {
    fn change(&mut self, change: &Change) -> io::Result<()> {
        match (&change.before, &change.after) {
            // Git's format has no change from a file to a link.
            (Some(before), Some(after))
                if (before.kind == FileKind::Link) != (after.kind == FileKind::Link) =>
            {
                self.file(&change.path, Some(before), None)?;
                self.file(&change.path, None, Some(after))
            }
            (before, after) => self.file(&change.path, before.as_ref(), after.as_ref()),
        }
    }

    fn file(
        &mut self,
        path: &RelPath,
        before: Option<&Side>,
        after: Option<&Side>,
    ) -> io::Result<()> {
        self.heading(&format!(
            "diff --git {} {}",
            path.quoted("a/"),
            path.quoted("b/")
        ))?;
        match (before.map(Side::mode), after.map(Side::mode)) {
            (None, Some(new)) => self.heading(&format!("new file mode {new}"))?,
            (Some(old), None) => self.heading(&format!("deleted file mode {old}"))?,
            (Some(old), Some(new)) if old != new => {
                self.heading(&format!("old mode {old}"))?;
                self.heading(&format!("new mode {new}"))?;
            }
            _ => {}
        }
        if before.map(|side| &side.sha256) == after.map(|side| &side.sha256) {
            return Ok(());
        }
        let name =
            |side: Option<&Side>, prefix| side.map_or("/dev/null".into(), |_| path.quoted(prefix));
        let old_name = name(before, "a/");
        let new_name = name(after, "b/");
        let (Some(old), Some(new)) = (
            text_of(before, self.content)?,
            text_of(after, self.content)?,
        ) else {
            if matches!(self.style, Style::Exact { with_binary: true }) {
                return super::binary_patch::write([before, after], self.content, self.out);
            }
            return self.heading(&format!("Binary files {old_name} and {new_name} differ"));
        };
        if old.is_empty() && new.is_empty() {
            return Ok(());
        }
        // A tab marks the end of a name that has a space.
        let ending = |name: &str| if name.contains(' ') { "\t" } else { "" };
        self.heading(&format!("--- {old_name}{}", ending(&old_name)))?;
        self.heading(&format!("+++ {new_name}{}", ending(&new_name)))?;
        self.hunks(&old, &new)
    }

    fn hunks(&mut self, old: &[u8], new: &[u8]) -> io::Result<()> {
        let old = lines(old);
        let new = lines(new);
        let diff = TextDiff::configure()
            .timeout(TIME_PER_FILE)
            .diff_slices(&old, &new);
        for hunk in diff.unified_diff().iter_hunks() {
            self.line(CYAN, "", hunk.header().to_string().as_bytes())?;
            for change in hunk.iter_changes() {
                let (colour, sign) = match change.tag() {
                    ChangeTag::Equal => ("", " "),
                    ChangeTag::Delete => (RED, "-"),
                    ChangeTag::Insert => (GREEN, "+"),
                };
                let line: &[u8] = change.value();
                self.line(colour, sign, line.strip_suffix(b"\n").unwrap_or(line))?;
                if !line.ends_with(b"\n") {
                    self.line("", "", b"\\ No newline at end of file")?;
                }
            }
        }
        Ok(())
    }

    fn heading(&mut self, text: &str) -> io::Result<()> {
        self.line(BOLD, "", text.as_bytes())
    }

    fn line(&mut self, colour_code: &str, sign: &str, line: &[u8]) -> io::Result<()> {
        let Style::Terminal { colour } = self.style else {
            return self.out.write_all(&[sign.as_bytes(), line, b"\n"].concat());
        };
        let safe = text::escape(&String::from_utf8_lossy(line));
        if colour && !colour_code.is_empty() {
            writeln!(self.out, "\x1b[{colour_code}m{sign}{safe}\x1b[0m")
        } else {
            writeln!(self.out, "{sign}{safe}")
        }
    }
}
