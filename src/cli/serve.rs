//! `agentnode sandbox serve`

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::time::Duration;

use super::{console, signals, startup};
use crate::error::{Error, Result};
use crate::policy::parse_timeout;
use crate::sandbox::Runner;
use crate::serve::{self, Settings};
use crate::state::variable;

#[derive(clap::Args)]
#[command(after_help = "\
Its key is in AGENTNODE_SERVE_KEY. It prints its URL once it is ready. A client's template names a policy that you \
have saved; `base` grants nothing unless you save one of that name.

Examples:
  agentnode sandbox serve
  agentnode sandbox serve --listen 0.0.0.0:443 --tls-cert chain.pem --tls-key key.pem --domain boxes.example.com")]
pub struct Options {
    /// Where to listen. Port 0 is any that is free
    #[arg(long, value_name = "[ADDRESS:]PORT", default_value = "127.0.0.1:49980")]
    listen: String,
    /// Speak HTTPS, with this certificate chain in PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Listen beyond loopback without TLS
    #[arg(long, conflicts_with = "tls_cert")]
    plain_http: bool,
    /// The server's name, beneath which its sandboxes' ports have theirs [default: localhost, with its port]
    #[arg(long, value_name = "NAME[:PORT]")]
    domain: Option<String>,
    /// Answer to this name too
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    allow_host: Vec<String>,
    /// Let pages of this origin call sandboxes' ports
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',')]
    allow_origin: Vec<String>,
    /// Offer only these templates [default: `base`, and every saved policy]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    template: Vec<String>,
    /// The most sandboxes at once
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = clap::value_parser!(u16).range(1..))]
    max_sandboxes: u16,
    /// The most requests a second: with the key, in each sandbox, and to each sandbox's ports
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..))]
    max_rate: u32,
    /// After SIGTERM, how long sandboxes may go on
    #[arg(long, value_name = "TIME", default_value = "20s")]
    drain: String,
}

pub async fn run(runner: &Runner, options: Options) -> Result<u8> {
    startup::raise_descriptor_limit(options.max_sandboxes.into());
    let drain = match options.drain.trim() {
        "0" | "0s" => Duration::ZERO,
        time => parse_timeout(time)?.map_or(Duration::MAX, Duration::from_millis),
    };
    let settings = Settings {
        listen: address(options.listen.trim())?,
        key: variable("AGENTNODE_SERVE_KEY").unwrap_or_default(),
        tls: options.tls_cert.zip(options.tls_key),
        allows_plain_http: options.plain_http,
        domain: options.domain,
        more_hosts: options.allow_host,
        origins: options.allow_origin,
        templates: options.template,
        max_sandboxes: options.max_sandboxes.into(),
        max_rate: options.max_rate,
        drain,
        tell: console::say_without_waiting,
    };
    serve::serve(runner, settings, signals::forward(), console::print).await?;
    Ok(0)
}

fn address(typed: &str) -> Result<SocketAddr> {
    if let Ok(port) = typed.trim_start_matches(':').parse() {
        return Ok((Ipv4Addr::LOCALHOST, port).into());
    }
    let found = typed.to_socket_addrs().ok().and_then(Iterator::min);
    found.ok_or_else(|| {
        Error::usage(
            format!("`{typed}` is not an address to listen on"),
            "write it as in `127.0.0.1:49980`, `[::1]:49980` or `49980`",
        )
    })
}
