//! Looks up, pulls and builds images.

use std::collections::{BTreeSet, HashMap};

use bollard::auth::DockerCredentials;
use bollard::models::ProgressDetail;
use bollard::query_parameters::{
    BuildImageOptionsBuilder, CreateImageOptionsBuilder, TagImageOptionsBuilder,
};
use docker_credential::DockerCredential;
use futures::TryStreamExt;

use super::archive::Archive;
use super::{Docker, Image, failed, found, reason_of, rust_name};
use crate::engine::{Progress, logins};
use crate::error::{Code, Error, Result};
use crate::policy::{Pin, PullTarget};
use crate::state::pins::ImageConfig;

impl Progress {
    fn of(id: Option<String>, status: String, detail: Option<ProgressDetail>) -> Self {
        match (id, detail) {
            (Some(id), Some(detail)) => {
                let bytes = detail
                    .current
                    .zip(detail.total)
                    .map(|(done, all)| (done.max(0) as u64, all.max(0) as u64));
                Self::Layer { id, status, bytes }
            }
            _ => Self::Line(status),
        }
    }
}

impl Docker {
    pub async fn image(&self, pin: &Pin) -> Result<Option<Image>> {
        let image = found(self.client.inspect_image(&pin.to_string()).await)
            .map_err(failed("inspect the image"))?;
        Ok(image.and_then(|image| {
            let config = image.config.unwrap_or_default();
            let declared = config.volumes.iter().flatten();
            let volumes: BTreeSet<_> = declared
                .map(|dir| format!("/{}", dir.trim_matches('/')))
                .collect();
            let architecture = image
                .architecture
                .filter(|name| !name.is_empty())
                .map(|name| rust_name(&name));
            Some(Image {
                id: image.id?,
                pin: pin.clone(),
                architecture,
                config: Some(ImageConfig {
                    entrypoint: config
                        .entrypoint
                        .filter(|words| words != &[""])
                        .unwrap_or_default(),
                    command: config.cmd.unwrap_or_default(),
                    workdir: config.working_dir.unwrap_or_default(),
                    user: config.user.unwrap_or_default(),
                    volumes: Vec::from_iter(volumes),
                }),
                env: config.env.unwrap_or_default(),
            })
        }))
    }

    /// The ID of the image that has this tag now.
    pub async fn image_tagged(&self, tag: &PullTarget) -> Result<Option<Pin>> {
        let image = found(self.client.inspect_image(&tag.to_string()).await)
            .map_err(failed("inspect the image"))?;
        image
            .and_then(|image| image.id)
            .map(|id| Pin::parse(&id))
            .transpose()
    }

    /// Returns the pin of what the registry served.
    pub async fn pull(
        &self,
        target: &PullTarget,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Pin> {
        let registry = target.registry();
        let credentials = credentials_for(&registry, progress).await;
        let options = CreateImageOptionsBuilder::new()
            .from_image(&target.repository)
            .tag(&target.version)
            .build();
        let mut news = Box::pin(self.client.create_image(Some(options), None, credentials));
        let refused = |cause| {
            Error::new(Code::ImageMissing, format!("cannot pull {target}: {}", reason_of(&cause))).fix(format!(
                "check the name; if it is private, run `docker login {registry}`; with no registry in reach, `make images` builds from Debian's packages"
            ))
        };
        // Taken from this very pull: the local tag could be moved before we looked at it.
        let mut digest = target
            .version
            .starts_with("sha256:")
            .then(|| target.version.clone());
        let mut last_id = None;
        while let Some(item) = news.try_next().await.map_err(refused)? {
            let status = item.status.unwrap_or_default();
            digest = digest.or(status.strip_prefix("Digest: ").map(String::from));
            last_id = item.id.clone().or(last_id);
            progress(Progress::of(item.id, status, item.progress_detail));
        }
        // Podman names no digest, and ends with the image's ID.
        if let (None, Some(id)) = (&digest, last_id) {
            let known = self
                .client
                .inspect_image(&id)
                .await
                .map_err(failed("inspect the image"))?
                .repo_digests;
            let own = known
                .iter()
                .flatten()
                .filter_map(|pin| pin.split_once('@'))
                .find(|(name, _)| name.ends_with(&target.repository));
            digest = own.map(|(_, digest)| digest.into());
        }
        let digest = digest.ok_or_else(|| {
            Error::new(
                Code::EngineFailed,
                format!("the engine gave no digest for {target}"),
            )
        })?;
        Pin::parse(&format!("{}@{digest}", target.repository))
    }

    /// Returns the new image's ID.
    pub(super) async fn build(
        &self,
        context: Archive,
        arguments: HashMap<String, String>,
        host_network: bool,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Pin> {
        let mut options = BuildImageOptionsBuilder::new()
            .dockerfile("Dockerfile")
            .rm(true)
            .forcerm(true)
            .buildargs(&arguments);
        if host_network {
            options = options.networkmode("host");
        }
        let mut news = Box::pin(self.client.build_image(
            options.build(),
            None,
            Some(bollard::body_full(context.finish()?)),
        ));
        let broke = |cause| {
            let reason = reason_of(&cause);
            // The reason may quote a whole shell script before its exit status.
            let reason = reason
                .rsplit_once("' returned")
                .map_or(reason.clone(), |(_, status)| {
                    format!("a step returned{status}")
                });
            Error::new(Code::EngineFailed, format!("the build failed: {reason}"))
        };
        let mut id = None;
        while let Some(item) = news.try_next().await.map_err(broke)? {
            id = item.aux.and_then(|aux| aux.id).or(id);
            for line in item.stream.iter().flat_map(|text| text.lines()) {
                progress(Progress::Line(line.into()));
            }
            if let Some(status) = item.status {
                progress(Progress::of(item.id, status, item.progress_detail));
            }
        }
        Pin::parse(
            &id.ok_or_else(|| Error::new(Code::EngineFailed, "the build ended without an image"))?,
        )
    }

    pub(super) async fn tag(&self, image: &Pin, repository: &str, tag: &str) -> Result<()> {
        let options = TagImageOptionsBuilder::new()
            .repo(repository)
            .tag(tag)
            .build();
        self.client
            .tag_image(&image.to_string(), Some(options))
            .await
            .map_err(failed("tag the image"))
    }
}

async fn credentials_for(
    registry: &str,
    progress: &mut dyn FnMut(Progress),
) -> Option<DockerCredentials> {
    let base = DockerCredentials {
        serveraddress: Some(logins::server_of(registry).into()),
        ..Default::default()
    };
    Some(match logins::stored_for(registry, progress).await? {
        DockerCredential::IdentityToken(token) => DockerCredentials {
            identitytoken: Some(token),
            ..base
        },
        DockerCredential::UsernamePassword(user, password) => DockerCredentials {
            username: Some(user),
            password: Some(password),
            ..base
        },
    })
}
