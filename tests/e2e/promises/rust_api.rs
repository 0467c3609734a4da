//! Every public item of the release, with its exact types. A break fails to compile.

use std::ffi::OsString;
use std::fmt::{Debug, Display};
use std::fs::File;
use std::io::{Stderr, Stdout};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use agentnode::{Answer, Error, Event, Handle, Running, Turn};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::harness::Node;

const _: fn() -> ExitCode = agentnode::main;

const _: fn(Vec<OsString>) -> Turn = Turn::command;
const _: fn([&'static str; 2]) -> Turn = Turn::command;
const _: fn(std::env::Args) -> Turn = Turn::command;
const _: fn(&str, &str) -> Turn = Turn::agent;
const _: fn(Turn, &str) -> Turn = Turn::policy;
const _: fn(Turn, &str, &str) -> Turn = Turn::key;
const _: fn(Turn, &str) -> Turn = Turn::engine;
const _: [fn(Turn, PathBuf) -> Turn; 3] = [Turn::state_dir, Turn::patch, Turn::receipt];
const _: [fn(Turn, &'static Path) -> Turn; 3] = [Turn::state_dir, Turn::patch, Turn::receipt];
const _: [fn(Turn, String) -> Turn; 3] = [Turn::state_dir, Turn::patch, Turn::receipt];
const _: fn(Turn, Stdout, Stderr) -> Turn = Turn::output;
const _: fn(Turn, File, &'static File) -> Turn = Turn::output;
const _: fn(Turn) -> Result<Running, Error> = Turn::start;

const _: fn(&Running) -> Handle = Running::handle;
const _: fn(Running) -> Result<u8, Error> = Running::wait;

const _: fn(&Handle) -> &str = Handle::id;
const _: fn(&Handle, &str, Answer) -> Result<(), Error> = Handle::answer;
const _: fn(&Handle) = Handle::cancel;

const _: fn(&Error) -> String = Error::code;
const _: fn(&Error) -> bool = Error::is_retryable;

/// Programs rely on the traits that the compiler gives a type, as on those that we do.
macro_rules! implements {
    ($kind:ty: $($bounds:tt)+) => {
        const _: () = {
            const fn holds<T: $($bounds)+>() {}
            holds::<$kind>();
        };
    };
}

implements!(Turn: Default + Debug + Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + 'static);
implements!(Running: Iterator<Item = Event> + Debug + Send + Unpin + 'static);
implements!(Handle: Clone + Debug + Send + Sync + Unpin + 'static);
implements!(Error: std::error::Error + Display + Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + 'static);
implements!(Event: Clone + Debug + Serialize + Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + 'static);
implements!(Answer: Copy + Debug + Eq + Serialize + DeserializeOwned + Send + Sync + Unpin + UnwindSafe + 'static);

/// Each field, taken with its exact type.
fn fields_of(event: Event) -> Value {
    match event {
        Event::Start { .. } => json!([]),
        Event::ModelCall {
            provider,
            model,
            output_tokens,
            cost_usd,
            ..
        } => {
            let fields: (String, String, Option<u64>, Option<f64>) =
                (provider, model, output_tokens, cost_usd);
            json!(fields)
        }
        Event::Denial {
            host, port, reason, ..
        } => {
            let fields: (String, Option<u16>, String) = (host, port, reason);
            json!(fields)
        }
        Event::Question {
            id,
            subject,
            detail,
            ..
        } => {
            let fields: (String, String, Option<String>) = (id, subject, detail);
            json!(fields)
        }
        Event::Answer { id, allowed, .. } => {
            let fields: (String, bool) = (id, allowed);
            json!(fields)
        }
        Event::End {
            exit_status,
            outcome,
            code,
            message,
            retryable,
            ..
        } => {
            let fields: (u8, String, Option<String>, Option<String>, bool) =
                (exit_status, outcome, code, message, retryable);
            json!(fields)
        }
        _ => Value::Null,
    }
}

#[test]
fn answers_keep_their_names_and_numbers() {
    let answers = [Answer::Deny, Answer::Once, Answer::Turn, Answer::ThirtyDays];
    assert_eq!(
        json!(answers),
        json!(["deny", "once", "turn", "thirty_days"])
    );
    assert_eq!(answers.map(|answer| answer as u8), [0, 1, 2, 3]);
}

#[test]
fn a_refusal_is_one_event_and_then_an_error_with_its_code() {
    let node = Node::bare();
    let mut turn = Turn::command(["true"])
        .policy("no_such_key = 1")
        .state_dir(node.path("state"))
        .start()
        .unwrap();
    let events: Vec<_> = turn.by_ref().map(fields_of).collect();
    let [end] = &events[..] else {
        panic!("{events:?}")
    };
    assert_eq!(
        json!([end[0], end[1], end[2], end[4]]),
        json!([125, "refused", "policy_invalid", false])
    );
    let error = turn.wait().unwrap_err();
    assert_eq!(
        (error.code().as_str(), error.is_retryable()),
        ("policy_invalid", false)
    );
}
