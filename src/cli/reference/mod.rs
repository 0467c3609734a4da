//! Tests that hold the manual to the code. Two of its pages are generated here, and `make docs`
//! rewrites them.

mod commands;
mod policy_keys;

use std::fs;
use std::path::{Path, PathBuf};

const COMMANDS: &str = "docs/reference/commands.md";
const POLICY_KEYS: &str = "docs/reference/policy-keys.md";
const GENERATED: &str = "<!-- Generated from the code by `make docs`. Don't edit it here. -->\n\n";

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn check_is_current(page: &str, text: &str) {
    let path = in_repository(page);
    let text = format!("{GENERATED}{text}");
    if std::env::var_os("REWRITE_DOCS").is_some() {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, &text).unwrap();
    }
    let is_current = fs::read_to_string(path).is_ok_and(|stored| stored == text);
    assert!(is_current, "{page} is stale: run `make docs`");
}

/// Text as a sentence of Markdown, which may stand in a table's cell.
fn sentence(text: &str) -> String {
    let mut written = String::new();
    let mut is_code = false;
    for character in text.trim().chars() {
        is_code ^= character == '`';
        if character == '|' || (!is_code && "*<".contains(character)) {
            written.push('\\');
        }
        written.push(if character == '\n' { ' ' } else { character });
    }
    if !written.is_empty() && !written.ends_with('.') {
        written.push('.');
    }
    written
}

#[test]
fn the_page_of_commands_is_current() {
    check_is_current(COMMANDS, &commands::page());
}

#[test]
fn the_page_of_policy_keys_is_current() {
    check_is_current(POLICY_KEYS, &policy_keys::page());
}

fn written_pages(dir: &Path) -> Vec<PathBuf> {
    let mut pages = Vec::new();
    for entry in dir.read_dir().unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            pages.extend(written_pages(&path));
        } else if path.extension().is_some_and(|ending| ending == "md")
            && !path.ends_with(COMMANDS)
            && !path.ends_with(POLICY_KEYS)
        {
            pages.push(path);
        }
    }
    pages
}

/// Parses the line up to any pipe, redirection or comment.
fn check_parses(line: &str) {
    let mut command = line;
    for mark in [" | ", " > ", " #", " && "] {
        command = command.split(mark).next().unwrap();
    }
    let shell = std::process::Command::new("sh")
        .args(["-c", &format!("printf '%s\\n' {command}")])
        .output()
        .unwrap();
    let words = String::from_utf8(shell.stdout).unwrap();
    if let Err(error) = super::parse(words.lines().map(Into::into).collect()) {
        panic!("{line}: {error}");
    }
}

/// Each line of a `sh` or `console` block that calls agentnode.
#[test]
fn every_command_in_the_docs_parses() {
    let mut pages = written_pages(&in_repository("docs"));
    pages.push(in_repository("README.md"));
    let text: String = pages
        .iter()
        .map(|page| fs::read_to_string(page).unwrap().replace("\\\n", ""))
        .collect();
    let blocks = text
        .split("```")
        .filter(|block| block.starts_with("sh\n") || block.starts_with("console\n"));
    let lines = blocks
        .flat_map(str::lines)
        .map(|line| line.trim_start_matches("$ "));
    // A line with brackets is a synopsis.
    let commands: Vec<_> = lines
        .filter(|line| line.starts_with("agentnode ") && !line.contains(" ["))
        .collect();
    assert!(commands.len() > 40);
    for line in commands {
        check_parses(line);
    }
}

#[test]
fn every_example_in_the_help_parses() {
    let mut count = 0;
    let mut root = super::help::command();
    root.build();
    for command in root.get_subcommands() {
        let notes = command.get_after_help().unwrap_or_default().to_string();
        for line in notes
            .lines()
            .filter(|line| line.starts_with("  agentnode "))
        {
            check_parses(line);
            count += 1;
        }
    }
    assert!(count > 5);
}
