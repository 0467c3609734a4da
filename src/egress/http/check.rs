//! What refuses an HTTP request, and the headers that never pass.

use hyper::Method;
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::http::request::Parts;
use hyper::http::uri::Authority;

use super::{Exchange, Protocol};
use crate::policy::network::{Denial, Host, PushLimits, Request};

impl Exchange {
    /// Returns the limits that a git push must still be held to.
    pub(super) fn check_request(
        &self,
        head: &Parts,
        wants_websocket: bool,
    ) -> Result<PushLimits, Denial> {
        // On a shared address, another name would reach another tenant.
        for named in head.headers.get_all(header::HOST) {
            match Authority::try_from(named.as_bytes()) {
                Ok(authority) if self.is_permitted(&authority) => {}
                _ => return Err(Denial::NameMismatch),
            }
        }
        if let Some(authority) = head.uri.authority()
            && !self.is_permitted(authority)
        {
            return Err(Denial::NameMismatch);
        }

        // After these, what is sent is no longer requests that could be checked or masked.
        if head.method == Method::CONNECT {
            return Err(Denial::NotHttp);
        }
        let network = self.egress.network();
        let is_watched = self.has_tls() || network.has_rules(&self.permit);
        if is_watched && head.method == Method::TRACE {
            return Err(Denial::NotHttp);
        }
        if is_watched && wants_websocket && head.method != Method::GET {
            return Err(Denial::NotHttp);
        }
        // HTTP/2 takes any text as a path, and a server of HTTP/1 could read a host from it.
        if self.protocol == Protocol::Http2 && !head.uri.path().starts_with('/') {
            return Err(Denial::NotHttp);
        }

        let query = head.uri.query().unwrap_or_default();
        let mut request = Request::new(head.method.as_str(), head.uri.path(), query);
        request.opens_websocket = wants_websocket;
        network.request(&self.permit, &request)
    }

    fn is_permitted(&self, authority: &Authority) -> bool {
        let permitted = self.permit.host();
        let on_loopback =
            permitted.is_localhost() && ["127.0.0.1", "[::1]"].contains(&authority.host());
        let is_same_host =
            on_loopback || Host::parse(authority.host()).is_ok_and(|host| host == *permitted);
        let is_same_port = authority
            .port_u16()
            .is_none_or(|port| port == self.permit.port());
        is_same_host && is_same_port && !authority.as_str().contains('@')
    }
}

const HOP_HEADERS: [&str; 9] = [
    "keep-alive",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "expect",
    "http2-settings",
    "alt-svc",
];
/// With these a server would act on another method, path or host than the one that was checked.
const OVERRIDES: [&str; 8] = [
    "x-http-method-override",
    "x-http-method",
    "x-method-override",
    "x-original-url",
    "x-rewrite-url",
    "x-forwarded-host",
    "x-host",
    "forwarded",
];

/// Each side's framing is made anew, so that the two can't disagree on where a message ends.
pub fn strip_hop_headers(headers: &mut HeaderMap, upgrading: bool) {
    if headers.contains_key(header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
    for name in HOP_HEADERS.into_iter().chain(OVERRIDES) {
        headers.remove(name);
    }
    if upgrading {
        // A second protocol, offered beside it, would not be checked.
        headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
    } else {
        headers.remove(header::CONNECTION);
        headers.remove(header::UPGRADE);
    }
}
