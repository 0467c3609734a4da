//! Pulls an image. A download that is cut goes on from where it was, in this command or in a later one.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use docker_credential::DockerCredential;
use futures::{StreamExt, TryStreamExt};
use reqwest::StatusCode;

use super::Store;
use super::formats::{Document, MAX_INDEXES, Manifest, Stored, check_digest, digest_in, digest_of};
use super::registry::{Registry, broken, read_document};
use super::unpack::{room_in, too_large};
use crate::engine::Progress;
use crate::policy::PullTarget;
use crate::state::files;

const AT_ONCE: usize = 3;
/// In a row, with no byte gained.
const MOST_FAILURES: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(200);

type Tell<'a, 'b> = &'a RefCell<&'b mut dyn FnMut(Progress)>;

struct Blob {
    digest: String,
    size: u64,
    path: PathBuf,
}

impl Store {
    /// Returns the digest of what the registry has under that name, which is worked out here.
    pub async fn pull(
        &self,
        target: &PullTarget,
        login: Option<DockerCredential>,
        progress: &mut dyn FnMut(Progress),
    ) -> io::Result<String> {
        let registry = Registry::connect(&target.repository, login).await?;
        let (names, manifest) = resolve(&registry, &target.version).await?;
        let digest = digest_in(&manifest.config)?;
        let configuration = read_document(registry.blob(&digest, 0).await?).await?;
        check_digest(&digest_of(&configuration), &digest)?;
        let image = Stored::of_configuration(&configuration)?;
        image.check_layer_count(manifest.layers.len())?;

        let dir = self.scratch_dir()?;
        let mut blobs = Vec::new();
        for layer in &manifest.layers {
            let digest = digest_in(layer)?;
            let path = dir.join(digest.trim_start_matches("sha256:"));
            blobs.push(Blob {
                digest,
                size: layer.size(),
                path,
            });
        }
        let tell = &RefCell::new(progress);
        let (had, wanted) = blobs.split_at(
            self.nearest(&image)
                .map_or(0, |nearest| nearest.layers.len()),
        );
        for blob in had {
            blob.tell(tell, "Already exists", blob.size);
        }
        let room = room_in(&dir)?;
        if wanted
            .iter()
            .fold(0, |sum, blob| blob.size.saturating_add(sum))
            > room
        {
            return Err(too_large(room));
        }
        // An image may have one layer twice.
        let distinct: BTreeMap<_, _> = wanted.iter().map(|blob| (&blob.digest, blob)).collect();
        let downloads =
            futures::stream::iter(distinct.values()).map(|blob| blob.download(&registry, tell));
        downloads
            .buffer_unordered(AT_ONCE)
            .try_collect::<()>()
            .await?;

        let (store, added) = (self.clone(), image.clone());
        let paths: Vec<_> = blobs.iter().map(|blob| blob.path.clone()).collect();
        let unpacking = tokio::task::spawn_blocking(move || {
            store.add(&added, |place| File::open(&paths[place]))
        });
        let unpacked = unpacking.await?;
        for blob in distinct.values() {
            let _ = fs::remove_file(&blob.path);
        }
        unpacked?;
        for blob in distinct.values() {
            blob.tell(tell, "Pull complete", blob.size);
        }
        for name in &names {
            self.add_name(name, &image)?;
        }
        names
            .into_iter()
            .next()
            .ok_or(ErrorKind::InvalidData.into())
    }
}

/// Returns the digest of each document on the way to this machine's manifest, and that manifest.
async fn resolve(registry: &Registry, version: &str) -> io::Result<(Vec<String>, Box<Manifest>)> {
    let mut version = version.to_owned();
    let mut names = Vec::new();
    for _ in 0..=MAX_INDEXES {
        let json = registry.manifest(&version).await?;
        let digest = names.push_mut(digest_of(&json));
        if version.contains(':') {
            check_digest(digest, &version)?;
        }
        match Document::parse(&json)? {
            Document::Index(entries) => version = digest_in(&entries[0])?,
            Document::Manifest(manifest) => return Ok((names, manifest)),
        }
    }
    Err(io::Error::other("its indexes are nested more than 4 deep"))
}

impl Blob {
    fn tell(&self, tell: Tell<'_, '_>, status: &str, done: u64) {
        (tell.borrow_mut())(Progress::Layer {
            id: self.digest["sha256:".len()..][..12].into(),
            status: status.into(),
            bytes: Some((done, self.size)),
        });
    }

    fn downloaded(&self) -> u64 {
        self.path.metadata().map_or(0, |file| file.len())
    }

    async fn download(&self, registry: &Registry, tell: Tell<'_, '_>) -> io::Result<()> {
        let mut may_be_stale = self.downloaded() > 0;
        loop {
            self.download_rest(registry, tell).await?;
            self.tell(tell, "Unpacking", self.size);
            let Err(wrong) = check_digest(&digest_of_file(&self.path).await?, &self.digest) else {
                return Ok(());
            };
            fs::remove_file(&self.path)?;
            // An earlier command's part may have been damaged since.
            if !std::mem::take(&mut may_be_stale) {
                return Err(io::Error::other(format!(
                    "a layer is not what its manifest names: {wrong}"
                )));
            }
        }
    }

    async fn download_rest(&self, registry: &Registry, tell: Tell<'_, '_>) -> io::Result<()> {
        let mut failures = 0;
        let mut furthest = self.downloaded();
        loop {
            let error = match self.append(registry, tell).await {
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => error,
                done => return done,
            };
            failures = if self.downloaded() > furthest {
                1
            } else {
                failures + 1
            };
            furthest = furthest.max(self.downloaded());
            if failures == MOST_FAILURES {
                return Err(error);
            }
            self.tell(tell, "Retrying", self.downloaded());
            tokio::time::sleep(FIRST_PAUSE * (1 << (failures - 1))).await;
        }
    }

    async fn append(&self, registry: &Registry, tell: Tell<'_, '_>) -> io::Result<()> {
        let mut file = files::private_options()
            .append(true)
            .create(true)
            .open(&self.path)?;
        let mut done = self.downloaded();
        if done >= self.size {
            return Ok(());
        }
        let mut reply = registry.blob(&self.digest, done).await?;
        if reply.status() != StatusCode::PARTIAL_CONTENT {
            file.set_len(0)?;
            done = 0;
        }
        while let Some(chunk) = reply.chunk().await.map_err(broken)? {
            done += chunk.len() as u64;
            if done > self.size {
                fs::remove_file(&self.path)?;
                return Err(io::Error::other("a layer is larger than its manifest says"));
            }
            file.write_all(&chunk)?;
            self.tell(tell, "Downloading", done);
        }
        if done < self.size {
            return Err(io::Error::new(
                ErrorKind::ConnectionAborted,
                "a layer ended early",
            ));
        }
        Ok(())
    }
}

async fn digest_of_file(path: &Path) -> io::Result<String> {
    let mut file = File::open(path)?;
    let hex = tokio::task::spawn_blocking(move || files::sha256_of(&mut file)).await??;
    Ok(format!("sha256:{hex}"))
}
