//! A merge, rebase, cherry-pick, revert, `am` or bisection that is under way.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use crate::workspace::git::{git, output_given, path};
use crate::workspace::repository::Repository;
use crate::workspace::tree_entry::is_id;

const FILES: [&str; 12] = [
    "MERGE_HEAD",
    "MERGE_MODE",
    "MERGE_MSG",
    "SQUASH_MSG",
    "BISECT_LOG",
    "BISECT_NAMES",
    "BISECT_START",
    "BISECT_TERMS",
    "BISECT_EXPECTED_REV",
    "rebase-apply",
    "rebase-merge",
    "sequencer",
];
/// A stash stays out, and the copy has no key to sign with.
const LEFT_OUT: [&str; 2] = ["autostash", "gpg_sign_opt"];
/// These are asked of git, since they may be in a reftable and not in files.
const PICKED: [&str; 3] = ["CHERRY_PICK_HEAD", "REVERT_HEAD", "REBASE_HEAD"];
const OF_A_CONFLICT: [&str; 2] = ["ORIG_HEAD", "AUTO_MERGE"];
/// The files that name commits whose history is needed, and those that name commits to pick.
const NAMING_TIPS: [&str; 4] = ["MERGE_HEAD", "onto", "orig-head", "head"];
const NAMING_PICKS: [&str; 3] = ["git-rebase-todo", "done", "todo"];
const MAX_BYTES: u64 = 256 << 20;

#[derive(Default, Hash)]
pub struct Operation {
    /// By their paths in `.git`.
    pub files: BTreeMap<PathBuf, Vec<u8>>,
    /// The branches that it will go back to, by their whole names.
    pub branches: Vec<String>,
    pub tips: Vec<String>,
    /// Each is needed with its parents.
    pub picks: Vec<String>,
    pub trees: Vec<String>,
    /// Whether what is staged is the operation's, and not the user's own work.
    pub fills_the_index: bool,
}

impl Operation {
    pub fn of(repository: &Repository, scratch: &Path) -> io::Result<Self> {
        let mut operation = Self::default();
        let git_dir = path(git(&repository.dir).args(["rev-parse", "--absolute-git-dir"]))?;
        operation.read_files(&git_dir)?;
        let has = |name: &str| operation.files.keys().any(|file| file.starts_with(name));
        let is_rebasing = has("rebase-merge") || has("rebase-apply");
        operation.fills_the_index = is_rebasing || has("MERGE_HEAD");
        // A conflict always leaves a message, so without any file nothing is under way.
        if operation.files.is_empty() {
            return Ok(operation);
        }

        for (name, id) in resolve(repository, PICKED.into(), scratch)? {
            // An earlier rebase may have left its name behind.
            if name != "REBASE_HEAD" || is_rebasing {
                operation.add_ref(name, &id);
                operation.picks.push(id);
                operation.fills_the_index = true;
            }
        }
        if operation.fills_the_index {
            operation.add_refs_of_a_conflict(repository, scratch)?;
        }
        operation.note_what_the_files_name(repository, scratch)?;
        Ok(operation)
    }

    fn read_files(&mut self, git_dir: &Path) -> io::Result<()> {
        let mut bytes = 0;
        let mut unread: Vec<_> = FILES.map(PathBuf::from).into();
        while let Some(name) = unread.pop() {
            let file = git_dir.join(&name);
            let Ok(found) = file.symlink_metadata() else {
                continue;
            };
            if found.is_dir() {
                for entry in file.read_dir()? {
                    unread.push(name.join(entry?.file_name()));
                }
            } else if found.is_file() && !LEFT_OUT.iter().any(|left_out| name.ends_with(left_out)) {
                bytes += found.len();
                if bytes > MAX_BYTES {
                    return Err(io::Error::other(
                        "the rebase under way holds more than 256 MiB",
                    ));
                }
                self.files.insert(name, std::fs::read(file)?);
            }
        }
        if let Some(message) = self.files.get_mut(Path::new("MERGE_MSG")) {
            *message = without_address(message);
        }
        Ok(())
    }

    fn add_ref(&mut self, name: &str, id: &str) {
        self.files.insert(name.into(), format!("{id}\n").into());
    }

    fn add_refs_of_a_conflict(
        &mut self,
        repository: &Repository,
        scratch: &Path,
    ) -> io::Result<()> {
        let head = repository.head()?;
        let named_tips = self.words_in(&NAMING_TIPS);
        let mut kept = Vec::new();
        for (name, id) in resolve(repository, OF_A_CONFLICT.into(), scratch)? {
            if name == "AUTO_MERGE" {
                kept.push((name, id));
            } else if head.as_ref() == Some(&id) || named_tips.contains(&id.as_str()) {
                // Any other is a commit that the user has reset away.
                kept.push((name, id));
            }
        }
        for (name, id) in kept {
            self.add_ref(name, &id);
            if name == "AUTO_MERGE" {
                self.trees.push(id);
            }
        }
        Ok(())
    }

    fn note_what_the_files_name(
        &mut self,
        repository: &Repository,
        scratch: &Path,
    ) -> io::Result<()> {
        let ids_in = |names: &[&str]| -> io::Result<Vec<String>> {
            let mut words = self.words_in(names);
            words.retain(|word| {
                word.len() >= 4 && word.bytes().all(|digit| digit.is_ascii_hexdigit())
            });
            let commits: Vec<_> = words
                .iter()
                .map(|word| format!("{word}^{{commit}}"))
                .collect();
            let found = resolve(
                repository,
                commits.iter().map(String::as_str).collect(),
                scratch,
            )?;
            Ok(found.into_iter().map(|(_, id)| id).collect())
        };
        let tips = ids_in(&NAMING_TIPS)?;
        let picks = ids_in(&NAMING_PICKS)?;
        self.tips.extend(tips);
        self.picks.extend(picks);

        let mut branches: Vec<_> = self
            .words_in(&["head-name"])
            .into_iter()
            .map(String::from)
            .collect();
        for name in self.words_in(&["BISECT_START"]) {
            branches.push(format!("refs/heads/{name}"));
        }
        self.branches = branches;
        Ok(())
    }

    /// The words that may name a commit or a branch: a line's command and its first argument.
    fn words_in(&self, names: &[&str]) -> Vec<&str> {
        let mut words = Vec::new();
        for (file, content) in &self.files {
            if !names.iter().any(|name| file.ends_with(name)) {
                continue;
            }
            let lines = content
                .split(|byte| *byte == b'\n')
                .filter(|line| !line.starts_with(b"#"));
            for line in lines {
                let all = line
                    .split(|byte| *byte == b' ')
                    .filter(|word| !word.starts_with(b"-"));
                words.extend(all.take(2).filter_map(|word| str::from_utf8(word).ok()));
            }
        }
        words
    }
}

/// Those of the names that git knows, each with its id.
fn resolve<'a>(
    repository: &Repository,
    names: Vec<&'a str>,
    scratch: &Path,
) -> io::Result<Vec<(&'a str, String)>> {
    let mut lookup = git(&repository.dir);
    lookup.args(["cat-file", "--batch-check=%(objectname)"]);
    let answers = output_given(&mut lookup, names.join("\n").as_bytes(), scratch)?;
    let answers = String::from_utf8_lossy(&answers);
    let pairs = names.into_iter().zip(answers.lines().map(String::from));
    Ok(pairs.filter(|(_, id)| is_id(id)).collect())
}

/// `git pull` writes `Merge branch 'main' of ADDRESS into topic`.
fn without_address(message: &[u8]) -> Vec<u8> {
    let mut kept = Vec::new();
    for line in message.split_inclusive(|byte| *byte == b'\n') {
        match memchr::memmem::find(line, b"' of ") {
            Some(quote) => {
                let address = &line[quote..];
                let end = memchr::memmem::rfind(address, b" into ");
                kept.extend(&line[..=quote]);
                kept.extend(&address[end.unwrap_or(address.trim_ascii_end().len())..]);
            }
            None => kept.extend(line),
        }
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pulls_message_loses_its_address_and_nothing_else() {
        for (message, kept) in [
            (
                "Merge branch 'main' of a.test:r/x into topic\n\n# x\n",
                "Merge branch 'main' into topic\n\n# x\n",
            ),
            (
                "Merge branch 'main' of /some dir/r\n",
                "Merge branch 'main'\n",
            ),
            ("Merge branch 'side'\n", "Merge branch 'side'\n"),
        ] {
            assert_eq!(without_address(message.as_bytes()), kept.as_bytes());
        }
    }
}
