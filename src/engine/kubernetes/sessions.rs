//! The volume claim in which a session keeps its workspace and its `HOME`.

use serde_json::json;

use super::api::{CLAIMS, Detail};
use super::{Cluster, text};
use crate::engine::{Launch, SESSION_LABEL};
use crate::error::Result;
use crate::policy::Name;

pub fn claim_name(session: &Name) -> String {
    format!("agentnode-session-{session}")
}

impl Cluster {
    pub(super) async fn provide_claim(&self, launch: &Launch<'_>) -> Result<()> {
        let Some(session) = launch.session else {
            return Ok(());
        };
        // A quota that is full refuses even a claim that exists.
        if self.has_session(session).await? {
            return Ok(());
        }
        let mut metadata = self.metadata(&claim_name(session), "session", None);
        metadata["labels"][SESSION_LABEL] = json!(session);
        let claim = json!({"metadata": metadata, "spec": {
            "accessModes": ["ReadWriteOnce"],
            "storageClassName": self.settings.storage_class,
            "resources": {"requests": {"storage": format!("{}Gi", launch.limits.disk_bytes.div_ceil(1 << 30))}},
        }});
        self.create_when_there_is_room(CLAIMS, &claim)
            .await
            .map(drop)
            .map_err(self.api.failed("claim a volume"))
    }

    pub(in crate::engine) async fn has_session(&self, session: &Name) -> Result<bool> {
        let claim = self
            .api
            .get(CLAIMS, &claim_name(session), Detail::Metadata)
            .await?;
        Ok(claim.is_some_and(|claim| claim["metadata"]["deletionTimestamp"].is_null()))
    }

    pub(in crate::engine) async fn remove_session(&self, session: &Name) -> Result<()> {
        self.api.delete(CLAIMS, &claim_name(session)).await
    }

    /// A session's first turn has a claim before it has a record, so one that a pod has is left out.
    pub(in crate::engine) async fn lasting_volumes(&self) -> Result<Vec<(String, String)>> {
        let claims = self
            .api
            .list(CLAIMS, &self.ours(SESSION_LABEL), Detail::Metadata)
            .await?;
        let in_use = self.claims_in_use().await?;
        let named = claims
            .iter()
            .map(|claim| &claim["metadata"])
            .filter(|claim| claim["deletionTimestamp"].is_null());
        let named = named.map(|claim| {
            (
                text(&claim["name"]).to_owned(),
                text(&claim["labels"][SESSION_LABEL]).to_owned(),
            )
        });
        Ok(named.filter(|(name, _)| !in_use.contains(name)).collect())
    }

    /// A name from a lockfile may be anyone's.
    pub(in crate::engine) async fn remove_volume_if_unused(&self, name: &str) -> bool {
        let is_ours = self
            .lasting_volumes()
            .await
            .is_ok_and(|all| all.iter().any(|(own, _)| own == name));
        is_ours && self.api.delete(CLAIMS, name).await.is_ok()
    }
}
