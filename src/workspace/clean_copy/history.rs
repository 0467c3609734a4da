//! Chooses the commits of the copy: the recent ones, and all that git needs to compare HEAD with
//! another branch or to find its tag.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::path::Path;

use super::operation::Operation;
use super::refs::Refs;
use crate::policy::History;
use crate::workspace::git::{git, line, output_given};
use crate::workspace::repository::Repository;

pub const RECENT: u32 = 50;
/// How far from HEAD a merge base or a tag may be.
const MAX_DISTANCE: usize = 10_000;
/// How many commits are searched for those that lie between the chosen ones.
const MAX_SEARCHED: usize = 50_000;
/// A commit may be dated before its parent.
const CLOCK_SKEW_SECONDS: u64 = 24 * 60 * 60;
/// How people and their build tools ask for a version: by any tag, by one with a number, and so on.
const DESCRIPTIONS: [&[&str]; 4] = [
    &["--tags"],
    &["--tags", "--match=*[0-9]*"],
    &["--tags", "--match=v[0-9]*"],
    &[],
];

struct Commit {
    time: u64,
    parents: Vec<String>,
}

pub struct Chosen {
    pub commits: BTreeSet<String>,
    /// Those that the copy has without their parents.
    pub shallow: BTreeSet<String>,
    /// The branches and tags that are too far from HEAD to be compared with it.
    pub out_of_reach: BTreeSet<String>,
}

pub struct Chooser<'a> {
    pub repository: &'a Repository,
    pub refs: &'a Refs,
    pub operation: &'a Operation,
    pub scratch: &'a Path,
}

type Graph = BTreeMap<String, Commit>;

impl Chooser<'_> {
    pub fn choose(&self, head: &str, history: History) -> io::Result<Chosen> {
        let tips: BTreeSet<_> = self
            .refs
            .tips()
            .chain(&self.operation.tips)
            .cloned()
            .collect();
        let mut out_of_reach = BTreeSet::new();
        let mut graph = match history {
            History::All => self.walk(&[], &tips)?,
            History::Commits(count) => {
                self.recent(head, &tips, count as usize, &mut out_of_reach)?
            }
        };
        if !self.operation.picks.is_empty() {
            let picks = self.walk(&["--no-walk"], &self.operation.picks)?;
            graph.extend(self.walk(
                &["--no-walk"],
                picks.values().flat_map(|pick| &pick.parents),
            )?);
            graph.extend(picks);
        }

        // Git drops all the parents of a commit that lacks one, so a merge gets both or neither.
        let mut missing = BTreeSet::new();
        for commit in graph.values() {
            if commit
                .parents
                .iter()
                .any(|parent| graph.contains_key(parent))
            {
                missing.extend(
                    commit
                        .parents
                        .iter()
                        .filter(|parent| !graph.contains_key(*parent))
                        .cloned(),
                );
            }
        }
        if !missing.is_empty() {
            graph.extend(self.walk(&["--no-walk"], &missing)?);
        }

        let already_shallow =
            std::fs::read_to_string(self.repository.git_dir.join("shallow")).unwrap_or_default();
        let mut shallow: BTreeSet<_> = already_shallow.lines().map(String::from).collect();
        shallow.retain(|id| graph.contains_key(id));
        for (id, commit) in &graph {
            if commit
                .parents
                .iter()
                .any(|parent| !graph.contains_key(parent))
            {
                shallow.insert(id.clone());
            }
        }
        Ok(Chosen {
            commits: graph.into_keys().collect(),
            shallow,
            out_of_reach,
        })
    }

    fn recent(
        &self,
        head: &str,
        tips: &BTreeSet<String>,
        count: usize,
        out_of_reach: &mut BTreeSet<String>,
    ) -> io::Result<Graph> {
        let whole = self.walk(&[&format!("--max-count={}", count + 1)], tips)?;
        if whole.len() <= count {
            return Ok(whole);
        }
        let mut graph = Graph::new();
        for tip in tips {
            graph.extend(self.walk(&[&format!("--max-count={count}")], [tip])?);
        }

        let mut others: BTreeMap<_, _> = tips
            .iter()
            .map(|id| (id.clone(), format!("{id:.12}")))
            .collect();
        for (name, found) in &self.refs.chosen {
            others.insert(found.commit.clone(), name.clone());
        }
        others.extend(self.nearest_tags(head));
        others.remove(head);
        let limit = format!("--max-count={MAX_DISTANCE}");
        for (other, name) in others {
            let apart = self.walk(&["--boundary", &limit], [&format!("{head}...{other}")])?;
            if apart.len() < MAX_DISTANCE {
                graph.extend(apart);
            } else {
                out_of_reach.insert(name);
            }
        }
        self.add_descendants(&mut graph, tips)?;
        Ok(graph)
    }

    /// The commit and the whole name of each tag that `git describe` may answer with.
    fn nearest_tags(&self, head: &str) -> Vec<(String, String)> {
        let mut nearest = Vec::new();
        if self.refs.tags.is_empty() {
            return nearest;
        }
        for options in DESCRIPTIONS {
            let mut describe = git(&self.repository.dir);
            describe
                .args(["describe", "--abbrev=0"])
                .args(options)
                .arg(head);
            // It fails if no tag fits.
            let short_name = line(&mut describe).unwrap_or_default();
            let name = format!("refs/tags/{short_name}");
            let Some(tag) = self.refs.tags.get(&name) else {
                continue;
            };
            nearest.push((tag.commit.clone(), name));
            let is_version = matches!(short_name.as_bytes(), [b'v', b'0'..=b'9', ..]);
            if is_version && tag.id != tag.commit {
                // It is the answer to each of the others too.
                break;
            }
        }
        nearest
    }

    /// Without the commits between two chosen ones, git couldn't tell that one follows the other.
    fn add_descendants(&self, graph: &mut Graph, tips: &BTreeSet<String>) -> io::Result<()> {
        let oldest = graph.values().map(|commit| commit.time).min().unwrap_or(0);
        let since = format!("--max-age={}", oldest.saturating_sub(CLOCK_SKEW_SECONDS));
        let mut newer = self.walk(&[&since, &format!("--max-count={MAX_SEARCHED}")], tips)?;
        let mut children = HashMap::<String, Vec<String>>::new();
        for (id, commit) in &newer {
            for parent in &commit.parents {
                children.entry(parent.clone()).or_default().push(id.clone());
            }
        }
        let mut unvisited: Vec<_> = graph.keys().cloned().collect();
        while let Some(id) = unvisited.pop() {
            for child in children.remove(&id).unwrap_or_default() {
                if let Some(commit) = newer.remove(&child) {
                    graph.insert(child.clone(), commit);
                    unvisited.push(child);
                }
            }
        }
        Ok(())
    }

    fn walk<'r>(
        &self,
        options: &[&str],
        revisions: impl IntoIterator<Item = &'r String>,
    ) -> io::Result<Graph> {
        let input: String = revisions
            .into_iter()
            .map(|revision| format!("{revision}\n"))
            .collect();
        let mut graph = Graph::new();
        if input.is_empty() {
            return Ok(graph);
        }
        let mut list = git(&self.repository.dir);
        list.args(["rev-list", "--timestamp", "--parents"])
            .args(options)
            .arg("--stdin");
        let listing = output_given(&mut list, input.as_bytes(), self.scratch)?;
        // A line is `TIME ID PARENT...`, with a `-` before the id of a boundary.
        for row in String::from_utf8_lossy(&listing).lines() {
            let mut words = row.split(' ');
            let time = words.next().and_then(|time| time.parse().ok()).unwrap_or(0);
            let id = words.next().unwrap_or_default().trim_start_matches('-');
            let parents = words.map(String::from).collect();
            graph.insert(id.into(), Commit { time, parents });
        }
        Ok(graph)
    }
}
