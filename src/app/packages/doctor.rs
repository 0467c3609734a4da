//! Checks each thing that one package needs.

use tokio_util::sync::CancellationToken;

use super::{build, find};
use crate::app::doctor::{Check, Checks};
use crate::error::{Code, Error};
use crate::package::Lockfile;
use crate::policy::ImageChoice;
use crate::sandbox::Runner;
use crate::text::count;

pub async fn examine(
    runner: &Runner,
    slug: &str,
    must_be_server: bool,
    starts: bool,
) -> Vec<Check> {
    let mut checks = Checks::default();
    add_all(&mut checks, runner, slug, must_be_server, starts).await;
    checks.0
}

async fn add_all(
    checks: &mut Checks,
    runner: &Runner,
    slug: &str,
    must_be_server: bool,
    starts: bool,
) -> Option<()> {
    let state = &runner.state;
    let found =
        Lockfile::read(&Lockfile::path()).and_then(|lockfile| find(state, lockfile.as_ref(), slug));
    let mut found = checks.add("installed", found, |found| {
        format!("v{}, {}", found.metadata.version, found.trust)
    })?;
    if must_be_server {
        let is_server = if found.metadata.is_server() {
            Ok(())
        } else {
            Err(
                Error::new(Code::Usage, format!("{slug} is not an MCP server"))
                    .fix(format!("run `agentnode sandbox doctor {slug}`")),
            )
        };
        checks.add("mcp", is_server, |()| "it is an MCP server".into())?;
    }
    let is_intact = match &found.tampering {
        Some(fault) => {
            Err(Error::new(Code::PackageInvalid, fault).fix("run `agentnode lock verify`"))
        }
        None => Ok(()),
    };
    checks.add("lockfile", is_intact, |()| "sealed".into());
    checks.add("env", found.consent(state), |consent| {
        count(
            consent
                .as_ref()
                .map_or(0, |consent| consent.env_key_names.len()),
            "secret",
        )
    });
    checks
        .engine_and_image(runner, &ImageChoice::parse(&found.package.image).ok()?)
        .await?;
    let tree = &found.package.tree;
    let name = if found.metadata.is_server() {
        "pinned"
    } else {
        "build_volume"
    };
    checks.add(name, tree.open_verified(state), |_| {
        format!("{}, sha256:{}", count(tree.files, "file"), tree.sha256)
    })?;
    if !starts {
        checks.0.push(Check::note("start", "skipped", None));
        return None;
    }
    let started = build::try_out(runner, &mut found.package, &CancellationToken::new()).await;
    let started = started.map_err(|mut error| {
        if let Some(last_words) = error.details.last() {
            error.message = format!("{}: {last_words}", error.message);
        }
        error
    });
    checks.add("start", started, |()| {
        format!(
            "it starts with nothing granted, and has {}",
            count(found.tool_names().len(), "tool")
        )
    })
}
