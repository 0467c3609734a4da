//! The options that grant and limit, which `run` and `policy` share.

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

// Values are taken as text and parsed later, so that a bad one still gets its receipt.
#[derive(clap::Args, Default)]
pub struct GrantOptions {
    /// Start from this policy. A file's name has a `/` or ends in `.toml`
    #[arg(long, value_name = "NAME|FILE")]
    pub policy: Option<String>,
    /// Run a known agent (claude, codex, aider, or one of yours), with its image and provider, on the current directory
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// A pin's name, REPO@sha256:DIGEST or sha256:ID. Never a tag
    #[arg(long, value_name = "PIN")]
    image: Option<String>,
    /// An OCI runtime of the engine, such as runsc; on Kubernetes, a RuntimeClass
    #[arg(long, value_name = "NAME")]
    runtime: Option<String>,
    /// Allow model calls to this provider (`auth status` lists them); the key stays on the host
    #[arg(long, value_name = "NAME")]
    provider: Vec<String>,
    /// Pass a variable in
    #[arg(long, value_name = "NAME[=VALUE]")]
    env: Vec<OsString>,

    /// Share an installed package's tools, at read (the default), ask, write or admin
    #[arg(long, value_name = "SLUG[=LEVEL]")]
    connector: Vec<String>,
    /// Let the turn hand tasks to this agent
    #[arg(long, value_name = "AGENT")]
    hand_off: Vec<String>,

    /// Allow only models that match; an agent is started on one of them
    #[arg(
        long,
        value_name = "GLOB",
        help_heading = "Models",
        value_delimiter = ','
    )]
    model: Vec<String>,
    /// Let the model be offered, and call, only these tools; '' means none
    #[arg(
        long,
        value_name = "A,B",
        help_heading = "Models",
        value_delimiter = ','
    )]
    tools: Option<Vec<String>>,
    /// End the turn rather than spend more than this
    #[arg(
        long,
        value_name = "USD",
        help_heading = "Models",
        allow_hyphen_values = true
    )]
    budget: Option<String>,

    /// Allow a host (port 443 unless given), *.HOST, localhost:PORT, or a preset such as @pip
    #[arg(
        long,
        value_name = "HOST[:PORT]|@PRESET",
        help_heading = "Network",
        value_delimiter = ','
    )]
    allow: Vec<String>,
    /// Ask you before each connection to these, unless they are allowed; @public is any unlisted host
    #[arg(
        long,
        value_name = "HOST[:PORT]|@PRESET",
        help_heading = "Network",
        value_delimiter = ','
    )]
    ask: Vec<String>,
    /// Deny a host (every port unless given), whatever allows it
    #[arg(
        long,
        value_name = "HOST[:PORT]",
        help_heading = "Network",
        value_delimiter = ','
    )]
    deny: Vec<String>,
    /// Dial this address for an allowed name, even a private one
    #[arg(long, value_name = "NAME=ADDRESS", help_heading = "Network")]
    resolve: Vec<String>,
    /// Give the turn a placeholder in $NAME, which becomes the real value on HTTPS to these hosts
    #[arg(long, value_name = "NAME=HOST[,HOST]", help_heading = "Network")]
    secret: Vec<String>,

    /// Copy this directory in, and keep the changes for `diff` and `apply`
    #[arg(long, value_name = "DIR", help_heading = "Files")]
    workspace: Option<PathBuf>,
    /// Copy nothing in
    #[arg(long, conflicts_with = "workspace", help_heading = "Files")]
    no_workspace: bool,
    /// Copy these in even if they are ignored, or look like secrets
    #[arg(long, value_name = "PATTERN", help_heading = "Files")]
    include: Vec<String>,
    /// Never copy these in, or back
    #[arg(long, value_name = "PATTERN", help_heading = "Files")]
    exclude: Vec<String>,
    /// Copy one more file or directory in. For a package, a lone PATH holds its input
    #[arg(long, value_name = "SRC:DEST", help_heading = "Files")]
    pub file: Vec<String>,
    /// Copy a file or directory out afterwards
    #[arg(long, value_name = "SRC:DEST", help_heading = "Files")]
    output: Vec<String>,
    /// Copy these parts of your own set-up of the agent in
    #[arg(
        long,
        value_name = "PART",
        help_heading = "Files",
        value_delimiter = ',',
        ignore_case = true
    )]
    share: Vec<Part>,

    /// Such as 90s, 2h or none [default: 30m, and none on a terminal]
    #[arg(
        long,
        value_name = "TIME",
        help_heading = "Limits",
        allow_hyphen_values = true
    )]
    timeout: Option<String>,
    /// [default: 2g]
    #[arg(
        long,
        value_name = "SIZE",
        help_heading = "Limits",
        allow_hyphen_values = true
    )]
    memory: Option<String>,
    /// [default: 2]
    #[arg(
        long,
        value_name = "N",
        help_heading = "Limits",
        allow_hyphen_values = true
    )]
    cpus: Option<String>,
    /// Processes and threads [default: 512]
    #[arg(
        long,
        value_name = "N",
        help_heading = "Limits",
        allow_hyphen_values = true
    )]
    pids: Option<String>,
    /// [default: 10g]
    #[arg(
        long,
        value_name = "SIZE",
        help_heading = "Limits",
        allow_hyphen_values = true
    )]
    disk: Option<String>,
    /// Run without these where the engine can't enforce them: memory, swap, cpus, pids
    #[arg(
        long,
        value_name = "LIMIT",
        help_heading = "Limits",
        value_delimiter = ','
    )]
    waive: Vec<String>,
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
        grants
            .notices
            .iter()
            .for_each(|notice| console::say(notice));
        Ok(grants)
    }

    /// Whether a word after the options is a prompt.
    pub fn may_name_agent(&self) -> bool {
        self.agent.is_some() || self.policy.is_some()
    }

    /// Options may limit a package, and grant it nothing that it doesn't declare.
    pub fn for_package(&self) -> Result<Layer> {
        let granting = [
            ("agent", self.agent.is_some()),
            ("policy", self.policy.is_some()),
            ("image", self.image.is_some()),
            ("allow", !self.allow.is_empty()),
            ("ask", !self.ask.is_empty()),
            ("connector", !self.connector.is_empty()),
            ("hand-off", !self.hand_off.is_empty()),
            ("secret", !self.secret.is_empty()),
            ("env", !self.env.is_empty()),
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
        let pinned = |text: &String| {
            let parts = text.split_once('=').ok_or_else(|| {
                Error::usage(
                    "`--resolve` needs an address",
                    "write `--resolve NAME=ADDRESS`",
                )
            });
            parts.and_then(|(name, address)| Ok((Text::parse(name)?, Text::parse(address)?)))
        };
        let mut model = ModelLayer::default();
        (model.providers, model.models, model.budget_usd) = (
            all(&self.provider, Text::parse)?,
            all(&self.model, Text::parse)?,
            one(&self.budget)?,
        );
        let tools = self.tools.as_ref().map(|names| {
            names
                .iter()
                .filter(|name| !name.trim().is_empty())
                .map(Text::parse)
                .collect()
        });
        model.tools = tools.transpose()?;
        Ok(Layer {
            agent: one(&self.agent)?,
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
                resolve: all(&self.resolve, pinned)?,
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

fn one<T: FromText>(text: &Option<String>) -> Result<Option<Text<T>>> {
    text.as_ref().map(Text::parse).transpose()
}

/// `None` if the option wasn't given, since an empty list would take the policy's grants away.
fn all<'a, T, U, C: FromIterator<U>>(
    given: &'a [T],
    parse: impl Fn(&'a T) -> Result<U>,
) -> Result<Option<C>> {
    (!given.is_empty())
        .then(|| given.iter().map(parse).collect())
        .transpose()
}
