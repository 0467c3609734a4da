//! What the user should hear of work that nobody asked for: a recovery, or a damaged file that was passed over.
//!
//! Any layer may warn. Only the command line listens, so a program that embeds us keeps its stderr.

use std::collections::BTreeSet;
use std::sync::{Mutex, OnceLock, PoisonError};

static LISTENER: OnceLock<fn(&str)> = OnceLock::new();
static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

/// The listener must escape the text, which may quote an agent.
pub fn listen(listener: fn(&str)) {
    let _ = LISTENER.set(listener);
}

/// Each text is said once in a process, however often its cause is met.
pub fn warn(text: impl Into<String>) {
    let Some(listener) = LISTENER.get() else {
        return;
    };
    let text = text.into();
    let is_new = SAID
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .insert(text.clone());
    if is_new {
        listener(&text);
    }
}
