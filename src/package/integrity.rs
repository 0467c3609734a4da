//! The hashes that seal a lockfile: one for each entry, and one over them all. They have no key,
//! so they show an edit, and not who made it.

use serde::Serialize;
use sha2::{Digest, Sha256};

use crate::json::Json;

/// What version 1 hashes, with `BUILD_FIELDS`. The publisher signs these.
pub const PUBLISHED_FIELDS: &str = "version package_type runtime entrypoint artifact_hash tools permissions mcp_command \
    mcp_env_keys remote_endpoint connector agent prompts resources assets mcp_allowed_domains env_requirements";
/// Added by the SDK when it builds the package on the user's machine.
pub const BUILD_FIELDS: &str = "sandboxed sandbox_volume mcp_preinstalled mcp_preinstall mcp_sandbox_volume \
    mcp_preinstall_command python_distribution python_distribution_version";
/// Version 2 adds the first, and version 3 both.
const LATER_FIELDS: [&str; 2] = ["_signatures", "publisher_slug"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Verified,
    Missing,
    Mismatch,
    Invalid,
    Unsupported,
}

/// The named fields of an entry, without those that are absent or null.
pub fn pick(entry: &Json, lists: &[&str]) -> Json {
    let names = lists.iter().flat_map(|list| list.split_whitespace());
    Json::object(
        names
            .map(|name| (name, entry.get(name).clone()))
            .filter(|(_, value)| *value != Json::Null),
    )
}

fn seal_over(content: &Json, version_key: &str, version: u64) -> Json {
    let hash = hex::encode(Sha256::digest(content.canonical()));
    Json::object([
        ("algorithm", "sha256".into()),
        (version_key, version.into()),
        ("hash", hash.as_str().into()),
    ])
}

fn entry_seal_in(entry: &Json, version: u64) -> Json {
    let later = LATER_FIELDS.into_iter().take(version as usize - 1);
    let lists: Vec<_> = [PUBLISHED_FIELDS, BUILD_FIELDS]
        .into_iter()
        .chain(later)
        .collect();
    seal_over(&pick(entry, &lists), "canonical_version", version)
}

pub fn entry_seal(entry: &Json) -> Json {
    let has_publisher = entry
        .get("publisher_slug")
        .as_str()
        .is_some_and(|slug| !slug.trim().is_empty());
    let is_signed = !entry.get("_signatures").fields().is_empty();
    entry_seal_in(
        entry,
        if has_publisher {
            3
        } else {
            1 + u64::from(is_signed)
        },
    )
}

fn has_hash(seal: &Json) -> bool {
    seal.get("hash").as_str().is_some_and(|hash| {
        hash.len() == 64
            && hash
                .bytes()
                .all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
    })
}

/// The version of an entry's seal, if the seal is well formed.
fn sealed_in(entry: &Json) -> Option<u64> {
    let seal = entry.get("_integrity");
    seal.get("canonical_version").as_u64().filter(|version| {
        (1..=3).contains(version)
            && seal.get("algorithm").as_str() == Some("sha256")
            && has_hash(seal)
    })
}

pub fn entry_status(entry: &Json) -> Status {
    match (entry.find("_integrity"), sealed_in(entry)) {
        (None, _) => Status::Missing,
        (Some(_), None) => Status::Invalid,
        (Some(seal), Some(version))
            if seal.get("hash") == entry_seal_in(entry, version).get("hash") =>
        {
            Status::Verified
        }
        (Some(_), Some(_)) => Status::Mismatch,
    }
}

/// `None` unless every entry has a well-formed seal.
pub fn structure_seal(lockfile: &Json) -> Option<Json> {
    let mut entries: Vec<_> = lockfile.get("packages").fields().iter().collect();
    entries.sort_by_key(|(slug, _)| slug);
    let pairs = entries.into_iter().map(|(slug, entry)| {
        sealed_in(entry).map(|_| {
            Json::List(vec![
                slug.as_str().into(),
                pick(
                    entry.get("_integrity"),
                    &["algorithm canonical_version hash"],
                ),
            ])
        })
    });
    let content = Json::object([
        ("kind", "agentnode.lock.structure".into()),
        ("lockfile_version", lockfile.get("lockfile_version").clone()),
        ("canonicalization_version", 1.into()),
        ("entries", Json::List(pairs.collect::<Option<_>>()?)),
    ]);
    Some(seal_over(&content, "canonicalization_version", 1))
}

pub fn structure_status(lockfile: &Json) -> Status {
    let Some(stored) = lockfile.find("structure_digest") else {
        return Status::Missing;
    };
    match (
        stored.get("algorithm").as_str(),
        stored.get("canonicalization_version").as_u64(),
        structure_seal(lockfile),
    ) {
        (Some("sha256"), Some(1), Some(seal)) if seal.get("hash") == stored.get("hash") => {
            Status::Verified
        }
        (Some("sha256"), Some(1), Some(_)) if has_hash(stored) => Status::Mismatch,
        (Some("sha256"), Some(1), _) | (None, ..) | (_, None, _) => Status::Invalid,
        _ => Status::Unsupported,
    }
}
