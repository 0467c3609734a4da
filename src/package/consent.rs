//! The user's consent to a package's use of secrets, in the Python SDK's `consent_grants.json`.

use serde::{Deserialize, Serialize};
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::error::Result;
use crate::state::{State, files};

const FILE: &str = "consent_grants.json";
const VERSION: u32 = 1;
pub const LIFETIMES: [&str; 4] = ["7d", "30d", "90d", "forever"];

#[derive(Serialize, Deserialize)]
struct Stored {
    schema_version: u32,
    grants: Vec<Consent>,
}

/// It holds for exactly this version, these secrets and these hosts.
#[derive(Clone, Serialize, Deserialize)]
pub struct Consent {
    schema_version: u32,
    pub consent_key: String,
    pub slug: String,
    pub version: String,
    artifact_hash: String,
    pub env_key_names: Vec<String>,
    pub allowed_domains: Vec<String>,
    created_at: f64,
    expires_at: Option<f64>,
    pub lifetime: String,
    revoked: bool,
}

fn now() -> f64 {
    jiff::Timestamp::now().as_second() as f64
}

pub fn all(state: &State) -> Result<Vec<Consent>> {
    let path = state.root().join(FILE);
    match files::read_text(&path)?.map(|text| serde_json::from_str::<Stored>(&text)) {
        None => Ok(Vec::new()),
        Some(Ok(stored)) if stored.schema_version == VERSION => Ok(stored.grants),
        Some(Ok(_)) => Err(files::too_new(&path)),
        Some(Err(cause)) => Err(files::damaged(&path, cause)),
    }
}

fn update<T>(state: &State, change: impl FnOnce(&mut Vec<Consent>) -> T) -> Result<T> {
    let _lock = state.lock("consent")?;
    let mut grants = all(state)?;
    let changed = change(&mut grants);
    files::write_json(
        &state.root().join(FILE),
        &Stored {
            schema_version: VERSION,
            grants,
        },
    )?;
    Ok(changed)
}

/// Returns how many were revoked.
pub fn revoke(state: &State, chosen: impl Fn(&Consent) -> bool) -> Result<usize> {
    update(state, |grants| {
        let mut revoked = 0;
        for grant in grants {
            if !grant.revoked && chosen(grant) {
                grant.revoked = true;
                revoked += 1;
            }
        }
        revoked
    })
}

impl Consent {
    pub fn to(
        slug: &str,
        version: &str,
        fingerprint: &str,
        mut names: Vec<String>,
        domains: &[String],
    ) -> Self {
        names.sort();
        let identity = json!([slug, version, fingerprint, names, domains]).to_string();
        Self {
            schema_version: VERSION,
            consent_key: hex::encode(Sha256::digest(identity)),
            slug: slug.into(),
            version: version.into(),
            artifact_hash: fingerprint.into(),
            env_key_names: names,
            allowed_domains: domains.to_vec(),
            created_at: now(),
            expires_at: None,
            lifetime: "this_run".into(),
            revoked: false,
        }
    }

    pub fn status(&self) -> &'static str {
        match self.expires_at {
            _ if self.revoked => "revoked",
            Some(end) if end <= now() => "expired",
            _ => "active",
        }
    }

    pub fn is_given(&self, state: &State) -> Result<bool> {
        Ok(all(state)?
            .iter()
            .any(|grant| grant.consent_key == self.consent_key && grant.status() == "active"))
    }

    /// `lifetime` is one of `LIFETIMES`.
    pub fn give(mut self, state: &State, lifetime: &str) -> Result<()> {
        let days = lifetime
            .strip_suffix('d')
            .and_then(|days| days.parse::<f64>().ok());
        self.lifetime = lifetime.into();
        self.expires_at = days.map(|days| now() + days * 86_400.0);
        update(state, |grants| {
            grants.retain(|grant| grant.consent_key != self.consent_key);
            grants.push(self);
        })
    }
}
