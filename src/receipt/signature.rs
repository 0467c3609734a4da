//! A receipt's signature. It covers the file's very text, up to its last member, which is the signature.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::Value;

use crate::error::{Code, Error, Result};
use crate::package::keys::{PublicKey, SigningKey};
use crate::state::{State, files};

const KEY_FILE: &str = "machine_key";
/// Keeps the signature from passing for any other kind.
const PURPOSE: &str = "agentnode receipt\n";
const LAST_MEMBER: &str = ",\n  \"signature\": \"";

/// It is made when it is first needed.
pub fn machine_key(state: &State) -> Result<SigningKey> {
    let path = state.root().join(KEY_FILE);
    // If this fails, another turn may have made it at the same moment.
    if !path.exists()
        && let Ok(key) = SigningKey::create(&path)
    {
        return Ok(key);
    }
    SigningKey::load(&path).map_err(|error| {
        Error::new(Code::ConfigInvalid, error.message)
            .fix("restore it, or move it away to get a new one")
    })
}

pub(super) fn signed(key: &SigningKey, receipt: &Value) -> String {
    let mut receipt = receipt.clone();
    receipt["signed_by"] = key.public().as_str().into();
    let json = String::from_utf8_lossy(&files::pretty_json(&receipt)).into_owned();
    let body = json.strip_suffix("\n}\n").unwrap_or(&json);
    format!(
        "{body}{LAST_MEMBER}{}\"\n}}\n",
        STANDARD.encode(key.sign(format!("{PURPOSE}{body}").as_bytes()))
    )
}

/// Returns what was signed, and nothing that was not.
pub fn verify(text: &str, key: &PublicKey) -> Result<Value> {
    let invalid = |cause: &str| Error::new(Code::ReceiptInvalid, format!("the receipt {cause}"));
    let changed = || {
        invalid("was changed after it was signed")
            .fix("use the file as it was written; even reformatting breaks it")
    };
    let text = text.replace("\r\n", "\n");
    let Some((body, rest)) = text.rsplit_once(LAST_MEMBER) else {
        return Err(if text.contains("\"signed_by\"") {
            changed()
        } else {
            invalid("has no signature")
        });
    };
    let receipt: Value = serde_json::from_str(&format!("{body}}}")).map_err(|_| changed())?;
    let signer = receipt["signed_by"]
        .as_str()
        .and_then(|key| PublicKey::parse(key).ok())
        .ok_or_else(changed)?;
    let signature = rest
        .trim_end_matches('\n')
        .strip_suffix("\"\n}")
        .ok_or_else(changed)?;
    if !signer.verifies(format!("{PURPOSE}{body}").as_bytes(), signature) {
        return Err(changed());
    }
    if signer != *key {
        return Err(invalid("was signed by another key")
            .fix("give `--key` what `agentnode receipt key` prints on the machine that ran it"));
    }
    Ok(receipt)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_flipped_bit_fails_and_windows_line_endings_do_not() {
        let scratch = tempfile::tempdir().unwrap();
        let key = machine_key(&State::open(scratch.path()).unwrap()).unwrap();
        let text = signed(
            &key,
            &serde_json::json!({"version": 1, "model": {"cost_usd": 0.1}}),
        );
        assert_eq!(
            verify(&text.replace('\n', "\r\n"), &key.public()).unwrap()["model"]["cost_usd"],
            0.1
        );
        for (place, bit) in (0..text.len()).flat_map(|place| (0..7).map(move |bit| (place, bit))) {
            let mut bytes = text.clone().into_bytes();
            bytes[place] ^= 1 << bit;
            assert!(
                verify(str::from_utf8(&bytes).unwrap(), &key.public()).is_err(),
                "{place} {bit}"
            );
        }
    }
}
