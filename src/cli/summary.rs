//! What is said on stderr when a turn is over.

use super::console::{examples_of, some_of};
use super::{console, review};
use crate::policy::network::{Denial, Pattern};
use crate::receipt::{Check, Kind, Limit, Receipt, Verdict};
use crate::state::State;
use crate::text::{count, size};
use crate::turn::Report;
use crate::workspace::{Counts, Pending, Review};

const HOSTS_SHOWN: usize = 10;

pub fn show(state: &State, report: &Report, quiet: bool) {
    let receipt = &report.receipt;
    let ran = matches!(receipt.outcome.kind, Kind::Exited | Kind::Limit);
    if ran && (!quiet || receipt.outcome.limit.is_some()) {
        console::say(&headline(receipt));
        if receipt.record.is_some() && !quiet {
            console::say(&format!("`agentnode show {}` lists its steps", receipt.id));
        }
    }
    notes(report, quiet);
    tell_of_protected(report);
    if let Some(check) = receipt.check.as_ref().filter(|_| ran) {
        verdict(check, quiet);
    }
    if report.lost_changes {
        let turn = &receipt.id;
        console::say(&format!(
            "its changes have not been gathered yet; `agentnode diff {turn}` tries again"
        ));
    } else if ran && !quiet && receipt.workspace().is_some() && !is_passed_over(receipt) {
        changes(state, report);
    }
    for error in &report.errors {
        console::report(error);
    }
}

pub fn tell_of_protected(report: &Report) {
    if !report.protected.is_empty() {
        let turn = &report.receipt.id;
        let names = some_of(&report.protected);
        console::say(&format!(
            "dropped from turn {turn}, as `--protect` covers them: {names}"
        ));
    }
}

fn is_passed_over(receipt: &Receipt) -> bool {
    let check = receipt.check.as_ref();
    check.is_some_and(|check| check.attempts.len() > 1 && !check.passed)
}

fn verdict(check: &Check, quiet: bool) {
    if quiet && check.passed {
        return;
    }
    if let [only] = &check.attempts[..] {
        return console::say(&match (only.result, only.check_status) {
            (Verdict::Passed, _) => "the check passed".into(),
            (Verdict::Failed, Some(status)) => format!("the check failed, with status {status}"),
            _ => "the changes were not checked".into(),
        });
    }
    console::say_each(&check.table());
    let which = if check.passed {
        "another's"
    } else {
        "no attempt passed, so nothing is pending; one's"
    };
    console::say(&format!(
        "{which} changes can be had with `agentnode diff TURN` or `agentnode apply TURN`"
    ));
}

/// A command that changed nothing needs no summary.
pub fn show_for_exec(state: &State, report: &Report) {
    show(state, report, true);
    if report.receipt.changes.counts != Counts::default() {
        changes(state, report);
    }
}

/// A package's result, or its error, is shown apart.
#[cfg(feature = "packages")]
pub fn show_for_package(state: &State, report: &Report) {
    notes(report, true);
    if report.receipt.changes.counts != Counts::default() {
        changes(state, report);
    }
}

fn notes(report: &Report, quiet: bool) {
    let receipt = &report.receipt;
    let gathered = &report.gathered;
    let limits = receipt.limits();
    let ran = matches!(receipt.outcome.kind, Kind::Exited | Kind::Limit);
    for notice in report.notices.iter().chain(&gathered.notices) {
        console::say(notice);
    }
    if receipt.resources.oom_kills > 0 && receipt.outcome.limit != Some(Limit::Memory) {
        let times = count(receipt.resources.oom_kills, "time");
        console::say(&format!(
            "a process was killed for lack of memory ({times}); `--memory` is {}",
            size(limits.memory_bytes)
        ));
    }
    if let Some(explanation) = &receipt.model.explanation {
        console::say(explanation);
    }
    for warning in &receipt.model.warnings {
        console::say(&format!("warning: {warning}"));
    }
    if !receipt.model.withheld.is_empty() {
        let withheld: Vec<_> = receipt.model.withheld.iter().cloned().collect();
        console::say(&format!("the broker withheld: {}", withheld.join("; ")));
    }
    hosts_reached(report, quiet);
    hosts_blocked(report);
    if ran && !quiet && !report.secrets_kept_out.is_empty() {
        let names = some_of(&report.secrets_kept_out);
        console::say(&format!(
            "kept out, as likely secrets that git doesn't track: {names}"
        ));
    }
    if !report.held_back.is_empty() {
        let names = some_of(&report.held_back);
        console::say(&format!(
            "your edits were not sent, as the session's own changes to these are pending: {names}"
        ));
    }
    if !quiet {
        for path in &report.outputs {
            console::say(&format!("wrote {}", path.display()));
        }
    }
    left_out_of_changes(report, quiet);
}

fn left_out_of_changes(report: &Report, quiet: bool) {
    let gathered = &report.gathered;
    if let Some(cause) = &gathered.lost_commits {
        console::say(&format!(
            "the agent's commits could not be read; what they changed is kept: {cause}"
        ));
    }
    for (omitted, why) in [
        (&gathered.unsafe_paths, "as they can't be applied safely"),
        (&gathered.set_aside, "as setup or `--file` made that place"),
        (&gathered.over_limit, "as they are too large or too many"),
    ] {
        if omitted.count > 0 {
            console::say(&format!(
                "left out of the changes, {why}: {}",
                examples_of(&omitted.examples, omitted.count)
            ));
        }
    }
    if !quiet && gathered.ignored.count > 0 {
        console::say(&format!(
            "left out of the changes, as ignore rules cover them: {}",
            gathered.ignored
        ));
    }
}

fn headline(receipt: &Receipt) -> String {
    let ending = receipt.ending();
    let calls = receipt.model.calls.filter(|calls| *calls > 0).map(|calls| {
        let cost = receipt
            .model
            .cost_usd
            .map_or("cost unknown".into(), |usd| format!("${usd:.4}"));
        format!(" and {} ({cost})", count(calls, "model call"))
    });
    let seconds = receipt.duration_ms.unwrap_or_default() as f64 / 1000.0;
    format!(
        "turn {} {ending} after {seconds:.1} s{}",
        receipt.id,
        calls.unwrap_or_default()
    )
}

fn hosts_reached(report: &Report, quiet: bool) {
    let record = &report.receipt.egress;
    let reached: Vec<_> = record
        .allowed
        .iter()
        .map(|allowed| Pattern::exact(allowed.host.clone(), allowed.port).as_grant())
        .collect();
    if !quiet && !reached.is_empty() {
        console::say(&format!("reached {}", some_of(&reached)));
    }
    for failed in record.failed.iter().take(HOSTS_SHOWN) {
        console::say(&format!(
            "could not reach {}:{}: {}",
            failed.host, failed.port, failed.error
        ));
    }
    if let more @ 1.. = record.failed.len().saturating_sub(HOSTS_SHOWN) {
        console::say(&format!(
            "could not reach {}, which the receipt lists",
            count(more, "more host")
        ));
    }
}

fn hosts_blocked(report: &Report) {
    let receipt = &report.receipt;
    let record = &receipt.egress;
    let denied: Vec<_> = record
        .denied
        .iter()
        .filter(|denied| !report.chatter.contains(&denied.host))
        .collect();
    for denied in denied.iter().take(HOSTS_SHOWN) {
        let place = match denied.port {
            Some(port) => format!("{}:{port}", denied.host),
            None => denied.host.clone(),
        };
        let mut line = format!("blocked {place}, as {}", denied.reason.explanation());
        let is_its =
            |host: &str, port| host == denied.host && denied.port.is_none_or(|own| own == port);
        if denied.reason == Denial::NotAllowed
            && record
                .allowed
                .iter()
                .any(|allowed| is_its(allowed.host.as_str(), allowed.port))
        {
            line = format!("blocked {place}, until you allowed it");
        } else if let Some(option) = denied.reason.remedy(&denied.host, denied.port) {
            line += &format!("; to allow it, add `{option}`");
            // A name is refused before the program has named its port.
            if denied.port.is_none() {
                line += " (with :PORT, unless that is 443)";
            }
        }
        console::say(&line);
    }
    if let more @ 1.. = denied.len().saturating_sub(HOSTS_SHOWN) {
        console::say(&format!(
            "blocked {}, which the receipt lists",
            count(more, "more host")
        ));
    }
    if record.denied_unlisted > 0 {
        console::say(&format!(
            "blocked {}, to names that are not listed",
            count(record.denied_unlisted, "more attempt")
        ));
    }
    if denied
        .iter()
        .filter(|denied| denied.reason == Denial::NotAllowed)
        .count()
        > 1
    {
        console::say(&format!(
            "`agentnode policy learn {}` drafts a policy from these",
            receipt.id
        ));
    }
}

fn changes(state: &State, report: &Report) {
    let receipt = &report.receipt;
    let counts = receipt.changes.counts;
    if receipt.is_read_only() {
        return console::say("the workspace is read-only, so no change came back");
    }
    if receipt.changes.applied {
        return console::say(&format!("applied: {counts}"));
    }
    let Ok(Some(pending)) = Pending::of_turn(state, &receipt.id) else {
        return console::say(&counts.to_string());
    };
    let is_default =
        crate::app::review::only_one_here(state).is_ok_and(|pending| pending.turn == receipt.id);
    let turn = if is_default {
        String::new()
    } else {
        format!(" {}", crate::app::naming::name_for(state, &pending))
    };
    let counts = if counts == Counts::default() {
        "commits alone".into()
    } else {
        counts.to_string()
    };
    console::say(&format!(
        "pending: {counts}; see `agentnode diff{turn}`, then `agentnode apply{turn}` or `agentnode discard{turn}`"
    ));
    let others = &report.gathered.other_branches;
    if others.count > 0 {
        console::say(&format!(
            "the agent's other branches come back with any whole apply: {others}"
        ));
    }
    if pending.head().is_some() {
        console::say(&format!(
            "the agent made commits; `agentnode apply{turn} --branch NAME` keeps them"
        ));
    }
    if report.errors.is_empty()
        && let Ok(review) = Review::of(&pending)
    {
        review::flag_sensitive(&review);
    }
}
