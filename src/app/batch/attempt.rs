//! One turn of a batch, and the files that it leaves among the results.

use std::fs;
use std::path::{Path, PathBuf};

use tokio::sync::mpsc;

use super::Order;
use super::journal::Entry;
use super::tasks::Task;
use crate::app::{self, grants};
use crate::blocking;
use crate::broker::SharedBudget;
use crate::error::{Code, Context, Result};
use crate::policy::Name;
use crate::sandbox::{Control, Runner};
use crate::state::lease::Lease;
use crate::state::{State, agents, files};
use crate::terminal::Output;
use crate::turn::{Io, Recording, Report, Request};
use crate::warnings::warn;
use crate::workspace::{self, Pending};

pub const RECEIPT: &str = "receipt.json";
const PATCH: &str = "patch";

pub struct Attempt {
    pub turn: Name,
    pub report: Report,
    /// The pending changes that the turn's patch replaces.
    pub replaced: Option<Pending>,
}

pub fn result_path(out: &Path, id: &Name, kind: &str) -> PathBuf {
    out.join(format!("{id}.{kind}"))
}

pub async fn run(
    runner: &Runner,
    order: &Order,
    task: &Task,
    entry: Entry,
    budget: SharedBudget,
    controls: mpsc::Receiver<Control>,
) -> Attempt {
    let receipt = result_path(&order.out, &task.id, RECEIPT);
    let patch = result_path(&order.out, &task.id, PATCH);
    // An earlier attempt's must not pass for this one's.
    let _ = fs::remove_file(&receipt);
    let _ = fs::remove_file(&patch);

    let mut io = Io::default();
    let request = Box::pin(prepare(runner, order, task, budget, &mut io)).await;
    let recording = Recording {
        id: Some(entry.turn.to_string()),
        receipt_copy: Some(receipt),
        ..Recording::default()
    };
    let report = app::run::run(runner, recording, request, io.controlled_by(controls)).await;

    let state = runner.state.clone();
    let turn = entry.turn.clone();
    let replaced = match blocking::run(move || replaced_by_patch(&state, &turn, &patch)).await {
        Ok(replaced) => replaced,
        Err(error) => {
            warn(format!(
                "the changes of {} stay pending as turn {}, since {error}",
                entry.id, entry.turn
            ));
            None
        }
    };
    Attempt {
        turn: entry.turn,
        report,
        replaced,
    }
}

/// Points `io` at the task's logs, and returns its request.
async fn prepare(
    runner: &Runner,
    order: &Order,
    task: &Task,
    budget: SharedBudget,
    io: &mut Io,
) -> Result<Request> {
    io.stdout = new_log(&result_path(&order.out, &task.id, "stdout"))?;
    io.stderr = new_log(&result_path(&order.out, &task.id, "stderr"))?;
    let mut own = task.asked.layer()?;
    agents::resolve(&runner.state, &mut own)?;
    let grants =
        grants::resolve_layer(runner, order.layer.clone().stack(own), false, &|_| {}).await?;
    let has_changes = grants.policy.workspace.is_some() && !grants.policy.read_only;
    let mut request = Request::for_command(grants, &task.asked.command);
    request.prompt = task.asked.prompt.clone().map(Into::into);
    request.models.budget = budget;
    if has_changes {
        request.handling.patch = Some(result_path(&order.out, &task.id, PATCH));
    }
    Ok(request)
}

fn new_log(path: &Path) -> Result<Output> {
    let _ = fs::remove_file(path);
    let file = files::private_options()
        .read(true)
        .append(true)
        .create_new(true)
        .open(path)
        .context(Code::OutputFailed, || {
            format!("cannot write `{}`", path.display())
        })?;
    Ok(Output::log(file, false))
}

/// The turn's pending changes, if applying `patch` has been shown to make the very same ones.
fn replaced_by_patch(state: &State, turn: &Name, patch: &Path) -> Result<Option<Pending>> {
    let Some(pending) = Pending::of_turn(state, turn)? else {
        return Ok(None);
    };
    if pending.has_commits() || !patch.exists() {
        return Ok(None);
    }
    // Under a lease, so that the next command removes the temporary files if this one is killed.
    let lease = Lease::take_unnamed(state, b"")?;
    let checked = workspace::check_patch(patch, &pending, &state.scratch_dir(&lease.turn)?);
    lease.release();
    checked?;
    Ok(Some(pending))
}
