//! What stops a planned branch, and what the user should be told of it.

use std::collections::BTreeSet;
use std::io;

use super::plan::{Kind, Plan};
use super::work::Work;
use crate::workspace::blob::possible_ids;
use crate::workspace::lines::text_of;
use crate::workspace::path::RelPath;
use crate::workspace::tree_entry::LINK;

/// The files that the user's machine would run or obey, in any of these commits.
pub fn sensitive<'p>(
    work: &Work<'_>,
    plan: &'p Plan<'_>,
    places: &BTreeSet<usize>,
) -> io::Result<BTreeSet<&'p RelPath>> {
    let rules = &work.review.sensitive;
    let mut found = BTreeSet::new();
    for (path, version) in places
        .iter()
        .flat_map(|place| &plan.commits[*place].changes)
    {
        let is_known = version.as_ref() == plan.versions.onto.get(path)
            || plan.versions.is_inherited(path, version.as_ref());
        if is_known {
            continue;
        }
        let mut is_sensitive = rules.has_path(path);
        if let Some(link) = version.as_ref().filter(|version| version.mode == LINK) {
            is_sensitive |= plan
                .versions
                .blobs
                .text(&link.id)?
                .is_none_or(|target| rules.has_link(path, &target));
        }
        if is_sensitive {
            found.insert(path);
        }
    }
    Ok(found)
}

/// The pending files of which these commits hold a version that is neither side of the change, and
/// the files that they change outside a sparse checkout.
pub fn with_unseen_versions(
    work: &Work<'_>,
    plan: &Plan<'_>,
    places: &BTreeSet<usize>,
) -> io::Result<BTreeSet<String>> {
    let mut found = BTreeSet::new();
    let pending = &work.review.chosen;
    for place in places {
        let Kind::Agents(commit) = plan.commits[*place].kind else {
            continue;
        };
        for made in &commit.changes {
            let version = made.after.as_ref();
            if plan.versions.is_past_outside(&made.path, version)
                && !plan.versions.is_inherited(&made.path, version)
                && version != plan.versions.base.get(&made.path)
            {
                found.insert(made.path.to_string());
            }
            let (Some(version), Ok(at)) = (
                &made.after,
                pending.binary_search_by(|change| change.path.cmp(&made.path)),
            ) else {
                continue;
            };
            let mut is_seen = !plan.commits[*place].changes.contains_key(&made.path)
                || plan.versions.is_inherited(&made.path, Some(version));
            for side in pending[at].before.iter().chain(&pending[at].after) {
                is_seen = is_seen
                    || possible_ids(&version.id, side.content, &work.review.content)?
                        .contains(&version.id);
            }
            if !is_seen {
                found.insert(made.path.to_string());
            }
        }
    }
    Ok(found)
}

/// The files that the copy's git still takes for unresolved, and that have conflict markers.
pub fn unresolved<'w>(work: &'w Work<'_>) -> io::Result<Vec<&'w RelPath>> {
    let mut found = Vec::new();
    for (path, side) in work.on_disk() {
        if work.history.conflicts.contains(path)
            && let Some(text) = text_of(side, &work.review.content)?
            && text
                .split(|byte| *byte == b'\n')
                .any(|line| line.starts_with(b"<<<<<<< "))
        {
            found.push(path);
        }
    }
    Ok(found)
}
