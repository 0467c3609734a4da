//! Chooses the files that are copied in.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ignore::gitignore::{Gitignore, GitignoreBuilder};

use super::ignore_rules::{self, IgnoreRules};
use super::path::RelPath;
use super::repository::Repository;
use super::settings::Settings;
use crate::error::{Code, Context, Error, Result};
use crate::policy::{History, Policy};
use crate::state::State;
use crate::state::secret_files::is_likely_secret;

const MAX_FILES: usize = 1_000_000;
/// How many directories, from the top down, are searched for ignored secrets to name.
const MAX_SEARCHED: usize = 200;

/// A directory, and the user's word on which of its files go in.
pub struct Selection {
    pub root: PathBuf,
    state: PathBuf,
    include: Option<Gitignore>,
    pub(super) exclude: Option<Gitignore>,
    /// What the copy gets beyond the usual branches and history.
    pub(super) refs: Vec<String>,
    pub(super) history: Option<History>,
    pub(super) disk_bytes: u64,
}

/// `None` if there are none.
pub(super) fn patterns(
    globs: &[String],
    root: &Path,
    in_any_case: bool,
) -> io::Result<Option<Gitignore>> {
    let mut builder = GitignoreBuilder::new("");
    builder
        .case_insensitive(in_any_case)
        .map_err(io::Error::other)?;
    let from_top = |glob: &String| {
        Some(format!(
            "/{}",
            Path::new(glob).strip_prefix(root).ok()?.to_str()?
        ))
    };
    // A whole path of the host's is meant as that, though as a pattern it would match nothing.
    for glob in globs
        .iter()
        .flat_map(|glob| [Some(glob.clone()), from_top(glob)])
        .flatten()
    {
        builder.add_line(None, &glob).map_err(io::Error::other)?;
    }
    if globs.is_empty() {
        return Ok(None);
    }
    builder.build().map(Some).map_err(io::Error::other)
}

pub(super) fn matches(patterns: &Option<Gitignore>, path: &Path) -> bool {
    patterns.as_ref().is_some_and(|patterns| {
        patterns
            .matched_path_or_any_parents(path, false)
            .is_ignore()
    })
}

impl Selection {
    /// `None` if the policy has no workspace.
    pub fn of(policy: &Policy, state: &State) -> Result<Option<Self>> {
        let Some(root) = policy.workspace.clone() else {
            return Ok(None);
        };
        let parse = |globs, in_any_case| {
            patterns(globs, &root, in_any_case).context(Code::Usage, || "a pattern is not valid")
        };
        let include = parse(&policy.copying.include, false)?;
        let exclude = parse(&policy.copying.exclude, true)?;
        Ok(Some(Self {
            root,
            state: state.root().into(),
            include,
            exclude,
            refs: policy.copying.refs.clone(),
            history: policy.copying.history,
            disk_bytes: policy.limits.disk_bytes,
        }))
    }

    /// Of the files that a turn would be sent.
    pub fn paths(&self) -> io::Result<BTreeSet<Vec<u8>>> {
        Ok(Listing::of(self)?
            .files
            .iter()
            .map(|path| path.as_bytes().to_vec())
            .collect())
    }

    pub(super) fn excludes(&self, path: &RelPath) -> bool {
        matches(&self.exclude, path.as_path())
    }

    pub(super) fn includes(&self, path: &RelPath) -> bool {
        matches(&self.include, path.as_path())
    }
}

pub struct Listing {
    pub files: BTreeSet<RelPath>,
    pub secrets_kept_out: Vec<RelPath>,
    pub rules: IgnoreRules,
    /// Directories that are neither copied nor changed: our state, and git's under another name.
    pub protected: Vec<PathBuf>,
    pub repository: Option<Repository>,
    pub settings: Settings,
}

/// Returns the directory's real path, if it may be a workspace.
pub fn check_directory(dir: &Path, state: &Path) -> Result<PathBuf> {
    let refuse = |why: &str, fix: &str| {
        Error::new(
            Code::WorkspaceInvalid,
            format!("`{}` can't be the workspace: {why}", dir.display()),
        )
        .fix(fix)
    };
    let real = dir.canonicalize().map_err(|cause| {
        refuse(
            &cause.to_string(),
            "give `--workspace`, or `dir` under the policy's [workspace], a directory that exists",
        )
    })?;
    let home = std::env::home_dir().and_then(|home| home.canonicalize().ok());
    let why = if !real.is_dir() {
        "it is not a directory"
    } else if real.parent().is_none() || home.is_some_and(|home| home.starts_with(&real)) {
        "it holds your whole home directory"
    } else if real.starts_with(state) {
        "it is agentnode's own state"
    } else if real.iter().any(|name| name == ".git") {
        "it is inside `.git`"
    } else {
        return Ok(real);
    };
    Err(refuse(
        why,
        "run from a project's directory, name one with `--workspace DIR`, or use `--no-workspace`",
    ))
}

impl Listing {
    pub fn of(selection: &Selection) -> io::Result<Self> {
        let root = selection.root.as_path();
        let state = &selection.state;
        let mut listing = Self {
            files: BTreeSet::new(),
            secrets_kept_out: Vec::new(),
            rules: IgnoreRules::new(root),
            protected: state
                .strip_prefix(root)
                .map(PathBuf::from)
                .into_iter()
                .collect(),
            repository: None,
            settings: Settings::default(),
        };
        match Repository::around(root)? {
            Some(repository) if !repository.ignores_directory()? => {
                listing.settings = Settings::of(root)?;
                let excludes = repository.excludes(&listing.settings)?;
                listing.rules.add_repository(&repository.top, &excludes);
                for above in root
                    .ancestors()
                    .skip(1)
                    .take_while(|dir| dir.starts_with(&repository.top))
                {
                    listing
                        .rules
                        .set(above, &ignore_rules::read_file(&above.join(".gitignore"))?);
                }
                listing.add_repository(root, Path::new(""), &repository)?;
                listing.repository = Some(repository);
            }
            _ => listing.add_plain_directory(root)?,
        }
        if selection.include.is_some() {
            listing.add_included(selection)?;
        }
        listing.files.retain(|path| !selection.excludes(path));
        listing.name_ignored_secrets(root);
        listing
            .secrets_kept_out
            .retain(|path| !selection.excludes(path) && !selection.includes(path));
        Ok(listing)
    }

    /// A program fails without its `.env`, so the user is told of it whichever rule kept it out.
    fn name_ignored_secrets(&mut self, root: &Path) {
        let mut dirs = HashSet::from([Path::new("")]);
        for path in &self.files {
            for dir in path.as_path().ancestors().skip(1) {
                if !dirs.insert(dir) {
                    break;
                }
            }
        }
        let mut dirs: Vec<_> = dirs.into_iter().collect();
        dirs.sort_by_cached_key(|dir| (dir.iter().count(), *dir));
        for dir in dirs.into_iter().take(MAX_SEARCHED) {
            // This only adds names to a message, so what can't be read is passed over.
            for entry in root.join(dir).read_dir().into_iter().flatten().flatten() {
                if entry.file_type().is_ok_and(|kind| !kind.is_dir())
                    && is_likely_secret(&entry.path())
                    && let Some(path) =
                        RelPath::new(dir.join(entry.file_name()).as_os_str().as_bytes())
                    && !self.files.contains(&path)
                {
                    self.secrets_kept_out.push(path);
                }
            }
        }
        self.secrets_kept_out.sort();
        self.secrets_kept_out.dedup();
    }

    fn add_included(&mut self, selection: &Selection) -> io::Result<()> {
        let mut walk = ignore::WalkBuilder::new(&selection.root);
        // A directory that can't be read has nothing that could be sent.
        for entry in walk
            .standard_filters(false)
            .filter_entry(|entry| entry.file_name() != ".git")
            .build()
            .flatten()
        {
            let path = entry
                .path()
                .strip_prefix(&selection.root)
                .map_err(io::Error::other)?;
            if entry.file_type().is_some_and(|kind| !kind.is_dir())
                && matches(&selection.include, path)
            {
                self.add_file(&selection.root, path, true)?;
            }
        }
        Ok(())
    }

    fn add_repository(
        &mut self,
        root: &Path,
        prefix: &Path,
        repository: &Repository,
    ) -> io::Result<()> {
        self.protected
            .extend(repository.git_dir.strip_prefix(root).map(PathBuf::from));
        let mut plain_files = PlainFiles::default();
        for listed in repository.files()? {
            let path = prefix.join(std::ffi::OsStr::from_bytes(
                listed.path.strip_suffix(b"/").unwrap_or(&listed.path),
            ));
            let is_repository = |dir: PathBuf| {
                Repository::starts_at(&dir) && dir.canonicalize().is_ok_and(|real| real == dir)
            };
            // A submodule, or a repository within this one, is listed as a single entry.
            if !plain_files.has(root, &path) && is_repository(root.join(&path)) {
                self.add_nested_repository(root, &path)?;
            } else {
                self.add_file(root, &path, listed.is_tracked)?;
            }
        }
        Ok(())
    }

    fn add_nested_repository(&mut self, root: &Path, path: &Path) -> io::Result<()> {
        let top = root.join(path);
        let Some(inner) = Repository::around(&top)?.filter(|inner| inner.top == top) else {
            return Ok(());
        };
        self.rules
            .add_repository(&top, &inner.excludes(&Settings::of(&top)?)?);
        self.add_repository(root, path, &inner)
    }

    fn add_plain_directory(&mut self, root: &Path) -> io::Result<()> {
        let mut rules = IgnoreRules::new(root);
        let mut dirs = vec![PathBuf::new()];
        while let Some(dir) = dirs.pop() {
            let absolute = root.join(&dir);
            rules.set(
                &absolute,
                &ignore_rules::read_file(&absolute.join(".gitignore"))?,
            );
            let named =
                |cause: io::Error| io::Error::other(format!("{}: {cause}", absolute.display()));
            for entry in absolute.read_dir().map_err(named)? {
                let entry = entry.map_err(named)?;
                let path = dir.join(entry.file_name());
                let is_dir = entry.file_type().map_err(named)?.is_dir();
                match () {
                    () if entry.file_name() == ".git" || rules.matches(&path, is_dir) => {}
                    () if !is_dir => self.add_file(root, &path, false)?,
                    () if Repository::starts_at(&entry.path()) => {
                        self.add_nested_repository(root, &path)?
                    }
                    () => dirs.push(path),
                }
            }
        }
        Ok(())
    }

    fn add_file(&mut self, root: &Path, path: &Path, tracked: bool) -> io::Result<()> {
        let path = RelPath::new(path.as_os_str().as_bytes())
            .filter(|path| !is_protected(&self.protected, path));
        match path {
            Some(path) if !tracked && is_likely_secret(&root.join(path.as_path())) => {
                self.secrets_kept_out.push(path)
            }
            path => self.files.extend(path),
        }
        if self.files.len() > MAX_FILES {
            return Err(io::Error::other("it has more than 1,000,000 files"));
        }
        Ok(())
    }
}

/// The names that are no directories. Reading a directory tells that far sooner than asking about each.
#[derive(Default)]
struct PlainFiles(HashMap<OsString, HashSet<OsString>>);

impl PlainFiles {
    fn has(&mut self, root: &Path, path: &Path) -> bool {
        let (Some(dir), Some(name)) = (path.parent(), path.file_name()) else {
            return false;
        };
        let names = self.0.entry(dir.into()).or_insert_with(|| {
            let entries = root.join(dir).read_dir().into_iter().flatten().flatten();
            let files = entries.filter(|entry| entry.file_type().is_ok_and(|kind| !kind.is_dir()));
            files.map(|entry| entry.file_name()).collect()
        });
        // Each is asked about once.
        names.remove(name)
    }
}

/// Letter case is ignored, as the user's file system may ignore it.
pub fn is_protected(protected: &[PathBuf], path: &RelPath) -> bool {
    protected.iter().any(|dir| {
        let mut parts = path.as_path().iter();
        dir.iter().all(|name| {
            parts
                .next()
                .is_some_and(|part| part.eq_ignore_ascii_case(name))
        })
    })
}
