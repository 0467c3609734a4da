//! The user's ceiling: a policy that grants nothing, and that no turn exceeds.
//!
//! A key that it leaves out sets no bound. Limits and hosts are cut down to it. Any other grant
//! beyond it refuses the turn, which would be pointless without that grant.

use super::network::{BoundKind, Pattern};
use super::{EngineLimit, Layer, Limits, Policy};
use crate::error::{Code, Error, Result};

impl Policy {
    /// Returns what the user should be told was cut. `ceiling.workspace.dir` must be a real path.
    pub(super) fn hold_under(
        &mut self,
        ceiling: &Layer,
        kind: BoundKind,
        preset_hosts: &dyn Fn(&str) -> Vec<Pattern>,
    ) -> Result<Vec<String>> {
        let unbounded = Limits {
            timeout_ms: None,
            memory_bytes: u64::MAX,
            cpus: f64::MAX,
            pids: u32::MAX,
            disk_bytes: u64::MAX,
        };
        let most = ceiling.resolve(unbounded, preset_hosts);
        if let Some(grant) = self.first_beyond(ceiling, &most) {
            return Err(Error::new(
                Code::AboveCeiling,
                format!("your ceiling doesn't allow {grant}"),
            )
            .fix("leave that out, or change policy.toml in the state directory"));
        }
        self.read_only |= most.read_only;
        self.boundary.runtime = most.boundary.runtime.or(self.boundary.runtime.take());
        self.copying.exclude.extend(most.copying.exclude);
        self.hand_offs
            .iter_mut()
            .zip(&ceiling.hand_offs)
            .for_each(|(own, most)| own.ask |= most.ask);
        self.model.hold_under(&most.model);
        self.breakers = self.breakers.under(most.breakers);

        let (asked, usual) = (self.limits, Limits::default());
        self.limits = Limits {
            timeout_ms: [asked.timeout_ms, most.limits.timeout_ms]
                .into_iter()
                .flatten()
                .min(),
            memory_bytes: asked.memory_bytes.min(most.limits.memory_bytes),
            cpus: asked.cpus.min(most.limits.cpus),
            pids: asked.pids.min(most.limits.pids),
            disk_bytes: asked.disk_bytes.min(most.limits.disk_bytes),
        };
        // A default that was lowered is what the user's ceiling is for, and needs no remark.
        let rows = asked
            .as_written()
            .into_iter()
            .zip(self.limits.as_written())
            .zip(usual.as_written());
        let lowered = rows
            .filter(|((asked, now), usual)| asked != now && asked != usual && asked.1 != "none");
        let mut notices: Vec<_> = lowered
            .map(|((_, (name, now)), _)| format!("your ceiling lowers {name} to {now}"))
            .collect();

        notices.extend(self.network.hold_under(
            most.network,
            ceiling.network.allow.is_some(),
            kind,
        ));
        Ok(notices)
    }

    fn first_beyond(&self, ceiling: &Layer, most: &Policy) -> Option<String> {
        let mut beyond = Vec::new();
        if ceiling.agent.is_some() && self.agent != most.agent {
            beyond.push(format!(
                "anything but the agent `{}`",
                most.agent.as_deref().unwrap_or_default()
            ));
        }
        if ceiling.image.is_some() && self.image != most.image {
            beyond.push("any image but the one that it names".into());
        }
        if let Some((own, only)) = self
            .boundary
            .runtime
            .as_ref()
            .zip(most.boundary.runtime.as_ref())
        {
            beyond.extend((own != only).then(|| format!("any runtime but `{only}`")));
        }
        let is_bound = |limit: &&EngineLimit| match limit {
            _ if ceiling.limits.waive.is_some() => !most.boundary.waive.contains(limit),
            EngineLimit::Memory | EngineLimit::Swap => ceiling.limits.memory.is_some(),
            EngineLimit::Cpus => ceiling.limits.cpus.is_some(),
            EngineLimit::Pids => ceiling.limits.pids.is_some(),
        };
        beyond.extend(
            self.boundary
                .waive
                .iter()
                .filter(is_bound)
                .map(|limit| format!("waiving the {limit} limit")),
        );
        if ceiling.model.providers.is_some() {
            beyond.extend(
                self.providers
                    .difference(&most.providers)
                    .map(|name| format!("the provider `{name}`")),
            );
        }
        if ceiling.env.is_some() {
            beyond.extend(
                self.env
                    .difference(&most.env)
                    .map(|name| format!("passing the variable {name}")),
            );
        }
        if let Some(dir) = &self.workspace
            && (ceiling.workspace.enabled == Some(false)
                || ceiling
                    .workspace
                    .dir
                    .as_ref()
                    .is_some_and(|top| !dir.starts_with(top)))
        {
            beyond.push(format!("the workspace `{}`", dir.display()));
        }
        let (own, allowed, bounds) = (&self.copying, &most.copying, &ceiling.workspace);
        let included = own
            .include
            .iter()
            .filter(|pattern| bounds.include.is_some() && !allowed.include.contains(pattern));
        beyond.extend(included.map(|pattern| format!("including `{pattern}`")));
        beyond.extend(
            own.files
                .difference(&allowed.files)
                .filter(|_| bounds.files.is_some())
                .map(|file| format!("copying {file} in")),
        );
        beyond.extend(
            own.outputs
                .difference(&allowed.outputs)
                .filter(|_| bounds.outputs.is_some())
                .map(|file| format!("copying {file} out")),
        );
        beyond.extend(
            own.share
                .intersection(&ceiling.share.parts(false))
                .map(|part| format!("sharing your {part:?}").to_lowercase()),
        );
        if ceiling.network.resolve.is_some() {
            let other = self
                .network
                .resolve
                .iter()
                .filter(|(host, address)| most.network.resolve.get(host) != Some(address));
            beyond.extend(other.map(|(host, _)| format!("that address for {host}")));
        }
        if ceiling.secrets.is_some() {
            let other = self.secrets.iter().filter(|(name, secret)| {
                !most
                    .secrets
                    .get(*name)
                    .is_some_and(|most| most.covers(secret))
            });
            beyond.extend(other.map(|(name, _)| {
                format!("the secret {name}, from that source and for those hosts")
            }));
        }
        if ceiling.connectors.is_some() {
            let other = self
                .connectors
                .iter()
                .filter(|(slug, level)| most.connectors.get(*slug).is_none_or(|most| most < level));
            beyond.extend(other.map(|(slug, _)| format!("the connector {slug}, at that level")));
        }
        if let Some((own, allowed)) = self.hand_offs.as_ref().zip(ceiling.hand_offs.as_ref()) {
            beyond.extend(
                own.agents
                    .difference(&allowed.agents)
                    .map(|agent| format!("a hand-off to {agent}")),
            );
        }
        beyond.into_iter().next()
    }
}
