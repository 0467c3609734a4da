//! Outgoing TCP: name look-ups, and the company proxy.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use hyper::header::HeaderValue;
use hyper_util::client::proxy::matcher::Matcher;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;

use super::CONNECT_TIMEOUT;
use crate::policy::network::{HTTP, Host};

/// How long one address has before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(250);
const MAX_ADDRESSES: usize = 16;
const MAX_PROXY_REPLY: usize = 16 << 10;

/// Each look-up holds a thread.
static LOOKUPS: Semaphore = Semaphore::const_new(16);

/// Resolves exactly this name. The final dot keeps search domains off, but hides `/etc/hosts` too.
pub async fn look_up(host: &Host) -> io::Result<Vec<IpAddr>> {
    let _slot = LOOKUPS.acquire().await;
    let listed = in_hosts_file(
        &tokio::fs::read_to_string("/etc/hosts")
            .await
            .unwrap_or_default(),
        host,
    );
    if !listed.is_empty() {
        return Ok(listed);
    }
    let found = tokio::net::lookup_host((format!("{host}."), 0))
        .await
        .map_err(|_| io::Error::other("the name doesn't resolve"))?;
    Ok(found.map(|address| address.ip()).collect())
}

fn in_hosts_file(table: &str, host: &Host) -> Vec<IpAddr> {
    let entries = table.lines().filter_map(|line| {
        let mut words = line.split('#').next()?.split_whitespace();
        let address = words.next()?.parse().ok()?;
        words
            .any(|name| name.eq_ignore_ascii_case(host.as_str()))
            .then_some(address)
    });
    entries.collect()
}

/// Connects to the first of these addresses that answers. No name is looked up again.
pub async fn connect(addresses: &[IpAddr], port: u16) -> io::Result<TcpStream> {
    tokio::time::timeout(CONNECT_TIMEOUT, first_to_answer(addresses, port)).await?
}

async fn first_to_answer(addresses: &[IpAddr], port: u16) -> io::Result<TcpStream> {
    let mut waiting = addresses.iter().take(MAX_ADDRESSES);
    let mut attempts = FuturesUnordered::new();
    let mut failure = io::Error::other("the name has no address");
    loop {
        if let Some(address) = waiting.next() {
            attempts.push(open(SocketAddr::new(*address, port)));
        }
        match tokio::time::timeout(HEAD_START, attempts.next()).await {
            Ok(Some(Ok(stream))) => {
                stream.set_nodelay(true)?;
                return Ok(stream);
            }
            Ok(Some(Err(error))) => failure = error,
            Ok(None) => return Err(failure),
            Err(_) => {}
        }
    }
}

#[expect(
    clippy::disallowed_methods,
    reason = "the one place that dials: an address that was checked, or the user's own proxy"
)]
async fn open(address: impl tokio::net::ToSocketAddrs) -> io::Result<TcpStream> {
    TcpStream::connect(address).await
}

/// The host's `HTTPS_PROXY`, `HTTP_PROXY`, `ALL_PROXY` and `NO_PROXY`.
pub struct Proxies(Matcher);

pub struct Proxy {
    uri: hyper::Uri,
    pub login: Option<HeaderValue>,
}

impl Proxies {
    pub fn from_environment() -> Self {
        Self(Matcher::from_env())
    }

    pub fn for_host(&self, host: &Host, port: u16) -> Option<Proxy> {
        let scheme = if port == HTTP { "http" } else { "https" };
        let found = self
            .0
            .intercept(&format!("{scheme}://{host}:{port}").parse().ok()?)?;
        Some(Proxy {
            uri: found.uri().clone(),
            login: found.basic_auth().cloned(),
        })
    }
}

impl Proxy {
    pub async fn connect(&self) -> io::Result<TcpStream> {
        if self.uri.scheme_str() != Some("http") {
            return Err(io::Error::other(
                "the company proxy's URL must start with http://",
            ));
        }
        let address = (
            self.uri.host().unwrap_or_default().trim_matches(['[', ']']),
            self.uri.port_u16().unwrap_or(HTTP),
        );
        let stream = tokio::time::timeout(CONNECT_TIMEOUT, open(address)).await?;
        let stream =
            stream.map_err(|error| io::Error::other(format!("the company proxy: {error}")))?;
        stream.set_nodelay(true)?;
        Ok(stream)
    }

    pub async fn tunnel(&self, host: &Host, port: u16) -> io::Result<TcpStream> {
        let mut stream = self.connect().await?;
        let login = self.login.as_ref().and_then(|login| login.to_str().ok());
        let login = login.map_or(String::new(), |login| {
            format!("Proxy-Authorization: {login}\r\n")
        });
        stream
            .write_all(
                format!("CONNECT {host}:{port} HTTP/1.1\r\nHost: {host}:{port}\r\n{login}\r\n")
                    .as_bytes(),
            )
            .await?;
        // A byte at a time: what follows the reply belongs to a server that speaks first.
        let mut reply = Vec::new();
        while !reply.ends_with(b"\r\n\r\n") && reply.len() < MAX_PROXY_REPLY {
            reply.push(tokio::time::timeout(CONNECT_TIMEOUT, stream.read_u8()).await??);
        }
        let reply = String::from_utf8_lossy(&reply);
        let status = reply.split(' ').nth(1).unwrap_or_default();
        match status.parse::<u16>().unwrap_or_default() {
            200..300 => Ok(stream),
            status => Err(io::Error::other(format!(
                "the company proxy answered {status}"
            ))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hosts_file_is_read_by_whole_names() {
        let table = "10.0.0.1 other DB.test # a.test\n# 10.0.0.2 db.test\n::1\tdb.test\n10.0.0.3 xdb.test\n";
        let found = in_hosts_file(table, &Host::parse("db.test").unwrap());
        assert_eq!(
            found,
            ["10.0.0.1", "::1"].map(|address| address.parse::<IpAddr>().unwrap())
        );
    }
}
