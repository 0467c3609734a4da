//! Keeps a call of a tool that the policy doesn't list from reaching the agent.

use std::collections::BTreeMap;

use crate::policy::ModelLayer;

/// The state of the tool list over one reply.
pub struct Filter {
    pub(super) policy: ModelLayer,
    /// The broker asked for a last chunk with the usage, which the agent doesn't expect.
    pub(super) hides_usage: bool,
    blocked: Vec<String>,
    /// By a call's place in the reply: its place among those that passed, or `None`.
    pub(super) calls: BTreeMap<(u64, u64), Option<u64>>,
}

impl Filter {
    pub fn new(policy: &ModelLayer, hides_usage: bool) -> Self {
        Self {
            policy: policy.clone(),
            hides_usage,
            blocked: Vec::new(),
            calls: BTreeMap::new(),
        }
    }

    pub fn newly_blocked(&mut self) -> Vec<String> {
        std::mem::take(&mut self.blocked)
    }

    /// `None` if the call may pass; otherwise the text that stands in its place.
    pub(super) fn check(
        &mut self,
        place: (u64, u64),
        namespace: Option<&str>,
        name: &str,
    ) -> Option<String> {
        if name.is_empty() || !self.policy.allows_tool(namespace, name) {
            self.calls.insert(place, None);
            self.blocked.push(name.to_owned());
            return Some(format!(
                "[agentnode: the tool `{name}` is not allowed, so this call was not made.]"
            ));
        }
        let position = self
            .calls
            .iter()
            .filter(|(other, passed)| other.0 == place.0 && **other != place && passed.is_some())
            .count() as u64;
        self.calls.insert(place, Some(position));
        None
    }

    pub(super) fn is_blocked(&self, place: (u64, u64)) -> bool {
        self.calls.get(&place) == Some(&None)
    }

    pub(super) fn blocked_all(&self, choice: u64) -> bool {
        !self.calls.is_empty()
            && self
                .calls
                .iter()
                .all(|(place, passed)| place.0 != choice || passed.is_none())
    }
}
