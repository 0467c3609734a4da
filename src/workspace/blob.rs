//! The ids that git gives to contents.

use std::fs::File;
use std::io::{self, Read};

use ring::digest::{Algorithm, Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use super::changes::Span;

const MAX_TEXT: u64 = 16 << 20;

pub fn algorithm_named(object_format: &str) -> &'static Algorithm {
    if object_format == "sha256" {
        &SHA256
    } else {
        &SHA1_FOR_LEGACY_USE_ONLY
    }
}

/// The hash of a repository whose ids look like this one.
pub fn algorithm_of(id: &str) -> &'static Algorithm {
    if id.len() == 64 {
        &SHA256
    } else {
        &SHA1_FOR_LEGACY_USE_ONLY
    }
}

pub fn blob_id(algorithm: &'static Algorithm, size: u64, content: impl Read) -> io::Result<String> {
    object_id(
        algorithm,
        format!("blob {size}\0").as_bytes().chain(content),
    )
}

/// `content` starts with the object's type and size.
pub fn object_id(algorithm: &'static Algorithm, mut content: impl Read) -> io::Result<String> {
    let mut hash = Context::new(algorithm);
    let mut buffer = [0; 32 << 10];
    while let count @ 1.. = content.read(&mut buffer)? {
        hash.update(&buffer[..count]);
    }
    Ok(hex::encode(hash.finish()))
}

/// The ids, in the form of `model`, of the objects whose checkout could be this content.
pub fn possible_ids(model: &str, content: Span, file: &File) -> io::Result<Vec<String>> {
    let algorithm = algorithm_of(model);
    let mut ids = vec![blob_id(algorithm, content.size, content.reader(file))?];
    if content.size <= MAX_TEXT {
        // A checkout may have given it CRLF.
        let mut text = content.read(file)?;
        text.retain(|byte| *byte != b'\r');
        ids.push(blob_id(algorithm, text.len() as u64, text.as_slice())?);
    }
    Ok(ids)
}
