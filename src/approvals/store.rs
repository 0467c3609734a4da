//! The questions that running turns wait on, and the answers that are remembered.

use std::path::PathBuf;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::error::{Code, Error, Result};
use crate::policy::Name;
use crate::state::lease::Lease;
use crate::state::{State, audit, files};

const QUESTIONS: &str = "questions";
const REMEMBERED: &str = "approvals.json";
const VERSION: u32 = 1;
const REMEMBERED_FOR: SignedDuration = SignedDuration::from_hours(30 * 24);
const MOST_REMEMBERED: usize = 1000;

/// An answer to a turn's question.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Answer {
    /// No, and the turn doesn't ask that again.
    Deny,
    /// Yes, for this request alone.
    Once,
    /// Yes, for the rest of the turn.
    Turn,
    /// Yes, for 30 days, for this agent in this directory.
    ThirtyDays,
}

/// What is asked for, and by whom. A remembered answer holds for just the same.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Matter {
    pub subject: String,
    pub agent: Option<String>,
    pub directory: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Question {
    version: u32,
    pub id: Name,
    pub turn: Name,
    pub asked_at: Timestamp,
    /// The agent's own words: a call's arguments, or a task.
    pub detail: Option<String>,
    #[serde(flatten)]
    pub matter: Matter,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Remembered {
    pub id: Name,
    pub until: Timestamp,
    #[serde(flatten)]
    pub matter: Matter,
}

#[derive(Serialize, Deserialize)]
struct Store {
    version: u32,
    allowed: Vec<Remembered>,
}

/// It is in the turn's scratch directory, and so goes when the turn does, however that ends.
fn place(state: &State, turn: &Name) -> PathBuf {
    state
        .root()
        .join("scratch")
        .join(turn.as_str())
        .join(QUESTIONS)
}

impl Question {
    pub fn put(state: &State, turn: &Name, matter: Matter, detail: Option<String>) -> Result<Self> {
        let id = Name::random();
        let asked_at = Timestamp::now();
        let question = Self {
            version: VERSION,
            id,
            turn: turn.clone(),
            asked_at,
            detail,
            matter,
        };
        let path = state.dir(place(state, turn))?.join(question.id.as_str());
        files::write_json(&path, &question)?;
        Ok(question)
    }

    /// Oldest first.
    pub fn waiting(state: &State) -> Vec<Self> {
        let mut all = Vec::new();
        for turn in files::names_in(&state.root().join("scratch")) {
            if !Lease::is_held(state, &turn) {
                continue;
            }
            let dir = place(state, &turn);
            for name in files::names_in(&dir) {
                if let Ok(Some(question)) =
                    files::read_json::<Self>(&dir.join(name.as_str()), VERSION)
                    && question.answer(state).is_none()
                {
                    all.push(question);
                }
            }
        }
        all.sort_by_key(|question| question.asked_at);
        all
    }

    pub fn find(state: &State, id: &str) -> Result<Self> {
        Self::waiting(state)
            .into_iter()
            .find(|question| question.id.as_str() == id.trim())
            .ok_or_else(|| not_waiting(id))
    }

    fn answer_path(&self, state: &State) -> PathBuf {
        place(state, &self.turn).join(format!("{}.answer", self.id))
    }

    pub fn answer(&self, state: &State) -> Option<Answer> {
        serde_json::from_slice(&std::fs::read(self.answer_path(state)).ok()?).ok()
    }

    /// The first answer stands.
    pub fn give_answer(&self, state: &State, answer: Answer) -> Result<()> {
        let created =
            files::create_atomically(&self.answer_path(state), &files::pretty_json(&answer));
        created.map_err(|_| not_waiting(self.id.as_str()))
    }
}

pub fn not_waiting(id: &str) -> Error {
    Error::new(
        Code::NothingPending,
        format!("no question `{id}` is waiting"),
    )
    .fix("`agentnode approvals list` shows those that are")
}

pub fn remembered(state: &State) -> Result<Vec<Remembered>> {
    let store: Option<Store> = files::read_json(&state.root().join(REMEMBERED), VERSION)?;
    Ok(store
        .into_iter()
        .flat_map(|store| store.allowed)
        .filter(|answer| answer.until > Timestamp::now())
        .collect())
}

fn update<T>(state: &State, change: impl FnOnce(&mut Vec<Remembered>) -> T) -> Result<T> {
    let _lock = state.lock("approvals")?;
    let mut allowed = remembered(state)?;
    let changed = change(&mut allowed);
    allowed.drain(..allowed.len().saturating_sub(MOST_REMEMBERED));
    files::write_json(
        &state.root().join(REMEMBERED),
        &Store {
            version: VERSION,
            allowed,
        },
    )?;
    Ok(changed)
}

pub fn remember(state: &State, Question { id, matter, .. }: Question) -> Result<()> {
    update(state, |allowed| {
        allowed.push(Remembered {
            id,
            until: Timestamp::now() + REMEMBERED_FOR,
            matter,
        })
    })
}

pub fn revoke(state: &State, id: &str) -> Result<Remembered> {
    let revoked = update(state, |allowed| {
        allowed
            .extract_if(.., |answer| answer.id.as_str() == id.trim())
            .next()
    })?;
    let revoked = revoked.ok_or_else(|| {
        Error::new(
            Code::NothingPending,
            format!("no answer `{id}` is remembered"),
        )
        .fix("`agentnode approvals list` shows those that are")
    })?;
    let record = audit::Record {
        event: "approval_revoked",
        subject: audit::Subject::Turn(&revoked.id),
        action: false.into(),
        reason: revoked.matter.subject.clone(),
        details: (),
    };
    audit::append(state, &record)?;
    Ok(revoked)
}
