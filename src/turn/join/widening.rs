//! `allow`: more hosts for a turn that is running, within the ceiling as it is now.

use std::collections::BTreeSet;

use serde_json::Value;

use super::listener::Asker;
use super::live::Live;
use super::protocol::{Answer, Widening};
use crate::error::{Code, Context, Error, Result};
use crate::policy::FromText;
use crate::policy::network::{Grant, Host, Names, Pattern};
use crate::receipt::Widened;
use crate::state::policies;
use crate::turn::plan::briefing;
use crate::{blocking, workspace};

impl Widening {
    fn hosts_of_preset(&self, name: &str) -> Vec<Pattern> {
        let hosts = self.presets.get(name).into_iter().flatten();
        hosts.filter_map(|host| Pattern::parse(host).ok()).collect()
    }

    fn hosts(&self) -> Result<Vec<Pattern>> {
        let mut hosts = Vec::new();
        for grant in &self.grants {
            match Grant::from_text(grant)? {
                Grant::Hosts(patterns) => hosts.extend(patterns),
                Grant::Preset(name) => hosts.extend(self.hosts_of_preset(&name)),
            }
        }
        Ok(hosts)
    }
}

impl Live<'_> {
    pub(super) async fn allow(&self, mut widening: Widening, asker: &mut Asker) -> Result<Answer> {
        let (notices, allowed) = self.widen(&mut widening)?;
        for notice in notices {
            asker.tell(Answer::Notice(notice)).await;
        }
        let mut files = self.handle.blocking_files(false)?;
        let session = self.plan.session.clone();
        let finishing = blocking::run(move || {
            if let Some(session) = session {
                session.allow(&allowed)?;
            }
            // Its answer also shows that the guest is listening.
            workspace::send(None, [], &widening.home_files, &mut files).context(
                Code::WorkspaceFailed,
                || "the hosts are allowed, but the turn could not be told",
            )
        });
        finishing.await.map(|()| Answer::Done)
    }

    /// Returns what the ceiling cut, and the grants to record. It adds to the files that the turn is to get.
    fn widen(&self, widening: &mut Widening) -> Result<(Vec<String>, Vec<Value>)> {
        let hosts = widening.hosts()?;
        let mirrors: Vec<_> = widening
            .mirrors
            .iter()
            .filter_map(|name| Host::parse(name).ok())
            .collect();
        let ceiling = policies::ceiling(self.state)?;
        let mut added = self.added();
        for host in &hosts {
            if let (Names::Exact(name), Some(port)) = (&host.names, host.port)
                && name.is_localhost()
                && added.ports.uses(port)
            {
                return Err(Error::usage(
                    format!("{host} can't be allowed, as the turn publishes that port"),
                    "use another port for one of them",
                ));
            }
        }
        let checked = ceiling.widen(&added.policy, &hosts, &mirrors, &|name| {
            widening.hosts_of_preset(name)
        })?;
        added.policy = checked.granted;
        self.handle.listen(self.plan.egress.widen(&added.policy));

        let trust = self.plan.egress.trust();
        for (name, value) in trust.env.into_iter().chain(widening.env.drain(..)) {
            if !self.plan.policy.env.contains(&name) {
                added.env.insert(name, value.into());
            }
        }
        if !self.plan.has_trust {
            widening.home_files.extend(trust.home_files);
        }
        widening.home_files.push(briefing::as_file(&added.policy));
        let presets = widening
            .grants
            .iter()
            .filter(|grant| matches!(Grant::from_text(grant), Ok(Grant::Preset(_))));
        let allowed: BTreeSet<_> = presets
            .cloned()
            .chain(hosts.iter().map(ToString::to_string))
            .collect();
        let allowed: Vec<_> = allowed.into_iter().map(Value::from).collect();
        added
            .widened
            .push(Widened::now("network.allow", allowed.clone().into()));
        Ok((checked.notices, allowed))
    }
}
