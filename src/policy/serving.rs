//! Which provider an agent's calls go to, in a turn that has a cloud.

use std::collections::BTreeSet;

use super::{Layer, Providers};
use crate::error::{Error, Result};

/// Takes from `granted` each provider that would get the agent's calls in the place of the cloud that
/// the user named last. With `--agent claude --provider bedrock`, Anthropic is not granted, and needs no key.
pub fn leave_agent_to_cloud(
    providers: &Providers,
    layer: &Layer,
    granted: &mut BTreeSet<String>,
) -> Result<()> {
    let (named, last) = (
        layer.model.named_providers(),
        layer.model.last_named_providers(),
    );
    granted.retain(|name| named.contains(name) || providers.cloud_for(name, &named).is_none());

    let Some(agent) = layer.agent.as_ref().map(|agent| &agent.0) else {
        return Ok(());
    };
    let maker = &agent.provider;
    if last.contains(maker) {
        return Ok(());
    }
    if let Some(chosen) = providers.cloud_for(maker, &last) {
        granted.remove(maker);
        while let Some(other) = providers.cloud_for(maker, granted)
            && other.name != chosen.name
        {
            granted.remove(&other.name);
        }
        return Ok(());
    }
    // Whoever names a cloud doesn't expect their code to go to the model's maker.
    let mut clouds = providers.iter().filter(|provider| provider.cloud.is_some());
    match clouds.find(|cloud| last.contains(&cloud.name)) {
        Some(cloud) if granted.contains(maker) => Err(Error::usage(
            format!(
                "{} can't serve the agent {}, whose calls would go to {maker}",
                cloud.name, agent.name
            ),
            format!("choose another agent or cloud; or, to allow that, add `--provider {maker}`"),
        )),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::{Agent, Limits, Text};

    /// What is granted with these providers in a policy, and those on the command line.
    fn granted(agent: &str, in_policy: &[&str], typed: &[&str]) -> String {
        let naming = |names: &[&str]| {
            let mut layer = Layer::default();
            let names = Vec::from_iter(names.iter().map(|name| Text::parse(name).unwrap()));
            layer.model.providers = Some(names).filter(|names| !names.is_empty());
            layer
        };
        let mut policy = naming(in_policy);
        policy.agent = Agent::built_in(agent).map(Text);
        let layer = Layer::default().stack(policy).stack(naming(typed));
        let mut granted = layer.resolve(Limits::default(), &|_| Vec::new()).providers;
        match leave_agent_to_cloud(&Providers::default(), &layer, &mut granted) {
            Ok(()) => Vec::from_iter(granted).join(" "),
            Err(_) => "refused".into(),
        }
    }

    #[test]
    fn the_cloud_that_is_named_last_serves_the_agent_or_the_turn_is_refused() {
        for (agent, in_policy, typed, expected) in [
            ("claude", &[][..], &["bedrock"][..], "bedrock"),
            ("claude", &["anthropic"], &["bedrock"], "bedrock"),
            ("claude", &["bedrock"], &["vertex"], "vertex"),
            (
                "claude",
                &["azure", "openai"],
                &["bedrock"],
                "azure bedrock openai",
            ),
            ("claude", &["bedrock"], &["mistral"], "bedrock mistral"),
            ("claude", &["bedrock"], &["anthropic"], "anthropic bedrock"),
            (
                "claude",
                &["anthropic", "bedrock"],
                &[],
                "anthropic bedrock",
            ),
            ("codex", &["azure"], &["vertex"], "azure vertex"),
            ("codex", &[], &["vertex", "openai"], "openai vertex"),
            ("codex", &[], &["vertex"], "refused"),
            ("codex", &["openai"], &["vertex"], "refused"),
            ("vibe", &["bedrock"], &[], "refused"),
        ] {
            let granted = granted(agent, in_policy, typed);
            assert_eq!(granted, expected, "{agent} {in_policy:?} {typed:?}");
        }
    }
}
