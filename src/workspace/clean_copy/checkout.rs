//! How the user's files on disk differ from what their git stores, though it calls them unchanged.
//!
//! Filters, line endings, `ident`, encodings, `core.fileMode`, a sparse checkout and `assume-unchanged` all do that.
//! None of the user's filters is run to find out.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::workspace::contents::StoredForms;

use crate::workspace::blob::{algorithm_of, blob_id};
use crate::workspace::changes::Span;
use crate::workspace::git::{git, output};
use crate::workspace::ignore_rules::read_file;
use crate::workspace::listing::Listing;
use crate::workspace::path::RelPath;
use crate::workspace::repository::Repository;
use crate::workspace::settings::{Settings, attributes};

/// Words of an attributes file that may make a checkout write something other than what is on disk.
const CONVERTING_WORDS: [&str; 4] = ["filter", "ident", "working-tree-encoding", "crlf"];
const MAX_TEXT: u64 = 16 << 20;

pub struct Checkout {
    pub settings: Settings,
    /// The attributes from the user's own file and from above the workspace, which any others override.
    pub outer_attributes: Vec<u8>,
    /// Those of `.git/info/attributes`, which override all.
    pub info_attributes: Vec<u8>,
    pub skip_worktree: HashSet<Vec<u8>>,
    pub assume_unchanged: HashSet<Vec<u8>>,
    /// The tracked files that the user's git passes through a program.
    filtered: HashSet<Vec<u8>>,
    has_filters: bool,
    /// Whether a file that the user's git calls unchanged may differ from a fresh checkout of it.
    pub is_converted: bool,
}

impl StoredForms {
    pub fn has(&self, content: Span, file: &File) -> io::Result<bool> {
        let Some(model) = self.ids.first() else {
            return Ok(false);
        };
        Ok(possible_ids(model, content, file)?
            .iter()
            .any(|id| self.ids.contains(id)))
    }
}

/// The ids, in the form of `model`, of the objects whose checkout could be this content.
pub fn possible_ids(model: &str, content: Span, file: &File) -> io::Result<Vec<String>> {
    let algorithm = algorithm_of(model);
    let mut ids = vec![blob_id(algorithm, content.size, content.reader(file))?];
    if content.size <= MAX_TEXT {
        // A checkout may have given it CRLF.
        let mut text = content.read(file)?;
        text.retain(|byte| *byte != b'\r');
        ids.push(blob_id(algorithm, text.len() as u64, text.as_slice())?);
    }
    Ok(ids)
}

impl Checkout {
    pub fn of(repository: &Repository, listing: &Listing, scratch: &Path) -> io::Result<Self> {
        let root = &repository.dir;
        let mut outer_attributes = Vec::new();
        if let Some(file) =
            repository.users_file(&listing.settings, "core.attributesfile", "attributes")?
        {
            outer_attributes = seen_from(root, &repository.top, &read_file(&file)?);
        }
        let above: Vec<_> = root
            .ancestors()
            .skip(1)
            .take_while(|dir| dir.starts_with(&repository.top))
            .collect();
        for dir in above.into_iter().rev() {
            outer_attributes.extend(seen_from(
                root,
                dir,
                &read_file(&dir.join(".gitattributes"))?,
            ));
        }
        let info_attributes = seen_from(
            root,
            &repository.top,
            &read_file(&repository.git_dir.join("info/attributes"))?,
        );

        let mut all_attributes = [outer_attributes.as_slice(), &info_attributes].concat();
        for path in listing.attributes_files.iter().map(|path| root.join(path)) {
            // Git itself passes over one that is larger than this.
            if path
                .metadata()
                .is_ok_and(|file| file.is_file() && file.len() < 100 << 20)
            {
                all_attributes.extend(std::fs::read(path)?);
            }
        }
        let mentions =
            |word: &str| memchr::memmem::find(&all_attributes, word.as_bytes()).is_some();
        let settings = listing.settings.clone();
        let mut checkout = Self {
            has_filters: mentions("filter") && settings.has_filters(),
            is_converted: CONVERTING_WORDS.into_iter().any(mentions)
                || settings.autocrlf() != "false"
                || settings.is("core.eol", "crlf")
                || settings.is_off("core.filemode")
                || settings.is_off("core.symlinks")
                || !listing.skip_worktree.is_empty()
                || !listing.assume_unchanged.is_empty(),
            settings,
            outer_attributes,
            info_attributes,
            skip_worktree: listing.skip_worktree.clone(),
            assume_unchanged: listing.assume_unchanged.clone(),
            filtered: HashSet::new(),
        };
        let filters =
            checkout.filters_of(root, listing.files.iter().map(RelPath::as_bytes), scratch)?;
        checkout.filtered = filters.into_keys().collect();
        Ok(checkout)
    }

    /// Those of these paths that the user's git passes through a program, each with the name of its filter.
    pub fn filters_of<'a>(
        &self,
        root: &Path,
        paths: impl Iterator<Item = &'a [u8]>,
        scratch: &Path,
    ) -> io::Result<HashMap<Vec<u8>, String>> {
        if !self.has_filters {
            return Ok(HashMap::new());
        }
        let found = attributes(git(root).args(["check-attr", "filter"]), paths, scratch)?;
        let run = found
            .into_iter()
            .filter(|attribute| self.settings.runs_filter(&attribute.value));
        Ok(run
            .map(|attribute| (attribute.path, attribute.value))
            .collect())
    }

    /// Whether the copy's git would find this file changed, if it ever read it.
    pub fn must_not_be_read(&self, path: &RelPath) -> bool {
        self.filtered.contains(path.as_bytes()) || self.assume_unchanged.contains(path.as_bytes())
    }

    /// The tracked files that the user's git calls changed since the last commit, from the top of the workspace.
    pub fn changed(&self, repository: &Repository) -> io::Result<HashSet<Vec<u8>>> {
        let mut status = self.settings.git_without_filters(&repository.dir)?;
        status.args([
            "status",
            "--porcelain",
            "-z",
            "--no-renames",
            "-uno",
            "--ignore-submodules=all",
            "--",
            ".",
        ]);
        let prefix = repository.prefix().join("");
        let mut changed = HashSet::new();
        for row in output(&mut status)?.split(|byte| *byte == 0) {
            let [staged, _, b' ', path @ ..] = row else {
                continue;
            };
            let Some(path) = path.strip_prefix(prefix.as_os_str().as_bytes()) else {
                continue;
            };
            // Without its filter, git can't tell whether the content changed.
            if *staged != b' ' || !self.filtered.contains(path) {
                changed.insert(path.to_vec());
            }
        }
        if !self.filtered.is_empty() {
            changed.extend(self.resized(&repository.dir)?);
        }
        Ok(changed)
    }

    /// The filtered files whose size is not the one in the user's index. Git calls those changed without a look.
    fn resized(&self, root: &Path) -> io::Result<Vec<Vec<u8>>> {
        const LINES_OF_AN_ENTRY: usize = 5;
        let listing = output(git(root).args(["ls-files", "-z", "--debug"]))?;
        let mut pieces = listing.split(|byte| *byte == 0);
        let mut path = pieces.next().unwrap_or_default();
        let mut resized = Vec::new();
        // Each piece has the lines about one path, and then the next path.
        for piece in pieces {
            let mut lines = piece.splitn(LINES_OF_AN_ENTRY + 1, |byte| *byte == b'\n');
            let last_line =
                String::from_utf8_lossy(lines.nth(LINES_OF_AN_ENTRY - 1).unwrap_or_default());
            let indexed = last_line
                .split_whitespace()
                .nth(1)
                .and_then(|size| size.parse::<u32>().ok());
            if self.filtered.contains(path)
                && let Some(indexed @ 1..) = indexed
                && let Ok(file) = root
                    .join(std::ffi::OsStr::from_bytes(path))
                    .symlink_metadata()
                && file.len() as u32 != indexed
            {
                resized.push(path.to_vec());
            }
            path = lines.next().unwrap_or_default();
        }
        Ok(resized)
    }
}

/// The lines of an attributes file in `dir`, as they would be written in `root`, which is at or beneath it.
fn seen_from(root: &Path, dir: &Path, text: &[u8]) -> Vec<u8> {
    let prefix = root.strip_prefix(dir).unwrap_or(root).join("");
    let prefix = prefix.as_os_str().as_bytes();
    let mut lines = Vec::new();
    for line in text.split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii) {
        let pattern = line
            .split(u8::is_ascii_whitespace)
            .next()
            .unwrap_or_default();
        if line.is_empty() || line.starts_with(b"#") {
            continue;
        } else if prefix.is_empty() || !pattern.contains(&b'/') || pattern.starts_with(b"**/") {
            lines.extend([line, b"\n"].concat());
        } else if let Some(rest) = line.strip_prefix(b"/").unwrap_or(line).strip_prefix(prefix) {
            lines.extend([b"/", rest, b"\n"].concat());
        }
    }
    lines
}
