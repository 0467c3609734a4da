//! Removes what turns made. Only things with this state directory's owner label are touched.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use bollard::query_parameters::{
    ListContainersOptionsBuilder, ListVolumesOptionsBuilder, RemoveContainerOptionsBuilder,
};

use super::{
    ANSWER_WITHIN, ClientError, Docker, GUEST_HASH, OWNER_LABEL, ROLE_LABEL, TURN_LABEL, failed,
    found, status_of, support,
};
use crate::error::Result;
use crate::policy::Name;

/// Deleting a full workspace takes the engine a while.
const REMOVAL_WITHIN: Duration = Duration::from_secs(120);

/// A name, and the labels.
type Listed = (String, HashMap<String, String>);

fn patience_with(status: Option<u16>) -> Duration {
    match status {
        // The engine is already removing it.
        Some(409) => REMOVAL_WITHIN,
        // Podman fails if the container stops by itself meanwhile.
        Some(500) => REMOVAL_WITHIN / 10,
        _ => Duration::ZERO,
    }
}

impl Docker {
    /// Returns when the container and its own volumes are gone.
    pub async fn remove_container(&self, id: &str) -> Result<()> {
        self.remove_but_for_named_volumes(id).await?;
        let names = super::podman::own_volumes(id);
        let removals = names.iter().map(|name| self.remove_volume_once_free(name));
        futures::future::try_join_all(removals)
            .await
            .map(drop)
            .map_err(failed("remove a volume"))
    }

    async fn remove_but_for_named_volumes(&self, id: &str) -> Result<()> {
        let started = Instant::now();
        loop {
            let options = RemoveContainerOptionsBuilder::new()
                .force(true)
                .v(true)
                .build();
            match found(self.client.remove_container(id, Some(options)).await) {
                Err(error) if started.elapsed() < patience_with(status_of(&error)) => {
                    tokio::time::sleep((started.elapsed() / 8).max(Duration::from_millis(3))).await;
                }
                answer => return answer.map(drop).map_err(failed("remove a container")),
            }
        }
    }

    /// The workspace stays.
    pub(super) async fn remove_containers_of(&self, turn: &Name) -> Result<()> {
        for (id, _) in self.containers(&format!("{TURN_LABEL}={turn}")).await? {
            self.remove_but_for_named_volumes(&id).await?;
        }
        Ok(())
    }

    pub async fn clean_up(&self, turn: &Name) -> Result<()> {
        self.remove_containers_of(turn).await?;
        let label = format!("{TURN_LABEL}={turn}");
        for (name, _) in self.volumes(&label).await? {
            self.remove_volume_once_free(&name)
                .await
                .map_err(failed("remove a volume"))?;
        }
        Ok(())
    }

    pub async fn turns_present(&self) -> Result<BTreeSet<Name>> {
        // An engine that crashes as it removes a container keeps the volumes.
        let (containers, volumes) =
            tokio::try_join!(self.containers(TURN_LABEL), self.volumes(TURN_LABEL))?;
        Ok(containers
            .iter()
            .chain(&volumes)
            .filter_map(|(_, labels)| Name::parse(labels.get(TURN_LABEL)?).ok())
            .collect())
    }

    /// Removes `all` support volumes, or those of images that are gone and of other versions of agentnode.
    /// One that is in use stays, and one that is needed again is made again.
    pub async fn remove_support(&self, all: bool) -> Result<()> {
        for (name, labels) in self
            .volumes(&format!("{ROLE_LABEL}={}", support::ROLE))
            .await?
        {
            let image = labels
                .get(support::IMAGE_LABEL)
                .and_then(|id| crate::policy::Pin::parse(id).ok());
            let image_present = match image {
                Some(image) => self.image(&image).await?.is_some(),
                None => false,
            };
            if all || !image_present || !name.contains(&GUEST_HASH[..12]) {
                self.remove_volume_if_unused(&name).await;
            }
        }
        Ok(())
    }

    fn ours(&self, label: &str) -> HashMap<&str, Vec<String>> {
        HashMap::from([(
            "label",
            vec![
                format!("{OWNER_LABEL}={}", self.state.owner()),
                label.to_owned(),
            ],
        )])
    }

    /// Podman lists what matches either filter.
    fn is_ours(&self, labels: &HashMap<String, String>, label: &str) -> bool {
        let has = |(key, value)| labels.get(key).is_some_and(|found| found == value);
        has((OWNER_LABEL, self.state.owner()))
            && label
                .split_once('=')
                .map_or(labels.contains_key(label), has)
    }

    async fn containers(&self, label: &str) -> Result<Vec<Listed>> {
        let options = ListContainersOptionsBuilder::new()
            .all(true)
            .filters(&self.ours(label))
            .build();
        let started = Instant::now();
        let listed = loop {
            match self.client.list_containers(Some(options.clone())).await {
                // For a moment, Podman has a container in a state that Docker's API lacks.
                Err(ClientError::JsonDataError { .. } | ClientError::JsonSerdeError { .. })
                    if started.elapsed() < ANSWER_WITHIN =>
                {
                    tokio::time::sleep(ANSWER_WITHIN / 100).await
                }
                listed => break listed.map_err(failed("list containers"))?,
            }
        };
        let named = listed
            .into_iter()
            .filter_map(|container| container.id.zip(container.labels));
        Ok(named
            .filter(|(_, labels)| self.is_ours(labels, label))
            .collect())
    }

    pub(super) async fn volumes(&self, label: &str) -> Result<Vec<Listed>> {
        self.volumes_matching(label, self.ours(label)).await
    }

    /// Those that no container has, running or not.
    pub(super) async fn unused_volumes(&self, label: &str) -> Result<Vec<Listed>> {
        // With a second filter, Podman would list what matches either.
        self.volumes_matching(label, HashMap::from([("dangling", vec!["true".into()])]))
            .await
    }

    async fn volumes_matching(
        &self,
        label: &str,
        filters: HashMap<&str, Vec<String>>,
    ) -> Result<Vec<Listed>> {
        let options = ListVolumesOptionsBuilder::new().filters(&filters).build();
        let listed = self
            .client
            .list_volumes(Some(options))
            .await
            .map_err(failed("list volumes"))?;
        let named = listed
            .volumes
            .into_iter()
            .flatten()
            .map(|volume| (volume.name, volume.labels));
        Ok(named
            .filter(|(_, labels)| self.is_ours(labels, label))
            .collect())
    }
}
