//! Removes turns' pods. Only those with this state directory's owner label are touched.

use std::collections::BTreeSet;

use super::api::{Detail, PODS};
use super::{Cluster, as_label, items, text};
use crate::engine::TURN_LABEL;
use crate::error::Result;
use crate::policy::Name;

impl Cluster {
    pub(in crate::engine) async fn remove_container(&self, id: &str) -> Result<()> {
        self.api.delete(PODS, id).await
    }

    pub(in crate::engine) async fn clean_up(&self, turn: &Name) -> Result<()> {
        for pod in self
            .api
            .list(
                PODS,
                &self.ours(&format!("{TURN_LABEL}={}", as_label(turn))),
                Detail::Metadata,
            )
            .await?
        {
            self.remove_container(text(&pod["metadata"]["name"]))
                .await?;
        }
        Ok(())
    }

    pub(in crate::engine) async fn turns_present(&self) -> Result<BTreeSet<Name>> {
        let pods = self
            .api
            .list(PODS, &self.ours(TURN_LABEL), Detail::Metadata)
            .await?;
        Ok(pods
            .iter()
            .filter_map(|pod| Name::parse(text(&pod["metadata"]["annotations"][TURN_LABEL])).ok())
            .collect())
    }

    pub(super) async fn claims_in_use(&self) -> Result<BTreeSet<String>> {
        let pods = self
            .api
            .list(PODS, &self.ours(TURN_LABEL), Detail::Whole)
            .await?;
        let volumes = pods.iter().flat_map(|pod| items(&pod["spec"]["volumes"]));
        Ok(volumes
            .map(|volume| text(&volume["persistentVolumeClaim"]["claimName"]).into())
            .collect())
    }
}
