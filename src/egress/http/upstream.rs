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
use crate::policy::network::{HTTP, HTTPS, Host};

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
        let permit = &exchange.permit;
        let mut proxy = None;
        let server = match self.dialled.take() {
            Some(server) => server,
            None => {
                let route = exchange.egress.route(permit).await?;
                let is_plain = !exchange.tls && permit.port() == HTTP;
                let server = exchange.egress.follow(permit, &route, is_plain).await?;
                if is_plain && let Route::Proxied(through) = route {
                    proxy = Some(through);
                }
                server
            }
        };
        let handshakes = async {
            if exchange.tls {
                speak_https(permit.host(), server).await
            } else {
                speak_http(server).await
            }
        };
        match tokio::time::timeout(HANDSHAKE_WITHIN, handshakes).await {
            Ok(Ok(sender)) => Ok(Open { sender, proxy }),
            Ok(Err(error)) => Err(Stop::Unreachable(error)),
            Err(late) => Err(Stop::Unreachable(late.into())),
        }
    }
}

/// The server must prove that it is `host`, with a certificate that this machine trusts.
async fn speak_https(host: &Host, server: TcpStream) -> io::Result<SendRequest<Body>> {
    let name = host.to_string().try_into().map_err(io::Error::other)?;
    let verified = TlsConnector::from(tls::client_config())
        .connect(name, server)
        .await?;
    let (reader, writer) = tokio::io::split(verified);
    let chunks = ReaderStream::with_capacity(reader, 16 << 10)
        .take_while(|read| std::future::ready(!is_bare_close(read)));
    speak_http(tokio::io::join(StreamReader::new(chunks), writer)).await
}

/// Many servers close without TLS's goodbye. A reply with a length or chunks still shows a cut.
fn is_bare_close(read: &io::Result<bytes::Bytes>) -> bool {
    matches!(read, Err(error) if error.kind() == io::ErrorKind::UnexpectedEof)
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
        let host = exchange.permit.host();
        let port = exchange.permit.port();
        let default_port = if exchange.tls { HTTPS } else { HTTP };
        let authority = if port == default_port {
            host.to_string()
        } else {
            format!("{host}:{port}")
        };
        let path = request
            .uri()
            .path_and_query()
            .map_or("/", |target| target.as_str());
        let target = match self.proxy {
            Some(_) => format!("http://{authority}{path}"),
            None => path.to_owned(),
        };
        let invalid = || (io::Error::other("the request's target is not valid"), None);
        *request.uri_mut() = target.parse().map_err(|_| invalid())?;
        *request.version_mut() = Version::HTTP_11;
        let headers = request.headers_mut();
        headers.insert(
            header::HOST,
            HeaderValue::from_str(&authority).map_err(|_| invalid())?,
        );
        headers.remove(header::PROXY_AUTHORIZATION);
        if let Some(proxy) = &self.proxy
            && let Some(login) = &proxy.login
        {
            headers.insert(header::PROXY_AUTHORIZATION, login.clone());
        }
        self.sender
            .try_send_request(request)
            .await
            .map_err(|mut failure| {
                let unsent = failure.take_message().map(Box::new);
                (io::Error::other(failure.into_error()), unsent)
            })
    }
}
