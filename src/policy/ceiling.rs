//! The user's ceiling: a policy that grants nothing, and that no turn exceeds.
//!
//! A key that it leaves out sets no bound. Limits and hosts are cut down to it. Any other grant
//! beyond it refuses the turn, which would be pointless without that grant.

use serde_json::json;

use super::network::{BoundKind, Pattern};
use super::{EngineLimit, History, Layer, Limits, Policy, Providers};
use crate::error::{Code, Error, Result};

pub(super) fn above_ceiling(grant: &str) -> Error {
    Error::new(
        Code::AboveCeiling,
        format!("your ceiling doesn't allow {grant}"),
    )
    .fix("leave that out, or change policy.toml in the state directory")
}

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
        if let Err(grant) = self.check_within(ceiling, &most) {
            return Err(above_ceiling(&grant));
        }
        if ceiling.model.providers.is_some() {
            self.check_providers(&most)?;
        }
        self.read_only |= most.read_only;
        if most.record == Some(false) {
            self.record = most.record;
        }
        self.boundary.runtime = most.boundary.runtime.or(self.boundary.runtime.take());
        self.copying.exclude.extend(most.copying.exclude);
        if let Some(longest) = most.copying.history
            && longest < History::default()
            && self.workspace.is_some()
        {
            self.copying.history.get_or_insert(longest);
        }
        if let Some(own) = &mut self.hand_offs
            && let Some(most) = &ceiling.hand_offs
        {
            own.ask |= most.ask;
        }
        self.model.hold_under(&most.model);
        self.breakers = self.breakers.under(most.breakers);

        let mut notices = self.lower_limits(most.limits);

        notices.extend(self.network.hold_under(
            most.network,
            ceiling.network.allow.is_some(),
            kind,
        ));
        Ok(notices)
    }

    /// Returns what the user should be told was lowered.
    fn lower_limits(&mut self, most: Limits) -> Vec<String> {
        let asked = self.limits;
        self.limits = Limits {
            timeout_ms: [asked.timeout_ms, most.timeout_ms]
                .into_iter()
                .flatten()
                .min(),
            memory_bytes: asked.memory_bytes.min(most.memory_bytes),
            cpus: asked.cpus.min(most.cpus),
            pids: asked.pids.min(most.pids),
            disk_bytes: asked.disk_bytes.min(most.disk_bytes),
        };
        let defaults = Limits::default().as_written();
        let mut notices = Vec::new();
        for (asked, (name, now)) in asked.as_written().into_iter().zip(self.limits.as_written()) {
            // A default that was lowered is what the user's ceiling is for, and needs no remark.
            if asked.1 != now && !defaults.contains(&asked) && asked.1 != "none" {
                notices.push(format!("your ceiling lowers {name} to {now}"));
            }
        }
        notices
    }

    fn check_providers(&self, most: &Policy) -> Result<()> {
        let Some(name) = self.providers.difference(&most.providers).next() else {
            return Ok(());
        };
        let refusal = above_ceiling(&format!("the provider `{name}`"));
        Err(
            match Providers::default().cloud_for(name, &most.providers) {
                Some(cloud) => refusal.fix(format!("use `--provider {}`", cloud.name)),
                None => refusal,
            },
        )
    }

    /// The error names the first grant that is beyond the ceiling. `most` is the ceiling, resolved.
    fn check_within(&self, ceiling: &Layer, most: &Policy) -> Result<(), String> {
        self.check_container(ceiling, most)?;
        if ceiling.env.is_some()
            && let Some(name) = self.env.difference(&most.env).next()
        {
            return Err(format!("passing the variable {name}"));
        }
        self.check_files(ceiling, most)?;
        self.check_reach(ceiling, most)
    }

    fn check_container(&self, ceiling: &Layer, most: &Policy) -> Result<(), String> {
        if ceiling.agent.is_some() && self.agent != most.agent {
            let only = most.agent.as_deref().unwrap_or_default();
            return Err(format!("anything but the agent `{only}`"));
        }
        if ceiling.image.is_some() && self.image != most.image {
            return Err("any image but the one that it names".into());
        }
        if self.environment.is_some()
            && (ceiling.image.is_some() || ceiling.environment.is_some())
            && json!(self.environment) != json!(most.environment)
        {
            return Err("building that environment".into());
        }
        if ceiling.image.is_some() || ceiling.services.is_some() {
            for (name, service) in &self.services {
                if !most
                    .services
                    .values()
                    .any(|listed| listed.image == service.image)
                {
                    return Err(format!("the image of the service `{name}`"));
                }
            }
        }
        if let Some(own) = &self.boundary.runtime
            && let Some(only) = &most.boundary.runtime
            && own != only
        {
            return Err(format!("any runtime but `{only}`"));
        }
        for limit in &self.boundary.waive {
            let is_bound = match limit {
                _ if ceiling.limits.waive.is_some() => !most.boundary.waive.contains(limit),
                EngineLimit::Memory | EngineLimit::Swap => ceiling.limits.memory.is_some(),
                EngineLimit::Cpus => ceiling.limits.cpus.is_some(),
                EngineLimit::Pids => ceiling.limits.pids.is_some(),
            };
            if is_bound {
                return Err(format!("waiving the {limit} limit"));
            }
        }
        Ok(())
    }

    fn check_files(&self, ceiling: &Layer, most: &Policy) -> Result<(), String> {
        let bounds = &ceiling.workspace;
        if let Some(dir) = &self.workspace {
            let is_outside = bounds.dir.as_ref().is_some_and(|top| !dir.starts_with(top));
            if bounds.enabled == Some(false) || is_outside {
                return Err(format!("the workspace `{}`", dir.display()));
            }
        }
        let own = &self.copying;
        let allowed = &most.copying;
        for pattern in &own.include {
            if bounds.include.is_some() && !allowed.include.contains(pattern) {
                return Err(format!("including `{pattern}`"));
            }
        }
        if bounds.files.is_some()
            && let Some(file) = own.files.difference(&allowed.files).next()
        {
            return Err(format!("copying {file} in"));
        }
        if bounds.outputs.is_some()
            && let Some(file) = own.outputs.difference(&allowed.outputs).next()
        {
            return Err(format!("copying {file} out"));
        }
        if let Some(globs) = &bounds.refs {
            for name in &own.refs {
                if !globs.iter().any(|glob| glob.0.covers(name)) {
                    return Err(format!("copying the ref `{name}` in"));
                }
            }
        }
        if let Some(longest) = allowed.history
            && let Some(asked) = own.history
            && asked > longest
        {
            return Err(format!("`--history {asked}`, as it allows up to {longest}"));
        }
        if let Some(part) = own.share.intersection(&ceiling.share.parts(false)).next() {
            return Err(format!("sharing your {part:?}").to_lowercase());
        }
        Ok(())
    }

    fn check_reach(&self, ceiling: &Layer, most: &Policy) -> Result<(), String> {
        if ceiling.network.resolve.is_some() {
            for (host, address) in &self.network.resolve {
                if most.network.resolve.get(host) != Some(address) {
                    return Err(format!("that address for {host}"));
                }
            }
        }
        if ceiling.network.publish.is_some()
            && let Some(port) = self.network.published_beyond(&most.network)
        {
            return Err(format!("publishing {port}"));
        }
        if ceiling.secrets.is_some() {
            for (name, secret) in &self.secrets {
                if !most
                    .secrets
                    .get(name)
                    .is_some_and(|most| most.covers(secret))
                {
                    return Err(format!(
                        "the secret {name}, from that source and for those hosts"
                    ));
                }
            }
        }
        if ceiling.connectors.is_some() {
            for (slug, level) in &self.connectors {
                if most.connectors.get(slug).is_none_or(|most| most < level) {
                    return Err(format!("the connector {slug}, at that level"));
                }
            }
        }
        if let Some(own) = &self.hand_offs
            && let Some(allowed) = &ceiling.hand_offs
            && let Some(agent) = own.agents.difference(&allowed.agents).next()
        {
            return Err(format!("a hand-off to {agent}"));
        }
        Ok(())
    }
}
