//! Builds a package in a sealed turn that reaches the package index and nothing else.

use std::collections::BTreeSet;
use std::io::{self, Seek};

use tokio_util::sync::CancellationToken;

use super::conversation::converse;
use super::tool::{self, CALLER, python_request};
use super::{Person, limits, mcp};
use crate::app::grants;
use crate::error::{Code, Context, Error, Result};
use crate::json::Json;
use crate::package::{Candidate, Installed, PINS};
use crate::policy::{Layer, Pin, Text};
use crate::sandbox::Runner;
use crate::state::trees::Tree;
use crate::turn::Recording;
use crate::wire::bundle::{self, Collection, Member};
use crate::wire::files::FileKind;
use crate::wire::message::TREE;
use crate::workspace::Delivery;

const BUILDER: (&str, &str) = ("build.py", include_str!("python/build.py"));
const MAX_TREE: u64 = 12 << 30;
const MAX_PINS: usize = 2 << 20;
const DISK: &str = "40g";
const MEND: &str = "mend what those lines name; a build reaches the package index alone";
const PIN_ANEW: &str = "if a pinned file is gone, or is for another platform, `agentnode install --refresh` pins the dependencies anew";

/// Uses the pins in the candidate's entry, or else puts them there.
pub async fn build(
    runner: &Runner,
    person: &dyn Person,
    candidate: &mut Candidate,
    image: &Pin,
    cancel: &CancellationToken,
) -> Result<Installed> {
    let state = &runner.state;
    let slug = candidate.slug.clone();
    let mut source = candidate.artifact.take();
    // A server is built from its pinned package alone.
    if candidate.server.is_some() {
        source = None;
    }
    let is_project = source.as_ref().is_some_and(|artifact| artifact.is_project);
    let layer = layer_for_build(candidate, is_project, image)?;
    let grants = grants::resolve(runner, None, layer, false).await?;
    for notice in &grants.notices {
        person.tell(notice);
    }

    let storing = || "cannot store the built package";
    let mut built =
        tempfile::NamedTempFile::new_in(state.dir("trees")?).context(Code::StateFailed, storing)?;
    let into = built.reopen().context(Code::StateFailed, storing)?;
    let mut request = python_request(grants, &[BUILDER]);
    if let Some(artifact) = source {
        request.contents.deliveries.push(Delivery {
            bundle: artifact.bundle,
            dir: "/tmp/source".into(),
            is_built: false,
        });
    }
    request
        .contents
        .collections
        .push(Collection::new("/tmp/tree".into(), into, MAX_TREE));
    let pinned = candidate.entry.get(PINS).clone();
    let job = Json::object([
        ("server", Json::of(&candidate.server)),
        ("is_project", Json::Bool(is_project)),
        ("pins", pinned.clone()),
    ]);
    let (answer, report) = converse(
        runner,
        Recording::default(),
        request,
        cancel,
        async |peer| peer.exchange(&job).await,
    )
    .await;
    person.turn_ended(&report);
    let failed =
        |cause: &str| Error::new(Code::BuildFailed, format!("cannot build {slug}: {cause}"));
    let mut answer = match answer {
        Err(error) if error.code == Code::NoAnswer => {
            let fix = if pinned == Json::Null { MEND } else { PIN_ANEW };
            return Err(failed("the build failed").details(error.details).fix(fix));
        }
        answer => answer?,
    };
    let pins = answer.take("pins").filter(|pins| {
        matches!(pins, Json::List(_) | Json::Object(_)) && pins.line().len() <= MAX_PINS
    });
    let (Some(pins), Some(0)) = (pins, report.receipt.outcome.exit_code) else {
        return Err(failed("the build gave no valid answer"));
    };
    if pinned == Json::Null {
        candidate.entry.set(PINS, pins);
    }
    let programs: Vec<String> =
        serde_json::from_value(answer.get("programs").to_value()).unwrap_or_default();
    let command = match &candidate.server {
        Some(server) => server
            .command_line(&programs, &candidate.metadata.mcp_command)
            .ok_or_else(|| failed("it has no program to start"))?,
        None => Vec::new(),
    };
    let tree = check(built.as_file_mut()).map_err(|cause| failed(&cause.to_string()))?;
    tree.store(state, built)?;
    Ok(Installed {
        slug: slug.clone(),
        entry: String::new(),
        fingerprint: candidate.fingerprint.clone(),
        signer: candidate.signer.clone(),
        vouching_key: candidate.vouching_key.clone(),
        image: image.to_string(),
        tree,
        command,
        tools: candidate.tools.clone(),
        lockfiles: BTreeSet::new(),
    })
}

fn layer_for_build(candidate: &Candidate, is_project: bool, image: &Pin) -> Result<Layer> {
    let mut layer = Layer {
        image: Some(Text::parse(image.to_string())?),
        ..Layer::default()
    };
    layer.limits.disk = Some(Text::parse(DISK)?);
    let index = match &candidate.server {
        Some(server) if server.manager == "npm" => "@npm",
        Some(_) => "@pip",
        None if is_project => "@pip",
        None => return Ok(layer),
    };
    layer.network.allow = Some(vec![Text::parse(index)?]);
    Ok(layer)
}

fn check(built: &mut std::fs::File) -> io::Result<Tree> {
    let mut files = 0;
    bundle::each(built, |Member { name, kind, .. }, content| {
        files += 1;
        let mut target = Vec::new();
        if *kind == FileKind::Link
            && content.read_to_end(&mut target).is_ok()
            && !bundle::link_stays_inside(name, &target)
        {
            return Err(io::Error::other(format!(
                "its link `{:.200}` leads out of it",
                String::from_utf8_lossy(name)
            )));
        }
        Ok(())
    })?;
    built.rewind()?;
    Ok(Tree {
        sha256: crate::state::files::sha256_of(built)?,
        files,
    })
}

/// Starts the package with nothing granted. That fills its volume, and tells a server's tools.
pub async fn try_out(
    runner: &Runner,
    package: &mut Installed,
    cancel: &CancellationToken,
) -> Result<()> {
    let metadata = package.metadata()?;
    if metadata.is_server() {
        package.tools = mcp::list_tools(runner, package, &metadata, cancel).await?;
        return Ok(());
    }
    let of_agent = metadata.agent().and_then(|agent| agent.entrypoint.as_ref());
    let entrypoint = of_agent
        .or(metadata.tools.first().map(|tool| &tool.entrypoint))
        .unwrap_or(&metadata.entrypoint);
    if metadata
        .agent()
        .is_some_and(|agent| agent.steps().is_some())
    {
        return Ok(());
    }
    let mut request = python_request(limits::trial_grants(runner, package).await?, &[CALLER]);
    request.contents.tree = Some(package.tree.clone());
    let job = tool::job(TREE, entrypoint, None);
    let (answer, _) = converse(
        runner,
        Recording::default(),
        request,
        cancel,
        async |peer| peer.exchange(&job).await,
    )
    .await;
    answer?;
    Ok(())
}
