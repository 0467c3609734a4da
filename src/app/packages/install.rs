//! Installs packages. The lockfile is written last, so a failure leaves it as it was.

use std::path::PathBuf;

use sha2::{Digest, Sha256};
use tokio_util::sync::CancellationToken;

use super::remove::drop_trees;
use super::{Person, build, interrupted};
use crate::error::{Code, Error, Result};
use crate::json::Json;
use crate::package::gate::{self, Decision, Trust, Verdict};
use crate::package::terms::{Terms, check_slug};
use crate::package::trust::{TrustStore, TrustedPackage};
use crate::package::{Candidate, Installed, Lockfile, PINS, Source, signature};
use crate::policy::{ImageChoice, Pin};
use crate::sandbox::{Runner, image};
use crate::state::{self, State, audit};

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

impl Installer<'_> {
    pub async fn install(&self, source: &Source) -> Result<Done> {
        let (path, lockfile) = Lockfile::for_change()?;
        let mut candidate = self.fetch(source).await?;
        candidate
            .typos
            .iter()
            .for_each(|warning| self.person.tell(warning));
        source.note_in(&mut candidate.entry, &path.with_file_name(""));
        let listed = lockfile
            .as_ref()
            .and_then(|lockfile| lockfile.entry(&candidate.slug));
        self.recorded(candidate, listed, path, false).await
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
        let terms = check_slug(slug)
            .and(Terms::of(listed))
            .and_then(|terms| terms.check().map(|()| terms))
            .map_err(refuse)?;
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
                version: terms.version,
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
        self.recorded(candidate, Some(listed), path, true).await
    }

    async fn fetch(&self, source: &Source) -> Result<Candidate> {
        audit::check_writable(&self.runner.state)?;
        let fetched = self
            .cancel
            .run_until_cancelled(source.fetch(&self.runner.state))
            .await
            .unwrap_or(Err(interrupted()));
        fetched.inspect_err(|error| {
            let slug = if let Source::Registry { slug, .. } = source {
                slug
            } else {
                "-"
            };
            let _ = record(
                &self.runner.state,
                "client_install",
                slug,
                None,
                &Decision::new(Verdict::Deny, "source", error.code.name()),
            );
        })
    }

    async fn recorded(
        &self,
        candidate: Candidate,
        listed: Option<&Json>,
        lockfile: PathBuf,
        keeps_entry: bool,
    ) -> Result<Done> {
        let slug = candidate.slug.clone();
        let done = self
            .carry_out(candidate, listed, lockfile, keeps_entry)
            .await;
        let reason = done.as_ref().map_or_else(
            |error| error.code.name(),
            |done| format!("installed {}", done.version),
        );
        let (trust, decision) = (
            done.as_ref().ok().map(|done| done.trust),
            Decision::new(done.is_ok().into(), "install", reason),
        );
        let recorded = record(
            &self.runner.state,
            "client_install",
            &slug,
            trust,
            &decision,
        );
        done.and_then(|done| recorded.map(|()| done))
    }

    async fn carry_out(
        &self,
        mut candidate: Candidate,
        listed: Option<&Json>,
        lockfile: PathBuf,
        keeps_entry: bool,
    ) -> Result<Done> {
        let (state, slug) = (&self.runner.state, candidate.slug.clone());
        let trust = self.vouch(&mut TrustStore::load(state)?, &candidate, listed)?;
        let listed_level =
            listed.and_then(|entry| Trust::parse(entry.get("trust_level").as_str()?).ok());
        let (own, trust) = (
            trust,
            if keeps_entry {
                trust.min(listed_level.unwrap_or_default())
            } else {
                trust
            },
        );
        let same = listed.filter(|entry| candidate.is(entry));
        if let Some(pins) = same
            .and_then(|entry| entry.find(PINS))
            .filter(|_| !self.refresh)
        {
            candidate.entry.set(PINS, pins.clone());
        }
        let passed = self.pass_gate(&candidate, trust).await;
        passed.map_err(|error| {
            if own > trust && error.code == Code::PackageDenied {
                error.fix(super::found::LOWERED_BY_LOCKFILE)
            } else {
                error
            }
        })?;
        let mut earlier = Installed::find(state, &slug, &candidate.entry)
            .ok()
            .flatten();
        earlier = earlier.filter(|package| package.fingerprint == candidate.fingerprint);
        let (mut package, was_built) = match earlier {
            Some(package) if self.is_usable(&package).await => (
                Installed {
                    signer: candidate.signer.clone(),
                    vouching_key: candidate.vouching_key.clone(),
                    ..package
                },
                false,
            ),
            _ => {
                self.person
                    .tell(&format!("building {slug} {}", candidate.terms.version));
                let named =
                    listed.and_then(|entry| ImageChoice::parse(entry.get(IMAGE).as_str()?).ok());
                let image = image::pin_of(state, self.image.as_ref().or(named.as_ref()))?;
                (
                    build::build(
                        self.runner,
                        self.person,
                        &mut candidate,
                        &image,
                        &self.cancel,
                    )
                    .await?,
                    true,
                )
            }
        };
        package.entry = candidate.entry.canonical();
        if was_built
            && let Err(error) = build::try_out(self.runner, &mut package, &self.cancel).await
        {
            // Anything else may come of what it wasn't granted.
            let is_broken = ["SyntaxError", "IndentationError"]
                .iter()
                .any(|kind| error.message.starts_with(kind))
                || error.message.contains(" has no function ");
            if is_broken
                || !matches!(
                    error.code,
                    Code::ToolFailed | Code::NoAnswer | Code::TimedOut
                )
            {
                drop_trees(self.runner, [package.tree]).await;
                return Err(error);
            }
            let last_words = error
                .details
                .last()
                .map(|line| format!(": {line}"))
                .unwrap_or_default();
            self.person.tell(&format!(
                "warning: {slug} did not start with nothing granted: {error}{last_words}"
            ));
        }

        TrustStore::update(state, |store| {
            store
                .dependencies
                .entry(candidate.fingerprint.clone())
                .or_default()
                .insert(hash_of_pins(&candidate));
            self.vouch(store, &candidate, listed)
        })?;
        let needed = candidate
            .terms
            .agent()
            .into_iter()
            .flat_map(|agent| &agent.tool_access.allowed_packages);
        let known = Lockfile::read(&lockfile)?;
        let absent: Vec<_> = needed
            .filter(|it| {
                **it != slug && known.as_ref().is_none_or(|known| known.entry(it).is_none())
            })
            .cloned()
            .collect();
        (!absent.is_empty()).then(|| {
            self.person.tell(&format!(
                "{slug} may call these, which are not installed: {}",
                absent.join(", ")
            ))
        });
        let mut unused = Vec::from_iter(package.keep_for(state, &lockfile)?);
        let entry = match listed.filter(|_| keeps_entry) {
            Some(listed) => with(listed.clone(), [(PINS, candidate.entry.get(PINS).clone())]),
            None => {
                let since = same.and_then(|entry| entry.find("installed_at")).cloned();
                let since = since.unwrap_or(state::now().as_str().into());
                let image = self
                    .image
                    .as_ref()
                    .map(Json::of)
                    .or(listed.and_then(|entry| entry.find(IMAGE)).cloned());
                image
                    .into_iter()
                    .for_each(|image| candidate.entry.set(IMAGE, image));
                with(
                    candidate.entry,
                    [
                        ("trust_level", trust.as_str().into()),
                        ("installed_at", since),
                    ],
                )
            }
        };
        let replaced = Lockfile::put(&lockfile, &slug, Some(entry.clone()))?;
        if let Some(old) =
            replaced.filter(|old| !Installed::is_same_build(state, &slug, [old, &entry]))
        {
            unused.extend(Installed::release(state, &slug, &old, &lockfile)?);
        }
        drop_trees(self.runner, unused).await;
        Ok(Done {
            slug,
            version: candidate.terms.version,
            trust,
            was_built,
        })
    }

    /// Adds what this install says to `store`, and returns the level that follows.
    fn vouch(
        &self,
        store: &mut TrustStore,
        candidate: &Candidate,
        listed: Option<&Json>,
    ) -> Result<Trust> {
        let slug = &candidate.slug;
        let in_lockfile = listed.and_then(|entry| signature::check(slug, entry).signer);
        if let Some(old) = store
            .signers
            .get(slug)
            .into_iter()
            .chain(&in_lockfile)
            .find(|old| Some(*old) != candidate.signer.as_ref())
        {
            let now = candidate
                .signer
                .as_ref()
                .map_or("is unsigned".into(), |key| {
                    format!("is signed by {}", key.id())
                });
            return Err(Error::new(
                Code::PackageDenied,
                format!("{slug} was signed by the key {}, and now {now}", old.id()),
            )
            .fix(format!(
                "if its publisher confirms that, run `agentnode remove {slug}` and `agentnode trust remove {}`",
                old.id()
            )));
        }
        store.signers.extend(
            candidate
                .signer
                .iter()
                .map(|key| (slug.clone(), key.clone())),
        );
        let own = self.trust.map(|level| TrustedPackage {
            slug: slug.clone(),
            level,
            registry: None,
            checked_at: jiff::Timestamp::now(),
        });
        own.into_iter()
            .chain(candidate.registry_says.clone())
            .for_each(|word| store.vouch(&candidate.fingerprint, word));
        Ok(store.level_of(&candidate.fingerprint, candidate.vouching_key.as_ref()))
    }

    async fn pass_gate(&self, candidate: &Candidate, trust: Trust) -> Result<()> {
        let (slug, settings) = (&candidate.slug, gate::Settings::load(&self.runner.state)?);
        match &candidate.signer {
            Some(key) => self.person.tell(&format!(
                "{slug} is signed by {} ({})",
                key.id(),
                key.as_str()
            )),
            None => self.person.tell(&format!(
                "warning: {slug} is not signed, so nothing shows who made it"
            )),
        }
        let objections =
            gate::check_install(trust, candidate.terms.permissions.as_ref(), &settings);
        if let Some(denial) = objections
            .iter()
            .find(|decision| decision.action == Verdict::Deny)
        {
            let error = Error::new(
                Code::PackageDenied,
                format!("{slug} is denied: {}", denial.reason),
            );
            return Err(Error {
                fix: denial.fix.clone(),
                ..error
            });
        }
        let mut reasons: Vec<_> = objections
            .iter()
            .map(|decision| format!("{slug}: {}", decision.reason))
            .collect();
        // No signature covers the pins, so new ones for a package that is already trusted are somebody's edit.
        let built_with = TrustStore::load(&self.runner.state)?
            .dependencies
            .remove(&candidate.fingerprint);
        if candidate.entry.find(PINS).is_some()
            && built_with.is_some_and(|known| !known.contains(&hash_of_pins(candidate)))
        {
            reasons.push(format!(
                "{slug}: the lockfile pins other dependencies than it was built with here before"
            ));
        }
        if candidate
            .terms
            .permissions
            .as_ref()
            .is_some_and(|it| it.network() == gate::Reach::Listed)
            && candidate.terms.agent().is_none()
            && candidate.terms.domains().is_empty()
        {
            self.person.tell(&format!(
                "warning: {slug} has a restricted network and no allowed_domains, so it reaches nothing"
            ));
        }
        if self.is_confirmed || (reasons.is_empty() && settings.install_confirmation == "auto") {
            return Ok(());
        }
        let question = format!("Install {slug} {}?", candidate.terms.version);
        match self
            .cancel
            .run_until_cancelled(self.person.confirms(&reasons, &question))
            .await
            .ok_or_else(interrupted)?
        {
            true => Ok(()),
            false if self.person.is_there() => Err(Error::new(
                Code::PackageDenied,
                format!("{slug} was not installed"),
            )),
            false => Err(Error::new(
                Code::NeedsConfirmation,
                format!("installing {slug} needs a yes, and nobody can be asked"),
            )
            .details(reasons)
            .fix("add `--yes`")),
        }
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

fn hash_of_pins(candidate: &Candidate) -> String {
    hex::encode(Sha256::digest(candidate.entry.get(PINS).canonical()))
}

fn with<const N: usize>(mut entry: Json, fields: [(&str, Json); N]) -> Json {
    fields
        .into_iter()
        .for_each(|(key, value)| entry.set(key, value));
    entry
}

pub(super) fn record(
    state: &State,
    event: &'static str,
    slug: &str,
    trust: Option<Trust>,
    decision: &Decision,
) -> Result<()> {
    let subject = audit::Subject::Package {
        slug,
        tool: None,
        trust,
        source: &decision.source,
        run: None,
    };
    audit::append(
        state,
        &audit::Record {
            event,
            subject,
            action: decision.action,
            reason: decision.reason.clone(),
            details: (),
        },
    )
}
