//! Joins one stream of the wire to one descriptor in the container.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use crate::sys::{self, PollFd};
use crate::wire::frame::{Frame, StreamId};
use crate::wire::window::{INITIAL_WINDOW, Window};

/// How long a command's output is waited for, if what it left running holds the pipe open.
const OUTPUT_ENDS_WITHIN: Duration = Duration::from_millis(200);
/// More than a pipe holds.
const MOST_AFTER_THAT: usize = 1 << 20;

/// The output of a command that has exited.
enum Tail {
    Awaited {
        until: Instant,
        bytes_left: usize,
    },
    /// What it left running may go on writing, and must not be killed for that.
    Discarded,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    ToHost,
    FromHost,
    /// A socket.
    Both,
}

/// What all channels share.
pub struct Outbox {
    pub bytes: Vec<u8>,
    pub window_pool: u32,
}

impl Outbox {
    pub fn queue(&mut self, frame: Frame<'_>) {
        frame.encode(&mut self.bytes);
    }

    pub fn has_room(&self) -> bool {
        self.bytes.len() < 128 * 1024
    }
}

pub struct Channel {
    id: StreamId,
    file: File,
    direction: Direction,
    reading: bool,
    writing: bool,
    inbox: VecDeque<u8>,
    window: Window,
    credit: u32,
    host_ended: bool,
    host_gone: bool,
    tail: Option<Tail>,
}

impl Channel {
    pub fn new(id: StreamId, fd: impl Into<OwnedFd>, direction: Direction) -> io::Result<Self> {
        let file = File::from(fd.into());
        sys::set_nonblocking(&file)?;
        Ok(Self {
            id,
            file,
            direction,
            reading: direction != Direction::FromHost,
            writing: direction != Direction::ToHost,
            inbox: VecDeque::new(),
            window: Window::default(),
            credit: INITIAL_WINDOW,
            host_ended: false,
            host_gone: false,
            tail: None,
        })
    }

    pub fn id(&self) -> StreamId {
        self.id
    }

    /// Offers a pipe's worth of credit at once, for the streams that are always there.
    pub fn widened(mut self, outbox: &mut Outbox) -> Self {
        outbox.queue(Frame::Credit(self.id, self.window.widen(120 * 1024)));
        self
    }

    /// For an output whose command has exited.
    pub fn end_soon(&mut self) {
        self.tail = Some(Tail::Awaited {
            until: Instant::now() + OUTPUT_ENDS_WITHIN,
            bytes_left: MOST_AFTER_THAT,
        });
    }

    /// Whether it is to end as soon as nothing more can be read.
    pub fn is_overdue(&self) -> bool {
        matches!(self.tail, Some(Tail::Awaited { until, .. }) if until <= Instant::now())
    }

    fn is_discarded(&self) -> bool {
        matches!(self.tail, Some(Tail::Discarded))
    }

    pub fn interest(&self, outbox: &Outbox) -> PollFd {
        let read = if self.wants_to_read(outbox) {
            sys::READABLE
        } else {
            0
        };
        let write = if self.inbox.is_empty() {
            0
        } else {
            sys::WRITABLE
        };
        PollFd::new(&self.file, read | write)
    }

    fn wants_to_read(&self, outbox: &Outbox) -> bool {
        self.reading && (self.is_discarded() || (self.credit > 0 && outbox.has_room()))
    }

    pub fn receive(&mut self, frame: Frame<'_>, outbox: &mut Outbox) -> io::Result<()> {
        match frame {
            Frame::Data(_, data) => {
                self.window.receive(data.len())?;
                // Straight through when nothing is queued: most streams never need a buffer.
                let written = if self.inbox.is_empty() {
                    self.write(data)
                } else {
                    0
                };
                if self.writing {
                    self.inbox.extend(&data[written..]);
                }
                self.consumed(written, outbox);
            }
            Frame::Credit(_, bytes) => self.credit = self.credit.saturating_add(bytes),
            Frame::End(_) => self.host_ended = true,
            _ => (self.host_gone, self.reading) = (true, self.reading && self.is_discarded()),
        }
        self.pass_on_the_end();
        Ok(())
    }

    /// Moves what can be moved without blocking.
    pub fn pump(&mut self, scratch: &mut [u8], outbox: &mut Outbox) {
        if !self.inbox.is_empty() {
            let mut inbox = std::mem::take(&mut self.inbox);
            let written = self.write(inbox.as_slices().0);
            if self.writing && written < inbox.len() {
                inbox.drain(..written);
                self.inbox = inbox;
            }
            self.consumed(written, outbox);
            self.pass_on_the_end();
        }
        if self.is_discarded() {
            self.reading = self
                .file
                .read(scratch)
                .map_or_else(|error| is_transient(&error), |count| count > 0);
        } else if self.wants_to_read(outbox) {
            self.read(scratch, outbox);
        }
    }

    fn read(&mut self, scratch: &mut [u8], outbox: &mut Outbox) {
        let is_overdue = self.is_overdue();
        let room = scratch.len().min(self.credit as usize);
        match self.file.read(&mut scratch[..room]) {
            Ok(count) if count > 0 => {
                self.credit -= count as u32;
                outbox.queue(Frame::Data(self.id, &scratch[..count]));
                if is_overdue && let Some(Tail::Awaited { bytes_left, .. }) = &mut self.tail {
                    *bytes_left = bytes_left.saturating_sub(count);
                    if *bytes_left == 0 {
                        self.discard_the_rest(outbox);
                    }
                }
            }
            Err(error) if is_transient(&error) && is_overdue => self.discard_the_rest(outbox),
            Err(error) if is_transient(&error) => {}
            Err(_) if self.direction == Direction::Both => {
                self.reading = false;
                self.writing = false;
            }
            // A terminal reports its end as an error.
            _ => {
                self.reading = false;
                outbox.queue(Frame::End(self.id));
            }
        }
    }

    fn discard_the_rest(&mut self, outbox: &mut Outbox) {
        self.tail = Some(Tail::Discarded);
        outbox.queue(Frame::End(self.id));
    }

    fn write(&mut self, data: &[u8]) -> usize {
        if !self.writing {
            return 0;
        }
        self.file.write(data).unwrap_or_else(|error| {
            self.writing = is_transient(&error);
            0
        })
    }

    fn consumed(&mut self, bytes: usize, outbox: &mut Outbox) {
        let kept_up = self.inbox.is_empty();
        if let Some(credit) = self.window.consume(bytes, kept_up, &mut outbox.window_pool) {
            outbox.queue(Frame::Credit(self.id, credit));
        }
    }

    fn pass_on_the_end(&mut self) {
        if self.writing && self.inbox.is_empty() && (self.host_ended || self.host_gone) {
            self.writing = false;
            match self.direction {
                Direction::Both if self.host_ended => sys::shut_down_writing(&self.file),
                Direction::Both => sys::reset_on_close(&self.file),
                _ => {}
            }
        }
    }

    /// Tells the host once both directions are done, after which the channel must be dropped.
    pub fn finish(&self, outbox: &mut Outbox) -> bool {
        let finished = !self.reading && !self.writing;
        if finished {
            self.window.release(&mut outbox.window_pool);
            if !self.host_gone {
                outbox.queue(Frame::Close(self.id));
            }
        }
        finished
    }
}

pub fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}
