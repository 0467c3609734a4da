//! The host's end of the wire: many streams over one pipe, with every byte from the guest distrusted.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::SocketAddrV4;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::sync::{Notify, mpsc};
use tokio_util::task::AbortOnDropHandle;

use super::codec::{Codec, malformed};
use super::frame::{
    self, Decoder, FIRST_OF_HOST, Frame, MAX_CONNECTIONS, MAX_DATA, MAX_OF_HOST, StreamId,
};
use super::message::{GuestMessage, HostMessage};
use super::window::{INITIAL_WINDOW, Window};

const HEARTBEAT: Duration = Duration::from_secs(1);
/// The link to a guest this silent is lost, even if nobody has closed it.
const GUEST_SILENCE: Duration = Duration::from_secs(60);
const WINDOW_POOL: u32 = 4 << 20;
/// Streams wait to write above this, whatever credit the guest claims to give.
const OUTBOX_FULL: usize = 256 << 10;
/// Only a guest that provokes replies and never reads them gets the outbox this large.
const OUTBOX_FLOODED: usize = 8 << 20;

pub enum Event {
    Message(GuestMessage),
    Connection(SocketAddrV4, Stream),
}

/// Dropping it closes the pipe. Streams can then still be read to the end of what had arrived.
pub struct Link {
    shared: Arc<Shared>,
    events: mpsc::Receiver<Event>,
    pump: AbortOnDropHandle<()>,
}

/// The streams that every turn has.
pub struct FixedStreams {
    pub stdin: Stream,
    pub stdout: Stream,
    pub stderr: Stream,
    pub files: Stream,
}

impl Link {
    pub fn open(
        incoming: impl futures::Stream<Item = io::Result<Bytes>> + Send + Unpin + 'static,
        outgoing: impl AsyncWrite + Send + Unpin + 'static,
    ) -> (Self, FixedStreams) {
        let state = State {
            pool: WINDOW_POOL,
            ..State::default()
        };
        let shared = Arc::new(Shared {
            state: Mutex::new(state),
            outbox_filled: Notify::new(),
        });
        let streams = FixedStreams {
            stdin: Stream::register(&shared, frame::STDIN),
            stdout: Stream::register(&shared, frame::STDOUT),
            stderr: Stream::register(&shared, frame::STDERR),
            files: Stream::register(&shared, frame::FILES),
        };
        let (sender, events) = mpsc::channel(64);
        let pumped = Arc::clone(&shared);
        let pump = tokio::spawn(async move {
            let Err(cause) = tokio::select! {
                ended = receive(&pumped, incoming, &sender) => ended,
                ended = transmit(&pumped, outgoing) => ended,
            };
            pumped.lock().shut(cause.to_string());
        });
        (
            Self {
                shared,
                events,
                pump: AbortOnDropHandle::new(pump),
            },
            streams,
        )
    }

    pub fn send(&self, message: &HostMessage) {
        self.shared
            .queue(&mut self.shared.lock(), Frame::Message(&message.to_bytes()));
    }

    pub fn opener(&self) -> Opener {
        Opener(Arc::clone(&self.shared))
    }

    pub async fn next(&mut self) -> io::Result<Event> {
        self.events
            .recv()
            .await
            .ok_or_else(|| self.shared.lock().broken())
    }

    /// Takes in the rest of a stream, up to `bytes` more, even if nothing is reading it.
    pub fn buffer_rest(&self, id: StreamId, bytes: u32) -> impl Future<Output = ()> + use<> {
        let shared = Arc::clone(&self.shared);
        let mut state = self.shared.lock();
        if let Some(credit) = state
            .streams
            .get_mut(&id)
            .map(|stream| stream.window.widen(bytes))
        {
            shared.queue(&mut state, Frame::Credit(id, credit));
        }
        std::future::poll_fn(move |context| {
            let mut state = shared.lock();
            match state.streams.get_mut(&id) {
                Some(stream) if !stream.peer_ended && !stream.peer_gone => {
                    stream.end_watcher = Some(context.waker().clone());
                    Poll::Pending
                }
                _ => Poll::Ready(()),
            }
        })
    }

    /// Returns once the pipe is really closed. Until then the engine can't remove the container.
    pub async fn close(mut self) {
        self.pump.abort();
        let _ = (&mut self.pump).await;
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.shared.lock().shut("the turn is over".into());
    }
}

/// Sends messages and opens streams from any task. It doesn't keep the link open.
#[derive(Clone)]
pub struct Opener(Arc<Shared>);

impl Opener {
    pub fn send(&self, message: &HostMessage) {
        self.0
            .queue(&mut self.0.lock(), Frame::Message(&message.to_bytes()));
    }

    /// Opens streams with ids in a row. `message` gets the first id, and tells the guest what they are for.
    pub fn open<const N: usize>(
        &self,
        message: impl FnOnce(StreamId) -> HostMessage,
    ) -> io::Result<[Stream; N]> {
        let state = &mut *self.0.lock();
        if state.shut_because.is_some() {
            return Err(state.broken());
        }
        let first = FIRST_OF_HOST + state.ever_opened_by_host;
        if state.open_of_host + N > MAX_OF_HOST || first.checked_add(N as u32).is_none() {
            return Err(io::Error::other(
                "the turn has as many commands and connections as it can take",
            ));
        }
        state.ever_opened_by_host += N as u32;
        state.open_of_host += N;
        self.0
            .queue(state, Frame::Message(&message(first).to_bytes()));
        Ok(std::array::from_fn(|place| {
            Stream::register_in(state, &self.0, first + place as u32)
        }))
    }
}

struct Shared {
    state: Mutex<State>,
    outbox_filled: Notify,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn queue(&self, state: &mut State, frame: Frame<'_>) {
        if state.shut_because.is_none() {
            frame.encode(&mut state.outbox);
            self.outbox_filled.notify_one();
        }
    }
}

#[derive(Default)]
struct State {
    streams: HashMap<StreamId, StreamState>,
    outbox: Vec<u8>,
    waiting_for_outbox: VecDeque<StreamId>,
    pool: u32,
    ever_opened_by_host: u32,
    open_of_host: usize,
    shut_because: Option<String>,
}

impl State {
    fn shut(&mut self, cause: String) {
        self.shut_because.get_or_insert(cause);
        for stream in self.streams.values_mut() {
            stream.peer_gone = true;
            stream.wake_all();
        }
    }

    fn broken(&self) -> io::Error {
        let cause = self
            .shut_because
            .as_deref()
            .unwrap_or("the other end closed the stream");
        io::Error::new(io::ErrorKind::BrokenPipe, cause)
    }
}

#[derive(Default)]
struct StreamState {
    // Copied, not kept as chunks: one-byte frames must not each pin a larger allocation.
    inbox: VecDeque<u8>,
    window: Window,
    credit: u32,
    peer_ended: bool,
    peer_gone: bool,
    waits_for_outbox: bool,
    reader: Option<Waker>,
    writer: Option<Waker>,
    end_watcher: Option<Waker>,
}

impl StreamState {
    fn wake_all(&mut self) {
        wake(&mut self.reader);
        wake(&mut self.writer);
        wake(&mut self.end_watcher);
    }
}

fn wake(waker: &mut Option<Waker>) {
    if let Some(waker) = waker.take() {
        waker.wake();
    }
}

async fn receive(
    shared: &Arc<Shared>,
    mut incoming: impl futures::Stream<Item = io::Result<Bytes>> + Unpin,
    events: &mpsc::Sender<Event>,
) -> io::Result<std::convert::Infallible> {
    let mut decoder = Decoder::new(MAX_DATA);
    let mut last_opened = frame::FIRST_CONNECTION - 1;
    let lost =
        |_| io::Error::other("nothing has come from it for a minute, so the link to it is lost");
    while let Some(chunk) = crate::clock::timeout(GUEST_SILENCE, incoming.next())
        .await
        .map_err(lost)?
    {
        decoder.push(&chunk?);
        while let Some(frame) = decoder.next_frame()? {
            let event = match frame {
                Frame::Message(mut bytes) => match GuestMessage::decode(&mut bytes)? {
                    GuestMessage::Heartbeat => continue,
                    message => Event::Message(message),
                },
                Frame::Open(id, address) if id > last_opened && id < FIRST_OF_HOST => {
                    last_opened = id;
                    // Twice the guest's own limit, since closed streams linger here a moment.
                    let mut state = shared.lock();
                    if state.streams.len() - state.open_of_host >= 2 * MAX_CONNECTIONS {
                        shared.queue(&mut state, Frame::Close(id));
                        continue;
                    }
                    drop(state);
                    Event::Connection(address, Stream::register(shared, id))
                }
                Frame::Open(..) => return Err(malformed("a stream opened out of order")),
                Frame::Data(id, _) | Frame::Credit(id, _) | Frame::End(id) | Frame::Close(id) => {
                    // A stream that we closed may still have frames on their way.
                    if let Some(stream) = shared.lock().streams.get_mut(&id) {
                        deliver(stream, frame)?;
                    }
                    continue;
                }
            };
            events
                .send(event)
                .await
                .map_err(|_| io::Error::other("the turn is over"))?;
        }
        if shared.lock().outbox.len() > OUTBOX_FLOODED {
            return Err(io::Error::other("the guest stopped reading"));
        }
    }
    Err(io::Error::other("the container closed its end of the wire"))
}

fn deliver(stream: &mut StreamState, frame: Frame<'_>) -> io::Result<()> {
    match frame {
        Frame::Data(_, data) => {
            stream.window.receive(data.len())?;
            stream.inbox.extend(data);
            wake(&mut stream.reader);
        }
        Frame::Credit(_, bytes) => {
            stream.credit = stream.credit.saturating_add(bytes);
            wake(&mut stream.writer);
        }
        Frame::End(_) => {
            stream.peer_ended = true;
            stream.wake_all();
        }
        _ => {
            stream.peer_gone = true;
            stream.wake_all();
        }
    }
    Ok(())
}

async fn transmit(
    shared: &Shared,
    mut outgoing: impl AsyncWrite + Unpin,
) -> io::Result<std::convert::Infallible> {
    let mut batch = Vec::new();
    loop {
        if tokio::time::timeout(HEARTBEAT, shared.outbox_filled.notified())
            .await
            .is_err()
        {
            Frame::Message(&HostMessage::Heartbeat.to_bytes()).encode(&mut shared.lock().outbox);
        }
        {
            let state = &mut *shared.lock();
            std::mem::swap(&mut batch, &mut state.outbox);
            for id in state.waiting_for_outbox.drain(..) {
                if let Some(stream) = state.streams.get_mut(&id) {
                    stream.waits_for_outbox = false;
                    wake(&mut stream.writer);
                }
            }
        }
        if outgoing.write_all(&batch).await.is_err() || outgoing.flush().await.is_err() {
            // What the guest said last is still to be read, and tells more than this error.
            tokio::time::sleep(HEARTBEAT).await;
            return Err(io::Error::other("the container closed its end of the wire"));
        }
        batch.clear();
    }
}

/// A two-way byte stream to the guest. Dropping it without a shutdown cuts it short.
pub struct Stream {
    id: StreamId,
    shared: Arc<Shared>,
}

impl Stream {
    fn register(shared: &Arc<Shared>, id: StreamId) -> Self {
        Self::register_in(&mut shared.lock(), shared, id)
    }

    pub fn id(&self) -> StreamId {
        self.id
    }

    fn register_in(state: &mut State, shared: &Arc<Shared>, id: StreamId) -> Self {
        let stream = StreamState {
            credit: INITIAL_WINDOW,
            ..StreamState::default()
        };
        state.streams.insert(id, stream);
        Self {
            id,
            shared: Arc::clone(shared),
        }
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let state = &mut *self.shared.lock();
        let Some(stream) = state.streams.get_mut(&self.id) else {
            return Poll::Ready(Err(state.broken()));
        };
        if stream.inbox.is_empty() {
            return match (stream.peer_ended, stream.peer_gone) {
                (true, _) => Poll::Ready(Ok(())),
                (false, true) => Poll::Ready(Err(state.broken())),
                (false, false) => {
                    stream.reader = Some(context.waker().clone());
                    Poll::Pending
                }
            };
        }
        let available = stream.inbox.as_slices().0;
        let count = available.len().min(buffer.remaining());
        buffer.put_slice(&available[..count]);
        stream.inbox.drain(..count);
        let kept_up = stream.inbox.is_empty();
        if let Some(credit) = stream.window.consume(count, kept_up, &mut state.pool) {
            self.shared.queue(state, Frame::Credit(self.id, credit));
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        let state = &mut *self.shared.lock();
        let Some(stream) = state
            .streams
            .get_mut(&self.id)
            .filter(|stream| !stream.peer_gone)
        else {
            return Poll::Ready(Err(state.broken()));
        };
        let outbox_full = state.outbox.len() >= OUTBOX_FULL;
        if stream.credit == 0 || outbox_full {
            stream.writer = Some(context.waker().clone());
            if outbox_full && !std::mem::replace(&mut stream.waits_for_outbox, true) {
                state.waiting_for_outbox.push_back(self.id);
            }
            return Poll::Pending;
        }
        let count = data.len().min(MAX_DATA).min(stream.credit as usize);
        stream.credit -= count as u32;
        self.shared
            .queue(state, Frame::Data(self.id, &data[..count]));
        Poll::Ready(Ok(count))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.shared
            .queue(&mut self.shared.lock(), Frame::End(self.id));
        Poll::Ready(Ok(()))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let state = &mut *self.shared.lock();
        if let Some(mut stream) = state.streams.remove(&self.id) {
            state.open_of_host -= usize::from(self.id >= FIRST_OF_HOST);
            stream.window.release(&mut state.pool);
            stream.wake_all();
            if !stream.peer_gone {
                self.shared.queue(state, Frame::Close(self.id));
            }
        }
    }
}
