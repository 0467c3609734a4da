//! The stored copy of what a container's workspace was given. Its changes are worked out against this.

use std::io::{self, BufWriter};
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::error::{Code, Context, Result};
use crate::state::files;
use crate::workspace::{Contents, Earlier, Snapshot};

pub const CONTENTS: &str = "contents.json";
/// The files, one after another.
pub const SPOOL: &str = "sent";
const VERSION: u32 = 1;
const MAX_CONTENTS: u64 = 1 << 30;

#[derive(Serialize, Deserialize)]
struct Stored<C> {
    version: u32,
    contents: C,
}

#[derive(PartialEq)]
pub enum Outlasts {
    /// The kernel writes it out in its own time, so the turn doesn't wait.
    TheRunner,
    TheMachine,
}

/// For a container that has been given nothing yet.
pub fn empty(dir: &Path) -> Result<Earlier> {
    let spool = files::private_options()
        .read(true)
        .write(true)
        .create(true)
        .open(dir.join(SPOOL));
    let spool = spool.context(Code::StateFailed, || {
        format!("cannot write in `{}`", dir.display())
    })?;
    Ok(Earlier::nothing(spool))
}

pub fn load(dir: &Path) -> Result<Earlier> {
    let mut earlier = empty(dir)?;
    let path = dir.join(CONTENTS);
    let json = files::read_text_within(&path, MAX_CONTENTS)?
        .ok_or_else(|| files::damaged(&path, "it is missing"))?;
    earlier.contents = files::parse_versioned::<Stored<Contents>>(&json, &path, VERSION)?.contents;
    Ok(earlier)
}

pub fn save(dir: &Path, snapshot: &Snapshot, outlasts: Outlasts) -> Result<()> {
    let save = || {
        let mut file = BufWriter::new(tempfile::NamedTempFile::new_in(dir)?);
        serde_json::to_writer(
            &mut file,
            &Stored {
                version: VERSION,
                contents: &snapshot.contents,
            },
        )?;
        let file = file.into_inner()?;
        if outlasts == Outlasts::TheMachine {
            snapshot.sync()?;
            file.as_file().sync_data()?;
        }
        file.persist(dir.join(CONTENTS))
            .map(drop)
            .map_err(io::Error::from)
    };
    save().context(Code::StateFailed, || {
        format!("cannot write in `{}`", dir.display())
    })
}
