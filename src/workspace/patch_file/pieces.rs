//! Cuts a large patch into pieces, since `git apply` holds several copies of all that it is given in memory.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};

use crate::workspace::changes::Span;

/// About how much git is given at once, binary files counted as they are when unpacked.
const PIECE: u64 = 16 << 20;
/// Holds any line of a header. A longer line is read in parts.
const LINE_PART: u64 = 64 << 10;

pub enum Piece {
    /// The changes to some files, for git.
    Sections(Vec<Span>),
    Binary(Binary),
}

/// The change of a binary file, which gives its whole new content.
pub struct Binary {
    /// From `diff --git` up to `GIT binary patch`.
    pub header: Span,
    pub size: u64,
    /// The lines after `literal`.
    pub data: Span,
}

/// The change to one file, or the text before the first.
#[derive(Default)]
struct Section {
    start: u64,
    end: u64,
    /// Where `GIT binary patch` starts.
    header_end: Option<u64>,
    /// The size that the hunk after that line gives, and where its data starts.
    literal: Option<(u64, u64)>,
    /// Of both binary hunks.
    unpacked: u64,
    is_deletion: bool,
    /// A rename or a copy.
    has_source: bool,
}

impl Section {
    fn weight(&self) -> u64 {
        (self.end - self.start).saturating_add(self.unpacked)
    }

    fn span(&self) -> Span {
        Span {
            offset: self.start,
            size: self.end - self.start,
        }
    }

    fn add_line(&mut self, line: &[u8]) {
        const BINARY: &[u8] = b"GIT binary patch\n";
        self.is_deletion |= line.starts_with(b"deleted file mode ");
        self.has_source |= line.starts_with(b"rename from ") || line.starts_with(b"copy from ");
        if line == BINARY {
            self.header_end = Some(self.end);
        } else if let Some(header_end) = self.header_end
            && let Some(size) = line.strip_prefix(b"literal ")
            && let Ok(size) = String::from_utf8_lossy(size).trim_end().parse::<u64>()
        {
            self.unpacked = self.unpacked.saturating_add(size);
            if self.end == header_end + BINARY.len() as u64 {
                self.literal = Some((size, self.end + line.len() as u64));
            }
        }
    }

    fn as_large_binary(&self) -> Option<Binary> {
        if self.weight() <= PIECE || self.has_source {
            return None;
        }
        let (size, data_start) = self.literal?;
        Some(Binary {
            header: Span {
                offset: self.start,
                size: self.header_end? - self.start,
            },
            size,
            data: Span {
                offset: data_start,
                size: self.end - data_start,
            },
        })
    }
}

/// In the order in which they are to be applied.
pub fn cut(patch: &File) -> io::Result<Vec<Piece>> {
    let whole = Span {
        offset: 0,
        size: patch.metadata()?.len(),
    };
    let mut sections = sections(BufReader::with_capacity(64 << 10, whole.reader(patch)))?;
    if sections
        .iter()
        .map(Section::weight)
        .fold(0, u64::saturating_add)
        <= PIECE
    {
        return Ok(vec![Piece::Sections(vec![whole])]);
    }
    // A rename or a copy reads its source as it was before the patch, and a deletion may make room for a new file.
    sections.sort_by_key(|section| (!section.is_deletion, !section.has_source));

    let mut pieces = Vec::new();
    let mut room = 0;
    for section in sections {
        if let Some(binary) = section.as_large_binary() {
            pieces.push(Piece::Binary(binary));
        } else if let Some(Piece::Sections(spans)) = pieces.last_mut()
            && section.weight() <= room
        {
            spans.push(section.span());
            room -= section.weight();
        } else {
            pieces.push(Piece::Sections(vec![section.span()]));
            room = PIECE.saturating_sub(section.weight());
        }
    }
    Ok(pieces)
}

/// A piece for each file in these sections, deletions last: undone in this order, each finds its place free.
pub fn by_file(spans: &[Span], patch: &File) -> io::Result<Vec<Piece>> {
    let mut files: Vec<(bool, Vec<Span>)> = Vec::new();
    let mut previous_heading = Vec::new();
    for span in spans {
        for section in sections(BufReader::new(span.reader(patch)))? {
            let part = Span {
                offset: span.offset + section.start,
                ..section.span()
            };
            let mut heading = Vec::new();
            BufReader::new(part.reader(patch).take(LINE_PART)).read_until(b'\n', &mut heading)?;
            match files.last_mut() {
                // A change from a file to a link has two sections.
                Some((_, parts)) if heading == previous_heading => parts.push(part),
                _ => files.push((section.is_deletion, vec![part])),
            }
            previous_heading = heading;
        }
    }
    files.sort_by_key(|(is_deletion, _)| *is_deletion);
    Ok(files
        .into_iter()
        .map(|(_, parts)| Piece::Sections(parts))
        .collect())
}

/// No line of a hunk starts as a section does. What comes before the first `diff --git` stays with it.
fn sections(mut patch: impl BufRead) -> io::Result<Vec<Section>> {
    const MAX_SECTIONS: usize = 2_000_000;
    let mut sections = Vec::new();
    let mut section = Section::default();
    let mut has_begun = false;
    let mut is_line_start = true;
    let mut line = Vec::new();
    while (&mut patch).take(LINE_PART).read_until(b'\n', &mut line)? > 0 {
        if is_line_start && line.starts_with(b"diff --git ") {
            if sections.len() == MAX_SECTIONS {
                return Err(io::Error::other("it changes more than 2,000,000 files"));
            } else if has_begun {
                let next = Section {
                    start: section.end,
                    end: section.end,
                    ..Section::default()
                };
                sections.push(std::mem::replace(&mut section, next));
            }
            has_begun = true;
        } else if is_line_start {
            section.add_line(&line);
        }
        section.end += line.len() as u64;
        is_line_start = line.ends_with(b"\n");
        line.clear();
    }
    sections.push(section);
    Ok(sections)
}
