//! What a service has printed, for when it fails.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::state::files;
use crate::terminal::Output;
use crate::turn::Io;

/// Of each stream.
const LAST_LINES: usize = 12;
const LAST_BYTES: u64 = 4 << 10;

/// The two streams arrive in no fixed order, so in one file much of stdout could push an error out of sight.
pub struct ServiceLog {
    stdout: File,
    stderr: File,
}

impl ServiceLog {
    /// Also returns the streams that write to it.
    pub fn open(dir: &Path, service: &str) -> io::Result<(Self, Io)> {
        let open = |stream: &str| {
            let path = dir.join(format!("service-{service}.{stream}"));
            files::private_options()
                .read(true)
                .append(true)
                .create(true)
                .open(path)
        };
        let log = Self {
            stdout: open("stdout")?,
            stderr: open("stderr")?,
        };
        let io = Io::detached(
            Output::log(log.stdout.try_clone()?, false),
            Output::log(log.stderr.try_clone()?, false),
        );
        Ok((log, io))
    }

    /// They are the service's words.
    pub fn last_lines(&self) -> Vec<String> {
        [last_lines(&self.stdout), last_lines(&self.stderr)].concat()
    }
}

fn last_lines(file: &File) -> Vec<String> {
    let size = file.metadata().map_or(0, |found| found.len());
    let mut tail = vec![0; size.min(LAST_BYTES) as usize];
    let _ = file.read_exact_at(&mut tail, size.saturating_sub(LAST_BYTES));
    let text = String::from_utf8_lossy(&tail);
    let lines: Vec<_> = text
        .lines()
        .filter(|line| !line.trim().is_empty())
        .map(String::from)
        .collect();
    lines[lines.len().saturating_sub(LAST_LINES)..].into()
}
