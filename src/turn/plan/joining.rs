//! What a command that joins a turn may bring with it.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::sync::Arc;

use secrecy::SecretString;

use super::Plan;
use super::keys::{Keys, refuse_secret};
use crate::egress::Egress;
use crate::error::Result;
use crate::policy::Providers;
use crate::sandbox::Command;
use crate::state::State;
use crate::wire::message::HOME;

/// Keeps keys and secrets out of its words and its variables.
pub struct Joining {
    state: State,
    providers: Arc<Providers>,
    given_keys: BTreeMap<String, SecretString>,
    egress: Option<Arc<Egress>>,
}

impl Joining {
    pub fn to(state: &State, plan: &Plan) -> Self {
        Self {
            state: state.clone(),
            providers: Arc::clone(&plan.providers),
            given_keys: plan.models.keys.clone(),
            egress: Some(Arc::clone(&plan.egress)),
        }
    }

    /// For the one who asks, whose own variables may hold keys that the runner's don't.
    pub fn from_here(state: &State, providers: Providers) -> Self {
        Self {
            state: state.clone(),
            providers: Arc::new(providers),
            given_keys: BTreeMap::new(),
            egress: None,
        }
    }

    pub fn check(&self, argv: &[OsString], env: &BTreeMap<String, OsString>) -> Result<()> {
        let keys = Keys::new(&self.state, &self.providers, &self.given_keys);
        keys.refuse_in_words(argv)?;
        for (name, value) in env {
            keys.passed_variable(name, Some(value.clone()))?;
            if let Some(secret) = self
                .egress
                .as_ref()
                .and_then(|egress| egress.secret_within(value.as_encoded_bytes()))
            {
                return Err(refuse_secret(name, secret));
            }
        }
        Ok(())
    }
}

/// `cwd` starts from where the command would otherwise be, or from `HOME` after `~`.
pub fn start_in(command: &mut Command, cwd: Option<&str>) {
    let Some(cwd) = cwd else { return };
    command.workdir = match cwd.strip_prefix('~') {
        Some(rest) if rest.is_empty() || rest.starts_with('/') => format!("{HOME}{rest}"),
        _ if cwd.starts_with('/') => cwd.into(),
        _ => format!("{}/{cwd}", command.workdir),
    };
    command
        .env
        .insert("PWD".into(), command.workdir.clone().into());
}
