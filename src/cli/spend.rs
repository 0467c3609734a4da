//! `agentnode spend`

use std::collections::BTreeMap;

use serde_json::json;

use super::console;
use crate::error::{Error, Result};
use crate::policy::usd;
use crate::state::State;
use crate::state::ledger::{self, Month, Spent};

#[derive(clap::Args)]
pub struct Options {
    /// The month to show [default: this month, in UTC]
    #[arg(long, value_name = "YYYY-MM")]
    month: Option<String>,
    /// Give each day, model or agent a row of its own [default: all three]
    #[arg(long, value_delimiter = ',')]
    by: Vec<Column>,
    /// Print the answer as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Column {
    Day,
    Model,
    Agent,
}

/// What one row adds up.
#[derive(Default, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
struct Group {
    day: Option<String>,
    model: Option<String>,
    agent: Option<String>,
}

pub fn run(state: &State, options: &Options) -> Result<u8> {
    let day = options
        .month
        .as_ref()
        .map_or_else(ledger::today, |month| format!("{}-01", month.trim()));
    let date = day
        .parse::<jiff::civil::Date>()
        .map_err(|_| Error::usage("that is not a month", "write one such as `2026-12`"))?;
    let month = Month::read(state, &date.to_string())?;
    let mut groups = BTreeMap::<Group, Spent>::new();
    let mut total = Spent::default();
    let is_shown = |column| options.by.is_empty() || options.by.contains(&column);
    for (account, spent) in &month.spent {
        let mut group = Group::default();
        if is_shown(Column::Day) {
            group.day = Some(account.day.clone());
        }
        if is_shown(Column::Model) {
            group.model = Some(format!("{}/{}", account.provider, account.model));
        }
        if is_shown(Column::Agent) {
            group.agent = account.agent.clone();
        }
        groups.entry(group).or_default().add(spent);
        total.add(spent);
    }
    if options.json {
        let rows: Vec<_> = groups
            .iter()
            .map(|(group, spent)| as_json(json!(group), spent))
            .collect();
        console::print_json(&json!({
            "month": date.strftime("%Y-%m").to_string(),
            "rows": rows,
            "total": as_json(json!({}), &total),
            "reserved_usd": usd(month.totals("").1),
        }));
    } else {
        print_table(&groups, &total);
    }
    Ok(0)
}

fn print_table(groups: &BTreeMap<Group, Spent>, total: &Spent) {
    console::print(&format!(
        "{:10}  {:34} {:8} {:>6} {:>12} {:>12} {:>10} {:>11}",
        "day", "model", "agent", "calls", "input", "cached", "output", "USD"
    ));
    for (group, spent) in groups {
        print_row(group, spent);
    }
    print_row(
        &Group {
            day: Some("total".into()),
            ..Group::default()
        },
        total,
    );
    if let count @ 1.. = total.unmetered_calls {
        console::say(&format!(
            "calls that reported no usage, charged at their worst case: {count}"
        ));
    }
    if let count @ 1.. = total.unpriced_calls {
        console::say(&format!(
            "calls to models with no price, not in the total: {count}"
        ));
    }
}

fn print_row(group: &Group, spent: &Spent) {
    let day = group.day.as_deref().unwrap_or("-");
    let model = group.model.as_deref().unwrap_or("-");
    let agent = group.agent.as_deref().unwrap_or("-");
    let cost = cost_of(spent).map_or("no price".into(), |usd| format!("{usd:.4}"));
    let usage = spent.usage;
    let input = usage.input_tokens.saturating_add(usage.cache_write_tokens);
    console::print(&format!(
        "{day:10}  {model:34} {agent:8} {:6} {input:12} {:12} {:10} {cost:>11}",
        spent.calls, usage.cache_read_tokens, usage.output_tokens
    ));
}

/// `None` if none of its calls has a price.
fn cost_of(spent: &Spent) -> Option<f64> {
    (spent.calls == 0 || spent.unpriced_calls < spent.calls).then(|| usd(spent.nano_usd))
}

fn as_json(mut row: serde_json::Value, spent: &Spent) -> serde_json::Value {
    for (key, value) in json!(spent).as_object().into_iter().flatten() {
        if key != "nano_usd" {
            row[key] = value.clone();
        }
    }
    row["cost_usd"] = json!(cost_of(spent));
    row
}
