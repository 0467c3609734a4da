//! Reaches an engine over TLS or ssh. Neither ever falls back to plain text.

use std::io;
use std::path::Path;
use std::process::Stdio;
use std::sync::{Arc, Mutex, PoisonError};

use bollard::{API_DEFAULT_VERSION, BollardRequest};
use hyper::body::{Body, Incoming};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::{HOST, HeaderValue};
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::net::TcpStream;
use tokio::process::Command;
use url::Url;

use super::Endpoint;
use crate::error::{Code, Error, Result, causes};
use crate::net::tls;
use crate::state::files;

/// The client's own default.
const REQUEST_SECONDS: u64 = 120;

enum Route {
    Tls {
        address: String,
        name: ServerName<'static>,
        config: Arc<ClientConfig>,
    },
    Ssh {
        arguments: Vec<String>,
    },
}

/// A handshake, and above all a login, costs far more than a request.
struct Pool<B> {
    route: Route,
    used: Mutex<Vec<SendRequest<B>>>,
}

pub fn client_for(endpoint: &Endpoint) -> Result<bollard::Docker> {
    let unreachable = |cause| endpoint.unavailable(&causes(&cause));
    let url =
        || Url::parse(endpoint.url()).map_err(|cause| endpoint.unavailable(&cause.to_string()));
    let route = match &endpoint.certificates {
        Some(dir) => {
            let url = url()?;
            let config = tls_config(dir)?;
            let host = url.host_str().unwrap_or_default();
            let name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned());
            let name = name.map_err(|cause| endpoint.unavailable(&cause.to_string()))?;
            Route::Tls {
                address: format!("{host}:{}", url.port().unwrap_or_default()),
                name,
                config,
            }
        }
        None if endpoint.url().starts_with("ssh://") => Route::Ssh {
            arguments: ssh_arguments(&url()?)?,
        },
        None => return bollard::Docker::connect_with_host(endpoint.url()).map_err(unreachable),
    };
    let pool = Arc::new(Pool {
        route,
        used: Mutex::default(),
    });
    let send = move |request: BollardRequest| {
        let pool = Arc::clone(&pool);
        async move { Ok(pool.send(request).await?) }
    };
    bollard::Docker::connect_with_custom_transport(
        send,
        Some("http://engine"),
        REQUEST_SECONDS,
        API_DEFAULT_VERSION,
    )
    .map_err(unreachable)
}

fn tls_config(dir: &Path) -> Result<Arc<ClientConfig>> {
    let invalid = |cause: &dyn std::fmt::Display| {
        Error::new(Code::EngineUnavailable, format!("the certificates in `{}` can't be used: {cause}", dir.display()))
            .fix("put the engine's ca.pem there, and your cert.pem and key.pem; DOCKER_CERT_PATH names the directory")
    };
    let certificates = |name: &str, pem: &str| {
        let all = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>();
        all.ok()
            .filter(|all| !all.is_empty())
            .ok_or_else(|| invalid(&format!("{name} holds no certificate")))
    };
    let [authority, own, key] =
        ["ca.pem", "cert.pem", "key.pem"].map(|name| files::read_text(&dir.join(name)));
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(authority?.map_or_else(
        || Ok(tls::ROOTS.clone()),
        |pem| certificates("ca.pem", &pem),
    )?);
    let builder = ClientConfig::builder_with_provider(tls::provider().into())
        .with_safe_default_protocol_versions();
    let builder = builder
        .map_err(|cause| invalid(&cause))?
        .with_root_certificates(roots);
    Ok(Arc::new(match (own?, key?) {
        (None, None) => builder.with_no_client_auth(),
        (Some(own), Some(key)) => {
            let key = PrivateKeyDer::from_pem_slice(key.as_bytes())
                .map_err(|_| invalid(&"key.pem holds no key"))?;
            builder
                .with_client_auth_cert(certificates("cert.pem", &own)?, key)
                .map_err(|cause| invalid(&cause))?
        }
        _ => return Err(invalid(&"one of cert.pem and key.pem is missing")),
    }))
}

fn ssh_arguments(url: &Url) -> Result<Vec<String>> {
    let user = percent_encoding::percent_decode_str(url.username()).decode_utf8_lossy();
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    let socket = url.path().trim_end_matches('/');
    // The far side's shell reads the socket's path, and ssh's settings may hand the rest to a shell here.
    let is_plain = |word: &str| {
        !word.starts_with('-')
            && word
                .chars()
                .all(|letter| letter.is_ascii_alphanumeric() || "_-.:/@".contains(letter))
    };
    if host.is_empty()
        || url.password().is_some()
        || ![&user, host, socket].into_iter().all(is_plain)
    {
        return Err(Error::new(
            Code::EngineUnsupported,
            "the engine's ssh address has a password, or unusual characters",
        )
        .fix("write ssh://[USER@]HOST[:PORT][/SOCKET], and put the rest in ~/.ssh/config"));
    }
    // Nothing may be asked: the terminal is the command's.
    let mut words = "-T -a -x -o BatchMode=yes -o ConnectTimeout=8".to_owned();
    if !user.is_empty() {
        words += &format!(" -l {user}");
    }
    if let Some(port) = url.port() {
        words += &format!(" -p {port}");
    }
    words += &format!(" -- {host} docker");
    if !socket.is_empty() {
        words += &format!(" --host unix://{socket}");
    }
    Ok(words
        .split(' ')
        .chain(["system", "dial-stdio"])
        .map(String::from)
        .collect())
}

impl<B: Body<Data: Send, Error: Into<Box<dyn std::error::Error + Send + Sync>>> + Send + 'static>
    Pool<B>
{
    async fn send(&self, mut request: hyper::Request<B>) -> io::Result<Response<Incoming>> {
        *request.uri_mut() = request
            .uri()
            .path_and_query()
            .cloned()
            .map(Into::into)
            .unwrap_or_default();
        request
            .headers_mut()
            .insert(HOST, HeaderValue::from_static("engine"));
        let idle = {
            let mut used = self.used.lock().unwrap_or_else(PoisonError::into_inner);
            used.retain(|sender| !sender.is_closed());
            used.iter()
                .position(SendRequest::is_ready)
                .map(|place| used.swap_remove(place))
        };
        let (mut sender, complaint) = match idle {
            Some(sender) => (sender, None),
            None => self.dial().await?,
        };
        match sender.send_request(request).await {
            Ok(response) if response.status() == StatusCode::SWITCHING_PROTOCOLS => Ok(response),
            Ok(response) => {
                self.used
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner)
                    .push(sender);
                Ok(response)
            }
            Err(error) => {
                if let Some(complaint) = complaint
                    && let Ok(said) = complaint.await
                    && !said.is_empty()
                {
                    return Err(io::Error::other(said));
                }
                Err(io::Error::other(causes(&error)))
            }
        }
    }

    /// Also gives what ssh says when it ends.
    #[expect(
        clippy::disallowed_methods,
        reason = "this is the engine that the user named"
    )]
    async fn dial(&self) -> io::Result<(SendRequest<B>, Option<tokio::task::JoinHandle<String>>)> {
        match &self.route {
            Route::Tls {
                address,
                name,
                config,
            } => {
                let socket = TcpStream::connect(address).await?;
                socket.set_nodelay(true)?;
                let connector = tokio_rustls::TlsConnector::from(Arc::clone(config));
                let stream = connector.connect(name.clone(), socket).await;
                Ok((
                    speak_http(
                        stream.map_err(|cause| io::Error::other(format!("TLS failed: {cause}")))?,
                    )
                    .await?,
                    None,
                ))
            }
            Route::Ssh { arguments } => {
                let mut ssh = Command::new("ssh");
                // In a group of its own, so that Ctrl-C reaches the turn and not its link. It ends with its stdin.
                ssh.args(arguments)
                    .process_group(0)
                    .stdin(Stdio::piped())
                    .stdout(Stdio::piped())
                    .stderr(Stdio::piped());
                let mut ssh = ssh
                    .spawn()
                    .map_err(|cause| io::Error::other(format!("cannot run ssh: {cause}")))?;
                let (Some(output), Some(input), Some(errors)) =
                    (ssh.stdout.take(), ssh.stdin.take(), ssh.stderr.take())
                else {
                    return Err(io::ErrorKind::BrokenPipe.into());
                };
                let complaint = tokio::spawn(async move {
                    let mut words = String::new();
                    let _ = (
                        errors.take(4096).read_to_string(&mut words).await,
                        ssh.wait().await,
                    );
                    words.trim().lines().last().unwrap_or_default().to_owned()
                });
                Ok((
                    speak_http(tokio::io::join(output, input)).await?,
                    Some(complaint),
                ))
            }
        }
    }
}

async fn speak_http<B>(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) -> io::Result<SendRequest<B>>
where
    B: Body<Data: Send, Error: Into<Box<dyn std::error::Error + Send + Sync>>> + Send + 'static,
{
    let (sender, connection) = http1::handshake(TokioIo::new(stream))
        .await
        .map_err(io::Error::other)?;
    tokio::spawn(connection.with_upgrades());
    Ok(sender)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ssh_address_cannot_carry_an_option_or_a_command() {
        let words = |url| ssh_arguments(&Url::parse(url).unwrap()).map(|words| words.join(" "));
        let given = words("ssh://me@build:22/run/d.sock").unwrap();
        assert!(
            given.ends_with(
                "-l me -p 22 -- build docker --host unix:///run/d.sock system dial-stdio"
            ),
            "{given}"
        );
        for bad in [
            "ssh://-oProxyCommand=x",
            "ssh://a/b;c",
            "ssh://a%20b@c",
            "ssh://a:secret@b",
            "ssh://$(x)",
        ] {
            assert!(words(bad).is_err(), "{bad}");
        }
    }
}
