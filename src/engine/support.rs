//! The support volume: an image's own `/etc`, with the guest, a user and host names added.
//!
//! It is made once for each image and guest, and mounted read-only at `/etc`. The link that starts
//! the guest is written last, so a volume that was left half filled can't start a turn.

use bollard::models::{HostConfig, Mount, MountType, MountVolumeOptions, VolumeCreateRequest};
use sha2::{Digest, Sha256};

use super::archive::Archive;
use super::guest::{GUEST_HASH, GUEST_PATH};
use super::hardening::{HOSTNAME, USER_ID};
use super::loader::{Found, Loader};
use super::{Engine, Image, Launch, failed, found};
use crate::error::Result;
use crate::wire::message::{HOME, WRITABLE};

pub const ROLE: &str = "support";
pub const IMAGE_LABEL: &str = "agentnode.image";
const READY_LABEL: &str = "agentnode.ready-dirs";
/// Part of the volume's name. Raise it when `additions` changes.
const LAYOUT: &str = "2";
const MAX_TABLE: usize = 4 << 20;

pub struct Support {
    pub volume: String,
    pub labels: std::collections::HashMap<String, String>,
}

impl Support {
    /// Whether the image has `dir` empty and writable by the turn's user, so that a new volume
    /// there can take its owner from the image.
    pub fn is_ready(&self, dir: &str) -> bool {
        self.labels.get(READY_LABEL).is_some_and(|dirs| dirs.split(':').any(|ready| ready == dir))
    }
}

impl Engine {
    fn support_name(&self, image: &Image) -> String {
        let key = Sha256::digest([GUEST_HASH, LAYOUT, &image.id, self.state.owner()].join(" "));
        format!("agentnode-guest-{}-{}", &GUEST_HASH[..12], hex::encode(&key[..8]))
    }

    pub(super) async fn existing_support(&self, image: &Image) -> Result<Option<Support>> {
        let volume = found(self.docker.inspect_volume(&self.support_name(image)).await);
        let volume = volume.map_err(failed("inspect a volume"))?;
        Ok(volume.map(|volume| Support { volume: volume.name, labels: volume.labels }))
    }

    /// Makes the volume, or completes it. Several runs may call this at once.
    pub(super) async fn prepare_support(&self, launch: &Launch<'_>) -> Result<Support> {
        let (image, _lock) = (launch.image, self.state.wait_for_lock("support").await?);

        let support = match self.existing_support(image).await? {
            Some(support) => support,
            None => self.create_support(launch).await?,
        };
        // The engine copies the image's `/etc` into the volume, if that is empty.
        let mounts = vec![volume_mount(Some(&support.volume), "/etc", false, true, &support.labels)];
        let loader =
            self.loader(launch.lease, &image.id, HostConfig { mounts: Some(mounts), ..Default::default() }).await?;
        if !loader.has_file(GUEST_PATH).await? {
            let program = self.guest_program(launch.architecture)?;
            loader.write("/etc", additions(&loader, &program).await?).await?;
        }
        loader.remove().await?;
        Ok(support)
    }

    async fn create_support(&self, launch: &Launch<'_>) -> Result<Support> {
        let loader = self.loader(launch.lease, &launch.image.id, HostConfig::default()).await?;
        let mut ready = Vec::new();
        for dir in WRITABLE {
            if loader.read(dir, 16 << 10).await?.is_some_and(|found| is_usable(&found)) {
                ready.push(dir);
            }
        }
        loader.remove().await?;

        let mut labels = self.labels(ROLE, None);
        labels.insert(IMAGE_LABEL.into(), launch.image.id.clone());
        labels.insert(READY_LABEL.into(), ready.join(":"));
        let volume = self.support_name(launch.image);
        let request =
            VolumeCreateRequest { name: Some(volume.clone()), labels: Some(labels.clone()), ..Default::default() };
        self.docker.create_volume(request).await.map_err(failed("create a volume"))?;
        Ok(Support { volume, labels })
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
    let options =
        MountVolumeOptions { no_copy: Some(!copy_from_image), labels: Some(labels.clone()), ..Default::default() };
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
    let owned = dir.first.uid().is_ok_and(|uid| uid == USER_ID) && mode & 0o700 == 0o700;
    dir.first.entry_type().is_dir() && !dir.has_children && (owned || mode & 0o1777 == 0o1777)
}

async fn additions(loader: &Loader<'_>, guest: &[u8]) -> Result<Archive> {
    // Agents run their commands in the user's shell, and some need it to be bash.
    let shell = if loader.has_file("/bin/bash").await? { "/bin/bash" } else { "/bin/sh" };
    let mut archive = Archive::default();
    for (table, root, user) in [
        ("passwd", "root:x:0:0:root:/root:/bin/sh", format!("agent:x:{USER_ID}:{USER_ID}:agent:{HOME}:{shell}")),
        ("group", "root:x:0:", format!("agent:x:{USER_ID}:")),
    ] {
        let existing =
            loader.read(&format!("/etc/{table}"), MAX_TABLE).await?.map_or(root.into(), |found| found.content);
        archive.file(table, 0o644, with_entry(&String::from_utf8_lossy(&existing), &user));
    }
    // The guest listens on IPv4, and some programs try only the first address of `localhost`.
    archive.file("hosts", 0o644, format!("127.0.0.1 localhost {HOSTNAME}\n::1 ip6-localhost\n"));
    archive.file("hostname", 0o644, format!("{HOSTNAME}\n"));
    archive.file("resolv.conf", 0o644, "nameserver 127.0.0.1\n");
    archive.directory("agentnode", 0o755, 0);
    archive.file("agentnode/guest.bin", 0o755, guest);
    archive.link("agentnode/guest", "guest.bin");
    Ok(archive)
}

/// Replaces the image's entries that have our name or our id.
fn with_entry(table: &str, entry: &str) -> String {
    let field = |line: &'_ str, index| line.split(':').nth(index).map(String::from);
    let others = table.lines().filter(|line| [0, 2].iter().all(|index| field(line, *index) != field(entry, *index)));
    others.chain([entry]).map(|line| format!("{line}\n")).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_images_own_user_1000_gives_way() {
        let table = "root:x:0:0\nnode:x:1000:1000\nagent:x:7:7\nother:x:1001:1000";
        assert_eq!(super::with_entry(table, "agent:x:1000:1000"), "root:x:0:0\nother:x:1001:1000\nagent:x:1000:1000\n");
    }
}
