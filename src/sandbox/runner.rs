//! What one command has chosen about where its turns run.

use crate::engine::{self, Engine, EngineSelection, Leaning, NATIVE};
use crate::error::{Error, Result};
use crate::policy::{Boundary, EngineLimit, FromText, Pin};
use crate::state::sessions::Record;
use crate::state::{State, variable};

/// The process that runs turns: its state directory, and its choices.
#[derive(Clone, Debug)]
pub struct Runner {
    pub state: State,
    pub engine: EngineSelection,
    /// The runtime and the waivers that its turns inherit.
    pub boundary: Boundary,
    /// No container may be started.
    pub is_dry_run: bool,
}

impl Runner {
    /// Reads the choices from the process's variables.
    pub fn new(state: State) -> Result<Self> {
        let mut boundary = Boundary::default();
        for name in variable("AGENTNODE_WAIVE").unwrap_or_default().split(',') {
            if name.trim().is_empty() {
                continue;
            }
            let limit = EngineLimit::from_text(name).map_err(|error| Error {
                message: format!("in AGENTNODE_WAIVE, {error}"),
                ..error
            })?;
            boundary.waive.insert(limit);
        }
        Ok(Self {
            state,
            engine: EngineSelection::from_environment(),
            boundary,
            is_dry_run: false,
        })
    }

    /// For the turns that work for one with this boundary.
    pub fn within(&self, boundary: &Boundary) -> Self {
        let mut boundary = boundary.clone();
        boundary.inherit(&self.boundary);
        Self {
            boundary,
            ..self.clone()
        }
    }

    /// For work whose files are on the engine `name`. An engine that the user named comes first.
    pub fn preferring(&self, name: Option<&String>) -> Self {
        let mut runner = self.clone();
        if runner.engine.name.is_none() {
            runner.engine.name = name.cloned();
        }
        runner
    }

    /// For work whose files are on the engine that has this address.
    pub fn at(&self, address: &str) -> Self {
        self.leaning(if address == NATIVE {
            Leaning::Native
        } else {
            Leaning::Daemon
        })
    }

    /// A session stays on the engine of its first turn.
    pub fn for_session(&self, record: &Record) -> Self {
        let runner = self.preferring(record.engine.as_ref());
        match &record.engine_address {
            Some(address) => runner.at(address),
            // A release that noted no address had no native engine.
            None if record.turns > 0 => runner.leaning(Leaning::Daemon),
            None => runner,
        }
    }

    /// The native engine is the default for work whose images it has, if it can enforce the limits.
    pub fn for_images(&self, images: &[Pin]) -> Self {
        let is_native = self.engine.name.is_none()
            && engine::runs_natively(&self.state, images, &self.boundary);
        self.leaning(if is_native {
            Leaning::Native
        } else {
            Leaning::None
        })
    }

    fn leaning(&self, leaning: Leaning) -> Self {
        let mut runner = self.clone();
        runner.engine.leaning = leaning;
        runner
    }

    pub async fn connect(&self) -> Result<Engine> {
        Engine::connect(&self.state, &self.engine).await
    }

    /// For clearing up: the chosen engine if it is there, and the native one if that was ever used.
    pub async fn engines(&self) -> Vec<Engine> {
        let mut engines = Vec::from_iter(self.connect().await.ok());
        if engines.iter().all(|engine| engine.address() != NATIVE) {
            engines.extend(Engine::native_if_used(&self.state));
        }
        engines
    }
}
