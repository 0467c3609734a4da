//! Our own words. They may quote an agent, so all of them are escaped here.

use std::io::{self, IsTerminal, Write};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::error::{Error, Result};
use crate::state::{switched_on, variable};
use crate::terminal::ci_log::defused;
use crate::terminal::{Output, status};
use crate::text::escape;

const NAMES_SHOWN: usize = 3;

static COLOUR_WANTED: AtomicBool = AtomicBool::new(true);

static DIVERTED_TO: OnceLock<fn(&str)> = OnceLock::new();

/// From now on, `listener` gets what would go to stderr.
pub fn divert(listener: fn(&str)) {
    let _ = DIVERTED_TO.set(listener);
}

pub fn set_colour(wanted: bool) {
    COLOUR_WANTED.store(wanted, Ordering::Relaxed);
}

pub fn has_colour(stream: &impl IsTerminal) -> bool {
    COLOUR_WANTED.load(Ordering::Relaxed)
        && stream.is_terminal()
        && variable("NO_COLOR").is_none()
        && variable("TERM").as_deref() != Some("dumb")
}

/// Whether a person is there to answer, and to end what runs too long.
pub fn is_attended() -> bool {
    let on_terminal =
        io::stdin().is_terminal() && (io::stdout().is_terminal() || io::stderr().is_terminal());
    on_terminal && !switched_on("CI") && !switched_on("AGENTNODE_NON_INTERACTIVE")
}

// Write errors are ignored throughout: a closed stream must not turn a result into a panic.
fn labelled(label: &str, colour_code: &str, text: &str) {
    if let Some(listener) = DIVERTED_TO.get() {
        return listener(&escape(text));
    }
    let label = if has_colour(&io::stderr()) {
        format!("\x1b[{colour_code}m{label}\x1b[0m")
    } else {
        label.into()
    };
    status::erase();
    let _ = io::stderr().write_all(&defused(format!("{label} {}\n", escape(text))));
}

pub fn say(text: &str) {
    labelled("agentnode:", "2", text);
}

pub fn say_each(texts: &[String]) {
    for text in texts {
        say(text);
    }
}

/// While a command has the terminal, which may be in raw mode.
pub fn say_beside_command(text: &str) {
    Output::to(io::stderr()).note(&escape(text));
}

/// While a turn runs. A thread writes it, since stderr may be a full pipe.
pub fn warn_now(text: &str) {
    let text = format!("warning: {text}");
    // Without a thread it is still in the closing summary.
    let _ = std::thread::Builder::new().spawn(move || say(&text));
}

/// For a server, which must go on though nobody reads its stderr. Lines are dropped if thousands wait.
#[cfg(feature = "serve")]
pub fn say_without_waiting(text: &str) {
    use std::sync::{LazyLock, mpsc};

    static UNSAID: LazyLock<mpsc::SyncSender<String>> = LazyLock::new(|| {
        let (sender, unsaid) = mpsc::sync_channel::<String>(10_000);
        let _ = std::thread::Builder::new().spawn(move || {
            for text in unsaid {
                say(&text);
            }
        });
        sender
    });
    let _ = UNSAID.try_send(text.into());
}

pub fn report(error: &Error) {
    labelled("agentnode: error:", "1;31", &error.message);
    for detail in &error.details {
        labelled("   ", "0", detail);
    }
    if let Some(fix) = &error.fix {
        labelled("  fix:", "1;36", fix);
    }
}

/// Reports the error, for a caller that goes on without the value.
pub fn reported<T>(result: Result<T>) -> Option<T> {
    if let Err(error) = &result {
        report(error);
    }
    result.ok()
}

/// A line of a command's result, on stdout.
pub fn print(text: &str) {
    let _ = io::stdout().write_all(&defused(escape(text) + "\n"));
}

pub fn print_lines(text: &str) {
    for line in text.lines() {
        print(line);
    }
}

pub fn print_json(value: &impl serde::Serialize) {
    let _ = io::stdout().write_all(&crate::state::files::pretty_json(value));
}

/// Anything but a yes, and any question that nobody is there for, is a no.
pub async fn confirm(question: &str) -> bool {
    is_attended() && ["y", "yes"].contains(&ask(&format!("{question} [y/N]")).await.as_str())
}

/// The answer, in lower case.
pub async fn ask(question: &str) -> String {
    // What was typed before the question appeared is no answer to it.
    let _ = rustix::termios::tcflush(io::stdin(), rustix::termios::QueueSelector::IFlush);
    let _ = write!(io::stderr(), "{} ", escape(question));
    let answer = tokio::task::spawn_blocking(|| io::stdin().lines().next()?.ok()).await;
    answer
        .ok()
        .flatten()
        .unwrap_or_default()
        .trim()
        .to_lowercase()
}

/// The first few names, and how many more there are.
pub fn some_of(names: &[String]) -> String {
    examples_of(names, names.len() as u64)
}

/// As `some_of`, where only some of the `total` are known by name.
pub fn examples_of(names: &[String], total: u64) -> String {
    let shown = &names[..names.len().min(NAMES_SHOWN)];
    match total - shown.len() as u64 {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// A string without its quotes, and anything else as JSON.
pub fn unquoted(value: &serde_json::Value) -> String {
    value
        .as_str()
        .map_or_else(|| value.to_string(), String::from)
}
