//! `agentnode run SLUG[:TOOL]`

use std::path::Path;

use super::person::User;
use super::{FAILED, INTERRUPTED, console, signals};
use crate::app::packages::{Assessment, Call, Dispatcher, Mode, Outcome};
use crate::error::{Code, Error, Result};
use crate::json::Json;
use crate::package::gate::Verdict;
use crate::package::parse_target;
use crate::policy::Layer;
use crate::sandbox::Runner;
use crate::state::files;
use crate::turn::Recording;

const MAX_INPUT: u64 = 16 << 20;

#[derive(clap::Args)]
#[command(next_help_heading = "Packages")]
pub struct PackageOptions {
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
    /// Run a trusted or curated toolpack on this machine, where nothing is enforced
    #[arg(long, value_enum, ignore_case = true)]
    mode: Option<Mode>,
}

pub struct Order<'a> {
    pub target: &'a str,
    pub files: &'a [String],
    pub layer: Layer,
    pub recording: Recording,
    pub handling: crate::turn::Handling,
    pub dry_run: bool,
}

impl PackageOptions {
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

    pub async fn run(&self, runner: &Runner, order: Order<'_>) -> Result<u8> {
        let state = &runner.state;
        let (slug, tool) = parse_target(order.target).map_err(|cause| {
            Error::usage(cause, "write `agentnode run SLUG[:TOOL] --input JSON`")
        })?;
        let mut call = Call::new(slug, tool, self.input(order.files)?, signals::on_stop());
        order.recording.check(state)?;
        (call.mode, call.handling, call.recording) = (
            self.mode.unwrap_or_default(),
            order.handling,
            order.recording,
        );
        let dispatcher = Dispatcher::new(runner, User::here(state), order.layer);
        if order.dry_run {
            return Ok(dispatcher.assess(&call).await.map_or_else(
                |refusal| self.show(&refusal),
                |assessment| self.foretell(&assessment),
            ));
        }
        if self.explain
            && let Ok(assessment) = dispatcher.assess(&call).await
        {
            explanation(&assessment)
                .iter()
                .for_each(|line| console::say(line));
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

    fn foretell(&self, assessment: &Assessment) -> u8 {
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
            explanation(assessment)
                .iter()
                .for_each(|line| console::print(line));
        }
        match assessment.worst().action {
            Verdict::Allow => 0,
            Verdict::Prompt if console::is_attended() => 0,
            _ => FAILED,
        }
    }

    fn show(&self, outcome: &Outcome) -> u8 {
        match outcome.result.as_ref().filter(|_| outcome.error.is_none()) {
            _ if self.json => console::print(&outcome.to_json().line()),
            Some(result) if self.raw => console::print(&result.line()),
            Some(Json::Object(fields)) => fields
                .iter()
                .for_each(|(key, value)| print_value(&format!("{key}: "), value)),
            Some(result) => print_value("", result),
            None => {}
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
    let (mut lines, indent) = (text.lines(), " ".repeat(label.len().min(2)));
    console::print(&format!("{label}{}", lines.next().unwrap_or_default()));
    lines.for_each(|line| console::print(&format!("{indent}{line}")));
}

pub fn explanation(assessment: &Assessment) -> Vec<String> {
    let (found, policy) = (&assessment.found, &*assessment.grants.policy);
    let or_none = |names: Vec<String>| {
        if names.is_empty() {
            "none".into()
        } else {
            names.join(", ")
        }
    };
    let tool = assessment
        .tool
        .as_ref()
        .map(|tool| format!(":{tool}"))
        .unwrap_or_default();
    let access = if policy.read_only {
        "to read"
    } else {
        "with changes kept for review"
    };
    let mut files = Vec::from_iter(
        policy
            .workspace
            .as_ref()
            .map(|dir| format!("a copy of {}, {access}", dir.display())),
    );
    files.extend(
        policy
            .copying
            .files
            .iter()
            .map(|file| format!("{} in, as {}", file.on_host, file.inside)),
    );
    files.extend(
        policy
            .copying
            .outputs
            .iter()
            .map(|file| format!("{} out, to {}", file.inside, file.on_host)),
    );
    let limits = policy
        .limits
        .as_written()
        .map(|(name, value)| format!("{name} {value}"));
    let facts = [
        format!(
            "package  {}{tool} {}, {}, {}",
            found.package.slug,
            found.terms.version,
            found.terms.kind(),
            found.trust
        ),
        format!(
            "action   {}; {} risk",
            or_none(
                assessment
                    .action_types
                    .iter()
                    .map(ToString::to_string)
                    .collect()
            ),
            assessment.risk
        ),
        format!(
            "network  {}",
            or_none(
                policy
                    .network
                    .allow
                    .iter()
                    .map(|host| host.as_grant())
                    .collect()
            )
        ),
        format!("files    {}", or_none(files)),
        format!(
            "secrets  {}",
            or_none(policy.secrets.keys().cloned().collect())
        ),
        format!(
            "model    {}",
            or_none(policy.providers.iter().cloned().collect())
        ),
        format!("limits   {}", limits.join(", ")),
    ];
    let decisions = assessment
        .decisions
        .iter()
        .map(|(_, it)| format!("{:8} {}: {}", it.action.as_str(), it.source, it.reason));
    facts
        .into_iter()
        .chain(decisions)
        .chain(
            assessment
                .warnings
                .iter()
                .map(|warning| format!("warning  {warning}")),
        )
        .collect()
}
