//! `agentnode init`, and `policy trust`

use std::io::ErrorKind;
use std::path::Path;

use super::console;
use crate::app::{init, naming, project};
use crate::error::{Code, Context, Error, Result};
use crate::state::{State, trusted};
use crate::workspace::check_directory;

#[derive(clap::Args)]
pub struct Options {
    /// The project's agent [default: one that you have built, or else claude]
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// Print the file, and write nothing
    #[arg(long)]
    dry_run: bool,
}

pub async fn init(state: &State, options: &Options) -> Result<u8> {
    let dir = check_directory(&naming::here()?, state.root())
        .map_err(|error| error.fix("run it in a project's own directory"))?;
    let draft = init::draft(state, &dir, options.agent.as_deref())?;
    if options.dry_run {
        console::print_lines(&draft.text);
        return Ok(0);
    }
    let path = dir.join(project::FILE);
    let mut file = match std::fs::File::create_new(&path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            return Err(Error::new(Code::PolicyInvalid, format!("there is an {} here already", project::FILE))
                .fix("approve it with `agentnode policy trust`, or see what a new one would be with `--dry-run`"));
        }
        file => file.context(Code::OutputFailed, || {
            format!("cannot write `{}`", path.display())
        })?,
    };
    std::io::Write::write_all(&mut file, draft.text.as_bytes())
        .context(Code::OutputFailed, || {
            format!("cannot write `{}`", path.display())
        })?;
    console::print_lines(&draft.text);
    let found = if draft.found.is_empty() {
        "no kind of project that it knows".into()
    } else {
        draft.found.join(", ")
    };
    console::say(&format!("wrote {}, for {found}", project::FILE));
    for command in &draft.to_run {
        console::say(&format!("before the first turn, run `{command}`"));
    }
    if console::confirm("Use it for every turn of this project?").await {
        return trust(state, Some(&path));
    }
    console::say("read it, and approve it with `agentnode policy trust`");
    Ok(0)
}

pub fn trust(state: &State, typed: Option<&Path>) -> Result<u8> {
    let path = project::named(typed)?;
    let texts = project::trust(state, &path)?;
    let extended = if texts.len() > 1 {
        ", and what it extends,"
    } else {
        ""
    };
    console::say(&format!(
        "{}{extended} is the default for turns there, until it changes",
        path.display()
    ));
    Ok(0)
}

pub fn revoke(state: &State, typed: Option<&Path>) -> Result<u8> {
    let path = project::named(typed)?;
    let was = if trusted::set(state, &path, None)? {
        "is no longer"
    } else {
        "was not"
    };
    console::say(&format!("{} {was} approved", path.display()));
    Ok(0)
}
