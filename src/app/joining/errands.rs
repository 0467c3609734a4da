//! Single files of a running turn: read, written, listed and watched by an errand (`wire/errand.rs`).
//!
//! A path is the turn's, and is never opened here. All that an errand reports is hostile.

use std::pin::pin;

use bytes::{Bytes, BytesMut};
use futures::{Stream, StreamExt};
use jiff::Timestamp;
use serde::Serialize;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use super::spawning::{Spawned, spawn};
use crate::engine::GUEST_PATH;
use crate::error::{Code, Error, Result};
use crate::sandbox::turn_has_ended;
use crate::turn::join::{Client, Cut, Exec, JoinedCommand};
use crate::wire::codec::Codec;
use crate::wire::errand::{Change, ERRAND, Finding};

const MAX_FINDING: u32 = 16 << 10;
const MAX_PATH: usize = 4096;
const MAX_LISTED: usize = 100_000;
const MAX_LISTED_BYTES: usize = 32 << 20;
const MAX_REASON: u64 = 1000;
const BUFFER: usize = 128 << 10;

#[derive(Serialize)]
pub struct Entry {
    pub path: String,
    /// With the file's type.
    pub mode: u32,
    pub size: u64,
    pub modified: Timestamp,
    pub user: u32,
    pub group: u32,
    /// Of a link.
    pub target: Option<String>,
    /// Or a link to one.
    pub is_directory: bool,
}

/// Dropping it ends it.
pub struct Errand {
    /// For its error.
    step: String,
    command: JoinedCommand,
    stdin: Option<UnixStream>,
    stdout: BufReader<UnixStream>,
    stderr: UnixStream,
}

/// `Errand::next_bytes` gives the content.
pub async fn read(client: &Client, path: &str) -> Result<(Entry, Errand)> {
    let mut errand = Errand::start(client, "read", &["read", path]).await?;
    Ok((errand.entry().await?, errand))
}

/// It makes the directories above it, and keeps the mode of a file that is there.
pub async fn write(
    client: &Client,
    path: &str,
    content: impl Stream<Item = Result<Bytes>>,
) -> Result<Entry> {
    let mut errand = Errand::start(client, "write", &["write", path]).await?;
    let mut content = pin!(content);
    if let Some(mut stdin) = errand.stdin.take() {
        while let Some(bytes) = content.next().await {
            // Its status will say why it stopped reading.
            if stdin.write_all(&bytes?).await.is_err() {
                break;
            }
        }
    }
    errand.entry().await
}

pub async fn look(client: &Client, path: &str) -> Result<Entry> {
    let mut errand = Errand::start(client, "find", &["look", path]).await?;
    errand.entry().await
}

/// What is in the directory, down to `depth`.
pub async fn list(client: &Client, path: &str, depth: u32) -> Result<Vec<Entry>> {
    let mut errand = Errand::start(client, "list", &["list", path, &depth.to_string()]).await?;
    let mut entries = Vec::new();
    let mut bytes = 0;
    while let Some(finding) = errand.next_finding().await? {
        let entry = errand.as_entry(finding)?;
        bytes += entry.path.len() + entry.target.as_ref().map_or(0, String::len);
        if entries.len() == MAX_LISTED || bytes > MAX_LISTED_BYTES {
            let cause = format!("it has more than {MAX_LISTED} files, or 32 MiB of names");
            return Err(errand
                .failure(Code::FileTooLarge, &cause)
                .fix("list less of it"));
        }
        entries.push(entry);
    }
    Ok(entries)
}

pub async fn make_directory(client: &Client, path: &str) -> Result<Entry> {
    let mut errand = Errand::start(client, "make", &["make-directory", path]).await?;
    errand.entry().await
}

pub async fn rename(client: &Client, from: &str, to: &str) -> Result<Entry> {
    let mut errand = Errand::start(client, "move", &["rename", from, to]).await?;
    errand.entry().await
}

pub async fn remove(client: &Client, path: &str) -> Result<()> {
    let mut errand = Errand::start(client, "remove", &["remove", path]).await?;
    errand.finish().await
}

/// From its return on, `Errand::next_change` misses none.
pub async fn watch(client: &Client, path: &str, is_deep: bool) -> Result<Errand> {
    let reach = if is_deep { "deep" } else { "flat" };
    let mut errand = Errand::start(client, "watch", &["watch", path, reach]).await?;
    match errand.next_finding().await? {
        Some(Finding::Watching) => Ok(errand),
        _ => Err(errand.out_of_turn()),
    }
}

impl Errand {
    /// The second word is the path.
    async fn start(client: &Client, verb: &str, words: &[&str]) -> Result<Self> {
        if words
            .iter()
            .any(|word| word.len() > MAX_PATH || word.contains('\0'))
        {
            return Err(Error::usage(
                format!("a path can have {MAX_PATH} bytes at most, and no NUL"),
                "check the path",
            ));
        }
        let argv = [GUEST_PATH, ERRAND]
            .into_iter()
            .chain(words.iter().copied());
        let exec = Exec {
            argv: argv.map(Into::into).collect(),
            is_errand: true,
            ..Exec::default()
        };
        let Spawned {
            command,
            stdin,
            stdout,
            stderr,
        } = spawn(client, exec).await?;
        Ok(Self {
            step: format!("cannot {verb} `{}`", words[1]),
            command,
            stdin: Some(stdin),
            stdout: BufReader::new(stdout),
            stderr,
        })
    }

    /// `None` once all of the file has come.
    pub async fn next_bytes(&mut self) -> Result<Option<Bytes>> {
        let mut bytes = BytesMut::with_capacity(BUFFER);
        match self.stdout.read_buf(&mut bytes).await {
            Ok(1..) => Ok(Some(bytes.freeze())),
            _ => self.finish().await.map(|()| None),
        }
    }

    pub async fn next_change(&mut self) -> Result<(String, Change)> {
        match self.next_finding().await? {
            Some(Finding::Changed { name, change }) => {
                Ok((String::from_utf8_lossy(&name).into(), change))
            }
            _ => Err(self.out_of_turn()),
        }
    }

    async fn entry(&mut self) -> Result<Entry> {
        match self.next_finding().await? {
            Some(finding) => self.as_entry(finding),
            None => Err(self.out_of_turn()),
        }
    }

    /// `None` once it has ended well.
    async fn next_finding(&mut self) -> Result<Option<Finding>> {
        let Ok(length) = self.stdout.read_u32().await else {
            return self.finish().await.map(|()| None);
        };
        if length > MAX_FINDING {
            return Err(self.out_of_turn());
        }
        let mut bytes = vec![0; length as usize];
        let read = self.stdout.read_exact(&mut bytes).await;
        match read.and_then(|_| Finding::decode(&mut bytes.as_slice())) {
            Ok(finding) => Ok(Some(finding)),
            Err(_) => Err(self.out_of_turn()),
        }
    }

    fn as_entry(&self, finding: Finding) -> Result<Entry> {
        let Finding::Entry {
            path,
            mode,
            size,
            modified,
            user,
            group,
            target,
            is_directory,
        } = finding
        else {
            return Err(self.out_of_turn());
        };
        let text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).into_owned();
        Ok(Entry {
            path: text(path),
            mode,
            size,
            modified: Timestamp::from_nanosecond(modified.into()).unwrap_or_default(),
            user,
            group,
            target: target.map(text),
            is_directory,
        })
    }

    async fn finish(&mut self) -> Result<()> {
        let mut reason = Vec::new();
        let mut said = (&mut self.stderr).take(MAX_REASON);
        let _ = said.read_to_end(&mut reason).await;
        let ending = self.command.ended().await?;
        if let Some(Cut::EndOfTurn(_)) = ending.cut {
            return Err(turn_has_ended());
        }
        let reason = String::from_utf8_lossy(&reason);
        let reason = reason.split(" (os error").next().unwrap_or_default();
        // Linux's numbers, whatever the host's are.
        Err(match ending.status {
            0 => return Ok(()),
            2 => self.failure(Code::FileNotFound, reason),
            1 | 13 => self.failure(Code::PermissionDenied, reason),
            17 => self.failure(Code::FileExists, reason),
            20 => self.failure(Code::NotADirectory, reason),
            21 => self.failure(Code::IsADirectory, reason),
            30 => self
                .failure(Code::PermissionDenied, reason)
                .fix("use a path in the workspace, in ~/ or in /tmp"),
            128.. => self.failure(Code::CopyFailed, "it was killed"),
            _ => self.failure(Code::CopyFailed, reason),
        })
    }

    pub fn failure(&self, code: Code, cause: &str) -> Error {
        Error::new(code, format!("{}: {cause}", self.step))
    }

    fn out_of_turn(&self) -> Error {
        self.failure(Code::GuestFailed, "the container spoke out of turn")
    }
}
