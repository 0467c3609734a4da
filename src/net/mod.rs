//! What everything that goes out from the host shares: dialling, TLS, and the masking of secrets.
//!
//! It decides nothing, and trusts its callers to have checked where they connect. It trusts the
//! host's CAs and proxy settings. Start reading at `dial.rs`.

pub mod dial;
pub mod mask;
pub mod tls;

use std::time::Duration;

use crate::error::{Code, Context, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// A client that follows no redirect, since a key in a header would follow too, and that has no
/// total time-out, since a model may think for many minutes.
pub fn http_client(base: &url::Url) -> Result<reqwest::Client> {
    client(base, is_loopback(base))
}

/// For a cloud's token service. One that speaks plain HTTP is this machine's own, so no proxy may
/// see what it answers.
#[cfg(feature = "clouds")]
pub fn login_client(url: &url::Url) -> Result<reqwest::Client> {
    client(url, is_loopback(url) || url.scheme() == "http")
}

fn client(base: &url::Url, is_direct: bool) -> Result<reqwest::Client> {
    let _ = tls::provider().install_default();
    let mut builder = reqwest::Client::builder()
        .redirect(reqwest::redirect::Policy::none())
        .retry(reqwest::retry::never())
        .connect_timeout(CONNECT_TIMEOUT)
        .tcp_keepalive(Duration::from_secs(30));
    if is_direct {
        builder = builder.no_proxy();
    }
    if base.scheme() == "http" {
        // Loading the system's certificates is slow, and fails where there are none.
        builder = builder.tls_certs_only([]);
    }
    builder
        .build()
        .context(Code::ConfigInvalid, || "cannot set up TLS")
        .map_err(|error| {
            error.fix(
                "install your system's CA certificates, or point SSL_CERT_FILE at a PEM bundle",
            )
        })
}

/// The error says what is wrong with the URL, and never quotes it: it may hold a token.
pub fn credentials_may_go_to(url: &str) -> Result<url::Url, String> {
    let url = url::Url::parse(url).map_err(|cause| format!("is not a URL: {cause}"))?;
    match url.scheme() {
        _ if !url.username().is_empty() || url.password().is_some() => {
            Err("holds a user name or password".into())
        }
        "https" => Ok(url),
        "http" if is_loopback(&url) => Ok(url),
        "http" => Err("would send the key unencrypted: plain HTTP goes only to loopback".into()),
        _ => Err("does not start with https://".into()),
    }
}

pub fn is_loopback(url: &url::Url) -> bool {
    match url.host() {
        Some(url::Host::Domain(name)) => name == "localhost",
        Some(url::Host::Ipv4(address)) => address.is_loopback(),
        Some(url::Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    }
}
