//! Gets a package from a directory, an archive, a URL or the registry. Nothing of it is run here.

use std::fs::File;
use std::path::{Path, PathBuf};

use hyper::StatusCode;
use hyper::header::HeaderMap;
use serde_json::Value;
use sha2::{Digest, Sha256};
use url::Url;

use super::artifact::{self, Artifact};
use super::keys::PublicKey;
use super::manifest::Manifest;
use super::metadata::Metadata;
use super::names::check_slug;
use super::registry::{self, Registry};
use super::server::Server;
use super::trust::TrustedPackage;
use super::{download, signature};
use crate::error::{Code, Context, Error, Result};
use crate::json::Json;
use crate::state::{State, files};

pub const SIGNATURE_ENDING: &str = "sig";
const SERVER: &str = "mcp_install";
const MAX_SIGNATURE: u64 = 64 << 10;

pub enum Source {
    Path(PathBuf),
    Url(Url),
    Registry {
        slug: String,
        version: Option<String>,
    },
}

/// A package that is whole, and whose signature, if it has one, is valid.
pub struct Candidate {
    pub slug: String,
    pub entry: Json,
    pub metadata: Metadata,
    /// Warnings about its manifest.
    pub typos: Vec<String>,
    /// What trust and consent are bound to: the archive's hash, or else that of all that describes
    /// it.
    pub fingerprint: String,
    pub signer: Option<PublicKey>,
    /// The signer, if the signature covers the code that would run.
    pub vouching_key: Option<PublicKey>,
    pub artifact: Option<Artifact>,
    pub server: Option<Server>,
    pub tools: Vec<Value>,
    pub registry_says: Option<TrustedPackage>,
}

impl Source {
    pub fn parse(typed: &str, version: Option<String>) -> Result<Self> {
        let source = if typed.contains("://") {
            Self::Url(Url::parse(typed.trim()).map_err(|cause| {
                Error::usage(format!("that is not a URL: {cause}"), "correct it")
            })?)
        } else if check_slug(typed.trim()).is_ok() {
            // Even if a directory has this name: a cloned repository must not stand in for the
            // registry.
            return Ok(Self::Registry {
                slug: typed.trim().into(),
                version,
            });
        } else {
            Self::Path(typed.into())
        };
        if version.is_some() {
            return Err(Error::usage(
                "only the registry has versions to choose from",
                "leave `--version` out",
            ));
        }
        Ok(source)
    }

    /// Where an entry of the lockfile in `dir` came from.
    pub fn of_entry(slug: &str, entry: &Json, dir: &Path) -> Result<Self> {
        match (
            entry.get("source").as_str(),
            entry.get("source_location").as_str(),
        ) {
            (Some("path"), Some(path)) => Ok(Self::Path(dir.join(path))),
            (Some("url"), Some(url)) => Self::parse(url, None),
            _ => Ok(Self::Registry {
                slug: slug.into(),
                version: entry.get("version").as_str().map(String::from),
            }),
        }
    }

    /// The inverse of `of_entry`.
    pub fn note_in(&self, entry: &mut Json, dir: &Path) {
        let (kind, location) = match self {
            Self::Path(path) => ("path", relative(path, dir).to_string_lossy().into_owned()),
            Self::Url(url) => ("url", download::shown(url)),
            Self::Registry { .. } => return entry.set("source", "sdk".into()),
        };
        entry.set("source", kind.into());
        entry.set("source_location", location.as_str().into());
    }

    pub async fn fetch(&self, state: &State) -> Result<Candidate> {
        let scratch = state.dir("scratch")?;
        let (artifact, signature) = match self {
            Self::Registry { slug, version } => {
                return from_registry(state, slug, version.as_deref(), &scratch).await;
            }
            Self::Path(dir) if dir.is_dir() => (
                Artifact::read(
                    artifact::pack(dir, &scratch)?.0,
                    &dir.to_string_lossy(),
                    &scratch,
                )?,
                None,
            ),
            Self::Path(path) => {
                let archive = File::open(path)
                    .context(Code::PackageInvalid, || format!("cannot read `{}`", path.display()))
                    .map_err(|error| {
                        error.fix("name a directory, a .tar.gz file, an HTTPS URL or a package of the registry")
                    })?;
                let signature = files::read_text_within(
                    &path.with_added_extension(SIGNATURE_ENDING),
                    MAX_SIGNATURE,
                )?;
                (
                    Artifact::read(archive, &path.to_string_lossy(), &scratch)?,
                    signature,
                )
            }
            Self::Url(url) => {
                let pinned = url.fragment().map(hash_in).transpose()?;
                (
                    downloaded(url, pinned, &scratch).await?,
                    signature_beside(url).await?,
                )
            }
        };
        let manifest = artifact.manifest()?;
        let mut entry = manifest.entry(&artifact.hash);
        if let Some(signature) = signature {
            // What can't be read is an invalid signature, not a missing one.
            let record = match Json::parse(&signature) {
                Ok(Json::Null) | Err(_) => Json::object([]),
                Ok(record) => record,
            };
            signature::attach(&mut entry, record, &[&manifest]);
        }
        Candidate::new(&manifest, entry, Some(artifact))
    }
}

impl Candidate {
    /// Whether it is the package that an entry of a lockfile records.
    pub fn is(&self, listed: &Json) -> bool {
        let program = |of: &Json| ["manager", "package", "version"].map(|key| of.get(key).clone());
        let recorded = listed.find(SERVER).or(listed.find("mcp_preinstall"));
        Metadata::of(listed).is_ok_and(|metadata| metadata == self.metadata)
            && recorded.is_none_or(|recorded| program(recorded) == program(self.entry.get(SERVER)))
    }

    fn new(manifest: &Manifest, mut entry: Json, artifact: Option<Artifact>) -> Result<Self> {
        let slug = manifest.slug().to_owned();
        let refuse = |cause: String| {
            Error::new(
                Code::PackageInvalid,
                format!("{slug} can't be installed: {cause}"),
            )
            .fix("tell its publisher")
        };
        let verdict = signature::check(&slug, &entry);
        if verdict.error.is_some() {
            return Err(refuse(
                "its signature is invalid, so it is not what its publisher signed".into(),
            ));
        }
        let metadata = Metadata::of(&entry).map_err(refuse)?;
        metadata.check().map_err(refuse)?;
        let mut server = None;
        if metadata.is_server() {
            server = Some(manifest.server().map_err(refuse)?);
        }
        let fingerprint = match (&artifact, &server) {
            (Some(artifact), _) => artifact.hash.clone(),
            (None, Some(server)) => {
                let published =
                    super::integrity::pick(&entry, &[super::integrity::PUBLISHED_FIELDS])
                        .canonical();
                let identity = serde_json::json!([slug, published, server]).to_string();
                format!("sha256:{}", hex::encode(Sha256::digest(identity)))
            }
            (None, None) => return Err(refuse("it has no archive with a SHA-256".into())),
        };
        if let Some(server) = &server {
            entry.set(SERVER, Json::of(server));
        }
        // Without an archive, only the signed command can say which program the publisher meant.
        let covers_code = artifact.is_some()
            || server
                .as_ref()
                .is_some_and(|server| server.is_named_in(&metadata.mcp_command));
        let tools = manifest.described_tools();
        let vouching_key = if covers_code {
            verdict.signer.clone()
        } else {
            None
        };
        Ok(Self {
            slug,
            entry,
            metadata,
            typos: manifest.typos(),
            fingerprint,
            signer: verdict.signer,
            vouching_key,
            artifact,
            server,
            tools,
            registry_says: None,
        })
    }
}

async fn from_registry(
    state: &State,
    slug: &str,
    version: Option<&str>,
    scratch: &Path,
) -> Result<Candidate> {
    let registry = Registry::configured(state)?;
    let info = registry.install_info(slug, version).await?;
    let (level, is_revoked) = registry.standing(slug).await?;
    if is_revoked {
        return Err(Error::new(
            Code::PackageDenied,
            format!("the registry has revoked the key of {slug}'s publisher"),
        )
        .fix("wait for a version that is signed with a new key"));
    }
    let stored = info.get("artifact");
    let artifact = match (
        stored.get("url").as_str().map(Url::parse),
        stored.get("hash_sha256").as_str(),
    ) {
        (Some(Ok(url)), Some(hash)) => Some(downloaded(&url, Some(hash), scratch).await?),
        _ => None,
    };
    let described = registry::as_manifest(&info);
    let packed = artifact
        .as_ref()
        .and_then(|artifact| artifact.manifest().ok())
        .filter(|packed| packed.slug() == slug);
    let mut entry = described.entry(artifact.as_ref().map_or("", |artifact| &artifact.hash));
    // As the registry spells them, since that is what a signature covers.
    for field in ["permissions", "agent"] {
        entry.set(field, info.get(field).clone());
    }
    entry.set("publisher_slug", info.get("publisher").get("slug").clone());
    if let Some(record) = signature::record_in(info.get("_signatures")) {
        signature::attach(
            &mut entry,
            record.clone(),
            &packed.iter().chain([&described]).collect::<Vec<_>>(),
        );
    }
    let mut candidate = Candidate::new(&described, entry, artifact)?;
    // The registry leaves out the tools' descriptions and schemas.
    if let Some(packed) = packed {
        candidate.tools = packed.described_tools();
    }
    candidate.registry_says = Some(TrustedPackage {
        slug: slug.into(),
        level,
        registry: Some(registry.name()),
        checked_at: jiff::Timestamp::now(),
    });
    Ok(candidate)
}

async fn downloaded(url: &Url, sha256: Option<&str>, scratch: &Path) -> Result<Artifact> {
    let mut archive = tempfile::tempfile_in(scratch)
        .context(Code::StateFailed, || "cannot make a temporary file")?;
    let (status, _) =
        download::get(url, HeaderMap::new(), artifact::MAX_SIZE, &mut archive).await?;
    download::check_found(url, status)?;
    let artifact = Artifact::read(archive, &download::shown(url), scratch)?;
    if let Some(hash) = sha256 {
        let expected = format!(
            "sha256:{}",
            hash.trim_start_matches("sha256:").to_ascii_lowercase()
        );
        if expected != artifact.hash {
            let cause = format!(
                "{} has the hash {}, and not {expected}",
                download::shown(url),
                artifact.hash
            );
            return Err(
                Error::new(Code::PackageInvalid, cause).fix("don't install it; tell its publisher")
            );
        }
    }
    Ok(artifact)
}

/// A pin that was misspelt must not pass for none.
fn hash_in(fragment: &str) -> Result<&str> {
    let named = fragment
        .split_once(['=', ':'])
        .filter(|(name, _)| name.replace('-', "").eq_ignore_ascii_case("sha256"));
    named.map(|(_, hash)| hash).ok_or_else(|| {
        Error::usage(
            "what follows `#` in the URL is not a hash",
            "write `#sha256=HASH`",
        )
    })
}

async fn signature_beside(archive: &Url) -> Result<Option<String>> {
    let mut url = archive.clone();
    let mut body = Vec::new();
    url.set_path(&format!("{}.{SIGNATURE_ENDING}", archive.path()));
    let (status, _) = download::get(&url, HeaderMap::new(), 64 * MAX_SIGNATURE, &mut body).await?;
    // Object stores answer 403 for what doesn't exist.
    if matches!(status, StatusCode::NOT_FOUND | StatusCode::FORBIDDEN) {
        return Ok(None);
    }
    download::check_found(&url, status)?;
    Ok(Some(crate::text::decode(&body).unwrap_or_default()))
}

/// So that a lockfile works in every clone of its repository.
fn relative(path: &Path, dir: &Path) -> PathBuf {
    let path = path.canonicalize().unwrap_or(path.into());
    let shared = dir
        .ancestors()
        .enumerate()
        .find_map(|(up, above)| Some((up, path.strip_prefix(above).ok()?)));
    match shared {
        Some((0, rest)) => Path::new(".").join(rest),
        Some((up, rest)) => Path::new(&"../".repeat(up)).join(rest),
        None => path,
    }
}
