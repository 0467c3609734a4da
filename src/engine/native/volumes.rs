//! The directories that a container gets: its own, and those that last, of sessions and of built trees.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use sha2::{Digest, Sha256};

use super::spec::Volume;
use super::store::{Root, Unpacker, dir_of_image};
use super::support::Layer;
use super::{Native, VOLUMES, entries_in, failed, lock_once_free};
use crate::blocking;
use crate::engine::{Image, Launch};
use crate::error::{Code, Error, Result};
use crate::policy::Name;
use crate::state::files;
use crate::state::lease::Lease;
use crate::state::trees::{Tree, TreeVolume};
use crate::wire::message::{HOME, LASTING, TREE, WORKSPACE, WRITABLE, is_kept_for_service};

/// In a container's directory. The first can be kept for a later turn, and no container sees it.
pub const COPY: &str = "copy";
pub const WORKSPACE_IN_CONTAINER: &str = "copy/workspace";
pub const UPPER: &str = "upper";
const SESSION: &str = "agentnode-session-";
const TREE_VOLUME: &str = "agentnode-tree-";
/// A service's directory must not cover any of these.
const OURS: [&str; 5] = ["/proc", "/sys", "/dev", "/etc/agentnode", TREE];
/// For a volume whose last container may still be on its way out.
const FREE_WITHIN: Duration = Duration::from_secs(5);

/// Its paths start at the engine's directory. `Parts` and `Plan` describe the fields.
#[derive(Default)]
pub struct Layout {
    pub image: String,
    pub layers: Vec<String>,
    pub build: Option<[String; 2]>,
    pub volumes: Vec<Volume>,
    pub directories: Vec<(String, u32)>,
    pub held: Vec<String>,
}

impl Layout {
    pub fn add_writable(&mut self, source: String, destination: &str) {
        let mode = match destination {
            // A database refuses a directory that others can read.
            _ if !WRITABLE.contains(&destination) => 0o700,
            _ if destination.ends_with("/tmp") => 0o1777,
            _ => 0o755,
        };
        self.directories.push((source.clone(), mode));
        self.volumes.push(Volume {
            source,
            destination: destination.into(),
            is_writable: true,
        });
    }

    fn hold(&mut self, dir: String) {
        self.directories.push((dir.clone(), 0o755));
        self.held.push(dir);
    }
}

/// The name of what is mounted at `dir`.
pub fn part_for(dir: &str) -> String {
    match dir {
        WORKSPACE => "workspace".into(),
        HOME => "home".into(),
        _ => hex::encode(&Sha256::digest(dir)[..8]),
    }
}

fn session_volume(session: &Name) -> String {
    format!("{SESSION}{session}")
}

impl Native {
    /// For the container whose directory is `own`.
    pub(super) fn layout(&self, launch: &Launch<'_>, own: &str) -> io::Result<Layout> {
        let image = dir_of_image(&launch.image.id);
        let root = format!("{image}/root");
        let support = self.support(
            launch.image.id.trim_start_matches("sha256:"),
            &root,
            launch.is_build,
        )?;
        let mut layout = Layout {
            image: launch.image.id.clone(),
            layers: vec![support.clone(), root.clone()],
            held: vec![support, image],
            ..Layout::default()
        };
        if launch.is_build {
            let parts = [UPPER, "work"].map(|part| format!("{own}/{part}"));
            layout
                .directories
                .extend(parts.clone().map(|part| (part, 0o755)));
            layout.build = Some(parts);
            // That keeps what we put there out of the image.
            layout.add_writable(format!("{own}/home"), HOME);
            return Ok(layout);
        }

        let session = launch
            .session
            .map(|id| format!("{VOLUMES}/{}", session_volume(id)));
        if session.is_some() || launch.tree_volume.is_some() {
            files::create_private_dir(&self.dir.join(VOLUMES))?;
        }
        layout.hold(session.clone().unwrap_or(format!("{own}/{COPY}")));
        let source = |dir: &str, lasts: bool| match &session {
            Some(session) if lasts => format!("{session}/{}", part_for(dir)),
            _ if dir == WORKSPACE => format!("{own}/{WORKSPACE_IN_CONTAINER}"),
            _ => format!("{own}/{}", part_for(dir)),
        };
        for dir in WRITABLE {
            layout.add_writable(source(dir, LASTING.contains(&dir)), dir);
        }
        let usual = layout.volumes.len();
        for dir in launch.more_writable {
            let place = place_for(dir, &self.dir.join(&root))?;
            layout.add_writable(source(dir, is_kept_for_service(dir)), &place);
        }
        if let Some(tree) = launch.tree_volume {
            let source = format!("{VOLUMES}/{}", tree.volume);
            layout.hold(source.clone());
            layout.volumes.push(Volume {
                source,
                destination: TREE.into(),
                is_writable: false,
            });
        }
        if layout.volumes.len() > usual {
            self.add_mount_points(&mut layout, usual, format!("{own}/points"))?;
        }
        Ok(layout)
    }

    /// A layer of the container's own, for the volumes from `first` on.
    fn add_mount_points(&self, layout: &mut Layout, first: usize, name: String) -> io::Result<()> {
        let layer = Layer {
            top: self.dir.join(&name),
            owner: self.owner,
        };
        for volume in &layout.volumes[first..] {
            let place = Path::new(&volume.destination);
            // What a process has written in the outer one could lead the mount elsewhere.
            let covers = |other: &&Volume| {
                place != Path::new(&other.destination) && place.starts_with(&other.destination)
            };
            if let Some(outer) = layout.volumes.iter().find(covers) {
                let (inner, outer) = (&volume.destination, &outer.destination);
                return Err(io::Error::other(format!(
                    "{inner} is within {outer}, and so is writable already"
                )));
            }
            layer.add_directory(place)?;
        }
        layout.layers.insert(0, name);
        Ok(())
    }

    fn volume_dir(&self, name: &str) -> PathBuf {
        self.dir.join(VOLUMES).join(name)
    }

    pub(in crate::engine) async fn has_session(&self, session: &Name) -> Result<bool> {
        let volume = self.volume_dir(&session_volume(session));
        Ok(LASTING
            .iter()
            .all(|dir| volume.join(part_for(dir)).exists()))
    }

    pub(in crate::engine) async fn remove_session(&self, session: &Name) -> Result<()> {
        let removed = self
            .remove_once_free(&self.volume_dir(&session_volume(session)), FREE_WITHIN)
            .await;
        if removed.map_err(failed("remove a session's volume"))? {
            return Ok(());
        }
        Err(Error::new(
            Code::EngineFailed,
            "a container still has the session's volume",
        ))
    }

    pub(in crate::engine) async fn lasting_volumes(&self) -> Result<Vec<(String, String)>> {
        let mut unused = Vec::new();
        for name in entries_in(&self.dir.join(VOLUMES)) {
            let tree = name
                .strip_prefix(TREE_VOLUME)
                .and_then(|rest| rest.split('-').next());
            if let Some(owner) = name.strip_prefix(SESSION).or(tree).map(String::from)
                && let Ok(Some(_)) = lock_once_free(&self.volume_dir(&name), Duration::ZERO).await
            {
                unused.push((name, owner));
            }
        }
        Ok(unused)
    }

    pub(in crate::engine) async fn remove_volume_if_unused(&self, name: &str) -> bool {
        let removed = self
            .remove_once_free(&self.volume_dir(name), Duration::ZERO)
            .await;
        removed.unwrap_or(false)
    }

    /// Returns the name of a new volume that holds the tree's `bundle`.
    pub(in crate::engine) async fn fill_tree_volume(
        &self,
        tree: &Tree,
        bundle: File,
        _: &Lease,
        _: &Image,
    ) -> Result<TreeVolume> {
        let name = format!("{TREE_VOLUME}{}-{}", tree.sha256, Name::random());
        let (dir, owner) = (self.own_dir(VOLUMES)?.join(&name), self.owner);
        blocking::run(move || {
            let filled =
                Unpacker::create(&dir, owner).and_then(|mut unpacker| unpacker.add_plain(bundle));
            filled.map_err(failed("fill a package's volume"))
        })
        .await?;
        Ok(TreeVolume::in_volume(name))
    }

    /// One that is still in use after `patience` stays.
    pub(in crate::engine) async fn remove_volumes_of_tree(
        &self,
        tree: &Tree,
        waits: bool,
    ) -> Result<()> {
        let start = format!("{TREE_VOLUME}{}-", tree.sha256);
        let patience = if waits { FREE_WITHIN } else { Duration::ZERO };
        for name in entries_in(&self.dir.join(VOLUMES)) {
            if name.starts_with(&start) {
                let _ = self
                    .remove_once_free(&self.volume_dir(&name), patience)
                    .await;
            }
        }
        Ok(())
    }
}

/// Where a service's directory really is, as `/var/run` leads to `/run`.
fn place_for(dir: &str, root: &Path) -> io::Result<String> {
    let place = Root::open(root)?.real_path(Path::new(dir))?;
    match place.to_str() {
        Some(text)
            if !OURS
                .iter()
                .any(|ours| place.starts_with(ours) || Path::new(ours).starts_with(&place)) =>
        {
            Ok(text.into())
        }
        _ => Err(io::Error::other(format!(
            "{dir} leads to {}, which can't be writable",
            place.display()
        ))),
    }
}
