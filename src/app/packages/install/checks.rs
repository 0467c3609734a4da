//! Whether a package may be installed: its signer, its trust, its permissions and its pins.

use sha2::{Digest, Sha256};

use super::Installer;
use crate::app::packages::interrupted;
use crate::error::{Code, Error, Result};
use crate::json::Json;
use crate::package::gate::{self, Trust, Verdict};
use crate::package::trust::{TrustStore, TrustedPackage};
use crate::package::{Candidate, PINS, signature};

impl Installer<'_> {
    /// Adds what this install says to `store`, and returns the level that follows.
    pub(super) fn vouch(
        &self,
        store: &mut TrustStore,
        candidate: &Candidate,
        listed: Option<&Json>,
    ) -> Result<Trust> {
        let slug = &candidate.slug;
        check_signer(store, candidate, listed)?;
        if let Some(key) = &candidate.signer {
            store.signers.insert(slug.clone(), key.clone());
        }
        if let Some(level) = self.trust {
            let own = TrustedPackage {
                slug: slug.clone(),
                level,
                registry: None,
                checked_at: jiff::Timestamp::now(),
            };
            store.vouch(&candidate.fingerprint, own);
        }
        if let Some(word) = &candidate.registry_says {
            store.vouch(&candidate.fingerprint, word.clone());
        }
        Ok(store.level_of(&candidate.fingerprint, candidate.vouching_key.as_ref()))
    }

    pub(super) async fn pass_gate(&self, candidate: &Candidate, trust: Trust) -> Result<()> {
        let slug = &candidate.slug;
        let settings = gate::Settings::load(&self.runner.state)?;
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
            gate::check_install(trust, candidate.metadata.permissions.as_ref(), &settings);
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
        // No signature covers the pins, so new ones for a package that is already trusted are
        // somebody's edit.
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
            .metadata
            .permissions
            .as_ref()
            .is_some_and(|permissions| permissions.network() == gate::Reach::Listed)
            && candidate.metadata.agent().is_none()
            && candidate.metadata.domains().is_empty()
        {
            self.person.tell(&format!(
                "warning: {slug} has a restricted network and no allowed_domains, so it reaches nothing"
            ));
        }
        if self.is_confirmed || (reasons.is_empty() && settings.install_confirmation == "auto") {
            return Ok(());
        }
        self.confirm(candidate, reasons).await
    }

    async fn confirm(&self, candidate: &Candidate, reasons: Vec<String>) -> Result<()> {
        let slug = &candidate.slug;
        if !self.person.is_there() {
            let cause = format!("installing {slug} needs a yes, and nobody can be asked");
            return Err(Error::new(Code::NeedsConfirmation, cause)
                .details(reasons)
                .fix("add `--yes`"));
        }
        let question = format!("Install {slug} {}?", candidate.metadata.version);
        let asking = self.person.confirms(&reasons, &question);
        match self.cancel.run_until_cancelled(asking).await {
            Some(true) => Ok(()),
            Some(false) => Err(Error::new(
                Code::PackageDenied,
                format!("{slug} was not installed"),
            )),
            None => Err(interrupted()),
        }
    }
}

/// A package that was signed must stay signed, by the same key.
fn check_signer(store: &TrustStore, candidate: &Candidate, listed: Option<&Json>) -> Result<()> {
    let slug = &candidate.slug;
    let in_lockfile = listed.and_then(|entry| signature::check(slug, entry).signer);
    let mut earlier = store.signers.get(slug).into_iter().chain(&in_lockfile);
    let Some(old) = earlier.find(|old| Some(*old) != candidate.signer.as_ref()) else {
        return Ok(());
    };
    let old = old.id();
    let now = match &candidate.signer {
        Some(key) => format!("is signed by {}", key.id()),
        None => "is unsigned".into(),
    };
    let cause = format!("{slug} was signed by the key {old}, and now {now}");
    let fix = format!(
        "if its publisher confirms that, run `agentnode remove {slug}` and `agentnode trust remove {old}`"
    );
    Err(Error::new(Code::PackageDenied, cause).fix(fix))
}

pub(super) fn hash_of_pins(candidate: &Candidate) -> String {
    hex::encode(Sha256::digest(candidate.entry.get(PINS).canonical()))
}
