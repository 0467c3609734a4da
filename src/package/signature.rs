//! A publisher's Ed25519 signature on a lockfile's entry.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Serialize;

use super::integrity::{BUILD_FIELDS, PUBLISHED_FIELDS, pick};
use super::keys::{PublicKey, SigningKey};
use super::manifest::{self, Manifest};
use crate::json::Json;

/// Holds a signature that the SDK's `publish` made, with its payload. The SDK would call it invalid
/// under `publisher`, since it covers the manifest's nested permissions.
const OVER_MANIFEST: &str = "manifest";
const SAME_IN_BOTH: [&str; 9] = [
    "version",
    "package_type",
    "runtime",
    "entrypoint",
    "artifact_hash",
    "tools",
    "mcp_command",
    "connector",
    "agent",
];

#[derive(Serialize)]
pub struct Verdict {
    /// `valid`, `invalid` or `missing`.
    pub status: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub publisher_slug: Option<String>,
    /// Only if it is valid. `key_id` is the entry's own word, and this is not.
    #[serde(skip)]
    pub signer: Option<PublicKey>,
}

/// The one signature of an entry's `_signatures` that counts.
pub(super) fn record_in(signatures: &Json) -> Option<&Json> {
    let record = match signatures.get("publisher") {
        Json::List(records) => records.first(),
        other => Some(other),
    };
    record
        .into_iter()
        .chain([signatures.get(OVER_MANIFEST)])
        .find(|record| **record != Json::Null)
}

/// The key comes from the same entry, so this shows that the entry is as that key signed it.
pub fn check(slug: &str, entry: &Json) -> Verdict {
    let record = record_in(entry.get("_signatures"));
    let signer = record.map(|record| {
        // The SDK checks with the build's fields, which it adds only after the publisher has
        // signed.
        let own = [&[PUBLISHED_FIELDS][..], &[PUBLISHED_FIELDS, BUILD_FIELDS]]
            .map(|fields| payload(slug, entry, fields));
        let carried = record
            .find("payload")
            .filter(|view| agrees(slug, entry, view));
        own.iter()
            .chain(carried)
            .find_map(|payload| signer_of(payload, record))
    });
    Verdict {
        status: match signer {
            None => "missing",
            Some(None) => "invalid",
            Some(Some(_)) => "valid",
        },
        key_id: record
            .and_then(|record| record.get("key_id").as_str())
            .map(String::from),
        error: matches!(signer, Some(None)).then_some("Signature verification failed"),
        publisher_slug: entry
            .get("publisher_slug")
            .as_str()
            .filter(|slug| !slug.trim().is_empty())
            .map(String::from),
        signer: signer.flatten(),
    }
}

fn payload(slug: &str, entry: &Json, fields: &[&str]) -> Json {
    let mut payload = pick(entry, fields);
    payload.set("slug", slug.into());
    payload
}

fn agrees(slug: &str, entry: &Json, view: &Json) -> bool {
    view.get("slug").as_str() == Some(slug)
        && SAME_IN_BOTH
            .iter()
            .all(|field| view.get(field).canonical() == entry.get(field).canonical())
        && manifest::flatten(&view.get("permissions").to_value())
            == manifest::flatten(&manifest::nest(&entry.get("permissions").to_value()))
}

fn signer_of(payload: &Json, record: &Json) -> Option<PublicKey> {
    if record.get("algorithm").as_str() != Some("ed25519") {
        return None;
    }
    let key = PublicKey::parse(record.get("public_key").as_str()?).ok()?;
    let signature = record.get("signature").as_str()?;
    key.verifies(payload.canonical().as_bytes(), signature)
        .then_some(key)
}

pub fn sign(key: &SigningKey, slug: &str, entry: &Json) -> Json {
    let signature = key.sign(
        payload(slug, entry, &[PUBLISHED_FIELDS])
            .canonical()
            .as_bytes(),
    );
    Json::object([
        ("key_id", key.public().id().as_str().into()),
        ("algorithm", "ed25519".into()),
        ("signature", STANDARD.encode(signature).as_str().into()),
        ("public_key", key.public().as_str().into()),
        ("canonical_version", 1.into()),
    ])
}

/// Puts `record` into `entry`, as the kind of signature that it is. `check` then gives the verdict.
pub(super) fn attach(entry: &mut Json, mut record: Json, manifests: &[&Manifest]) {
    let hash = entry.get("artifact_hash").as_str().unwrap_or_default();
    let mut views = manifests
        .iter()
        .map(|manifest| manifest.published_view(hash));
    let signatures = match views.find(|view| signer_of(view, &record).is_some()) {
        Some(view) => {
            record.set("payload", view);
            (OVER_MANIFEST, record)
        }
        None => ("publisher", Json::List(vec![record])),
    };
    entry.set("_signatures", Json::object([signatures]));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signature_from_the_sdks_publish_is_valid_until_a_permission_changes() {
        let fixture = Json::parse(include_str!(
            "../../tests/fixtures/agentnode/publish-signature.json"
        ))
        .unwrap();
        let manifest = Manifest(fixture.get("manifest").to_value());
        let hash = fixture.get("artifact_hash").as_str().unwrap();
        assert_eq!(
            Some(&*manifest.published_view(hash).canonical()),
            fixture.get("signed_payload_utf8").as_str()
        );
        let mut entry = manifest.entry(hash);
        attach(&mut entry, fixture.get("signature").clone(), &[&manifest]);
        assert_eq!(
            check("wren-pack", &entry).signer.unwrap().id(),
            "ed25519:ec25c1b7f09fdcc2"
        );
        assert_eq!(check("other-pack", &entry).status, "invalid");
        entry.set(
            "permissions",
            Json::object([("network_level", "unrestricted".into())]),
        );
        assert_eq!(check("wren-pack", &entry).status, "invalid");
    }
}
