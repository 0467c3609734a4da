//! Lets ordinary blocking code, on a thread of its own, talk over a stream of the wire.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::Handle;
use tokio::time::Instant;

use crate::clock;
use crate::wire::link::Stream;

/// A guest that stalls, or trickles, can't hold the runner for longer than these.
const IDLE: Duration = Duration::from_secs(120);
const TOTAL: Duration = Duration::from_secs(3600);

pub struct BlockingStream {
    pub stream: Stream,
    runtime: Handle,
    time_left: Duration,
}

impl BlockingStream {
    pub fn new(stream: Stream) -> Self {
        Self {
            stream,
            runtime: Handle::current(),
            time_left: TOTAL,
        }
    }
}

fn wait(
    runtime: &Handle,
    time_left: &mut Duration,
    step: impl Future<Output = io::Result<usize>>,
) -> io::Result<usize> {
    let started = Instant::now();
    let done = runtime.block_on(clock::timeout(IDLE.min(*time_left), step));
    // A step that took longer than it may was held up by a pause of ours.
    *time_left = time_left.saturating_sub(started.elapsed().min(IDLE));
    done.map_err(|_| io::Error::new(io::ErrorKind::TimedOut, "the container took too long"))?
}

impl io::Read for BlockingStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        wait(&self.runtime, &mut self.time_left, self.stream.read(buffer))
    }
}

impl io::Write for BlockingStream {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        wait(&self.runtime, &mut self.time_left, self.stream.write(data))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
