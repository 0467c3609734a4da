//! `agentnode approvals`, and a turn's questions on its own terminal.

use std::fs::File;
use std::io::{self, Read, Write};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::termios::{
    self, InputModes, LocalModes, OptionalActions, OutputModes, QueueSelector, Winsize,
};
use serde_json::json;

use super::console;
use crate::approvals::{self, Answer, Matter, Question};
use crate::error::Result;
use crate::events::{Event, Events};
use crate::state::State;
use crate::text::escape;

/// Keys that were meant for the agent, and the terminal's replies to it, are dropped for this long.
const DEAF_FOR: Duration = Duration::from_millis(500);
/// Long enough for a command to see that its terminal has changed.
const NARROWER_FOR: Duration = Duration::from_millis(200);
const LOOK_EVERY: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 50_000_000,
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the questions that wait, and the answers that are remembered
    List {
        #[arg(long)]
        json: bool,
    },
    /// Let a waiting request go on
    Allow {
        id: String,
        /// This request, the rest of its turn, or 30 days for that agent and directory
        #[arg(long = "for", value_name = "SPAN", default_value = "once", value_parser = ["once", "turn", "30d"], ignore_case = true)]
        span: String,
    },
    /// Refuse a waiting request, for the rest of its turn
    Deny { id: String },
    /// Forget a remembered answer
    Revoke { id: String },
}

fn answer_named(word: &str) -> Option<Answer> {
    match word.trim().to_ascii_lowercase().as_str() {
        "once" | "y" | "yes" => Some(Answer::Once),
        "turn" => Some(Answer::Turn),
        "30d" => Some(Answer::ThirtyDays),
        "no" | "n" => Some(Answer::Deny),
        _ => None,
    }
}

fn described(
    Matter {
        subject,
        agent,
        directory,
    }: &Matter,
) -> String {
    let place = directory
        .as_ref()
        .map(|dir| format!(" in {dir}"))
        .unwrap_or_default();
    format!(
        "{subject}, for {}{place}",
        agent.as_deref().unwrap_or("a command")
    )
}

fn detail_of(question: &Question) -> String {
    question
        .detail
        .as_ref()
        .map(|detail| format!(" It says: {detail:?}"))
        .unwrap_or_default()
}

pub fn run(state: &State, command: Option<Command>) -> Result<u8> {
    let settle = |id: &str, answer, verb: &str| {
        let question = Question::find(state, id)?;
        question
            .give_answer(state, answer)
            .map(|()| console::say(&format!("{verb} {}", described(&question.matter))))
    };
    match command.unwrap_or(Command::List { json: false }) {
        Command::List { json } => list(state, json),
        Command::Allow { id, span } => {
            settle(&id, answer_named(&span).unwrap_or(Answer::Once), "allowed")
        }
        Command::Deny { id } => settle(&id, Answer::Deny, "denied"),
        Command::Revoke { id } => approvals::revoke(state, &id)
            .map(|it| console::say(&format!("forgot {}", described(&it.matter)))),
    }
    .map(|()| 0)
}

fn list(state: &State, as_json: bool) -> Result<()> {
    let (waiting, remembered) = (Question::waiting(state), approvals::remembered(state)?);
    if as_json {
        console::print_json(&json!({"waiting": waiting, "remembered": remembered}));
        return Ok(());
    }
    for it in &waiting {
        console::print(&format!(
            "{}  waiting in turn {}  {}{}",
            it.id,
            it.turn,
            described(&it.matter),
            detail_of(it)
        ));
    }
    for it in &remembered {
        console::print(&format!(
            "{}  allowed until {}  {}",
            it.id,
            it.until.strftime("%Y-%m-%d"),
            described(&it.matter)
        ));
    }
    if waiting.is_empty() && remembered.is_empty() {
        console::say("no question waits, and no answer is remembered");
    }
    Ok(())
}

/// Shows a turn's questions. Dropping it waits until the terminal is as it was.
#[derive(Default)]
pub struct Prompter(Arc<Mutex<Vec<JoinHandle<()>>>>);

impl Prompter {
    pub fn listen(&self, state: &State, events: Events) -> Events {
        let (state, threads) = (state.clone(), Arc::clone(&self.0));
        events.heard_by(move |_, event| {
            let Event::Question { id, .. } = event else {
                return;
            };
            let Ok(question) = Question::find(&state, id) else {
                return;
            };
            let state = state.clone();
            let thread = std::thread::spawn(move || {
                let is_foreground = termios::tcgetpgrp(io::stdin())
                    .is_ok_and(|group| group == rustix::process::getpgrp());
                if !(console::is_attended() && is_foreground && ask_here(&state, &question).is_ok())
                {
                    let (id, subject) = (&question.id, &question.matter.subject);
                    console::say(&format!(
                        "it waits to {subject}: `agentnode approvals allow {id}`, or `deny {id}`"
                    ));
                }
            });
            threads
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .push(thread);
        })
    }
}

impl Drop for Prompter {
    fn drop(&mut self) {
        let threads = std::mem::take(&mut *self.0.lock().unwrap_or_else(PoisonError::into_inner));
        threads.into_iter().for_each(|thread| _ = thread.join());
    }
}

fn ask_here(state: &State, question: &Question) -> io::Result<()> {
    let floor = crate::terminal::take_the_floor();
    let interlude = floor.interlude();
    let mut terminal = File::options().read(true).write(true).open("/dev/tty")?;
    let saved = termios::tcgetattr(&terminal)?;
    let mut plain = saved.clone();
    plain.local_modes |=
        LocalModes::ICANON | LocalModes::ECHO | LocalModes::ECHOE | LocalModes::ISIG;
    plain.input_modes |= InputModes::ICRNL;
    plain.output_modes |= OutputModes::OPOST | OutputModes::ONLCR;
    termios::tcsetattr(&terminal, OptionalActions::Now, &plain)?;
    let asked = terminal
        .write_all(interlude.before.as_bytes())
        .and_then(|()| converse(state, question, &mut terminal));
    let _ = terminal.write_all(interlude.after.as_bytes());
    termios::tcsetattr(&terminal, OptionalActions::Flush, &saved)?;
    drop(floor);
    if interlude.needs_redrawing {
        let _ = cause_redrawing(&terminal);
    }
    asked
}

/// A change of size, which the turn passes on, makes a full-screen program draw itself again.
fn cause_redrawing(terminal: &File) -> io::Result<()> {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _alone = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
    let size = termios::tcgetwinsize(terminal)?;
    let narrower = Winsize {
        ws_col: size.ws_col.saturating_sub(1),
        ..size
    };
    termios::tcsetwinsize(terminal, narrower)?;
    std::thread::sleep(NARROWER_FOR);
    // Otherwise the user has resized it meanwhile.
    if termios::tcgetwinsize(terminal)? == narrower {
        termios::tcsetwinsize(terminal, size)?;
    }
    Ok(())
}

fn converse(state: &State, question: &Question, terminal: &mut File) -> io::Result<()> {
    let asked = escape(&format!(
        "agentnode: may it {}?{}",
        described(&question.matter),
        detail_of(question)
    ));
    writeln!(terminal, "{asked}")?;
    std::thread::sleep(DEAF_FOR);
    termios::tcflush(&*terminal, QueueSelector::IFlush)?;
    let (choices, mut line) = ("Type once, turn, 30d or no: ", [0; 4096]);
    terminal.write_all(choices.as_bytes())?;
    // It may be answered elsewhere, or its turn may end.
    while Question::find(state, question.id.as_str()).is_ok() {
        if rustix::event::poll(
            &mut [PollFd::new(terminal, PollFlags::IN)],
            Some(&LOOK_EVERY),
        )
        .unwrap_or(0)
            == 0
        {
            continue;
        }
        let count = terminal.read(&mut line)?;
        match answer_named(&String::from_utf8_lossy(&line[..count]))
            .or((count == 0).then_some(Answer::Deny))
        {
            Some(answer) => drop(question.give_answer(state, answer)),
            None => terminal.write_all(choices.as_bytes())?,
        }
    }
    writeln!(terminal)
}
