//! The guest's end of the wire, as streams that block.

use std::collections::{HashMap, VecDeque};
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex};

use crate::wire::codec::Codec;
use crate::wire::frame::{Frame, MAX_DATA, StreamId};
use crate::wire::message::GuestMessage;
use crate::wire::window::INITIAL_WINDOW;

pub struct Wire {
    socket: Mutex<UnixStream>,
    flows: Mutex<Flows>,
    changed: Condvar,
}

#[derive(Default)]
struct Flows {
    by_stream: HashMap<StreamId, Flow>,
    is_closed: bool,
}

#[derive(Default)]
struct Flow {
    received: VecDeque<u8>,
    has_ended: bool,
    is_forgotten: bool,
    credit_given: u64,
    sent: u64,
}

#[derive(Clone)]
pub struct Stream {
    wire: Arc<Wire>,
    id: StreamId,
}

impl Wire {
    pub fn new(socket: UnixStream) -> Arc<Self> {
        Arc::new(Self {
            socket: Mutex::new(socket),
            flows: Mutex::default(),
            changed: Condvar::new(),
        })
    }

    pub fn stream(self: &Arc<Self>, id: StreamId) -> Stream {
        Stream {
            wire: Arc::clone(self),
            id,
        }
    }

    /// If the host has gone, the reader finds that out.
    pub fn send(&self, frame: Frame<'_>) {
        let mut bytes = Vec::new();
        frame.encode(&mut bytes);
        let _ = self.socket.lock().unwrap().write_all(&bytes);
    }

    pub fn say(&self, message: &GuestMessage) {
        self.send(Frame::Message(&message.to_bytes()));
    }

    pub fn receive(&self, frame: Frame<'_>) {
        let flows = &mut self.flows.lock().unwrap().by_stream;
        match frame {
            Frame::Data(id, data) => flows.entry(id).or_default().received.extend(data),
            Frame::Credit(id, bytes) => {
                flows.entry(id).or_default().credit_given += u64::from(bytes)
            }
            Frame::End(id) => flows.entry(id).or_default().has_ended = true,
            Frame::Close(id) => flows.entry(id).or_default().is_forgotten = true,
            Frame::Message(_) | Frame::Open(..) => {}
        }
        self.changed.notify_all();
    }

    pub fn close(&self) {
        let _ = self.socket.lock().unwrap().shutdown(Shutdown::Both);
        self.flows.lock().unwrap().is_closed = true;
        self.changed.notify_all();
    }

    /// Waits until `step` can do something with the stream. `None` if it never will.
    fn when_ready<T>(
        &self,
        id: StreamId,
        mut step: impl FnMut(&mut Flow) -> Option<T>,
    ) -> Option<T> {
        let mut flows = self.flows.lock().unwrap();
        loop {
            let is_closed = flows.is_closed;
            let flow = flows.by_stream.entry(id).or_default();
            let done = step(flow);
            if done.is_some() || is_closed || flow.is_forgotten {
                return done;
            }
            flows = self.changed.wait(flows).unwrap();
        }
    }
}

impl Read for Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = |flow: &mut Flow| {
            if flow.received.is_empty() && !flow.has_ended {
                return None;
            }
            flow.received.read(buffer).ok()
        };
        let count = self.wire.when_ready(self.id, read).unwrap_or(0);
        if count > 0 {
            self.wire.send(Frame::Credit(self.id, count as u32));
        }
        Ok(count)
    }
}

impl Write for Stream {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let take_credit = |flow: &mut Flow| {
            let credit = u64::from(INITIAL_WINDOW) + flow.credit_given - flow.sent;
            let count = data.len().min(MAX_DATA).min(credit as usize);
            flow.sent += count as u64;
            (count > 0).then_some(count)
        };
        let count = self
            .wire
            .when_ready(self.id, take_credit)
            .ok_or(io::ErrorKind::BrokenPipe)?;
        self.wire.send(Frame::Data(self.id, &data[..count]));
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
