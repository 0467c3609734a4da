//! Lines that must not be committed as they are, and that the turn took out of their files.
//!
//! They are the user's uncommitted lines, and those of a file that git stores encrypted. If one
//! turns up in another file, the agent moved it there, as when it splits a module.

use std::collections::{HashMap, HashSet};

use crate::workspace::path::RelPath;

/// A line with fewer letters and digits is in too many files to tell where it came from.
const SHORTEST: usize = 4;

#[derive(Clone, Copy, PartialEq)]
pub enum Privacy {
    Uncommitted,
    Encrypted,
}

#[derive(Default)]
pub struct MovedLines<'a>(HashMap<Vec<u8>, (&'a RelPath, Privacy)>);

fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    let is_telling = |line: &&[u8]| {
        let letters = line
            .iter()
            .filter(|byte| byte.is_ascii_alphanumeric() || !byte.is_ascii());
        letters.count() >= SHORTEST
    };
    text.split(|byte| *byte == b'\n')
        .map(<[u8]>::trim_ascii)
        .filter(is_telling)
}

impl<'a> MovedLines<'a> {
    /// Adds the lines of `sent` that are in none of the `others`.
    pub fn add(&mut self, source: &'a RelPath, privacy: Privacy, sent: &[u8], others: [&[u8]; 2]) {
        let kept: HashSet<_> = others.into_iter().flat_map(lines).collect();
        for line in lines(sent).filter(|line| !kept.contains(line)) {
            self.0.insert(line.into(), (source, privacy));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// What kinds of them `text` has at `path`, where `committed` hasn't.
    pub fn found_in(&self, path: &RelPath, text: &[u8], committed: &[u8]) -> Vec<Privacy> {
        let known: HashSet<_> = lines(committed).collect();
        let new = lines(text).filter(|line| !known.contains(line));
        let moved = new
            .filter_map(|line| self.0.get(line))
            .filter(|(source, _)| *source != path);
        moved.map(|(_, privacy)| *privacy).collect()
    }
}
