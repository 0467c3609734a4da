//! Spares: containers that were started before their turn was known. Each is used once at most.
//!
//! A spare is a lease that has been parked. Whoever moves it back has it, and must remove its container.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::container::{Facts, Ground, Shape};
use crate::engine::{Docker, Engine};
use crate::error::{Code, Error, Result};
use crate::policy::{ImageChoice, Name};
use crate::state::lease::Lease;
use crate::state::trees::Copy;
use crate::state::{State, files};
use crate::wire::message::SPARE_WAITS_SECONDS;

/// For one state directory, of all shapes together.
pub const MOST: usize = 8;
pub(super) const ANSWERS_WITHIN: Duration = Duration::from_secs(3);
const VERSION: u32 = 1;
/// Its guest gives up a little later.
const USABLE_FOR: SignedDuration = SignedDuration::from_secs(SPARE_WAITS_SECONDS as i64 - 30);

#[derive(Serialize, Deserialize)]
pub struct Spare {
    version: u32,
    key: String,
    pub shape: Shape,
    pub started_at: Timestamp,
    pub(super) container: String,
    pub(super) copy: Option<Copy>,
    pub(super) facts: Facts,
}

impl Spare {
    fn is_usable(&self) -> bool {
        self.version == VERSION
            && (SignedDuration::ZERO..USABLE_FOR)
                .contains(&Timestamp::now().duration_since(self.started_at))
    }
}

/// Oldest first. `None` is one that can't be used.
fn parked(state: &State) -> Vec<(Name, Option<Spare>)> {
    let read = |(name, note): (Name, Vec<u8>)| {
        (
            name,
            serde_json::from_slice(&note).ok().filter(Spare::is_usable),
        )
    };
    let mut all: Vec<_> = Lease::parked(state).into_iter().map(read).collect();
    all.sort_by_key(|(_, spare)| spare.as_ref().map(|spare| spare.started_at));
    all
}

pub fn ready(state: &State) -> Vec<(Name, Spare)> {
    parked(state)
        .into_iter()
        .filter_map(|(name, spare)| Some((name, spare?)))
        .collect()
}

pub(super) fn claim(state: &State, key: &str) -> Option<(Lease, Spare)> {
    let mut fitting = ready(state)
        .into_iter()
        .filter(|(_, spare)| spare.key == key);
    fitting.find_map(|(name, spare)| Some((Lease::unpark(state, &name)?, spare)))
}

/// Removes those whose shape is chosen, and those that are out of date. None is made until the result is dropped.
pub async fn remove(
    state: &State,
    engine: &Engine,
    is_chosen: impl Fn(&Shape) -> bool,
) -> Result<std::fs::File> {
    let lock = state.wait_for_lock("spares").await?;
    if engine.docker().is_none() {
        return Ok(lock);
    }
    let chosen = parked(state)
        .into_iter()
        .filter(|(_, spare)| spare.as_ref().is_none_or(|spare| is_chosen(&spare.shape)));
    let names: Vec<_> = chosen.map(|(name, _)| name).collect();
    futures::future::try_join_all(names.iter().map(|name| remove_one(state, engine, name)))
        .await
        .map(|_| lock)
}

async fn remove_one(state: &State, engine: &Engine, name: &Name) -> Result<()> {
    let Some(lease) = Lease::unpark(state, name) else {
        return Ok(());
    };
    engine.clean_up(name).await.map(|()| lease.release())
}

/// Starts spares of this shape until `wanted` are ready. The oldest of any shape make room.
pub(super) async fn keep_ready(
    state: &State,
    engine: &Engine,
    shape: &Shape,
    wanted: usize,
) -> Result<()> {
    let Some(docker) = engine.docker() else {
        return Ok(());
    };
    let key = shape.key(docker);
    for _ in 0..wanted {
        let _lock = state.wait_for_lock("spares").await?;
        let all = parked(state);
        if all
            .iter()
            .filter(|(_, spare)| spare.as_ref().is_some_and(|spare| spare.key == key))
            .count()
            >= wanted
        {
            break;
        }
        let surplus = all
            .iter()
            .enumerate()
            .filter(|(place, (_, spare))| spare.is_none() || place + MOST <= all.len());
        futures::future::try_join_all(
            surplus.map(|(_, (name, _))| remove_one(state, engine, name)),
        )
        .await?;
        make(state, (engine, docker), shape, &key).await?;
    }
    Ok(())
}

async fn make(
    state: &State,
    (engine, docker): (&Engine, &Docker),
    shape: &Shape,
    key: &str,
) -> Result<()> {
    let (mut facts, copy) = (
        Facts::default(),
        shape.tree.as_ref().and_then(|tree| docker.known_copy(tree)),
    );
    let session_is_over = match &shape.session {
        Some(id) => !engine.has_session(id).await?,
        None => false,
    };
    // The engine would make an empty volume in the place of one that is gone.
    if session_is_over || copy.is_some() != shape.tree.is_some() {
        return Ok(());
    }
    let ground = Ground::check(
        state,
        engine,
        &ImageChoice::Pinned(shape.image.clone()),
        shape,
        &mut facts,
    )
    .await?;
    let lease = Lease::take(state, &Name::random(), b"")?
        .ok_or_else(|| Error::new(Code::StateFailed, "a random name was taken"))?;
    let started_at = Timestamp::now();
    let (container, confinement) = docker
        .launch_spare(&ground.launch(&lease, shape, copy.as_ref()))
        .await?;
    facts.confinement = confinement;
    lease.park(
        state,
        &files::pretty_json(&Spare {
            version: VERSION,
            key: key.into(),
            shape: shape.clone(),
            started_at,
            container,
            copy,
            facts,
        }),
    )
}
