//! `agentnode logs`

use serde_json::{Value, json};

use super::console;
use crate::app::detached::Detached;
use crate::error::{Code, Error, Result};
use crate::policy::Name;
use crate::state::{State, runs};

#[derive(clap::Args)]
pub struct Options {
    /// A detached turn, its session, or an agent package's run [default: list the latest runs of agent packages]
    id: Option<String>,
    /// List this many
    #[arg(short = 'n', long, default_value_t = 10, value_name = "N")]
    limit: usize,
    /// Go on until the turn ends
    #[arg(short, long)]
    follow: bool,
    #[arg(long)]
    json: bool,
}

pub async fn run(state: &State, options: &Options) -> Result<u8> {
    if let Some(turn) = options
        .id
        .as_deref()
        .and_then(|id| Detached::find(state, &Name::parse(id.trim()).ok()?))
    {
        super::signals::on_stop()
            .run_until_cancelled(turn.show(options.follow))
            .await
            .transpose()?;
        (!turn.is_running()).then(|| super::background::finish(&turn));
        return Ok(0);
    }
    let rows = match &options.id {
        Some(id) => runs::read(state, &Name::parse(id.trim())?)?.ok_or_else(|| {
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
    } else if rows.is_empty() {
        console::print("no agent package has run");
    }
    for row in rows.iter().filter(|_| !options.json) {
        let is_shown = |(key, value): &(&String, &Value)| {
            *key != "ts" && !value.is_null() && (*key != "run_id" || options.id.is_none())
        };
        let fields = row.as_object().into_iter().flatten().filter(is_shown);
        let fields: Vec<_> = fields
            .map(|(key, value)| {
                format!(
                    "{key}={}",
                    value.as_str().map_or(value.to_string(), String::from)
                )
            })
            .collect();
        console::print(&format!(
            "{:.19}  {}",
            row["ts"].as_str().unwrap_or_default(),
            fields.join(" ")
        ));
    }
    Ok(0)
}

fn overview(state: &State, id: &str) -> Option<Value> {
    let events = runs::read(state, &Name::parse(id).ok()?).ok()??;
    Some(
        json!({"run_id": id, "ts": events.first()?["ts"], "slug": events.first()?["slug"], "success": events.last()?["success"]}),
    )
}
