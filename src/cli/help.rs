//! `--help`, `completions` and `man`: the descriptions of the command line that it prints.

use std::io::{self, Write};

use clap::CommandFactory;
use clap_mangen::Man;

use super::arguments::Arguments;
use crate::error::{Code, Context, Result};

/// Each heading of `--help`, with its commands. The daily ones come first.
pub const GROUPS: &[(&str, &[&str])] = &[
    (
        "Run and review",
        &["run", "show", "diff", "apply", "discard", "undo"],
    ),
    (
        "Work in a turn",
        &["start", "exec", "cp", "port", "allow", "stop"],
    ),
    (
        "Sessions and background turns",
        &["ps", "attach", "logs", "rewind", "collect"],
    ),
    ("Set up", &["init", "sandbox", "auth", "config", "gc"]),
    ("Decide what turns may do", &["policy", "approvals"]),
    ("See what happened", &["receipt", "spend", "audit"]),
    ("Automate", &["batch", "trigger", "shim"]),
    #[cfg(feature = "packages")]
    (
        "Use packages",
        &["install", "remove", "list", "inspect", "mcp"],
    ),
    #[cfg(feature = "packages")]
    (
        "Trust and publish packages",
        &["trust", "guard", "lock", "pack", "key"],
    ),
    ("Shell and manual", &["completions", "man"]),
];

/// The command line, with its commands listed by task. clap alone would list them flat.
pub fn command() -> clap::Command {
    let command = Arguments::command();
    let header = command.get_styles().get_header();
    let literal = command.get_styles().get_literal();
    let mut template = String::from("{about-with-newline}\n{usage-heading} {usage}\n");
    for (heading, names) in GROUPS {
        template += &format!("\n{header}{heading}:{header:#}\n");
        for inner in names
            .iter()
            .filter_map(|name| command.find_subcommand(name))
        {
            let name = inner.get_name();
            let about = inner.get_about().unwrap_or_default();
            template += &format!("  {literal}{name:11}{literal:#}  {about}\n");
        }
    }
    template += &format!("\n{header}Options:{header:#}\n{{options}}{{after-help}}");
    command.help_template(template)
}

pub fn completions(shell: clap_complete::Shell) -> u8 {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "agentnode", &mut script);
    let _ = io::stdout().write_all(&script);
    0
}

/// One page, with a section for each command.
pub fn man() -> Result<u8> {
    let page = man_page().context(Code::OutputFailed, || "cannot make the page")?;
    let _ = io::stdout().write_all(&page);
    Ok(0)
}

fn man_page() -> io::Result<Vec<u8>> {
    let mut command = Arguments::command().disable_help_subcommand(true);
    command.build();
    let man = Man::new(command.clone());
    let mut page = Vec::new();
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    man.render_synopsis_section(&mut page)?;
    man.render_options_section(&mut page)?;
    man.render_extra_section(&mut page)?;
    add_sections(&command, "agentnode", &mut page)?;
    Ok(page)
}

fn add_sections(command: &clap::Command, name: &str, page: &mut Vec<u8>) -> io::Result<()> {
    for inner in visible_commands(command) {
        let name = format!("{name} {}", inner.get_name());
        let man = Man::new(inner.clone());
        let mut section = Vec::new();
        man.render_synopsis_section(&mut section)?;
        man.render_description_section(&mut section)?;
        man.render_options_section(&mut section)?;
        let section = String::from_utf8_lossy(&section).replace("\n.SH ", "\n.SS ");
        writeln!(page, ".SH \"{}\"\n{section}", name.to_uppercase())?;
        add_sections(inner, &name, page)?;
    }
    Ok(())
}

pub fn visible_commands(command: &clap::Command) -> impl Iterator<Item = &clap::Command> {
    command
        .get_subcommands()
        .filter(|inner| !inner.is_hide_set() && inner.get_name() != "help")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_visible_command_is_in_exactly_one_group() {
        let command = command();
        let mut visible: Vec<_> = visible_commands(&command)
            .map(clap::Command::get_name)
            .collect();
        let mut grouped: Vec<_> = GROUPS
            .iter()
            .flat_map(|(_, names)| names.to_vec())
            .collect();
        visible.sort();
        grouped.sort();
        assert_eq!(grouped, visible);
    }

    #[test]
    fn the_help_and_the_manual_page_list_every_command() {
        let help = command().render_help().to_string();
        let page = String::from_utf8(man_page().unwrap()).unwrap();
        for name in visible_commands(&command()).map(clap::Command::get_name) {
            assert_eq!(help.matches(&format!("\n  {name} ")).count(), 1, "{name}");
            assert!(
                page.contains(&format!(".SH \"AGENTNODE {}\"", name.to_uppercase())),
                "{name}"
            );
        }
    }

    #[test]
    fn no_two_options_of_a_command_clash() {
        command().debug_assert();
    }
}
