//! Installs packages. The lockfile is written last, so a failure leaves it as it was.
//!
//! A package and the lockfile that lists it are hostile. Nothing of either is built before
//! `checks.rs` has passed it. Start reading at `Installer::carry_out`.

mod checks;

use std::path::{Path, PathBuf};

use tokio_util::sync::CancellationToken;

use super::found::LOWERED_BY_LOCKFILE;
use super::remove::drop_trees;
use super::{Person, build, interrupted};
use crate::error::{Code, Error, Result};
use crate::json::Json;
use crate::package::audit::{NO_PACKAGE, record};
use crate::package::gate::{self, Decision, Trust, Verdict};
use crate::package::metadata::Metadata;
use crate::package::names::check_slug;
use crate::package::trust::TrustStore;
use crate::package::{Candidate, Installed, Lockfile, PINS, Source, signature};
use crate::policy::{ImageChoice, Pin};
use crate::sandbox::{Runner, image};
use crate::state::{self, audit};
use checks::hash_of_pins;

/// The field of an entry that names the image which it needs.
const IMAGE: &str = "image";

pub struct Installer<'a> {
    pub runner: &'a Runner,
    pub person: &'a dyn Person,
    /// The user's own word on what is installed.
    pub trust: Option<Trust>,
    /// Answers yes to the install's questions, and to none of a run's.
    pub is_confirmed: bool,
    /// Builds again, with the dependencies pinned anew.
    pub refresh: bool,
    pub image: Option<ImageChoice>,
    pub cancel: CancellationToken,
}

pub struct Done {
    pub slug: String,
    pub version: String,
    pub trust: Trust,
    pub was_built: bool,
}

/// Where a package is to be listed.
struct Listing<'a> {
    lockfile: PathBuf,
    /// What the lockfile says of it so far.
    entry: Option<&'a Json>,
    /// The entry is being restored, and stays as it is.
    keeps_entry: bool,
}

/// The packages that an install with no source restores.
pub fn listed_slugs() -> Result<Vec<String>> {
    let (path, lockfile) = Lockfile::for_change()?;
    let Some(lockfile) = lockfile else {
        let cause = format!("there is no lockfile at {}", path.display());
        return Err(Error::new(Code::NotInstalled, cause).fix("name a package to install"));
    };
    Ok(lockfile
        .entries()
        .iter()
        .map(|(slug, _)| slug.clone())
        .collect())
}

impl Installer<'_> {
    pub async fn install(&self, source: &Source) -> Result<Done> {
        let (path, lockfile) = Lockfile::for_change()?;
        let mut candidate = self.fetch(source).await?;
        for warning in &candidate.typos {
            self.person.tell(warning);
        }
        source.note_in(&mut candidate.entry, &path.with_file_name(""));
        let listed = lockfile
            .as_ref()
            .and_then(|lockfile| lockfile.entry(&candidate.slug));
        let listing = Listing {
            lockfile: path,
            entry: listed,
            keeps_entry: false,
        };
        self.recorded(candidate, &listing).await
    }

    /// Builds what an entry of the lockfile names, exactly.
    pub async fn restore(&self, slug: &str) -> Result<Done> {
        let (path, lockfile) = Lockfile::for_change()?;
        let listed = lockfile
            .as_ref()
            .and_then(|lockfile| lockfile.entry(slug))
            .ok_or_else(|| Lockfile::lacks(slug))?;
        let refuse = |cause: String| {
            Error::new(
                Code::PackageInvalid,
                format!("{slug:.80} can't be installed: {cause}"),
            )
        };
        check_slug(slug).map_err(refuse)?;
        let metadata = Metadata::of(listed).map_err(refuse)?;
        metadata.check().map_err(refuse)?;
        if signature::check(slug, listed).error.is_some() {
            return Err(refuse("its signature in the lockfile is invalid".into())
                .fix("restore the lockfile from version control"));
        }
        let least = gate::Settings::load(&self.runner.state)?.minimum_trust();
        if let Ok(found) = super::find(&self.runner.state, lockfile.as_ref(), slug)
            && (self.trust.is_none() && found.trust >= least && found.tampering.is_none())
            && self.is_usable(&found.package).await
        {
            found.package.keep_for(&self.runner.state, &path)?;
            return Ok(Done {
                slug: slug.into(),
                version: metadata.version,
                trust: found.trust,
                was_built: false,
            });
        }
        let candidate = self
            .fetch(&Source::of_entry(slug, listed, &path.with_file_name(""))?)
            .await?;
        if candidate.slug != slug || !candidate.is(listed) {
            return Err(refuse("its source is no longer what the lockfile records".into())
                .fix("check that git kept its line endings; or review it, and name it: `agentnode install SOURCE`"));
        }
        let listing = Listing {
            lockfile: path,
            entry: Some(listed),
            keeps_entry: true,
        };
        self.recorded(candidate, &listing).await
    }

    async fn fetch(&self, source: &Source) -> Result<Candidate> {
        audit::check_writable(&self.runner.state)?;
        let fetched = self
            .cancel
            .run_until_cancelled(source.fetch(&self.runner.state))
            .await
            .unwrap_or(Err(interrupted()));
        if let Err(error) = &fetched {
            let slug = match source {
                Source::Registry { slug, .. } => slug,
                _ => NO_PACKAGE,
            };
            let denial = Decision::new(Verdict::Deny, "source", error.code.name());
            let _ = record(&self.runner.state, "client_install", slug, None, &denial);
        }
        fetched
    }

    async fn recorded(&self, candidate: Candidate, listing: &Listing<'_>) -> Result<Done> {
        let slug = candidate.slug.clone();
        let done = self.carry_out(candidate, listing).await;
        let reason = match &done {
            Ok(done) => format!("installed {}", done.version),
            Err(error) => error.code.name(),
        };
        let trust = done.as_ref().ok().map(|done| done.trust);
        let decision = Decision::new(done.is_ok().into(), "install", reason);
        let recorded = record(
            &self.runner.state,
            "client_install",
            &slug,
            trust,
            &decision,
        );
        let done = done?;
        recorded?;
        Ok(done)
    }

    async fn carry_out(&self, mut candidate: Candidate, listing: &Listing<'_>) -> Result<Done> {
        let state = &self.runner.state;
        if !self.refresh
            && let Some(listed) = listing.entry
            && candidate.is(listed)
            && let Some(pins) = listed.find(PINS)
        {
            candidate.entry.set(PINS, pins.clone());
        }
        let trust = self.admit(&candidate, listing).await?;

        let earlier = self.earlier_build(&candidate).await;
        let was_built = earlier.is_none();
        let package = match earlier {
            Some(package) => package,
            None => self.build(&mut candidate, listing).await?,
        };
        TrustStore::update(state, |store| {
            let built_with = store
                .dependencies
                .entry(candidate.fingerprint.clone())
                .or_default();
            built_with.insert(hash_of_pins(&candidate));
            self.vouch(store, &candidate, listing.entry)
        })?;
        self.tell_of_absent_tools(&candidate, &listing.lockfile)?;
        let entry = self.entry_for(&candidate, listing, trust);
        self.list(package, entry, &listing.lockfile).await?;
        Ok(Done {
            slug: candidate.slug,
            version: candidate.metadata.version,
            trust,
            was_built,
        })
    }

    /// Returns its trust, if it may be installed. An entry that is kept can lower that, and never
    /// raise it.
    async fn admit(&self, candidate: &Candidate, listing: &Listing<'_>) -> Result<Trust> {
        let mut store = TrustStore::load(&self.runner.state)?;
        let own = self.vouch(&mut store, candidate, listing.entry)?;
        let mut trust = own;
        if listing.keeps_entry {
            let level = listing
                .entry
                .and_then(|entry| Trust::parse(entry.get("trust_level").as_str()?).ok());
            trust = own.min(level.unwrap_or_default());
        }
        match self.pass_gate(candidate, trust).await {
            Ok(()) => Ok(trust),
            Err(error) if own > trust && error.code == Code::PackageDenied => {
                Err(error.fix(LOWERED_BY_LOCKFILE))
            }
            Err(error) => Err(error),
        }
    }

    async fn earlier_build(&self, candidate: &Candidate) -> Option<Installed> {
        let package =
            Installed::find(&self.runner.state, &candidate.slug, &candidate.entry).ok()??;
        if package.fingerprint != candidate.fingerprint || !self.is_usable(&package).await {
            return None;
        }
        Some(Installed {
            entry: candidate.entry.canonical(),
            signer: candidate.signer.clone(),
            vouching_key: candidate.vouching_key.clone(),
            ..package
        })
    }

    /// Builds it, and tries whether it starts.
    async fn build(&self, candidate: &mut Candidate, listing: &Listing<'_>) -> Result<Installed> {
        let slug = candidate.slug.clone();
        self.person
            .tell(&format!("building {slug} {}", candidate.metadata.version));
        let named = listing
            .entry
            .and_then(|entry| ImageChoice::parse(entry.get(IMAGE).as_str()?).ok());
        let image = image::pin_of(&self.runner.state, self.image.as_ref().or(named.as_ref()))?;
        let mut package =
            build::build(self.runner, self.person, candidate, &image, &self.cancel).await?;
        package.entry = candidate.entry.canonical();
        if let Err(error) = build::try_out(self.runner, &mut package, &self.cancel).await {
            if !may_be_for_lack_of_grants(&error) {
                drop_trees(self.runner, [package.tree]).await;
                return Err(error);
            }
            let mut warning =
                format!("warning: {slug} did not start with nothing granted: {error}");
            if let Some(last_words) = error.details.last() {
                warning += &format!(": {last_words}");
            }
            self.person.tell(&warning);
        }
        Ok(package)
    }

    fn tell_of_absent_tools(&self, candidate: &Candidate, lockfile: &Path) -> Result<()> {
        let slug = &candidate.slug;
        let lockfile = Lockfile::read(lockfile)?;
        let Some(agent) = candidate.metadata.agent() else {
            return Ok(());
        };
        let mut absent = agent.tool_access.allowed_packages.clone();
        absent.retain(|other| {
            other != slug
                && lockfile
                    .as_ref()
                    .is_none_or(|known| known.entry(other).is_none())
        });
        if !absent.is_empty() {
            self.person.tell(&format!(
                "{slug} may call these, which are not installed: {}",
                absent.join(", ")
            ));
        }
        Ok(())
    }

    /// What the lockfile gets.
    fn entry_for(&self, candidate: &Candidate, listing: &Listing<'_>, trust: Trust) -> Json {
        if listing.keeps_entry
            && let Some(listed) = listing.entry
        {
            let mut entry = listed.clone();
            entry.set(PINS, candidate.entry.get(PINS).clone());
            return entry;
        }
        let mut entry = candidate.entry.clone();
        let listed_image = listing.entry.and_then(|listed| listed.find(IMAGE)).cloned();
        if let Some(image) = self.image.as_ref().map(Json::of).or(listed_image) {
            entry.set(IMAGE, image);
        }
        entry.set("trust_level", trust.as_str().into());
        let same = listing.entry.filter(|listed| candidate.is(listed));
        let since = same.and_then(|listed| listed.find("installed_at")).cloned();
        entry.set(
            "installed_at",
            since.unwrap_or(state::now().as_str().into()),
        );
        entry
    }

    /// Stores the build, writes the lockfile, and deletes the builds that this one replaces.
    async fn list(&self, package: Installed, entry: Json, lockfile: &Path) -> Result<()> {
        let state = &self.runner.state;
        let slug = package.slug.clone();
        let mut unused = Vec::from_iter(package.keep_for(state, lockfile)?);
        if let Some(old) = Lockfile::put(lockfile, &slug, Some(entry.clone()))?
            && !Installed::is_same_build(state, &slug, [&old, &entry])
        {
            unused.extend(Installed::release(state, &slug, &old, lockfile)?);
        }
        drop_trees(self.runner, unused).await;
        Ok(())
    }

    /// Whether a build is whole, and for the image that is wanted.
    async fn is_usable(&self, package: &Installed) -> bool {
        let wanted = self
            .image
            .as_ref()
            .map(|image| image::pin_of(&self.runner.state, Some(image)).map(|pin| pin.to_string()));
        let is_present = async || {
            self.runner
                .connect()
                .await?
                .image(&Pin::parse(&package.image)?)
                .await
        };
        !self.refresh
            && wanted.is_none_or(|wanted| wanted.is_ok_and(|wanted| wanted == package.image))
            && package.tree.open_verified(&self.runner.state).is_ok()
            && is_present().await.is_ok_and(|image| image.is_some())
    }
}

/// Whether a package that failed to start so might start in a real run.
fn may_be_for_lack_of_grants(error: &Error) -> bool {
    let is_broken = error.message.starts_with("SyntaxError")
        || error.message.starts_with("IndentationError")
        || error.message.contains(" has no function ");
    !is_broken
        && matches!(
            error.code,
            Code::ToolFailed | Code::NoAnswer | Code::TimedOut
        )
}
