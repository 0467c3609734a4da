//! `show --html`: one page, with no script, that may load nothing.
//!
//! `html!` escapes every value but our own style sheet. What an agent wrote is never an attribute's value.

use std::collections::BTreeMap;
use std::io;

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::{Shown, chart};
use crate::record::{Host, Record, Step, ToolCall};
use crate::text::{cost, count, duration, escape};
use crate::workspace::steps::{Delta, DiffLine};

const STYLE: &str = include_str!("page.css");
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; base-uri 'none'; form-action 'none'";
/// The page has this many characters of one text, this many diffs of one step, and this many lines of one diff.
const MAX_TEXT: usize = 100_000;
const MAX_FILES: usize = 200;
const MAX_LINES: usize = 2000;
/// Anything longer starts folded.
const OPEN_LINES: usize = 40;

pub fn render(shown: &Shown) -> io::Result<String> {
    let record = &shown.record;
    let header = &record.header;
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                meta name="viewport" content="width=device-width, initial-scale=1";
                // Without one, a browser asks its server for an icon.
                link rel="icon" href="data:,";
                title { "Turn " (header.id) }
                style { (PreEscaped(STYLE)) }
            }
            body { main {
                (heading(shown))
                div.overview {
                    section.card { h2 { "Cost over time" } (chart::cost_over_time(record, shown.duration_ms())) }
                    section.card { h2 { "Hosts" } (all_hosts(record)) }
                }
                @if let Some(check) = shown.check() {
                    section.card { h2 { "Attempts" } pre.table { (visible(&check.table().join("\n"))) } }
                }
                ol.steps {
                    @for one in &record.steps { (step(record, one)?) }
                    li #end {
                        h3 { "End" span { (shown.ending()) } }
                        @if let Some(end) = &record.end { (files(record, &end.delta)?) }
                    }
                }
            } }
        }
    };
    Ok(page.into_string())
}

/// With the characters that could hide or reorder it shown as escapes.
fn visible(text: &str) -> String {
    let start = String::from_iter(text.chars().take(MAX_TEXT));
    let mut lines = Vec::from_iter(start.trim_end().lines().map(escape));
    if start.len() < text.len() {
        lines.push("[`agentnode show --full` has the rest]".into());
    }
    lines.join("\n")
}

fn heading(shown: &Shown) -> Markup {
    let record = &shown.record;
    let header = &record.header;
    let files = record
        .timeline()
        .map_or(0, |timeline| timeline.own_paths().count());
    let figures = [
        ("Steps", record.steps.len().to_string()),
        ("Cost", cost(record.cost_usd())),
        ("Time", duration(shown.duration_ms())),
        ("Files", files.to_string()),
        ("Outcome", shown.ending()),
    ];
    html! {
        header {
            h1 { "Turn " (header.id) }
            p.facts {
                @if let Some(agent) = &header.agent { span { (visible(agent)) } }
                span { (header.started_at.strftime("%Y-%m-%d %H:%M:%S UTC")) }
                @if let Some(name) = header.directory().and_then(|dir| dir.file_name()) {
                    span { (visible(&name.to_string_lossy())) }
                }
            }
            @if let Some(prompt) = &header.prompt { p.prompt { (visible(prompt)) } }
            dl.figures { @for (name, value) in figures { div { dt { (name) } dd { (value) } } } }
        }
    }
}

fn all_hosts(record: &Record) -> Markup {
    let mut first_steps = BTreeMap::new();
    for step in &record.steps {
        for host in &step.hosts {
            let key = (host.allowed, host.place());
            first_steps.entry(key).or_insert((host, step.call.step));
        }
    }
    html! {
        @if first_steps.is_empty() { p.quiet { "It tried none." } }
        ul.hosts {
            @for (one, step) in first_steps.values() {
                li { (host(one)) a href={"#step-" (step)} { "step " (step) } }
            }
        }
    }
}

fn host(host: &Host) -> Markup {
    let verdict = if host.allowed { "reached" } else { "denied" };
    html! { span class={"host " (verdict)} { b { (verdict) } " " (visible(&host.place())) } }
}

fn step(record: &Record, step: &Step) -> io::Result<Markup> {
    let call = &step.call;
    Ok(html! {
        li id={"step-" (call.step)} {
            h3 {
                "Step " (call.step)
                span { (duration(call.at_ms)) } span { (cost(step.cost_usd())) } span { (visible(&call.model)) }
            }
            (files(record, &step.delta)?)
            @if let Some(prompt) = &call.prompt { (folded("Prompt", prompt)) }
            @if let Some(reply) = &step.reply {
                @if !reply.reasoning.is_empty() { (folded("Reasoning", &reply.reasoning)) }
                @if !reply.text.trim().is_empty() { p.said { (visible(&reply.text)) } }
                @if let Some(error) = &reply.error { p.said.error { (visible(error)) } }
                @for (place, call) in reply.tool_calls.iter().enumerate() { (tool(step, place, call)) }
            }
            @if !step.hosts.is_empty() { p.contacts { @for one in &step.hosts { (host(one)) } } }
        }
    })
}

fn folded(name: &str, text: &str) -> Markup {
    html! { details { summary { b { (name) } } pre { (visible(text)) } } }
}

fn tool(step: &Step, place: usize, call: &ToolCall) -> Markup {
    let returned = step.returned.get(&place);
    let subject = call.subject();
    let first_line =
        String::from_iter(subject.lines().next().unwrap_or_default().chars().take(200));
    let is_short = returned.is_some_and(|returned| returned.output.len() < 600);
    html! {
        details.tool open[is_short] {
            summary {
                b { (visible(&call.name)) } code { (visible(&first_line)) }
                @if returned.is_some_and(|returned| returned.is_error) { span.error { "error" } }
            }
            @for (name, value) in call.other_arguments(&first_line) {
                pre.argument { i { (visible(&name)) ": " } (visible(&value)) }
            }
            @if let Some(returned) = returned { pre { (visible(&returned.output)) } }
        }
    }
}

fn files(record: &Record, delta: &Delta) -> io::Result<Markup> {
    let list = delta.list(&record.content)?;
    let unshown = list.len().saturating_sub(MAX_FILES) as u64 + delta.left_out;
    Ok(html! {
        @for (place, file) in list.iter().enumerate().take(MAX_FILES) {
            @let diff = delta.diff(place, &record.content)?;
            details.file open[diff.len() <= OPEN_LINES && list.len() <= 5] {
                summary { b { (file.status) } code { (escape(&file.path)) } span { (file.size()) } }
                pre.diff {
                    @for line in diff.iter().take(MAX_LINES) { (diff_line(line)) }
                    @if diff.len() > MAX_LINES { span.hunk { "`agentnode diff --step N --alone` has the rest" } }
                }
            }
        }
        @if unshown > 0 { p.quiet { (count(unshown, "more file")) " changed." } }
    })
}

fn diff_line(line: &DiffLine) -> Markup {
    let (class, sign, text) = match line {
        DiffLine::Heading(text) => ("hunk", "", text),
        DiffLine::Same(text) => ("same", " ", text),
        DiffLine::Removed(text) => ("removed", "-", text),
        DiffLine::Added(text) => ("added", "+", text),
    };
    html! { span class=(class) { (sign) (visible(text)) } }
}
