//! The server's key, and its sandboxes' tokens.

use ring::rand::{SecureRandom, SystemRandom};
use sha2::{Digest, Sha256};

use crate::error::{Code, Error, Result};

const SHORTEST_KEY: usize = 16;

pub struct Secret(String);

impl Secret {
    pub fn key(typed: &str) -> Result<Self> {
        let key = typed.trim();
        if key.len() >= SHORTEST_KEY && key.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Ok(Self(key.into()));
        }
        Err(Error::usage(
            format!(
                "AGENTNODE_SERVE_KEY must hold a key of {SHORTEST_KEY} or more letters, digits or marks"
            ),
            "run `export AGENTNODE_SERVE_KEY=e2b_$(openssl rand -hex 20)`",
        ))
    }

    /// 128 bits, in hex.
    pub fn random() -> Result<Self> {
        let mut bytes = [0; 16];
        SystemRandom::new()
            .fill(&mut bytes)
            .map_err(|_| Error::new(Code::StateFailed, "the system has no random numbers"))?;
        Ok(Self(hex::encode(bytes)))
    }

    pub fn expose(&self) -> &str {
        &self.0
    }

    pub fn is(&self, given: &str) -> bool {
        digest(given) == digest(&self.0)
    }
}

/// Digests are compared, so that the time taken tells nothing of a secret.
pub fn digest(text: &str) -> [u8; 32] {
    Sha256::digest(text).into()
}
