//! CI runners obey commands that they find in a job's output. This breaks those up with a `_`.

use crate::state::variable;

const RUNNERS: [&str; 4] = [
    "GITHUB_ACTIONS",
    "GITLAB_CI",
    "TF_BUILD",
    "TEAMCITY_VERSION",
];
/// These count anywhere in a line. `::` counts at its start.
const MARKS: [&[u8]; 5] = [
    b"##[",
    b"##vso[",
    b"##teamcity[",
    b"section_start:",
    b"section_end:",
];
const LONGEST_MARK: usize = 14;

/// It holds no byte back, so output is never delayed.
#[derive(Default)]
pub struct Defuser {
    /// The line's latest printable ASCII. Runners may overlook all other characters.
    recent: Vec<u8>,
    printed_in_line: usize,
}

impl Defuser {
    pub fn if_needed() -> Option<Self> {
        RUNNERS
            .iter()
            .any(|name| variable(name).is_some())
            .then(Self::default)
    }

    pub fn filter(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut out = Vec::with_capacity(bytes.len());
        for &byte in bytes {
            if byte == b'\n' || byte == b'\r' {
                *self = Self::default();
            } else if byte.is_ascii_graphic() || (byte == b' ' && self.printed_in_line > 0) {
                self.recent
                    .drain(..self.recent.len().saturating_sub(LONGEST_MARK));
                self.recent.push(byte.to_ascii_lowercase());
                self.printed_in_line += 1;
                let starts_command = self.printed_in_line == 2 && self.recent == b"::";
                out.extend(
                    (starts_command || MARKS.iter().any(|mark| self.recent.ends_with(mark)))
                        .then_some(b'_'),
                );
            }
            out.push(byte);
        }
        out
    }
}

/// For a whole line of our own.
pub fn defused(line: String) -> Vec<u8> {
    match Defuser::if_needed() {
        Some(mut defuser) => defuser.filter(line.as_bytes()),
        None => line.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commands_are_broken_wherever_the_output_is_cut_and_other_text_is_not() {
        let hostile = " \t::error::a\r::set-output\n\u{200b}:\0:x\nsee ##[group] ##VSO[x]\nstd::io ## [link]\n";
        let safe = " \t:_:error::a\r:_:set-output\n\u{200b}:\0_:x\nsee ##_[group] ##VSO_[x]\nstd::io ## [link]\n";
        for size in 1..hostile.len() {
            let mut defuser = Defuser::default();
            let out: Vec<_> = hostile
                .as_bytes()
                .chunks(size)
                .flat_map(|chunk| defuser.filter(chunk))
                .collect();
            assert_eq!(String::from_utf8(out).unwrap(), safe);
        }
    }
}
