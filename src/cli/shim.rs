//! `agentnode shim`, `completions` and `man`: files that fit agentnode into other programs.

use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use clap::CommandFactory;

use super::{Arguments, console, run};
use crate::error::{Code, Context, Result};
use crate::sandbox::Runner;
use crate::state::{agents, files};

#[derive(clap::Args)]
pub struct Options {
    agent: String,
    /// [default: shims/AGENT in the state directory]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Options of `run` for each of its turns, such as --budget 2 --session NAME
    #[arg(last = true, value_name = "RUN OPTION")]
    options: Vec<String>,
}

pub fn quoted(word: &str) -> String {
    let is_plain = !word.is_empty()
        && word
            .chars()
            .all(|it| it.is_ascii_alphanumeric() || "_-./:@,=".contains(it));
    if is_plain {
        word.into()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

pub async fn write(
    runner: &Runner,
    Options {
        agent,
        output,
        options,
    }: Options,
) -> Result<u8> {
    let state = &runner.state;
    let agent = agents::named(state, &agent)?.name;
    let mut words = ["--shim", "--quiet", "--agent", &agent]
        .map(String::from)
        .to_vec();
    for word in options {
        // The shim runs in the workspace, which must not be able to supply the policy.
        let (before, value) = word
            .strip_prefix("--policy=")
            .map_or(("", word.as_str()), |value| ("--policy=", value));
        let is_policy = !before.is_empty() || words.last().is_some_and(|last| last == "--policy");
        let is_file =
            is_policy && (value.contains('/') || value.to_ascii_lowercase().ends_with(".toml"));
        words.push(
            std::path::absolute(value)
                .ok()
                .filter(|_| is_file)
                .map_or(word.clone(), |path| format!("{before}{}", path.display())),
        );
    }
    run::Options::of_words(&words)?.check(runner).await?;
    let path = output.map_or_else(|| state.dir("shims").map(|dir| dir.join(&agent)), Ok)?;
    let write = || {
        let [program, config] = [std::env::current_exe()?, state.root().into()]
            .map(|path| quoted(&path.to_string_lossy()));
        let engine = runner
            .engine
            .name
            .iter()
            .map(|engine| format!("--engine={engine}"));
        let words: Vec<_> = engine
            .chain(words.iter().cloned())
            .map(|word| quoted(&word))
            .collect();
        let script = format!(
            "#!/bin/sh\n# Runs {agent} in agentnode's sandbox.\nAGENTNODE_CONFIG={config} exec {program} run {} -- \"$@\"\n",
            words.join(" ")
        );
        files::write_for_user(&path, |file| {
            file.write_all(script.as_bytes())
                .and_then(|()| file.set_permissions(PermissionsExt::from_mode(0o755)))
        })
    };
    write().context(Code::OutputFailed, || {
        format!("cannot write `{}`", path.display())
    })?;
    console::print(&std::path::absolute(&path).unwrap_or(path).to_string_lossy());
    Ok(0)
}

pub fn completions(shell: clap_complete::Shell) -> u8 {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "agentnode", &mut script);
    let _ = io::stdout().write_all(&script);
    0
}

/// One page, with a section for each command.
pub fn man() -> Result<u8> {
    fn describe(command: &clap::Command, name: &str, page: &mut Vec<u8>) -> io::Result<()> {
        for inner in command
            .get_subcommands()
            .filter(|it| !it.is_hide_set() && it.get_name() != "help")
        {
            let (name, mut options) = (format!("{name} {}", inner.get_name()), Vec::new());
            let man = clap_mangen::Man::new(inner.clone());
            man.render_synopsis_section(&mut options)
                .and(man.render_description_section(&mut options))
                .and(man.render_options_section(&mut options))?;
            writeln!(
                page,
                ".SH \"{}\"\n{}",
                name.to_uppercase(),
                String::from_utf8_lossy(&options).replace("\n.SH ", "\n.SS ")
            )?;
            describe(inner, &name, page)?;
        }
        Ok(())
    }
    let (mut command, mut page) = (
        Arguments::command().disable_help_subcommand(true),
        Vec::new(),
    );
    command.build();
    let man = clap_mangen::Man::new(command.clone());
    let sections = [
        clap_mangen::Man::render_title,
        clap_mangen::Man::render_name_section,
        clap_mangen::Man::render_synopsis_section,
        clap_mangen::Man::render_options_section,
        clap_mangen::Man::render_extra_section,
    ];
    let rendered = sections
        .iter()
        .try_for_each(|render| render(&man, &mut page))
        .and_then(|()| describe(&command, "agentnode", &mut page));
    rendered.context(Code::OutputFailed, || "cannot make the page")?;
    let _ = io::stdout().write_all(&page);
    Ok(0)
}
