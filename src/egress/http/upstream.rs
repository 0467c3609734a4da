//! The connection to the real server, kept from one request to the next.

use std::io;
use std::time::Duration;

use futures::StreamExt;
use hyper::body::Incoming;
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper::header::{self, HeaderValue};
use hyper::{Request, Response, Version};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_util::io::{ReaderStream, StreamReader};

use super::{Body, Exchange, MAX_HEAD};
use crate::egress::Stop;
use crate::egress::route::Route;
use crate::net::dial::Proxy;
use crate::net::tls;
use crate::policy::network::{HTTP, HTTPS};

const HANDSHAKE_WITHIN: Duration = Duration::from_secs(30);

pub struct Upstream {
    dialled: Option<TcpStream>,
    open: Option<Open>,
}

struct Open {
    sender: SendRequest<Body>,
    /// Set if the other end is a proxy. Many take plain HTTP only as requests, and not in a tunnel.
    proxy: Option<Proxy>,
}

impl Upstream {
    pub fn new(dialled: Option<TcpStream>) -> Self {
        Self {
            dialled,
            open: None,
        }
    }

    pub async fn send(
        &mut self,
        exchange: &Exchange<'_>,
        mut request: Request<Body>,
    ) -> Result<Response<Incoming>, Stop> {
        if let Some(mut open) = self.open.take()
            && open.sender.ready().await.is_ok()
        {
            match self.open.insert(open).send(exchange, request).await {
                Ok(response) => return Ok(response),
                // The server closed an idle connection, and saw nothing of this request.
                Err((_, Some(unsent))) => request = *unsent,
                Err((error, None)) => return Err(Stop::Unreachable(error)),
            }
        }
        let open = self.connect(exchange).await?;
        self.open
            .insert(open)
            .send(exchange, request)
            .await
            .map_err(|(error, _)| Stop::Unreachable(error))
    }

    async fn connect(&mut self, exchange: &Exchange<'_>) -> Result<Open, Stop> {
        let (egress, permit) = (exchange.egress, &exchange.permit);
        let (server, proxy) = match self.dialled.take() {
            Some(server) => (server, None),
            None => {
                let (route, plain) = (
                    egress.route(permit).await?,
                    !exchange.tls && permit.port() == HTTP,
                );
                let server = egress.follow(permit, &route, plain).await?;
                (
                    server,
                    if let (Route::Proxied(proxy), true) = (route, plain) {
                        Some(proxy)
                    } else {
                        None
                    },
                )
            }
        };
        let handshakes = async {
            if !exchange.tls {
                return speak_http(server).await;
            }
            let name = permit
                .host()
                .to_string()
                .try_into()
                .map_err(io::Error::other)?;
            let (reader, writer) = tokio::io::split(
                TlsConnector::from(tls::client_config())
                    .connect(name, server)
                    .await?,
            );
            // Many servers close without TLS's goodbye. A reply with a length or chunks still shows a cut.
            let is_bare_close = |read: &io::Result<_>| {
                read.as_ref()
                    .is_err_and(|error| error.kind() == io::ErrorKind::UnexpectedEof)
            };
            let chunks = ReaderStream::with_capacity(reader, 16 << 10)
                .take_while(move |read| std::future::ready(!is_bare_close(read)));
            speak_http(tokio::io::join(StreamReader::new(chunks), writer)).await
        };
        let sender = tokio::time::timeout(HANDSHAKE_WITHIN, handshakes)
            .await
            .unwrap_or_else(|late| Err(late.into()));
        Ok(Open {
            sender: sender.map_err(Stop::Unreachable)?,
            proxy,
        })
    }
}

async fn speak_http(
    server: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> io::Result<SendRequest<Body>> {
    let handshake = Builder::new()
        .preserve_header_case(true)
        .max_buf_size(MAX_HEAD)
        .handshake(TokioIo::new(server))
        .await;
    let (sender, connection) = handshake.map_err(io::Error::other)?;
    // It ends when the sender and the reply under way are dropped.
    tokio::spawn(connection.with_upgrades());
    Ok(sender)
}

impl Open {
    async fn send(
        &mut self,
        exchange: &Exchange<'_>,
        mut request: Request<Body>,
    ) -> Result<Response<Incoming>, (io::Error, Option<Box<Request<Body>>>)> {
        let (host, port) = (exchange.permit.host(), exchange.permit.port());
        let authority = if port == if exchange.tls { HTTPS } else { HTTP } {
            host.to_string()
        } else {
            format!("{host}:{port}")
        };
        let origin = self
            .proxy
            .as_ref()
            .map_or(String::new(), |_| format!("http://{authority}"));
        let target = format!(
            "{origin}{}",
            request
                .uri()
                .path_and_query()
                .map_or("/", |target| target.as_str())
        );
        let invalid = || (io::Error::other("the request's target is not valid"), None);
        *request.uri_mut() = target.parse().map_err(|_| invalid())?;
        *request.version_mut() = Version::HTTP_11;
        let headers = request.headers_mut();
        headers.insert(
            header::HOST,
            HeaderValue::from_str(&authority).map_err(|_| invalid())?,
        );
        headers.remove(header::PROXY_AUTHORIZATION);
        headers.extend(
            self.proxy
                .as_ref()
                .and_then(|proxy| proxy.login.clone())
                .map(|login| (header::PROXY_AUTHORIZATION, login)),
        );
        self.sender
            .try_send_request(request)
            .await
            .map_err(|mut failure| {
                let unsent = failure.take_message().map(Box::new);
                (io::Error::other(failure.into_error()), unsent)
            })
    }
}
