//! Carries a connection's bytes both ways, unread.

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::Semaphore;

use super::{Stop, opening};
use crate::policy::network::Host;
use crate::wire::frame::MAX_DATA;

/// Every direction has a small buffer, and busy ones share these few large ones.
pub const LARGE_BUFFERS: usize = 32;
const SMALL_BUFFER: usize = 2048;

/// With `unchecked_for`, the client's first bytes are held to that name. An error on either side
/// drops both, so that the other sees a cut and not an ending.
pub async fn tunnel(
    client: impl AsyncRead + AsyncWrite,
    server: impl AsyncRead + AsyncWrite,
    unchecked_for: Option<&Host>,
    large_buffers: &Semaphore,
) -> Result<(), Stop> {
    let (mut from_client, to_client) = tokio::io::split(client);
    let (from_server, mut to_server) = tokio::io::split(server);
    let up = async {
        if let Some(host) = unchecked_for {
            let mut first_bytes = Vec::new();
            opening::read(&mut from_client, &mut first_bytes)
                .await?
                .check_name(host)?;
            let _ = to_server.write_all(&first_bytes).await;
        }
        match copy(from_client, to_server, large_buffers).await {
            Err(Broken::Source) => Err(Stop::Abandoned),
            // A server that stopped reading may still have its answer on the way.
            _ => Ok(()),
        }
    };
    let down = async {
        copy(from_server, to_client, large_buffers)
            .await
            .map_err(|_| Stop::Abandoned)
    };
    tokio::try_join!(up, down)?;
    Ok(())
}

enum Broken {
    Source,
    Sink,
}

async fn copy(
    mut source: impl AsyncRead + Unpin,
    mut sink: impl AsyncWrite + Unpin,
    large_buffers: &Semaphore,
) -> Result<(), Broken> {
    let mut buffer = vec![0; SMALL_BUFFER];
    let mut borrowed = None;
    loop {
        let count = source.read(&mut buffer).await.map_err(|_| Broken::Source)?;
        if count == 0 {
            return sink.shutdown().await.map_err(|_| Broken::Sink);
        }
        sink.write_all(&buffer[..count])
            .await
            .map_err(|_| Broken::Sink)?;
        // TLS keeps what its connection has no room for, until it is told to send that.
        sink.flush().await.map_err(|_| Broken::Sink)?;
        let is_busy = count >= SMALL_BUFFER;
        if is_busy && borrowed.is_none() {
            if let Ok(permit) = large_buffers.try_acquire() {
                borrowed = Some(permit);
                buffer.resize(MAX_DATA, 0);
            }
        } else if !is_busy && borrowed.is_some() {
            borrowed = None;
            buffer.truncate(SMALL_BUFFER);
            buffer.shrink_to_fit();
        }
    }
}
