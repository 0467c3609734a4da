//! Writes the page of commands, from clap's description of them.

use clap::{Arg, Command};

use super::sentence;
use crate::cli::help::{self, GROUPS, visible_commands};

const OPENING: &str = "# Commands

This page lists every command and option. `agentnode COMMAND --help` prints the same for one command. \
With no command, on a terminal, `agentnode` helps you to put a turn together step by step.

";
/// Other commands share most of its options, which are described once.
const RUN: &str = "run";

pub fn page() -> String {
    let mut root = help::command().disable_help_subcommand(true);
    root.build();
    let mut page = format!("{OPENING}| Task | Commands |\n|---|---|\n");
    for (heading, names) in GROUPS {
        let links: Vec<_> = names
            .iter()
            .map(|name| format!("[`{name}`](#agentnode-{name})"))
            .collect();
        page += &format!("| {heading} | {} |\n", links.join(", "));
    }
    page += "\nEvery command takes these options, and `--help`. `agentnode --version` prints the version.\n";
    page += &table(
        "Option",
        root.get_arguments().filter(|arg| arg.is_global_set()),
    );
    let run = root.find_subcommand(RUN).unwrap();
    for (heading, names) in GROUPS {
        page += &format!("\n## {heading}\n");
        for name in *names {
            page += &section(root.find_subcommand(name).unwrap(), run, "###");
        }
    }
    page
}

fn section(command: &Command, run: &Command, level: &str) -> String {
    let name = command.get_bin_name().unwrap();
    let about = sentence(&command.get_about().unwrap().to_string());
    let mut text = format!("\n{level} `{name}`\n\n{about}");
    for alias in command.get_visible_aliases() {
        text += &format!(" It is also called `{alias}`.");
    }
    text += "\n\n```text\n";
    for line in command.clone().render_usage().to_string().lines() {
        text += &format!("{}\n", line.trim_start_matches("Usage:").trim());
    }
    text += "```\n";
    text += &notes(command);
    text += &arguments(command, run);
    for inner in visible_commands(command) {
        text += &section(inner, run, "####");
    }
    text
}

/// What `--help` says after the options. A paragraph with indented lines is a block of examples.
fn notes(command: &Command) -> String {
    let notes = command.get_after_help().unwrap_or_default().to_string();
    let mut text = String::new();
    for paragraph in notes.split_terminator("\n\n") {
        text += &match paragraph.split_once("\n  ") {
            Some((title, lines)) => {
                format!("\n{title}\n\n```sh\n{}\n```\n", lines.replace("\n  ", "\n"))
            }
            None => format!("\n{}\n", sentence(paragraph)),
        };
    }
    text
}

fn arguments(command: &Command, run: &Command) -> String {
    let is_shared = |arg: &&Arg| {
        command.get_bin_name() != run.get_bin_name()
            && arg.get_help_heading().is_some()
            && run
                .get_arguments()
                .any(|other| other.get_id() == arg.get_id())
    };
    let (shared, mut own): (Vec<_>, Vec<_>) = command
        .get_arguments()
        .filter(|arg| !arg.is_hide_set() && !arg.is_global_set() && arg.get_id() != "help")
        .partition(is_shared);
    own.sort_by_key(|arg| !arg.is_positional());
    let mut headings = Vec::new();
    for arg in &own {
        if !headings.contains(&arg.get_help_heading()) {
            headings.push(arg.get_help_heading());
        }
    }
    let mut text = String::new();
    for heading in headings {
        if let Some(heading) = heading {
            text += &format!("\n**{heading}**\n");
        }
        let rows = own
            .iter()
            .copied()
            .filter(|arg| arg.get_help_heading() == heading);
        let has_positional = rows.clone().any(Arg::is_positional);
        text += &table(if has_positional { "Argument" } else { "Option" }, rows);
    }
    if !shared.is_empty() {
        let names: Vec<_> = shared
            .iter()
            .map(|arg| format!("`--{}`", arg.get_long().unwrap()))
            .collect();
        text += &format!(
            "\nIt also takes these options of [`run`](#agentnode-run): {}.\n",
            names.join(", ")
        );
    }
    text
}

fn table<'a>(title: &str, arguments: impl Iterator<Item = &'a Arg>) -> String {
    let mut text = format!("\n| {title} | Meaning |\n|---|---|\n");
    for arg in arguments {
        text += &format!(
            "| `{}` | {} |\n",
            spelling(arg).replace('|', "\\|"),
            meaning(arg)
        );
    }
    text
}

fn spelling(arg: &Arg) -> String {
    let mut words = Vec::new();
    if let Some(short) = arg.get_short() {
        words.push(format!("-{short},"));
    }
    if let Some(long) = arg.get_long() {
        words.push(format!("--{long}"));
    }
    if arg.is_last_set() {
        words.push("--".into());
    }
    if arg.get_action().takes_values() {
        words.push(arg.get_value_names().unwrap()[0].to_string());
    }
    words.join(" ")
}

fn meaning(arg: &Arg) -> String {
    let help = arg
        .get_help()
        .unwrap_or_else(|| panic!("`{arg}` has no help"))
        .to_string();
    let (help, default) = help.split_once("[default: ").unwrap_or((&help, ""));
    let mut text = sentence(help);
    assert!(!text.is_empty(), "`{arg}` has only a default for its help");
    if let Some(default) = default.strip_suffix(']') {
        text += &format!(" Default: {}", sentence(default));
    }
    if !arg.get_action().takes_values() {
        return text;
    }
    let values = arg.get_possible_values();
    if !values.is_empty() {
        let names: Vec<_> = values
            .iter()
            .map(|value| format!("`{}`", value.get_name()))
            .collect();
        text += &format!(" Values: {}.", names.join(", "));
    }
    if let Some(default) = arg.get_default_values().first() {
        text += &format!(" Default: `{}`.", default.display());
    }
    if matches!(arg.get_action(), clap::ArgAction::Append) && !arg.is_positional() {
        text += " Repeatable.";
    }
    text
}
