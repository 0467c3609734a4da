//! Builds a package in a sealed turn that reaches the package index and nothing else.

use std::collections::BTreeSet;
use std::io::{self, Seek};

use tokio_util::sync::CancellationToken;

use super::conversation::converse;
use super::tool::{self, CALLER, python_request};
use super::{Found, Person, mcp};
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
    let source = candidate
        .artifact
        .take()
        .filter(|_| candidate.server.is_none());
    let is_project = source.as_ref().is_some_and(|artifact| artifact.is_project);
    let index = match &candidate.server {
        Some(server) if server.manager == "npm" => Some("@npm"),
        server => (is_project || server.is_some()).then_some("@pip"),
    };
    let mut layer = Layer {
        image: Some(Text::parse(image.to_string())?),
        ..Layer::default()
    };
    layer.limits.disk = Some(Text::parse(DISK)?);
    layer.network.allow = index
        .map(|preset| Text::parse(preset).map(|preset| vec![preset]))
        .transpose()?;
    let grants = grants::resolve(runner, None, layer, false).await?;
    grants.notices.iter().for_each(|notice| person.tell(notice));

    let storing = || "cannot store the built package";
    let mut built =
        tempfile::NamedTempFile::new_in(state.dir("trees")?).context(Code::StateFailed, storing)?;
    let into = built.reopen().context(Code::StateFailed, storing)?;
    let mut request = python_request(grants, &[BUILDER]);
    request
        .contents
        .deliveries
        .extend(source.map(|artifact| Delivery {
            bundle: artifact.bundle,
            dir: "/tmp/source".into(),
            is_built: false,
        }));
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
        (Recording::default(), request),
        cancel,
        async |peer| peer.exchange(&job).await,
    )
    .await;
    person.turn_ended(&report);
    let failed =
        |cause: &str| Error::new(Code::BuildFailed, format!("cannot build {slug}: {cause}"));
    let mut answer = answer.map_err(|error| match error.code {
        Code::NoAnswer if pinned != Json::Null => failed("the build failed").details(error.details).fix(
            "if a pinned file is gone, or is for another platform, `agentnode install --refresh` pins the dependencies anew",
        ),
        Code::NoAnswer => failed("the build failed").details(error.details).fix("mend what those lines name; a build reaches the package index alone"),
        _ => error,
    })?;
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
            .command_line(&programs, &candidate.terms.mcp_command)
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
    let terms = package.terms()?;
    if terms.is_server() {
        package.tools = mcp::list_tools(runner, package, &terms, cancel).await?;
        return Ok(());
    }
    let of_agent = terms.agent().and_then(|agent| agent.entrypoint.as_ref());
    let entrypoint = of_agent
        .or(terms.tools.first().map(|tool| &tool.entrypoint))
        .unwrap_or(&terms.entrypoint);
    if terms.agent().is_some_and(|agent| agent.steps().is_some()) {
        return Ok(());
    }
    let grants = grants::resolve(
        runner,
        None,
        Found::sealed(package, Some(tool::SECONDS))?,
        false,
    )
    .await?;
    let (mut request, job) = (
        python_request(grants, &[CALLER]),
        tool::job(TREE, entrypoint, None),
    );
    request.contents.tree = Some(package.tree.clone());
    converse(
        runner,
        (Recording::default(), request),
        cancel,
        async |peer| peer.exchange(&job).await,
    )
    .await
    .0
    .map(drop)
}
