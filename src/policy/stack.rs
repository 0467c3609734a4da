//! Puts one layer of a policy on top of another.

use super::HandOffs;
use super::layer::{Layer, LimitsLayer, NetworkLayer, PackagesLayer, WorkspaceLayer};
use super::value::{NamedBy, ProviderName, Text, add};

impl Layer {
    /// Puts `above` on this layer. Grants and denials add up, and `[]` takes the inherited grants
    /// away. Limits are replaced, and so are the rules of each host that `above` has rules for.
    pub fn stack(mut self, above: Self) -> Self {
        if let Some(Text(agent)) = &above.agent {
            let provider = Text(ProviderName(agent.provider.clone(), NamedBy::Agent));
            self.model.providers.get_or_insert_default().push(provider);
        }
        // An image that is named later is meant to be used.
        if above.image.is_some() && above.image != self.image {
            self.environment
                .take_if(|environment| environment.has_own_base());
        }
        Self {
            version: above.version,
            description: above.description,
            extends: None,
            agent: above.agent.or(self.agent),
            image: above.image.or(self.image),
            runtime: above.runtime.or(self.runtime),
            env: add(self.env, above.env),
            record: above.record.or(self.record),
            workspace: self.workspace.stack(above.workspace),
            setup: above.setup.or(self.setup),
            environment: above.environment.or(self.environment),
            services: add(self.services, above.services),
            share: self.share.stack(above.share),
            limits: self.limits.stack(above.limits),
            model: self.model.stack(above.model),
            breakers: self.breakers.stack(above.breakers),
            network: self.network.stack(above.network),
            secrets: add(self.secrets, above.secrets),
            packages: PackagesLayer::default(),
            connectors: add(self.connectors, above.connectors),
            hand_offs: match (self.hand_offs, above.hand_offs) {
                (Some(below), Some(above)) => Some(HandOffs {
                    ask: below.ask || above.ask,
                    risky_words: above.risky_words.or(below.risky_words),
                    ..above
                }),
                (below, above) => above.or(below),
            },
        }
    }
}

impl WorkspaceLayer {
    fn stack(self, above: Self) -> Self {
        let enabled = match above.enabled {
            Some(enabled) => Some(enabled),
            None if above.dir.is_some() => Some(true),
            None => self.enabled,
        };
        // It goes with the workspace that it was in.
        let inherited_workdir = match above.enabled {
            Some(false) => None,
            _ => self.workdir,
        };
        Self {
            enabled,
            dir: above.dir.or(self.dir),
            read_only: above.read_only.or(self.read_only),
            include: add(self.include, above.include),
            exclude: [self.exclude, above.exclude].concat(),
            files: add(self.files, above.files),
            outputs: add(self.outputs, above.outputs),
            refs: add(self.refs, above.refs),
            history: above.history.or(self.history),
            workdir: above.workdir.or(inherited_workdir),
        }
    }
}

impl LimitsLayer {
    fn stack(self, above: Self) -> Self {
        Self {
            timeout: above.timeout.or(self.timeout),
            memory: above.memory.or(self.memory),
            cpus: above.cpus.or(self.cpus),
            pids: above.pids.or(self.pids),
            disk: above.disk.or(self.disk),
            waive: add(self.waive, above.waive),
        }
    }
}

impl NetworkLayer {
    fn stack(mut self, above: Self) -> Self {
        self.rule
            .retain(|rule| above.rule.iter().all(|newer| newer.host != rule.host));
        Self {
            allow: add(self.allow, above.allow),
            ask: add(self.ask, above.ask),
            deny: [self.deny, above.deny].concat(),
            resolve: add(self.resolve, above.resolve),
            publish: add(self.publish, above.publish),
            rule: [self.rule, above.rule].concat(),
        }
    }
}
