//! What a receipt says of `--check`, and of the attempts that its turn was one of.

use serde::{Deserialize, Serialize};

use crate::policy::Name;
use crate::text;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Check {
    /// Whether this turn's changes did.
    pub passed: bool,
    /// A receipt has no command.
    pub command_sha256: String,
    pub protect: Vec<String>,
    /// The one whose changes were left pending, or applied.
    pub chosen: Option<Name>,
    /// All of them, this turn too.
    pub attempts: Vec<Attempt>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attempt {
    pub number: usize,
    pub id: Name,
    pub agent: Option<String>,
    pub result: Verdict,
    /// The turn that ran the check, and the status that it ended with.
    pub checked_in: Option<Name>,
    pub check_status: Option<u8>,
    pub files: usize,
    pub lines_added: usize,
    pub lines_removed: usize,
    /// The size of its binary files, which have no lines.
    pub binary_bytes: u64,
    /// How many of its changes were dropped, as their paths are protected.
    pub dropped: usize,
    pub cost_usd: Option<f64>,
    pub duration_ms: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Passed,
    Failed,
    /// Its own command did not succeed, or the check could not be run.
    NotChecked,
}

impl Check {
    pub fn of(&self, turn: &Name) -> Option<&Attempt> {
        self.attempts.iter().find(|attempt| attempt.id == *turn)
    }

    /// A line for the headings, and one for each attempt.
    pub fn table(&self) -> Vec<String> {
        let headings = [
            "attempt", "turn", "agent", "result", "size", "cost", "time", "",
        ];
        let mut rows = vec![headings.map(String::from)];
        for attempt in &self.attempts {
            let is_chosen = self.chosen.as_ref() == Some(&attempt.id);
            rows.push([
                attempt.number.to_string(),
                attempt.id.to_string(),
                attempt.agent.clone().unwrap_or("-".into()),
                crate::events::name_of(attempt.result).replace('_', " "),
                attempt.size(),
                text::cost(attempt.cost_usd),
                text::duration(attempt.duration_ms),
                if is_chosen { "chosen" } else { "" }.into(),
            ]);
        }
        text::table(&rows)
    }
}

impl Attempt {
    fn size(&self) -> String {
        let files = text::count(self.files, "file");
        let size = format!("{files} +{} -{}", self.lines_added, self.lines_removed);
        match self.binary_bytes {
            0 => size,
            bytes => format!("{size}, {} binary", text::size(bytes)),
        }
    }
}
