//! Whoever is asked about a package, and told of its turns.

use futures::future::LocalBoxFuture;

use crate::turn::Report;

/// Whoever started the command.
pub trait Person {
    /// Whether there is anyone to answer.
    fn is_there(&self) -> bool;
    /// Shows the points, and returns the answer to the question, in lower case.
    fn ask<'a>(&'a self, points: &'a [String], question: &'a str) -> LocalBoxFuture<'a, String>;
    fn tell(&self, text: &str);
    fn turn_ended(&self, report: &Report);
}

impl dyn Person + '_ {
    pub(super) async fn confirms(&self, points: &[String], question: &str) -> bool {
        if !self.is_there() {
            return false;
        }
        let answer = self.ask(points, &format!("{question} [y/N]")).await;
        answer == "y" || answer == "yes"
    }
}
