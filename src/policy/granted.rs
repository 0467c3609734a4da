//! The proof that a policy has been held against the user's ceiling.

use std::ops::Deref;

use super::network::{BoundKind, Pattern};
use super::{Agent, Layer, Policy};
use crate::error::Result;

/// Gives the hosts of a preset such as `pip`.
pub type PresetHosts<'a> = &'a dyn Fn(&str) -> Vec<Pattern>;

/// The user's `policy.toml`, if they have one. `state::policies::ceiling` loads it.
#[derive(Clone)]
pub struct Ceiling(Option<Layer>);

/// A policy that the ceiling allows. It can be read, and not changed.
///
/// Only [`Ceiling::check`] makes one, and only [`Granted::narrow`] makes one from another. A
/// container is described by one, so nothing runs before the check.
#[derive(Clone, Debug)]
pub struct Granted(Policy);

pub struct Checked {
    pub granted: Granted,
    /// What the ceiling lowered or removed, in words.
    pub notices: Vec<String>,
}

impl Ceiling {
    /// `workspace.dir` must be a real path, since workspaces are compared with it.
    pub fn new(file: Option<Layer>) -> Self {
        Self(file)
    }

    pub fn file(&self) -> Option<&Layer> {
        self.0.as_ref()
    }

    /// An agent's own names for models mean the same in the ceiling as in a policy.
    pub fn expand_aliases_of(&mut self, agent: &Agent) {
        if let Some(ceiling) = &mut self.0 {
            agent.expand_aliases(&mut ceiling.model);
        }
    }

    /// Lowers limits and hosts to the ceiling's. Any other grant beyond it is an error.
    pub fn check(&self, mut policy: Policy, preset_hosts: PresetHosts<'_>) -> Result<Checked> {
        let notices = match &self.0 {
            Some(ceiling) => policy.hold_under(ceiling, BoundKind::Ceiling, preset_hosts)?,
            None => Vec::new(),
        };
        Ok(Checked {
            granted: Granted(policy),
            notices,
        })
    }

    /// The ceiling for a check of our own, as `sandbox doctor` makes. Such a turn is granted
    /// nothing, and may try any image that the user names. The image may be anyone's, so the
    /// runtime still binds.
    pub fn for_own_checks(&self) -> Self {
        let runtime = self.0.as_ref().and_then(|ceiling| ceiling.runtime.clone());
        Self(runtime.map(|runtime| Layer {
            runtime: Some(runtime),
            ..Layer::default()
        }))
    }
}

impl Granted {
    /// Holds it under a further bound, which reads as a ceiling does, and so can only take away.
    pub fn narrow(&self, bound: &Layer) -> Result<Self> {
        let mut policy = self.0.clone();
        policy.hold_under(bound, BoundKind::Narrowing, &|_| Vec::new())?;
        Ok(Self(policy))
    }
}

impl Deref for Granted {
    type Target = Policy;

    fn deref(&self) -> &Policy {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Code;
    use crate::policy::network::Host;
    use crate::policy::{Limits, parse};

    fn layer(source: &str) -> Layer {
        parse(source, "a test").unwrap()
    }

    fn granted(source: &str, ceiling: &Ceiling) -> Result<Granted> {
        let policy = layer(source).resolve(Limits::default(), &|_| Vec::new());
        Ok(ceiling.check(policy, &|_| Vec::new())?.granted)
    }

    #[test]
    fn narrowing_lowers_or_refuses_and_never_adds() {
        let asked = "limits.pids = 100\nmodel.providers = ['openai']";
        let wide = granted(asked, &Ceiling::new(None)).unwrap();
        assert_eq!(
            wide.narrow(&layer("limits.pids = 50")).unwrap().limits.pids,
            50
        );

        let more = layer("limits.pids = 900\nmodel.providers = ['openai', 'anthropic']");
        let same = wide.narrow(&more).unwrap();
        assert_eq!((same.limits.pids, &same.providers), (100, &wide.providers));

        let refusal = wide.narrow(&layer("model.providers = []")).unwrap_err();
        assert_eq!(refusal.code, Code::AboveCeiling);
    }

    #[test]
    fn narrowing_keeps_the_ceilings_hosts_as_well_as_its_own() {
        let ceiling = Ceiling::new(Some(layer("network.deny = ['x.a.test']")));
        let wide = granted("network.allow = ['*.a.test']", &ceiling).unwrap();
        let narrow = wide.narrow(&layer("network.deny = ['y.a.test']")).unwrap();
        let reaches = |name| {
            narrow
                .network
                .connect(&Host::parse(name).unwrap(), 443)
                .is_ok()
        };
        assert_eq!(
            ["x.a.test", "y.a.test", "z.a.test"].map(reaches),
            [false, false, true]
        );
    }

    #[test]
    fn our_own_checks_keep_the_ceilings_runtime_and_may_try_another_image() {
        let ceiling = Ceiling::new(Some(layer("image = 'base'\nruntime = 'runsc'")));
        assert!(granted("image = 'other'", &ceiling).is_err());
        let own = granted("image = 'other'", &ceiling.for_own_checks()).unwrap();
        assert_eq!(own.boundary.runtime.as_ref().unwrap().as_str(), "runsc");
    }
}
