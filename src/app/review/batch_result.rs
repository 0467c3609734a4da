//! What is known of a patch that goes on a branch, from the receipt that a batch left beside it.

use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::error::{Code, Context, Result};
use crate::receipt::Receipt;
use crate::state::{State, files};
use crate::workspace::{BatchResult, Pending};

const MAX_RECEIPT: u64 = 16 << 20;

pub struct Found {
    pub result: BatchResult,
    /// The patch's turn, if its changes are still pending, as they are when it made commits.
    pub pending: Option<Pending>,
}

pub fn of(state: &State, patch: &Path) -> Result<Found> {
    let step = || format!("cannot read `{}`", patch.display());
    let patch = patch.canonicalize().context(Code::ApplyFailed, step)?;
    let hash = File::open(&patch).and_then(|mut file| files::sha256_of(&mut file));
    let hash = hash.context(Code::ApplyFailed, step)?;
    // Without a receipt, or once it has been edited, it is a patch like any other.
    let text = files::read_text_within(&patch.with_extension("receipt.json"), MAX_RECEIPT);
    let receipt =
        serde_json::from_str::<Receipt>(&text.unwrap_or_default().unwrap_or_default()).ok();

    let mut pending = None;
    if let Some(receipt) = &receipt
        && receipt.changes.patch_sha256.as_ref() == Some(&hash)
    {
        let here = std::env::current_dir()
            .and_then(|dir| dir.canonicalize())
            .unwrap_or_default();
        pending = Pending::of_turn(state, &receipt.id)?.filter(|pending| pending.is_around(&here));
    }
    let results = patch.parent().unwrap_or(&patch).as_os_str();
    let batch = files::sha256_of(&mut results.as_bytes()).context(Code::ApplyFailed, step)?;
    Ok(Found {
        result: BatchResult {
            batch: format!("{batch:.12}"),
            agent: receipt.and_then(|receipt| receipt.agent().map(String::from)),
        },
        pending,
    })
}
