//! Brings out the agent's commits and branches, and what is needed to make a branch of them later.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::Path;

use super::fetching::Fetcher;
use super::references::References;
use super::small_files;
use crate::wire::bundle::Collection;
use crate::wire::message::WORKSPACE;
use crate::workspace::blob::possible_ids;
use crate::workspace::changes::{About, HISTORY, OBJECTS};
use crate::workspace::commits::{AsSent, Commit, History, Quarantine, ancestors};
use crate::workspace::index::IndexEntry;
use crate::workspace::listing::{Selection, is_protected};
use crate::workspace::path::RelPath;
use crate::workspace::repository::{Origin, Repository};
use crate::workspace::review::some_names;
use crate::workspace::tree_entry::{DIRECTORY, Difference, TreeEntry};

const MAX_BRANCHES: usize = 100;
const MAX_BRANCH_NAME: usize = 200;
const MAX_OBJECTS: u64 = 2 << 30;

/// Fills in the commits of `about`, and sets `stash` to the id of the copy's newest stash.
pub fn gather(
    fetcher: &mut Fetcher<'_>,
    selection: &Selection,
    about: &mut About,
    stash: &mut Option<String>,
    guest: &mut BufReader<impl Read + Write>,
    scratch: &Path,
) -> io::Result<()> {
    let snapshot = fetcher.snapshot;
    let Some(origin) = &snapshot.contents.origin else {
        return Ok(());
    };
    let references = References::read(b".git", guest)?;
    stash.clone_from(&references.stash);
    tell_what_stays(fetcher, &references, guest)?;

    about.head = references
        .head
        .clone()
        .filter(|head| Some(head) != origin.start.as_ref());
    about.branches = moved_branches(origin, &references, &mut fetcher.gathered.notices);
    let is_merging = origin.has_operation || !references.merge_heads.is_empty();
    let has_no_changes = fetcher.changes.paths().is_empty();
    // The agent's merge is work to keep, even if it is uncommitted and changed no file.
    if is_merging && has_no_changes && !origin.has_operation && !origin.has_stand_ins() {
        about.head.clone_from(&references.head);
    }
    if !about.has_commits() && (!is_merging || has_no_changes) {
        return Ok(());
    }

    let index = small_files::read_index(guest, origin)?;
    let objects = fetcher.changes.create(OBJECTS)?;
    collect_objects(
        origin,
        guest.get_mut(),
        objects.try_clone()?,
        selection.disk_bytes.min(MAX_OBJECTS),
    )?;
    if objects.metadata()?.len() > fetcher.changes.room_left() {
        return Err(io::ErrorKind::StorageFull.into());
    }
    let repository = Repository::around(&snapshot.root)?
        .ok_or_else(|| io::Error::other("your repository is gone"))?;
    let quarantine = Quarantine::of(Some(&objects), &repository, scratch)?;
    drop_empty_branches(about, origin, &references, &quarantine)?;
    let heads = about
        .head
        .iter()
        .chain(about.branches.values())
        .chain(&references.merge_heads);
    let commits = quarantine.new_commits(origin, heads)?;
    tell_where_it_ended(
        origin,
        &references,
        &quarantine,
        &mut fetcher.gathered.notices,
    )?;

    let mut recorder = Recorder {
        fetcher,
        selection,
        origin,
        repository,
        quarantine,
        index,
        scratch,
    };
    let mut history = recorder.record(&commits, references)?;
    history.on_other_branches = recorder.on_other_branches(&commits, about);
    let mut file = BufWriter::new(fetcher.changes.create(HISTORY)?);
    serde_json::to_writer(&mut file, &history)?;
    file.into_inner()?.sync_data()
}

fn tell_what_stays(
    fetcher: &mut Fetcher<'_>,
    references: &References,
    guest: &mut BufReader<impl Read + Write>,
) -> io::Result<()> {
    let notices = &mut fetcher.gathered.notices;
    if !references.abandoned.is_empty() {
        let ids: Vec<_> = references
            .abandoned
            .iter()
            .map(|id| format!("{id:.12}"))
            .collect();
        notices.push(format!(
            "commits left on a detached HEAD don't come back, unless merged: {}",
            some_names(&ids)
        ));
    }
    if !references.new_tags.is_empty() {
        notices.push(format!(
            "the agent's tags don't come back: {}",
            some_names(&references.new_tags)
        ));
    }
    if references.stash.is_some() {
        notices.push("the agent's stash doesn't come back".into());
    }
    for submodule in &fetcher.snapshot.contents.submodules {
        if References::read(&submodule.git_dir(), guest)?.head != submodule.start {
            notices.push(format!(
                "the submodule {} was moved to another commit, of which only the files come back",
                submodule.path
            ));
        }
    }
    Ok(())
}

/// The branches other than HEAD's that are new, or not where they were.
fn moved_branches(
    origin: &Origin,
    references: &References,
    notices: &mut Vec<String>,
) -> BTreeMap<String, String> {
    let mut moved = BTreeMap::new();
    let mut left_out = Vec::new();
    for (name, id) in &references.branches {
        let is_as_sent = origin.branches.get(name) == Some(id) || origin.start.as_ref() == Some(id);
        if is_as_sent || references.branch.as_ref() == Some(name) {
            continue;
        }
        if moved.len() < MAX_BRANCHES && name.len() <= MAX_BRANCH_NAME {
            moved.insert(name.clone(), id.clone());
        } else {
            left_out.push(format!("{name:.60}"));
        }
    }
    if !left_out.is_empty() {
        notices.push(format!(
            "these branches don't come back, as they are too many or too long: {}",
            some_names(&left_out)
        ));
    }
    moved
}

/// Drops a branch that has nothing new, and one of the user's that HEAD only went on from.
fn drop_empty_branches(
    about: &mut About,
    origin: &Origin,
    references: &References,
    quarantine: &Quarantine,
) -> io::Result<()> {
    for (name, id) in std::mem::take(&mut about.branches) {
        let mut known: Vec<_> = origin.tips.iter().chain(&origin.start).collect();
        if origin.branches.contains_key(&name) {
            known.extend(&references.head);
        }
        if quarantine.count(&id, &known)? > 0 {
            about.branches.insert(name, id);
        }
    }
    Ok(())
}

fn tell_where_it_ended(
    origin: &Origin,
    references: &References,
    quarantine: &Quarantine,
    notices: &mut Vec<String>,
) -> io::Result<()> {
    if references.is_rebasing {
        notices.push(
            "the turn ended in the middle of a rebase; only what it had done so far comes back"
                .into(),
        );
    }
    if let (Some(start), Some(head)) = (&origin.start, &references.head)
        && quarantine.count(start, &[head])? > 0
    {
        let what = match &references.branch {
            Some(branch) if references.branch != origin.branch => {
                format!("ended on the branch {branch}")
            }
            _ => "rewrote your history".into(),
        };
        notices.push(format!(
            "the agent {what}, and its result doesn't have your commit {:.12}; `apply --branch` keeps its history, and `apply` only its files",
            origin.base.as_ref().unwrap_or(start)
        ));
    }
    Ok(())
}

/// Every object but those of the pack that was sent.
fn collect_objects(
    origin: &Origin,
    guest: &mut (impl Read + Write),
    into: File,
    max_bytes: u64,
) -> io::Result<()> {
    let mut collection = Collection::new(format!("{WORKSPACE}/.git/objects"), into, max_bytes);
    collection.except = origin
        .pack
        .iter()
        .map(|pack| format!("pack/pack-{pack}").into())
        .collect();
    collection.collect(guest)?;
    collection.into.sync_data()
}

struct Recorder<'a, 'f> {
    fetcher: &'a mut Fetcher<'f>,
    selection: &'a Selection,
    origin: &'a Origin,
    repository: Repository,
    quarantine: Quarantine,
    /// The copy's, as the agent left it.
    index: Vec<IndexEntry>,
    scratch: &'a Path,
}

impl Recorder<'_, '_> {
    fn record(&mut self, commits: &[Commit], references: References) -> io::Result<History> {
        let snapshot = self.fetcher.snapshot;
        let mut history = History {
            staged: snapshot.contents.staged.clone(),
            ..History::default()
        };
        if !references.merge_heads.is_empty()
            && let Some(head) = &references.head
        {
            history.merged = self.staged_since(head)?;
        }
        let mut moved = Vec::new();
        if let (Some(start), Some(head)) = (&self.origin.start, &references.head) {
            moved = self.quarantine.differences(start, head)?;
        }
        let mut versions = BTreeMap::<&RelPath, Vec<&TreeEntry>>::new();
        let of_operation = history.staged.iter().filter(|_| self.origin.has_operation);
        let of_commits = commits.iter().flat_map(|commit| &commit.changes);
        for difference in of_commits
            .chain(&moved)
            .chain(&history.merged)
            .chain(of_operation)
        {
            versions
                .entry(&difference.path)
                .or_default()
                .extend(&difference.after);
        }
        // A file that was left out may seem unchanged.
        if self.fetcher.left_out == 0 {
            history.unchanged = self.store_unchanged(versions)?;
        }

        let conflicts = self.index.iter().filter(|entry| entry.stage > 0);
        history.conflicts = conflicts
            .filter_map(|entry| RelPath::new(entry.path.as_slice()))
            .collect();
        history.picked = references.picked.filter(|id| self.origin.tips.contains(id));
        history.is_rebasing = references.is_rebasing;
        history.has_left_branch = references.branch != self.origin.branch;
        history.merge_heads = references.merge_heads;
        history.merge_message = references.merge_message;
        Ok(history)
    }

    fn on_other_branches(&self, commits: &[Commit], about: &About) -> Vec<AsSent> {
        let ids = ancestors(commits, about.branches.values());
        let changes = commits
            .iter()
            .filter(|commit| ids.contains(&commit.id))
            .flat_map(|commit| &commit.changes);
        let paths: HashSet<_> = changes.map(|change| &change.path).collect();
        let pending = self
            .fetcher
            .changes
            .all()
            .iter()
            .filter(|change| paths.contains(&change.path));
        pending
            .map(|change| AsSent {
                path: change.path.clone(),
                sent: change.before.clone(),
                has_own_versions: true,
            })
            .collect()
    }

    /// Where the copy's index differs from this commit.
    fn staged_since(&self, head: &str) -> io::Result<Vec<Difference>> {
        let mut indexed = HashMap::new();
        for entry in self.index.iter().filter(|entry| entry.stage == 0) {
            if entry.version.mode != DIRECTORY {
                indexed.insert(entry.path.clone(), entry.version.clone());
                continue;
            }
            for (path, version) in self.quarantine.files_of(&entry.version.id)? {
                indexed.insert([entry.path.as_slice(), &path].concat(), version);
            }
        }
        let committed = self.quarantine.files_of(head)?;
        let paths: BTreeSet<_> = indexed.keys().chain(committed.keys()).collect();
        let mut differences = Vec::new();
        for path in paths {
            if indexed.get(path) != committed.get(path)
                && let Some(checked) = RelPath::new(path.as_slice())
            {
                differences.push(Difference {
                    path: checked,
                    after: indexed.get(path).cloned(),
                });
            }
        }
        Ok(differences)
    }

    fn store_unchanged(
        &mut self,
        mut versions: BTreeMap<&RelPath, Vec<&TreeEntry>>,
    ) -> io::Result<Vec<AsSent>> {
        let snapshot = self.fetcher.snapshot;
        let pending = self.fetcher.changes.paths();
        let skipped = self.index.iter().filter(|entry| entry.skips_worktree);
        let skipped: HashSet<_> = skipped
            .map(|entry| entry.path.strip_suffix(b"/").unwrap_or(&entry.path))
            .collect();
        versions.retain(|path, _| {
            !pending.contains(*path) && self.would_have_come_back(path, &skipped)
        });
        let ids = versions
            .values()
            .flatten()
            .map(|version| version.id.as_str());
        let users = self.repository.objects_among(ids, self.scratch)?;

        let mut unchanged = Vec::new();
        for (path, versions) in versions {
            let mut own: Vec<_> = versions
                .iter()
                .map(|version| &version.id)
                .filter(|id| !users.contains(*id))
                .collect();
            let mut side = None;
            if let Some(place) = snapshot.contents.position_of(path) {
                let sent = &snapshot.contents.files[place];
                side = Some(
                    self.fetcher
                        .changes
                        .store(sent.kind, sent.content.reader(&snapshot.spool))?,
                );
                if let Some(model) = own.first() {
                    let as_sent = possible_ids(model, sent.content, &snapshot.spool)?;
                    own.retain(|id| !as_sent.contains(id));
                }
            }
            unchanged.push(AsSent {
                path: path.clone(),
                sent: side,
                has_own_versions: !own.is_empty(),
            });
        }
        Ok(unchanged)
    }

    /// Whether a change to this file would be among the pending ones.
    fn would_have_come_back(&self, path: &RelPath, skipped: &HashSet<&[u8]>) -> bool {
        let snapshot = self.fetcher.snapshot;
        let mut places = std::iter::once(path.clone()).chain(path.ancestors());
        let is_sent = snapshot.contents.position_of(path).is_some();
        let is_kept_apart = |place: RelPath| {
            skipped.contains(place.as_bytes())
                || (snapshot.contents.set_aside.contains(&place) && (!is_sent || place == *path))
        };
        !places.any(is_kept_apart)
            && !self.selection.excludes(path)
            && !is_protected(&snapshot.protected, path)
            && !self.fetcher.in_stored_form.contains(path)
    }
}
