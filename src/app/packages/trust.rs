//! Changes whom the user trusts, and which packages may use secrets. Each change is told to the
//! user, and then written to the audit log in the same words.

use std::path::Path;

use super::find;
use crate::error::{Code, Error, Result};
use crate::json::Json;
use crate::package::Lockfile;
use crate::package::audit::{NO_PACKAGE, record};
use crate::package::consent::{self, Consent};
use crate::package::gate::{Decision, Trust, Verdict};
use crate::package::keys::PublicKey;
use crate::package::trust::{TrustStore, TrustedKey};
use crate::state::{State, files};
use crate::text::count;

pub fn add_key(
    state: &State,
    typed: &str,
    level: &str,
    name: Option<String>,
    tell: fn(&str),
) -> Result<()> {
    let public_key = read_key(typed)?;
    let level = Trust::parse(level)?;
    let id = public_key.id();
    TrustStore::update(state, |store| {
        store.keys.insert(
            id.clone(),
            TrustedKey {
                public_key,
                level,
                name,
            },
        );
        Ok(())
    })?;
    changed(
        state,
        "trust_change",
        NO_PACKAGE,
        &format!("what {id} signs is {level}"),
        tell,
    )
}

/// `typed` is a key, or a file that holds one. A signature's file has the key too.
fn read_key(typed: &str) -> Result<PublicKey> {
    let text = match PublicKey::parse(typed) {
        Ok(key) => return Ok(key),
        Err(error) => files::read_text(Path::new(typed))?.ok_or(error)?,
    };
    let signature = Json::parse(&text).unwrap_or(Json::Null);
    PublicKey::parse(signature.get("public_key").as_str().unwrap_or(&text))
}

pub fn forget(state: &State, what: &str, tell: fn(&str)) -> Result<()> {
    TrustStore::update(state, |store| {
        if store.forget(what.trim()) {
            return Ok(());
        }
        let cause = format!("nothing is trusted as `{what}`");
        Err(Error::new(Code::NotInstalled, cause).fix("see `agentnode trust list`"))
    })?;
    changed(
        state,
        "trust_change",
        NO_PACKAGE,
        &format!("forgot {what}"),
        tell,
    )
}

pub fn give_consent(state: &State, slug: &str, lifetime: &str, tell: fn(&str)) -> Result<()> {
    let lockfile = Lockfile::read(&Lockfile::path())?;
    let Some(consent) = find(state, lockfile.as_ref(), slug)?.consent(state)? else {
        return Err(Error::usage(
            format!("{slug} would get no secret"),
            "there is nothing to agree to",
        ));
    };
    let change = format!("{}, for {lifetime}", describe(&consent));
    consent.give(state, lifetime)?;
    changed(state, "consent_change", slug, &change, tell)
}

#[derive(Clone, Copy)]
pub enum Revoked<'a> {
    All,
    Package(&'a str),
    /// The grants whose keys start so.
    Key(&'a str),
}

pub fn revoke_consent(state: &State, which: Revoked<'_>, tell: fn(&str)) -> Result<()> {
    let revoked = consent::revoke(state, |grant| match which {
        Revoked::All => true,
        Revoked::Package(slug) => grant.slug == slug,
        Revoked::Key(start) => grant.consent_key.starts_with(start),
    })?;
    let slug = match which {
        Revoked::Package(slug) => slug,
        _ => NO_PACKAGE,
    };
    let change = format!("revoked {}", count(revoked, "grant"));
    changed(state, "consent_change", slug, &change, tell)
}

pub fn describe(consent: &Consent) -> String {
    let names = consent.env_key_names.join(", ");
    let hosts = consent.allowed_domains.join(", ");
    format!(
        "{} {} may use {names} with {hosts}",
        consent.slug, consent.version
    )
}

fn changed(
    state: &State,
    event: &'static str,
    slug: &str,
    change: &str,
    tell: fn(&str),
) -> Result<()> {
    tell(change);
    record(
        state,
        event,
        slug,
        None,
        &Decision::new(Verdict::Allow, "user", change),
    )
}
