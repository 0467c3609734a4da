//! The contents that new commits may use, each by the id that git will give it.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use ring::digest::Algorithm;

use super::filters::Filters;
use super::line_endings::as_committed;
use super::work::Work;
use crate::wire::files::FileKind;
use crate::workspace::apply::merge::MAX_TEXT;
use crate::workspace::blob::{algorithm_named, blob_id};
use crate::workspace::changes::{Side, Span};
use crate::workspace::commits::{Quarantine, next_size};
use crate::workspace::git::{git, line};
use crate::workspace::path::RelPath;

pub const MAX_CONTENT: u64 = 2 << 30;

pub struct Blobs<'a> {
    pub filters: Filters<'a>,
    root: &'a Path,
    quarantine: &'a Quarantine,
    algorithm: &'static Algorithm,
    /// The contents of the pending changes.
    pending: &'a File,
    in_pending: HashMap<String, Span>,
    /// Merged and converted texts.
    made: File,
    in_made: HashMap<String, Span>,
}

impl<'a> Blobs<'a> {
    /// For a branch that goes on the commit `onto`.
    pub fn new(work: &'a Work<'a>, onto: Option<&str>) -> io::Result<Self> {
        let root = work.repository.dir.as_path();
        let object_format = line(git(root).args(["rev-parse", "--show-object-format"]))?;
        Ok(Self {
            filters: Filters::of(work, onto)?,
            root,
            quarantine: &work.quarantine,
            algorithm: algorithm_named(&object_format),
            pending: &work.review.content,
            in_pending: HashMap::new(),
            made: tempfile::tempfile_in(work.scratch)?,
            in_made: HashMap::new(),
        })
    }

    /// The id of this file's bytes, as they are.
    pub fn add_unconverted(&mut self, side: &Side) -> io::Result<String> {
        let id = blob_id(
            self.algorithm,
            side.content.size,
            side.content.reader(self.pending),
        )?;
        self.in_pending.insert(id.clone(), side.content);
        Ok(id)
    }

    /// The id of what `git add` would store for this file. Without `is_kept`, a filter's output is
    /// only hashed.
    pub fn add_file(&mut self, path: &RelPath, side: &Side, is_kept: bool) -> io::Result<String> {
        if side.kind != FileKind::Link && self.filters.converts(path) {
            return self
                .filters
                .convert(path, side.content.reader(self.pending), is_kept);
        }
        match as_committed(self.root, &self.filters.settings, path, side, self.pending)? {
            Some(text) => self.add_text(&text),
            None => self.add_unconverted(side),
        }
    }

    /// The copy had no filter, so the agent's git stored the bare file.
    pub fn add_filtered(&self, path: &RelPath, id: &str) -> io::Result<String> {
        let mut object = self.quarantine.read([id].into_iter(), MAX_CONTENT)?;
        let size = next_size(&mut object)?;
        self.filters.convert(path, object.take(size), true)
    }

    pub fn add_text(&mut self, text: &[u8]) -> io::Result<String> {
        let span = Span {
            offset: self.made.metadata()?.len(),
            size: text.len() as u64,
        };
        self.made.write_all_at(text, span.offset)?;
        let id = blob_id(self.algorithm, span.size, text)?;
        self.in_made.insert(id.clone(), span);
        Ok(id)
    }

    /// Where its content is, unless it is an object of the agent's or the user's.
    pub fn find(&self, id: &str) -> Option<(Span, &File)> {
        match self.in_pending.get(id) {
            Some(span) => Some((*span, self.pending)),
            None => Some((*self.in_made.get(id)?, &self.made)),
        }
    }

    /// `None` if it is binary, or too large to merge.
    pub fn text(&self, id: &str) -> io::Result<Option<Vec<u8>>> {
        let mut text = Vec::new();
        if let Some((span, file)) = self.find(id) {
            span.reader(file)
                .take(MAX_TEXT + 1)
                .read_to_end(&mut text)?;
        } else {
            let mut object = self.quarantine.read([id].into_iter(), MAX_CONTENT)?;
            let size = next_size(&mut object)?;
            object.take(size.min(MAX_TEXT + 1)).read_to_end(&mut text)?;
        }
        let is_text = text.len() as u64 <= MAX_TEXT && !text.contains(&0);
        Ok(is_text.then_some(text))
    }
}
