//! The user at this terminal, as the package runner sees them.

use std::rc::Rc;

use futures::FutureExt;
use futures::future::LocalBoxFuture;

use super::{console, summary};
use crate::app::packages::Person;
use crate::state::State;
use crate::turn::Report;

pub struct User {
    state: State,
    can_answer: bool,
}

impl User {
    pub fn here(state: &State) -> Rc<Self> {
        Rc::new(Self {
            state: state.clone(),
            can_answer: console::is_attended(),
        })
    }

    /// For when stdin belongs to a protocol.
    pub fn away(state: &State) -> Rc<Self> {
        Rc::new(Self {
            state: state.clone(),
            can_answer: false,
        })
    }
}

impl Person for User {
    fn is_there(&self) -> bool {
        self.can_answer
    }

    fn ask<'a>(&'a self, points: &'a [String], question: &'a str) -> LocalBoxFuture<'a, String> {
        points.iter().for_each(|point| console::say(point));
        console::ask(question).boxed_local()
    }

    fn tell(&self, text: &str) {
        console::say(text);
    }

    fn turn_ended(&self, report: &Report) {
        summary::show_for_package(&self.state, report);
    }
}
