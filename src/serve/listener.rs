//! The server's socket, and its connections.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use hyper_util::rt::{TokioIo, TokioTimer};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;

use super::{Server, Settings, routes};
use crate::error::{Code, Context, Error, Result};
use crate::state::files;

const BACKLOG: u32 = 1024;
/// For each sandbox that the server may have. Further ones wait in the backlog.
const CONNECTIONS_PER_SANDBOX: usize = 16;
const FEWEST_CONNECTIONS: usize = 1024;
const MAX_HEAD: usize = 128 << 10;
const HANDSHAKE_WITHIN: Duration = Duration::from_secs(10);
/// Longer than the SDK keeps an idle connection, so that it is the SDK that closes it.
const IDLE_CONNECTION: Duration = Duration::from_secs(330);
const AFTER_A_FAILED_ACCEPT: Duration = Duration::from_millis(50);

pub struct Listener {
    pub address: SocketAddr,
    socket: TcpListener,
    tls: Option<TlsAcceptor>,
}

impl Listener {
    pub fn bind(settings: &Settings) -> Result<Self> {
        let asked = settings.listen;
        let tls = match &settings.tls {
            Some((chain, key)) => Some(acceptor(chain, key)?),
            None if asked.ip().is_loopback() || settings.allows_plain_http => None,
            None => {
                return Err(Error::usage(
                    format!("on {asked}, the key would cross the network as plain text"),
                    "give `--tls-cert` and `--tls-key`; or `--plain-http`, if a proxy of yours has the TLS",
                ));
            }
        };
        let listen = || {
            let socket = match asked {
                SocketAddr::V4(_) => TcpSocket::new_v4()?,
                SocketAddr::V6(_) => TcpSocket::new_v6()?,
            };
            socket.set_reuseaddr(true)?;
            socket.bind(asked)?;
            Ok::<_, std::io::Error>((socket.local_addr()?, socket.listen(BACKLOG)?))
        };
        let (address, socket) = listen()
            .context(Code::PortUnavailable, || {
                format!("cannot listen on {asked}")
            })
            .map_err(|error| error.fix("choose another `--listen`; port 0 is any that is free"))?;
        Ok(Self {
            address,
            socket,
            tls,
        })
    }

    pub fn url(&self) -> String {
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        format!("{scheme}://{}", self.address)
    }

    /// It never returns.
    pub async fn accept_for<T>(&self, server: &Arc<Server>) -> T {
        let most = CONNECTIONS_PER_SANDBOX * server.settings.max_sandboxes;
        let places = Arc::new(Semaphore::new(most.max(FEWEST_CONNECTIONS)));
        loop {
            let place = Arc::clone(&places).acquire_owned().await;
            let Ok((connection, _)) = self.socket.accept().await else {
                tokio::time::sleep(AFTER_A_FAILED_ACCEPT).await;
                continue;
            };
            let _ = connection.set_nodelay(true);
            let (server, tls) = (Arc::clone(server), self.tls.clone());
            tokio::spawn(async move {
                let _place = place;
                let Some(tls) = tls else {
                    return converse(server, connection).await;
                };
                if let Ok(Ok(connection)) =
                    tokio::time::timeout(HANDSHAKE_WITHIN, tls.accept(connection)).await
                {
                    converse(server, connection).await;
                }
            });
        }
    }
}

async fn converse(
    server: Arc<Server>,
    connection: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) {
    let service = hyper::service::service_fn(move |request| {
        let server = Arc::clone(&server);
        Box::pin(async move { Ok::<_, Infallible>(routes::answer(&server, request).await) })
    });
    let served = hyper::server::conn::http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_CONNECTION)
        .max_buf_size(MAX_HEAD)
        .serve_connection(TokioIo::new(connection), service)
        .with_upgrades();
    if let Err(error) = served.await {
        tracing::debug!(%error, "a client's connection ended early");
    }
}

fn acceptor(chain: &Path, key: &Path) -> Result<TlsAcceptor> {
    let unusable = |path: &Path, cause: &str| {
        Error::usage(
            format!("`{}` can't be used for TLS: {cause}", path.display()),
            "give `--tls-cert` a certificate chain in PEM, and `--tls-key` its key, with no passphrase",
        )
    };
    let read =
        |path| files::read_text(path)?.ok_or_else(|| unusable(path, "there is no such file"));
    let certificates: Vec<_> = CertificateDer::pem_slice_iter(read(chain)?.as_bytes())
        .collect::<Result<_, _>>()
        .map_err(|_| unusable(chain, "its PEM is damaged"))?;
    if certificates.is_empty() {
        return Err(unusable(chain, "it has no certificate"));
    }
    let private = PrivateKeyDer::from_pem_slice(read(key)?.as_bytes())
        .map_err(|_| unusable(key, "it has no private key"))?;
    let mut config = ServerConfig::builder_with_provider(crate::net::tls::provider().into())
        .with_safe_default_protocol_versions()
        .and_then(|builder| {
            builder
                .with_no_client_auth()
                .with_single_cert(certificates, private)
        })
        .map_err(|cause| unusable(key, &cause.to_string()))?;
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(Arc::new(config).into())
}
