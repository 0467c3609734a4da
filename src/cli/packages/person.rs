//! The user at this terminal, as the package runner sees them.

use std::rc::Rc;

use futures::FutureExt;
use futures::future::LocalBoxFuture;

use crate::app::packages::{Dispatcher, Person};
use crate::cli::{console, summary};
use crate::policy::Layer;
use crate::sandbox::Runner;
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

    /// For a command that must ask nothing: it only looks, or its stdin belongs to a protocol.
    pub fn unasked_dispatcher(runner: &Runner) -> Dispatcher {
        let user = Self {
            state: runner.state.clone(),
            can_answer: false,
        };
        Dispatcher::new(runner, Rc::new(user), Layer::default())
    }
}

impl Person for User {
    fn is_there(&self) -> bool {
        self.can_answer
    }

    fn ask<'a>(&'a self, points: &'a [String], question: &'a str) -> LocalBoxFuture<'a, String> {
        console::say_each(points);
        console::ask(question).boxed_local()
    }

    fn tell(&self, text: &str) {
        console::say(text);
    }

    fn turn_ended(&self, report: &Report) {
        summary::show_for_package(&self.state, report);
    }
}
