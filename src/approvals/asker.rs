//! Puts a turn's questions to the user, one at a time, and records each answer.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::store::{self, Answer, Matter, Question};
use crate::error::Result;
use crate::events::{Event, Events};
use crate::policy::{Name, Policy};
use crate::state::{State, audit, switched_on};

const MOST_QUESTIONS: usize = 10;
const ANSWER_WITHIN: Duration = Duration::from_secs(600);
const LOOK_EVERY: Duration = Duration::from_millis(50);
const MOST_RECORDED: usize = 100;

pub struct Asker {
    state: State,
    turn: Name,
    /// With no subject.
    asking: Matter,
    events: Events,
    shared: Asking,
    /// What the turns above it had waited and decided when it began.
    waited_before: Duration,
    decided_before: usize,
}

/// A turn shares its clock, its answers and its count of questions with those that it hands tasks
/// to.
#[derive(Clone, Default)]
pub struct Asking {
    one_at_a_time: Arc<tokio::sync::Mutex<()>>,
    history: Arc<Mutex<History>>,
}

#[derive(Default)]
struct History {
    /// The answers that hold for the rest of the turn.
    standing: HashMap<String, bool>,
    decided: Vec<Decided>,
    questions: usize,
    waited: Duration,
    waiting_since: Option<Instant>,
}

/// An item of a receipt's `approvals`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Decided {
    subject: String,
    answer: Answer,
    /// `user`, `remembered`, `non_interactive`, `too_many` or `no_answer`.
    by: String,
}

/// Withdraws the question and starts the clock again, on every way out.
struct Waiting<'a>(&'a Asker, &'a Question);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        let Self(asker, question) = self;
        let _ = question.give_answer(&asker.state, Answer::Deny);
        let allowed = question
            .answer(&asker.state)
            .is_some_and(|answer| answer != Answer::Deny);
        asker.events.emit(|| Event::Answer {
            id: question.id.to_string(),
            allowed,
        });
        let history = &mut *asker.history();
        if let Some(since) = history.waiting_since.take() {
            history.waited += since.elapsed();
        }
    }
}

impl Asker {
    pub fn new(
        state: &State,
        turn: &Name,
        policy: &Policy,
        events: &Events,
        shared: Asking,
    ) -> Self {
        let directory = policy
            .workspace
            .clone()
            .or_else(|| std::env::current_dir().ok())
            .map(|dir| dir.to_string_lossy().into());
        let asking = Matter {
            subject: String::new(),
            agent: policy.agent.clone(),
            directory,
        };
        let mut asker = Self {
            state: state.clone(),
            turn: turn.clone(),
            asking,
            events: events.clone(),
            shared,
            waited_before: Duration::ZERO,
            decided_before: 0,
        };
        asker.waited_before = asker.waited();
        asker.decided_before = asker.record().len();
        asker
    }

    fn history(&self) -> MutexGuard<'_, History> {
        self.shared
            .history
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    /// For how long the turn's clock has been stopped.
    pub fn waited(&self) -> Duration {
        let history = self.history();
        let ongoing = history.waiting_since.map(|since| since.elapsed());
        (history.waited + ongoing.unwrap_or_default()).saturating_sub(self.waited_before)
    }

    pub fn record(&self) -> Vec<Decided> {
        self.history().decided[self.decided_before..].to_vec()
    }

    pub async fn allows(&self, subject: &str) -> bool {
        self.allows_this(subject, None, false).await
    }

    /// If `afresh`, no earlier yes counts, and this one counts once. A yes that can't be recorded
    /// is a no.
    pub async fn allows_this(&self, subject: &str, detail: Option<String>, afresh: bool) -> bool {
        if let Some(allowed) = self.standing_answer(subject, afresh) {
            return allowed;
        }
        let _asking = self.shared.one_at_a_time.lock().await;
        // The same question may have been answered while this one waited.
        if let Some(allowed) = self.standing_answer(subject, afresh) {
            return allowed;
        }
        match self.decide(subject, detail, afresh).await {
            Ok(allowed) => allowed,
            Err(error) => {
                tracing::warn!(%error, "not approved");
                false
            }
        }
    }

    fn standing_answer(&self, subject: &str, afresh: bool) -> Option<bool> {
        let allowed = *self.history().standing.get(subject)?;
        if allowed && afresh {
            return None;
        }
        Some(allowed)
    }

    async fn is_remembered(&self, matter: &Matter) -> Result<bool> {
        let remembered = self.state.on_own_thread(store::remembered).await?;
        Ok(remembered.iter().any(|answer| answer.matter == *matter))
    }

    async fn decide(&self, subject: &str, detail: Option<String>, afresh: bool) -> Result<bool> {
        let matter = Matter {
            subject: subject.into(),
            ..self.asking.clone()
        };
        let (answer, by) = if !afresh && self.is_remembered(&matter).await? {
            (Answer::ThirtyDays, "remembered")
        } else if switched_on("CI") || switched_on("AGENTNODE_NON_INTERACTIVE") {
            (Answer::Deny, "non_interactive")
        } else if self.history().questions >= MOST_QUESTIONS {
            (Answer::Deny, "too_many")
        } else {
            self.ask(matter, detail, afresh).await?
        };
        let decided = Decided {
            subject: subject.into(),
            answer,
            by: by.into(),
        };
        let allowed = answer != Answer::Deny;
        if allowed || self.history().decided.len() < MOST_RECORDED {
            self.log(decided.clone()).await?;
            let mut history = self.history();
            if answer != Answer::Once {
                history.standing.insert(decided.subject.clone(), allowed);
            }
            history.decided.push(decided);
        }
        Ok(allowed)
    }

    async fn log(&self, decided: Decided) -> Result<()> {
        let turn = self.turn.clone();
        let append = move |state: &State| {
            let record = audit::Record {
                event: "approval",
                subject: audit::Subject::Turn(&turn),
                action: (decided.answer != Answer::Deny).into(),
                reason: decided.subject.clone(),
                details: &decided,
            };
            audit::append(state, &record)
        };
        self.state.on_own_thread(append).await
    }

    async fn ask(
        &self,
        matter: Matter,
        detail: Option<String>,
        afresh: bool,
    ) -> Result<(Answer, &'static str)> {
        let question = Question::put(&self.state, &self.turn, matter, detail)?;
        let asked_at = Instant::now();
        {
            let mut history = self.history();
            history.questions += 1;
            history.waiting_since = Some(asked_at);
        }
        let _waiting = Waiting(self, &question);
        self.events.emit(|| Event::Question {
            id: question.id.to_string(),
            subject: question.matter.subject.clone(),
            detail: question.detail.clone(),
        });
        while asked_at.elapsed() < ANSWER_WITHIN {
            if let Some(answer) = question.answer(&self.state) {
                let answer = if afresh && answer != Answer::Deny {
                    Answer::Once
                } else {
                    answer
                };
                if answer == Answer::ThirtyDays {
                    let question = question.clone();
                    self.state
                        .on_own_thread(|state| store::remember(state, question))
                        .await?;
                }
                return Ok((answer, "user"));
            }
            tokio::time::sleep(LOOK_EVERY).await;
        }
        Ok((Answer::Deny, "no_answer"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn silence_is_a_denial_after_ten_minutes_and_a_turn_asks_ten_times() {
        let scratch = tempfile::tempdir().unwrap();
        let asker = Asker::new(
            &State::open(scratch.path()).unwrap(),
            &Name::random(),
            &Policy::default(),
            &Events::default(),
            Asking::default(),
        );
        // `decide` would refuse at once under CI.
        let (answer, by) = asker.ask(asker.asking.clone(), None, false).await.unwrap();
        assert_eq!(
            (answer, by, asker.waited().as_secs()),
            (Answer::Deny, "no_answer", 600)
        );
        asker.history().questions = MOST_QUESTIONS;
        assert!(!asker.allows("a.test:443").await);
        assert_eq!(asker.waited().as_secs(), 600);
    }
}
