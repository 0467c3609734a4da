//! Starts a sealed container, and hands back the pipe to its guest.

use std::io;

use bollard::container::LogOutput;
use bollard::models::{ContainerCreateBody, HostConfig, Mount};
use bollard::query_parameters::{
    AttachContainerOptionsBuilder, CreateContainerOptionsBuilder, InspectContainerOptions,
    StartContainerOptions,
};
use futures::StreamExt;

use super::archive::Archive;
use super::support::{Support, volume_mount};
use super::{
    ClientError, Docker, Launch, environments, failed, found, hardening, podman, underlays,
};
use crate::engine::info::Product;
use crate::engine::{Confinement, Container, Piece, Pipe, wire_of};
use crate::error::{Code, Error, Result};
use crate::wire::etc::USER_ID;
use crate::wire::message::{WORKSPACE, WRITABLE};

impl Docker {
    /// Podman now and then fails a request while it serves others, and tells of a limit that it lacks only by
    /// failing. No command has been sent yet, so it is asked again.
    pub(in crate::engine) async fn launch(&self, launch: &Launch<'_>) -> Result<Container> {
        let mut info = launch.info.clone();
        let mut retries = 2;
        loop {
            let error = match self
                .launch_once(&Launch {
                    info: &info,
                    ..*launch
                })
                .await
            {
                Err(error)
                    if error.code == Code::EngineFailed && info.product == Product::Podman =>
                {
                    error
                }
                result => return result,
            };
            let lacking = podman::limits_named_in(&error.message);
            if lacking
                .iter()
                .any(|limit| !info.missing_limits.contains(limit))
            {
                info.missing_limits.extend(lacking);
                info.check_limits(launch.boundary)?;
            } else if retries == 0 {
                return Err(error);
            } else {
                retries -= 1;
            }
            self.clean_up(&launch.lease.turn).await?;
        }
    }

    async fn launch_once(&self, launch: &Launch<'_>) -> Result<Container> {
        if let Some(support) = self.existing_support(launch.image).await? {
            match self.start(launch, &support).await {
                // The volume may be still filling, or left half filled. No command has been sent yet.
                Err(error) if error.code == Code::EngineFailed => {
                    self.clean_up(&launch.lease.turn).await?
                }
                result => return result,
            }
        }
        self.start(launch, &self.prepare_support(launch).await?)
            .await
    }

    /// Unlike `launch`, this never clears up to try again, which would take the workspace too.
    pub(in crate::engine) async fn reopen(&self, launch: &Launch<'_>) -> Result<Option<Container>> {
        self.remove_containers_of(&launch.lease.turn).await?;
        // The engine would make an empty one, and every file would seem deleted.
        let name = self.container_name(launch);
        let workspace = match underlays::lower(launch, WORKSPACE) {
            Some(_) => underlays::upper(&name, WORKSPACE),
            None => podman::own_volume(&name, WORKSPACE),
        };
        if found(self.client.inspect_volume(&workspace).await)
            .map_err(failed("inspect a volume"))?
            .is_none()
        {
            return Ok(None);
        }
        self.start(launch, &self.prepare_support(launch).await?)
            .await
            .map(Some)
    }

    fn container_name(&self, launch: &Launch<'_>) -> String {
        format!(
            "agentnode-{}-{}",
            &self.state.owner()[..8],
            launch.lease.turn
        )
    }

    /// Starts one that nobody is attached to. Returns its id.
    pub async fn launch_spare(&self, launch: &Launch<'_>) -> Result<(String, Confinement)> {
        let support = self.existing_support(launch.image).await?;
        let support = support
            .ok_or_else(|| Error::new(Code::EngineFailed, "no turn has used this image yet"))?;
        let (id, request) = self.create(launch, &support, "spare").await?;
        let confinement = self
            .check_and_furnish(launch, &id, &request, &support)
            .await?;
        self.client
            .start_container(&id, None::<StartContainerOptions>)
            .await
            .map_err(failed("start the container"))?;
        Ok((id, confinement))
    }

    pub async fn attach(&self, id: &str) -> Result<Pipe> {
        let options = AttachContainerOptionsBuilder::new()
            .stream(true)
            .stdin(true)
            .stdout(true)
            .stderr(true)
            .build();
        let attached = self
            .client
            .attach_container(id, Some(options))
            .await
            .map_err(failed("attach to the container"))?;
        let pieces = attached
            .output
            .map(|output| match output.map_err(io::Error::other)? {
                LogOutput::StdOut { message } => Ok(Piece::Wire(message)),
                LogOutput::StdErr { message } => Ok(Piece::Complaint(message)),
                _ => Err(io::Error::other("the engine cut the wire mid-frame")),
            });
        Ok(Pipe {
            incoming: wire_of(pieces),
            outgoing: attached.input,
        })
    }

    pub(in crate::engine) async fn cause_of_loss(&self, id: &str) -> Option<String> {
        let asking = self
            .client
            .inspect_container(id, None::<InspectContainerOptions>);
        match tokio::time::timeout(super::ANSWER_WITHIN, asking)
            .await
            .map(found)
        {
            Ok(Ok(container)) => container?
                .state?
                .oom_killed?
                .then(|| "it ran out of memory".into()),
            Ok(Err(ClientError::JsonDataError { .. } | ClientError::JsonSerdeError { .. })) => None,
            _ => Some("the engine no longer answers".into()),
        }
    }

    async fn start(&self, launch: &Launch<'_>, support: &Support) -> Result<Container> {
        let (id, request) = self.create(launch, support, "turn").await?;
        tracing::debug!("created");
        let (confinement, pipe) = tokio::try_join!(
            self.check_and_furnish(launch, &id, &request, support),
            self.attach(&id)
        )?;
        self.client
            .start_container(&id, None::<StartContainerOptions>)
            .await
            .map_err(failed("start the container"))?;
        tracing::debug!(id, "started");
        Ok(Container {
            id,
            pipe,
            confinement,
        })
    }

    async fn create(
        &self,
        launch: &Launch<'_>,
        support: &Support,
        role: &str,
    ) -> Result<(String, ContainerCreateBody)> {
        let labels = self.labels(role, Some(&launch.lease.turn));
        let name = self.container_name(launch);
        let is_podman = launch.info.product == Product::Podman;
        if is_podman && launch.underlay.is_some() {
            return Err(Error::new(
                Code::EngineUnsupported,
                "Podman is given no underlay",
            ));
        }
        let mut mounts = read_only_mounts(launch, support);
        if is_podman {
            mounts.extend(support.file_mounts(launch.is_build));
        }
        for dir in hardening::writable_dirs(launch) {
            if let Some(lower) = underlays::lower(launch, dir) {
                mounts.extend(underlays::mounts(&name, dir, lower, support, &labels));
                continue;
            }
            let kept = launch
                .session
                .and_then(|session| self.session_mount(session, dir, support.is_ready(dir)));
            // A volume with a name outlives its container, so a killed runner's changes can still be gathered.
            let has_name = dir == WORKSPACE || (is_podman && !support.is_ready(dir));
            let own = has_name.then(|| podman::own_volume(&name, dir));
            mounts.push(kept.unwrap_or_else(|| {
                volume_mount(own.as_deref(), dir, false, support.is_ready(dir), &labels)
            }));
        }
        mounts.extend(
            launch
                .tree
                .zip(launch.tree_volume)
                .map(|(tree, copy)| self.tree_mount(tree, copy, true)),
        );
        launch.lease.touch();
        if is_podman {
            self.make_volumes(&mounts).await?;
        }
        let request = ContainerCreateBody {
            cmd: Some(vec![role.into()]),
            labels: Some(labels),
            ..hardening::request(launch, mounts)
        };
        let options = CreateContainerOptionsBuilder::new().name(&name).build();
        self.client
            .create_container(Some(options), request.clone())
            .await
            .map_err(failed("create the container"))?;
        Ok((name, request))
    }

    async fn check_and_furnish(
        &self,
        launch: &Launch<'_>,
        id: &str,
        request: &ContainerCreateBody,
        support: &Support,
    ) -> Result<Confinement> {
        let created = self
            .client
            .inspect_container(id, None::<InspectContainerOptions>)
            .await;
        let waived = hardening::check(
            launch,
            request,
            &created.map_err(failed("inspect the container"))?,
        )?;
        self.hand_over_volumes(launch, id, support).await?;
        // Another runtime's processes may not be the kernel's.
        Ok(Confinement {
            waived,
            network: None,
            counts_processes: launch.boundary.runtime.is_some(),
        })
    }

    /// A new volume belongs to root, and only a container with a writable root can change that.
    async fn hand_over_volumes(
        &self,
        launch: &Launch<'_>,
        container: &str,
        support: &Support,
    ) -> Result<()> {
        let dirs = hardening::writable_dirs(launch);
        // An overlay has its upper part's owner. Unmounting the overlay itself would wait for the whole disk.
        let mut uppers = Vec::new();
        for dir in dirs
            .iter()
            .filter(|dir| underlays::lower(launch, dir).is_some())
        {
            let labels = self.labels("turn", Some(&launch.lease.turn));
            uppers.push(volume_mount(
                Some(&underlays::upper(container, dir)),
                dir,
                false,
                false,
                &labels,
            ));
        }
        if (dirs.iter().all(|dir| support.is_ready(dir)) && uppers.is_empty())
            || launch.info.product == Product::Podman
            || launch.is_build
        {
            return Ok(());
        }
        let mut archive = Archive::default();
        for dir in dirs {
            let mode = match dir {
                // A database refuses a directory that others can read.
                _ if !WRITABLE.contains(&dir) => 0o700,
                _ if dir.ends_with("/tmp") => 0o1777,
                _ => 0o755,
            };
            archive.directory(dir, mode, USER_ID.into());
        }
        let shared = HostConfig {
            volumes_from: Some(vec![container.into()]),
            mounts: Some(uppers),
            ..Default::default()
        };
        let loader = self.loader(launch.lease, &launch.image.id, shared).await?;
        loader.write("/", archive).await?;
        loader.remove().await
    }
}

fn read_only_mounts(launch: &Launch<'_>, support: &Support) -> Vec<Mount> {
    let mut mounts = vec![volume_mount(
        Some(&support.volume),
        if launch.is_build {
            environments::SUPPORT
        } else {
            "/etc"
        },
        true,
        false,
        &support.labels,
    )];
    // Left alone, a VOLUME of the image would be writable, and outside the disk limit.
    let writable = hardening::writable_dirs(launch);
    let declared = launch
        .image
        .config
        .iter()
        .flat_map(|config| &config.volumes);
    let declared = declared
        .enumerate()
        .filter(|(_, dir)| *dir != "/etc" && !writable.contains(&dir.as_str()));
    mounts.extend(declared.map(|(index, dir)| {
        volume_mount(
            Some(&format!("{}-{index}", support.volume)),
            dir,
            true,
            true,
            &support.labels,
        )
    }));
    mounts
}
