//! The guest program for the engine's platform: the embedded one, or one compiled on the engine.

use std::borrow::Cow;
use std::path::PathBuf;

use super::archive::Archive;
use super::images::Progress;
use super::{Engine, recipes};
use crate::error::{Code, Context, Error, Result};
use crate::policy::Pin;
use crate::state::lease::Lease;
use crate::state::{State, files};

/// Where the guest is inside a container.
pub const GUEST_PATH: &str = "/etc/agentnode/guest";
pub const GUEST_HASH: &str = env!("GUEST_HASH");

const EMBEDDED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/guest"));
const SOURCES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/guest_sources.rs"));
const MAX_GUEST: usize = 32 << 20;

fn embedded_for(architecture: &str) -> Option<&'static [u8]> {
    (!EMBEDDED.is_empty() && architecture == std::env::consts::ARCH).then_some(EMBEDDED)
}

fn compiled_path(state: &State, architecture: &str) -> PathBuf {
    let architecture = architecture.replace(|it: char| !it.is_ascii_alphanumeric(), "_");
    state.root().join("guests").join(format!("{}-{architecture}", &GUEST_HASH[..16]))
}

pub fn has_guest_for(state: &State, architecture: &str) -> Result<()> {
    if embedded_for(architecture).is_some() || compiled_path(state, architecture).is_file() {
        return Ok(());
    }
    Err(Error::new(
        Code::GuestMissing,
        format!("this agentnode has no guest for the engine's platform, linux/{architecture}"),
    )
    .fix("run `agentnode sandbox pull`, which compiles one"))
}

impl Engine {
    pub(super) fn guest_program(&self, architecture: &str) -> Result<Cow<'static, [u8]>> {
        has_guest_for(&self.state, architecture)?;
        match embedded_for(architecture) {
            Some(program) => Ok(program.into()),
            None => std::fs::read(compiled_path(&self.state, architecture))
                .map(Cow::from)
                .context(Code::StateFailed, || "cannot read the compiled guest"),
        }
    }

    /// Compiles the embedded source in `toolchain`, and keeps the program in the state directory.
    pub async fn compile_guest(
        &self,
        lease: &Lease,
        toolchain: &Pin,
        architecture: &str,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<()> {
        let mut context = Archive::default();
        recipes::add_files(&mut context, "guest");
        SOURCES.iter().for_each(|(path, source)| context.file(path, 0o644, *source));
        let image = self.build(context, [("BASE".into(), toolchain.to_string())].into(), false, progress).await?;

        let loader = self.loader(lease, &image.to_string(), Default::default()).await?;
        let program = loader.read("/guest", MAX_GUEST).await?;
        loader.remove().await?;
        self.forget_image(&image).await;
        let program = program.ok_or_else(|| Error::new(Code::EngineFailed, "the build made no guest"))?;
        self.state.dir("guests")?;
        files::write_atomically(&compiled_path(&self.state, architecture), &program.content)
            .context(Code::StateFailed, || "cannot store the compiled guest")
    }
}
