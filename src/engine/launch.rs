//! Starts a sealed container, and hands back the pipe to its guest.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};

use bollard::container::{AttachContainerResults, LogOutput};
use bollard::models::{ContainerCreateBody, HostConfig, Mount};
use bollard::query_parameters::{
    AttachContainerOptionsBuilder, CreateContainerOptionsBuilder, InspectContainerOptions, StartContainerOptions,
};
use bytes::Bytes;
use futures::StreamExt;
use futures::stream::BoxStream;
use tokio::io::AsyncWrite;

use super::archive::Archive;
use super::hardening::{self, USER_ID};
use super::support::{Support, volume_mount};
use super::{Engine, Image, failed};
use crate::error::{Code, Error, Result};
use crate::policy::Limits;
use crate::state::lease::Lease;
use crate::state::trees::{Copy, Tree};
use crate::wire::message::WRITABLE;

const MAX_LAST_WORDS: usize = 1024;

pub struct Launch<'a> {
    pub lease: &'a Lease,
    pub image: &'a Image,
    pub limits: &'a Limits,
    /// The engine's.
    pub architecture: &'a str,
    pub tree: Option<(&'a Tree, &'a Copy)>,
    /// The id of the session whose volumes it gets.
    pub session: Option<&'a crate::policy::Name>,
}

/// Drop both ends of the pipe before removing it: the engine hangs while they are open.
pub struct Container {
    pub id: String,
    pub incoming: BoxStream<'static, io::Result<Bytes>>,
    pub outgoing: Pin<Box<dyn AsyncWrite + Send>>,
}

impl Engine {
    /// After an error, `clean_up` removes whatever was made.
    pub async fn launch(&self, launch: &Launch<'_>) -> Result<Container> {
        if let Some(support) = self.existing_support(launch.image).await? {
            match self.start(launch, &support).await {
                // The volume may be still filling, or left half filled. No command has been sent yet.
                Err(error) if error.code == Code::EngineFailed => self.clean_up(&launch.lease.turn).await?,
                result => return result,
            }
        }
        self.start(launch, &self.prepare_support(launch).await?).await
    }

    /// Starts one that nobody is attached to. Returns its id.
    pub async fn launch_spare(&self, launch: &Launch<'_>) -> Result<String> {
        let support = self.existing_support(launch.image).await?;
        let support = support.ok_or_else(|| Error::new(Code::EngineFailed, "no turn has used this image yet"))?;
        let (id, request) = self.create(launch, &support, "spare").await?;
        self.check_and_furnish(launch, &id, &request, &support).await?;
        self.docker
            .start_container(&id, None::<StartContainerOptions>)
            .await
            .map_err(failed("start the container"))
            .map(|()| id)
    }

    pub async fn attach(&self, id: &str) -> Result<Container> {
        let options = AttachContainerOptionsBuilder::new().stream(true).stdin(true).stdout(true).stderr(true).build();
        let attached =
            self.docker.attach_container(id, Some(options)).await.map_err(failed("attach to the container"))?;
        Ok(pipe_to(id.into(), attached))
    }

    async fn start(&self, launch: &Launch<'_>, support: &Support) -> Result<Container> {
        let (id, request) = self.create(launch, support, "turn").await?;
        tracing::debug!("created");
        let ((), container) =
            tokio::try_join!(self.check_and_furnish(launch, &id, &request, support), self.attach(&id))?;
        self.docker.start_container(&id, None::<StartContainerOptions>).await.map_err(failed("start the container"))?;
        tracing::debug!(id, "started");
        Ok(container)
    }

    async fn create(
        &self,
        launch: &Launch<'_>,
        support: &Support,
        role: &str,
    ) -> Result<(String, ContainerCreateBody)> {
        let labels = self.labels(role, Some(&launch.lease.turn));
        let mut mounts = read_only_mounts(launch.image, support);
        mounts.extend(WRITABLE.map(|dir| {
            let kept = launch.session.and_then(|session| self.session_mount(session, dir, support.is_ready(dir)));
            kept.unwrap_or_else(|| volume_mount(None, dir, false, support.is_ready(dir), &labels))
        }));
        mounts.extend(launch.tree.map(|(tree, copy)| self.tree_mount(tree, copy, true)));
        let request = ContainerCreateBody {
            cmd: Some(vec![role.into()]),
            ..hardening::request(&launch.image.id, launch.limits, mounts, labels)
        };
        let name = format!("agentnode-{}-{}", &self.state.owner()[..8], launch.lease.turn);
        launch.lease.touch();
        let options = CreateContainerOptionsBuilder::new().name(&name).build();
        let id = self
            .docker
            .create_container(Some(options), request.clone())
            .await
            .map_err(failed("create the container"))?
            .id;
        Ok((id, request))
    }

    async fn check_and_furnish(
        &self,
        launch: &Launch<'_>,
        id: &str,
        request: &ContainerCreateBody,
        support: &Support,
    ) -> Result<()> {
        let created = self.docker.inspect_container(id, None::<InspectContainerOptions>).await;
        let dropped = hardening::dropped(request, &created.map_err(failed("inspect the container"))?);
        if !dropped.is_empty() {
            return Err(Error::new(Code::HardeningDropped, format!("the engine dropped {}", dropped.join(", ")))
                .fix("use an engine that keeps every setting; `agentnode sandbox doctor` checks one"));
        }
        self.hand_over_volumes(launch, id, support).await
    }

    /// A new volume belongs to root, and only a container with a writable root can change that.
    async fn hand_over_volumes(&self, launch: &Launch<'_>, container: &str, support: &Support) -> Result<()> {
        if WRITABLE.iter().all(|dir| support.is_ready(dir)) {
            return Ok(());
        }
        let mut archive = Archive::default();
        for dir in WRITABLE {
            archive.directory(dir, if dir.ends_with("/tmp") { 0o1777 } else { 0o755 }, USER_ID);
        }
        let shared = HostConfig { volumes_from: Some(vec![container.into()]), ..Default::default() };
        let loader = self.loader(launch.lease, &launch.image.id, shared).await?;
        loader.write("/", archive).await?;
        loader.remove().await
    }
}

fn read_only_mounts(image: &Image, support: &Support) -> Vec<Mount> {
    let mut mounts = vec![volume_mount(Some(&support.volume), "/etc", true, false, &support.labels)];
    // Left alone, a VOLUME of the image would be writable, and outside the disk limit.
    let declared =
        image.volumes.iter().enumerate().filter(|(_, dir)| *dir != "/etc" && !WRITABLE.contains(&dir.as_str()));
    mounts.extend(declared.map(|(index, dir)| {
        volume_mount(Some(&format!("{}-{index}", support.volume)), dir, true, true, &support.labels)
    }));
    mounts
}

/// The guest's stdout is the wire. Its stderr says why it died, and becomes the pipe's last error.
fn pipe_to(id: String, attached: AttachContainerResults) -> Container {
    let last_words = Arc::new(Mutex::new(Vec::new()));
    let heard = Arc::clone(&last_words);
    let wire = attached.output.filter_map(move |output| {
        std::future::ready(match output {
            Ok(LogOutput::StdOut { message }) => Some(Ok(message)),
            Ok(LogOutput::StdErr { message }) => {
                let mut heard = heard.lock().unwrap_or_else(PoisonError::into_inner);
                let room = MAX_LAST_WORDS - heard.len();
                heard.extend(message.iter().take(room));
                None
            }
            Ok(_) => Some(Err(io::Error::other("the engine cut the wire mid-frame"))),
            Err(error) => Some(Err(io::Error::other(error))),
        })
    });
    let ending = futures::stream::once(async move {
        let words = last_words.lock().unwrap_or_else(PoisonError::into_inner);
        let words = String::from_utf8_lossy(&words);
        Err(io::Error::other(if words.is_empty() { "the container stopped" } else { words.trim() }))
    });
    Container { id, incoming: wire.chain(ending).boxed(), outgoing: attached.input }
}
