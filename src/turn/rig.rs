//! For unit tests: a state directory, a project and an in-memory engine to run turns with.

use std::fs;
use std::path::PathBuf;

use super::request::{Grants, Request};
use crate::engine::memory::InMemory;
use crate::policy::{self, Ceiling, Layer, Limits};
use crate::sandbox::Runner;
use crate::state::State;
use crate::state::lease::Lease;

pub struct Rig {
    pub runner: Runner,
    pub engine: InMemory,
    root: tempfile::TempDir,
}

impl Rig {
    /// The project has one file, `a`, which holds `old`.
    pub fn new(engine: InMemory) -> Self {
        let root = tempfile::tempdir().unwrap();
        let mut runner = Runner::new(State::open(&root.path().join("state")).unwrap()).unwrap();
        runner.engine.in_memory = Some(engine.clone());
        let rig = Self {
            runner,
            engine,
            root,
        };
        fs::create_dir(rig.path("project")).unwrap();
        fs::write(rig.path("project/a"), "old").unwrap();
        rig
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.root.path().canonicalize().unwrap().join(relative)
    }

    pub fn read(&self, relative: &str) -> Option<String> {
        fs::read_to_string(self.path(relative)).ok()
    }

    /// `source` is a policy file, to which an image and the project are added.
    pub fn layer(&self, source: &str) -> Layer {
        let source = format!("image = 'sha256:{}'\n{source}", "0".repeat(64));
        let mut layer = policy::parse(&source, "a test").unwrap();
        layer.workspace.enabled = Some(true);
        layer.workspace.dir = Some(self.path("project"));
        layer
    }

    pub fn request(&self, source: &str) -> Request {
        let policy = self
            .layer(source)
            .resolve(Limits::default(), &|_| Vec::new());
        let checked = Ceiling::new(None).check(policy, &|_| Vec::new()).unwrap();
        Request::for_command(Grants::new(checked.granted), ["work"])
    }

    #[track_caller]
    pub fn assert_nothing_left(&self) {
        assert_eq!(
            (
                self.engine.container_count(),
                Lease::count(&self.runner.state)
            ),
            (0, 0)
        );
    }
}
