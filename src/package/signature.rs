//! A publisher's Ed25519 signature on a lockfile's entry.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ring::signature::{ED25519, UnparsedPublicKey};
use serde::Serialize;

use super::integrity::{BUILD_FIELDS, PUBLISHED_FIELDS, pick};
use super::json::Json;

#[derive(Serialize)]
pub struct Verdict {
    /// `valid`, `invalid` or `missing`.
    pub status: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    publisher_slug: Option<String>,
}

/// The key comes from the same entry, so this shows that the entry is as that key signed it.
pub fn check(slug: &str, entry: &Json) -> Verdict {
    let signature = match entry.get("_signatures").get("publisher") {
        Json::List(signatures) => signatures.first(),
        other => Some(other).filter(|signature| **signature != Json::Null),
    };
    let valid = signature.map(|signature| verifies(slug, entry, signature).is_some());
    Verdict {
        status: valid.map_or("missing", |valid| if valid { "valid" } else { "invalid" }),
        key_id: signature.and_then(|signature| signature.get("key_id").as_str()).map(String::from),
        error: (valid == Some(false)).then_some("Signature verification failed"),
        publisher_slug: entry.get("publisher_slug").as_str().filter(|slug| !slug.trim().is_empty()).map(String::from),
    }
}

fn verifies(slug: &str, entry: &Json, signature: &Json) -> Option<()> {
    let bytes = |field| STANDARD.decode(signature.get(field).as_str()?).ok();
    let (key, signed) = (UnparsedPublicKey::new(&ED25519, bytes("public_key")?), bytes("signature")?);
    signature.get("algorithm").as_str().filter(|algorithm| *algorithm == "ed25519")?;
    // The SDK checks with the build's fields, which it adds only after the publisher has signed.
    [&[PUBLISHED_FIELDS][..], &[PUBLISHED_FIELDS, BUILD_FIELDS]].into_iter().find_map(|fields| {
        let mut payload = pick(entry, fields);
        payload.set("slug", slug.into());
        key.verify(payload.canonical().as_bytes(), &signed).ok()
    })
}
