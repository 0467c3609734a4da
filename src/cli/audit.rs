//! `agentnode audit`

use serde_json::Value;

use super::console;
use crate::error::Result;
use crate::state::{State, audit};
use crate::text::count;

/// The Python SDK's. The log itself has more.
const FIELDS: [&str; 8] = [
    "ts",
    "event",
    "slug",
    "tool_name",
    "action",
    "source",
    "reason",
    "trust",
];

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Options {
    #[command(subcommand)]
    command: Option<Command>,
    /// Show the last N that match
    #[arg(short = 'n', long, default_value_t = 20, value_name = "N")]
    limit: usize,
    /// Such as turn, apply or lock_seal
    #[arg(short, long)]
    event: Option<String>,
    /// A package's name
    #[arg(short, long)]
    slug: Option<String>,
    /// Such as allow or deny
    #[arg(short, long)]
    action: Option<String>,
    /// A tool's name
    #[arg(long)]
    tool: Option<String>,
    #[arg(long)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Check that no line was edited, removed or moved
    Verify {
        /// A hash that an earlier check printed, which a line must still have
        #[arg(long, value_name = "HASH")]
        head: Option<String>,
        #[arg(long)]
        json: bool,
    },
}

fn verify(state: &State, anchor: Option<&str>, json: bool) -> Result<u8> {
    let found = audit::verify(state, anchor)?;
    match &found.fault {
        _ if json => console::print_json(&found),
        Some(fault) => console::print(&format!("the audit log is not intact: {fault}")),
        None if found.lines == 0 => console::print("the audit log has no chained line"),
        None => console::print(&format!(
            "verified {}, up to {}",
            count(found.lines, "line"),
            found.head
        )),
    }
    if found.unchained > 0 && found.fault.is_none() && !json {
        console::print(&format!(
            "not covered: {} that agentnode did not write whole",
            count(found.unchained, "line")
        ));
    }
    Ok(found.fault.is_some().into())
}

pub fn run(state: &State, options: &Options) -> Result<u8> {
    if let Some(Command::Verify { head, json }) = &options.command {
        return verify(state, head.as_deref(), *json);
    }
    let filters = [
        ("event", &options.event),
        ("slug", &options.slug),
        ("action", &options.action),
        ("tool_name", &options.tool),
    ];
    let matches = |line: &Value| {
        filters
            .iter()
            .all(|(field, wanted)| wanted.as_ref().is_none_or(|wanted| line[field] == **wanted))
    };
    let lines = audit::last(state, options.limit, matches)?;
    if lines.is_empty() {
        // The SDK says this in words even for `--json`.
        console::print("no audit entries match");
    } else if options.json {
        console::print_json(
            &lines
                .iter()
                .map(|line| {
                    FIELDS
                        .into_iter()
                        .map(|field| (field, line[field].clone()))
                        .collect()
                })
                .collect::<Vec<Value>>(),
        );
    } else {
        for line in &lines {
            let [ts, event, slug, tool, action, _, reason, _] =
                FIELDS.map(|field| line[field].as_str().unwrap_or_default());
            let subject = if slug.is_empty() {
                line["request_id"].as_str().unwrap_or_default().into()
            } else {
                [slug, tool].join(":")
            };
            console::print(&format!(
                "{ts:.19}  {action:6} {event:20} {:28} {reason}",
                subject.trim_end_matches(':')
            ));
        }
    }
    Ok(0)
}
