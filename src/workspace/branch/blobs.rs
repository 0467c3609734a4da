//! The contents that new commits may use, each by the id that git will give it.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::fs::FileExt;
use std::path::Path;

use ring::digest::Algorithm;

use super::line_endings::as_committed;
use crate::wire::files::FileKind;
use crate::workspace::apply::merge::MAX_TEXT;
use crate::workspace::blob::{algorithm_named, blob_id};
use crate::workspace::changes::{Side, Span};
use crate::workspace::commits::{Quarantine, next_size};
use crate::workspace::git::{git, line};
use crate::workspace::path::RelPath;
use crate::workspace::settings::{Settings, attributes};

/// The attributes with which git stores something other than the file, line endings aside.
const CONVERTING: [&str; 3] = ["filter", "ident", "working-tree-encoding"];
pub const MAX_CONTENT: u64 = 2 << 30;

pub struct Blobs<'a> {
    root: &'a Path,
    scratch: &'a Path,
    quarantine: &'a Quarantine,
    algorithm: &'static Algorithm,
    settings: Settings,
    converted: HashSet<Vec<u8>>,
    /// The name of the filter, for each file that the user's git passes through a program.
    filters: HashMap<Vec<u8>, String>,
    /// The contents of the pending changes.
    pending: &'a File,
    in_pending: HashMap<String, Span>,
    /// Merged and converted texts.
    made: File,
    in_made: HashMap<String, Span>,
}

impl<'a> Blobs<'a> {
    /// `paths` are all that will be asked about.
    pub fn new<'p>(
        root: &'a Path,
        paths: impl Iterator<Item = &'p RelPath>,
        (pending, quarantine): (&'a File, &'a Quarantine),
        scratch: &'a Path,
    ) -> io::Result<Self> {
        let mut blobs = Self {
            root,
            scratch,
            quarantine,
            algorithm: algorithm_named(&line(
                git(root).args(["rev-parse", "--show-object-format"]),
            )?),
            settings: Settings::of(root)?,
            converted: HashSet::new(),
            filters: HashMap::new(),
            pending,
            in_pending: HashMap::new(),
            made: tempfile::tempfile_in(scratch)?,
            in_made: HashMap::new(),
        };
        let paths = paths.map(RelPath::as_bytes);
        for attribute in attributes(git(root).arg("check-attr").args(CONVERTING), paths, scratch)? {
            blobs.converted.insert(attribute.path.clone());
            if attribute.name == "filter" && blobs.settings.cleans(&attribute.value) {
                blobs.filters.insert(attribute.path, attribute.value);
            }
        }
        Ok(blobs)
    }

    pub fn is_converted(&self, path: &RelPath) -> bool {
        self.converted.contains(path.as_bytes())
    }

    pub fn is_filtered(&self, path: &RelPath) -> bool {
        self.filters.contains_key(path.as_bytes())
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
        if side.kind != FileKind::Link && self.is_converted(path) {
            return self.convert(path, side.content.reader(self.pending), is_kept);
        }
        match as_committed(self.root, &self.settings, path, side, self.pending)? {
            Some(text) => self.add_text(&text),
            None => self.add_unconverted(side),
        }
    }

    /// The copy had no filter, so the agent's git stored the bare file.
    pub fn add_filtered(&self, path: &RelPath, id: &str) -> io::Result<String> {
        let mut object = self.quarantine.read([id].into_iter(), MAX_CONTENT)?;
        let size = next_size(&mut object)?;
        self.convert(path, object.take(size), true)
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

    /// The filter and the attributes are the user's, never the turn's.
    fn convert(&self, path: &RelPath, mut content: impl Read, is_kept: bool) -> io::Result<String> {
        let mut command = git(self.root);
        if let Some(name) = self.filters.get(path.as_bytes()) {
            // Otherwise git stores the bare file when the filter fails.
            command.env("AGENTNODE_TRUE", "true");
            command.arg(format!(
                "--config-env=filter.{name}.required=AGENTNODE_TRUE"
            ));
        }
        command
            .args(["hash-object", "--stdin", "--path"])
            .arg(path.as_path());
        if is_kept {
            command.arg("-w");
        }
        let mut file = tempfile::tempfile_in(self.scratch)?;
        io::copy(&mut content, &mut file)?;
        file.rewind()?;
        line(command.stdin(file))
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
