//! Builds the container's file system. Once its root is mounted, that is the working directory.
//!
//! No link of the image is followed here: each destination is a directory or a file in a layer of ours,
//! which lies over the image.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use crate::plan::Mount;
use crate::{Step, sys};

/// Any directory that every machine has will do, as only this namespace sees the mount.
const NEW_ROOT: &str = "/dev";
const OVERLAY_PARTS: [&str; 3] = ["lowerdir=", "upperdir=", "workdir="];

/// Each path of the host's that a mount names, held open.
pub struct Sources<'a>(BTreeMap<&'a str, File>);

impl<'a> Sources<'a> {
    pub fn open(mounts: &'a [Mount]) -> io::Result<Self> {
        sys::keep_mounts_private().step("make the mounts private")?;
        let mut paths = Vec::new();
        for mount in mounts {
            if mount.kind == "bind" {
                paths.push(mount.source.as_str());
            }
            for (_, layers) in mount
                .options
                .iter()
                .filter_map(|option| overlay_part(option))
            {
                paths.extend(layers.split(':'));
            }
        }
        let mut opened = BTreeMap::new();
        for path in paths {
            opened.insert(
                path,
                sys::open_path(path).step(format_args!("open {path}"))?,
            );
        }
        Ok(Self(opened))
    }

    fn name_of(&self, path: &str) -> String {
        format!("/proc/self/fd/{}", self.0[path].as_raw_fd())
    }
}

/// The option's name with its equals sign, and its paths.
fn overlay_part(option: &str) -> Option<(&str, &str)> {
    let name = OVERLAY_PARTS
        .iter()
        .find(|name| option.starts_with(*name))?;
    Some(option.split_at(name.len()))
}

fn within_root(path: &str) -> &str {
    path.trim_start_matches('/')
}

pub fn mount_all(mounts: &[Mount], sources: &Sources<'_>) -> io::Result<()> {
    let (root, others) = mounts.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    mount_one(root, NEW_ROOT, sources).step("mount the image as an overlay")?;
    std::env::set_current_dir(NEW_ROOT)?;
    for mount in others {
        mount_one(mount, within_root(&mount.destination), sources)
            .step(format_args!("mount {}", mount.destination))?;
    }
    // It had to take the mount points of those beneath it first.
    for mount in others.iter().filter(|mount| is_read_only_frame(mount)) {
        sys::restrict(within_root(&mount.destination), sys::READ_ONLY)?;
    }
    Ok(())
}

fn is_read_only_frame(mount: &Mount) -> bool {
    mount.kind == "tmpfs" && mount.options.iter().any(|option| option == "ro")
}

fn mount_one(mount: &Mount, target: &str, sources: &Sources<'_>) -> io::Result<()> {
    let mut flags = 0;
    let mut settings = Vec::new();
    for option in &mount.options {
        match option.as_str() {
            "ro" if is_read_only_frame(mount) => {}
            "ro" => flags |= sys::READ_ONLY,
            "nosuid" => flags |= sys::NO_SETUID,
            "nodev" => flags |= sys::NO_DEVICES,
            "noexec" => flags |= sys::NO_PROGRAMS,
            "bind" => {}
            "x-mount.mkdir" => std::fs::create_dir(target)?,
            other => settings.push(match overlay_part(other) {
                Some((name, layers)) => {
                    let layers: Vec<_> = layers
                        .split(':')
                        .map(|path| sources.name_of(path))
                        .collect();
                    format!("{name}{}", layers.join(":"))
                }
                None => other.to_owned(),
            }),
        }
    }
    if mount.kind != "bind" {
        return sys::mount(&mount.kind, target, flags, &settings.join(","));
    }
    sys::bind(&sources.name_of(&mount.source), target)?;
    sys::restrict(target, flags)
}

/// A path that this kernel lacks needs no cover.
fn unless_absent(result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other,
    }
}

pub fn make_read_only(path: &str) -> io::Result<()> {
    let target = within_root(path);
    let covered = sys::bind(target, target).and_then(|()| sys::restrict(target, sys::READ_ONLY));
    unless_absent(covered).step(format_args!("make {path} read-only"))
}

/// A file then reads as empty, and so does a directory.
pub fn mask(path: &str) -> io::Result<()> {
    let target = within_root(path);
    let covered = match sys::bind("dev/null", target) {
        Err(error) if error.kind() == io::ErrorKind::NotADirectory => {
            sys::mount("tmpfs", target, sys::READ_ONLY, "")
        }
        other => other,
    };
    unless_absent(covered).step(format_args!("mask {path}"))
}
