//! `agentnode batch`

use std::path::PathBuf;

use indicatif::{ProgressBar, ProgressStyle};

use super::grants::GrantOptions;
use super::{FAILED, INTERRUPTED, console, signals};
use crate::app::batch::{Batch, MOST_AT_ONCE, Order, Tally};
use crate::app::grants;
use crate::error::{Error, Result};
use crate::policy::Name;
use crate::sandbox::Runner;
use crate::text;
use crate::turn::Report;

#[derive(clap::Args)]
#[command(
    after_help = "Each line is a turn: {\"id\": \"a\", \"prompt\": \"fix the test\"} or {\"command\": [\"make\"]}, \
    with its own \"agent\", \"workspace\" and \"env\" if need be. The options hold for each turn, and `--budget` for all together."
)]
pub struct Options {
    /// JSON Lines
    #[arg(id = "tasks", value_name = "FILE")]
    file: PathBuf,
    /// How many turns run at once
    #[arg(short = 'j', long, value_name = "N", default_value_t = 4, value_parser = clap::value_parser!(u16).range(1..=i64::from(MOST_AT_ONCE)))]
    parallel: u16,
    /// For each turn's receipt, patch and output [default: FILE's name, with .results]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Go on after an interrupt: run only the turns that are not finished
    #[arg(long)]
    resume: bool,
    /// Resume, and also run those again that finished with a status other than 0
    #[arg(long)]
    retry_failed: bool,
    /// Print the totals as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    grants: GrantOptions,
}

pub async fn run(runner: &Runner, options: Options) -> Result<u8> {
    let state = &runner.state;
    super::run::raise_descriptor_limit(options.parallel.into());
    let layer = grants::stack(
        state,
        options.grants.policy.as_deref(),
        options.grants.layer()?,
    )?;
    if layer
        .workspace
        .outputs
        .as_ref()
        .is_some_and(|outputs| !outputs.is_empty())
    {
        return Err(Error::usage(
            "each turn's `--output` would replace the last one's",
            "have the turns write into the workspace, or to stdout",
        ));
    }
    // A line may bring its own workspace.
    let mut common = layer.clone();
    common.workspace.enabled = Some(false);
    grants::resolve(runner, None, common, false)
        .await?
        .notices
        .iter()
        .for_each(|notice| console::say(notice));
    let order = Order {
        out: options
            .out
            .unwrap_or_else(|| options.file.with_extension("results")),
        file: options.file,
        layer,
        parallel: options.parallel.into(),
        resumes: options.resume || options.retry_failed,
        retries_failed: options.retry_failed,
    };
    let batch = Batch::open(runner, &order)?;
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {elapsed} {msg}")
        .unwrap_or_else(|_| ProgressStyle::default_bar());
    let total = batch.tally().total;
    let bar = ProgressBar::new(total as u64)
        .with_style(style)
        .with_position((total - batch.due()) as u64);
    bar.enable_steady_tick(std::time::Duration::from_secs(1));
    let mut told = std::collections::HashSet::new();
    let mut show = |id: &Name, report: &Report, cost: f64| {
        bar.inc(1);
        bar.set_message(format!("${cost:.4}"));
        let model = &report.receipt.model;
        for warning in model.warnings.iter().chain(&model.explanation) {
            if told.insert(warning.clone()) {
                bar.suspend(|| console::say(&format!("{id}: {warning}")));
            }
        }
        if report.exit_status() != 0 || bar.is_hidden() {
            let what = report
                .errors
                .first()
                .map_or_else(|| report.receipt.ending(), ToString::to_string);
            let fix = report
                .errors
                .first()
                .and_then(|error| error.fix.clone())
                .filter(|fix| told.insert(fix.clone()));
            let done = bar.position();
            bar.suspend(|| {
                console::say(&format!("[{done}/{total}] {id}: {what}"));
                fix.into_iter()
                    .for_each(|fix| console::say(&format!("fix: {fix}")));
            });
        }
    };
    let tally = batch.run(signals::forward(), &mut show).await;
    bar.finish_and_clear();
    conclude(&order, &tally);
    options.json.then(|| console::print_json(&tally));
    Ok(if tally.was_interrupted {
        INTERRUPTED
    } else if tally.succeeded < tally.total {
        FAILED
    } else {
        0
    })
}

fn conclude(order: &Order, tally: &Tally) {
    let Tally {
        succeeded,
        failed,
        left,
        cost_usd,
        ..
    } = tally;
    tally
        .stopped_by
        .iter()
        .for_each(|cause| console::say(&format!("the batch stopped early: {cause}")));
    let (turns, out) = (text::count(tally.total, "turn"), order.out.display());
    console::say(&format!(
        "{turns}: {succeeded} succeeded, {failed} failed, {left} left; ${cost_usd:.4}; the results are in {out}"
    ));
    if *failed > 0 {
        console::say("`--retry-failed` runs those that failed again");
    }
    if *left > 0 {
        console::say("the same command with `--resume` runs those that are left");
    }
}
