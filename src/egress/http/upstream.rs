//! The connections to the real server, kept from one request to the next.

use std::io;
use std::time::Duration;

use futures::{FutureExt, StreamExt};
use hyper::body::Incoming;
use hyper::client::conn::{TrySendError, http1, http2};
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::{Request, Response, Version};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::{Mutex, MutexGuard};
use tokio_rustls::TlsConnector;
use tokio_util::io::{ReaderStream, StreamReader};

use super::{Body, Exchange, HTTP2_STREAM_WINDOW, HTTP2_WINDOW, MAX_HEAD, Protocol};
use crate::egress::route::Route;
use crate::egress::{Stop, lock};
use crate::net::dial::Proxy;
use crate::net::tls;
use crate::policy::network::{HTTP, HTTPS, Host};

const HANDSHAKE_WITHIN: Duration = Duration::from_secs(30);
/// A program's HTTP/2 sends requests side by side. A server that lacks it needs a connection for each.
const CONNECTIONS_FOR_HTTP2: usize = 16;

pub struct Upstream {
    dialled: std::sync::Mutex<Option<TcpStream>>,
    /// Each may hold a connection.
    lanes: Vec<Mutex<Option<Open>>>,
}

struct Open {
    sender: Sender,
    /// Set if the other end is a proxy. Many take plain HTTP only as requests, and not in a tunnel.
    proxy: Option<Proxy>,
}

enum Sender {
    Http1(http1::SendRequest<Body>),
    Http2(http2::SendRequest<Body>),
}

type Lane<'a> = MutexGuard<'a, Option<Open>>;

/// Why a request failed, and the request itself if the server saw nothing of it.
type Failure = (io::Error, Option<Box<Request<Body>>>);

impl Upstream {
    pub fn new(dialled: Option<TcpStream>, protocol: Protocol) -> Self {
        let lanes = match protocol {
            Protocol::Http2 => CONNECTIONS_FOR_HTTP2,
            _ => 1,
        };
        Self {
            dialled: dialled.into(),
            lanes: (0..lanes).map(|_| Mutex::new(None)).collect(),
        }
    }

    pub async fn send(
        &self,
        exchange: &Exchange,
        mut request: Request<Body>,
    ) -> Result<Response<Incoming>, Stop> {
        loop {
            let mut lane = self.free_lane().await;
            let was_open = lane.is_some();
            let open = match lane.take() {
                Some(open) => open,
                None => self.connect(exchange).await?,
            };
            match send_on(lane, open, exchange, request).await {
                Ok(response) => return Ok(response),
                // The server closed an idle connection.
                Err((_, Some(unsent))) if was_open => request = *unsent,
                Err((error, _)) => return Err(Stop::Unreachable(error)),
            }
        }
    }

    /// The first that is empty, or whose connection can take a request.
    async fn free_lane(&self) -> Lane<'_> {
        let waits = self.lanes.iter().map(|lane| {
            async {
                let mut lane = lane.lock().await;
                if let Some(open) = &mut *lane
                    && open.sender.ready().await.is_err()
                {
                    *lane = None;
                }
                lane
            }
            .boxed()
        });
        futures::future::select_all(waits).await.0
    }

    async fn connect(&self, exchange: &Exchange) -> Result<Open, Stop> {
        let permit = &exchange.permit;
        let mut proxy = None;
        let dialled = lock(&self.dialled).take();
        let server = match dialled {
            Some(server) => server,
            None => {
                let route = exchange.egress.route(permit).await?;
                let is_plain = !exchange.has_tls() && permit.port() == HTTP;
                let server = exchange.egress.follow(permit, &route, is_plain).await?;
                if is_plain && let Route::Proxied(through) = route {
                    proxy = Some(through);
                }
                server
            }
        };
        let handshakes = async {
            if exchange.has_tls() {
                speak_tls(permit.host(), server, exchange.protocol).await
            } else {
                speak_http1(server, exchange.protocol).await
            }
        };
        match tokio::time::timeout(HANDSHAKE_WITHIN, handshakes).await {
            Ok(Ok(sender)) => Ok(Open { sender, proxy }),
            Ok(Err(error)) => Err(Stop::Unreachable(error)),
            Err(late) => Err(Stop::Unreachable(late.into())),
        }
    }
}

/// The server must prove that it is `host`, with a certificate that this machine trusts. It is
/// offered HTTP/2 only if the program speaks that.
async fn speak_tls(host: &Host, server: TcpStream, protocol: Protocol) -> io::Result<Sender> {
    let name = host.to_string().try_into().map_err(io::Error::other)?;
    let config = match protocol {
        Protocol::Http2 => tls::http2_client_config(),
        _ => tls::client_config(),
    };
    let verified = TlsConnector::from(config).connect(name, server).await?;
    if verified.get_ref().1.alpn_protocol() == Some(tls::HTTP2) {
        return speak_http2(verified).await;
    }
    let (reader, writer) = tokio::io::split(verified);
    let chunks = ReaderStream::with_capacity(reader, 16 << 10)
        .take_while(|read| std::future::ready(!is_bare_close(read)));
    speak_http1(tokio::io::join(StreamReader::new(chunks), writer), protocol).await
}

/// Many servers close without TLS's goodbye. A reply with a length or chunks still shows a cut.
fn is_bare_close(read: &io::Result<bytes::Bytes>) -> bool {
    matches!(read, Err(error) if error.kind() == io::ErrorKind::UnexpectedEof)
}

async fn speak_http1(
    server: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    protocol: Protocol,
) -> io::Result<Sender> {
    let handshake = http1::Builder::new()
        .preserve_header_case(true)
        // HTTP/2 has no letter case, and some old servers know only the usual one.
        .title_case_headers(protocol == Protocol::Http2)
        .max_buf_size(MAX_HEAD)
        .handshake(TokioIo::new(server))
        .await;
    let (sender, connection) = handshake.map_err(io::Error::other)?;
    // It ends when the sender and the reply under way are dropped.
    tokio::spawn(connection.with_upgrades());
    Ok(Sender::Http1(sender))
}

async fn speak_http2(
    server: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> io::Result<Sender> {
    let handshake = http2::Builder::new(TokioExecutor::new())
        .max_header_list_size(MAX_HEAD as u32)
        // A real server is far away, so a window as small as the program's would slow a download.
        .initial_connection_window_size(4 * HTTP2_WINDOW)
        .initial_stream_window_size(4 * HTTP2_STREAM_WINDOW)
        .max_send_buf_size(MAX_HEAD)
        .handshake(TokioIo::new(server))
        .await;
    let (sender, connection) = handshake.map_err(io::Error::other)?;
    tokio::spawn(connection);
    Ok(Sender::Http2(sender))
}

impl Sender {
    async fn ready(&mut self) -> hyper::Result<()> {
        match self {
            Self::Http1(sender) => sender.ready().await,
            Self::Http2(sender) => sender.ready().await,
        }
    }
}

/// Puts the connection back into its lane, and frees that, before it waits for the reply.
async fn send_on(
    mut lane: Lane<'_>,
    mut open: Open,
    exchange: &Exchange,
    mut request: Request<Body>,
) -> Result<Response<Incoming>, Failure> {
    if open.address(exchange, &mut request).is_none() {
        return Err((io::Error::other("the request's target is not valid"), None));
    }
    let replying = match &mut open.sender {
        Sender::Http1(sender) => sender.try_send_request(request).left_future(),
        Sender::Http2(sender) => sender.try_send_request(request).right_future(),
    };
    *lane = Some(open);
    drop(lane);
    replying.await.map_err(|mut failure: TrySendError<_>| {
        let unsent = failure.take_message().map(Box::new);
        (io::Error::other(failure.into_error()), unsent)
    })
}

impl Open {
    /// Names the host that was checked, in the way that this connection's HTTP has.
    fn address(&self, exchange: &Exchange, request: &mut Request<Body>) -> Option<()> {
        let host = exchange.permit.host();
        let port = exchange.permit.port();
        let default_port = if exchange.has_tls() { HTTPS } else { HTTP };
        let authority = if port == default_port {
            host.to_string()
        } else {
            format!("{host}:{port}")
        };
        let path = request
            .uri()
            .path_and_query()
            .map_or("/", |target| target.as_str());
        let (target, version) = match (&self.sender, &self.proxy) {
            (Sender::Http2(_), _) => (format!("https://{authority}{path}"), Version::HTTP_2),
            (_, Some(_)) => (format!("http://{authority}{path}"), Version::HTTP_11),
            (_, None) => (path.to_owned(), Version::HTTP_11),
        };
        *request.uri_mut() = target.parse().ok()?;
        *request.version_mut() = version;
        let headers = request.headers_mut();
        headers.remove(header::PROXY_AUTHORIZATION);
        if version == Version::HTTP_2 {
            headers.remove(header::HOST);
            headers.remove(header::TRANSFER_ENCODING);
            // gRPC's servers want to be told that trailers get through.
            headers.insert(header::TE, HeaderValue::from_static("trailers"));
            return Some(());
        }
        headers.insert(header::HOST, HeaderValue::from_str(&authority).ok()?);
        if exchange.protocol == Protocol::Http2 {
            join_cookies(headers);
        }
        if let Some(proxy) = &self.proxy
            && let Some(login) = &proxy.login
        {
            headers.insert(header::PROXY_AUTHORIZATION, login.clone());
        }
        Some(())
    }
}

/// HTTP/2 gives each cookie a header, and HTTP/1 takes only one.
fn join_cookies(headers: &mut HeaderMap) {
    let cookies = Vec::from_iter(
        headers
            .get_all(header::COOKIE)
            .iter()
            .map(HeaderValue::as_bytes),
    );
    if cookies.len() > 1
        && let Ok(joined) = HeaderValue::from_bytes(&cookies.join(&b"; "[..]))
    {
        headers.insert(header::COOKIE, joined);
    }
}
