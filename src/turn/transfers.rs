//! The files that a policy names one by one: `--file` on the way in, and `--output` on the way out.

use std::path::{Path, PathBuf};

use crate::error::{Code, Context, Error, Result};
use crate::policy::{FileIn, FileOut};
use crate::wire::bundle::Collection;
use crate::workspace::Delivery;
use crate::workspace::transfer::{Packer, sensitive_in_output, write_output};

const MAX_OUTPUT: u64 = 2 << 30;

pub(super) fn pack(files: &[FileIn], scratch: &Path, limit: u64) -> Result<Delivery> {
    let mut packer = Packer::new(scratch, limit)
        .context(Code::StateFailed, || "cannot make a temporary file")?;
    for FileIn { on_host, inside } in files {
        let added = packer.add_path(
            Path::new(on_host),
            Path::new(inside.trim_start_matches('/')),
            false,
            |_| true,
        );
        added.context(Code::WorkspaceInvalid, || {
            format!("cannot copy `{on_host}`")
        })?;
    }
    packer
        .likely_secrets
        .retain(|path| files.iter().all(|file| Path::new(&file.on_host) != path));
    if let [first, others @ ..] = &packer.likely_secrets[..] {
        let more = if others.is_empty() {
            String::new()
        } else {
            format!(" and {} more", others.len())
        };
        crate::warnings::warn(format!(
            "left out as likely secrets: `{}`{more}; to copy one in, give it a `--file` of its own",
            first.display()
        ));
    }
    let bundle = packer
        .finish()
        .context(Code::StateFailed, || "cannot write a temporary file")?;
    Ok(Delivery {
        bundle,
        dir: "/".into(),
        is_built: false,
    })
}

pub(super) fn collection_for(output: &FileOut, scratch: &Path, limit: u64) -> Result<Collection> {
    let (dir, name) = output.inside.rsplit_once('/').unwrap_or_default();
    let into = tempfile::tempfile_in(scratch)
        .context(Code::StateFailed, || "cannot make a temporary file")?;
    let mut collection = Collection::new(format!("{dir}/"), into, limit.min(MAX_OUTPUT));
    collection.only = vec![name.into()];
    Ok(collection)
}

/// Returns where it was written. No sensitive file is written in `guarded`.
pub(super) fn write_out(
    output: &FileOut,
    collection: &Collection,
    guarded: Option<&Path>,
) -> Result<PathBuf> {
    let mut destination = PathBuf::from(&output.on_host);
    if (output.on_host.ends_with('/') || destination.is_dir())
        && let Some(name) = Path::new(&output.inside).file_name()
    {
        destination.push(name);
    }
    if let Some(workspace) = guarded {
        refuse_sensitive(output, collection, &destination, workspace)?;
    }
    let step = || format!("cannot copy {} out", output.inside);
    match write_output(&collection.into, &destination).context(Code::OutputFailed, step)? {
        Some(path) => Ok(path),
        None => Err(Error::new(
            Code::OutputFailed,
            format!("{}: the turn left no file there", step()),
        )),
    }
}

fn refuse_sensitive(
    output: &FileOut,
    collection: &Collection,
    destination: &Path,
    workspace: &Path,
) -> Result<()> {
    const FIX: &str = "write it outside the workspace, or add `--apply-sensitive`";
    let name = &output.inside;
    let sensitive = sensitive_in_output(&collection.into, destination, workspace)
        .context(Code::OutputFailed, || {
            format!("{name} was not copied out, as it can't be checked for sensitive files")
        })
        .map_err(|error| error.fix(FIX))?;
    if let Some(path) = sensitive.first() {
        let cause =
            format!("{name} was not copied out: your machine would run or obey `{path}` by itself");
        return Err(Error::new(Code::ApplySensitive, cause).fix(FIX));
    }
    Ok(())
}
