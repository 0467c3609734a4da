//! Fetches over HTTPS, within a size and a time.

use std::io::Write;
use std::time::Duration;

use hyper::StatusCode;
use hyper::header::{ACCEPT_ENCODING, HeaderMap, HeaderValue, LOCATION};
use url::Url;

use crate::error::{Code, Context, Error, Result, causes};
use crate::{net, text};

const WITHIN: Duration = Duration::from_secs(120);
const MAX_REDIRECTS: usize = 5;

/// Without what may be a token.
pub fn shown(url: &Url) -> String {
    format!("{}{}", url.origin().ascii_serialization(), url.path())
}

/// Writes the body to `out`. `headers` go to the first server alone.
pub async fn get(
    start: &Url,
    headers: HeaderMap,
    limit: u64,
    out: &mut impl Write,
) -> Result<(StatusCode, HeaderMap)> {
    fetch(start, headers, None, limit, out).await
}

/// As `get`. What is `posted` goes to the first server alone too.
pub async fn fetch(
    start: &Url,
    mut headers: HeaderMap,
    mut posted: Option<String>,
    limit: u64,
    out: &mut impl Write,
) -> Result<(StatusCode, HeaderMap)> {
    let failed = |cause: String| {
        Error::new(
            Code::DownloadFailed,
            format!("cannot fetch {}: {cause}", shown(start)),
        )
        .fix("check the address and the network, and try again")
    };
    let cut = |error: reqwest::Error| failed(causes(&error.without_url()));
    let mut url = start.clone();
    for _ in 0..=MAX_REDIRECTS {
        // A server elsewhere must not send us to this machine's own ports.
        let is_local = net::is_loopback(&url);
        if !(url.scheme() == "https" || (url.scheme() == "http" && is_local))
            || (is_local && !net::is_loopback(start))
        {
            return Err(failed(format!("{} is not an HTTPS address", shown(&url)))
                .fix("use HTTPS; plain HTTP goes only to loopback"));
        }
        // The hash is of the archive as it is stored.
        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        let client = net::http_client(&url)?;
        let request = match posted.take() {
            Some(body) => client.post(url.clone()).body(body),
            None => client.get(url.clone()),
        };
        let request = request.headers(std::mem::take(&mut headers));
        let mut reply = request.timeout(WITHIN).send().await.map_err(cut)?;
        if reply.status().is_redirection()
            && let Some(next) = reply.headers().get(LOCATION)
        {
            url = next
                .to_str()
                .ok()
                .and_then(|next| url.join(next).ok())
                .ok_or_else(|| failed("it redirects to no address".into()))?;
            continue;
        }
        let mut size = 0;
        while let Some(chunk) = reply.chunk().await.map_err(cut)? {
            size += chunk.len() as u64;
            if size.max(reply.content_length().unwrap_or(0)) > limit {
                return Err(failed(format!("it is larger than {}", text::size(limit))));
            }
            out.write_all(&chunk)
                .context(Code::StateFailed, || "cannot store the download")?;
        }
        return Ok((reply.status(), reply.headers().clone()));
    }
    Err(failed("it redirects too often".into()))
}

pub fn check_found(url: &Url, status: StatusCode) -> Result<()> {
    if status.is_success() {
        return Ok(());
    }
    Err(Error::new(
        Code::DownloadFailed,
        format!("{} answered {status}", shown(url)),
    )
    .fix("check the address"))
}
