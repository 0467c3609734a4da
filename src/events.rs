//! What a turn tells a program that embeds it, as it happens. `docs/reference/events.md` has
//! the format.

use std::sync::Arc;

use serde::Serialize;

/// One thing that happened in a turn. As JSON, it is a line of `--events`.
#[derive(Clone, Debug, Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Event {
    /// The command has started.
    #[non_exhaustive]
    Start {},
    /// A model call has ended. What is unknown is `None`.
    #[non_exhaustive]
    ModelCall {
        provider: String,
        model: String,
        output_tokens: Option<u64>,
        cost_usd: Option<f64>,
    },
    /// A host was blocked for the first time. `host` is the agent's word.
    #[non_exhaustive]
    Denial {
        host: String,
        port: Option<u16>,
        reason: String,
    },
    /// A request waits for an answer. `subject` is such as `reach HOST:PORT` or `call SLUG:TOOL`,
    /// and `detail` is the agent's words.
    #[non_exhaustive]
    Question {
        id: String,
        subject: String,
        detail: Option<String>,
    },
    /// That question has been answered, or withdrawn.
    #[non_exhaustive]
    Answer { id: String, allowed: bool },
    /// The last event, which a refused turn has too. `retryable` tells a failure from a refusal.
    #[non_exhaustive]
    End {
        exit_status: u8,
        outcome: String,
        code: Option<String>,
        message: Option<String>,
        retryable: bool,
    },
}

type Listener = Arc<dyn Fn(&str, &Event) + Send + Sync>;
type WarningListener = Arc<dyn Fn(&str) + Send + Sync>;

/// A turn's listeners. None of them may block.
#[derive(Clone, Default)]
pub struct Events {
    turn: String,
    listeners: Vec<Listener>,
    on_warning: Option<WarningListener>,
}

impl Events {
    /// The listener gets the turn's id too.
    pub fn heard_by(mut self, listener: impl Fn(&str, &Event) + Send + Sync + 'static) -> Self {
        self.listeners.push(Arc::new(listener));
        self
    }

    /// For what the user should learn before the turn ends. Each is in the receipt's warnings too.
    pub fn warnings_to(self, listener: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self {
            on_warning: Some(Arc::new(listener)),
            ..self
        }
    }

    pub fn warn(&self, message: &str) {
        if let Some(listener) = &self.on_warning {
            listener(message);
        }
    }

    pub fn of_turn(self, turn: &str) -> Self {
        Self {
            turn: turn.into(),
            ..self
        }
    }

    pub fn emit(&self, event: impl FnOnce() -> Event) {
        if !self.listeners.is_empty() {
            let event = event();
            for listener in &self.listeners {
                listener(&self.turn, &event);
            }
        }
    }
}

/// The name that a value has in JSON.
pub fn name_of(value: impl Serialize) -> String {
    serde_json::json!(value).as_str().unwrap_or_default().into()
}
