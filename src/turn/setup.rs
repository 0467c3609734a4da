//! The policy's `setup` step: a turn of its own, whose files are cached and given to the real one.

use std::fs::{self, File};
use std::io::{self, Seek};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::sync::mpsc;

use super::plan::Plan;
use super::{
    Control, Extras, Io, Output, Recording, Request, blocking, grants, images, next_stop, sweep,
};
use crate::error::{Code, Context, Error, Result};
use crate::policy::{Layer, Name, Policy, Setup, Text};
use crate::state::{State, files};
use crate::wire::bundle::{self, Collection};
use crate::wire::message::{HOME, WORKSPACE};
use crate::workspace::transfer::Packer;
use crate::workspace::{Delivery, Selection};

pub const DIR: &str = "setup";
/// Part of every key. Raise it when what is stored changes.
const VERSION: u32 = 1;
const PARTS: [(&str, &str); 2] = [("workspace.tar", WORKSPACE), ("home.tar", HOME)];
const MIN_TIME_MS: u64 = 30 * 60_000;

pub(super) struct Provided {
    pub key: String,
    /// Empty if the session has them already.
    pub deliveries: Vec<Delivery>,
}

pub(super) async fn provide(
    state: &State,
    (turn, plan): (&Name, &Plan),
    setup: &Setup,
    output: &Output,
    controls: &mut mpsc::Receiver<Control>,
) -> Result<Provided> {
    let (scratch, selection) = (
        sweep::scratch_dir(state, turn)?,
        Selection::of(&plan.policy, state)?,
    );
    let (globs, limit) = (
        setup
            .files
            .iter()
            .map(|glob| glob.0.0.clone())
            .collect::<Vec<_>>(),
        plan.policy.limits.disk_bytes,
    );
    let (inputs, hash) =
        blocking::run(move || named_files(selection.as_ref(), &globs, &scratch, limit)).await?;
    let image = images::pin_of(state, Some(&plan.image))?;
    let key = hex::encode(&Sha256::digest(json!([VERSION, image, setup, hash]).to_string())[..16]);
    if plan
        .session
        .as_ref()
        .is_some_and(|session| session.record().setup.as_ref() == Some(&key))
    {
        return Ok(Provided {
            key,
            deliveries: Vec::new(),
        });
    }
    let (cached, lock_name) = (state.dir(DIR)?.join(&key), format!("setup-{}", &key[..2]));
    if !cached.exists() {
        let _lock = tokio::select! {
            lock = state.wait_for_lock(&lock_name) => lock?,
            _ = next_stop(controls) => return Err(Error::new(Code::Interrupted, "interrupted before the command started")),
        };
        if !cached.exists() {
            let made = sweep::scratch_dir(state, turn)?.join(DIR);
            let request = request(state, &plan.policy, setup, inputs, &made).await?;
            run(state, turn, request, output, controls).await?;
            let keep = || {
                PARTS
                    .iter()
                    .try_for_each(|(name, _)| File::open(made.join(name))?.sync_data())
                    .and_then(|()| fs::rename(&made, &cached))
            };
            keep().context(
                Code::StateFailed,
                || "cannot store what the setup step made",
            )?;
        }
    }
    let open = |(name, dir): (&str, &str)| {
        Ok(Delivery {
            bundle: File::open(cached.join(name))?,
            dir: dir.into(),
            is_built: true,
        })
    };
    // `gc` goes by this time.
    let _ = File::open(&cached).and_then(|dir| dir.set_modified(SystemTime::now()));
    let deliveries = PARTS.into_iter().map(open).collect::<io::Result<_>>();
    Ok(Provided {
        key,
        deliveries: deliveries.context(Code::StateFailed, || {
            format!("cannot read `{}`", cached.display())
        })?,
    })
}

fn named_files(
    selection: Option<&Selection>,
    globs: &[String],
    scratch: &Path,
    limit: u64,
) -> Result<(File, String)> {
    let pack = || {
        let mut packer = Packer::new(scratch, limit)?;
        selection
            .filter(|_| !globs.is_empty())
            .map(|selection| packer.add_matching(selection, globs))
            .transpose()?;
        if packer.files == 0 && !globs.is_empty() {
            return Err(io::Error::other("no file of the workspace matches"));
        }
        let mut inputs = packer.finish()?;
        inputs.rewind()?;
        files::sha256_of(&mut inputs).map(|hash| (inputs, hash))
    };
    pack()
        .context(
            Code::WorkspaceInvalid,
            || "cannot give the setup step its `files`",
        )
        .map_err(|error| error.fix("correct `files` under [setup]"))
}

async fn request(
    state: &State,
    of_turn: &Policy,
    setup: &Setup,
    inputs: File,
    made: &Path,
) -> Result<Request> {
    let mut layer = Layer {
        image: of_turn.image.clone().map(Text),
        ..Layer::default()
    };
    let allow = setup
        .allow
        .iter()
        .map(|grant| Text::parse(&grant.0.0))
        .collect::<Result<Vec<_>>>()?;
    layer.network.allow = Some(allow).filter(|allow| !allow.is_empty());
    let mut grants = grants::settle_for(state, layer, of_turn).await?;
    let (policy, limits) = (&mut grants.policy, of_turn.limits);
    (policy.network.deny, policy.network.resolve) = (
        of_turn.network.deny.clone(),
        of_turn.network.resolve.clone(),
    );
    let timeout_ms = policy.limits.timeout_ms.map(|usual| {
        if usual < MIN_TIME_MS {
            usual
        } else {
            usual.max(limits.timeout_ms.unwrap_or(0))
        }
    });
    policy.limits = crate::policy::Limits {
        timeout_ms,
        ..limits
    };
    let collect = |(name, dir): (&str, &str)| {
        files::create_private_dir(made)?;
        let mut collection = Collection::new(
            dir.into(),
            files::private_options()
                .write(true)
                .create(true)
                .open(made.join(name))?,
            limits.disk_bytes,
        );
        (collection.keeps_times, collection.except) = (
            true,
            [".git/", ".agentnode/", ".cache/pip/", ".npm/_cacache/"]
                .map(Into::into)
                .into(),
        );
        Ok::<bundle::Collection, io::Error>(collection)
    };
    let collections = PARTS
        .into_iter()
        .map(collect)
        .collect::<io::Result<_>>()
        .context(Code::StateFailed, || "cannot make a temporary file")?;
    let deliveries = vec![Delivery {
        bundle: inputs,
        dir: WORKSPACE.into(),
        is_built: false,
    }];
    let extras = Extras {
        deliveries,
        collections,
        path_prefix: path_prefix(setup),
        ..Extras::default()
    };
    Ok(Request {
        grants,
        words: ["sh", "-ec", &setup.run].map(Into::into).into(),
        extras,
        ..Request::default()
    })
}

pub(super) fn path_prefix(setup: &Setup) -> String {
    setup
        .path
        .iter()
        .map(|dir| format!("{}:", dir.0.0))
        .collect()
}

async fn run(
    state: &State,
    parent: &Name,
    request: Request,
    output: &Output,
    controls: &mut mpsc::Receiver<Control>,
) -> Result<()> {
    let (sender, passed) = mpsc::channel(16);
    let io = Io {
        controls: Some(passed),
        ..Io::detached(output.again(), output.again())
    };
    output.note("running the policy's setup step; its result is cached");
    let mut running = Box::pin(super::run(
        state,
        Recording {
            parent: Some(parent.clone()),
            ..Recording::default()
        },
        Ok(request),
        io,
    ));
    let report = loop {
        tokio::select! {
            report = &mut running => break report,
            Some(control) = controls.recv() => drop(sender.try_send(control)),
        }
    };
    if report.exit_status() == 0 && !report.asked_to_stop {
        return Ok(());
    }
    let (receipt, fix) = (
        &report.receipt,
        "mend `run` under [setup]; it has only the `files` and the hosts that are listed there",
    );
    let blocked = receipt.egress.denied.iter().map(|denied| {
        format!(
            "blocked {}, as {}",
            denied.host,
            denied.reason.explanation()
        )
    });
    let failed = || {
        Error::new(
            Code::SetupFailed,
            format!("the setup step {}", receipt.ending()),
        )
        .details(blocked)
        .fix(fix)
    };
    Err(report.errors.first().cloned().unwrap_or_else(failed))
}

/// Each cached result, and when it was last used.
pub(super) fn cached(state: &State) -> Vec<(PathBuf, SystemTime)> {
    let entries = fs::read_dir(state.root().join(DIR))
        .into_iter()
        .flatten()
        .flatten();
    entries
        .filter_map(|entry| Some((entry.path(), entry.metadata().ok()?.modified().ok()?)))
        .collect()
}
