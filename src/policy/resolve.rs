//! Turns a finished stack of layers into a policy, with its defaults filled in and its presets
//! expanded.

use std::collections::BTreeSet;

use super::copying::{Copying, PathPattern};
use super::layer::{Layer, LimitsLayer, NetworkLayer};
use super::network::{Denied, Grant, Network, Pattern};
use super::value::Text;
use super::{Limits, Policy, Setup};

impl Layer {
    /// The policy of a finished stack. `defaults` has the limits that nothing replaced.
    pub fn resolve(&self, defaults: Limits, preset_hosts: &dyn Fn(&str) -> Vec<Pattern>) -> Policy {
        let has_workspace = self.workspace.enabled.unwrap_or(self.agent.is_some());
        let secrets = self.secrets.iter().flatten();
        let connectors = self.connectors.iter().flatten();
        let services = self.services.iter().flatten();
        Policy {
            agent: self.agent.as_ref().map(|agent| agent.0.name.clone()),
            image: self.chosen_image(),
            providers: values(&self.model.providers)
                .map(|name| name.0.clone())
                .collect(),
            env: values(&self.env)
                .map(|variable| variable.name.clone())
                .collect(),
            record: self.record,
            workspace: has_workspace.then(|| self.workspace.dir.clone().unwrap_or(".".into())),
            read_only: self.workspace.read_only.unwrap_or(false),
            copying: Copying {
                include: last_of_each(self.workspace.include.as_deref().unwrap_or_default()),
                exclude: last_of_each(&self.workspace.exclude),
                files: values(&self.workspace.files).cloned().collect(),
                outputs: values(&self.workspace.outputs).cloned().collect(),
                share: self.share.parts(true),
                refs: self.resolve_refs(),
                history: self.workspace.history.as_ref().map(|history| history.0),
                workdir: self.workspace.workdir.as_ref().map(|dir| dir.0.0.clone()),
            },
            setup: self.resolve_setup(),
            environment: self
                .environment
                .clone()
                .filter(|environment| !environment.is_empty()),
            services: services
                .map(|(name, service)| (name.0.0.clone(), service.clone()))
                .collect(),
            service: None,
            writable: Vec::new(),
            is_build: false,
            limits: self.limits.resolve(defaults),
            boundary: self.boundary(),
            model: self.model.clone(),
            breakers: self.breakers,
            network: self.network.to_network(preset_hosts),
            secrets: secrets
                .map(|(name, secret)| (name.0.0.clone(), secret.clone()))
                .collect(),
            connectors: connectors
                .map(|(slug, level)| (slug.clone(), level.0))
                .collect(),
            hand_offs: self
                .hand_offs
                .clone()
                .filter(|hand_offs| !hand_offs.agents.is_empty()),
            packages: Default::default(),
        }
    }

    /// Sorted, so that a session's later turn may repeat them in any order.
    fn resolve_refs(&self) -> Vec<String> {
        let names: BTreeSet<_> = values(&self.workspace.refs).map(|name| &name.0).collect();
        names.into_iter().cloned().collect()
    }

    fn resolve_setup(&self) -> Option<Setup> {
        let setup = self.setup.clone()?;
        if setup.run.trim().is_empty() {
            return None;
        }
        Some(Setup {
            run: setup.run.replace("\r\n", "\n"),
            ..setup
        })
    }
}

impl LimitsLayer {
    fn resolve(&self, mut limits: Limits) -> Limits {
        if let Some(Text(timeout)) = &self.timeout {
            limits.timeout_ms = timeout.0;
        }
        if let Some(Text(memory)) = &self.memory {
            limits.memory_bytes = memory.0;
        }
        if let Some(Text(cpus)) = &self.cpus {
            limits.cpus = cpus.0;
        }
        if let Some(Text(pids)) = &self.pids {
            limits.pids = pids.0;
        }
        if let Some(Text(disk)) = &self.disk {
            limits.disk_bytes = disk.0;
        }
        limits
    }
}

impl NetworkLayer {
    fn to_network(&self, preset_hosts: &dyn Fn(&str) -> Vec<Pattern>) -> Network {
        let expand = |grant: &Grant| match grant {
            Grant::Preset(name) => preset_hosts(name),
            Grant::Hosts(patterns) => patterns.clone(),
        };
        let mut network = Network::default();
        network.allow = values(&self.allow).flat_map(expand).collect();
        network.ask = values(&self.ask).flat_map(expand).collect();
        for Text(Denied(denied)) in &self.deny {
            for mut pattern in expand(denied) {
                // A preset's hosts are denied on every port.
                if matches!(denied, Grant::Preset(_)) {
                    pattern.port = None;
                }
                network.deny.insert(pattern);
            }
        }
        for (Text(host), Text(address)) in self.resolve.iter().flatten() {
            network.resolve.insert(host.clone(), *address);
        }
        network.publish = values(&self.publish).copied().collect();
        network.rules = self.rule.clone();
        network
    }
}

fn values<T>(list: &Option<Vec<Text<T>>>) -> impl Iterator<Item = &T> {
    list.iter().flatten().map(|entry| &entry.0)
}

/// Of the patterns that match, the last decides.
fn last_of_each(patterns: &[Text<PathPattern>]) -> Vec<String> {
    let last = patterns
        .iter()
        .enumerate()
        .filter(|(place, pattern)| !patterns[place + 1..].contains(pattern));
    last.map(|(_, pattern)| pattern.0.0.clone()).collect()
}
