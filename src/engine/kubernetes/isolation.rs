//! Seals a pod with a NetworkPolicy. A cluster may accept one and enforce nothing, so each pod proves its own.

use serde_json::{Value, json};

use super::api::{Detail, NETWORK_POLICIES, PODS};
use super::{APPLY_MANIFEST, Cluster, NETWORK, documents, items, text};
use crate::engine::Launch;
use crate::error::{Code, Error, Result};

pub const NETWORK_LABEL: &str = "agentnode.network";
const ALLOW_SEALING: &str = "or use a namespace whose Pod Security level is `privileged`, where a pod takes its own network down";

/// Which of the shipped policies selects a pod.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Sealed,
    Probing,
    Canary,
}

impl Stage {
    pub fn label(self) -> &'static str {
        ["sealed", "probing", "canary"][self as usize]
    }
}

fn unsealable(cause: impl std::fmt::Display, fix: &str) -> Error {
    Error::new(
        Code::HardeningDropped,
        format!("the pod can't take its network down here, and {cause}"),
    )
    .fix(format!("{fix}; {ALLOW_SEALING}"))
}

impl Cluster {
    /// The same pod reaches the canary, is sealed, and then doesn't, while the canary still answers.
    pub(super) async fn start_under_policy(
        &self,
        launch: &Launch<'_>,
        guest: &[String],
    ) -> Result<Value> {
        let policies = self.provide_policies().await?;
        let mut labels = self.pod(launch, guest, Stage::Sealed)["metadata"]["labels"].take();
        check_no_opening(&policies, &labels)?;
        let (pod, canary) = self.start_pair(launch, guest).await?;
        let [name, canary_name] = [&pod, &canary].map(|pod| text(&pod["metadata"]["name"]));
        let finds = async |from: &str, wanted: &str| {
            self.ask(from, &["reach", text(&canary["status"]["podIP"]), wanted])
                .await
                .map(|found| found == wanted)
        };
        let unproved = || {
            unsealable(
                "its canary can't be reached, so a NetworkPolicy can't be proved",
                "let agentnode's pods reach each other",
            )
        };
        finds(name, "open")
            .await?
            .then_some(())
            .ok_or_else(unproved)?;
        let change = json!({"metadata": {"labels": {NETWORK_LABEL: Stage::Sealed.label()}}});
        labels = self
            .api
            .patch(PODS, name, &change)
            .await
            .map_err(self.api.failed("seal the pod"))?["metadata"]["labels"]
            .take();
        let unenforced = || {
            unsealable(
                "the cluster doesn't enforce NetworkPolicy: a sealed pod reached its canary",
                "install a network plug-in that enforces it",
            )
        };
        finds(name, "closed")
            .await?
            .then_some(())
            .ok_or_else(unenforced)?;
        finds(canary_name, "open")
            .await?
            .then_some(())
            .ok_or_else(unproved)?;
        // A canary that had only paused would be reached now.
        finds(name, "still-closed")
            .await?
            .then_some(())
            .ok_or_else(unenforced)?;
        // Again, with any label that the cluster added.
        check_no_opening(
            &self.api.list(NETWORK_POLICIES, "", Detail::Whole).await?,
            &labels,
        )?;
        self.remove_container(canary_name).await?;
        Ok(pod.clone())
    }

    /// Returns those that were there before.
    async fn provide_policies(&self) -> Result<Vec<Value>> {
        let present = self.api.list(NETWORK_POLICIES, "", Detail::Whole).await?;
        let is_missing = |policy: &Value| {
            present
                .iter()
                .all(|known| known["metadata"]["name"] != policy["metadata"]["name"])
        };
        for policy in documents(NETWORK).into_iter().filter(is_missing) {
            match self.api.create(NETWORK_POLICIES, &policy).await {
                Err(failure) if failure.is_for_lack_of_rights() => {
                    return Err(unsealable(
                        format!(
                            "the NetworkPolicy {} is missing",
                            text(&policy["metadata"]["name"])
                        ),
                        APPLY_MANIFEST,
                    ));
                }
                created => drop(created.map_err(self.api.failed("create a NetworkPolicy"))?),
            }
        }
        Ok(present)
    }
}

/// Policies add up, and one that opens some other place would not show on the canary.
fn check_no_opening(policies: &[Value], labels: &Value) -> Result<()> {
    let opens = |spec: &Value| {
        let has_rules = |kind: &Value| !items(&spec[text(kind).to_lowercase()]).is_empty();
        selects(&spec["podSelector"], labels) && items(&spec["policyTypes"]).iter().any(has_rules)
    };
    if let Some(policy) = policies.iter().find(|policy| opens(&policy["spec"])) {
        let cause = format!(
            "the NetworkPolicy {} would let traffic through",
            text(&policy["metadata"]["name"])
        );
        return Err(unsealable(
            cause,
            &format!("have it leave out pods with the label {NETWORK_LABEL}"),
        ));
    }
    Ok(())
}

fn selects(selector: &Value, labels: &Value) -> bool {
    let holds = |term: &Value| {
        let value = &labels[text(&term["key"])];
        match text(&term["operator"]) {
            "In" => items(&term["values"]).contains(value),
            "NotIn" => !items(&term["values"]).contains(value),
            "Exists" => !value.is_null(),
            "DoesNotExist" => value.is_null(),
            _ => true,
        }
    };
    selector["matchLabels"]
        .as_object()
        .into_iter()
        .flatten()
        .all(|(key, value)| labels[key] == *value)
        && items(&selector["matchExpressions"]).iter().all(holds)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_policy_that_opens_anything_to_a_sealed_pod_is_found() {
        let labels = json!({NETWORK_LABEL: "sealed"});
        let shipped = documents(NETWORK);
        assert!(shipped.len() == 3 && check_no_opening(&shipped, &labels).is_ok());
        let is_refused = |selector: Value| {
            let policy = json!({"spec": {"podSelector": selector, "policyTypes": ["Egress"], "egress": [{}]}});
            check_no_opening(&[policy], &labels).is_err()
        };
        let term = |operator| json!({"matchExpressions": [{"key": NETWORK_LABEL, "operator": operator, "values": ["sealed"]}]});
        assert_eq!(
            ["In", "Exists", "NotIn", "DoesNotExist"].map(|operator| is_refused(term(operator))),
            [true, true, false, false]
        );
        assert!(is_refused(json!({})) && !is_refused(json!({"matchLabels": {"app": "web"}})));
    }
}
