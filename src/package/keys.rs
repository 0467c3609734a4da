//! Ed25519 keys: publishers' public ones, and the user's own in the Python SDK's `signing_key`
//! file.

use std::path::{Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ring::rand::SystemRandom;
use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::pki_types::pem::PemObject;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::error::{Code, Context, Error, Result};
use crate::state::{State, files};

/// PKCS#8 version 1, up to the seed. The SDK's library doesn't read the later version, which ring
/// writes.
const PKCS8_START: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

/// In base64.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct PublicKey(String);

impl PublicKey {
    pub fn parse(text: &str) -> Result<Self> {
        let bytes = STANDARD
            .decode(text.trim())
            .ok()
            .filter(|bytes| bytes.len() == 32);
        bytes
            .map(|bytes| Self(STANDARD.encode(bytes)))
            .ok_or_else(|| {
                Error::usage(
                    "that is not a public key",
                    "give the 44 characters that `agentnode key show` prints",
                )
            })
    }

    fn bytes(&self) -> Vec<u8> {
        STANDARD.decode(&self.0).unwrap_or_default()
    }

    pub fn id(&self) -> String {
        format!(
            "ed25519:{}",
            hex::encode(&Sha256::digest(self.bytes())[..8])
        )
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// `signature` is in base64.
    pub fn verifies(&self, message: &[u8], signature: &str) -> bool {
        let key = UnparsedPublicKey::new(&ED25519, self.bytes());
        STANDARD
            .decode(signature)
            .is_ok_and(|signature| key.verify(message, &signature).is_ok())
    }
}

impl TryFrom<String> for PublicKey {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        Self::parse(&text)
    }
}

pub struct SigningKey(Ed25519KeyPair);

impl SigningKey {
    pub fn usual_path(state: &State) -> PathBuf {
        state.root().join("signing_key")
    }

    /// Never replaces a key.
    pub fn create(path: &Path) -> Result<Self> {
        let seed = ring::rand::generate::<[u8; 32]>(&SystemRandom::new());
        let seed = seed
            .map_err(|_| Error::new(Code::StateFailed, "the system gave no random bytes"))?
            .expose();
        let body = STANDARD.encode([PKCS8_START, &seed].concat());
        let pem = format!("-----BEGIN PRIVATE KEY-----\n{body}\n-----END PRIVATE KEY-----\n");
        files::create_atomically(path, pem.as_bytes())
            .context(Code::StateFailed, || {
                format!("cannot make a key in `{}`", path.display())
            })
            .map_err(|error| {
                error.fix(
                    "`agentnode key show` shows a key that is there; to replace it, move it away",
                )
            })?;
        Self::load(path)
    }

    pub fn load(path: &Path) -> Result<Self> {
        let refuse = |cause: &str| {
            Error::new(Code::KeyMissing, format!("`{}` {cause}", path.display()))
                .fix("run `agentnode key new`")
        };
        let pem = files::read_text(path)?.ok_or_else(|| refuse("doesn't exist"))?;
        let der = PrivatePkcs8KeyDer::from_pem_slice(pem.as_bytes()).ok();
        let pair = der.and_then(|der| {
            Ed25519KeyPair::from_pkcs8_maybe_unchecked(der.secret_pkcs8_der()).ok()
        });
        pair.map(Self)
            .ok_or_else(|| refuse("is not an unencrypted Ed25519 key in PEM"))
    }

    pub fn public(&self) -> PublicKey {
        PublicKey(STANDARD.encode(self.0.public_key()))
    }

    pub fn sign(&self, message: &[u8]) -> Vec<u8> {
        self.0.sign(message).as_ref().to_vec()
    }
}
