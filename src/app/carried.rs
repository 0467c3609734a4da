//! Brings an agent into an image that lacks it: its files are taken from its own image once, and mounted read-only.

use std::fs::File;
use std::io::{self, Seek};

use serde::{Deserialize, Serialize};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::own_turns;
use crate::blocking;
use crate::error::{Code, Context, Error, Result};
use crate::policy::{Agent, Carried, Granted, ImageChoice, Pin};
use crate::sandbox::{Runner, image};
use crate::state::trees::Tree;
use crate::state::{State, files};
use crate::terminal::Output;
use crate::wire::bundle::{self, Collection, Writer};
use crate::wire::message::{AGENT_PROGRAMS, TREE};

const DIR: &str = "carried";
const VERSION: u32 = 1;
const MAX_SIZE: u64 = 4 << 30;

/// An answer that depends on pinned images alone, and so never goes out of date.
#[derive(Serialize, Deserialize)]
struct Remembered<T> {
    version: u32,
    answer: T,
}

/// The tree, and the image that it is from. `None` if the turn's image has the agent, or nothing else does.
pub async fn provide(
    runner: &Runner,
    of_turn: &Granted,
    agent: &Agent,
    output: &Output,
) -> Result<Option<(Tree, Pin)>> {
    let state = &runner.state;
    let (Some(carried), Some(own_image)) = (&agent.carried, &agent.image) else {
        return Ok(None);
    };
    if of_turn.image.as_ref() == Some(&own_image.0) {
        return Ok(None);
    }
    let image = image::pin_of(state, of_turn.image.as_ref())?;
    let own = image::pin_of(state, Some(&own_image.0));
    if own.as_ref().is_ok_and(|own| *own == image)
        || has_program(runner, of_turn, agent.program()).await?
    {
        return Ok(None);
    }
    let own = own.map_err(|error| Error {
        message: format!(
            "the image lacks {}, and it can't be brought in: {error}",
            agent.name
        ),
        ..error
    })?;
    let question = json!([own, carried, agent.program()]);
    let known = || recall::<Tree>(state, &question).filter(|tree| tree.is_stored(state));
    if let Some(tree) = known() {
        return Ok(Some((tree, own)));
    }
    let _lock = state.wait_for_lock(DIR).await?;
    if let Some(tree) = known() {
        return Ok(Some((tree, own)));
    }
    output.note(&format!(
        "taking {} from its own image, to run it in this one; that is done once",
        agent.name
    ));
    let tree = take(runner, of_turn, &own_image.0, carried, agent.program()).await?;
    remember(state, &question, &tree)?;
    Ok(Some((tree, own)))
}

async fn has_program(runner: &Runner, of_turn: &Granted, program: &str) -> Result<bool> {
    let choice = image::or_default(of_turn.image.as_ref())?;
    let question = json!([image::pin_of(&runner.state, Some(&choice))?, program]);
    if let Some(answer) = recall(&runner.state, &question) {
        return Ok(answer);
    }
    let request = own_turns::for_the_guest(runner, of_turn, &choice, &["has", program])?;
    let ran = own_turns::run_for_output(runner, request).await?;
    let has_it = match ran.receipt.outcome.exit_code {
        Some(status @ (0 | 1)) => status == 0,
        _ => {
            return Err(Error::new(
                Code::GuestFailed,
                format!("the look for {program} {}", ran.receipt.ending()),
            ));
        }
    };
    remember(&runner.state, &question, &has_it)?;
    Ok(has_it)
}

async fn take(
    runner: &Runner,
    of_turn: &Granted,
    own: &ImageChoice,
    carried: &Carried,
    program: &str,
) -> Result<Tree> {
    let step = || "cannot store the agent's files";
    let dir = runner.state.dir(DIR)?;
    let taken = tempfile::tempfile_in(&dir).context(Code::StateFailed, step)?;
    let mut collection = Collection::new(
        "/".into(),
        taken.try_clone().context(Code::StateFailed, step)?,
        MAX_SIZE,
    );
    collection.only = carried
        .paths
        .iter()
        .map(|path| path.trim_matches('/').into())
        .collect();
    let mut request = own_turns::for_the_guest(runner, of_turn, own, &["nothing"])?;
    request.contents.collections.push(collection);
    own_turns::run_for_output(runner, request).await?;

    let launcher = (
        format!("{}/{program}", &AGENT_PROGRAMS[TREE.len() + 1..]),
        format!("#!/bin/sh\n{}\n", carried.launcher),
    );
    let state = runner.state.clone();
    blocking::run(move || {
        let bundle = tempfile::NamedTempFile::new_in(dir).context(Code::StateFailed, step)?;
        let tree =
            with_launcher(&taken, &launcher, bundle.as_file()).context(Code::StateFailed, step)?;
        if tree.files == 1 {
            return Err(Error::new(
                Code::ImageMissing,
                "the agent's own image has none of the `paths` under its [carried]",
            )
            .fix("build that image again, or correct them"));
        }
        tree.store(&state, bundle)?;
        Ok(tree)
    })
    .await
}

fn with_launcher(taken: &File, (name, script): &(String, String), into: &File) -> io::Result<Tree> {
    let mut out = Writer::new(into.try_clone()?);
    let mut count = 1;
    out.add_bytes(name, true, script.as_bytes())?;
    bundle::each(taken, |member, content| {
        count += 1;
        out.add(member, content)
    })?;
    let mut written = out.finish()?;
    written.rewind()?;
    Ok(Tree {
        sha256: files::sha256_of(&mut written)?,
        files: count,
    })
}

fn file_for(question: &serde_json::Value) -> String {
    format!(
        "{:.32}.json",
        hex::encode(Sha256::digest(question.to_string()))
    )
}

/// One that can't be read is worked out again.
fn recall<T: serde::de::DeserializeOwned>(
    state: &State,
    question: &serde_json::Value,
) -> Option<T> {
    let stored: Remembered<T> =
        files::read_json(&state.root().join(DIR).join(file_for(question)), VERSION).ok()??;
    Some(stored.answer)
}

fn remember(state: &State, question: &serde_json::Value, answer: &impl Serialize) -> Result<()> {
    files::write_json(
        &state.dir(DIR)?.join(file_for(question)),
        &Remembered {
            version: VERSION,
            answer,
        },
    )
}
