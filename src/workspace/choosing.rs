//! Cuts the changes into the pieces that `apply --interactive` asks about, and keeps those taken.

use std::collections::HashSet;
use std::io::Write;

use super::diff::{Printer, Style, written};
use super::hunks::Hunks;
use super::path::RelPath;
use super::review::{Item, Partial, Review};
use crate::error::{Code, Context, Result};
use crate::wire::files::FileKind;

/// A changed or renamed file, as one piece or as several hunks.
pub struct Offer<'a> {
    review: &'a Review<'a>,
    item: Item<'a>,
    /// `None` if it can only be taken whole.
    hunks: Option<Hunks>,
}

/// What the user has taken so far.
#[derive(Default)]
pub struct Taken {
    paths: HashSet<RelPath>,
    partial: Vec<(RelPath, Partial)>,
}

impl Review<'_> {
    /// Each is read only when it is reached.
    pub fn offers(&self) -> impl ExactSizeIterator<Item = Result<Offer<'_>>> {
        self.items().into_iter().map(|item| self.offer(item))
    }

    fn offer<'b>(&'b self, item: Item<'b>) -> Result<Offer<'b>> {
        self.check(item.changes())?;
        let mut hunks = None;
        if item.similarity.is_none()
            && let (Some(before), Some(after)) = (item.before(), item.after())
            && before.kind != FileKind::Link
            && after.kind != FileKind::Link
        {
            hunks = Hunks::between(Some(before), Some(after), &self.content)
                .context(Code::StateFailed, || "cannot read the changes")?
                .filter(|found| !found.hunks.is_empty());
        }
        Ok(Offer {
            review: self,
            item,
            hunks,
        })
    }

    pub fn keep(&mut self, taken: Taken) {
        self.chosen
            .retain(|change| taken.paths.contains(&change.path));
        self.partial.extend(taken.partial);
    }
}

impl Offer<'_> {
    pub fn name(&self) -> String {
        self.item.name()
    }

    pub fn pieces(&self) -> usize {
        self.hunks.as_ref().map_or(1, |found| found.hunks.len())
    }

    /// The file's heading comes with its first piece.
    pub fn write_piece(&self, piece: usize, style: Style, out: &mut dyn Write) -> Result<()> {
        let mut printer = Printer::new(self.review, style, out);
        written(match &self.hunks {
            Some(hunks) => printer.one_hunk(self.item, hunks, piece),
            None => printer.item(self.item),
        })
    }
}

impl Taken {
    /// `answers` says for each piece whether it is taken.
    pub fn add(&mut self, offer: &Offer<'_>, answers: &[bool]) {
        if !answers.contains(&true) {
            return;
        }
        let item = offer.item;
        self.paths
            .extend(item.changes().map(|change| change.path.clone()));
        // A change of mode is in the heading, and so goes with the first hunk.
        let side = if answers[0] {
            item.after()
        } else {
            item.before()
        };
        if answers.contains(&false)
            && let Some(hunks) = &offer.hunks
            && let Some(side) = side
        {
            let partial = Partial {
                kind: side.kind,
                text: hunks.text_with(answers),
            };
            self.partial.push((item.new.path.clone(), partial));
        }
    }
}
