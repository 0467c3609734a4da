//! Waits, for a bounded time, on a quota and on a pod, and says what became of one that failed.

use std::time::{Duration, Instant};

use futures::StreamExt;
use serde_json::Value;

use super::api::{Detail, Failure, PODS};
use super::pod::amount;
use super::{Cluster, items, text};
use crate::error::{Code, Error, Result};
use crate::wire::pod::NOT_SEALED;

pub const OVER_QUOTA: &str = "exceeded quota";
/// Once it has a node, a pod gets this many times the wait for one. A large image may have to be pulled.
const PATIENCE_TO_START: u32 = 5;
const LONGEST_PAUSE: Duration = Duration::from_secs(3);
/// A watch may be cut without a word.
const LOOK_AGAIN_AFTER: Duration = Duration::from_secs(10);
/// The node reports a container's end after the wire has broken.
const NEWS_ARRIVES_WITHIN: Duration = Duration::from_secs(3);
const NO_IMAGE: [&str; 2] = ["ErrImageNeverPull", "InvalidImageName"];
const NO_PULL: [&str; 2] = ["ErrImagePull", "ImagePullBackOff"];
/// A pull that failed in other words, as over the node's rate, is tried again by the node.
const NEVER_PULLED: [&str; 6] = [
    "not found",
    "denied",
    "unauthorized",
    "forbidden",
    "no such host",
    "manifest unknown",
];
const NO_CONTAINER: [&str; 3] = [
    "CreateContainerConfigError",
    "CreateContainerError",
    "RunContainerError",
];

pub enum Start {
    Running(Value),
    /// It may not take its interfaces down, or can't. No pod is left.
    Unsealed(String),
}

fn states(pod: &Value) -> impl Iterator<Item = &Value> {
    let statuses = ["initContainerStatuses", "containerStatuses"]
        .into_iter()
        .flat_map(|list| items(&pod["status"][list]));
    statuses.map(|status| &status["state"])
}

fn condition<'a>(pod: &'a Value, kind: &str) -> Option<&'a Value> {
    items(&pod["status"]["conditions"])
        .iter()
        .find(|condition| condition["type"] == kind)
}

fn told(status: &Value) -> String {
    let parts = [text(&status["reason"]), text(&status["message"]).trim()];
    parts
        .into_iter()
        .filter(|part| !part.is_empty())
        .collect::<Vec<_>>()
        .join(": ")
}

/// Why a pod has ended, or is about to.
fn ending(pod: &Value) -> Option<String> {
    let disruption =
        condition(pod, "DisruptionTarget").filter(|condition| condition["status"] == "True");
    let failure = states(pod)
        .map(|state| &state["terminated"])
        .find(|end| end.is_object() && end["exitCode"] != 0);
    match (disruption, failure) {
        _ if pod["status"]["reason"].is_string() => {
            Some(format!("its node ended the pod ({})", told(&pod["status"])))
        }
        (Some(disruption), _) => Some(format!("the pod was evicted ({})", told(disruption))),
        _ if pod["metadata"]["deletionTimestamp"].is_string() => Some(GONE.into()),
        (_, Some(end)) => Some(format!(
            "the pod stopped with status {} ({})",
            end["exitCode"],
            told(end)
        )),
        _ => None,
    }
}

const GONE: &str = "the pod was evicted or deleted";

/// `None` while there is still hope.
fn judge(pod: &Value) -> Option<Result<Start>> {
    let waiting = |reasons: &[&str]| {
        states(pod)
            .map(|state| &state["waiting"])
            .find(|status| reasons.contains(&text(&status["reason"])))
    };
    let first = &pod["status"]["initContainerStatuses"][0]["state"]["terminated"];
    if first["exitCode"] == NOT_SEALED {
        return Some(Ok(Start::Unsealed(told(first))));
    }
    let is_final = |waiting: &&Value| {
        NEVER_PULLED
            .iter()
            .any(|words| text(&waiting["message"]).to_lowercase().contains(words))
    };
    if let Some(waiting) = waiting(&NO_IMAGE).or(waiting(&NO_PULL).filter(is_final)) {
        return Some(Err(Error::new(Code::ImageMissing, format!("the node doesn't have the image: {}", told(waiting)))
            .fix("push it to a registry that the nodes can pull from, and pin it: `agentnode sandbox pull REPO@sha256:DIGEST --as NAME`")));
    }
    let has_ended = || {
        ["Succeeded", "Failed"]
            .contains(&text(&pod["status"]["phase"]))
            .then(|| "it ended".to_owned())
    };
    if let Some(cause) = ending(pod)
        .or(waiting(&NO_CONTAINER).map(told))
        .or_else(has_ended)
    {
        return Some(Err(Error::new(
            Code::EngineFailed,
            format!("the pod did not start: {cause}"),
        )
        .fix("run `agentnode sandbox doctor`")));
    }
    let running = items(&pod["status"]["containerStatuses"])
        .iter()
        .filter(|status| status["state"]["running"].is_object());
    (running.count() == items(&pod["spec"]["containers"]).len())
        .then(|| Ok(Start::Running(pod.clone())))
}

/// Whether a quota's refusal is of something that would fit if nothing else were there.
fn may_fit_later(message: &str) -> bool {
    let amounts = |heading: &str| {
        let list = message
            .split_once(heading)
            .and_then(|(_, rest)| rest.split(' ').next())
            .unwrap_or_default();
        list.split(',')
            .filter_map(|pair| Some(amount(pair.split_once('=')?.1)))
            .collect::<Vec<_>>()
    };
    message.contains(OVER_QUOTA)
        && amounts("requested: ")
            .into_iter()
            .zip(amounts("limited: "))
            .all(|(asked, most)| asked <= most)
}

impl Cluster {
    pub(super) async fn create_when_there_is_room(
        &self,
        kind: &str,
        object: &Value,
    ) -> Result<Option<Value>, Failure> {
        let started = Instant::now();
        loop {
            let answer = self.api.create(kind, object).await;
            let is_passing = matches!(&answer, Err(Failure::Refused { status, message })
                // A new namespace gets its account and its quota's first count a moment later.
                if *status == 409 || may_fit_later(message) || message.contains("status unknown for quota") || message.contains("looking up service account"));
            if !is_passing || started.elapsed() > self.patience() {
                return answer;
            }
            tokio::time::sleep((started.elapsed() / 2).clamp(LONGEST_PAUSE / 15, LONGEST_PAUSE))
                .await;
        }
    }

    pub(super) async fn wait_until_running(&self, mut pod: Value) -> Result<Start> {
        let name = text(&pod["metadata"]["name"]).to_owned();
        let started = Instant::now();
        loop {
            let mut changes = self
                .api
                .changes_of(&pod)
                .await
                .map_err(self.api.failed("watch the pod"))?;
            loop {
                if let Some(verdict) = judge(&pod) {
                    return verdict;
                }
                let limit = self.patience()
                    * if pod["spec"]["nodeName"].is_string() {
                        PATIENCE_TO_START
                    } else {
                        1
                    };
                let left = limit
                    .checked_sub(started.elapsed())
                    .ok_or_else(|| too_late(&pod, limit))?;
                let Ok(Some(later)) =
                    tokio::time::timeout(left.min(LOOK_AGAIN_AFTER), changes.next()).await
                else {
                    break;
                };
                pod = later;
            }
            tokio::time::sleep(LONGEST_PAUSE / 15).await;
            let gone = || Error::new(Code::EngineFailed, format!("{GONE} before it started"));
            pod = self
                .api
                .get(PODS, &name, Detail::Whole)
                .await?
                .ok_or_else(gone)?;
        }
    }

    pub(in crate::engine) async fn cause_of_loss(&self, id: &str) -> Option<String> {
        let started = Instant::now();
        while started.elapsed() < NEWS_ARRIVES_WITHIN {
            let cause = match self.api.get(PODS, id, Detail::Whole).await {
                Ok(pod) => pod.as_ref().map_or(Some(GONE.into()), ending),
                Err(error) => Some(format!("the link to the pod is lost, and {error}")),
            };
            if cause.is_some() {
                return cause;
            }
            tokio::time::sleep(NEWS_ARRIVES_WITHIN / 10).await;
        }
        None
    }
}

fn too_late(pod: &Value, limit: Duration) -> Error {
    let name = text(&pod["metadata"]["name"]);
    let seconds = limit.as_secs();
    if pod["spec"]["nodeName"].is_string() {
        let cause = states(pod)
            .map(|state| told(&state["waiting"]))
            .find(|cause| !cause.is_empty())
            .unwrap_or_default();
        return Error::new(
            Code::EngineFailed,
            format!(
                "the pod did not start on {} in {seconds} s: {cause}",
                text(&pod["spec"]["nodeName"])
            ),
        )
        .fix(format!(
            "see why with `kubectl get events --field-selector involvedObject.name={name}`"
        ));
    }
    let cause = condition(pod, "PodScheduled").map_or("no scheduler has looked at it".into(), told);
    Error::new(Code::EngineFull, format!("no node took the pod in {seconds} s: {cause}"))
        .fix("lower `--memory`, check `kubernetes.node_selector` and `storage_class` in the settings, or raise `kubernetes.wait_seconds`")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_could_ever_fit_waits_for_a_quota() {
        let refusal = |asked| {
            format!(
                "exceeded quota: q, requested: limits.memory={asked},pods=1, used: limits.memory=1Gi,pods=2, limited: limits.memory=2Gi,pods=2"
            )
        };
        assert!(may_fit_later(&refusal("2048Mi")));
        assert!(!may_fit_later(&refusal("2112Mi")) && !may_fit_later("violates PodSecurity"));
    }
}
