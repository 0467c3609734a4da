//! Makes a package's archive, and signs it.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};

use crate::error::{Code, Context, Result};
use crate::package::artifact::{self, Artifact};
use crate::package::keys::SigningKey;
use crate::package::{SIGNATURE_ENDING, signature};
use crate::state::{State, files};

pub struct Packed {
    pub hash: String,
    pub archive: PathBuf,
    /// Where its signature is looked for.
    pub signature: PathBuf,
}

/// `tell` hears what was left out, and what looks misspelled.
pub fn pack(
    state: &State,
    dir: &Path,
    output: Option<PathBuf>,
    key: Option<&SigningKey>,
    tell: fn(&str),
) -> Result<Packed> {
    let scratch = state.dir("scratch")?;
    let (mut archive, secrets) = artifact::pack(dir, &scratch)?;
    for name in secrets {
        tell(&format!("left out, as a likely secret: {}", name.display()));
    }
    // It must pass the checks that an install will make.
    let copy = archive
        .try_clone()
        .context(Code::StateFailed, || "cannot read a temporary file")?;
    let artifact = Artifact::read(copy, &dir.to_string_lossy(), &scratch)?;
    let manifest = artifact.manifest()?;
    for warning in manifest.typos() {
        tell(&warning);
    }

    let path =
        output.unwrap_or(format!("{}-{}.tar.gz", manifest.slug(), manifest.version()).into());
    write(&path, |out| {
        archive.rewind()?;
        io::copy(&mut archive, out)?;
        Ok(())
    })?;
    let beside = path.with_added_extension(SIGNATURE_ENDING);
    if let Some(key) = key {
        let record = signature::sign(key, manifest.slug(), &manifest.entry(&artifact.hash));
        write(&beside, |out| out.write_all(record.pretty().as_bytes()))?;
    }
    Ok(Packed {
        hash: artifact.hash,
        archive: path,
        signature: beside,
    })
}

fn write(path: &Path, fill: impl FnOnce(&mut File) -> io::Result<()>) -> Result<()> {
    files::write_for_user(path, fill).context(Code::OutputFailed, || {
        format!("cannot write `{}`", path.display())
    })
}
