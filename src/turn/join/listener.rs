//! Takes requests from the turn's first moment. A stop is passed on at once, and the others wait until it runs.

use std::io;
use std::path::Path;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Interest};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use super::protocol::{Answer, Ask, MAX_LINE, VERSION, as_line};
use super::socket;
use crate::error::{Code, Error};
use crate::sandbox::Control;

/// As when the runner has no descriptor left.
const AFTER_A_FAILED_ACCEPT: Duration = Duration::from_millis(50);

/// Dropping it closes the socket.
pub struct Listener {
    pub(super) requests: mpsc::Receiver<Request>,
    _accepting: AbortOnDropHandle<()>,
}

pub(super) struct Request {
    pub ask: Ask,
    pub asker: Asker,
    pub streams: Vec<UnixStream>,
}

/// The other end of one connection.
pub(super) struct Asker {
    socket: BufReader<UnixStream>,
    line: Vec<u8>,
}

impl Asker {
    /// `None` once it has gone. It may be cancelled, and called again.
    pub async fn next(&mut self) -> Option<Ask> {
        let room = MAX_LINE.saturating_sub(self.line.len() as u64);
        (&mut self.socket)
            .take(room)
            .read_until(b'\n', &mut self.line)
            .await
            .ok()?;
        serde_json::from_slice(&std::mem::take(&mut self.line)).ok()
    }

    /// One that has gone needs no answer.
    pub async fn tell(&mut self, answer: Answer) {
        let _ = self.socket.write_all(&as_line(&answer)).await;
    }
}

impl Listener {
    pub fn bind(scratch: &Path, controls: mpsc::Sender<Control>) -> io::Result<Self> {
        let socket = UnixListener::from_std(socket::bind(scratch)?)?;
        let (sender, requests) = mpsc::channel(64);
        let accepting = tokio::spawn(async move {
            let mut openings = JoinSet::new();
            loop {
                tokio::select! {
                    accepted = socket.accept() => match accepted {
                        Ok((connection, _)) => drop(openings.spawn(open(connection, sender.clone(), controls.clone()))),
                        Err(_) => tokio::time::sleep(AFTER_A_FAILED_ACCEPT).await,
                    },
                    Some(_) = openings.join_next() => {}
                }
            }
        });
        Ok(Self {
            requests,
            _accepting: AbortOnDropHandle::new(accepting),
        })
    }
}

async fn open(
    connection: UnixStream,
    requests: mpsc::Sender<Request>,
    controls: mpsc::Sender<Control>,
) -> io::Result<()> {
    // The directory's mode keeps others out already. This holds even if someone loosens that.
    if ![0, rustix::process::geteuid().as_raw()].contains(&connection.peer_cred()?.uid()) {
        return Ok(());
    }
    let (version, attached) = connection
        .async_io(Interest::READABLE, || socket::receive_first(&connection))
        .await?;
    let mut streams = Vec::new();
    for stream in attached {
        stream.set_nonblocking(true)?;
        streams.push(UnixStream::from_std(stream)?);
    }
    let mut asker = Asker {
        socket: BufReader::new(connection),
        line: Vec::new(),
    };
    match asker.next().await.filter(|_| version == VERSION) {
        Some(Ask::Stop) => {
            let _ = controls.send(Control::Stop).await;
            asker.tell(Answer::Done).await;
        }
        Some(ask) => drop(
            requests
                .send(Request {
                    ask,
                    asker,
                    streams,
                })
                .await,
        ),
        None => {
            let error = Error::new(Code::Usage, "the turn's runner doesn't know that request");
            asker
                .tell(Answer::Failed(
                    error.fix("use the release of agentnode that started the turn"),
                ))
                .await;
        }
    }
    Ok(())
}
