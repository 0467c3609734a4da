//! `agentnode spend`

use std::collections::BTreeMap;

use serde_json::json;

use super::console;
use crate::error::{Error, Result};
use crate::policy::usd;
use crate::state::State;
use crate::state::ledger::{self, Account, Month, Spent};

#[derive(clap::Args)]
pub struct Options {
    /// [default: this month, in UTC]
    #[arg(long, value_name = "YYYY-MM")]
    month: Option<String>,
    /// What to add up by [default: all three]
    #[arg(long, value_delimiter = ',')]
    by: Vec<Column>,
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Column {
    Day,
    Model,
    Agent,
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
    let shown = |column, value: Option<&String>| {
        value
            .filter(|_| options.by.is_empty() || options.by.contains(&column))
            .cloned()
    };
    let (mut groups, mut total) = (BTreeMap::<_, Spent>::new(), Spent::default());
    for (
        Account {
            day,
            provider,
            model,
            agent,
        },
        spent,
    ) in &month.spent
    {
        let key = [
            shown(Column::Day, Some(day)),
            shown(Column::Model, Some(&format!("{provider}/{model}"))),
            shown(Column::Agent, agent.as_ref()),
        ];
        groups.entry(key).or_default().add(spent);
        total.add(spent);
    }
    let reserved = usd(month.totals("").1);
    if options.json {
        let rows: Vec<_> = groups
            .iter()
            .map(|([day, model, agent], spent)| {
                as_json(json!({"day": day, "model": model, "agent": agent}), spent)
            })
            .collect();
        console::print_json(
            &json!({"month": date.strftime("%Y-%m").to_string(), "rows": rows, "total": as_json(json!({}), &total), "reserved_usd": reserved}),
        );
        return Ok(0);
    }
    console::print(&format!(
        "{:10}  {:34} {:8} {:>6} {:>12} {:>12} {:>10} {:>11}",
        "day", "model", "agent", "calls", "input", "cached", "output", "USD"
    ));
    for (key, spent) in groups
        .iter()
        .chain([(&[Some("total".into()), None, None], &total)])
    {
        let ([day, model, agent], usage) = (
            key.each_ref().map(|part| part.as_deref().unwrap_or("-")),
            spent.usage,
        );
        let cost = if spent.calls > 0 && spent.unpriced_calls == spent.calls {
            "no price".into()
        } else {
            format!("{:.4}", usd(spent.nano_usd))
        };
        let input = usage.input_tokens.saturating_add(usage.cache_write_tokens);
        console::print(&format!(
            "{day:10}  {model:34} {agent:8} {:6} {input:12} {:12} {:10} {cost:>11}",
            spent.calls, usage.cache_read_tokens, usage.output_tokens
        ));
    }
    let notes = [
        (
            total.unmetered_calls,
            "calls that reported no usage, charged at their worst case",
        ),
        (
            total.unpriced_calls,
            "calls to models with no price, not in the total",
        ),
    ];
    notes
        .iter()
        .filter(|(count, _)| *count > 0)
        .for_each(|(count, what)| console::say(&format!("{what}: {count}")));
    Ok(0)
}

fn as_json(mut row: serde_json::Value, spent: &Spent) -> serde_json::Value {
    json!(spent)
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(key, _)| *key != "nano_usd")
        .for_each(|(key, value)| row[key] = value.clone());
    row["cost_usd"] = json!(
        (spent.calls == 0 || spent.unpriced_calls < spent.calls).then(|| usd(spent.nano_usd))
    );
    row
}
