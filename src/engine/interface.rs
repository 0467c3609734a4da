//! What every engine does, and how one is reached.

use std::collections::BTreeSet;

use super::container::{Container, Launch};
use super::docker::{Docker, Endpoint};
use super::image::Image;
use super::info::Info;
#[cfg(feature = "kubernetes")]
use super::kubernetes::{self, Cluster};
#[cfg(target_os = "linux")]
use super::native::Native;
use super::selection::{EngineChoice, EngineSelection, Leaning, NATIVE};
use crate::error::{Code, Error, Result};
use crate::policy::{Boundary, Name, Pin};
use crate::state::State;

#[derive(Clone)]
pub enum Engine {
    /// Podman speaks its API too.
    Docker(Docker),
    #[cfg(target_os = "linux")]
    Native(Native),
    #[cfg(feature = "kubernetes")]
    Kubernetes(Cluster),
    #[cfg(test)]
    InMemory(super::memory::InMemory),
}

/// Declares the interface: each engine has a method of that name and shape.
macro_rules! every_engine {
    ($($(#[$doc:meta])* async fn $name:ident(&self $(, $argument:ident: $kind:ty)*) -> $answer:ty;)*) => {
        impl Engine {$(
            $(#[$doc])*
            pub async fn $name(&self $(, $argument: $kind)*) -> $answer {
                match self {
                    Self::Docker(engine) => Box::pin(engine.$name($($argument),*)).await,
                    #[cfg(target_os = "linux")]
                    Self::Native(engine) => Box::pin(engine.$name($($argument),*)).await,
                    #[cfg(feature = "kubernetes")]
                    Self::Kubernetes(engine) => Box::pin(engine.$name($($argument),*)).await,
                    #[cfg(test)]
                    Self::InMemory(engine) => Box::pin(engine.$name($($argument),*)).await,
                }
            }
        )*}
    };
}

every_engine! {
    async fn info(&self) -> Result<Info>;
    async fn image(&self, pin: &Pin) -> Result<Option<Image>>;
    /// After an error, `clean_up` removes whatever was made.
    async fn launch(&self, launch: &Launch<'_>) -> Result<Container>;
    /// A guest on the workspace that the lease's container had, with no process of its command left. `None` if
    /// that is gone. It is never for a session.
    async fn reopen(&self, launch: &Launch<'_>) -> Result<Option<Container>>;
    /// What the engine knows of why a container's wire broke.
    async fn cause_of_loss(&self, id: &str) -> Option<String>;
    async fn remove_container(&self, id: &str) -> Result<()>;
    /// Removes everything of one turn, however far it got.
    async fn clean_up(&self, turn: &Name) -> Result<()>;
    /// The turns of this state directory that have a container or a volume.
    async fn turns_present(&self) -> Result<BTreeSet<Name>>;
    async fn has_session(&self, session: &Name) -> Result<bool>;
    async fn remove_session(&self, session: &Name) -> Result<()>;
    /// The volumes of sessions and of trees that no container has, each with that session's id or that tree's hash.
    async fn lasting_volumes(&self) -> Result<Vec<(String, String)>>;
    /// Whether it is gone.
    async fn remove_volume_if_unused(&self, name: &str) -> bool;
    /// Removes `all` that brings the guest in, or what is out of date. What is in use stays.
    async fn remove_support(&self, all: bool) -> Result<()>;
}

impl Engine {
    pub async fn connect(state: &State, selection: &EngineSelection) -> Result<Self> {
        #[cfg(test)]
        if let Some(engine) = &selection.in_memory {
            return Ok(Self::InMemory(engine.clone()));
        }
        let engine = match selection.choice(state)? {
            EngineChoice::Native => Self::native(state)?,
            EngineChoice::Kubernetes { namespace } => Self::cluster(state, namespace).await?,
            choice => match Self::endpoint(state, selection, &choice).await? {
                Some(endpoint) => Self::Docker(Docker::connect(state, endpoint)?),
                None => Self::native(state)?,
            },
        };
        // The native engine has no context that could change.
        if let Some(earlier) = &selection.address
            && ![earlier, &engine.address()].contains(&&NATIVE.into())
            && *earlier != engine.address()
        {
            let cause = format!(
                "the engine was at {earlier}, and is now at {}",
                engine.address()
            );
            return Err(Error::new(Code::EngineUnavailable, cause)
                .fix("switch the context back, or resume to use the new one"));
        }
        Ok(engine)
    }

    /// Where the daemon is. `None` if the user named none, and the native engine is to be used.
    pub async fn endpoint(
        state: &State,
        selection: &EngineSelection,
        choice: &EngineChoice,
    ) -> Result<Option<Endpoint>> {
        let is_open = *choice == EngineChoice::Auto && cfg!(target_os = "linux");
        if is_open && selection.leaning == Leaning::Native {
            return Ok(None);
        }
        let endpoint = Endpoint::find(state, choice).await?;
        let has_no_daemon = is_open
            && selection.leaning == Leaning::None
            && Endpoint::named(choice)?.is_none()
            && !endpoint.is_listening()
            // Otherwise the user's daemon is merely down, and has their images.
            && (!Info::was_ever_remembered(state) || Self::native_if_used(state).is_some());
        Ok((!has_no_daemon).then_some(endpoint))
    }

    #[cfg(target_os = "linux")]
    fn native(state: &State) -> Result<Self> {
        Ok(Self::Native(Native::new(state)))
    }

    #[cfg(not(target_os = "linux"))]
    fn native(_: &State) -> Result<Self> {
        Err(
            Error::new(Code::EngineUnsupported, "the native engine needs Linux")
                .fix("use `--engine docker`"),
        )
    }

    /// `None` unless this state directory has something of the native engine's.
    pub fn native_if_used(state: &State) -> Option<Self> {
        let engine = Self::native(state).ok()?;
        match &engine {
            #[cfg(target_os = "linux")]
            Self::Native(native) if native.was_used() => Some(engine),
            _ => None,
        }
    }

    #[cfg(feature = "kubernetes")]
    async fn cluster(state: &State, namespace: Option<String>) -> Result<Self> {
        Ok(Self::Kubernetes(
            Box::pin(Cluster::connect(state, namespace)).await?,
        ))
    }

    #[cfg(not(feature = "kubernetes"))]
    async fn cluster(_: &State, _: Option<String>) -> Result<Self> {
        Err(Error::built_without(Code::EngineUnsupported, "kubernetes"))
    }

    /// Tells this engine from others that the same state directory uses.
    pub fn address(&self) -> String {
        match self {
            Self::Docker(docker) => docker.endpoint().url().into(),
            #[cfg(target_os = "linux")]
            Self::Native(_) => NATIVE.into(),
            #[cfg(feature = "kubernetes")]
            Self::Kubernetes(cluster) => cluster.address(),
            #[cfg(test)]
            Self::InMemory(_) => "memory".into(),
        }
    }

    /// As `info`, which is slow, or what that said a short while ago.
    pub async fn recent_info(&self, state: &State) -> Result<Info> {
        let identity = match self {
            Self::Docker(docker) => docker.endpoint().identity(),
            #[cfg(target_os = "linux")]
            Self::Native(native) => return native.recent_info(),
            #[cfg(feature = "kubernetes")]
            Self::Kubernetes(_) => self.address(),
            #[cfg(test)]
            Self::InMemory(_) => self.address(),
        };
        if let Some(known) = Info::remembered(state, &identity) {
            return Ok(known);
        }
        let info = self.info().await?;
        info.remember(state, identity);
        Ok(info)
    }

    /// Whether this user may do all that turns need. Only a cluster grants rights one by one.
    pub async fn check_rights(&self) -> Result<()> {
        #[cfg(feature = "kubernetes")]
        if let Self::Kubernetes(cluster) = self {
            return cluster.check_rights().await;
        }
        Ok(())
    }
}

/// Whether the native engine has each of these images, and can hold a turn to `boundary`.
#[cfg(target_os = "linux")]
pub fn runs_natively(state: &State, images: &[Pin], boundary: &Boundary) -> bool {
    let native = Native::new(state);
    let is_stored = |image| matches!(native.store().find(image), Ok(Some(_)));
    if images.is_empty() || !images.iter().all(is_stored) {
        return false;
    }
    match Endpoint::named(&EngineChoice::Auto) {
        // The user may have chosen another machine to keep turns off this one.
        Ok(Some(named)) if !named.url().starts_with("unix://") => false,
        Err(_) => false,
        Ok(named) => {
            let can_enforce = native
                .recent_info()
                .is_ok_and(|info| info.check_for(boundary).is_ok());
            // With that daemon down, the native engine's refusal is the one to act on.
            can_enforce || named.is_some_and(|named| !named.is_listening())
        }
    }
}

#[cfg(not(target_os = "linux"))]
pub fn runs_natively(_: &State, _: &[Pin], _: &Boundary) -> bool {
    false
}

/// The URLs at which this turn's engine, or another that is set up here, is reached. No turn may be
/// granted them. One that can't be read can't be connected to either.
pub fn network_addresses(state: &State, selection: &EngineSelection) -> Vec<String> {
    let mut urls = Vec::new();
    if let Ok(EngineChoice::Kubernetes { .. }) = selection.choice(state) {
        #[cfg(feature = "kubernetes")]
        urls.extend(kubernetes::server_of(state));
    }
    for choice in [EngineChoice::Docker, EngineChoice::Podman] {
        if let Ok(Some(endpoint)) = Endpoint::named(&choice) {
            urls.push(endpoint.url().replace("tcp://", "http://"));
        }
    }
    urls
}
