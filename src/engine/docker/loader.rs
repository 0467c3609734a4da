//! A container that is never started. The engine reads and writes files only through a container.

use std::io::Read;

use bollard::models::{ContainerCreateBody, HostConfig};
use bollard::query_parameters::{
    ContainerArchiveInfoOptions, CreateContainerOptions, DownloadFromContainerOptions,
    UploadToContainerOptions,
};
use futures::TryStreamExt;
use tokio_util::io::ReaderStream;

use super::archive::Archive;
use super::{Docker, failed, found};
use crate::error::Result;
use crate::state::lease::Lease;

/// The directory bit in the modes that the engine reports, which are Go's.
const GO_DIRECTORY: u32 = 1 << 31;

const LARGE_UPLOAD_WITHIN: std::time::Duration = std::time::Duration::from_secs(1800);

pub struct Loader<'a> {
    engine: &'a Docker,
    id: String,
}

/// What is at a path. Only its first entries are read.
pub struct Found {
    pub first: tar::Header,
    pub content: Vec<u8>,
    pub has_children: bool,
}

impl Docker {
    /// If the caller fails before `remove`, the clean-up of the lease's turn removes it.
    pub(super) async fn loader(
        &self,
        lease: &Lease,
        image: &str,
        host_config: HostConfig,
    ) -> Result<Loader<'_>> {
        let body = ContainerCreateBody {
            image: Some(image.to_owned()),
            entrypoint: Some(vec!["/never-started".into()]),
            network_disabled: Some(true),
            labels: Some(self.labels("loader", Some(&lease.turn))),
            host_config: Some(HostConfig {
                network_mode: Some("none".into()),
                ..host_config
            }),
            ..Default::default()
        };
        lease.touch();
        let created = self
            .client
            .create_container(None::<CreateContainerOptions>, body)
            .await;
        Ok(Loader {
            engine: self,
            id: created.map_err(failed("create a container"))?.id,
        })
    }
}

impl Loader<'_> {
    pub async fn has_file(&self, path: &str) -> Result<bool> {
        let options = ContainerArchiveInfoOptions { path: path.into() };
        let stat = found(
            self.engine
                .client
                .get_container_archive_info(&self.id, Some(options))
                .await,
        );
        Ok(stat
            .map_err(failed("look into the image"))?
            .is_some_and(|stat| stat.file_mode & GO_DIRECTORY == 0))
    }

    /// `None` if nothing is there, or if a file is larger than `limit`.
    pub async fn read(&self, path: &str, limit: usize) -> Result<Option<Found>> {
        let options = DownloadFromContainerOptions { path: path.into() };
        let mut chunks = Box::pin(
            self.engine
                .client
                .download_from_container(&self.id, Some(options)),
        );
        let mut bytes = Vec::new();
        while bytes.len() < limit {
            match found(chunks.try_next().await).map_err(failed("read from the image"))? {
                Some(Some(chunk)) => bytes.extend_from_slice(&chunk),
                _ => break,
            }
        }
        Ok(first_entry(&bytes))
    }

    pub async fn write(&self, dir: &str, archive: Archive) -> Result<()> {
        let options = UploadToContainerOptions {
            path: dir.into(),
            ..Default::default()
        };
        let upload = self.engine.client.upload_to_container(
            &self.id,
            Some(options),
            bollard::body_full(archive.finish()?),
        );
        upload.await.map_err(failed("fill a volume"))
    }

    pub async fn write_from(&self, dir: &str, bundle: std::fs::File) -> Result<()> {
        let options = UploadToContainerOptions {
            path: dir.into(),
            ..Default::default()
        };
        let body = bollard::body_try_stream(ReaderStream::with_capacity(
            tokio::fs::File::from_std(bundle),
            256 << 10,
        ));
        let patient = self.engine.client.clone().with_timeout(LARGE_UPLOAD_WITHIN);
        patient
            .upload_to_container(&self.id, Some(options), body)
            .await
            .map_err(failed("fill a volume"))
    }

    pub async fn remove(self) -> Result<()> {
        self.engine.remove_container(&self.id).await
    }
}

fn first_entry(bytes: &[u8]) -> Option<Found> {
    let mut archive = tar::Archive::new(bytes);
    let mut entries = archive.entries().ok()?;
    let mut entry = entries.next()?.ok()?;
    let mut content = Vec::new();
    entry.read_to_end(&mut content).ok()?;
    let first = entry.header().clone();
    let whole = content.len() as u64 == entry.size();
    whole.then(|| Found {
        first,
        content,
        has_children: entries.next().is_some(),
    })
}
