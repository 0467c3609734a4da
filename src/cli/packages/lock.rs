//! `agentnode lock`

use crate::cli::{FAILED, console};
use crate::error::Result;
use crate::package::{Lockfile, Registry, Report, Status};
use crate::state::State;
use crate::text::count;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Seal the entries that are unsealed, and the file as a whole
    Seal {
        /// Accept what has changed, and seal everything again
        #[arg(long)]
        force: bool,
    },
    /// Check every seal and signature
    Verify {
        /// Fail on whatever is unsealed, too
        #[arg(long)]
        strict: bool,
        /// Ask the registry whether each publisher's key is still active
        #[arg(long)]
        online: bool,
        /// Print the answer as JSON
        #[arg(long)]
        json: bool,
    },
}

pub async fn run(state: &State, command: Command) -> Result<u8> {
    let path = Lockfile::path();
    let absent = format!("there is no lockfile at {}", path.display());
    match command {
        Command::Seal { force } => {
            match Lockfile::seal(state, &path, force)? {
                Some(sealed) => {
                    console::print(&format!("sealed {}", count(sealed.len(), "package")))
                }
                None => console::print(&absent),
            }
            Ok(0)
        }
        Command::Verify {
            strict,
            online,
            json,
        } => {
            let Some(lockfile) = Lockfile::read(&path)? else {
                console::print(&absent);
                return Ok(if strict { FAILED } else { 0 });
            };
            let mut report = lockfile.verify(strict);
            if online {
                report.check_keys(&Registry::configured(state)?).await;
            }
            Ok(show(&report, json))
        }
    }
}

fn show(report: &Report, json: bool) -> u8 {
    let status = if report.ok { 0 } else { FAILED };
    if json {
        console::print_json(report);
        return status;
    }
    for (slugs, seal) in [
        (&report.verified, "sealed"),
        (&report.missing, "unsealed"),
        (&report.mismatch, "CHANGED"),
        (&report.invalid, "BAD SEAL"),
    ] {
        for slug in slugs {
            let signature = report
                .signatures
                .get(slug)
                .map_or("not checked", |verdict| verdict.status);
            console::print(&format!("{seal:9} {slug}, signature {signature}"));
        }
    }
    for (slug, key) in report.key_status.iter().flatten() {
        console::print(
            format!(
                "{:9} the key of {slug} {}",
                key.status,
                key.error.as_deref().unwrap_or_default()
            )
            .trim_end(),
        );
    }
    let structure = match report.structure {
        Status::Verified => "sealed",
        Status::Missing => "unsealed",
        Status::Mismatch => "CHANGED",
        Status::Invalid | Status::Unsupported => "BAD SEAL",
    };
    console::print(&format!(
        "{structure:9} the list of {}",
        count(report.total, "package")
    ));
    console::print(if report.ok {
        "lockfile: ok"
    } else {
        "lockfile: failed"
    });
    status
}
