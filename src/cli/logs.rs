//! `agentnode logs`

use serde_json::{Value, json};

use super::{background, console};
use crate::app::detached::Detached;
use crate::app::naming;
use crate::error::{Code, Error, Result};
use crate::policy::Name;
use crate::state::{State, runs};

#[derive(clap::Args)]
pub struct Options {
    /// A detached turn, its session, or an agent package's run [default: list the latest runs of
    /// agent packages]
    id: Option<String>,
    /// List this many runs of agent packages
    #[arg(short = 'n', long, default_value_t = 10, value_name = "N")]
    limit: usize,
    /// Go on until the turn ends
    #[arg(short, long)]
    follow: bool,
    /// Print the answer as JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(state: &State, options: &Options) -> Result<u8> {
    if let Some(id) = &options.id
        && let Some(turn) = Detached::find(state, &Name::parse(id.trim())?)?
    {
        background::show(&turn, options.follow).await?;
        if !turn.is_running() {
            background::finish(&turn);
        }
        return Ok(0);
    }
    let rows = match &options.id {
        Some(id) => read_run(state, id)?.ok_or_else(|| {
            Error::new(Code::NothingPending, format!("there is no log of `{id}`")).fix(
                "only a turn started with `--detach` keeps its output; `agentnode ps` lists those",
            )
        })?,
        None => runs::all(state)
            .iter()
            .take(options.limit)
            .filter_map(|(_, id)| overview(state, id))
            .collect(),
    };
    if options.json {
        console::print_json(&rows);
        return Ok(0);
    }
    if rows.is_empty() {
        console::print("no agent package has run");
    }
    for row in &rows {
        let mut fields = Vec::new();
        for (key, value) in row.as_object().into_iter().flatten() {
            if key != "ts" && !value.is_null() && (key != "run_id" || options.id.is_none()) {
                fields.push(format!("{key}={}", console::unquoted(value)));
            }
        }
        let time = row["ts"].as_str().unwrap_or_default();
        console::print(&format!("{time:.19}  {}", fields.join(" ")));
    }
    Ok(0)
}

fn read_run(state: &State, typed: &str) -> Result<Option<Vec<Value>>> {
    let newest = || {
        let runs = runs::all(state);
        runs.first().map(|(_, id)| Name::parse(id)).transpose()
    };
    runs::read(
        state,
        &naming::expand(state, &Name::parse(typed.trim())?, newest)?,
    )
}

fn overview(state: &State, id: &str) -> Option<Value> {
    let events = runs::read(state, &Name::parse(id).ok()?).ok()??;
    let first = events.first()?;
    let success = &events.last()?["success"];
    Some(json!({"run_id": id, "ts": first["ts"], "slug": first["slug"], "success": success}))
}
