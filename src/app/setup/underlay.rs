//! Keeps a large cached setup on the engine, so that each turn starts over it in place of a copy.

use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::app::own_turns;
use crate::engine::{Engine, Underlay};
use crate::error::{Code, Result};
use crate::policy::{Granted, Name};
use crate::sandbox::{Runner, image};
use crate::state::files;
use crate::workspace::Delivery;

const VERSION: u32 = 1;
/// In bytes of a bundle. A smaller one is copied sooner than it is mounted.
const WORTH_KEEPING: u64 = 16 << 20;

/// It is beside the bundles, one for each engine.
#[derive(Serialize, Deserialize)]
struct Note {
    version: u32,
    /// `None` if that engine can't mount one.
    underlay: Option<Underlay>,
}

/// `None` if all of it is to be copied.
pub async fn provide(
    runner: &Runner,
    of_turn: &Granted,
    cached: &Path,
    mut parts: Vec<Delivery>,
) -> Result<Option<Underlay>> {
    parts.retain(|part| {
        part.bundle
            .metadata()
            .is_ok_and(|found| found.len() >= WORTH_KEEPING)
    });
    let engine = runner.connect().await?;
    if parts.is_empty() || !engine.capabilities().tries_underlays {
        return Ok(None);
    }
    let place = serde_json::json!([engine.address(), of_turn.boundary.runtime]).to_string();
    let path = cached.join(format!("{:.16}.json", hex::encode(Sha256::digest(place))));
    if let Some(note) = still_true(&engine, &path).await? {
        return Ok(note.underlay);
    }
    let _lock = runner.state.wait_for_lock("underlays").await?;
    if let Some(note) = still_true(&engine, &path).await? {
        return Ok(note.underlay);
    }
    let underlay = Underlay {
        id: Name::parse(&format!("setup-{}", Name::random()))?,
        dirs: parts.iter().map(|part| part.dir.clone()).collect(),
    };
    let is_usable = fill(runner, of_turn, &underlay, parts).await;
    if !matches!(is_usable, Ok(true)) {
        engine.remove_session(&underlay.id).await?;
    }
    // Noted last, so that volumes which were left half filled are never used.
    let note = Note {
        version: VERSION,
        underlay: is_usable?.then_some(underlay),
    };
    files::write_json(&path, &note)?;
    Ok(note.underlay)
}

/// One that can't be read is made again.
fn read(path: &Path) -> Option<Note> {
    files::read_json(path, VERSION).ok()?
}

async fn still_true(engine: &Engine, path: &Path) -> Result<Option<Note>> {
    let note = read(path);
    if let Some(Note {
        underlay: Some(underlay),
        ..
    }) = &note
        && !engine.has_session(&underlay.id).await?
    {
        return Ok(None);
    }
    Ok(note)
}

/// Returns whether the engine can start a container over it. That is tried while its volumes are empty.
async fn fill(
    runner: &Runner,
    of_turn: &Granted,
    underlay: &Underlay,
    parts: Vec<Delivery>,
) -> Result<bool> {
    let image = image::or_default(of_turn.image.as_ref())?;
    let doing_nothing = || own_turns::for_the_guest(runner, of_turn, &image, &["nothing"]);
    let mut trial = doing_nothing()?;
    trial.contents.underlay = Some(Underlay {
        id: Name::random(),
        ..underlay.clone()
    });
    match own_turns::run_for_output(runner, trial).await {
        Err(error) if [Code::EngineFailed, Code::EngineUnsupported].contains(&error.code) => {
            tracing::debug!(%error, "the setup's result will be copied");
            return Ok(false);
        }
        tried => tried?,
    };
    let mut filling = doing_nothing()?;
    filling.contents.kept_as = Some(underlay.id.clone());
    filling.contents.deliveries = parts;
    own_turns::run_for_output(runner, filling).await?;
    Ok(true)
}

pub fn ids_in(cached: &Path) -> Vec<String> {
    let entries = fs::read_dir(cached).into_iter().flatten().flatten();
    let notes = entries
        .map(|entry| entry.path())
        .filter(|path| path.extension().is_some_and(|ending| ending == "json"));
    notes
        .filter_map(|path| Some(read(&path)?.underlay?.id.to_string()))
        .collect()
}
