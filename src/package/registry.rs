//! AgentNode's registry API. A reply about a package counts only if the registry's key signed it.

use hyper::StatusCode;
use hyper::header::{CONTENT_TYPE, HeaderMap, HeaderValue};
use serde::Serialize;
use serde_json::{Value, json};
use url::Url;

use super::download;
use super::keys::PublicKey;
use super::manifest::{self, Manifest};
use crate::error::{Code, Error, Result};
use crate::json::Json;
use crate::package::gate::Trust;
use crate::state::{State, config, variable};

const USUAL_URL: &str = "https://api.agentnode.net";
const USUAL_KEY: &str = "ST/5p0sITXciGZ+41mWDSSqX1egSZdpSTcKlrJ8RIMk=";
const SIGNATURE: &str = "x-agentnode-signature";
const MAX_HITS: u32 = 5;
const MAX_REPLY: u64 = 4 << 20;

pub struct Registry {
    base: Url,
    key: PublicKey,
}

/// The layout of an item of the SDK's `lock verify --online --json`.
#[derive(Serialize)]
pub struct KeyStatus {
    /// `active`, `revoked`, `unknown`, `mismatch` or `error`.
    pub status: &'static str,
    key_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

fn login() -> HeaderMap {
    let mut headers = HeaderMap::new();
    if let Some(key) =
        variable("AGENTNODE_API_KEY").and_then(|key| HeaderValue::from_str(&key).ok())
    {
        headers.insert("x-api-key", key);
    }
    headers
}

impl Registry {
    pub fn configured(state: &State) -> Result<Self> {
        let config = config::load(state)?;
        let setting = |name: &str, key: &str, usual: &str| {
            variable(name).unwrap_or_else(|| {
                config["registry"][key]
                    .as_str()
                    .unwrap_or(usual)
                    .trim()
                    .into()
            })
        };
        let invalid = |cause: &str, name: &str, key: &str| {
            Error::new(Code::ConfigInvalid, format!("the registry's {cause}")).fix(format!(
                "correct {name}, or run `agentnode config set registry.{key} VALUE`"
            ))
        };
        let base = Url::parse(&setting("AGENTNODE_API_URL", "url", USUAL_URL))
            .ok()
            .filter(Url::has_host);
        let mut base =
            base.ok_or_else(|| invalid("address is not a URL", "AGENTNODE_API_URL", "url"))?;
        let path = format!(
            "{}/v1",
            base.path().trim_end_matches('/').trim_end_matches("/v1")
        );
        base.set_path(&path);
        let key = PublicKey::parse(&setting("AGENTNODE_REGISTRY_KEY", "public_key", USUAL_KEY));
        Ok(Self {
            base,
            key: key.map_err(|_| {
                invalid(
                    "key is not 32 bytes in base64",
                    "AGENTNODE_REGISTRY_KEY",
                    "public_key",
                )
            })?,
        })
    }

    pub fn name(&self) -> String {
        download::shown(&self.base)
    }

    /// `None` if the registry has no such thing.
    async fn get(&self, path: &[&str], version: Option<&str>) -> Result<Option<Json>> {
        let mut url = self.base.clone();
        let mut body = Vec::new();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.extend(path);
        }
        if let Some(version) = version {
            url.query_pairs_mut().append_pair("version", version);
        }
        let (status, headers) = download::get(&url, login(), MAX_REPLY, &mut body).await?;
        let reply = Json::parse(&String::from_utf8_lossy(&body));
        if status == StatusCode::NOT_FOUND {
            return Ok(None);
        }
        let said = reply
            .iter()
            .filter_map(|reply| reply.get("error").get("message").as_str());
        download::check_found(&url, status)
            .map_err(|error| error.details(said.map(|said| format!("{said:.300}"))))?;
        let header = headers
            .get(SIGNATURE)
            .and_then(|header| header.to_str().ok()?.strip_prefix("ed25519:"));
        let signature = header.and_then(|header| header.rsplit_once(':'));
        if !signature.is_some_and(|(_, signature)| self.key.verifies(&body, signature)) {
            return Err(Error::new(
                Code::PackageInvalid,
                format!(
                    "a reply of {} is not signed by the registry's key",
                    self.name()
                ),
            )
            .fix(
                "for a registry of your own, run `agentnode config set registry.public_key KEY`",
            ));
        }
        reply
            .map(Some)
            .map_err(|cause| self.bad_reply(&format!("its reply is not JSON: {cause}")))
    }

    /// The registry doesn't sign this reply. It only suggests names, and nothing is trusted by it.
    pub async fn search(&self, query: &str) -> Result<Value> {
        let mut url = self.base.clone();
        url.set_path(&format!("{}/search", self.base.path()));
        let mut headers = login();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        let asked = json!({"q": query, "page": 1, "per_page": MAX_HITS}).to_string();
        let mut body = Vec::new();
        let (status, _) = download::fetch(&url, headers, Some(asked), MAX_REPLY, &mut body).await?;
        download::check_found(&url, status)?;
        serde_json::from_slice(&body)
            .map_err(|cause| self.bad_reply(&format!("its reply is not JSON: {cause}")))
    }

    fn bad_reply(&self, cause: &str) -> Error {
        Error::new(
            Code::PackageInvalid,
            format!("{} can't be used: {cause}", self.name()),
        )
        .fix("tell the registry's keeper")
    }

    pub(super) async fn install_info(&self, slug: &str, version: Option<&str>) -> Result<Json> {
        let info = self
            .get(&["packages", slug, "install-info"], version)
            .await?
            .ok_or_else(|| {
                let version = version
                    .map(|version| format!(" {version}"))
                    .unwrap_or_default();
                Error::new(
                    Code::NotInstalled,
                    format!("{} has no package `{slug}`{version}", self.name()),
                )
                .fix(format!("check the name; for a directory, write `./{slug}`"))
            })?;
        // A signed reply about one package could be played back for another.
        if info.get("slug").as_str() != Some(slug)
            || version.is_some_and(|asked| info.get("version").as_str() != Some(asked))
        {
            return Err(
                self.bad_reply("it answered with another package or version than was asked for")
            );
        }
        Ok(info)
    }

    /// The publisher's level, and whether their key is revoked.
    pub async fn standing(&self, slug: &str) -> Result<(Trust, bool)> {
        let page = self
            .get(&["packages", slug], None)
            .await?
            .unwrap_or(Json::Null);
        if page.get("slug").as_str().is_some_and(|named| named != slug) {
            return Err(self.bad_reply("it answered with another package than was asked for"));
        }
        let publisher = page.get("publisher");
        let level = publisher.get("trust_level").as_str().or(page
            .get("blocks")
            .get("trust")
            .get("publisher_trust_level")
            .as_str());
        if publisher.get("key_status").as_str() == Some("revoked") {
            return Ok((Trust::default(), true));
        }
        let level = level.and_then(|level| Trust::parse(level).ok());
        Ok((level.unwrap_or_default(), false))
    }

    pub async fn key_status(&self, publisher: &str, key: &PublicKey) -> KeyStatus {
        let (status, error) = match self
            .get(&["publishers", publisher, "keys", &key.id()], None)
            .await
        {
            Err(error) => ("error", Some(error.message)),
            Ok(None) => ("unknown", None),
            Ok(Some(reply)) if reply.get("public_key").as_str() != Some(key.as_str()) => {
                ("mismatch", None)
            }
            Ok(Some(reply)) => match reply.get("status").as_str() {
                Some("active") => ("active", None),
                Some("revoked") => ("revoked", None),
                _ => ("unknown", None),
            },
        };
        KeyStatus {
            status,
            key_id: key.id(),
            error,
        }
    }
}

/// Rearranges an `install-info` reply into a manifest.
pub(super) fn as_manifest(info: &Json) -> Manifest {
    let mut manifest = Value::Object(info.to_value().as_object().cloned().unwrap_or_default());
    let listed = manifest["capabilities"].as_array().into_iter().flatten();
    let tools: Vec<_> = listed
        .filter(|capability| {
            capability["capability_type"]
                .as_str()
                .is_none_or(|kind| kind == "tool")
        })
        .collect();
    manifest["capabilities"] = json!({ "tools": tools });
    manifest["package_id"] = manifest["slug"].clone();
    manifest["permissions"] = manifest::nest(&manifest["permissions"]);
    Manifest(manifest)
}
