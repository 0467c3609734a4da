//! The way into a sandbox, for those who start commands there.

use std::collections::BTreeMap;

use crate::app::joining;
use crate::blocking;
use crate::error::Result;
use crate::turn::join::{Client, Exec};

pub struct Inside {
    pub client: Client,
    /// Those that the sandbox was made with.
    pub variables: BTreeMap<String, String>,
}

impl Inside {
    /// With the sandbox's variables beneath these.
    pub async fn command(&self, argv: Vec<String>, env: BTreeMap<String, String>) -> Result<Exec> {
        let mut all = self.variables.clone();
        all.extend(env);
        let state = self.client.state.clone();
        blocking::run(move || joining::command_with_values(&state, argv, &all)).await
    }
}
