//! Kubernetes: a pod a turn. `docs/reference/kubernetes.md` describes the pod, and its seal.
//!
//! A cluster's admission may change a pod, so what was admitted is compared with what was asked for.
//! Start reading at `pod.rs`, and then `isolation.rs`, which keeps a pod off the network.

mod api;
mod cleanup;
pub mod cronjob;
mod exec;
mod guest;
mod isolation;
mod launch;
mod pod;
mod sessions;
mod waiting;

use std::collections::BTreeSet;
use std::time::Duration;

use hyper::Method;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::info::{Product, Seccomp, rust_name};
use super::{Image, Info, OWNER_LABEL, ROLE_LABEL, TURN_LABEL};
use crate::error::{Code, Error, Result};
use crate::policy::{Name, Pin};
use crate::state::{State, config};
use api::Api;
pub(super) use api::server_of;

const ACCESS: &str = include_str!("../../../policies/kubernetes/access.yaml");
const NETWORK: &str = include_str!("../../../policies/kubernetes/network.yaml");
const APPLY_MANIFEST: &str =
    "have an administrator run `agentnode sandbox manifest | kubectl apply -n NAMESPACE -f -`";
const ARCHITECTURE_LABEL: &str = "kubernetes.io/arch";
const USUAL_WAIT: Duration = Duration::from_secs(120);
const MAX_LABEL: usize = 63;

#[derive(Clone)]
pub struct Cluster {
    api: Api,
    settings: config::Kubernetes,
    state: State,
}

/// The rights and the network policies, for `kubectl apply`.
pub fn manifest() -> String {
    format!("{ACCESS}---\n{NETWORK}")
}

fn documents(shipped: &str) -> Vec<Value> {
    shipped
        .split("\n---\n")
        .filter_map(|document| serde_saphyr::from_str(document).ok())
        .collect()
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// A turn's name may be longer than a label, or end in a way that one can't.
fn as_label(name: &Name) -> String {
    let fits = name.as_str().len() <= MAX_LABEL
        && name
            .as_str()
            .ends_with(|last: char| last.is_ascii_alphanumeric());
    if fits {
        name.to_string()
    } else {
        hex::encode(&Sha256::digest(name.as_str())[..16])
    }
}

impl Cluster {
    pub(super) async fn connect(state: &State, namespace: Option<String>) -> Result<Self> {
        let settings = config::kubernetes(state)?;
        let api = Api::connect(
            settings.context.clone(),
            namespace.or(settings.namespace.clone()),
        )
        .await?;
        Ok(Self {
            api,
            settings,
            state: state.clone(),
        })
    }

    pub(super) fn address(&self) -> String {
        format!("{}, namespace {}", self.api.server, self.api.namespace)
    }

    fn architecture(&self) -> String {
        rust_name(
            self.settings
                .node_selector
                .get(ARCHITECTURE_LABEL)
                .map_or(std::env::consts::ARCH, String::as_str),
        )
    }

    /// How long a turn waits for room in the quota, and for a node.
    fn patience(&self) -> Duration {
        self.settings.wait_seconds.map_or(USUAL_WAIT, |seconds| {
            Duration::from_secs(seconds.get().into())
        })
    }

    pub(super) async fn info(&self) -> Result<Info> {
        let version = self
            .api
            .send(Method::GET, "/version", None)
            .await
            .map_err(self.api.failed("give its version"))?;
        Ok(Info {
            product: Product::Kubernetes,
            version: text(&version["gitVersion"]).trim_start_matches('v').into(),
            architecture: self.architecture(),
            cpus: None,
            os: "linux".into(),
            is_rootless: false,
            missing_limits: BTreeSet::new(),
            fix_for_limits: None,
            runtimes: None,
            seccomp: Seccomp::ByDefault,
        })
    }

    /// Only a node knows whether it has an image, so the pod finds out.
    pub(super) async fn image(&self, pin: &Pin) -> Result<Option<Image>> {
        Ok(Some(Image::undescribed(pin.digest().into(), pin)))
    }

    /// Asks the cluster about each right of the shipped Role.
    pub async fn check_rights(&self) -> Result<()> {
        let shipped = documents(ACCESS);
        let mut questions = Vec::new();
        for rule in shipped
            .iter()
            .flat_map(|document| items(&document["rules"]))
        {
            for resource in items(&rule["resources"]).iter().map(text) {
                let ask = |verb| self.lacks(text(&rule["apiGroups"][0]), resource, text(verb));
                questions.extend(items(&rule["verbs"]).iter().map(ask));
            }
        }
        let lacking: Vec<_> = futures::future::try_join_all(questions)
            .await?
            .into_iter()
            .flatten()
            .collect();
        if lacking.is_empty() {
            return Ok(());
        }
        let cause = format!(
            "in the namespace {}, this user may not {}",
            self.api.namespace,
            lacking.join(", ")
        );
        Err(Error::new(Code::EngineUnavailable, cause)
            .fix(format!("{APPLY_MANIFEST}, and bind its Role to you")))
    }

    async fn lacks(&self, group: &str, resource: &str, verb: &str) -> Result<Option<String>> {
        let (whole, part) = resource.split_once('/').unwrap_or((resource, ""));
        let asked = json!({"namespace": self.api.namespace, "group": group, "resource": whole, "subresource": part, "verb": verb});
        let review = json!({"spec": {"resourceAttributes": asked}});
        let answer = self.api.send(
            Method::POST,
            "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews",
            Some(&review),
        );
        let answer = answer
            .await
            .map_err(self.api.failed("say what this user may do"))?;
        Ok((answer["status"]["allowed"] != true).then(|| format!("{verb} {resource}")))
    }

    fn metadata(&self, name: &str, role: &str, turn: Option<&Name>) -> Value {
        let mut metadata =
            json!({"name": name, "labels": {OWNER_LABEL: self.state.owner(), ROLE_LABEL: role}});
        if let Some(turn) = turn {
            metadata["labels"][TURN_LABEL] = as_label(turn).into();
            metadata["annotations"][TURN_LABEL] = json!(turn);
        }
        metadata
    }

    /// Selects what this state directory made that also has `label`.
    fn ours(&self, label: &str) -> String {
        format!("{OWNER_LABEL}={},{label}", self.state.owner())
    }
}
