//! Makes an image of a build: its base, and what its overlay took as one more layer.
//!
//! A process of the build may still be changing those files. So they are only read, through handles that can't
//! lead out of them, into a layer, which is then unpacked as any other is.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufWriter, Read, Seek};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cap_fs_ext::{DirExt, FollowSymlinks, OpenOptionsFollowExt, OpenOptionsSyncExt};
use cap_std::fs::{
    Dir, FileTypeExt, Metadata, MetadataExt, OpenOptions, Permissions, PermissionsExt,
};
use serde_json::json;
use tar::{EntryType, Header};

use super::Store;
use super::formats::Stored;
use super::unpack::{OPAQUE, WHITEOUT, room_in, too_large};
use crate::policy::Pin;
use crate::state::files;
use crate::state::pins::ImageConfig;

/// They hold mount points, and nothing of an image's.
const LEFT_OUT: [&str; 3] = ["dev", "proc", "sys"];

impl Store {
    /// `env` is what the build's steps set. Returns the new image's ID.
    pub fn commit(
        &self,
        base: &Stored,
        upper: &Path,
        config: &ImageConfig,
        env: &[(String, String)],
    ) -> io::Result<Pin> {
        let scratch = self.scratch_dir()?;
        let mut writer = LayerWriter {
            upper: Dir::open_ambient_dir(upper, cap_std::ambient_authority())?,
            out: tar::Builder::new(BufWriter::new(tempfile::tempfile_in(&scratch)?)),
            first_names: HashMap::new(),
            room: room_in(&scratch)? / 2,
            bytes: 0,
        };
        writer.add_all()?;
        let mut layer = writer.out.into_inner()?.into_inner()?;
        layer.rewind()?;
        let mut layers = base.layers.clone();
        layers.push(format!("sha256:{}", files::sha256_of(&mut layer)?));

        let mut variables = base.env.clone();
        for (name, value) in env {
            variables.retain(|pair| pair.split('=').next() != Some(name));
            variables.push(format!("{name}={value}"));
        }
        let volumes: HashMap<_, _> = config.volumes.iter().map(|dir| (dir, json!({}))).collect();
        let configuration = json!({
            "created": jiff::Timestamp::now(),
            "architecture": base.architecture,
            "os": "linux",
            "config": {
                "Env": variables,
                "Entrypoint": config.entrypoint,
                "Cmd": config.command,
                "WorkingDir": config.workdir,
                "User": config.user,
                "Volumes": volumes,
            },
            "rootfs": {"type": "layers", "diff_ids": layers},
        });
        let image = Stored::of_configuration(configuration.to_string().as_bytes())?;
        self.add(&image, |place| {
            if place < base.layers.len() {
                return Err(io::Error::other("the build's base is gone"));
            }
            (&layer).rewind().map(|()| &layer)
        })?;
        Ok(image.id)
    }
}

struct LayerWriter {
    upper: Dir,
    out: tar::Builder<BufWriter<File>>,
    /// By inode, for the files that have several names.
    first_names: HashMap<u64, PathBuf>,
    room: u64,
    bytes: u64,
}

fn header_of(kind: EntryType, found: &Metadata) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(found.mode() & 0o7777);
    header.set_mtime(found.mtime().try_into().unwrap_or(0));
    header.set_size(0);
    header
}

impl LayerWriter {
    fn add_all(&mut self) -> io::Result<()> {
        let mut pending = vec![PathBuf::from(".")];
        while let Some(path) = pending.pop() {
            let dir = self.upper.open_dir_nofollow(&path)?;
            if is_opaque(&dir) {
                self.add_marker(&path.join(OPAQUE), &dir.dir_metadata()?)?;
            }
            for entry in dir.entries()? {
                let name = entry?.file_name();
                let path = path.join(&name);
                let is_left_out = LEFT_OUT.iter().any(|top| path == Path::new(".").join(top));
                if is_left_out || name.as_bytes().starts_with(WHITEOUT.as_bytes()) {
                    continue;
                }
                let found = dir.symlink_metadata(&name)?;
                if found.is_dir() {
                    pending.push(path.clone());
                }
                let added = self.add(&dir, name.as_ref(), &path, &found);
                added.map_err(|cause| io::Error::other(format!("{}: {cause}", path.display())))?;
            }
        }
        Ok(())
    }

    fn add_marker(&mut self, path: &Path, found: &Metadata) -> io::Result<()> {
        self.out
            .append_data(&mut header_of(EntryType::Regular, found), path, io::empty())
    }

    fn add(&mut self, dir: &Dir, name: &Path, path: &Path, found: &Metadata) -> io::Result<()> {
        if found.is_symlink() {
            let target = dir.read_link_contents(name)?;
            return self
                .out
                .append_link(&mut header_of(EntryType::Symlink, found), path, target);
        }
        // That is how an overlay marks a deletion. A build can make no other device.
        if found.file_type().is_char_device() {
            let mut marker = std::ffi::OsString::from(WHITEOUT);
            marker.push(name);
            return self.add_marker(&path.with_file_name(marker), found);
        }
        // The build's root could read it, and we have no such capability.
        let needed = if found.is_dir() { 0o500 } else { 0o400 };
        if found.mode() & needed != needed {
            dir.set_permissions(name, Permissions::from_mode(found.mode() | needed))?;
        }
        if found.is_dir() {
            return self.out.append_data(
                &mut header_of(EntryType::Directory, found),
                path,
                io::empty(),
            );
        }
        if found.is_file() {
            return self.add_file(dir, name, path, found);
        }
        Ok(())
    }

    fn add_file(
        &mut self,
        dir: &Dir,
        name: &Path,
        path: &Path,
        found: &Metadata,
    ) -> io::Result<()> {
        if let Some(first) = self.first_names.get(&found.ino()) {
            return self
                .out
                .append_link(&mut header_of(EntryType::Link, found), path, first);
        }
        if found.nlink() > 1 {
            self.first_names.insert(found.ino(), path.into());
        }
        self.bytes = self.bytes.saturating_add(found.len());
        if self.bytes > self.room {
            return Err(too_large(self.room));
        }
        let file = dir.open_with(
            name,
            OpenOptions::new()
                .read(true)
                .follow(FollowSymlinks::No)
                .nonblock(true),
        )?;
        let mut header = header_of(EntryType::Regular, found);
        header.set_size(found.len());
        let mut content = file.take(found.len());
        self.out.append_data(&mut header, path, &mut content)?;
        if content.limit() > 0 {
            return Err(io::Error::other("it changed while it was being read"));
        }
        Ok(())
    }
}

/// Whether it was removed and made again, and so hides all that the base has there.
fn is_opaque(dir: &Dir) -> bool {
    let mut value = [0; 1];
    let readable = dir.open(".");
    readable.is_ok_and(|dir| rustix::fs::fgetxattr(dir, "user.overlay.opaque", &mut value).is_ok())
        && value == *b"y"
}
