//! A writable directory that starts with another volume's files: an overlay, which the engine mounts as a volume.

use std::collections::HashMap;

use bollard::models::{Mount, MountVolumeOptionsDriverConfig};

use super::support::{Support, volume_mount};
use super::{Launch, podman, sessions};

/// The engine doesn't know that an overlay uses its three parts, and would let them be removed. So each is also
/// mounted, read-only, beneath this.
const PARTS: &str = "/.agentnode/layers";

/// The volume beneath `dir`, if it has one.
pub fn lower(launch: &Launch<'_>, dir: &str) -> Option<String> {
    let underlay = launch
        .underlay
        .filter(|underlay| underlay.dirs.iter().any(|own| own == dir))?;
    sessions::volume_for(&underlay.id, dir)
}

/// The volume that takes what is written in `dir`.
pub fn upper(container: &str, dir: &str) -> String {
    format!("{}-upper", podman::own_volume(container, dir))
}

pub fn mounts(
    container: &str,
    dir: &str,
    lower: String,
    support: &Support,
    labels: &HashMap<String, String>,
) -> Vec<Mount> {
    let own = podman::own_volume(container, dir);
    let parts = [
        ("lower", lower),
        ("upper", upper(container, dir)),
        ("work", format!("{own}-work")),
    ];
    let mut mounts = Vec::new();
    // Without this a directory of the lower part can't be renamed. An engine that isn't root refuses it.
    let mut settings = String::from("redirect_dir=on");
    for (part, volume) in &parts {
        mounts.push(volume_mount(
            Some(volume),
            &format!("{PARTS}{dir}/{part}"),
            true,
            false,
            labels,
        ));
        settings += &format!(",{part}dir={}", support.path_of_volume(volume));
    }
    let options = [("type", "overlay"), ("device", "overlay"), ("o", &settings)];
    let overlay = mounts.push_mut(volume_mount(Some(&own), dir, false, false, labels));
    overlay.volume_options.get_or_insert_default().driver_config =
        Some(MountVolumeOptionsDriverConfig {
            name: Some("local".into()),
            options: Some(
                options
                    .map(|(key, value)| (key.into(), value.into()))
                    .into(),
            ),
        });
    mounts
}
