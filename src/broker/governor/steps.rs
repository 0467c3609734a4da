//! Tells a turn of each model call as it begins and ends, for its record and its progress.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use serde_json::Value;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::Record;
use crate::broker::format::{Format, Said, last_prompt, plain};

/// After this the reply goes on, and the step's files may have some of the work that it asks for.
const HELD_FOR: Duration = Duration::from_secs(10);

pub struct StepListener {
    tell: Box<dyn Fn(CallNews) + Send + Sync>,
    /// Held while a call is told of, so that they come in the order of their numbers.
    calls: Mutex<u64>,
}

pub enum CallNews {
    Begun(Begun),
    Ended(Box<Ended>),
}

pub struct Begun {
    /// From 1.
    pub number: u64,
    pub provider: String,
    pub model: String,
    pub prompt: Option<String>,
    pub results: Vec<Returned>,
    pub hold: Hold,
}

/// The agent gets no reply until this is dropped, so that its files stay as they are.
pub struct Hold {
    _released: oneshot::Sender<()>,
    deadline: Instant,
}

impl Hold {
    /// Whether the reply may have gone on all the same.
    pub fn is_over(&self) -> bool {
        Instant::now() >= self.deadline
    }
}

/// What a tool gave back.
pub struct Returned {
    /// Of its call.
    pub id: String,
    pub output: String,
    pub is_error: bool,
}

pub struct Ended {
    pub number: u64,
    pub said: Said,
    pub spent: Record,
    pub error: Option<String>,
}

/// A call that has been told of.
pub(in crate::broker) struct Step {
    pub number: u64,
    held: Option<(oneshot::Receiver<()>, Instant)>,
}

impl StepListener {
    /// `tell` must not block.
    pub fn new(tell: impl Fn(CallNews) + Send + Sync + 'static) -> Self {
        Self {
            tell: Box::new(tell),
            calls: Mutex::new(0),
        }
    }

    pub(super) fn begin(
        &self,
        provider: &str,
        model: &str,
        format: &dyn Format,
        body: &Value,
    ) -> Step {
        let mut results = Vec::new();
        for result in format.round(body).results {
            results.push(Returned {
                id: result.id,
                output: plain(&result.output),
                is_error: result.is_error,
            });
        }
        let prompt = last_prompt(body).filter(|_| results.is_empty());
        let mut calls = self.calls.lock().unwrap_or_else(PoisonError::into_inner);
        *calls += 1;
        let number = *calls;
        let (sender, released) = oneshot::channel();
        let deadline = Instant::now() + HELD_FOR;
        let hold = Hold {
            _released: sender,
            deadline,
        };
        (self.tell)(CallNews::Begun(Begun {
            number,
            provider: provider.into(),
            model: model.into(),
            prompt: prompt.map(String::from),
            results,
            hold,
        }));
        Step {
            number,
            held: Some((released, deadline)),
        }
    }

    pub(super) fn end(&self, ended: Ended) {
        (self.tell)(CallNews::Ended(Box::new(ended)));
    }
}

impl Step {
    pub async fn released(&mut self) {
        if let Some((released, deadline)) = self.held.take() {
            let _ = tokio::time::timeout_at(deadline, released).await;
        }
    }
}
