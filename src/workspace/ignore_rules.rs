//! The ignore rules as they were before the turn, so that an agent can't hide a change with new ones.

use std::collections::{HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use ignore::gitignore::{Gitignore, GitignoreBuilder};

use super::path::RelPath;

const MAX_FILE: u64 = 1 << 20;

pub fn check_size(file: &Path, size: u64) -> io::Result<()> {
    if size <= MAX_FILE {
        Ok(())
    } else {
        Err(io::Error::other(format!(
            "`{}` is larger than 1 MiB",
            file.display()
        )))
    }
}

/// What is no file has no rules, as for git. One that can't be read is an error: it may be keeping secrets out.
pub fn read_file(file: &Path) -> io::Result<Vec<u8>> {
    match file.metadata() {
        Ok(found) if found.is_file() => {
            check_size(file, found.len())?;
            std::fs::read(file)
                .map_err(|cause| io::Error::other(format!("{}: {cause}", file.display())))
        }
        _ => Ok(Vec::new()),
    }
}

pub struct IgnoreRules {
    workspace: PathBuf,
    /// By the absolute directory that they start from. Later ones come first.
    rules: HashMap<PathBuf, Vec<Gitignore>>,
    /// The tops of nested repositories, where the rules from above stop.
    boundaries: HashSet<PathBuf>,
    /// Listings keep a directory's files together, so one remembered verdict saves most of the work.
    last_dir: Option<(RelPath, bool)>,
}

impl IgnoreRules {
    pub fn new(workspace: &Path) -> Self {
        Self {
            workspace: workspace.to_owned(),
            rules: HashMap::new(),
            boundaries: HashSet::new(),
            last_dir: None,
        }
    }

    pub fn add(&mut self, dir: &Path, content: &[u8]) {
        if content.is_empty() {
            return;
        }
        let mut builder = GitignoreBuilder::new("");
        for line in String::from_utf8_lossy(content)
            .trim_start_matches('\u{feff}')
            .lines()
        {
            // Git skips a pattern that it can't read, too.
            // For git, braces are plain characters.
            let _ = builder.add_line(
                None,
                &line
                    .replace("\\{", "{")
                    .replace("\\}", "}")
                    .replace('{', "\\{")
                    .replace('}', "\\}"),
            );
        }
        self.rules
            .entry(dir.to_owned())
            .or_default()
            .extend(builder.build());
    }

    pub fn add_repository(&mut self, top: &Path, excludes: &[u8]) {
        self.boundaries.insert(top.to_owned());
        self.add(top, excludes);
    }

    /// A tool's cache may have a `.gitignore` that ignores itself, and so was not sent.
    fn add_unsent(&mut self, dir: &RelPath) {
        let dir = self.workspace.join(dir.as_path());
        let file = dir.join(".gitignore");
        if !self.rules.contains_key(&dir)
            && file.symlink_metadata().is_ok_and(|file| file.is_file())
        {
            // Without these rules more files come back, and `diff` shows them.
            self.add(&dir, &read_file(&file).unwrap_or_default());
        }
    }

    pub fn ignores(&mut self, file: &RelPath) -> bool {
        let in_ignored_dir = file.parent().is_some_and(|parent| match &self.last_dir {
            Some((dir, verdict)) if *dir == parent => *verdict,
            _ => {
                for dir in file.ancestors() {
                    self.add_unsent(&dir);
                }
                let verdict = file
                    .ancestors()
                    .any(|dir| self.matches(dir.as_path(), true));
                self.last_dir = Some((parent, verdict));
                verdict
            }
        });
        in_ignored_dir || self.matches(file.as_path(), false)
    }

    /// By its own name, whatever its directory is.
    pub fn matches(&self, path: &Path, is_dir: bool) -> bool {
        let path = self.workspace.join(path);
        let within = path
            .ancestors()
            .skip(1)
            .position(|dir| self.boundaries.contains(dir))
            .map_or(usize::MAX, |top| top + 1);
        let verdicts = path.ancestors().skip(1).take(within).flat_map(|dir| {
            let relative = path.strip_prefix(dir).unwrap_or(&path);
            self.rules
                .get(dir)
                .into_iter()
                .flatten()
                .rev()
                .map(move |rules| rules.matched(relative, is_dir))
        });
        verdicts
            .into_iter()
            .find(|verdict| !verdict.is_none())
            .is_some_and(|verdict| verdict.is_ignore())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nearest_rule_wins_but_nothing_returns_from_an_ignored_directory() {
        let mut rules = IgnoreRules::new(Path::new("/repo/app"));
        rules.add(Path::new("/repo"), b"\xef\xbb\xbf*.log\r\n/app/out/\r\n");
        rules.add(Path::new("/repo/app/sub"), b"!keep.log\n/local\n");
        rules.add(Path::new("/repo/app/out"), b"!*\n");
        for (path, ignored) in [
            ("a.log", true),
            ("sub/keep.log", false),
            ("sub/local", true),
            ("local", false),
            ("out/x", true),
            ("sub/out/x", false),
        ] {
            assert_eq!(
                rules.ignores(&RelPath::new(path).unwrap()),
                ignored,
                "{path}"
            );
        }
    }
}
