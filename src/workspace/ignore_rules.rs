//! Git's ignore rules, which decide the new files that stay out of a turn's changes.

use std::collections::HashMap;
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

#[derive(Clone)]
pub struct IgnoreRules {
    workspace: PathBuf,
    /// Each `.gitignore`, by its absolute directory.
    files: HashMap<PathBuf, Gitignore>,
    /// The rules that are in no such file, by the top of their repository. Rules from above stop there.
    excludes: HashMap<PathBuf, Gitignore>,
    /// Those of the copy's own git, which the agent may have added to.
    copys_excludes: Gitignore,
    /// Listings keep a directory's files together, so one remembered verdict saves most of the work.
    last_dir: Option<(RelPath, Option<RelPath>)>,
}

fn parse(content: &[u8]) -> Gitignore {
    let mut builder = GitignoreBuilder::new("");
    for line in String::from_utf8_lossy(content)
        .trim_start_matches('\u{feff}')
        .lines()
    {
        // For git, braces are plain characters.
        let line = line
            .replace("\\{", "{")
            .replace("\\}", "}")
            .replace('{', "\\{")
            .replace('}', "\\}");
        // Git skips a pattern that it can't read, too.
        let _ = builder.add_line(None, &line);
    }
    builder.build().unwrap_or_else(|_| Gitignore::empty())
}

impl IgnoreRules {
    pub fn new(workspace: &Path) -> Self {
        Self {
            workspace: workspace.to_owned(),
            files: HashMap::new(),
            excludes: HashMap::new(),
            copys_excludes: Gitignore::empty(),
            last_dir: None,
        }
    }

    /// Gives `dir` this `.gitignore`, in place of any that it had.
    pub fn set(&mut self, dir: &Path, content: &[u8]) {
        let rules = if content.is_empty() {
            Gitignore::empty()
        } else {
            parse(content)
        };
        self.files.insert(dir.to_owned(), rules);
        self.last_dir = None;
    }

    pub fn add_repository(&mut self, top: &Path, excludes: &[u8]) {
        self.excludes.insert(top.to_owned(), parse(excludes));
    }

    pub fn set_copys_excludes(&mut self, content: &[u8]) {
        self.copys_excludes = parse(content);
        self.last_dir = None;
    }

    /// A tool's cache may have a `.gitignore` that ignores itself, and so was not sent.
    fn add_unsent(&mut self, dir: &RelPath) {
        let dir = self.workspace.join(dir.as_path());
        let file = dir.join(".gitignore");
        if !self.files.contains_key(&dir)
            && file.symlink_metadata().is_ok_and(|file| file.is_file())
        {
            // Without these rules more files come back, and `diff` shows them.
            self.set(&dir, &read_file(&file).unwrap_or_default());
        }
    }

    pub fn ignores(&mut self, file: &RelPath) -> bool {
        self.ignored_directory_of(file).is_some() || self.matches(file.as_path(), false)
    }

    /// What to call an ignored file: by its directory if that is ignored, or ignores itself as a
    /// virtual environment does.
    pub fn name_of_ignored(&mut self, file: &RelPath) -> Vec<u8> {
        let ignored = self.ignored_directory_of(file);
        let ignores_itself = |dir: &RelPath| {
            self.files.contains_key(&self.workspace.join(dir.as_path()))
                && self.matches(&dir.as_path().join(".gitignore"), false)
        };
        match file.ancestors().filter(ignores_itself).chain(ignored).min() {
            Some(dir) => [dir.as_bytes(), b"/"].concat(),
            None => file.as_bytes().into(),
        }
    }

    /// The highest ignored directory above the file.
    pub fn ignored_directory_of(&mut self, file: &RelPath) -> Option<RelPath> {
        let parent = file.parent()?;
        if let Some((dir, verdict)) = &self.last_dir
            && *dir == parent
        {
            return verdict.clone();
        }
        for dir in file.ancestors() {
            self.add_unsent(&dir);
        }
        let verdict = file
            .ancestors()
            .filter(|dir| self.matches(dir.as_path(), true))
            .last();
        self.last_dir = Some((parent, verdict.clone()));
        verdict
    }

    /// By its own name, whatever its directory is. The nearest rule decides.
    pub fn matches(&self, path: &Path, is_dir: bool) -> bool {
        let path = self.workspace.join(path);
        for dir in path.ancestors().skip(1) {
            let relative = path.strip_prefix(dir).unwrap_or(&path);
            let copys = (dir == self.workspace).then_some(&self.copys_excludes);
            let excludes = self.excludes.get(dir);
            for rules in [self.files.get(dir), copys, excludes].into_iter().flatten() {
                let verdict = rules.matched(relative, is_dir);
                if !verdict.is_none() {
                    return verdict.is_ignore();
                }
            }
            if excludes.is_some() {
                break;
            }
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nearest_rule_wins_but_nothing_returns_from_an_ignored_directory() {
        let mut rules = IgnoreRules::new(Path::new("/repo/app"));
        rules.set(Path::new("/repo"), b"\xef\xbb\xbf*.log\r\n/app/out/\r\n");
        rules.set(Path::new("/repo/app/sub"), b"!keep.log\n/local\n");
        rules.set(Path::new("/repo/app/out"), b"!*\n");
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
