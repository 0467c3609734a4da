//! Chooses the branches and tags of the copy.

use std::collections::BTreeMap;
use std::io;

use crate::workspace::git::{answer_line, git, line};
use crate::workspace::repository::Repository;
use crate::workspace::session_branch::SessionBranch;
use crate::workspace::settings::Settings;

pub const BRANCHES: &str = "refs/heads/";
const TAGS: &str = "refs/tags/";
const REMOTES: &str = "refs/remotes/";
/// A bisection, and a rebase that keeps merges, hold their places here.
const OF_OPERATIONS: [&str; 2] = ["refs/bisect/", "refs/rewritten/"];
const USUAL_DEFAULTS: [&str; 3] = ["main", "master", "trunk"];
const FORMAT: &str = concat!(
    "--format=%(refname)%00%(objectname)%00%(symref)%00%(upstream)%00",
    "%(if:equals=commit)%(objecttype)%(then)%(objectname)%(end)",
    "%(if:equals=commit)%(*objecttype)%(then)%(*objectname)%(end)",
);

#[derive(Clone, Hash)]
pub struct Ref {
    /// For an annotated tag, this is not the commit.
    pub id: String,
    pub commit: String,
    /// The whole names of the ref that it stands for, and of the one that it follows.
    pub points_to: Option<String>,
    pub upstream: Option<String>,
}

/// All names are whole, as `refs/heads/main`.
#[derive(Default, Hash)]
pub struct Refs {
    /// `None` before the first commit.
    pub head: Option<String>,
    /// `None` on a detached HEAD.
    pub branch: Option<String>,
    /// Those that the copy gets, each with its recent history.
    pub chosen: BTreeMap<String, Ref>,
    /// Commits that the user named by their ids.
    pub unnamed: Vec<String>,
    /// The copy gets each one whose commit it has.
    pub tags: BTreeMap<String, Ref>,
    /// Why the copy gets the current branch alone.
    pub trouble: Option<String>,
    all: BTreeMap<String, Ref>,
}

impl Ref {
    fn to_commit(id: &str) -> Self {
        Self {
            id: id.into(),
            commit: id.into(),
            points_to: None,
            upstream: None,
        }
    }
}

impl Refs {
    /// Starts with the current branch alone.
    pub fn of(repository: &Repository, session: Option<&SessionBranch>) -> io::Result<Self> {
        let mut refs = Self::default();
        match session {
            Some(session) => {
                refs.head = Some(session.tip.clone());
                refs.branch = Some(format!("{BRANCHES}{}", session.name));
            }
            None => {
                refs.head = repository.head()?;
                refs.branch = repository.branch()?.map(|name| format!("{BRANCHES}{name}"));
            }
        }
        // One broken ref makes git list none, though the user can still work.
        match list(repository) {
            Ok(all) => refs.all = all,
            Err(error) => refs.trouble = Some(error.to_string()),
        }
        if let (Some(branch), Some(head)) = (&refs.branch, &refs.head) {
            let mut current = Ref::to_commit(head);
            current.upstream = refs
                .all
                .get(branch)
                .and_then(|found| found.upstream.clone());
            refs.chosen.insert(branch.clone(), current);
        }
        Ok(refs)
    }

    /// Does nothing if there is no such ref.
    pub fn choose(&mut self, name: &str) {
        if self.chosen.contains_key(name) {
            return;
        }
        let Some(found) = self.all.get(name).cloned() else {
            return;
        };
        self.chosen.insert(name.into(), found.clone());
        if let Some(target) = &found.points_to {
            self.choose(target);
        }
    }

    /// With the remote's branch of that name, which is often the newer one.
    pub fn choose_default_branch(&mut self, settings: &Settings) {
        let is_remote_head = |name: &&String| name.starts_with(REMOTES) && name.ends_with("/HEAD");
        let mut remote_heads: Vec<_> = self.all.keys().filter(is_remote_head).cloned().collect();
        remote_heads.sort_by_key(|name| name != "refs/remotes/origin/HEAD");
        let mut names = Vec::new();
        for head in remote_heads {
            if let Some(target) = self.all[&head].points_to.clone()
                && let Some(name) = target.strip_prefix(head.trim_end_matches("HEAD"))
            {
                names.push(name.to_owned());
                self.choose(&head);
                break;
            }
        }
        names.extend(settings.get("init.defaultbranch").map(String::from));
        names.extend(USUAL_DEFAULTS.map(String::from));
        for name in names {
            let spellings = [
                format!("{BRANCHES}{name}"),
                format!("{REMOTES}origin/{name}"),
            ];
            if spellings.iter().any(|name| self.all.contains_key(name)) {
                for name in &spellings {
                    self.choose(name);
                }
                return;
            }
        }
    }

    /// What `git status` and `git describe` compare HEAD with.
    pub fn choose_upstreams_and_tags(&mut self) {
        let mut names: Vec<_> = self
            .chosen
            .values()
            .filter_map(|found| found.upstream.clone())
            .collect();
        let is_operations =
            |name: &&String| OF_OPERATIONS.iter().any(|start| name.starts_with(start));
        names.extend(self.all.keys().filter(is_operations).cloned());
        for name in &names {
            self.choose(name);
        }
        self.tags = self.all.clone();
        self.tags.retain(|name, _| name.starts_with(TAGS));
    }

    /// `typed` is what followed `--ref`.
    pub fn choose_typed(&mut self, repository: &Repository, typed: &str) -> io::Result<()> {
        let resolve = |option: &str, name: &str| {
            answer_line(git(&repository.dir).args([
                "rev-parse",
                "--verify",
                "--quiet",
                option,
                name,
            ]))
        };
        let unknown = || {
            io::Error::other(format!(
                "`--ref {typed}` names no branch, tag or commit there; `git branch --all` lists the branches"
            ))
        };
        // An expression could reach the stash, or a branch that the ceiling doesn't list.
        if typed.starts_with('-') || typed.contains(['~', '^', ':', '{', '*']) {
            return Err(unknown());
        }
        let commit =
            resolve("--end-of-options", &format!("{typed}^{{commit}}"))?.ok_or_else(unknown)?;
        let name = resolve("--symbolic-full-name", typed)?.unwrap_or_default();
        if name == "refs/stash" {
            return Err(io::Error::other("`--ref` never brings the stash"));
        } else if self.all.contains_key(&name) {
            self.choose(&name);
        } else if name.starts_with("refs/") {
            self.chosen.insert(name, Ref::to_commit(&commit));
        } else {
            self.unnamed.push(commit);
        }
        Ok(())
    }

    /// The others don't bear on the copy.
    pub fn forget_the_rest(&mut self) {
        self.all.clear();
    }

    pub fn tips(&self) -> impl Iterator<Item = &String> {
        let named = self.chosen.values().map(|found| &found.commit);
        self.head.iter().chain(named).chain(&self.unnamed)
    }
}

fn list(repository: &Repository) -> io::Result<BTreeMap<String, Ref>> {
    let mut listing = git(&repository.dir);
    listing
        .args(["for-each-ref", FORMAT, BRANCHES, REMOTES, TAGS])
        .args(OF_OPERATIONS);
    let mut all = BTreeMap::new();
    for row in line(&mut listing)?.lines() {
        let [name, id, points_to, upstream, commit] = row.split('\0').collect::<Vec<_>>()[..]
        else {
            continue;
        };
        if commit.is_empty() || row.contains(char::REPLACEMENT_CHARACTER) {
            continue;
        }
        let unless_empty = |name: &str| (!name.is_empty()).then(|| name.to_owned());
        let found = Ref {
            id: id.into(),
            commit: commit.into(),
            points_to: unless_empty(points_to),
            upstream: unless_empty(upstream),
        };
        all.insert(name.into(), found);
    }
    Ok(all)
}
