//! Commits of our own, for a copy in which real history would show what the turn doesn't get: the
//! files above a subdirectory, or excluded ones.
//!
//! There is one for HEAD, one for each other branch, and one for each merge base.

use std::collections::HashMap;
use std::io;

use super::refs::Refs;
use super::store::Store;
use crate::workspace::git::{answer_line, git, line, output};
use crate::workspace::listing::Selection;
use crate::workspace::path::RelPath;
use crate::workspace::repository::Repository;
use crate::workspace::tree_entry::{list_tree, parse_tree};

pub struct StandIns<'a> {
    pub store: &'a Store<'a>,
    pub repository: &'a Repository,
    pub selection: &'a Selection,
}

impl StandIns<'_> {
    /// Returns the stand-in for each of the user's commits that has one.
    pub fn write(&self, head: &str, refs: &Refs) -> io::Result<HashMap<String, String>> {
        let mut merge_bases = Vec::new();
        for tip in refs.tips().filter(|tip| *tip != head) {
            let base = answer_line(git(&self.repository.dir).args(["merge-base", head, tip]))?;
            merge_bases.push((tip, base));
        }

        let mut stand_ins = HashMap::new();
        let mut parents = Vec::new();
        for base in merge_bases.iter().filter_map(|(_, base)| base.as_ref()) {
            if base != head && !stand_ins.contains_key(base) {
                let commit = self.commit(base, "Where the branches part", &[])?;
                stand_ins.insert(base.clone(), commit.clone());
                parents.push(commit);
            }
        }
        stand_ins.insert(
            head.into(),
            self.commit(head, "Start of the turn", &parents)?,
        );
        for (tip, base) in merge_bases {
            if !stand_ins.contains_key(tip) {
                let parents: Vec<_> = base.iter().map(|base| stand_ins[base].clone()).collect();
                stand_ins.insert(tip.clone(), self.commit(tip, "Another branch", &parents)?);
            }
        }
        Ok(stand_ins)
    }

    fn commit(&self, real: &str, message: &str, parents: &[String]) -> io::Result<String> {
        let mut commit = self.store.git();
        commit.args(["commit-tree", "--no-gpg-sign", "-m", message]);
        for parent in parents {
            commit.args(["-p", parent]);
        }
        line(commit.arg(self.tree_of(real)?))
    }

    /// The workspace's part of a commit.
    fn tree_of(&self, commit: &str) -> io::Result<String> {
        let mut find = git(&self.repository.dir);
        find.args(["rev-parse", "--verify", "--quiet", &format!("{commit}:./")]);
        let Some(tree) = answer_line(&mut find)? else {
            return self.store.given(b"", &["mktree"]);
        };
        if self.selection.exclude.is_none() {
            return Ok(tree);
        }
        let mut kept = Vec::new();
        for (path, version) in parse_tree(&output(list_tree(&mut self.store.git(), &tree))?) {
            if RelPath::new(path).is_some_and(|path| !self.selection.excludes(&path)) {
                kept.extend(format!("{} {}\t", version.mode, version.id).bytes());
                kept.extend(path);
                kept.push(0);
            }
        }
        output(self.store.git().args(["read-tree", "--empty"]))?;
        self.store
            .given(&kept, &["update-index", "-z", "--index-info"])?;
        line(self.store.git().args(["write-tree", "--missing-ok"]))
    }
}
