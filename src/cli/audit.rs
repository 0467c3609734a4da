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
    /// Show the last N lines that match
    #[arg(short = 'n', long, default_value_t = 20, value_name = "N")]
    limit: usize,
    /// Only lines of this event, such as turn, apply or lock_seal
    #[arg(short, long)]
    event: Option<String>,
    /// Only lines about this package
    #[arg(short, long)]
    slug: Option<String>,
    /// Only lines with this verdict, such as allow or deny
    #[arg(short, long)]
    action: Option<String>,
    /// Only lines about this tool
    #[arg(long)]
    tool: Option<String>,
    /// Print the answer as JSON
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
        /// Print the answer as JSON
        #[arg(long)]
        json: bool,
    },
}

fn verify(state: &State, anchor: Option<&str>, json: bool) -> Result<u8> {
    let found = audit::verify(state, anchor)?;
    if json {
        console::print_json(&found);
    } else if let Some(fault) = &found.fault {
        console::print(&format!("the audit log is not intact: {fault}"));
    } else {
        if found.lines == 0 {
            console::print("the audit log has no chained line");
        } else {
            console::print(&format!(
                "verified {}, up to {}",
                count(found.lines, "line"),
                found.head
            ));
        }
        if found.unchained > 0 {
            let lines = count(found.unchained, "line");
            console::print(&format!(
                "not covered: {lines} that agentnode did not write whole"
            ));
        }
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
        console::print_json(&lines.iter().map(sdk_fields).collect::<Vec<_>>());
    } else {
        for line in &lines {
            console::print(&row(line));
        }
    }
    Ok(0)
}

fn sdk_fields(line: &Value) -> Value {
    FIELDS
        .into_iter()
        .map(|field| (field, line[field].clone()))
        .collect()
}

fn row(line: &Value) -> String {
    let field = |name: &str| line[name].as_str().unwrap_or_default();
    let subject = match field("slug") {
        "" => field("request_id").into(),
        slug => format!("{slug}:{}", field("tool_name")),
    };
    format!(
        "{:.19}  {:6} {:20} {:28} {}",
        field("ts"),
        field("action"),
        field("event"),
        subject.trim_end_matches(':'),
        field("reason")
    )
}
