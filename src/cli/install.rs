//! `agentnode install` and `remove`

use super::person::User;
use super::{FAILED, console, signals};
use crate::app::packages::install::{Done, Installer};
use crate::app::packages::remove;
use crate::error::{Code, Error, Result};
use crate::package::gate::Trust;
use crate::package::{Lockfile, Source};
use crate::policy::ImageChoice;
use crate::sandbox::Runner;

#[derive(clap::Args)]
pub struct Options {
    /// A package of the registry, ./DIRECTORY, FILE.tar.gz or an HTTPS URL [default: all that the lockfile lists]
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
    slug: String,
    /// Don't ask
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
        return installer
            .install(&Source::parse(source, options.version)?)
            .await
            .map(announce);
    }
    let (path, lockfile) = Lockfile::for_change()?;
    let absent = || {
        Error::new(
            Code::NotInstalled,
            format!("there is no lockfile at {}", path.display()),
        )
        .fix("name a package to install")
    };
    let mut status = 0;
    for (slug, _) in lockfile.ok_or_else(absent)?.entries() {
        match installer.restore(slug).await {
            Ok(done) => drop(announce(done)),
            Err(error) if error.code == Code::Interrupted => return Err(error),
            Err(error) => {
                console::report(&error);
                status = FAILED;
            }
        }
    }
    Ok(status)
}

fn announce(
    Done {
        slug,
        version,
        trust,
        was_built,
    }: Done,
) -> u8 {
    console::print(&format!(
        "{} {slug} {version} ({trust})",
        if was_built {
            "installed"
        } else {
            "already built:"
        }
    ));
    0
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
