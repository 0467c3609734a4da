//! The files that may get a version of the agent's, each as the turn got it.

use std::collections::{HashMap, HashSet};

use super::work::Work;
use crate::workspace::changes::Side;
use crate::workspace::commits::AsSent;
use crate::workspace::path::RelPath;
use crate::workspace::renames;

#[derive(Clone, Copy)]
pub struct Sent<'a> {
    /// Its name then, if the turn renamed it.
    pub path: &'a RelPath,
    pub side: Option<&'a Side>,
}

pub type SentFiles<'a> = HashMap<&'a RelPath, Sent<'a>>;

fn by_path(files: &[AsSent]) -> SentFiles<'_> {
    let sent = files.iter().map(|file| Sent {
        path: &file.path,
        side: file.sent.as_ref(),
    });
    sent.map(|sent| (sent.path, sent)).collect()
}

pub fn for_head<'a>(work: &'a Work<'a>) -> SentFiles<'a> {
    let mut files = by_path(&work.history.unchanged);
    for change in &work.review.chosen {
        files.insert(
            &change.path,
            Sent {
                path: &change.path,
                side: change.before.as_ref(),
            },
        );
    }
    files
}

pub fn for_other_branches<'a>(work: &'a Work<'a>) -> SentFiles<'a> {
    by_path(&work.history.on_other_branches)
}

/// By their new names.
pub fn renamed<'a>(work: &'a Work<'a>, files: &SentFiles<'a>) -> SentFiles<'a> {
    let review = work.review;
    let mut renamed = SentFiles::new();
    for rename in renames::find(&review.chosen, &review.content, work.scratch) {
        if let (Some(old), Some(new)) = (files.get(&rename.from), files.get(&rename.to)) {
            renamed.insert(new.path, *old);
        }
    }
    renamed
}

/// Each file that lines may have been moved out of, with what is left of it.
pub fn emptied<'a>(work: &'a Work<'a>) -> Vec<(Sent<'a>, Option<&'a Side>)> {
    let changes = work.commits.iter().flat_map(|commit| &commit.changes);
    let deleted: HashSet<_> = changes
        .filter(|change| change.after.is_none())
        .map(|change| &change.path)
        .collect();
    let mut files = for_other_branches(work);
    files.extend(for_head(work));
    let on_disk = work.on_disk();
    let mut emptied = Vec::new();
    for (path, sent) in files {
        let left = on_disk
            .get(path)
            .copied()
            .unwrap_or(sent.side)
            .filter(|_| !deleted.contains(path));
        if sent.side.is_some() && sent.side.map(Side::identity) != left.map(Side::identity) {
            emptied.push((sent, left));
        }
    }
    emptied
}
