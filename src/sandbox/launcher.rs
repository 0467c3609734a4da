//! Checks the engine and the image, starts a container, and checks that from the inside.

use serde::{Deserialize, Serialize};

use super::guest::Guest;
use super::image;
use super::runner::Runner;
use super::spec::ContainerSpec;
use crate::engine::{self, Confinement, Container, Engine, Image, Info, Launch, has_guest_for};
use crate::error::{Code, Context, Error, Result};
use crate::policy::{Limits, Pin};
use crate::state::lease::Lease;
use crate::state::trees::TreeVolume;

/// Where a container ran, for the receipt. It is filled in as each part is learnt, so that a
/// refused turn has what was known.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Placement {
    pub engine: Option<String>,
    #[serde(skip)]
    pub image: Option<Pin>,
    pub image_id: Option<String>,
    /// The limit, lowered to what the engine has.
    pub cpus: Option<f64>,
    #[serde(default)]
    pub confinement: Confinement,
}

/// An engine that is fit for a spec, and has its image.
pub struct Launcher<'a> {
    pub(super) engine: &'a Engine,
    pub(super) spec: &'a ContainerSpec,
    info: Info,
    image: Image,
    limits: Limits,
}

pub(super) struct Started {
    pub container: String,
    pub guest: Guest,
    /// Whether the package's volume had to be filled again.
    pub was_refilled: bool,
}

impl<'a> Launcher<'a> {
    pub async fn check(
        runner: &Runner,
        engine: &'a Engine,
        spec: &'a ContainerSpec,
        placement: &mut Placement,
    ) -> Result<Self> {
        if runner.is_dry_run {
            return Err(Error::usage(
                "a dry run starts no container",
                "leave `--dry-run` out",
            ));
        }
        let state = &runner.state;
        let choice = spec.image_choice();
        let finding =
            tokio::time::timeout(image::ANSWER_WITHIN, image::find(state, engine, &choice));
        let (info, found) = tokio::join!(engine.recent_info(state), finding);
        let mut info = info?;
        if info.check_for(&spec.boundary).is_err() {
            // It may have been given what it lacked.
            info = engine.info().await?;
        }
        placement.engine = Some(info.name());
        info.check_for(&spec.boundary)?;
        let (_, image) = found.context(
            Code::EngineFailed,
            || "the engine did not describe the image",
        )??;
        image::warn_if_foreign(&info, &image);
        has_guest_for(state, &info.architecture)?;

        let mut limits = spec.limits;
        if let Some(cpus) = info.cpus {
            limits.cpus = limits.cpus.min(cpus.into());
        }
        placement.image = Some(spec.image.clone());
        placement.image_id = Some(image.id.clone());
        placement.cpus = Some(limits.cpus);
        Ok(Self {
            engine,
            spec,
            info,
            image,
            limits,
        })
    }

    pub(super) fn request<'b>(
        &'b self,
        lease: &'b Lease,
        tree_volume: Option<&'b TreeVolume>,
    ) -> Launch<'b> {
        Launch {
            lease,
            info: &self.info,
            image: &self.image,
            limits: &self.limits,
            boundary: &self.spec.boundary,
            tree: self.spec.tree.as_ref(),
            tree_volume,
            session: self.spec.session.as_ref(),
            underlay: self.spec.underlay.as_ref(),
            more_writable: &self.spec.writable,
            is_build: self.spec.is_build,
        }
    }

    /// A volume that no longer holds the spec's package is filled again, once.
    pub(super) async fn start(&self, lease: &Lease, placement: &mut Placement) -> Result<Started> {
        let mut spoiled = None;
        loop {
            let mut volume = None;
            if let Some(tree) = &self.spec.tree
                && self.engine.capabilities().keeps_trees
            {
                volume = Some(
                    self.engine
                        .tree_volume(tree, spoiled.as_ref(), lease, &self.image)
                        .await?,
                );
            }
            let container = self
                .engine
                .launch(&self.request(lease, volume.as_ref()))
                .await?;
            let id = container.id.clone();
            if let Some(guest) = inspect(
                self.engine,
                container,
                self.spec,
                volume.as_mut(),
                placement,
            )
            .await?
            {
                return Ok(Started {
                    container: id,
                    guest,
                    was_refilled: spoiled.is_some(),
                });
            }
            self.engine.remove_container(&id).await?;
            if spoiled.is_some() {
                return Err(Error::new(
                    Code::EngineFailed,
                    "the engine's volume doesn't hold what was put there",
                ));
            }
            spoiled = volume;
        }
    }

    /// A guest on the files of the lease's earlier container. `None` if the engine has lost them.
    pub(super) async fn reopen(&self, lease: &Lease) -> Result<Option<Started>> {
        let request = self.request(lease, None);
        let container = match &self.spec.session {
            Some(session) if !self.engine.has_session(session).await? => None,
            Some(_) => {
                self.engine.clean_up(&lease.turn).await?;
                Some(self.engine.launch(&request).await?)
            }
            None => self.engine.reopen(&request).await?,
        };
        let Some(container) = container else {
            return Ok(None);
        };
        let id = container.id.clone();
        let guest = inspect(
            self.engine,
            container,
            self.spec,
            None,
            &mut Placement::default(),
        )
        .await?;
        Ok(guest.map(|guest| Started {
            container: id,
            guest,
            was_refilled: false,
        }))
    }
}

/// Greets the guest, and compares what it finds with what was asked for. Engines drop what they
/// can't do, often silently. `None` if the package's volume is not as it was filled.
pub(super) async fn inspect(
    engine: &Engine,
    container: Container,
    spec: &ContainerSpec,
    tree_volume: Option<&mut TreeVolume>,
    placement: &mut Placement,
) -> Result<Option<Guest>> {
    placement.confinement = container.confinement.clone();
    let (guest, survey) = Guest::greet(
        container.pipe,
        &container.confinement,
        tree_volume.is_some(),
        spec.is_build,
    )
    .await?;
    // Another runtime has control groups of its own.
    if engine.capabilities().shows_kernel_limits && spec.boundary.runtime.is_none() {
        match engine::check_applied(&survey.limits, &spec.limits, &spec.boundary) {
            Ok(lacking) => placement.confinement.waived.extend(lacking),
            Err(error) => {
                guest.link.close().await;
                return Err(error);
            }
        }
    }
    if let Some(tree) = &spec.tree
        && let Some(volume) = tree_volume
        && !engine.is_intact(tree, volume, survey.tree)?
    {
        guest.link.close().await;
        return Ok(None);
    }
    Ok(Some(guest))
}
