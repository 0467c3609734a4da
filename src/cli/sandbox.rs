//! `agentnode sandbox`

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::progress::Display;
use super::{FAILED, console, signals};
use crate::app::doctor::{self, Check};
use crate::app::{environment, grants, images, project};
use crate::engine::Recipe;
use crate::error::{Error, Result};
use crate::policy::{ImageChoice, Layer, Name, PullTarget};
use crate::sandbox::Runner;
use crate::sandbox::image::DEFAULT;
use crate::state::State;
use crate::state::pins::{self, NewPin};
use crate::terminal::Output;

const ENVIRONMENT: &str = "environment";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Fetch the pinned image; or resolve a tag once, and pin what it names now
    Pull {
        /// What to pull [default: the image that is already pinned]
        #[arg(value_name = "REPO:TAG")]
        image: Option<String>,
        /// The pin's name, for `run --image`
        #[arg(long = "as", value_name = "NAME", default_value = DEFAULT)]
        name: String,
    },
    /// Add an archive's image to the native engine, and pin it
    Import {
        /// A tar archive, plain or by gzip or zstd: of a root's files, from `docker save`, or of an OCI layout. `-` is stdin
        file: PathBuf,
        /// The pin's name, for `run --image`
        #[arg(long = "as", value_name = "NAME")]
        name: String,
    },
    /// Build an image from a recipe, and pin it under the recipe's name
    Build {
        /// The recipe: base (Python, git and a compiler), the name of a built-in agent such as claude, or a policy's `environment`
        name: String,
        /// Add the agent to this image of yours
        #[arg(long, value_name = "PIN")]
        base: Option<String>,
        /// The policy whose environment is built [default: the project's own]
        #[arg(long, value_name = "NAME|FILE", conflicts_with = "base")]
        policy: Option<String>,
    },
    /// Give a name to an image that the engine has, as it is now
    Pin {
        /// Its tag, its ID, or another pin of it
        image: String,
        /// The pin's name, for `run --image`
        #[arg(long = "as", value_name = "NAME")]
        name: String,
    },
    /// List your pins
    List {
        /// Print the answer as JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove pins. Their images stay, except those of environments; `gc` frees the native engine's
    Remove {
        /// The pins' names
        #[arg(value_name = "NAME", required = true)]
        names: Vec<String>,
    },
    /// Check all that a turn needs, then prove the isolation from inside one
    Doctor {
        /// Check this installed package instead
        #[cfg(feature = "packages")]
        slug: Option<String>,
        #[command(flatten)]
        checked: Checked,
        /// Print the checks as JSON
        #[arg(long)]
        json: bool,
    },
    /// Say in one line whether the sandbox is ready
    Status(Checked),
    /// Serve sandboxes over HTTP, to programs that use E2B's SDK
    #[cfg(feature = "serve")]
    Serve(Box<super::serve::Options>),
    /// Print the rights and network policies that a Kubernetes namespace needs
    #[cfg(feature = "kubernetes")]
    Manifest,
}

impl Command {
    /// Otherwise an interrupt can simply drop its work.
    pub fn runs_turns_of_its_own(&self) -> bool {
        match self {
            Self::Build { name, .. } => name.trim().eq_ignore_ascii_case(ENVIRONMENT),
            #[cfg(feature = "serve")]
            Self::Serve(_) => true,
            _ => false,
        }
    }
}

#[derive(clap::Args)]
pub struct Checked {
    /// The image to check
    #[arg(long, value_name = "PIN", default_value = DEFAULT)]
    image: String,
}

pub async fn run(runner: &Runner, command: Command) -> Result<u8> {
    match command {
        Command::Pull { image, name } => pull(runner, image.as_deref(), &name).await,
        Command::Build {
            name,
            base: None,
            policy,
        } if name.trim().eq_ignore_ascii_case(ENVIRONMENT) => {
            build_environment(runner, policy.as_deref()).await
        }
        Command::Build {
            policy: Some(_), ..
        } => Err(Error::usage(
            "`--policy` is for an environment",
            "write `agentnode sandbox build environment --policy FILE`",
        )),
        #[cfg(feature = "serve")]
        Command::Serve(options) => super::serve::run(runner, *options).await,
        Command::Pin { image, name } => {
            announce(&images::name_local(runner, &image, Name::parse(name.trim())?).await?);
            Ok(0)
        }
        Command::Import { file, name } => {
            let file = if file == Path::new("-") {
                "/dev/stdin".into()
            } else {
                file
            };
            announce(&images::import(runner, &file, Name::parse(name.trim())?).await?);
            Ok(0)
        }
        Command::List { json } => list(&runner.state, json),
        Command::Remove { names } => {
            for name in names {
                let name = Name::parse(name.trim())?;
                console::print(&format!(
                    "{name} was pinned to {}",
                    images::unpin(runner, &name).await?
                ));
            }
            Ok(0)
        }
        Command::Build { name, base, .. } => {
            let recipe = Recipe::named(&name)?;
            let base = base.as_deref().map(ImageChoice::parse).transpose()?;
            let mut display = Display::default();
            let pins =
                images::build(runner, recipe, base, &mut |progress| display.show(progress)).await?;
            for pinned in &pins {
                announce(pinned);
            }
            Ok(0)
        }
        #[cfg(feature = "packages")]
        Command::Doctor {
            slug: Some(slug),
            json,
            ..
        } => {
            let checks = crate::app::packages::doctor::examine(runner, &slug, false, true).await;
            Ok(show_checks(
                &checks,
                json.then(|| json!({"mode": "package", "slug": slug})),
            ))
        }
        Command::Doctor { checked, json, .. } => examine(runner, &checked.image, json).await,
        #[cfg(feature = "kubernetes")]
        Command::Manifest => {
            console::print_lines(&crate::engine::kubernetes::manifest());
            Ok(0)
        }
        Command::Status(checked) => {
            let checks = doctor::examine(runner, ImageChoice::parse(&checked.image)?).await;
            console::print(&verdict(&checks));
            Ok(status(&checks))
        }
    }
}

async fn pull(runner: &Runner, image: Option<&str>, name: &str) -> Result<u8> {
    let target = image.map(PullTarget::parse).transpose()?;
    let name = Name::parse(name)?;
    let mut display = Display::default();
    announce(&images::pull(runner, target, name, &mut |progress| display.show(progress)).await?);
    Ok(0)
}

async fn build_environment(runner: &Runner, named: Option<&str>) -> Result<u8> {
    let project = match named {
        Some(_) => None,
        None => project::default_policy(&runner.state, console::say)?,
    };
    let layer = grants::on_top_of(
        project,
        grants::stack(&runner.state, named, Layer::default())?,
    );
    let policy = grants::resolve_layer(runner, layer, false, &|_| {})
        .await?
        .policy;
    if policy.environment.is_none() {
        return Err(Error::usage(
            "the policy has no [environment] to build",
            "name one that has with `--policy`, or add it to an approved agentnode.toml",
        ));
    }
    let runner = runner
        .within(&policy.boundary)
        .for_images(&environment::images_of(&runner.state, &policy));
    announce(
        &environment::provide(
            &runner,
            None,
            &policy,
            &Output::to(std::io::stderr()),
            &mut signals::forward(),
        )
        .await?,
    );
    Ok(0)
}

fn list(state: &State, json: bool) -> Result<u8> {
    let pins = pins::load(state)?;
    if json {
        let rows = pins.iter().map(
            |(name, pinned)| json!({"name": name, "image": pinned.image, "source": pinned.source}),
        );
        console::print_json(&rows.collect::<Value>());
        return Ok(0);
    }
    if pins.is_empty() {
        console::print("you have no pins");
    }
    let width = pins
        .keys()
        .map(|name| name.as_str().len())
        .max()
        .unwrap_or(0);
    for (name, pinned) in &pins {
        console::print(format!("{name:width$}  {}  {}", pinned.image, pinned.source).trim_end());
    }
    Ok(0)
}

fn announce(pinned: &NewPin) {
    if let Some(replaced) = &pinned.replaced {
        console::say(&format!("`{}` was {replaced}", pinned.name));
    }
    console::print(&format!("{} is pinned to {}", pinned.name, pinned.image));
}

async fn examine(runner: &Runner, image: &str, json: bool) -> Result<u8> {
    let mut checks = doctor::examine(runner, ImageChoice::parse(image)?).await;
    if json {
        return Ok(show_checks(&checks, Some(json!({"mode": "env"}))));
    }
    print_checks(&checks);
    if image == DEFAULT
        && first_failure(&checks).is_some_and(|check| check.check == "image")
        && console::confirm("Pull the image now?").await
    {
        pull(runner, None, DEFAULT).await?;
        checks = doctor::examine(runner, ImageChoice::parse(image)?).await;
        print_checks(&checks);
    }
    Ok(status(&checks))
}

/// As JSON, if there is an object to add them to. Returns the exit status.
pub fn show_checks(checks: &[Check], json: Option<Value>) -> u8 {
    match json {
        Some(mut report) => {
            report["ready"] = (status(checks) == 0).into();
            report["checks"] = json!(checks);
            console::print_json(&report);
        }
        None => print_checks(checks),
    }
    status(checks)
}

fn print_checks(checks: &[Check]) {
    for check in checks {
        let mark = match check.ok {
            Some(true) => "ok",
            Some(false) => "FAIL",
            None => "note",
        };
        console::print(&format!("{mark:4}  {:10}  {}", check.check, check.detail));
        if let Some(fix) = &check.fix {
            console::print(&format!("{:18}fix: {fix}", ""));
        }
    }
    console::print(&verdict(checks));
}

fn first_failure(checks: &[Check]) -> Option<&Check> {
    checks.iter().find(|check| check.ok == Some(false))
}

fn verdict(checks: &[Check]) -> String {
    first_failure(checks).map_or("sandbox: ready".into(), |check| {
        format!("sandbox: needs setup ({})", check.detail)
    })
}

fn status(checks: &[Check]) -> u8 {
    first_failure(checks).map_or(0, |_| FAILED)
}
