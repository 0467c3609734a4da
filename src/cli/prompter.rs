//! Asks a turn's questions on its own terminal.

use std::fs::File;
use std::io::{self, Read, Write};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::termios::{
    self, InputModes, LocalModes, OptionalActions, OutputModes, QueueSelector, Winsize,
};

use super::approvals::{answer_named, described, detail_of};
use super::console;
use crate::approvals::{Answer, Question};
use crate::events::{Event, Events};
use crate::state::State;
use crate::text::escape;

const CHOICES: &[u8] = b"Type once, turn, 30d or no: ";
/// Keys that were meant for the agent, and the terminal's replies to it, are dropped for this long.
const DEAF_FOR: Duration = Duration::from_millis(500);
/// Long enough for a command to see that its terminal has changed.
const NARROWER_FOR: Duration = Duration::from_millis(200);
const LOOK_EVERY: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 50_000_000,
};

/// Shows a turn's questions. Dropping it waits until the terminal is as it was.
#[derive(Default)]
pub struct Prompter(Arc<Mutex<Vec<JoinHandle<()>>>>);

impl Prompter {
    pub fn listen(&self, state: &State, events: Events) -> Events {
        let state = state.clone();
        let threads = Arc::clone(&self.0);
        events.heard_by(move |_, event| {
            let Event::Question { id, .. } = event else {
                return;
            };
            let Ok(question) = Question::find(&state, id) else {
                return;
            };
            let state = state.clone();
            let thread = std::thread::spawn(move || ask(&state, &question));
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
        for thread in threads {
            let _ = thread.join();
        }
    }
}

/// Where it can't be asked here, says how to answer it from elsewhere.
fn ask(state: &State, question: &Question) {
    let is_foreground =
        termios::tcgetpgrp(io::stdin()).is_ok_and(|group| group == rustix::process::getpgrp());
    if console::is_attended() && is_foreground && ask_here(state, question).is_ok() {
        return;
    }
    let id = &question.id;
    let subject = &question.matter.subject;
    console::say(&format!(
        "it waits to {subject}: `agentnode approvals allow {id}`, or `deny {id}`"
    ));
}

fn ask_here(state: &State, question: &Question) -> io::Result<()> {
    let floor = crate::terminal::take_the_floor();
    crate::terminal::status::erase();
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
    terminal.write_all(CHOICES)?;
    let mut line = [0; 4096];
    // It may be answered elsewhere, or its turn may end.
    while Question::find(state, question.id.as_str()).is_ok() {
        let mut watched = [PollFd::new(terminal, PollFlags::IN)];
        if rustix::event::poll(&mut watched, Some(&LOOK_EVERY)).unwrap_or(0) == 0 {
            continue;
        }
        let answer = match terminal.read(&mut line)? {
            0 => Some(Answer::Deny),
            count => answer_named(&String::from_utf8_lossy(&line[..count])),
        };
        match answer {
            Some(answer) => _ = question.give_answer(state, answer),
            None => terminal.write_all(CHOICES)?,
        }
    }
    writeln!(terminal)
}
