//! What describes an image: a registry's indexes, manifests and configurations, and our own record.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read};

use oci_spec::image::{Arch, Descriptor, DigestAlgorithm, Os};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::engine::Image;
use crate::engine::info::rust_name;
use crate::policy::Pin;
use crate::state::pins::ImageConfig;

pub const VERSION: u32 = 1;
/// Of an index, a manifest or a configuration.
pub const MAX_DOCUMENT: u64 = 8 << 20;
/// How many indexes may lead to a manifest.
pub const MAX_INDEXES: usize = 4;
const MAX_LAYERS: usize = 256;
const MAX_SETTINGS: usize = 256 << 10;

#[derive(Clone, Serialize, Deserialize)]
pub struct Stored {
    version: u32,
    /// The digest of its configuration, as Docker has it.
    pub id: Pin,
    /// As Go names it.
    pub(super) architecture: String,
    pub(super) config: ImageConfig,
    pub(super) env: Vec<String>,
    /// The digest of each, uncompressed.
    pub(super) layers: Vec<String>,
}

/// Builders write `null` for what is empty.
#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Settings {
    env: Option<Vec<String>>,
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
    working_dir: Option<String>,
    user: Option<String>,
    volumes: Option<BTreeMap<String, serde::de::IgnoredAny>>,
}

#[derive(Deserialize)]
struct Configuration {
    architecture: String,
    os: String,
    config: Option<Settings>,
    rootfs: Layers,
}

#[derive(Deserialize)]
struct Layers {
    diff_ids: Option<Vec<String>>,
}

pub fn digest_of(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(bytes)))
}

pub fn check_digest(found: &str, expected: &str) -> io::Result<()> {
    if found == expected {
        return Ok(());
    }
    Err(io::Error::other(format!(
        "its content has the digest {found}, and should have {expected}"
    )))
}

/// Digests name files here, so only the one kind that we can check is taken.
pub fn digest_in(descriptor: &Descriptor) -> io::Result<String> {
    match descriptor.digest().algorithm() {
        DigestAlgorithm::Sha256 => Ok(descriptor.digest().to_string()),
        other => Err(io::Error::other(format!(
            "it has a digest by {other}, and only sha256 is checked"
        ))),
    }
}

pub fn own_architecture() -> String {
    Arch::default().to_string()
}

impl Stored {
    pub(super) fn of_configuration(bytes: &[u8]) -> io::Result<Self> {
        let found: Configuration = serde_json::from_slice(bytes)
            .map_err(|cause| io::Error::other(format!("it is no container image: {cause}")))?;
        if found.os != "linux" {
            return Err(io::Error::other(format!(
                "it is for {}, and not for Linux",
                found.os
            )));
        }
        let settings = found.config.unwrap_or_default();
        let volumes = settings.volumes.unwrap_or_default().into_keys();
        let stored = Self {
            version: VERSION,
            id: Pin::parse(&digest_of(bytes)).map_err(io::Error::other)?,
            architecture: found.architecture,
            config: ImageConfig {
                entrypoint: settings
                    .entrypoint
                    .filter(|words| words != &[""])
                    .unwrap_or_default(),
                command: settings.cmd.unwrap_or_default(),
                workdir: settings.working_dir.unwrap_or_default(),
                user: settings.user.unwrap_or_default(),
                volumes: volumes
                    .map(|dir| format!("/{}", dir.trim_matches('/')))
                    .collect(),
            },
            env: settings.env.unwrap_or_default(),
            layers: found.rootfs.diff_ids.unwrap_or_default(),
        };
        if stored.layers.len() > MAX_LAYERS || serde_json::to_vec(&stored)?.len() > MAX_SETTINGS {
            return Err(io::Error::other(
                "it has more than 256 layers, or more than 256 KiB of settings",
            ));
        }
        Ok(stored)
    }

    pub fn as_image(&self, pin: &Pin) -> Image {
        Image {
            id: self.id.to_string(),
            pin: pin.clone(),
            architecture: Some(rust_name(&self.architecture)),
            config: Some(self.config.clone()),
            env: self.env.clone(),
        }
    }

    pub(super) fn check_layer_count(&self, listed: usize) -> io::Result<()> {
        if listed == self.layers.len() {
            return Ok(());
        }
        Err(io::Error::other(
            "its manifest and its configuration list different layers",
        ))
    }
}

/// An index has `manifests`, and a manifest the other two. Docker's forms and OCI's agree in these.
#[derive(Deserialize)]
struct Either {
    manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

pub enum Document {
    /// With those of its entries that are for this machine, of which there is at least one.
    Index(Vec<Descriptor>),
    Manifest(Box<Manifest>),
}

pub struct Manifest {
    pub config: Descriptor,
    pub layers: Vec<Descriptor>,
}

impl Document {
    pub fn parse(bytes: &[u8]) -> io::Result<Self> {
        let either: Either = serde_json::from_slice(bytes)
            .map_err(|cause| io::Error::other(format!("its manifest is not valid: {cause}")))?;
        match (either.manifests, either.config) {
            (Some(entries), None) => for_this_machine(entries).map(Self::Index),
            (None, Some(config)) => Ok(Self::Manifest(Box::new(Manifest {
                config,
                layers: either.layers.unwrap_or_default(),
            }))),
            _ => Err(io::Error::other(
                "its manifest is in a format older than Docker's second, or in none",
            )),
        }
    }
}

fn for_this_machine(entries: Vec<Descriptor>) -> io::Result<Vec<Descriptor>> {
    let (fitting, others): (Vec<_>, Vec<_>) = entries.into_iter().partition(|entry| {
        let platform = entry.platform().as_ref();
        platform.is_none_or(|platform| {
            *platform.os() == Os::Linux && *platform.architecture() == Arch::default()
        })
    });
    if !fitting.is_empty() {
        return Ok(fitting);
    }
    let platforms = others.iter().filter_map(|entry| entry.platform().as_ref());
    let names: Vec<_> = platforms
        .take(16)
        .map(|platform| format!("{}/{}", platform.os(), platform.architecture()))
        .collect();
    Err(io::Error::other(format!(
        "it has no image for linux/{}, only for: {}",
        own_architecture(),
        names.join(", ")
    )))
}

pub enum Compression {
    None,
    Gzip,
    Zstd,
}

impl Compression {
    /// By its first bytes, since `docker save` names no layer's type.
    pub fn of(start: &[u8]) -> io::Result<Self> {
        let unread = |name| {
            Err(io::Error::other(format!(
                "it is compressed with {name}; unpack that first"
            )))
        };
        match start {
            [0x1f, 0x8b, ..] => Ok(Self::Gzip),
            [0x28, 0xb5, 0x2f, 0xfd, ..] => Ok(Self::Zstd),
            [0xfd, b'7', b'z', b'X', b'Z', ..] => unread("xz"),
            [b'B', b'Z', b'h', _, 0x31, 0x41, ..] => unread("bzip2"),
            [b'P', b'K', 3, 4, ..] => unread("zip"),
            _ => Ok(Self::None),
        }
    }
}

pub fn decompressed<'a>(input: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut input = BufReader::with_capacity(256 << 10, input);
    Ok(match Compression::of(input.fill_buf()?)? {
        Compression::None => Box::new(input),
        Compression::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(input)),
        Compression::Zstd => Box::new(zstd::Decoder::with_buffer(input)?),
    })
}
