//! The user's pager, chosen and run as git does it.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::termios::{OptionalActions, tcgetattr, tcsetattr};

use crate::cli::signals;
use crate::error::Result;
use crate::state::{switched_on, variable};
use crate::workspace::git_preference;

/// A command with any of these is for a shell.
const SHELL_CHARACTERS: &str = "|&;<>()$`\\\"'\n*?[#~=%";
/// A shell's statuses for a program that it can't run, or can't find.
const NOT_RUN: [i32; 2] = [126, 127];

/// The pager's command line. `None` if there is to be none.
pub fn users_choice() -> Option<String> {
    if !io::stdout().is_terminal() || switched_on("CI") || switched_on("AGENTNODE_NON_INTERACTIVE")
    {
        return None;
    }
    let here = Path::new(".");
    // It is either a command or a switch.
    let mut for_diff = git_preference(here, "pager.diff");
    match for_diff.as_deref().map(str::to_lowercase).as_deref() {
        Some("false" | "no" | "off" | "0" | "") => return None,
        Some("true" | "yes" | "on" | "1") => for_diff = None,
        _ => {}
    }
    // Here an empty variable counts, and means none.
    let command = std::env::var("GIT_PAGER")
        .ok()
        .or(for_diff)
        .or_else(|| git_preference(here, "core.pager"))
        .or_else(|| std::env::var("PAGER").ok())
        .unwrap_or("less".into());
    match command.trim() {
        "" | "cat" => None,
        command => Some(command.into()),
    }
}

/// Shows what `write` writes, and returns once the pager has ended. If there is none, or it can't
/// be run, that goes to stdout.
pub fn show(pager: Option<String>, write: impl Fn(&mut dyn Write) -> Result<()>) -> Result<()> {
    if let Some(pager) = pager
        && let Some(written) = page(&pager, &write)
    {
        return written;
    }
    write(&mut BufWriter::new(io::stdout().lock()))
}

/// `None` if the pager could not be run.
fn page(pager: &str, write: impl Fn(&mut dyn Write) -> Result<()>) -> Option<Result<()>> {
    let modes = tcgetattr(io::stdout());
    let mut child = command_for(pager)?.stdin(Stdio::piped()).spawn().ok()?;
    // Ctrl-C is the pager's. If it ended this process, the shell and the pager would both read
    // the keyboard.
    signals::hold_off();
    let written = write(&mut BufWriter::new(child.stdin.take()?));
    let status = child.wait().ok().and_then(|status| status.code());
    if let Ok(modes) = modes {
        // A pager that was killed has not put them back.
        let _ = tcsetattr(io::stdout(), OptionalActions::Now, &modes);
    }
    match status {
        Some(status) if NOT_RUN.contains(&status) => None,
        _ => Some(written),
    }
}

fn command_for(pager: &str) -> Option<Command> {
    let mut command;
    if pager.contains(|letter| SHELL_CHARACTERS.contains(letter)) {
        command = Command::new("sh");
        // The shell must outlast Ctrl-C too, since it is what this process waits for.
        command.args(["-c", &format!("trap : INT; {pager}")]);
    } else {
        let mut words = pager.split_whitespace();
        command = Command::new(words.next()?);
        command.args(words);
    }
    // Quit if it fits on the screen, show colours, and leave the text there afterwards.
    for (name, usual) in [("LESS", "FRX"), ("LV", "-c")] {
        if variable(name).is_none() {
            command.env(name, usual);
        }
    }
    Some(command)
}
