//! The difference between two texts, in hunks that can be shown and taken one by one.

use std::fs::File;
use std::io;

use similar::{DiffOp, DiffTag, TextDiff};

use super::changes::Side;
use super::lines::{TIME_PER_FILE, lines, text_of};

const CONTEXT_LINES: usize = 3;

/// Two comparisons of the same texts may differ, as each has a time limit. So what the user was
/// shown and what they take both come from one of these.
pub(super) struct Hunks {
    pub old: Vec<u8>,
    pub new: Vec<u8>,
    pub hunks: Vec<Vec<DiffOp>>,
}

impl Hunks {
    /// `None` for a binary file.
    pub fn between(
        before: Option<&Side>,
        after: Option<&Side>,
        content: &File,
    ) -> io::Result<Option<Self>> {
        match (text_of(before, content)?, text_of(after, content)?) {
            (Some(old), Some(new)) => Ok(Some(Self::of_texts(old, new))),
            _ => Ok(None),
        }
    }

    fn of_texts(old: Vec<u8>, new: Vec<u8>) -> Self {
        let hunks = TextDiff::configure()
            .timeout(TIME_PER_FILE)
            .diff_slices(&lines(&old), &lines(&new))
            .grouped_ops(CONTEXT_LINES);
        Self { old, new, hunks }
    }

    /// The old text, with the hunks that are taken.
    pub fn text_with(&self, taken: &[bool]) -> Vec<u8> {
        let old = lines(&self.old);
        let new = lines(&self.new);
        let mut text: Vec<&[u8]> = Vec::new();
        let mut next_old = 0;
        for (hunk, is_taken) in self.hunks.iter().zip(taken) {
            if !is_taken {
                continue;
            }
            for step in hunk {
                // An insertion comes right after the step before it.
                if step.tag() != DiffTag::Insert {
                    text.extend(&old[next_old..step.old_range().start]);
                    next_old = step.old_range().end;
                }
                text.extend(&new[step.new_range()]);
            }
        }
        text.extend(&old[next_old..]);
        text.concat()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(200))]

        /// Each part is far from the next, so it is one hunk if it changes.
        #[test]
        fn the_hunks_that_are_taken_are_applied_and_no_others(
            parts in prop::collection::vec(("([ab]\n){0,3}", "([abc]\n){0,3}", any::<bool>()), 1..5),
        ) {
            let mut texts = [String::new(), String::new(), String::new()];
            let mut taken = Vec::new();
            for (place, (old, new, is_taken)) in parts.iter().enumerate() {
                let gap: String = (0..12).map(|line| format!("gap {place} {line}\n")).collect();
                let gap = if place == 0 { "" } else { &gap };
                texts[0] += &format!("{gap}{old}");
                texts[1] += &format!("{gap}{new}");
                texts[2] += &format!("{gap}{}", if *is_taken { new } else { old });
                if old != new {
                    taken.push(*is_taken);
                }
            }
            let [old, new, expected] = texts.map(String::into_bytes);
            let hunks = Hunks::of_texts(old, new);
            prop_assert_eq!(hunks.hunks.len(), taken.len());
            prop_assert_eq!(hunks.text_with(&taken), expected);
        }
    }
}
