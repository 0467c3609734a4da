//! What each pending change becomes in a commit: the lines that `diff` showed, on the file as it is committed.
//!
//! The copy had the files as they are on disk, which may be decrypted, converted, or edited by the user.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::{self, Read, Seek};
use std::path::Path;

use super::line_endings::as_committed;
use crate::workspace::apply::merge::{MAX_TEXT, merge_texts};
use crate::workspace::blob::{algorithm_of, blob_id};
use crate::workspace::changes::{Change, Side, Span};
use crate::workspace::git::{git, line, output};
use crate::workspace::path::RelPath;
use crate::workspace::review::Review;
use crate::workspace::settings::{Settings, attributes};

/// The attributes with which git stores something other than the file, line endings aside.
const CONVERTING: [&str; 3] = ["filter", "ident", "working-tree-encoding"];

pub enum Content {
    /// In the pending changes.
    Pending(Span),
    /// The id of an object in the user's repository.
    Stored(String),
}

pub struct Version {
    pub mode: String,
    pub content: Content,
}

pub struct Landing<'a> {
    pub change: &'a Change,
    /// `None` for a deletion.
    pub version: Option<Version>,
    /// Whether the turn got the file as it is committed, so that the agent's own commits of it can stand.
    pub is_plain: bool,
}

pub struct Landings<'a> {
    /// The commit that they go on. `None` before the first one.
    pub base: Option<String>,
    pub files: BTreeMap<&'a RelPath, Landing<'a>>,
    /// The changes that make no sense without the user's uncommitted work.
    pub entangled: Vec<&'a RelPath>,
}

struct Committed {
    mode: String,
    id: String,
}

struct Lander<'a> {
    review: &'a Review<'a>,
    root: &'a Path,
    scratch: &'a Path,
    settings: Settings,
    converted: HashSet<Vec<u8>>,
    /// The name of the filter, for each converted file that has one.
    filters: HashMap<Vec<u8>, String>,
}

impl<'a> Landings<'a> {
    pub fn on(base: Option<String>, review: &'a Review<'a>, scratch: &'a Path) -> io::Result<Self> {
        let lander = Lander::new(review, scratch)?;
        let committed = match &base {
            Some(base) => lander.committed_in(base)?,
            None => HashMap::new(),
        };
        let mut landings = Self {
            base,
            files: BTreeMap::new(),
            entangled: Vec::new(),
        };
        for change in &review.chosen {
            let landed = lander.land(change, committed.get(change.path.as_bytes()));
            match landed.map_err(|error| io::Error::other(format!("{}: {error}", change.path)))? {
                Some(landing) => _ = landings.files.insert(&change.path, landing),
                None => landings.entangled.push(&change.path),
            }
        }
        Ok(landings)
    }
}

impl<'a> Lander<'a> {
    fn new(review: &'a Review<'a>, scratch: &'a Path) -> io::Result<Self> {
        let root = review.pending.directory();
        let settings = Settings::of(root)?;
        let mut converted = HashSet::new();
        let mut filters = HashMap::new();
        let paths = review.chosen.iter().map(|change| change.path.as_bytes());
        for attribute in attributes(git(root).arg("check-attr").args(CONVERTING), paths, scratch)? {
            converted.insert(attribute.path.clone());
            if attribute.name == "filter" {
                filters.insert(attribute.path, attribute.value);
            }
        }
        Ok(Self {
            review,
            root,
            scratch,
            settings,
            converted,
            filters,
        })
    }

    /// Those of the changed paths that are files in this commit.
    fn committed_in(&self, commit: &str) -> io::Result<HashMap<Vec<u8>, Committed>> {
        let changed: HashSet<_> = self
            .review
            .chosen
            .iter()
            .map(|change| change.path.as_bytes())
            .collect();
        let mut committed = HashMap::new();
        for row in
            output(git(self.root).args(["ls-tree", "-r", "-z", commit]))?.split(|byte| *byte == 0)
        {
            let Some(tab) =
                memchr::memchr(b'\t', row).filter(|tab| changed.contains(&row[tab + 1..]))
            else {
                continue;
            };
            let described = String::from_utf8_lossy(&row[..tab]);
            let [mode, _, id] = described.split(' ').collect::<Vec<_>>()[..] else {
                return Err(io::Error::other("git listed a tree in an unknown form"));
            };
            committed.insert(
                row[tab + 1..].to_vec(),
                Committed {
                    mode: mode.into(),
                    id: id.into(),
                },
            );
        }
        Ok(committed)
    }

    /// `None` if the change is entangled.
    fn land(
        &self,
        change: &'a Change,
        committed: Option<&Committed>,
    ) -> io::Result<Option<Landing<'a>>> {
        let Change {
            path,
            before,
            after,
        } = change;
        let is_unedited = match (before, committed) {
            (Some(before), Some(committed)) => self.is_stored_as(path, before, &committed.id)?,
            (before, committed) => before.is_none() && committed.is_none(),
        };
        let is_plain = is_unedited
            && before.as_ref().map(Side::mode)
                == committed.map(|committed| committed.mode.as_str())
            && !self.converted.contains(path.as_bytes());
        let Some(after) = after else {
            return Ok(Some(Landing {
                change,
                version: None,
                is_plain,
            }));
        };

        let content = match (before, committed) {
            _ if is_unedited => Some(self.as_stored(path, after)?),
            (_, Some(committed)) if self.is_stored_as(path, after, &committed.id)? => {
                Some(Content::Stored(committed.id.clone()))
            }
            (Some(before), Some(committed)) => {
                self.without_users_edits(path, [before, after], committed)?
            }
            _ => None,
        };
        let mode = match (before, committed) {
            // Git may not trust the mode on disk, or the user may have changed it.
            (Some(before), Some(committed)) if before.kind == after.kind => committed.mode.clone(),
            _ => after.mode().into(),
        };
        Ok(content.map(|content| Landing {
            change,
            version: Some(Version { mode, content }),
            is_plain,
        }))
    }

    fn is_stored_as(&self, path: &RelPath, side: &Side, id: &str) -> io::Result<bool> {
        let id_of = |size, content: &mut dyn Read| blob_id(algorithm_of(id), size, content);
        if id_of(
            side.content.size,
            &mut side.content.reader(&self.review.content),
        )? == id
        {
            return Ok(true);
        }
        if self.is_converted(path, side) {
            return Ok(self.convert(path, side, false)? == id);
        }
        match as_committed(self.root, &self.settings, path, side, &self.review.content)? {
            Some(text) => Ok(id_of(text.len() as u64, &mut text.as_slice())? == id),
            None => Ok(false),
        }
    }

    fn as_stored(&self, path: &RelPath, side: &Side) -> io::Result<Content> {
        if self.is_converted(path, side) {
            return self.convert(path, side, true).map(Content::Stored);
        }
        match as_committed(self.root, &self.settings, path, side, &self.review.content)? {
            Some(text) => self.store(&text),
            None => Ok(Content::Pending(side.content)),
        }
    }

    fn is_converted(&self, path: &RelPath, side: &Side) -> bool {
        side.kind != crate::wire::files::FileKind::Link && self.converted.contains(path.as_bytes())
    }

    /// Returns the id of what `git add` would store. The filter and the attributes are the user's, never the turn's.
    fn convert(&self, path: &RelPath, side: &Side, is_kept: bool) -> io::Result<String> {
        let mut command = git(self.root);
        if let Some(name) = self
            .filters
            .get(path.as_bytes())
            .filter(|name| self.settings.cleans(name))
        {
            // Otherwise git stores the bare file when the filter fails.
            command.env("AGENTNODE_TRUE", "true").arg(format!(
                "--config-env=filter.{name}.required=AGENTNODE_TRUE"
            ));
        }
        command
            .args(["hash-object", "--stdin", "--path"])
            .arg(path.as_path())
            .args(is_kept.then_some("-w"));
        line(command.stdin(self.as_file(side.content.reader(&self.review.content))?))
    }

    /// Makes the change from `before` to `after` in the committed file. `None` if it touches what the user edited.
    fn without_users_edits(
        &self,
        path: &RelPath,
        sides: [&Side; 2],
        committed: &Committed,
    ) -> io::Result<Option<Content>> {
        let [before, after] = sides;
        if before.sha256 == after.sha256 {
            return Ok(Some(Content::Stored(committed.id.clone())));
        }
        let size: u64 = line(git(self.root).args(["cat-file", "-s", &committed.id]))?
            .parse()
            .map_err(io::Error::other)?;
        let is_mergeable =
            |side: &Side| side.mode() != super::LINK && side.content.size <= MAX_TEXT;
        if self.converted.contains(path.as_bytes())
            || size > MAX_TEXT
            || !sides.into_iter().all(is_mergeable)
        {
            return Ok(None);
        }
        let text_of =
            |side| match as_committed(self.root, &self.settings, path, side, &self.review.content)?
            {
                Some(text) => Ok(text),
                None => side.content.read(&self.review.content),
            };
        let texts = [
            text_of(before)?,
            output(git(self.root).args(["cat-file", "blob", &committed.id]))?,
            text_of(after)?,
        ];
        if texts.iter().any(|text| text.contains(&0)) {
            return Ok(None);
        }
        match merge_texts(&texts[0], &texts[1], &texts[2])? {
            Some(merged) => self.store(&merged).map(Some),
            None => Ok(None),
        }
    }

    fn store(&self, text: &[u8]) -> io::Result<Content> {
        line(
            git(self.root)
                .args(["hash-object", "-w", "--no-filters", "--stdin"])
                .stdin(self.as_file(text)?),
        )
        .map(Content::Stored)
    }

    fn as_file(&self, mut content: impl Read) -> io::Result<std::fs::File> {
        let mut file = tempfile::tempfile_in(self.scratch)?;
        io::copy(&mut content, &mut file)?;
        file.rewind()?;
        Ok(file)
    }
}
