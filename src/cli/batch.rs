//! `agentnode batch`

use std::collections::HashSet;
use std::path::PathBuf;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

use super::grants::GrantOptions;
use super::{FAILED, INTERRUPTED, console, signals, startup};
use crate::app::batch::{self, Batch, MOST_AT_ONCE, Order, Tally};
use crate::error::Result;
use crate::policy::Name;
use crate::sandbox::Runner;
use crate::text;
use crate::turn::Report;

#[derive(clap::Args)]
#[command(
    after_help = "Each line is a turn: `{\"id\": \"a\", \"prompt\": \"fix the test\"}` or `{\"command\": [\"make\"]}`, \
    with its own \"agent\", \"workspace\" and \"env\" if need be. The options hold for each turn, and `--budget` for all together."
)]
pub struct Options {
    /// The file of turns, with one JSON object on each line
    #[arg(id = "tasks", value_name = "FILE")]
    file: PathBuf,
    /// How many turns run at once
    #[arg(
        short = 'j',
        long,
        value_name = "N",
        default_value_t = 4,
        value_parser = clap::value_parser!(u16).range(1..=i64::from(MOST_AT_ONCE))
    )]
    parallel: u16,
    /// Where to put each turn's receipt, patch and output [default: FILE's name, with .results]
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
    startup::raise_descriptor_limit(options.parallel.into());
    let named = options.grants.policy.as_deref();
    let (layer, notices) = batch::common_policy(runner, named, options.grants.layer()?).await?;
    console::say_each(&notices);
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
    let mut display = Display::new(batch.tally().total, batch.due());
    let mut show = |id: &Name, report: &Report, cost| display.turn_ended(id, report, cost);
    let tally = batch.run(signals::forward(), &mut show).await;
    display.bar.finish_and_clear();
    conclude(&order, &tally);
    if options.json {
        console::print_json(&tally);
    }
    Ok(if tally.was_interrupted {
        INTERRUPTED
    } else if tally.succeeded < tally.total {
        FAILED
    } else {
        0
    })
}

/// A bar on a terminal, and a line for each turn elsewhere.
struct Display {
    bar: ProgressBar,
    total: usize,
    /// Each warning and each fix is said once.
    told: HashSet<String>,
}

impl Display {
    fn new(total: usize, due: usize) -> Self {
        let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {elapsed} {msg}")
            .unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = ProgressBar::new(total as u64)
            .with_style(style)
            .with_position((total - due) as u64);
        bar.enable_steady_tick(Duration::from_secs(1));
        Self {
            bar,
            total,
            told: HashSet::new(),
        }
    }

    fn turn_ended(&mut self, id: &Name, report: &Report, cost: f64) {
        self.bar.inc(1);
        self.bar.set_message(format!("${cost:.4}"));
        let model = &report.receipt.model;
        for warning in model.warnings.iter().chain(&model.explanation) {
            if self.told.insert(warning.clone()) {
                self.say(&format!("{id}: {warning}"));
            }
        }
        if report.exit_status() == 0 && !self.bar.is_hidden() {
            return;
        }
        let error = report.errors.first();
        let what = error.map_or_else(|| report.receipt.ending(), ToString::to_string);
        self.say(&format!(
            "[{}/{}] {id}: {what}",
            self.bar.position(),
            self.total
        ));
        if let Some(fix) = error.and_then(|error| error.fix.as_ref())
            && self.told.insert(fix.clone())
        {
            self.say(&format!("fix: {fix}"));
        }
    }

    fn say(&self, text: &str) {
        self.bar.suspend(|| console::say(text));
    }
}

fn conclude(order: &Order, tally: &Tally) {
    let Tally {
        succeeded,
        failed,
        left,
        cost_usd,
        ..
    } = tally;
    if let Some(cause) = &tally.stopped_by {
        console::say(&format!("the batch stopped early: {cause}"));
    }
    let turns = text::count(tally.total, "turn");
    let out = order.out.display();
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
