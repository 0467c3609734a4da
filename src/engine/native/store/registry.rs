//! Speaks to one repository of a registry. A login goes only to the registry, and to the token server that it names.

use std::cell::RefCell;
use std::io;
use std::time::Duration;

use docker_credential::DockerCredential;
use oci_spec::distribution::Reference;
use reqwest::header::{ACCEPT, CONTENT_TYPE, RANGE, WWW_AUTHENTICATE};
use reqwest::{Client, RequestBuilder, Response, StatusCode};
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;
use url::Url;

use super::formats::MAX_DOCUMENT;
use crate::error::causes;
use crate::net;

const MANIFESTS: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";
const CONNECTS_WITHIN: Duration = Duration::from_secs(30);
const LONGEST_SILENCE: Duration = Duration::from_secs(60);

pub struct Registry {
    client: Client,
    /// That of the repository, with a slash at its end.
    url: Url,
    repository: String,
    login: Option<DockerCredential>,
    pass: RefCell<Pass>,
}

/// What the registry last asked for.
#[derive(Clone)]
enum Pass {
    Nothing,
    Password,
    Token(SecretString),
}

/// Without the address, which may be a signed one.
pub fn broken(cause: reqwest::Error) -> io::Error {
    io::Error::new(
        io::ErrorKind::ConnectionAborted,
        causes(&cause.without_url()),
    )
}

impl Registry {
    /// As for Docker, only one on this machine may speak plain HTTP.
    pub async fn connect(repository: &str, login: Option<DockerCredential>) -> io::Result<Self> {
        let reference: Reference = repository.parse().map_err(io::Error::other)?;
        let host = match reference.registry() {
            "docker.io" => "registry-1.docker.io",
            other => other,
        };
        let url_by =
            |scheme| Url::parse(&format!("{scheme}://{host}/v2/{}/", reference.repository()));
        let mut url = url_by("https").map_err(io::Error::other)?;
        let is_local = net::is_loopback(&url);
        let _ = net::tls::provider().install_default();
        let mut builder = Client::builder()
            .user_agent(concat!("agentnode/", env!("CARGO_PKG_VERSION")))
            .https_only(!is_local)
            .connect_timeout(CONNECTS_WITHIN)
            .read_timeout(LONGEST_SILENCE);
        // A digest is that of the bytes as they are sent.
        builder = builder.no_gzip().no_deflate().no_brotli().no_zstd();
        if is_local {
            builder = builder.no_proxy();
        }
        let client = builder.build().map_err(broken)?;
        if is_local && client.head(url.clone()).send().await.is_err() {
            url = url_by("http").map_err(io::Error::other)?;
        }
        Ok(Self {
            client,
            url,
            repository: reference.repository().into(),
            login,
            pass: RefCell::new(Pass::Nothing),
        })
    }

    /// `version` is a tag or a digest.
    pub async fn manifest(&self, version: &str) -> io::Result<Vec<u8>> {
        let path = format!("manifests/{version}");
        read_document(
            self.get(&path, |request| request.header(ACCEPT, MANIFESTS))
                .await?,
        )
        .await
    }

    /// From byte `start` on, if the status is 206. Otherwise all of it.
    pub async fn blob(&self, digest: &str, start: u64) -> io::Result<Response> {
        let from_start = |request: RequestBuilder| match start {
            0 => request,
            _ => request.header(RANGE, format!("bytes={start}-")),
        };
        self.get(&format!("blobs/{digest}"), from_start).await
    }

    /// A token may expire at any time, so each request can ask for a new one.
    async fn get(
        &self,
        path: &str,
        adjust: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> io::Result<Response> {
        let send = async || {
            let request = adjust(self.client.get(format!("{}{path}", self.url)));
            let pass = self.pass.borrow().clone();
            // The client drops this header at a redirect to another host.
            let request = match pass {
                Pass::Nothing => request,
                Pass::Password => self.with_password(request),
                Pass::Token(token) => request.bearer_auth(token.expose_secret()),
            };
            request.send().await.map_err(broken)
        };
        let mut reply = send().await?;
        // Another host, to which it redirected, must not be able to ask for the login.
        if reply.status() == StatusCode::UNAUTHORIZED && reply.url().origin() == self.url.origin() {
            let pass = self.answer_challenge(&reply).await?;
            self.pass.replace(pass);
            reply = send().await?;
        }
        unless_refused(reply).await
    }

    fn with_password(&self, request: RequestBuilder) -> RequestBuilder {
        match &self.login {
            Some(DockerCredential::UsernamePassword(user, password)) => {
                request.basic_auth(user, Some(password))
            }
            _ => request,
        }
    }

    async fn answer_challenge(&self, reply: &Response) -> io::Result<Pass> {
        let header = reply
            .headers()
            .get(WWW_AUTHENTICATE)
            .and_then(|value| value.to_str().ok());
        let challenges =
            http_auth::parse_challenges(header.unwrap_or_default()).unwrap_or_default();
        let Some(bearer) = challenges
            .iter()
            .find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"))
        else {
            return Ok(Pass::Password);
        };
        let parameter = |wanted: &str| {
            let found = bearer
                .params
                .iter()
                .find(|(name, _)| name.eq_ignore_ascii_case(wanted));
            found.map(|(_, value)| value.to_unescaped())
        };
        let mut realm = Url::parse(&parameter("realm").unwrap_or_default())
            .map_err(|_| io::Error::other("the registry names no server for its tokens"))?;
        let mut fields = vec![("scope", format!("repository:{}:pull", self.repository))];
        fields.extend(parameter("service").map(|service| ("service", service)));
        let request = if let Some(DockerCredential::IdentityToken(token)) = &self.login {
            fields.push(("grant_type", "refresh_token".into()));
            fields.push(("client_id", "agentnode".into()));
            fields.push(("refresh_token", token.clone()));
            let form = url::form_urlencoded::Serializer::new(String::new())
                .extend_pairs(fields)
                .finish();
            let request = self.client.post(realm).body(form);
            request.header(CONTENT_TYPE, "application/x-www-form-urlencoded")
        } else {
            realm.query_pairs_mut().extend_pairs(fields);
            self.with_password(self.client.get(realm))
        };
        let reply = unless_refused(request.send().await.map_err(broken)?).await?;
        let answer: Value =
            serde_json::from_slice(&read_document(reply).await?).unwrap_or_default();
        match answer["token"].as_str().or(answer["access_token"].as_str()) {
            Some(token) => Ok(Pass::Token(token.into())),
            None => Err(io::Error::other(
                "the registry's token server gave no token",
            )),
        }
    }
}

async fn unless_refused(reply: Response) -> io::Result<Response> {
    let status = reply.status();
    if status.is_success() {
        return Ok(reply);
    }
    let answer: Value =
        serde_json::from_slice(&read_document(reply).await.unwrap_or_default()).unwrap_or_default();
    let reason = answer["errors"][0]["message"]
        .as_str()
        .map(|words| format!(": {words:.200}"));
    let kind = if status.is_server_error() {
        io::ErrorKind::ConnectionAborted
    } else {
        io::ErrorKind::Other
    };
    Err(io::Error::new(
        kind,
        format!(
            "the registry answered {status}{}",
            reason.unwrap_or_default()
        ),
    ))
}

pub async fn read_document(mut reply: Response) -> io::Result<Vec<u8>> {
    let mut body = Vec::new();
    while let Some(chunk) = reply.chunk().await.map_err(broken)? {
        body.extend_from_slice(&chunk);
        if body.len() as u64 > MAX_DOCUMENT {
            return Err(io::Error::other(
                "the registry sent a document of more than 8 MiB",
            ));
        }
    }
    Ok(body)
}
