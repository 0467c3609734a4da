//! Copies the parts of the user's own agent set-up that the policy shares. Nothing is copied back.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use serde_json::Value;

use super::shared_settings;
use crate::error::{Code, Context, Result};
use crate::policy::{Agent, Part, Policy};
use crate::wire::message::HOME;
use crate::workspace::Delivery;
use crate::workspace::transfer::Packer;

const MAX_SHARED: u64 = 1 << 30;

/// Returns the files, and adds the settings to the agent's own, which win.
pub(super) fn share(
    agent: &mut Agent,
    parts: &BTreeSet<Part>,
    policy: &Policy,
    scratch: &Path,
    notices: &mut Vec<String>,
) -> Result<Option<Delivery>> {
    let Some(home) = std::env::home_dir() else {
        return Ok(None);
    };
    for file in &agent.share.settings {
        match shared_settings::merged(&home, file, parts, agent.files.get(&file.path), notices) {
            Ok(Some(text)) => {
                agent.files.insert(file.path.clone(), text);
            }
            Ok(None) => {}
            Err(cause) => notices.push(format!("~/{} was not shared: {cause}", file.path)),
        }
    }
    let bundle = pack(agent, parts, &home, policy, scratch)
        .context(Code::WorkspaceInvalid, || {
            format!("cannot share your set-up of {}", agent.name)
        })?;
    Ok(Some(Delivery {
        bundle,
        dir: HOME.into(),
        is_built: false,
    }))
}

fn pack(
    agent: &Agent,
    parts: &BTreeSet<Part>,
    home: &Path,
    policy: &Policy,
    scratch: &Path,
) -> io::Result<File> {
    let mut packer = Packer::new(scratch, MAX_SHARED)?;
    let mut names = Vec::new();
    if parts.contains(&Part::Instructions) {
        names.extend(&agent.share.instructions);
    }
    if parts.contains(&Part::Hooks) {
        names.extend(&agent.share.hooks);
    }
    for name in names {
        if home.join(name).exists() {
            // People keep these as links into a repository of dotfiles.
            packer.add_path(&home.join(name), Path::new(name), true, |_| true)?;
        }
    }
    if parts.contains(&Part::Transcripts)
        && let Some(transcripts) = &agent.share.transcripts
    {
        add_transcripts(&mut packer, &transcripts.dir, home, policy)?;
    }
    packer.finish()
}

/// Only this project's. An agent keeps them in a directory for each project, or all together.
fn add_transcripts(packer: &mut Packer, dir: &str, home: &Path, policy: &Policy) -> io::Result<()> {
    let Some(mut project) = policy.workspace.clone() else {
        return Ok(());
    };
    project.extend(&policy.copying.workdir);
    let project = project.to_string_lossy();
    let dir_for = |project: &str| dir.replace("{project}", &Agent::project_name(project));
    let source = home.join(dir_for(&project));
    if !source.exists() {
        return Ok(());
    }
    let is_this_projects =
        |file: &Path| dir.contains("{project}") || starts_by_naming(file, &project);
    packer.add_path(
        &source,
        Path::new(&dir_for(&policy.copying.start_dir())),
        false,
        is_this_projects,
    )
}

/// One that can't be read names no directory, and so is left out.
fn starts_by_naming(transcript: &Path, dir: &str) -> bool {
    let mut start = Vec::new();
    if let Ok(file) = File::open(transcript) {
        let _ = file.take(4096).read_to_end(&mut start);
    }
    let named = format!("\"cwd\":{}", Value::from(dir));
    String::from_utf8_lossy(&start)
        .lines()
        .next()
        .is_some_and(|line| line.contains(&named))
}
