//! Starts a turn's pod, sealed one way or the other, and hands back the pipe to its guest.

use serde_json::Value;

use super::api::{Detail, Failure, PODS};
use super::isolation::Stage;
use super::waiting::{self, Start};
use super::{Cluster, as_label, pod, text};
use crate::engine::{Confinement, Container, Launch, NetworkIsolation, ROLE_LABEL, TURN_LABEL};
use crate::error::{Code, Error, Result};

impl Cluster {
    pub(in crate::engine) async fn launch(&self, launch: &Launch<'_>) -> Result<Container> {
        let (guest, ()) = tokio::try_join!(self.provide_guest(), self.provide_claim(launch))?;
        let (pod, isolation) = match self.start(launch, &guest).await? {
            Start::Running(pod) => (pod, NetworkIsolation::InterfacesDown),
            Start::Unsealed(cause) => {
                tracing::debug!(cause, "the pod can't seal itself");
                (
                    self.start_under_policy(launch, &guest).await?,
                    NetworkIsolation::NetworkPolicy,
                )
            }
        };
        let id = text(&pod["metadata"]["name"]).to_owned();
        if let Some(tree) = launch.tree {
            self.fill(&id, tree).await?;
        }
        let confinement = Confinement {
            network: Some(isolation),
            counts_processes: true,
            ..Confinement::default()
        };
        Ok(Container {
            pipe: self.exec(&id, &["relay"]).await?,
            id,
            confinement,
        })
    }

    /// The pod itself, whose guest has ended the command and waits.
    pub(in crate::engine) async fn reopen(&self, launch: &Launch<'_>) -> Result<Option<Container>> {
        let selector = self.ours(&format!(
            "{TURN_LABEL}={},{ROLE_LABEL}=turn",
            as_label(&launch.lease.turn)
        ));
        let pods = self.api.list(PODS, &selector, Detail::Whole).await?;
        let Some(pod) = pods.iter().find(|pod| pod["status"]["phase"] == "Running") else {
            return Ok(None);
        };
        let id = text(&pod["metadata"]["name"]).to_owned();
        // No command is started on it, so it may have an interface.
        let isolation = NetworkIsolation::NetworkPolicy;
        let confinement = Confinement {
            network: Some(isolation),
            counts_processes: true,
            ..Confinement::default()
        };
        Ok(Some(Container {
            pipe: self.exec(&id, &["relay-again"]).await?,
            id,
            confinement,
        }))
    }

    async fn start(&self, launch: &Launch<'_>, guest: &[String]) -> Result<Start> {
        let Some(pod) = self.create(launch, guest, Stage::Sealed).await? else {
            return Ok(Start::Unsealed("it is not admitted".into()));
        };
        let name = text(&pod["metadata"]["name"]).to_owned();
        let start = self.wait_until_running(pod).await?;
        if matches!(start, Start::Unsealed(_)) {
            self.remove_container(&name).await?;
        }
        Ok(start)
    }

    /// The turn's pod, not yet sealed, and its canary.
    pub(super) async fn start_pair(
        &self,
        launch: &Launch<'_>,
        guest: &[String],
    ) -> Result<(Value, Value)> {
        // Otherwise a batch could fill a quota with halves that wait for each other.
        static ONE_AT_A_TIME: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
        let (pod, canary) = {
            let _turn = ONE_AT_A_TIME.lock().await;
            (
                self.create(launch, guest, Stage::Probing).await?,
                self.create(launch, guest, Stage::Canary).await?,
            )
        };
        let running = async |pod: Option<Value>| match self
            .wait_until_running(pod.unwrap_or_default())
            .await?
        {
            Start::Running(pod) => Ok(pod),
            Start::Unsealed(cause) => Err(Error::new(Code::EngineFailed, cause)),
        };
        tokio::try_join!(running(pod), running(canary))
    }

    /// `None` if a pod that seals itself is not admitted.
    async fn create(
        &self,
        launch: &Launch<'_>,
        guest: &[String],
        stage: Stage,
    ) -> Result<Option<Value>> {
        let asked = self.pod(launch, guest, stage);
        let name = text(&asked["metadata"]["name"]);
        launch.lease.touch();
        let admitted = match self.create_when_there_is_room(PODS, &asked).await {
            Ok(Some(admitted)) => admitted,
            // The client repeats a request that the server was too busy to answer.
            Ok(None) => self
                .api
                .get(PODS, name, Detail::Whole)
                .await?
                .unwrap_or_default(),
            Err(Failure::Refused { message, .. })
                if message.contains("RuntimeClass") && message.ends_with("not found") =>
            {
                let wanted = text(&asked["spec"]["runtimeClassName"]);
                return Err(Error::new(
                    Code::EngineUnsupported,
                    format!("the cluster has no runtime `{wanted}`"),
                )
                .fix("name one that `kubectl get runtimeclasses` lists"));
            }
            Err(Failure::Refused { message, .. }) if message.contains(waiting::OVER_QUOTA) => {
                return Err(Error::new(Code::EngineFull, format!("the namespace has no room for the pod: {message}"))
                    .fix("lower `--memory`, `--cpus` or `--disk`, run fewer turns at once, or have the quota raised"));
            }
            Err(failure)
                if stage == Stage::Sealed
                    && matches!(failure.status(), Some(400 | 403 | 422))
                    && !failure.is_for_lack_of_rights() =>
            {
                return Ok(None);
            }
            Err(failure) => return Err(self.api.failed("create the pod")(failure)),
        };
        tracing::debug!(name, "created");
        pod::check(&asked, &admitted)?;
        Ok(Some(admitted))
    }
}
