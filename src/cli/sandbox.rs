//! `agentnode sandbox`

use serde_json::{Value, json};

use super::progress::Display;
use super::{FAILED, console};
use crate::app::doctor::{self, Check};
use crate::app::images::{self, NewPin};
use crate::engine::Recipe;
use crate::error::Result;
use crate::policy::{ImageChoice, Name, PullTarget};
use crate::sandbox::Runner;
use crate::sandbox::image::DEFAULT;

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
    /// Build an image from a recipe, and pin it under the recipe's name
    Build {
        /// The recipe: base (Python, git and curl), claude, codex or aider
        name: String,
        /// Add the agent to this image of yours
        #[arg(long, value_name = "PIN")]
        base: Option<String>,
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
    /// Print the rights and network policies that a Kubernetes namespace needs
    #[cfg(feature = "kubernetes")]
    Manifest,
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
        Command::Build { name, base } => {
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
