//! Spares: containers that were started before their turn was known. Each is used once at most.
//!
//! A spare is a lease that has been parked. Whoever moves it back has it, and must remove its
//! container.

use std::cell::LazyCell;
use std::fs::File;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::launcher::{Launcher, Placement};
use super::runner::Runner;
use super::spec::ContainerSpec;
use crate::engine::{Engine, NATIVE};
use crate::error::Result;
use crate::policy::Name;
use crate::state::lease::Lease;
use crate::state::trees::TreeVolume;
use crate::state::{State, files};
use crate::wire::message::SPARE_WAITS_SECONDS;

/// For one state directory and engine, of all specs together.
pub const MOST: usize = 8;
pub(super) const ANSWERS_WITHIN: Duration = Duration::from_secs(3);
const VERSION: u32 = 1;
/// Its guest gives up a little later.
const USABLE_FOR: SignedDuration = SignedDuration::from_secs(SPARE_WAITS_SECONDS as i64 - 30);

#[derive(Serialize, Deserialize)]
pub struct Spare {
    version: u32,
    key: String,
    #[serde(rename = "shape")]
    spec: ContainerSpec,
    pub started_at: Timestamp,
    #[serde(default)]
    is_native: bool,
    pub(super) container: String,
    #[serde(rename = "copy")]
    pub(super) tree_volume: Option<TreeVolume>,
    #[serde(rename = "facts")]
    pub(super) placement: Placement,
}

impl Spare {
    fn is_usable(&self) -> bool {
        let age = Timestamp::now().duration_since(self.started_at);
        self.version == VERSION && (SignedDuration::ZERO..USABLE_FOR).contains(&age)
    }
}

/// Those of `engine`, or of all. Oldest first. `None` is one that can't be used.
fn parked(state: &State, engine: Option<&Engine>) -> Vec<(Name, Option<Spare>)> {
    let mut all = Vec::new();
    for (name, note) in Lease::parked(state) {
        let spare = serde_json::from_slice::<Spare>(&note).ok();
        let both = spare.as_ref().zip(engine);
        if both.is_none_or(|(spare, engine)| spare.is_native == (engine.address() == NATIVE)) {
            all.push((name, spare.filter(Spare::is_usable)));
        }
    }
    all.sort_by_key(|(_, spare)| spare.as_ref().map(|spare| spare.started_at));
    all
}

pub fn ready(state: &State, engine: Option<&Engine>) -> Vec<(Name, Spare)> {
    parked(state, engine)
        .into_iter()
        .filter_map(|(name, spare)| Some((name, spare?)))
        .collect()
}

pub(super) fn claim(
    state: &State,
    engine: &Engine,
    spec: &ContainerSpec,
) -> Option<(Lease, Spare)> {
    let key = LazyCell::new(|| spec.key(engine));
    for (name, spare) in ready(state, Some(engine)) {
        if spare.key == *key
            && let Some(lease) = Lease::unpark(state, &name)
        {
            return Some((lease, spare));
        }
    }
    None
}

/// Removes those whose spec is chosen, and those that are out of date. No spare is started until
/// the returned lock is dropped.
pub async fn remove(
    state: &State,
    engine: &Engine,
    is_chosen: impl Fn(&ContainerSpec) -> bool,
) -> Result<File> {
    let lock = state.wait_for_lock("spares").await?;
    if engine.capabilities().keeps_spares {
        let mut unwanted = parked(state, Some(engine));
        unwanted.retain(|(_, spare)| spare.as_ref().is_none_or(|spare| is_chosen(&spare.spec)));
        let removals = unwanted
            .iter()
            .map(|(name, _)| remove_one(state, engine, name));
        futures::future::try_join_all(removals).await?;
    }
    Ok(lock)
}

async fn remove_one(state: &State, engine: &Engine, name: &Name) -> Result<()> {
    if let Some(lease) = Lease::unpark(state, name) {
        engine.clean_up(name).await?;
        lease.release();
    }
    Ok(())
}

/// Starts spares of this spec until `wanted` are ready. The oldest of any spec make room.
pub(super) async fn keep_ready(
    runner: &Runner,
    engine: &Engine,
    spec: &ContainerSpec,
    wanted: usize,
) -> Result<()> {
    if !engine.capabilities().keeps_spares || wanted == 0 {
        return Ok(());
    }
    let state = &runner.state;
    let key = spec.key(engine);
    for _ in 0..wanted {
        let _lock = state.wait_for_lock("spares").await?;
        let all = parked(state, Some(engine));
        let usable = all.iter().filter_map(|(_, spare)| spare.as_ref());
        if usable.filter(|spare| spare.key == key).count() >= wanted {
            break;
        }
        let mut removals = Vec::new();
        for (place, (name, spare)) in all.iter().enumerate() {
            if spare.is_none() || place + MOST <= all.len() {
                removals.push(remove_one(state, engine, name));
            }
        }
        futures::future::try_join_all(removals).await?;
        start(runner, engine, spec, &key).await?;
    }
    Ok(())
}

async fn start(runner: &Runner, engine: &Engine, spec: &ContainerSpec, key: &str) -> Result<()> {
    // The engine would make an empty volume in the place of one that is gone.
    let beneath = spec.underlay.iter().map(|underlay| &underlay.id);
    for id in spec.session.iter().chain(beneath) {
        if !engine.has_session(id).await? {
            return Ok(());
        }
    }
    let tree_volume = spec
        .tree
        .as_ref()
        .and_then(|tree| engine.known_tree_volume(tree));
    if spec.tree.is_some() && tree_volume.is_none() {
        return Ok(());
    }
    let mut placement = Placement::default();
    let launcher = Launcher::check(runner, engine, spec, &mut placement).await?;
    let lease = Lease::take_unnamed(&runner.state, b"")?;
    let started_at = Timestamp::now();
    let (container, confinement) = engine
        .launch_spare(&launcher.request(&lease, tree_volume.as_ref()))
        .await?;
    placement.confinement = confinement;
    let spare = Spare {
        version: VERSION,
        key: key.into(),
        spec: spec.clone(),
        started_at,
        is_native: engine.address() == NATIVE,
        container,
        tree_volume,
        placement,
    };
    lease.park(&runner.state, &files::pretty_json(&spare))
}
