//! `cp`: checks the two paths against what a turn may be given, and may give.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::app::naming;
use crate::error::{Code, Context, Error, Result};
use crate::policy::{Copying, FileIn, FileOut, in_container};
use crate::state::policies;
use crate::turn::join::Client;
use crate::wire::message::{HOME, WORKSPACE};
use crate::workspace::copy::{self, LeftOut};

const NAMES_SHOWN: usize = 5;

/// `destination` starts in the workspace, or in `HOME` after `~/`.
pub fn copy_in(client: &Client, source: &Path, destination: &str) -> Result<()> {
    let step = || format!("cannot copy `{}` in", source.display());
    let real = source
        .canonicalize()
        .context(Code::CopyFailed, step)
        .map_err(|error| error.fix("check the path"))?;
    let state = client.state.root();
    if real.starts_with(state) || state.starts_with(&real) {
        return Err(Error::new(
            Code::CopyFailed,
            format!("{}: agentnode's own state is there", step()),
        )
        .fix("name the files themselves"));
    }
    let inside = in_container(destination)?;
    let asked = FileIn {
        on_host: real.to_string_lossy().into(),
        inside: inside.clone(),
    };
    let copying = Copying {
        files: [asked].into(),
        ..Copying::default()
    };
    policies::ceiling(&client.state)?.check_joining([].into(), copying)?;
    // As for `cp`, `DIR/.` means what is in it.
    let name = source
        .file_name()
        .filter(|_| !source.as_os_str().as_bytes().ends_with(b"/."))
        .map(Path::new);
    let left_out = client.with_files(|files, room, _| {
        copy::copy_in(
            &real,
            name,
            Path::new(&inside),
            destination.ends_with('/'),
            room,
            files,
        )
        .context(Code::CopyFailed, step)
    })?;
    tell_of(client, &left_out);
    Ok(())
}

/// With `allows_sensitive`, it may write files in the turn's workspace that this machine would run or obey.
pub fn copy_out(
    client: &Client,
    source: &str,
    destination: &Path,
    allows_sensitive: bool,
) -> Result<()> {
    let inside: PathBuf = match source.strip_prefix('~') {
        Some(rest) if rest.is_empty() || rest.starts_with('/') => format!("{HOME}{rest}").into(),
        _ => Path::new(WORKSPACE).join(source),
    };
    let inside: PathBuf = inside.components().collect();
    let asked = FileOut {
        inside: inside.to_string_lossy().into(),
        on_host: std::path::absolute(destination)
            .unwrap_or(destination.into())
            .to_string_lossy()
            .into(),
    };
    let copying = Copying {
        outputs: [asked].into(),
        ..Copying::default()
    };
    policies::ceiling(&client.state)?.check_joining([].into(), copying)?;
    let turn = naming::turn(&client.state, &client.turn);
    let guarded = turn
        .as_ref()
        .and_then(|turn| turn.workspace())
        .filter(|_| !allows_sensitive)
        .map(Path::new);
    let left_out = client.with_files(|files, _, limit| {
        copy::copy_out(&inside, destination, guarded, limit, files)
    })?;
    tell_of(client, &left_out);
    Ok(())
}

fn tell_of(client: &Client, LeftOut { names, why }: &LeftOut) {
    if names.is_empty() {
        return;
    }
    let shown = names[..names.len().min(NAMES_SHOWN)].join(", ");
    let more = names.len().saturating_sub(NAMES_SHOWN);
    (client.tell)(&if more == 0 {
        format!("left out {shown}, {why}")
    } else {
        format!("left out {shown} and {more} more, {why}")
    });
}
