//! Carries a connection to a port of a sandbox: from the host's loopback, or from another sandbox.

use std::net::SocketAddrV4;
use std::sync::{Arc, OnceLock};

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncWrite};

use super::handle::Handle;
use super::services::Service;
use crate::wire::link::Stream;

const BUFFER: usize = 16 << 10;

/// The bytes are never read here. If nothing listens, the connection is closed.
pub async fn carry(client: &mut (impl AsyncRead + AsyncWrite + Unpin), to: &Handle, port: u16) {
    if let Ok(mut server) = to.dial(port).await {
        let _ = tokio::io::copy_bidirectional_with_sizes(client, &mut server, BUFFER, BUFFER).await;
    }
}

/// Leads to one port of a service, and nowhere else.
pub struct Relay {
    pub port: u16,
    /// Set once the service has started.
    pub to: OnceLock<Handle>,
}

impl Service for Relay {
    fn serve(self: Arc<Self>, _: SocketAddrV4, mut connection: Stream) -> BoxFuture<'static, ()> {
        async move {
            if let Some(service) = self.to.get() {
                carry(&mut connection, service, self.port).await;
            }
        }
        .boxed()
    }
}
