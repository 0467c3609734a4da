//! The programs that go into a container, for the engine's platform: embedded, or compiled on the engine.

use std::borrow::Cow;
use std::path::PathBuf;

use crate::error::{Code, Context, Error, Result};
use crate::state::{State, files};

/// Where the guest is inside a container.
pub const GUEST_PATH: &str = "/etc/agentnode/guest";
pub const GUEST_HASH: &str = env!("GUEST_HASH");

#[derive(Clone, Copy)]
pub struct Program {
    pub name: &'static str,
    pub(super) embedded: &'static [u8],
}

pub const GUEST: Program = Program {
    name: "guest",
    embedded: include_bytes!(concat!(env!("OUT_DIR"), "/guest")),
};
pub const ASSEMBLER: Program = Program {
    name: "assembler",
    embedded: include_bytes!(concat!(env!("OUT_DIR"), "/assembler")),
};
/// It runs on the host, for the native engine.
#[cfg(target_os = "linux")]
pub const JAILER: Program = Program {
    name: "jailer",
    embedded: include_bytes!(concat!(env!("OUT_DIR"), "/jailer")),
};

impl Program {
    fn embedded_for(self, architecture: &str) -> Option<&'static [u8]> {
        (!self.embedded.is_empty() && architecture == std::env::consts::ARCH)
            .then_some(self.embedded)
    }

    fn compiled_path(self, state: &State, architecture: &str) -> PathBuf {
        let architecture =
            architecture.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
        state.root().join("guests").join(format!(
            "{}-{architecture}-{}",
            &GUEST_HASH[..16],
            self.name
        ))
    }

    pub fn load(self, state: &State, architecture: &str) -> Result<Cow<'static, [u8]>> {
        has_guest_for(state, architecture)?;
        match self.embedded_for(architecture) {
            Some(program) => Ok(program.into()),
            None => std::fs::read(self.compiled_path(state, architecture))
                .map(Cow::from)
                .context(Code::StateFailed, || "cannot read the compiled guest"),
        }
    }

    pub fn store(self, state: &State, architecture: &str, program: &[u8]) -> Result<()> {
        state.dir("guests")?;
        files::write_atomically(&self.compiled_path(state, architecture), program)
            .context(Code::StateFailed, || "cannot store the compiled guest")
    }
}

pub fn has_guest_for(state: &State, architecture: &str) -> Result<()> {
    if GUEST.embedded_for(architecture).is_some()
        || GUEST.compiled_path(state, architecture).is_file()
    {
        return Ok(());
    }
    Err(Error::new(
        Code::GuestMissing,
        format!("this agentnode has no guest for the engine's platform, linux/{architecture}"),
    )
    .fix("run `agentnode sandbox pull` on a Docker or Podman of that platform, which compiles one"))
}
