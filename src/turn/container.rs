//! Gets a turn its container: a spare if one fits, and otherwise a new one.

use futures::future::OptionFuture;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::supervise::Guest;
use super::{images, spares};
use crate::engine::{
    self, Confinement, Container, Docker, Engine, Image, Info, Launch, has_guest_for,
};
use crate::error::{Code, Context, Error, Result};
use crate::policy::{Boundary, ImageChoice, Limits, Name, Pin};
use crate::state::State;
use crate::state::lease::Lease;
use crate::state::trees::{Copy, Tree};
use crate::wire::link::Link;

/// All that goes into the request for a container. Grants don't, which is what makes spares possible.
#[derive(Clone, Serialize, Deserialize)]
pub struct Shape {
    pub image: Pin,
    pub limits: Limits,
    #[serde(default)]
    pub boundary: Boundary,
    pub tree: Option<Tree>,
    /// The session's id.
    pub session: Option<Name>,
}

/// What a receipt says of where its turn ran.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Facts {
    pub engine: Option<String>,
    pub image_id: Option<String>,
    pub cpus: Option<f64>,
    #[serde(default)]
    pub confinement: Confinement,
}

pub struct Started {
    pub id: String,
    pub guest: Guest,
    /// The container is labelled with this lease's name, if it was a spare.
    pub as_spare: Option<Lease>,
    pub was_refilled: bool,
}

impl Shape {
    pub fn key(&self, engine: &Docker) -> String {
        // The time and the disk are watched while the turn runs.
        let limits = Limits {
            timeout_ms: None,
            disk_bytes: 0,
            ..self.limits
        };
        let described = serde_json::json!([
            engine.fingerprint(),
            Self {
                limits,
                ..self.clone()
            }
        ]);
        hex::encode(&Sha256::digest(described.to_string())[..16])
    }
}

/// An engine that is fit, and the image on it.
pub(super) struct Ground {
    info: Info,
    image: Image,
    limits: Limits,
}

impl Ground {
    pub async fn check(
        state: &State,
        engine: &Engine,
        choice: &ImageChoice,
        shape: &Shape,
        facts: &mut Facts,
    ) -> Result<Self> {
        if state.is_dry_run {
            return Err(Error::usage(
                "a dry run starts no container",
                "leave `--dry-run` out",
            ));
        }
        let (info, image) = tokio::join!(
            engine.recent_info(state),
            tokio::time::timeout(images::ANSWER_WITHIN, images::find(state, engine, choice))
        );
        let mut info = info?;
        if info.check_for(&shape.boundary).is_err() {
            // It may have been given what it lacked.
            info = engine.info().await?;
        }
        facts.engine = Some(info.name());
        info.check_for(&shape.boundary)?;
        let (_, image) = image.context(
            Code::EngineFailed,
            || "the engine did not describe the image",
        )??;
        images::warn_if_foreign(&info, &image);
        has_guest_for(state, &info.architecture)?;
        let limits = Limits {
            cpus: shape.limits.cpus.min(info.cpus.map_or(f64::MAX, f64::from)),
            ..shape.limits
        };
        (facts.image_id, facts.cpus) = (Some(image.id.clone()), Some(limits.cpus));
        Ok(Self {
            info,
            image,
            limits,
        })
    }

    pub fn launch<'a>(
        &'a self,
        lease: &'a Lease,
        shape: &'a Shape,
        copy: Option<&'a Copy>,
    ) -> Launch<'a> {
        let (
            Self {
                info,
                image,
                limits,
            },
            Shape {
                boundary,
                tree,
                session,
                ..
            },
        ) = (self, shape);
        Launch {
            lease,
            info,
            image,
            limits,
            boundary,
            tree: tree.as_ref(),
            copy,
            session: session.as_ref(),
        }
    }

    /// A guest on the files of the lease's earlier container. `None` if the engine has lost them.
    pub async fn reopen(
        &self,
        engine: &Engine,
        lease: &Lease,
        shape: &Shape,
    ) -> Result<Option<Guest>> {
        let launch = self.launch(lease, shape, None);
        let container = match &shape.session {
            Some(session) if !engine.has_session(session).await? => None,
            Some(_) => {
                engine.clean_up(&lease.turn).await?;
                Some(engine.launch(&launch).await?)
            }
            None => engine.reopen(&launch).await?,
        };
        match container {
            Some(container) => {
                greet(
                    engine.docker(),
                    container,
                    shape,
                    None,
                    &mut Facts::default(),
                )
                .await
            }
            None => Ok(None),
        }
    }

    /// A volume that no longer holds the shape's tree is filled again, once.
    pub async fn start(
        &self,
        engine: &Engine,
        lease: &Lease,
        shape: &Shape,
        facts: &mut Facts,
    ) -> Result<Started> {
        let mut spoiled = None;
        loop {
            let copy = shape
                .tree
                .as_ref()
                .zip(engine.docker())
                .map(|(tree, docker)| docker.copy_of(tree, spoiled.as_ref(), lease, &self.image));
            let mut copy = OptionFuture::from(copy).await.transpose()?;
            let container = engine
                .launch(&self.launch(lease, shape, copy.as_ref()))
                .await?;
            let id = container.id.clone();
            if let Some(guest) =
                greet(engine.docker(), container, shape, copy.as_mut(), facts).await?
            {
                return Ok(Started {
                    id,
                    guest,
                    as_spare: None,
                    was_refilled: spoiled.is_some(),
                });
            }
            engine.remove_container(&id).await?;
            if std::mem::replace(&mut spoiled, copy).is_some() {
                return Err(Error::new(
                    Code::EngineFailed,
                    "the engine's volume doesn't hold what was put there",
                ));
            }
        }
    }
}

/// `None` if the container's tree is not as it was filled.
async fn greet(
    keeper: Option<&Docker>,
    container: Container,
    shape: &Shape,
    copy: Option<&mut Copy>,
    facts: &mut Facts,
) -> Result<Option<Guest>> {
    facts.confinement = container.confinement.clone();
    let link = Link::open(container.pipe.incoming, container.pipe.outgoing);
    let (guest, saw) = Guest::greet(link, container.confinement, copy.is_some()).await?;
    // A pod's limits are the kubelet's to set, and another runtime has control groups of its own.
    if keeper.is_some() && shape.boundary.runtime.is_none() {
        match engine::check_applied(&saw.limits, &shape.limits, &shape.boundary) {
            Ok(lacking) => facts.confinement.waived.extend(lacking),
            Err(error) => {
                guest.close().await;
                return Err(error);
            }
        }
    }
    let kept = keeper.zip(shape.tree.as_ref()).zip(copy);
    if kept.map_or(Ok(true), |((keeper, tree), copy)| {
        keeper.is_intact(tree, copy, saw.tree)
    })? {
        return Ok(Some(guest));
    }
    guest.close().await;
    Ok(None)
}

/// A spare that fails in any way is left for the sweep. Nothing of the turn has been sent to it.
pub(super) async fn from_spare(
    state: &State,
    engine: &Engine,
    shape: &Shape,
    facts: &mut Facts,
) -> Option<Started> {
    let docker = engine.docker()?;
    let (lease, mut spare) = spares::claim(state, &shape.key(docker))?;
    let greeting = async {
        let (id, confinement) = (spare.container.clone(), spare.facts.confinement.clone());
        let container = Container {
            pipe: docker.attach(&id).await.ok()?,
            id,
            confinement,
        };
        greet(
            Some(docker),
            container,
            shape,
            spare.copy.as_mut(),
            &mut spare.facts,
        )
        .await
        .ok()?
    };
    let guest = tokio::time::timeout(spares::ANSWERS_WITHIN, greeting)
        .await
        .ok()??;
    *facts = spare.facts;
    Some(Started {
        id: spare.container,
        guest,
        as_spare: Some(lease),
        was_refilled: false,
    })
}
