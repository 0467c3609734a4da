//! What one command has chosen about where its turns run.

use crate::engine::{Engine, EngineSelection};
use crate::error::{Error, Result};
use crate::policy::{Boundary, EngineLimit, FromText};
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

    pub async fn connect(&self) -> Result<Engine> {
        Engine::connect(&self.state, &self.engine).await
    }
}
