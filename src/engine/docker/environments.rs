//! The container in which an environment is built, and the image that it becomes.
//!
//! It is the only one that runs as root and can write to its root. It has no network either.

use std::time::{Duration, Instant};

use bollard::models::{ContainerConfig, ContainerCreateBody};
use bollard::query_parameters::{CommitContainerOptionsBuilder, RemoveImageOptions};

use super::trees::FREE_WITHIN;
use super::{Docker, OWNER_LABEL, ROLE_LABEL, TURN_LABEL, failed, status_of};
use crate::engine::BUILD_CAPABILITIES;
use crate::engine::info::Product;
use crate::error::Result;
use crate::policy::Pin;
use crate::state::pins::ImageConfig;

/// Where a build has the support volume, since its own `/etc` must take changes.
pub const SUPPORT: &str = "/.agentnode";
const REPOSITORY: &str = "agentnode-environment";
const COMMITTED_WITHIN: Duration = Duration::from_secs(1800);

pub fn make_a_build(request: &mut ContainerCreateBody) {
    request.user = Some("0:0".into());
    request.entrypoint = Some(vec![format!("{SUPPORT}/agentnode/guest")]);
    if let Some(host) = &mut request.host_config {
        host.readonly_rootfs = Some(false);
        host.cap_add = Some(BUILD_CAPABILITIES.map(|(name, _)| name.into()).into());
    }
}

/// As a word of a Dockerfile, which is how the engine takes changes.
fn quoted(text: &str, product: Product) -> String {
    let mut word = String::from('"');
    for letter in text.replace(['\n', '\r'], " ").chars() {
        // Podman only takes the outer quotes off.
        if matches!(letter, '\\' | '"' | '$') && product != Product::Podman {
            word.push('\\');
        }
        word.push(letter);
    }
    word + "\""
}

impl Docker {
    /// The image would otherwise keep our entrypoint and our labels. It is tagged, so that `docker image prune`
    /// spares it.
    pub async fn commit(
        &self,
        container: &str,
        config: &ImageConfig,
        env: &[(String, String)],
    ) -> Result<Pin> {
        let product = self.info().await?.product;
        let user = if config.user.is_empty() {
            "0"
        } else {
            &config.user
        };
        // Docker takes an empty list to mean the container's own. One empty word means none.
        let entrypoint = match &config.entrypoint[..] {
            [] => serde_json::json!([""]),
            words => serde_json::json!(words),
        };
        let mut changes = vec![
            format!("ENTRYPOINT {entrypoint}"),
            format!("CMD {}", serde_json::json!(config.command)),
            format!(
                "WORKDIR {}",
                if config.workdir.is_empty() {
                    "/"
                } else {
                    &config.workdir
                }
            ),
            format!("USER {}", quoted(user, product).trim_matches('"')),
        ];
        changes.extend(
            [OWNER_LABEL, ROLE_LABEL, TURN_LABEL].map(|label| format!("LABEL {label}=\"\"")),
        );
        changes.extend(
            env.iter()
                .map(|(name, value)| format!("ENV {name}={}", quoted(value, product))),
        );
        let options = CommitContainerOptionsBuilder::new()
            .container(container)
            .pause(false)
            .changes(&changes.join("\n"))
            .build();
        let patient = self.client.clone().with_timeout(COMMITTED_WITHIN);
        let committed = patient
            .commit_container(options, ContainerConfig::default())
            .await;
        let id = committed.map_err(failed("make an image of the build"))?.id;
        let image = Pin::parse(&format!("sha256:{}", id.trim_start_matches("sha256:")))?;
        self.tag(&image, REPOSITORY, image.short_digest()).await?;
        Ok(image)
    }

    /// Takes our tag away. The engine then removes the image, unless something else has it.
    pub async fn forget_committed(&self, image: &Pin) {
        let tag = format!("{REPOSITORY}:{}", image.short_digest());
        let started = Instant::now();
        // Its last container may still be on its way out.
        while let Err(error) = self
            .client
            .remove_image(&tag, None::<RemoveImageOptions>, None)
            .await
            && status_of(&error) == Some(409)
            && started.elapsed() < FREE_WITHIN
        {
            tokio::time::sleep(FREE_WITHIN / 100).await;
        }
    }
}
