//! Whom and what the user trusts. It is kept in their own state, so no repository can raise it.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::keys::PublicKey;
use crate::error::Result;
use crate::package::gate::Trust;
use crate::state::{State, files};

const FILE: &str = "trust.json";
const VERSION: u32 = 1;
const MAX_SIZE: u64 = 32 << 20;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TrustStore {
    version: u32,
    /// By their ids.
    pub keys: BTreeMap<String, TrustedKey>,
    /// By their fingerprints.
    pub packages: BTreeMap<String, TrustedPackage>,
    /// The key that each package was first installed with.
    pub signers: BTreeMap<String, PublicKey>,
    /// For each fingerprint, the hashes of the lists of dependencies that it has been built with
    /// here.
    pub dependencies: BTreeMap<String, BTreeSet<String>>,
}

#[derive(Serialize, Deserialize)]
pub struct TrustedKey {
    pub public_key: PublicKey,
    pub level: Trust,
    pub name: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct TrustedPackage {
    pub slug: String,
    pub level: Trust,
    /// The registry that vouched for it. `None` if the user did.
    pub registry: Option<String>,
    pub checked_at: Timestamp,
}

impl TrustStore {
    pub fn load(state: &State) -> Result<Self> {
        let path = state.root().join(FILE);
        match files::read_text_within(&path, MAX_SIZE)? {
            Some(text) => files::parse_versioned(&text, &path, VERSION),
            None => Ok(Self::default()),
        }
    }

    pub fn update<T>(state: &State, change: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let _lock = state.lock("trust")?;
        let mut store = Self {
            version: VERSION,
            ..Self::load(state)?
        };
        let changed = change(&mut store)?;
        files::write_json(&state.root().join(FILE), &store)?;
        Ok(changed)
    }

    /// The user's word on the package comes first, then theirs on its signer, then a registry's.
    pub fn level_of(&self, fingerprint: &str, signer: Option<&PublicKey>) -> Trust {
        let package = self.packages.get(fingerprint);
        let own = package
            .filter(|package| package.registry.is_none())
            .map(|package| package.level);
        let of_key = self
            .keys
            .values()
            .find(|key| Some(&key.public_key) == signer)
            .map(|key| key.level);
        own.or(of_key)
            .or(package.map(|package| package.level))
            .unwrap_or_default()
    }

    /// A registry's word doesn't replace the user's.
    pub fn vouch(&mut self, fingerprint: &str, word: TrustedPackage) {
        if word.registry.is_none()
            || self
                .packages
                .get(fingerprint)
                .is_none_or(|known| known.registry.is_some())
        {
            self.packages.insert(fingerprint.into(), word);
        }
    }

    /// Forgets a key, by its id, name or value; or a package, by its name or hash. Returns whether
    /// any was known.
    pub fn forget(&mut self, what: &str) -> bool {
        let before = self.keys.len() + self.packages.len() + self.signers.len();
        let is_named = |key: &PublicKey| key.id() == what || key.as_str() == what;
        self.keys
            .retain(|_, key| !is_named(&key.public_key) && key.name.as_deref() != Some(what));
        self.signers.retain(|_, key| !is_named(key));
        self.packages
            .retain(|fingerprint, package| fingerprint != what && package.slug != what);
        before > self.keys.len() + self.packages.len() + self.signers.len()
    }
}
