//! Finds a turn's receipt, and verifies it.

use std::fs::File;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::naming;
use crate::error::{Code, Context, Error, Result};
use crate::package::keys::PublicKey;
use crate::policy::Name;
use crate::receipt::signature;
use crate::state::{State, files};

const MAX_RECEIPT: u64 = 16 << 20;

/// The text and the path of a turn's receipt, or else of the file `named`.
pub fn read(state: &State, named: &str) -> Result<(String, PathBuf)> {
    let path = match Name::parse(named.trim()) {
        Ok(turn) if state.receipt_path(&turn).exists() => state.receipt_path(&turn),
        Ok(short) if !Path::new(named).is_file() => {
            let turn = naming::expand(state, &short, || Ok(naming::newest_filed(state)))?;
            state.receipt_path(&turn)
        }
        _ => named.into(),
    };
    let Some(text) = files::read_text_within(&path, MAX_RECEIPT)? else {
        let cause = format!("there is no turn or file `{named}`");
        return Err(
            Error::new(Code::ReceiptInvalid, cause).fix("`agentnode audit` lists recent turns")
        );
    };
    Ok((text, path))
}

/// The key that was typed, or that the file of that name holds. With none, it is this machine's.
pub fn signer(state: &State, typed: Option<&str>) -> Result<PublicKey> {
    let Some(typed) = typed else {
        return Ok(signature::machine_key(state)?.public());
    };
    if let Ok(key) = PublicKey::parse(typed) {
        return Ok(key);
    }
    let text = files::read_text(Path::new(typed))?.unwrap_or_default();
    PublicKey::parse(&text).map_err(|error| {
        error.fix("give the 44 characters that `agentnode receipt key` prints, or a file of them")
    })
}

/// Returns the receipt, if `key` signed it, and `patch` is the one that its turn wrote.
pub fn verify(state: &State, named: &str, key: &PublicKey, patch: Option<&Path>) -> Result<Value> {
    let (text, _) = read(state, named)?;
    let receipt = signature::verify(&text, key)?;
    if let Some(patch) = patch {
        check_patch(&receipt, patch)?;
    }
    Ok(receipt)
}

fn check_patch(receipt: &Value, path: &Path) -> Result<()> {
    let hash = File::open(path)
        .and_then(|mut file| files::sha256_of(&mut file))
        .context(Code::ReceiptInvalid, || {
            format!("cannot read `{}`", path.display())
        })?;
    let Some(signed) = receipt["changes"]["patch_sha256"].as_str() else {
        return Err(
            Error::new(Code::ReceiptInvalid, "the receipt covers no patch")
                .fix("run the turn with `--patch FILE`"),
        );
    };
    if signed != hash {
        let cause = format!("`{}` is not the patch that the turn wrote", path.display());
        return Err(Error::new(Code::ReceiptInvalid, cause)
            .fix("use it byte for byte, with its line endings"));
    }
    Ok(())
}
