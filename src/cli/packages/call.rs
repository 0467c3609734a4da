//! `agentnode run SLUG[:TOOL]`

use std::path::Path;

use super::person::User;
use crate::app::packages::{Assessment, Call, Dispatcher, Mode, Outcome};
use crate::cli::{FAILED, INTERRUPTED, console, signals};
use crate::error::{Code, Error, Result};
use crate::json::Json;
use crate::package::gate::Verdict;
use crate::package::parse_target;
use crate::policy::{Layer, Policy};
use crate::sandbox::Runner;
use crate::state::files;
use crate::turn::{Handling, Recording};

const MAX_INPUT: u64 = 16 << 20;

#[derive(clap::Args)]
#[command(next_help_heading = "Packages")]
pub struct CallOptions {
    /// The tool's arguments, as a JSON object
    #[arg(long, value_name = "JSON")]
    input: Option<String>,
    /// Print the outcome as one line of JSON
    #[arg(long, conflicts_with = "raw")]
    json: bool,
    /// Print the result alone, as JSON
    #[arg(long)]
    raw: bool,
    /// Say what each check decided, and what is granted
    #[arg(long)]
    explain: bool,
    /// Where it runs. Any mode but sandbox is for a trusted or curated toolpack, and runs it on
    /// this machine, where nothing is enforced
    #[arg(long, value_enum, ignore_case = true)]
    mode: Option<Mode>,
}

pub struct CallRequest<'a> {
    pub target: &'a str,
    pub files: &'a [String],
    pub layer: Layer,
    pub recording: Recording,
    pub handling: Handling,
    pub dry_run: bool,
}

impl CallOptions {
    pub fn any_given(&self) -> bool {
        self.input.is_some() || self.json || self.raw || self.explain || self.mode.is_some()
    }

    /// Of the values of `--file`, takes those that hold the input, and leaves each `SRC:DEST`.
    pub fn take_input_files(&self, files: &mut Vec<String>) -> Vec<String> {
        // With no other source of input, it is the input even if its name has a colon.
        let is_only_source = self.input.is_none() && files.len() == 1;
        files
            .extract_if(.., |file| is_only_source || !file.contains(':'))
            .collect()
    }

    pub async fn run(&self, runner: &Runner, request: CallRequest<'_>) -> Result<u8> {
        let state = &runner.state;
        let (slug, tool) = parse_target(request.target).map_err(|cause| {
            Error::usage(cause, "write `agentnode run SLUG[:TOOL] --input JSON`")
        })?;
        let mut call = Call::new(slug, tool, self.input(request.files)?, signals::on_stop());
        request.recording.check(state)?;
        call.mode = self.mode.unwrap_or_default();
        call.handling = request.handling;
        call.recording = request.recording;
        let dispatcher = Dispatcher::new(runner, User::here(state), request.layer);
        if request.dry_run {
            return Ok(match dispatcher.assess(&call).await {
                Ok(assessment) => self.show_dry_run(&assessment),
                Err(refusal) => self.show(&refusal),
            });
        }
        if self.explain
            && let Ok(assessment) = dispatcher.assess(&call).await
        {
            console::say_each(&explanation(&assessment));
        }
        Ok(self.show(&dispatcher.run(&mut call).await))
    }

    fn input(&self, files: &[String]) -> Result<Json> {
        let (origin, text) = match (&self.input, files) {
            (Some(text), []) => (
                "`--input`".into(),
                text.trim_start_matches('\u{feff}').to_owned(),
            ),
            (None, [file]) => {
                let missing =
                    || Error::usage(format!("there is no file `{file}`"), "check the path");
                (
                    format!("`{file}`"),
                    files::read_text_within(Path::new(file), MAX_INPUT)?.ok_or_else(missing)?,
                )
            }
            _ => {
                return Err(Error::usage(
                    "a package needs its input, from one place",
                    "give `--input JSON` or `--file PATH`; `--input '{}'` is none, and `--file SRC:DEST` copies a file in",
                ));
            }
        };
        let fix = if text.contains(['“', '”']) {
            "replace the curly quotes with straight ones"
        } else {
            r#"write it as in '{"text": "hello"}'"#
        };
        match Json::parse(&text) {
            Ok(input @ Json::Object(_)) => Ok(input),
            Ok(_) => Err(Error::usage(format!("{origin} is not a JSON object"), fix)),
            Err(cause) => Err(Error::usage(
                format!("{origin} is not valid JSON: {cause}"),
                fix,
            )),
        }
    }

    fn show_dry_run(&self, assessment: &Assessment) -> u8 {
        if self.json {
            let grants = Json::of(&*assessment.grants.policy);
            console::print(
                &Json::object([
                    ("dry_run", Json::Bool(true)),
                    ("policy", assessment.policy()),
                    ("grants", grants),
                ])
                .line(),
            );
        } else {
            for line in explanation(assessment) {
                console::print(&line);
            }
        }
        match assessment.worst().action {
            Verdict::Allow => 0,
            Verdict::Prompt if console::is_attended() => 0,
            _ => FAILED,
        }
    }

    fn show(&self, outcome: &Outcome) -> u8 {
        if self.json {
            console::print(&outcome.to_json().line());
        } else if outcome.error.is_none()
            && let Some(result) = &outcome.result
        {
            match result {
                _ if self.raw => console::print(&result.line()),
                Json::Object(fields) => {
                    for (key, value) in fields {
                        print_value(&format!("{key}: "), value);
                    }
                }
                _ => print_value("", result),
            }
        }
        let Some(error) = &outcome.error else {
            return 0;
        };
        console::report(error);
        if error.code == Code::Interrupted {
            INTERRUPTED
        } else {
            FAILED
        }
    }
}

fn print_value(label: &str, value: &Json) {
    let text = value
        .as_str()
        .map_or_else(|| value.readable(), String::from);
    let mut lines = text.lines();
    let indent = " ".repeat(label.len().min(2));
    console::print(&format!("{label}{}", lines.next().unwrap_or_default()));
    for line in lines {
        console::print(&format!("{indent}{line}"));
    }
}

/// What a call would be granted, and what each check says.
pub fn explanation(assessment: &Assessment) -> Vec<String> {
    let found = &assessment.found;
    let policy = &*assessment.grants.policy;
    let mut name = found.package.slug.clone();
    if let Some(tool) = &assessment.tool {
        name += &format!(":{tool}");
    }
    let hosts = policy.network.allow.iter().map(|host| host.as_grant());
    let limits = policy
        .limits
        .as_written()
        .map(|(name, value)| format!("{name} {value}"));
    let mut lines = vec![
        format!(
            "package  {name} {}, {}, {}",
            found.metadata.version,
            found.metadata.kind(),
            found.trust
        ),
        format!(
            "action   {}; {} risk",
            or_none(&assessment.action_types),
            assessment.risk
        ),
        format!("network  {}", or_none(hosts)),
        format!("files    {}", or_none(files_of(policy))),
        format!("secrets  {}", or_none(policy.secrets.keys())),
        format!("model    {}", or_none(&policy.providers)),
        format!("limits   {}", limits.join(", ")),
    ];
    for (_, decision) in &assessment.decisions {
        lines.push(format!(
            "{:8} {}: {}",
            decision.action.as_str(),
            decision.source,
            decision.reason
        ));
    }
    for warning in &assessment.warnings {
        lines.push(format!("warning  {warning}"));
    }
    lines
}

fn files_of(policy: &Policy) -> Vec<String> {
    let mut files = Vec::new();
    if let Some(dir) = &policy.workspace {
        let access = if policy.read_only {
            "to read"
        } else {
            "with changes kept for review"
        };
        files.push(format!("a copy of {}, {access}", dir.display()));
    }
    for file in &policy.copying.files {
        files.push(format!("{} in, as {}", file.on_host, file.inside));
    }
    for file in &policy.copying.outputs {
        files.push(format!("{} out, to {}", file.inside, file.on_host));
    }
    files
}

fn or_none(items: impl IntoIterator<Item = impl ToString>) -> String {
    let names: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    if names.is_empty() {
        "none".into()
    } else {
        names.join(", ")
    }
}
