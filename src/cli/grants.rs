//! The options that grant and limit, which `run`, `batch`, `policy` and `trigger` share.

use std::ffi::OsString;
use std::path::PathBuf;

use super::console;
use crate::app::grants;
use crate::error::{Error, Result};
use crate::policy::{
    FromText, Layer, LimitsLayer, ModelLayer, NetworkLayer, Part, Secret, Share, Text, Variable,
    WorkspaceLayer,
};
use crate::sandbox::Runner;
use crate::turn::Grants;

// The headings in `--help`.
pub const WHAT: &str = "What to run";
pub const FILES: &str = "Files";
const NETWORK: &str = "Network";
const MODELS: &str = "Models";
const TOOLS: &str = "Tools and other agents";
const LIMITS: &str = "Limits";
pub const RECORDS: &str = "Records";

// Values are taken as text and parsed later, so that a bad one still gets its receipt.
#[derive(clap::Args, Default)]
pub struct GrantOptions {
    /// Run a known agent (claude, codex, aider, vibe, mini, openhands, the untested gemini and
    /// opencode, or one of yours), with its image and provider, on
    /// the current directory. `run --attempts` takes several
    #[arg(long, value_name = "NAME", help_heading = WHAT, value_delimiter = ',')]
    pub agent: Vec<String>,
    /// Start from this policy. A file's name has a `/` or ends in `.toml`
    #[arg(long, value_name = "NAME|FILE", help_heading = WHAT)]
    pub policy: Option<String>,
    /// The image: a pin's name, REPO@sha256:DIGEST or sha256:ID. Never a tag
    #[arg(long, value_name = "PIN", help_heading = WHAT)]
    image: Option<String>,
    /// Use this OCI runtime of the engine, such as runsc; on Kubernetes, a RuntimeClass
    #[arg(long, value_name = "NAME", help_heading = WHAT)]
    runtime: Option<String>,

    /// Set a variable in the turn; with no value, pass yours in
    #[arg(long, value_name = "NAME[=VALUE]", help_heading = WHAT)]
    env: Vec<OsString>,

    /// Copy this directory in, and keep the changes for `diff` and `apply`
    #[arg(long, value_name = "DIR", help_heading = FILES)]
    workspace: Option<PathBuf>,
    /// Copy no directory in, even for an agent
    #[arg(long, conflicts_with = "workspace", help_heading = FILES)]
    no_workspace: bool,
    /// Copy the whole workspace in, and start the command in this directory of it
    #[arg(long, value_name = "DIR", help_heading = FILES)]
    workdir: Option<String>,
    /// Copy this branch or tag in too
    #[arg(long = "ref", value_name = "REF", help_heading = FILES)]
    refs: Vec<String>,
    /// Copy this many commits of history in [default: 50]
    #[arg(
        long,
        value_name = "N|all",
        help_heading = FILES,
        allow_hyphen_values = true
    )]
    history: Option<String>,
    /// Copy these in even if they are ignored, or look like secrets
    #[arg(long, value_name = "PATTERN", help_heading = FILES)]
    include: Vec<String>,
    /// Never copy these in, or back
    #[arg(long, value_name = "PATTERN", help_heading = FILES)]
    exclude: Vec<String>,
    /// Copy one more file or directory in. For a package, a lone PATH holds its input
    #[arg(long, value_name = "SRC:DEST", help_heading = FILES)]
    pub file: Vec<String>,
    /// Copy a file or directory out afterwards
    #[arg(long, value_name = "SRC:DEST", help_heading = FILES)]
    output: Vec<String>,
    /// Copy these parts of your own set-up of the agent in
    #[arg(
        long,
        value_name = "PART",
        help_heading = FILES,
        value_delimiter = ',',
        ignore_case = true
    )]
    share: Vec<Part>,

    /// Allow a host (port 443 unless given), `*.HOST`, `localhost:PORT`, or a preset such as `@pip`
    #[arg(
        long,
        value_name = "HOST[:PORT]|@PRESET",
        help_heading = NETWORK,
        value_delimiter = ','
    )]
    allow: Vec<String>,
    /// Ask you before each connection to these, unless they are allowed; `@public` is any unlisted
    /// host
    #[arg(
        long,
        value_name = "HOST[:PORT]|@PRESET",
        help_heading = NETWORK,
        value_delimiter = ','
    )]
    ask: Vec<String>,
    /// Deny a host (every port unless given), whatever allows it
    #[arg(
        long,
        value_name = "HOST[:PORT]",
        help_heading = NETWORK,
        value_delimiter = ','
    )]
    deny: Vec<String>,
    /// Dial this address for an allowed name, even a private one
    #[arg(long, value_name = "NAME=ADDRESS", help_heading = NETWORK)]
    resolve: Vec<String>,
    /// Lead from 127.0.0.1 to this port in the turn; the same port there if it is free, unless given
    #[arg(long, value_name = "[HOSTPORT:]PORT", help_heading = NETWORK, value_delimiter = ',')]
    publish: Vec<String>,
    /// Give the turn a placeholder in $NAME, which becomes the real value on HTTPS to these hosts
    #[arg(long, value_name = "NAME=HOST[,HOST]", help_heading = NETWORK)]
    secret: Vec<String>,

    /// Allow model calls to this provider (`auth status` lists them); the key stays on the host
    #[arg(long, value_name = "NAME", help_heading = MODELS)]
    provider: Vec<String>,
    /// Allow only models that match; an agent is started on one of them
    #[arg(
        long,
        value_name = "GLOB",
        help_heading = MODELS,
        value_delimiter = ','
    )]
    model: Vec<String>,
    /// Let the model be offered, and call, only these tools; '' means none
    #[arg(
        long,
        value_name = "A,B",
        help_heading = MODELS,
        value_delimiter = ','
    )]
    tools: Option<Vec<String>>,
    /// End the turn rather than spend more than this
    #[arg(
        long,
        value_name = "USD",
        help_heading = MODELS,
        allow_hyphen_values = true
    )]
    budget: Option<String>,

    /// Share the tools of a package or a remote MCP server, at read (the default), ask, write or admin
    #[arg(long, value_name = "SLUG[=LEVEL]", help_heading = TOOLS)]
    connector: Vec<String>,
    /// Let the turn hand tasks to this agent
    #[arg(long, value_name = "AGENT", help_heading = TOOLS)]
    hand_off: Vec<String>,

    /// End the turn after this long, such as 90s, 2h or none [default: 30m, and none on a terminal]
    #[arg(
        long,
        value_name = "TIME",
        help_heading = LIMITS,
        allow_hyphen_values = true
    )]
    timeout: Option<String>,
    /// The most memory that the turn may use [default: 2g]
    #[arg(
        long,
        value_name = "SIZE",
        help_heading = LIMITS,
        allow_hyphen_values = true
    )]
    memory: Option<String>,
    /// How many CPUs the turn may keep busy [default: 2]
    #[arg(
        long,
        value_name = "N",
        help_heading = LIMITS,
        allow_hyphen_values = true
    )]
    cpus: Option<String>,
    /// The most processes and threads at once [default: 512]
    #[arg(
        long,
        value_name = "N",
        help_heading = LIMITS,
        allow_hyphen_values = true
    )]
    pids: Option<String>,
    /// The most that the turn may keep on its disk [default: 10g]
    #[arg(
        long,
        value_name = "SIZE",
        help_heading = LIMITS,
        allow_hyphen_values = true
    )]
    disk: Option<String>,
    /// Run without these where the engine can't enforce them: memory, swap, cpus, pids
    #[arg(
        long,
        value_name = "LIMIT",
        help_heading = LIMITS,
        value_delimiter = ','
    )]
    waive: Vec<String>,

    /// Keep no record of the turn's steps
    #[arg(long, help_heading = RECORDS)]
    no_record: bool,
    /// Keep one even where `CI` is set
    #[arg(long, conflicts_with = "no_record", help_heading = RECORDS)]
    record: bool,
}

impl GrantOptions {
    pub fn of_policy(name: String) -> Self {
        Self {
            policy: Some(name),
            ..Self::default()
        }
    }

    /// Also tells the user what a preset turned out to be, and what their ceiling cut.
    pub async fn resolve(&self, runner: &Runner) -> Result<Grants> {
        let grants = grants::resolve(
            runner,
            self.policy.as_deref(),
            self.layer()?,
            console::is_attended(),
        )
        .await?;
        console::say_each(&grants.notices);
        Ok(grants)
    }

    pub fn has_outputs(&self) -> bool {
        !self.output.is_empty()
    }

    /// Whether a word after the options is a prompt.
    pub fn may_name_agent(&self) -> bool {
        !self.agent.is_empty() || self.policy.is_some()
    }

    /// Options may limit a package, and grant it nothing that it doesn't declare.
    #[cfg(feature = "packages")]
    pub fn for_package(&self) -> Result<Layer> {
        let granting = [
            ("agent", !self.agent.is_empty()),
            ("policy", self.policy.is_some()),
            ("image", self.image.is_some()),
            ("allow", !self.allow.is_empty()),
            ("ask", !self.ask.is_empty()),
            ("publish", !self.publish.is_empty()),
            ("connector", !self.connector.is_empty()),
            ("hand-off", !self.hand_off.is_empty()),
            ("secret", !self.secret.is_empty()),
            ("env", !self.env.is_empty()),
            ("workdir", self.workdir.is_some()),
            ("share", !self.share.is_empty()),
        ];
        match granting.into_iter().find(|(_, is_given)| *is_given) {
            Some((option, _)) => Err(Error::usage(
                format!("`--{option}` is not for a package, which gets what it declares"),
                "leave it out",
            )),
            None => self.layer(),
        }
    }

    pub fn layer(&self) -> Result<Layer> {
        if self.agent.len() > 1 {
            return Err(Error::usage(
                "a turn has one agent",
                "name one; or try each, with `agentnode run --check COMMAND`",
            ));
        }
        let mut model = ModelLayer::default();
        model.providers = all(&self.provider, Text::parse)?;
        model.models = all(&self.model, Text::parse)?;
        model.budget_usd = one(&self.budget)?;
        if let Some(names) = &self.tools {
            let named = names.iter().filter(|name| !name.trim().is_empty());
            model.tools = Some(named.map(Text::parse).collect::<Result<_>>()?);
        }
        Ok(Layer {
            agent: self.agent.first().map(Text::parse).transpose()?,
            record: (self.record || self.no_record).then_some(self.record),
            image: one(&self.image)?,
            runtime: one(&self.runtime)?,
            env: all(&self.env, |text| Variable::parse(text).map(Text))?,
            workspace: WorkspaceLayer {
                dir: self.workspace.clone(),
                enabled: self.no_workspace.then_some(false),
                read_only: None,
                include: all(&self.include, Text::parse)?,
                exclude: all(&self.exclude, Text::parse)?.unwrap_or_default(),
                files: all(&self.file, Text::parse)?,
                outputs: all(&self.output, Text::parse)?,
                refs: all(&self.refs, Text::parse)?,
                history: one(&self.history)?,
                workdir: one(&self.workdir)?,
            },
            share: Share::of(&self.share),
            limits: LimitsLayer {
                timeout: one(&self.timeout)?,
                memory: one(&self.memory)?,
                cpus: one(&self.cpus)?,
                pids: one(&self.pids)?,
                disk: one(&self.disk)?,
                waive: all(&self.waive, Text::parse)?,
            },
            model,
            network: NetworkLayer {
                allow: all(&self.allow, Text::parse)?,
                ask: all(&self.ask, Text::parse)?,
                deny: all(&self.deny, Text::parse)?.unwrap_or_default(),
                resolve: all(&self.resolve, |text| name_and_address(text))?,
                publish: all(&self.publish, Text::parse)?,
                rule: Vec::new(),
            },
            connectors: crate::policy::Level::parse_options(&self.connector)?,
            hand_offs: (!self.hand_off.is_empty()).then(|| crate::policy::HandOffs {
                agents: self.hand_off.iter().cloned().collect(),
                ..Default::default()
            }),
            secrets: Secret::parse_options(&self.secret)?,
            ..Layer::default()
        })
    }
}

fn name_and_address<N: FromText, A: FromText>(text: &str) -> Result<(Text<N>, Text<A>)> {
    let Some((name, address)) = text.split_once('=') else {
        return Err(Error::usage(
            "`--resolve` needs an address",
            "write `--resolve NAME=ADDRESS`",
        ));
    };
    Ok((Text::parse(name)?, Text::parse(address)?))
}

fn one<T: FromText>(text: &Option<String>) -> Result<Option<Text<T>>> {
    text.as_ref().map(Text::parse).transpose()
}

/// `None` if the option wasn't given, since an empty list would take the policy's grants away.
fn all<'a, T, U, C: FromIterator<U>>(
    given: &'a [T],
    parse: impl Fn(&'a T) -> Result<U>,
) -> Result<Option<C>> {
    if given.is_empty() {
        return Ok(None);
    }
    given.iter().map(parse).collect::<Result<C>>().map(Some)
}
