//! Whoever is asked about a package, and told of its turns.

use futures::FutureExt;
use futures::future::LocalBoxFuture;

use super::Assessment;
use crate::turn::Report;

/// Whoever started the command.
pub trait Person {
    /// Whether there is anyone to answer.
    fn is_there(&self) -> bool;
    /// Shows the points, and returns the answer to the question, in lower case.
    fn ask<'a>(&'a self, points: &'a [String], question: &'a str) -> LocalBoxFuture<'a, String>;
    fn tell(&self, text: &str);
    fn turn_ended(&self, report: &Report);

    /// Whether each objection to a call can be put to someone.
    fn can_confirm(&self, _: &Assessment) -> bool {
        self.is_there()
    }

    /// One question with every reason, so that a yes covers nothing unseen.
    fn confirms_call<'a>(&'a self, assessment: &'a Assessment) -> LocalBoxFuture<'a, bool> {
        let slug = &assessment.found.package.slug;
        let reasons: Vec<_> = assessment
            .objections()
            .map(|decision| format!("{slug}: {}", decision.reason))
            .collect();
        async move { is_yes(&self.ask(&reasons, "Run it? [y/N]").await) }.boxed_local()
    }
}

impl dyn Person + '_ {
    pub(super) async fn confirms(&self, points: &[String], question: &str) -> bool {
        if !self.is_there() {
            return false;
        }
        is_yes(&self.ask(points, &format!("{question} [y/N]")).await)
    }
}

fn is_yes(answer: &str) -> bool {
    answer == "y" || answer == "yes"
}
