//! Runs a turn for the program: a whole one, or one that waits for commands.

use std::collections::HashSet;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::caller::{Caller, described};
use super::protocol::{Run, Steer};
use crate::app;
use crate::approvals::{Answer, Question};
use crate::cli::run::{Options, reads_input};
use crate::cli::{console, startup};
use crate::error::Result;
use crate::events::{Event, Events};
use crate::policy::Name;
use crate::sandbox::background::Removal;
use crate::sandbox::{Control, Runner};
use crate::state::{State, files};
use crate::terminal::Output;
use crate::turn::{Io, Recording, Report};

/// A program that is further behind misses events. The receipt has them all.
const MAX_UNREAD_EVENTS: usize = 10_000;

pub async fn run(
    runner: &Runner,
    order: Run,
    caller: &Caller,
    [stdin, stdout, stderr]: [UnixStream; 3],
) -> Result<Value> {
    startup::check_engine(runner)?;
    let is_idle = order.is_idle;
    let (sender, events) = mpsc::channel(MAX_UNREAD_EVENTS);
    let heard = Events::default()
        .warnings_to(|text| console::say(&format!("warning: {text}")))
        .heard_by(move |turn, event| {
            // Nobody reads an idle turn's events between its start and its end.
            if !is_idle || matches!(event, Event::Start { .. }) {
                let _ = sender.try_send((turn.to_owned(), event.clone()));
            }
        });
    let (recording, mut request) = match Options::of_words(&order.options) {
        Ok(mut options) => {
            let request = options.request_of_program(runner, order.prompt, order.command, is_idle);
            let request = request.await;
            (options.recording(heard), request)
        }
        Err(error) => (Recording::default(), Err(error)),
    };
    let mut io = Io::detached(Output::for_program(stdout), Output::for_program(stderr));
    io.stdin = request
        .as_ref()
        .is_ok_and(reads_input)
        .then_some(OwnedFd::from(stdin).into());
    if let Ok(request) = &mut request {
        request.removal = Removal::for_library();
        for (provider, key) in order.keys {
            let keys = &mut request.models.keys;
            keys.insert(provider.trim().to_ascii_lowercase(), key.trim().into());
        }
    }

    let (orders, controls) = mpsc::channel(16);
    let over = CancellationToken::new();
    let running = async {
        let _on_its_end = over.clone().drop_guard();
        app::run::run(runner, recording, request, io.controlled_by(controls)).await
    };
    let attending = attend(&runner.state, caller, events, orders, &over);
    let (report, ()) = tokio::join!(running, attending);
    Ok(ending_of(&runner.state, &report))
}

/// Passes events and orders on, until the turn is `over`. If the caller goes, the turn is killed.
async fn attend(
    state: &State,
    caller: &Caller,
    mut events: mpsc::Receiver<(String, Event)>,
    orders: mpsc::Sender<Control>,
    over: &CancellationToken,
) {
    // Other turns may share the state directory.
    let mut asked = HashSet::new();
    loop {
        tokio::select! {
            biased;
            Some((turn, event)) = events.recv() => {
                if let Event::Question { id, .. } = &event {
                    asked.insert(id.clone());
                }
                let mut line = json!(event);
                line["turn"] = turn.into();
                caller.tell("event", line).await;
            }
            () = over.cancelled() => return,
            steer = caller.next() => match steer {
                Some(Ok(Steer::Control(control))) => _ = orders.try_send(control),
                Some(Ok(Steer::Answer { id, allowed })) if asked.remove(&id) => answer(state, &id, allowed),
                _ => break,
            },
        }
    }
    let _ = orders.send(Control::Kill).await;
}

fn answer(state: &State, id: &str, is_allowed: bool) {
    let answer = if is_allowed {
        Answer::Once
    } else {
        Answer::Deny
    };
    // Somebody else may have answered first.
    let _ = Question::find(state, id).and_then(|question| question.give_answer(state, answer));
}

fn ending_of(state: &State, report: &Report) -> Value {
    console::say_each(&report.notices);
    if !report.secrets_kept_out.is_empty() {
        let names = console::some_of(&report.secrets_kept_out);
        console::say(&format!(
            "kept out, as likely secrets that git doesn't track: {names}"
        ));
    }
    let id = &report.receipt.id;
    json!({
        "id": id,
        "exit_code": report.exit_status(),
        "receipt": filed_receipt(state, id).unwrap_or_else(|| json!(report.receipt)),
        "error": report.errors.first().map(described),
    })
}

/// It has the signature.
fn filed_receipt(state: &State, id: &Name) -> Option<Value> {
    let text = files::read_text(&state.receipt_path(id)).ok()??;
    serde_json::from_str(&text).ok()
}
