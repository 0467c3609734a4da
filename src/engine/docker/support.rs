//! The support volume: an image's own `/etc`, with the guest, a user, host names and settings added.
//!
//! It is made once for each image and guest, and mounted read-only at `/etc`. The link that starts
//! the guest is written last, so a volume that was left half filled can't start a turn.

use bollard::models::{HostConfig, Mount, MountType, MountVolumeOptions, VolumeCreateRequest};
use sha2::{Digest, Sha256};

use super::archive::Archive;
use super::loader::{Found, Loader};
use super::{Docker, Image, Launch, failed, found};
use crate::engine::guest::{GUEST, GUEST_HASH, GUEST_PATH};
use crate::error::Result;
use crate::wire::etc::{self, ACCOUNT_TABLES, HOSTNAME, MAX_TABLE, SETTINGS, USER_ID};
use crate::wire::message::WRITABLE;

pub const ROLE: &str = "support";
pub const IMAGE_LABEL: &str = "agentnode.image";
const READY_LABEL: &str = "agentnode.ready-dirs";
/// Part of the volume's name. Raise it when `additions` changes.
const LAYOUT: &str = "3";

pub struct Support {
    pub volume: String,
    /// Where the engine keeps it.
    mountpoint: String,
    pub labels: std::collections::HashMap<String, String>,
}

impl From<bollard::models::Volume> for Support {
    fn from(volume: bollard::models::Volume) -> Self {
        Self {
            volume: volume.name,
            mountpoint: volume.mountpoint,
            labels: volume.labels,
        }
    }
}

impl Support {
    /// Podman covers these with files of its own, and its machine's host names, unless each is a mount.
    /// A build keeps its own accounts, which it may add to.
    pub fn file_mounts(&self, is_build: bool) -> impl Iterator<Item = Mount> {
        let accounts = if is_build {
            &[][..]
        } else {
            &["passwd", "group"]
        };
        accounts
            .iter()
            .chain(&["hosts", "resolv.conf"])
            .map(|file| Mount {
                typ: Some(MountType::BIND),
                source: Some(format!("{}/{file}", self.mountpoint)),
                target: Some(format!("/etc/{file}")),
                read_only: Some(true),
                ..Default::default()
            })
    }

    /// Where the engine keeps another volume, or will.
    pub fn path_of_volume(&self, name: &str) -> String {
        self.mountpoint.replace(&self.volume, name)
    }

    /// Whether the image has `dir` empty and writable by the turn's user, so that a new volume
    /// there can take its owner from the image.
    pub fn is_ready(&self, dir: &str) -> bool {
        self.labels
            .get(READY_LABEL)
            .is_some_and(|dirs| dirs.split(':').any(|ready| ready == dir))
    }
}

impl Docker {
    fn support_name(&self, image: &Image) -> String {
        let key = Sha256::digest([GUEST_HASH, LAYOUT, &image.id, self.state.owner()].join(" "));
        format!(
            "agentnode-guest-{}-{}",
            &GUEST_HASH[..12],
            hex::encode(&key[..8])
        )
    }

    pub(super) async fn existing_support(&self, image: &Image) -> Result<Option<Support>> {
        let volume = found(self.client.inspect_volume(&self.support_name(image)).await);
        let volume = volume.map_err(failed("inspect a volume"))?;
        Ok(volume.map(Support::from))
    }

    /// Makes the volume, or completes it. Several runs may call this at once.
    pub(super) async fn prepare_support(&self, launch: &Launch<'_>) -> Result<Support> {
        let image = launch.image;
        let _lock = self.state.wait_for_lock("support").await?;

        let support = match self.existing_support(image).await? {
            Some(support) => support,
            None => self.create_support(launch).await?,
        };
        // The engine copies the image's `/etc` into the volume, if that is empty.
        let mounts = vec![volume_mount(
            Some(&support.volume),
            "/etc",
            false,
            true,
            &support.labels,
        )];
        let loader = self
            .loader(
                launch.lease,
                &image.id,
                HostConfig {
                    mounts: Some(mounts),
                    ..Default::default()
                },
            )
            .await?;
        if !loader.has_file(GUEST_PATH).await? {
            let program = GUEST.load(&self.state, &launch.info.architecture)?;
            loader
                .write("/etc", additions(&loader, &program).await?)
                .await?;
        }
        loader.remove().await?;
        Ok(support)
    }

    async fn create_support(&self, launch: &Launch<'_>) -> Result<Support> {
        let loader = self
            .loader(launch.lease, &launch.image.id, HostConfig::default())
            .await?;
        let mut ready = Vec::new();
        for dir in WRITABLE {
            if loader
                .read(dir, 16 << 10)
                .await?
                .is_some_and(|found| is_usable(&found))
            {
                ready.push(dir);
            }
        }
        loader.remove().await?;

        let mut labels = self.labels(ROLE, None);
        labels.insert(IMAGE_LABEL.into(), launch.image.id.clone());
        labels.insert(READY_LABEL.into(), ready.join(":"));
        let volume = self.support_name(launch.image);
        let request = VolumeCreateRequest {
            name: Some(volume),
            labels: Some(labels),
            ..Default::default()
        };
        self.client
            .create_volume(request)
            .await
            .map(Support::from)
            .map_err(failed("create a volume"))
    }
}

/// A volume without a name is removed with its container.
pub fn volume_mount(
    name: Option<&str>,
    target: &str,
    read_only: bool,
    copy_from_image: bool,
    labels: &std::collections::HashMap<String, String>,
) -> Mount {
    let options = MountVolumeOptions {
        no_copy: Some(!copy_from_image),
        labels: Some(labels.clone()),
        ..Default::default()
    };
    Mount {
        typ: Some(MountType::VOLUME),
        source: name.map(String::from),
        target: Some(target.into()),
        read_only: Some(read_only),
        volume_options: Some(options),
        ..Default::default()
    }
}

fn is_usable(dir: &Found) -> bool {
    let mode = dir.first.mode().unwrap_or(0);
    let owned = dir.first.uid().is_ok_and(|uid| uid == u64::from(USER_ID)) && mode & 0o700 == 0o700;
    dir.first.entry_type().is_dir() && !dir.has_children && (owned || mode & 0o1777 == 0o1777)
}

async fn additions(loader: &Loader<'_>, guest: &[u8]) -> Result<Archive> {
    let mut archive = Archive::default();
    let has_bash = loader.has_file("/bin/bash").await?;
    for (table, fallback) in ACCOUNT_TABLES {
        let existing = loader
            .read(&format!("/etc/{table}"), MAX_TABLE)
            .await?
            .map_or(fallback.into(), |found| found.content);
        archive.file(
            table,
            0o644,
            etc::with_our_user(table, &String::from_utf8_lossy(&existing), has_bash),
        );
    }
    for (path, content) in SETTINGS {
        if !loader.has_file(&format!("/etc/{path}")).await? {
            archive.file(path, 0o644, content);
        }
    }
    archive.file("hosts", 0o644, etc::hosts());
    archive.file("hostname", 0o644, format!("{HOSTNAME}\n"));
    archive.file("resolv.conf", 0o644, "nameserver 127.0.0.1\n");
    archive.directory("agentnode", 0o755, 0);
    archive.file("agentnode/guest.bin", 0o755, guest);
    archive.link("agentnode/guest", "guest.bin");
    Ok(archive)
}
