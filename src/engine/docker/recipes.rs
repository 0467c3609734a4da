//! Builds recipes with the engine's own builder, and gives them what they need from the host.

use std::collections::HashMap;
use std::process::{Command, Stdio};

use super::archive::Archive;
use super::{Docker, failed, found};
use crate::engine::guest::{ASSEMBLER, GUEST};
use crate::engine::recipe::files_of;
use crate::engine::{Progress, Recipe, RecipeInputs};
use crate::error::{Code, Error, Result};
use crate::policy::Pin;
use crate::state::lease::Lease;
use crate::state::variable;

const GUEST_SOURCES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/guest_sources.rs"));
const MAX_GUEST: usize = 32 << 20;
const PROXY_VARIABLES: [&str; 6] = [
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "NO_PROXY",
    "http_proxy",
    "https_proxy",
    "no_proxy",
];
const SYSTEM_BUNDLES: [&str; 3] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/cert.pem",
];

impl Docker {
    pub async fn build_recipe(
        &self,
        recipe: Recipe,
        inputs: &RecipeInputs,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Pin> {
        let stage = format!("{}-{}", self.state.owner(), recipe.name());
        let mut context = Archive::default();
        for (name, content) in files_of(recipe.name()) {
            // As a build argument it would need a step of its own, whose image would have no label.
            context.file(name, 0o644, content.replace("{stage}", &stage));
        }
        // The engine keeps proxy arguments out of the image's history.
        let mut arguments: HashMap<_, _> = PROXY_VARIABLES
            .iter()
            .filter_map(|name| Some((name.to_string(), variable(name)?)))
            .collect();
        let mut addresses: Vec<_> = arguments.values().cloned().collect();
        let index = python_index().unwrap_or_default();
        context.file("host-ca.pem", 0o644, host_certificates());
        context.file("host-index", 0o600, index.as_str());
        addresses.push(index);
        let on_loopback = addresses.iter().any(|address| {
            address
                .parse()
                .is_ok_and(|url| crate::net::is_loopback(&url))
        });
        for (name, pin) in [("BASE", &inputs.base), ("PYTHON", &inputs.python)] {
            arguments.extend(pin.as_ref().map(|pin| (name.to_owned(), pin.to_string())));
        }
        let built = self.build(context, arguments, on_loopback, progress).await;
        self.remove_stage(&stage).await;
        built
    }

    /// With its download stage gone, the engine's own cache would fetch a program again.
    pub async fn built_before(&self, recipe: Recipe, inputs: &RecipeInputs) -> Result<Option<Pin>> {
        let Some(tag) = recipe.tag_for(inputs) else {
            return Ok(None);
        };
        let image = found(
            self.client
                .inspect_image(&format!("{}:{tag}", recipe.repository()))
                .await,
        );
        image
            .map_err(failed("inspect the image"))?
            .and_then(|image| image.id)
            .map(|id| Pin::parse(&id))
            .transpose()
    }

    /// Tags it, so that `docker image prune` spares it. No turn goes by a tag.
    pub async fn keep_built(
        &self,
        image: &Pin,
        recipe: Recipe,
        inputs: &RecipeInputs,
    ) -> Result<()> {
        for tag in [image.short_digest().to_owned()]
            .into_iter()
            .chain(recipe.tag_for(inputs))
        {
            self.tag(image, &recipe.repository(), &tag).await?;
        }
        Ok(())
    }

    /// Compiles the embedded source in `toolchain`, and keeps the programs in the state directory.
    pub async fn compile_guest(
        &self,
        lease: &Lease,
        toolchain: &Pin,
        architecture: &str,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<()> {
        let mut context = Archive::default();
        for (path, content) in files_of("guest").iter().chain(GUEST_SOURCES) {
            context.file(path, 0o644, *content);
        }
        let image = self
            .build(
                context,
                [("BASE".into(), toolchain.to_string())].into(),
                false,
                progress,
            )
            .await?;

        let loader = self
            .loader(lease, &image.to_string(), Default::default())
            .await?;
        // The guest comes last, since its presence stands for both.
        for program in [ASSEMBLER, GUEST] {
            let built = loader
                .read(&format!("/{}", program.name), MAX_GUEST)
                .await?;
            let built =
                built.ok_or_else(|| Error::new(Code::EngineFailed, "the build made no guest"))?;
            program.store(&self.state, architecture, &built.content)?;
        }
        loader.remove().await?;
        self.remove_layers_above(toolchain, &image).await;
        Ok(())
    }
}

/// The index that the user's own pip is set to, so that a company mirror works.
fn python_index() -> Option<String> {
    variable("PIP_INDEX_URL").or_else(|| {
        // From `/`, so that no `pip.py` in the current directory is imported.
        let mut pip = Command::new("python3");
        pip.args(["-m", "pip", "config", "get", "global.index-url"])
            .current_dir("/")
            .stdin(Stdio::null());
        let answer = pip.output().ok().filter(|answer| answer.status.success())?;
        Some(String::from_utf8(answer.stdout).ok()?.trim().to_owned())
    })
}

fn host_certificates() -> Vec<u8> {
    let chosen = ["PIP_CERT", "SSL_CERT_FILE"]
        .into_iter()
        .filter_map(variable);
    chosen
        .chain(SYSTEM_BUNDLES.map(String::from))
        .find_map(|path| std::fs::read(path).ok())
        .unwrap_or_default()
}
