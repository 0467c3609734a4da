//! Shows pending changes in git's format.

use std::io::{self, Write};

use similar::udiff::UnifiedHunkHeader;
use similar::{DiffOp, DiffTag};

use super::changes::Side;
use super::hunks::Hunks;
use super::lines::lines;
use super::path::RelPath;
use super::review::{Item, Review};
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
    /// It shows renames if they were looked for.
    pub fn write_diff(&self, style: Style, out: &mut dyn Write) -> Result<()> {
        self.check(&self.chosen)?;
        written(Printer::new(self, style, out).all())
    }
}

/// A reader that stops early, as a pager may, is no failure.
pub(super) fn written(result: io::Result<()>) -> Result<()> {
    match result {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(Error::new(
            Code::OutputFailed,
            format!("cannot write the changes: {error}"),
        )),
        _ => Ok(()),
    }
}

/// What one `diff --git` heading covers.
#[derive(Clone, Copy)]
struct Section<'a> {
    old_path: &'a RelPath,
    new_path: &'a RelPath,
    before: Option<&'a Side>,
    after: Option<&'a Side>,
    similarity: Option<u8>,
}

impl<'a> Section<'a> {
    fn of(item: Item<'a>) -> Self {
        Self {
            old_path: &item.old.path,
            new_path: &item.new.path,
            before: item.before(),
            after: item.after(),
            similarity: item.similarity,
        }
    }

    fn names(&self) -> [String; 2] {
        [
            name_of(self.before, self.old_path, "a/"),
            name_of(self.after, self.new_path, "b/"),
        ]
    }
}

fn name_of(side: Option<&Side>, path: &RelPath, prefix: &str) -> String {
    match side {
        Some(_) => path.quoted(prefix),
        None => "/dev/null".into(),
    }
}

pub(super) struct Printer<'a> {
    review: &'a Review<'a>,
    style: Style,
    out: &'a mut dyn Write,
}

impl<'a> Printer<'a> {
    pub fn new(review: &'a Review<'a>, style: Style, out: &'a mut dyn Write) -> Self {
        Self { review, style, out }
    }

    fn all(&mut self) -> io::Result<()> {
        for item in self.review.items() {
            self.item(item)?;
        }
        self.out.flush()
    }

    pub fn item(&mut self, item: Item<'_>) -> io::Result<()> {
        self.flag_sensitive(item)?;
        let section = Section::of(item);
        match (section.before, section.after) {
            // Git's format has no change from a file to a link.
            (Some(before), Some(after))
                if (before.kind == FileKind::Link) != (after.kind == FileKind::Link) =>
            {
                self.section(Section {
                    after: None,
                    ..section
                })?;
                self.section(Section {
                    before: None,
                    ..section
                })
            }
            _ => self.section(section),
        }
    }

    /// The first comes with the file's heading.
    pub fn one_hunk(&mut self, item: Item<'_>, hunks: &Hunks, place: usize) -> io::Result<()> {
        if place == 0 {
            self.flag_sensitive(item)?;
            self.git_heading(Section::of(item))?;
            self.text_heading(Section::of(item))?;
        }
        self.hunks(hunks, &hunks.hunks[place..=place])
    }

    fn flag_sensitive(&mut self, item: Item<'_>) -> io::Result<()> {
        if matches!(self.style, Style::Terminal { .. })
            && self.review.doubt().is_none()
            && self.review.is_sensitive(item)
        {
            let flag = b"sensitive: your machine would run or obey this file by itself";
            self.line(YELLOW, "", flag)?;
        }
        Ok(())
    }

    fn section(&mut self, section: Section<'_>) -> io::Result<()> {
        let Section { before, after, .. } = section;
        let content = &self.review.content;
        self.git_heading(section)?;
        if before.map(|side| &side.sha256) == after.map(|side| &side.sha256) {
            return Ok(());
        }
        let Some(hunks) = Hunks::between(before, after, content)? else {
            if matches!(self.style, Style::Exact { with_binary: true }) {
                return super::binary_patch::write([before, after], content, self.out);
            }
            let [old_name, new_name] = section.names();
            return self.heading(&format!("Binary files {old_name} and {new_name} differ"));
        };
        if hunks.old.is_empty() && hunks.new.is_empty() {
            return Ok(());
        }
        self.text_heading(section)?;
        self.hunks(&hunks, &hunks.hunks)
    }

    fn git_heading(&mut self, section: Section<'_>) -> io::Result<()> {
        self.heading(&format!(
            "diff --git {} {}",
            section.old_path.quoted("a/"),
            section.new_path.quoted("b/")
        ))?;
        match (
            section.before.map(Side::mode),
            section.after.map(Side::mode),
        ) {
            (None, Some(new)) => self.heading(&format!("new file mode {new}"))?,
            (Some(old), None) => self.heading(&format!("deleted file mode {old}"))?,
            (Some(old), Some(new)) if old != new => {
                self.heading(&format!("old mode {old}"))?;
                self.heading(&format!("new mode {new}"))?;
            }
            _ => {}
        }
        if let Some(similarity) = section.similarity {
            self.heading(&format!("similarity index {similarity}%"))?;
            self.heading(&format!("rename from {}", section.old_path.quoted("")))?;
            self.heading(&format!("rename to {}", section.new_path.quoted("")))?;
        }
        Ok(())
    }

    fn text_heading(&mut self, section: Section<'_>) -> io::Result<()> {
        for (signs, name) in ["---", "+++"].into_iter().zip(section.names()) {
            // A tab marks the end of a name that has a space.
            let ending = if name.contains(' ') { "\t" } else { "" };
            self.heading(&format!("{signs} {name}{ending}"))?;
        }
        Ok(())
    }

    fn hunks(&mut self, texts: &Hunks, shown: &[Vec<DiffOp>]) -> io::Result<()> {
        let old = lines(&texts.old);
        let new = lines(&texts.new);
        for hunk in shown {
            let header = UnifiedHunkHeader::new(hunk).to_string();
            self.line(CYAN, "", header.as_bytes())?;
            for step in hunk {
                if step.tag() == DiffTag::Equal {
                    self.text("", " ", &old[step.old_range()])?;
                } else {
                    self.text(RED, "-", &old[step.old_range()])?;
                    self.text(GREEN, "+", &new[step.new_range()])?;
                }
            }
        }
        Ok(())
    }

    fn text(&mut self, colour_code: &str, sign: &str, lines: &[&[u8]]) -> io::Result<()> {
        for line in lines {
            self.line(colour_code, sign, line.strip_suffix(b"\n").unwrap_or(line))?;
            if !line.ends_with(b"\n") {
                self.line("", "", b"\\ No newline at end of file")?;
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
