//! What we add to an image: the jailer, and a layer with the guest, a user, host names and the mount points.
//!
//! The layer lies over the image, so each of its directories hides a link of that name. It is made once for
//! each image and guest.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::owner::Owner;
use super::spec::DEVICES;
use super::store::Root;
use super::{Native, SUPPORT};
use crate::engine::guest::{GUEST, GUEST_HASH, GUEST_PATH, JAILER, Program};
use crate::state::files;
use crate::wire::etc::{self, ACCOUNT_TABLES, HOSTNAME, MAX_TABLE, SETTINGS};
use crate::wire::message::{HOME, WRITABLE};

const KERNELS_DIRS: [&str; 4] = ["/proc", "/sys", "/dev/pts", "/dev/shm"];
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("ptmx", "pts/ptmx"),
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
];

/// This release's directory, from the engine's.
pub fn own_dir() -> String {
    format!("{SUPPORT}/{GUEST_HASH:.16}")
}

/// A layer of ours that is being filled. Its paths are those of the container.
pub struct Layer {
    pub top: PathBuf,
    pub owner: Owner,
}

impl Layer {
    fn on_host(&self, path: &Path) -> PathBuf {
        self.top.join(path.strip_prefix("/").unwrap_or(path))
    }

    /// With those above it.
    pub fn add_directory(&self, path: impl AsRef<Path>) -> io::Result<()> {
        let above: Vec<_> = path.as_ref().ancestors().collect();
        for dir in above.into_iter().rev().map(|dir| self.on_host(dir)) {
            files::create_private_dir(&dir)?;
            fs::set_permissions(&dir, Permissions::from_mode(0o755))?;
            self.owner.give(&dir)?;
        }
        Ok(())
    }

    fn add_file(&self, path: &str, content: &str) -> io::Result<()> {
        let path = Path::new(path);
        self.add_directory(path.with_file_name(""))?;
        let mut file = File::create_new(self.on_host(path))?;
        file.set_permissions(Permissions::from_mode(0o644))?;
        if !content.is_empty() {
            file.write_all(content.as_bytes())?;
            file.sync_data()?;
        }
        self.owner.give(self.on_host(path))
    }
}

impl Native {
    pub(super) fn jailer(&self) -> io::Result<PathBuf> {
        self.installed(JAILER)
    }

    fn installed(&self, program: Program) -> io::Result<PathBuf> {
        let dir = self.dir.join(own_dir());
        let path = dir.join(program.name);
        if path.exists() {
            return Ok(path);
        }
        files::create_private_dir(&dir)?;
        let mut file = tempfile::NamedTempFile::new_in(dir)?;
        file.write_all(program.embedded)?;
        file.as_file()
            .set_permissions(Permissions::from_mode(0o755))?;
        file.as_file().sync_data()?;
        // A program can't be started while it is open for writing.
        file.into_temp_path().persist(&path)?;
        Ok(path)
    }

    /// The layer for the image whose files are in `root`, from the engine's directory.
    pub(super) fn support(
        &self,
        image_hex: &str,
        root: &str,
        is_build: bool,
    ) -> io::Result<String> {
        let name = format!(
            "{}/{image_hex}{}",
            own_dir(),
            if is_build { "-build" } else { "" }
        );
        let dir = self.dir.join(&name);
        if dir.exists() {
            return Ok(name);
        }
        let guest = self.installed(GUEST)?;
        let staged = tempfile::tempdir_in(self.dir.join(own_dir()))?;
        let layer = Layer {
            top: staged.path().into(),
            owner: self.owner,
        };
        add_frame(&layer, &guest)?;
        // A build keeps its own accounts, which it may add to.
        if !is_build {
            add_for_turns(&layer, &Root::open(&self.dir.join(root))?)?;
        }
        match fs::rename(staged.path(), &dir) {
            // Another run has made it meanwhile.
            Err(_) if dir.exists() => Ok(name),
            renamed => renamed.map(|()| name),
        }
    }
}

fn add_frame(layer: &Layer, guest: &Path) -> io::Result<()> {
    for dir in KERNELS_DIRS.into_iter().chain([HOME]) {
        layer.add_directory(dir)?;
    }
    for device in DEVICES {
        layer.add_file(&format!("/dev/{device}"), "")?;
    }
    for (name, target) in DEVICE_LINKS {
        std::os::unix::fs::symlink(target, layer.top.join("dev").join(name))?;
    }
    layer.add_file("/etc/hosts", &etc::hosts())?;
    layer.add_file("/etc/hostname", &format!("{HOSTNAME}\n"))?;
    layer.add_file("/etc/resolv.conf", "nameserver 127.0.0.1\n")?;
    let place = Path::new(GUEST_PATH);
    layer.add_directory(place.with_file_name(""))?;
    fs::hard_link(guest, layer.on_host(place))
}

fn add_for_turns(layer: &Layer, image: &Root) -> io::Result<()> {
    for dir in WRITABLE {
        layer.add_directory(dir)?;
    }
    for (table, fallback) in ACCOUNT_TABLES {
        let path = format!("/etc/{table}");
        let existing = image.read(&path, MAX_TABLE).unwrap_or(fallback.into());
        let existing = String::from_utf8_lossy(&existing);
        layer.add_file(
            &path,
            &etc::with_our_user(table, &existing, image.has("/bin/bash")),
        )?;
    }
    for (path, content) in SETTINGS {
        let path = format!("/etc/{path}");
        if !image.has(&path) {
            layer.add_file(&path, content)?;
        }
    }
    Ok(())
}
