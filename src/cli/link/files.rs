//! Carries one file's content between the program and a turn.

use std::os::unix::net::UnixStream;

use futures::StreamExt;
use tokio::io::AsyncWriteExt;
use tokio_util::io::ReaderStream;

use crate::app::joining::{self, errands};
use crate::error::{Code, Context, Result};
use crate::text;
use crate::turn::join::Client;

const BUFFER: usize = 128 << 10;

pub async fn read(client: &Client, path: &str, limit: u64, [to]: [UnixStream; 1]) -> Result<()> {
    let mut to = joining::as_async(to)?;
    let (entry, mut errand) = errands::read(client, path).await?;
    // A file may grow, and a device has no size.
    let mut count = 0;
    while entry.size.max(count) <= limit {
        let Some(bytes) = errand.next_bytes().await? else {
            return Ok(());
        };
        count += bytes.len() as u64;
        let written = to.write_all(&bytes).await;
        written.context(Code::OutputFailed, || "cannot pass the file on")?;
    }
    let cause = format!("it is larger than {}", text::size(limit));
    Err(errand
        .failure(Code::FileTooLarge, &cause)
        .fix("raise `max_size`, or use `copy_out`"))
}

pub async fn write(client: &Client, path: &str, [from]: [UnixStream; 1]) -> Result<()> {
    let content = ReaderStream::with_capacity(joining::as_async(from)?, BUFFER)
        .map(|read| read.context(Code::CopyFailed, || "cannot take the file"));
    errands::write(client, path, content).await.map(drop)
}
