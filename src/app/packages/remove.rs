//! Removes a package from the lockfile, and its build once nothing else uses that.

use super::Person;
use crate::error::{Code, Error, Result};
use crate::package::audit::record;
use crate::package::gate::{Decision, Verdict};
use crate::package::{Installed, Lockfile};
use crate::sandbox::{Runner, spares};
use crate::state::audit;
use crate::state::trees::Tree;

/// Deletes those that no build uses. Without an engine their volumes stay, and are safe to remove.
pub(super) async fn drop_trees(runner: &Runner, trees: impl IntoIterator<Item = Tree>) {
    let state = &runner.state;
    for tree in trees
        .into_iter()
        .filter(|tree| !Installed::any_uses(state, tree))
    {
        tree.delete(state);
        for engine in runner.engines().await {
            let _no_new_spare = spares::remove(state, &engine, |spec| spec.has_tree(&tree)).await;
            if engine.capabilities().keeps_trees {
                let _ = engine.remove_volumes_of_tree(&tree, true).await;
            }
        }
    }
}

/// Returns whether it was removed.
pub async fn remove(
    runner: &Runner,
    person: &dyn Person,
    slug: &str,
    is_confirmed: bool,
) -> Result<bool> {
    let state = &runner.state;
    let (path, lockfile) = Lockfile::for_change()?;
    if lockfile.is_none_or(|lockfile| lockfile.entry(slug).is_none()) {
        return Err(Lockfile::lacks(slug));
    }
    if !is_confirmed && !person.is_there() {
        return Err(Error::new(
            Code::NeedsConfirmation,
            format!("removing {slug} needs a yes, and nobody can be asked"),
        )
        .fix("add `--yes`"));
    }
    if !is_confirmed && !person.confirms(&[], &format!("Remove {slug}?")).await {
        return Ok(false);
    }
    audit::check_writable(state)?;
    let Some(entry) = Lockfile::put(&path, slug, None)? else {
        return Ok(true);
    };
    drop_trees(runner, Installed::release(state, slug, &entry, &path)?).await;
    // The names come from a file that anyone may have written.
    for (field, kind) in [("sandbox_volume", "pack"), ("mcp_sandbox_volume", "mcp")] {
        let is_the_sdks = |name: &&str| {
            name.starts_with(&format!("agentnode-{kind}-{slug:.40}"))
                && name
                    .chars()
                    .all(|letter| letter.is_ascii_alphanumeric() || "_.-".contains(letter))
        };
        if let Some(name) = entry.get(field).as_str().filter(is_the_sdks)
            && let Ok(engine) = runner.connect().await
        {
            engine.remove_volume_if_unused(name).await;
        }
    }
    record(
        state,
        "client_remove",
        slug,
        None,
        &Decision::new(Verdict::Allow, "remove", "removed"),
    )?;
    Ok(true)
}
