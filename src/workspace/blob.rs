//! The ids that git gives to contents.

use std::io::{self, Read};

use ring::digest::{Algorithm, Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

/// The hash of a repository whose ids look like this one.
pub fn algorithm_of(id: &str) -> &'static Algorithm {
    if id.len() == 64 {
        &SHA256
    } else {
        &SHA1_FOR_LEGACY_USE_ONLY
    }
}

pub fn blob_id(
    algorithm: &'static Algorithm,
    size: u64,
    mut content: impl Read,
) -> io::Result<String> {
    let mut hash = Context::new(algorithm);
    let mut buffer = [0; 32 << 10];
    hash.update(format!("blob {size}\0").as_bytes());
    while let count @ 1.. = content.read(&mut buffer)? {
        hash.update(&buffer[..count]);
    }
    Ok(hex::encode(hash.finish()))
}
