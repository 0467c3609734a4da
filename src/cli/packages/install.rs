//! `agentnode install` and `remove`

use super::person::User;
use crate::app::packages::install::{self, Done, Installer};
use crate::app::packages::remove;
use crate::cli::{FAILED, console, signals};
use crate::error::{Code, Result};
use crate::package::Source;
use crate::package::gate::Trust;
use crate::policy::ImageChoice;
use crate::sandbox::Runner;

#[derive(clap::Args)]
pub struct Options {
    /// A package of the registry, ./DIRECTORY, FILE.tar.gz or an HTTPS URL [default: all that the
    /// lockfile lists]
    source: Option<String>,
    /// The version, for a package of the registry
    #[arg(long, requires = "source")]
    version: Option<String>,
    /// Trust exactly these bytes as verified, trusted or curated
    #[arg(long, value_name = "LEVEL")]
    trust: Option<String>,
    /// Answer yes to the install's questions
    #[arg(short, long)]
    yes: bool,
    /// Build again, and pin the dependencies anew
    #[arg(long)]
    refresh: bool,
    /// Build and run it in this image, which needs Python
    #[arg(long, value_name = "PIN")]
    image: Option<String>,
}

#[derive(clap::Args)]
pub struct Removal {
    /// The package's name
    slug: String,
    /// Remove it without asking
    #[arg(short, long)]
    yes: bool,
}

pub async fn install(runner: &Runner, options: Options) -> Result<u8> {
    let state = &runner.state;
    let person = User::here(state);
    let installer = Installer {
        runner,
        person: &*person,
        trust: options.trust.as_deref().map(Trust::parse).transpose()?,
        is_confirmed: options.yes,
        refresh: options.refresh,
        image: options
            .image
            .as_deref()
            .map(ImageChoice::parse)
            .transpose()?,
        cancel: signals::on_stop(),
    };
    if let Some(source) = &options.source {
        announce(
            &installer
                .install(&Source::parse(source, options.version)?)
                .await?,
        );
        return Ok(0);
    }
    let mut status = 0;
    for slug in install::listed_slugs()? {
        match installer.restore(&slug).await {
            Ok(done) => announce(&done),
            Err(error) if error.code == Code::Interrupted => return Err(error),
            Err(error) => {
                console::report(&error);
                status = FAILED;
            }
        }
    }
    Ok(status)
}

fn announce(done: &Done) {
    let verb = if done.was_built {
        "installed"
    } else {
        "already built:"
    };
    console::print(&format!(
        "{verb} {} {} ({})",
        done.slug, done.version, done.trust
    ));
}

pub async fn remove(runner: &Runner, removal: &Removal) -> Result<u8> {
    let state = &runner.state;
    let is_removed =
        remove::remove(runner, &*User::here(state), &removal.slug, removal.yes).await?;
    console::print(&format!(
        "{} {}",
        if is_removed { "removed" } else { "kept" },
        removal.slug
    ));
    Ok(0)
}
