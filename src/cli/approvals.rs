//! `agentnode approvals`

use serde_json::json;

use super::console;
use crate::approvals::{self, Answer, Matter, Question};
use crate::error::Result;
use crate::state::State;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the questions that wait, and the answers that are remembered
    List {
        /// Print the answer as JSON
        #[arg(long)]
        json: bool,
    },
    /// Let a waiting request go on
    Allow {
        /// The question's id, from `approvals list`
        id: String,
        /// How long it holds: for this request, the rest of its turn, or 30 days for that agent and
        /// directory
        #[arg(
            long = "for",
            value_name = "SPAN",
            default_value = "once",
            value_parser = ["once", "turn", "30d"],
            ignore_case = true
        )]
        span: String,
    },
    /// Refuse a waiting request, for the rest of its turn
    Deny {
        /// The question's id, from `approvals list`
        id: String,
    },
    /// Forget a remembered answer
    Revoke {
        /// The answer's id, from `approvals list`
        id: String,
    },
}

pub fn answer_named(word: &str) -> Option<Answer> {
    match word.trim().to_ascii_lowercase().as_str() {
        "once" | "y" | "yes" => Some(Answer::Once),
        "turn" => Some(Answer::Turn),
        "30d" => Some(Answer::ThirtyDays),
        "no" | "n" => Some(Answer::Deny),
        _ => None,
    }
}

pub fn described(matter: &Matter) -> String {
    let agent = matter.agent.as_deref().unwrap_or("a command");
    match &matter.directory {
        Some(dir) => format!("{}, for {agent} in {dir}", matter.subject),
        None => format!("{}, for {agent}", matter.subject),
    }
}

pub fn detail_of(question: &Question) -> String {
    question
        .detail
        .as_ref()
        .map(|detail| format!(" It says: {detail:?}"))
        .unwrap_or_default()
}

pub fn run(state: &State, command: Option<Command>) -> Result<u8> {
    match command.unwrap_or(Command::List { json: false }) {
        Command::List { json } => list(state, json)?,
        Command::Allow { id, span } => {
            answer(
                state,
                &id,
                answer_named(&span).unwrap_or(Answer::Once),
                "allowed",
            )?;
        }
        Command::Deny { id } => answer(state, &id, Answer::Deny, "denied")?,
        Command::Revoke { id } => {
            let forgotten = approvals::revoke(state, &id)?;
            console::say(&format!("forgot {}", described(&forgotten.matter)));
        }
    }
    Ok(0)
}

fn answer(state: &State, id: &str, answer: Answer, verb: &str) -> Result<()> {
    let question = Question::find(state, id)?;
    question.give_answer(state, answer)?;
    console::say(&format!("{verb} {}", described(&question.matter)));
    Ok(())
}

fn list(state: &State, as_json: bool) -> Result<()> {
    let waiting = Question::waiting(state);
    let remembered = approvals::remembered(state)?;
    if as_json {
        console::print_json(&json!({"waiting": waiting, "remembered": remembered}));
        return Ok(());
    }
    for question in &waiting {
        console::print(&format!(
            "{}  waiting in turn {}  {}{}",
            question.id,
            question.turn,
            described(&question.matter),
            detail_of(question)
        ));
    }
    for answer in &remembered {
        let until = answer.until.strftime("%Y-%m-%d");
        console::print(&format!(
            "{}  allowed until {until}  {}",
            answer.id,
            described(&answer.matter)
        ));
    }
    if waiting.is_empty() && remembered.is_empty() {
        console::say("no question waits, and no answer is remembered");
    }
    Ok(())
}
