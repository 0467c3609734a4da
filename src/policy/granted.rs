//! The proof that a policy has been held against the user's ceiling.

use std::collections::BTreeSet;
use std::ops::Deref;

use super::ceiling::above_ceiling;
use super::network::{BoundKind, Host, Network, Pattern, Publish};
use super::service::{MAX_SERVICES, beyond_the_usual};
use super::{
    Agent, Copying, ImageChoice, Layer, Limits, Pin, Policy, ServiceTable, Text, WritableDir,
};
use crate::error::{Error, Result};

/// Gives the hosts of a preset such as `pip`.
pub type PresetHosts<'a> = &'a dyn Fn(&str) -> Vec<Pattern>;

/// The user's `policy.toml`, if they have one. `state::policies::ceiling` loads it.
#[derive(Clone)]
pub struct Ceiling(Option<Layer>);

/// A policy that the ceiling allows. It can be read, and not changed.
///
/// Only [`Ceiling::check`] makes one, and only this file makes one from another. A container is
/// described by one, so nothing runs before the check.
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

    /// A running turn's grants, with more hosts. Here one that the ceiling forbids is an error.
    pub fn widen(
        &self,
        granted: &Granted,
        hosts: &[Pattern],
        mirrors: &[Host],
        preset_hosts: PresetHosts<'_>,
    ) -> Result<Checked> {
        let mut policy = granted.0.clone();
        policy.network.widen(hosts)?;
        policy.network.mirrors.extend(mirrors.iter().cloned());
        let mut notices = Vec::new();
        if let Some(ceiling) = &self.0 {
            let most = ceiling.resolve(Limits::default(), preset_hosts).network;
            notices = policy.network.hold_under(
                most,
                ceiling.network.allow.is_some(),
                BoundKind::Ceiling,
            );
        }
        match hosts
            .iter()
            .find(|host| !policy.network.allow.contains(host))
        {
            Some(host) => Err(above_ceiling(&host.as_grant())),
            None => Ok(Checked {
                granted: Granted(policy),
                notices,
            }),
        }
    }

    /// Whether a running turn may publish one more port.
    pub fn check_publish(&self, port: Publish) -> Result<()> {
        let Some(ceiling) = self
            .0
            .as_ref()
            .filter(|ceiling| ceiling.network.publish.is_some())
        else {
            return Ok(());
        };
        let mut asked = Network::default();
        asked.publish.insert(port);
        match asked.published_beyond(&ceiling.resolve(Limits::default(), &|_| Vec::new()).network) {
            Some(port) => Err(above_ceiling(&format!("publishing {port}"))),
            None => Ok(()),
        }
    }

    /// For what the owner of a running turn passes in or takes out: variables, and files.
    pub fn check_joining(&self, env: BTreeSet<String>, copying: Copying) -> Result<()> {
        let Some(ceiling) = &self.0 else {
            return Ok(());
        };
        let mut bound = Layer {
            env: ceiling.env.clone(),
            ..Layer::default()
        };
        bound.workspace.files = ceiling.workspace.files.clone();
        bound.workspace.outputs = ceiling.workspace.outputs.clone();
        let asked = Policy {
            env,
            copying,
            ..Policy::default()
        };
        Self(Some(bound)).check(asked, &|_| Vec::new()).map(drop)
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

    /// For the turn that is one of its services. That has no more than its limits, and lasts as long as it does.
    pub fn for_service(
        &self,
        name: &str,
        service: &ServiceTable,
        writable: &[Text<WritableDir>],
    ) -> Result<Self> {
        if self.services.len() > MAX_SERVICES {
            return Err(Error::usage(
                format!("a turn can have {MAX_SERVICES} services at most"),
                "leave some out",
            ));
        }
        let memory = service
            .memory
            .as_ref()
            .map_or(u64::MAX, |memory| memory.0.0);
        Ok(Self(Policy {
            image: Some(service.image.0.clone()),
            service: Some(name.into()),
            writable: beyond_the_usual(writable)?,
            limits: Limits {
                timeout_ms: None,
                memory_bytes: self.limits.memory_bytes.min(memory),
                ..self.limits
            },
            boundary: self.boundary.clone(),
            ..Policy::default()
        }))
    }

    /// For the turn that checks its changes. That has its environment and services, and reaches nothing else.
    pub fn for_check(&self) -> Self {
        Self(Policy {
            agent: self.agent.clone(),
            image: self.image.clone(),
            env: self.env.clone(),
            workspace: self.workspace.clone(),
            read_only: true,
            copying: Copying {
                outputs: BTreeSet::new(),
                share: BTreeSet::new(),
                ..self.copying.clone()
            },
            setup: self.setup.clone(),
            environment: self.environment.clone(),
            services: self.services.clone(),
            limits: self.limits,
            boundary: self.boundary.clone(),
            ..Policy::default()
        })
    }

    /// The same grants, in an image that its environment or its agent stands for.
    pub fn in_image(&self, image: Pin) -> Self {
        Self(Policy {
            image: Some(ImageChoice::Pinned(image)),
            ..self.0.clone()
        })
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
    use crate::policy::parse;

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
