//! The policy's `setup` step: a turn of its own, whose files are cached and given to the real one.
//!
//! What the step made is as hostile as an agent's work. Start reading at [`provide`].

mod underlay;

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Seek};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::sync::mpsc;

use super::{grants, own_turns};
use crate::blocking;
use crate::error::{Code, Context, Error, Result};
use crate::policy::{Layer, Limits, Name, Pin, Policy, Setup, Text};
use crate::sandbox::{Control, Runner, image};
use crate::state::{State, files};
use crate::terminal::Output;
use crate::turn::{self, Io, Plan, Recording, Request, SetUp};
use crate::wire::bundle::{self, Collection};
use crate::wire::message::{HOME, WORKSPACE};
use crate::workspace::transfer::Packer;
use crate::workspace::{Delivery, Selection};

const DIR: &str = "setup";
/// Part of every key. Raise it when what is stored changes.
const VERSION: u32 = 1;
/// Each stored file, and the directory that it holds.
const PARTS: [(&str, &str); 2] = [("workspace.tar", WORKSPACE), ("home.tar", HOME)];
const NOT_KEPT: [&str; 5] = [
    ".git/",
    ".agentnode/",
    ".cache/pip/",
    ".cache/uv/",
    ".npm/_cacache/",
];

/// Runs the step, unless its result is cached or the session has it.
pub async fn provide(
    runner: &Runner,
    turn: &Name,
    plan: &Plan,
    setup: &Setup,
    output: &Output,
    controls: &mut mpsc::Receiver<Control>,
) -> Result<SetUp> {
    let state = &runner.state;
    let Inputs {
        bundle: inputs,
        hash,
        unmatched,
    } = pack_inputs(state, turn, &plan.policy, setup).await?;
    let image = image::pin_of(state, plan.policy.image.as_ref())?;
    let key = key_of(&plan.policy, setup, &image, hash);
    if plan
        .session
        .as_ref()
        .is_some_and(|session| session.record().setup.as_ref() == Some(&key))
    {
        return Ok(SetUp {
            key,
            ..SetUp::default()
        });
    }
    let cached = state.dir(DIR)?.join(&key);
    if !cached.exists() {
        let lock_name = format!("setup-{}", &key[..2]);
        let _lock = own_turns::unless_stopped(state.wait_for_lock(&lock_name), controls).await??;
        // Another turn may have made it meanwhile.
        if !cached.exists() {
            for pattern in unmatched {
                output.note(&format!(
                    "`{pattern}`, in `files` under [setup], matches no file"
                ));
            }
            let made = state.scratch_dir(turn)?.join(DIR);
            let request = request(runner, &plan.policy, setup, inputs, &made).await?;
            let users = users_files(state, &plan.policy, setup).await?;
            run(runner, turn, request, output, controls).await?;
            if let Some(mut users) = users {
                // The user may have added one since.
                users.extend(
                    users_files(state, &plan.policy, setup)
                        .await?
                        .unwrap_or_default(),
                );
                let bundle = made.join(PARTS[0].0);
                blocking::run(move || {
                    leave_out(&bundle, &users).context(
                        Code::StateFailed,
                        || "cannot store what the setup step made",
                    )
                })
                .await?;
            }
            store(&made, &cached).context(
                Code::StateFailed,
                || "cannot store what the setup step made",
            )?;
        }
    }
    let read = || {
        open(&cached).context(Code::StateFailed, || {
            format!("cannot read `{}`", cached.display())
        })
    };
    // A session's volumes keep their copy.
    let underlay = match plan.session {
        Some(_) => None,
        None => underlay::provide(runner, &plan.policy, &cached, read()?).await?,
    };
    Ok(SetUp {
        key,
        deliveries: read()?,
        underlay,
    })
}

fn key_of(of_turn: &Policy, setup: &Setup, image: &Pin, files_hash: String) -> String {
    let mut inputs = vec![
        json!(VERSION),
        json!(image),
        json!(setup),
        json!(files_hash),
    ];
    for Text(variable) in &setup.env {
        let value = variable
            .value
            .clone()
            .or_else(|| std::env::var_os(&variable.name));
        inputs.push(json!(value));
    }
    // Its result may hold anything of that project's.
    if setup.whole_workspace {
        inputs.push(json!([
            of_turn.workspace.as_ref().map(|dir| dir.as_os_str()),
            of_turn.copying.include,
            of_turn.copying.exclude
        ]));
    }
    hex::encode(&Sha256::digest(json!(inputs).to_string())[..16])
}

/// `None` unless the step sees the whole workspace.
async fn users_files(
    state: &State,
    of_turn: &Policy,
    setup: &Setup,
) -> Result<Option<BTreeSet<Vec<u8>>>> {
    let Some(selection) = Selection::of(of_turn, state)?.filter(|_| setup.whole_workspace) else {
        return Ok(None);
    };
    blocking::run(move || {
        selection
            .paths()
            .map(Some)
            .context(Code::WorkspaceInvalid, || "cannot list the workspace")
    })
    .await
}

/// Cached, a file that the user deletes later would come back in every turn. So would a submodule's `.git`.
fn leave_out(bundle: &Path, users: &BTreeSet<Vec<u8>>) -> io::Result<()> {
    let is_users_dir = |dir: &[u8]| {
        users
            .range(dir.to_vec()..)
            .next()
            .is_some_and(|path| path.starts_with(dir))
    };
    let kept = tempfile::NamedTempFile::new_in(bundle.parent().unwrap_or(bundle))?;
    let mut out = bundle::Writer::new(kept.as_file().try_clone()?);
    bundle::each(&File::open(bundle)?, |member, content| {
        let git_dir = memchr::memmem::find(&member.name, b"/.git/");
        if users.contains(&member.name)
            || git_dir.is_some_and(|end| is_users_dir(&member.name[..=end]))
        {
            return Ok(());
        }
        out.add(member, content)
    })?;
    out.finish()?;
    kept.persist(bundle).map(drop).map_err(io::Error::from)
}

/// Each cached result, and when it was last used.
pub fn cached(state: &State) -> Vec<(PathBuf, SystemTime)> {
    let entries = fs::read_dir(state.root().join(DIR))
        .into_iter()
        .flatten()
        .flatten();
    entries
        .filter_map(|entry| Some((entry.path(), entry.metadata().ok()?.modified().ok()?)))
        .collect()
}

/// The ids of the volumes that hold them on any engine.
pub fn underlay_ids(state: &State) -> Vec<String> {
    cached(state)
        .iter()
        .flat_map(|(dir, _)| underlay::ids_in(dir))
        .collect()
}

fn store(made: &Path, cached: &Path) -> io::Result<()> {
    for (name, _) in PARTS {
        File::open(made.join(name))?.sync_data()?;
    }
    fs::rename(made, cached)
}

fn open(cached: &Path) -> io::Result<Vec<Delivery>> {
    // `gc` goes by this time.
    let _ = File::open(cached)?.set_modified(SystemTime::now());
    let mut deliveries = Vec::new();
    for (name, dir) in PARTS {
        deliveries.push(Delivery {
            bundle: File::open(cached.join(name))?,
            dir: dir.into(),
            is_built: true,
        });
    }
    Ok(deliveries)
}

/// The files that the step names.
struct Inputs {
    bundle: File,
    hash: String,
    /// The patterns that name none. A mistyped one would leave the cache stale.
    unmatched: Vec<String>,
}

async fn pack_inputs(state: &State, turn: &Name, policy: &Policy, setup: &Setup) -> Result<Inputs> {
    let scratch = state.scratch_dir(turn)?;
    let selection = Selection::of(policy, state)?;
    let globs: Vec<_> = setup.files.iter().map(|glob| glob.0.0.clone()).collect();
    let limit = policy.limits.disk_bytes;
    let pack = move || {
        let mut packer = Packer::new(&scratch, limit)?;
        let mut unmatched = Vec::new();
        if !globs.is_empty() {
            if let Some(selection) = &selection {
                unmatched = packer.add_matching(selection, &globs)?;
            }
            if packer.files == 0 {
                return Err(io::Error::other("no file of the workspace matches"));
            }
        }
        let mut inputs = packer.finish()?;
        inputs.rewind()?;
        let hash = files::sha256_of(&mut inputs)?;
        Ok(Inputs {
            bundle: inputs,
            hash,
            unmatched,
        })
    };
    let packing = blocking::run(move || {
        pack()
            .context(
                Code::WorkspaceInvalid,
                || "cannot give the setup step its `files`",
            )
            .map_err(|error| error.fix("correct `files` under [setup]"))
    });
    packing.await
}

/// The step has the turn's image, limits and denials, its own hosts, variables and secrets, and no model.
async fn request(
    runner: &Runner,
    of_turn: &Policy,
    setup: &Setup,
    inputs: File,
    made: &Path,
) -> Result<Request> {
    let mut layer = Layer {
        image: of_turn.image.clone().map(Text),
        env: Some(setup.env.clone()),
        secrets: Some(setup.secrets.clone()),
        ..Layer::default()
    };
    for grant in &setup.allow {
        layer
            .network
            .allow
            .get_or_insert_default()
            .push(Text::parse(&grant.0.0)?);
    }
    let as_step_of_turn = |policy: &mut Policy| {
        // A ceiling that names an agent takes this for a step of that agent's.
        policy.agent = of_turn.agent.clone();
        if setup.whole_workspace {
            policy.workspace = of_turn.workspace.clone();
            policy.read_only = true;
            policy.copying.include = of_turn.copying.include.clone();
            policy.copying.exclude = of_turn.copying.exclude.clone();
            policy.copying.history = of_turn.copying.history;
        }
        policy.network.deny = of_turn.network.deny.clone();
        policy.network.resolve = of_turn.network.resolve.clone();
        // A short limit for the turn must not cut a long install off.
        let timeout_ms = policy.limits.timeout_ms.max(of_turn.limits.timeout_ms);
        policy.limits = Limits {
            timeout_ms,
            ..of_turn.limits
        };
    };
    let grants = grants::resolve_layer(runner, layer, false, &as_step_of_turn).await?;

    let mut request = Request::for_command(grants, ["sh", "-ec", &setup.run]);
    request.contents.path_prefix = turn::path_prefix(setup);
    if !setup.whole_workspace {
        request.contents.deliveries.push(Delivery {
            bundle: inputs,
            dir: WORKSPACE.into(),
            is_built: false,
        });
    }
    request.contents.collections = collections(made, of_turn.limits.disk_bytes)
        .context(Code::StateFailed, || "cannot make a temporary file")?;
    Ok(request)
}

fn collections(made: &Path, limit: u64) -> io::Result<Vec<Collection>> {
    files::create_private_dir(made)?;
    let mut collections = Vec::new();
    for (name, dir) in PARTS {
        let file = files::private_options()
            .write(true)
            .create(true)
            .open(made.join(name))?;
        let mut collection = Collection::new(dir.into(), file, limit);
        collection.keeps_times = true;
        collection.except = NOT_KEPT.map(Into::into).into();
        collections.push(collection);
    }
    Ok(collections)
}

async fn run(
    runner: &Runner,
    parent: &Name,
    request: Request,
    output: &Output,
    controls: &mut mpsc::Receiver<Control>,
) -> Result<()> {
    let (passing, passed) = mpsc::channel(16);
    let io = Io::detached(output.again(), output.again()).controlled_by(passed);
    let recording = Recording {
        parent: Some(parent.clone()),
        ..Recording::default()
    };
    output.note("running the policy's setup step; its result is cached");
    let mut running = Box::pin(own_turns::run(runner, recording, Ok(request), io));
    let report = loop {
        tokio::select! {
            report = &mut running => break report,
            Some(control) = controls.recv() => {
                let _ = passing.try_send(control);
            }
        }
    };
    if report.exit_status() == 0 && !report.asked_to_stop {
        return Ok(());
    }
    report.as_result()?;
    if report.asked_to_stop {
        return Err(Error::new(
            Code::Interrupted,
            "interrupted during the setup step",
        ));
    }
    Err(Error::new(
        Code::SetupFailed,
        format!("the setup step {}", report.receipt.ending()),
    )
    .details(own_turns::denials_of(&report.receipt))
    .fix("mend `run` under [setup]; it has only the hosts that are listed there, and only the `files` unless `whole_workspace = true`"))
}
