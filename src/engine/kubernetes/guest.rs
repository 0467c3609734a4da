//! Brings the guest, and a package's tree, into a pod with no help from its image.

use std::io::{self, Read, Write};
use std::time::Duration;

use base64::Engine;
use serde_json::json;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::api::{CONFIG_MAPS, Detail, PODS};
use super::{Cluster, items, text};
use crate::engine::ROLE_LABEL;
use crate::engine::guest::{ASSEMBLER, GUEST, GUEST_HASH};
use crate::error::{Code, Context, Error, Result};
use crate::state::trees::Tree;
use crate::wire::message::TREE;
use crate::workspace::{self, Delivery};

const ROLE: &str = "guest";
/// A ConfigMap holds 1 MiB.
const PART: usize = 1_000_000;
const FILLED_WITHIN: Duration = Duration::from_secs(1800);

fn prefix() -> String {
    format!("agentnode-guest-{}-", &GUEST_HASH[..16])
}

impl Cluster {
    /// Returns the names of the ConfigMaps. All users of one version share them, so they have no owner.
    pub(super) async fn provide_guest(&self) -> Result<Vec<String>> {
        let architecture = self.architecture();
        let assembler = ASSEMBLER.load(&self.state, &architecture)?;
        let guest = GUEST.load(&self.state, &architecture)?;
        let parts = guest
            .chunks(PART)
            .enumerate()
            .map(|(number, part)| (number.to_string(), part));
        let provide = async |(file, content): (String, &[u8])| {
            let name = format!("{}{}-{file}", prefix(), architecture.replace('_', "-"));
            if self
                .api
                .get(CONFIG_MAPS, &name, Detail::Metadata)
                .await?
                .is_none()
            {
                let data = json!({file: base64::engine::general_purpose::STANDARD.encode(content)});
                let map = json!({"metadata": {"name": name, "labels": {ROLE_LABEL: ROLE}}, "immutable": true, "binaryData": data});
                self.create_when_there_is_room(CONFIG_MAPS, &map)
                    .await
                    .map_err(self.api.failed("store the guest"))?;
            }
            Ok::<_, Error>(name)
        };
        futures::future::try_join_all(
            parts
                .chain([(ASSEMBLER.name.into(), &*assembler)])
                .map(provide),
        )
        .await
    }

    pub(in crate::engine) async fn remove_support(&self, all: bool) -> Result<()> {
        let maps = self
            .api
            .list(
                CONFIG_MAPS,
                &format!("{ROLE_LABEL}={ROLE}"),
                Detail::Metadata,
            )
            .await?;
        let pods = self.api.list(PODS, ROLE_LABEL, Detail::Whole).await?;
        let sources = pods
            .iter()
            .flat_map(|pod| items(&pod["spec"]["volumes"]))
            .flat_map(|volume| items(&volume["projected"]["sources"]));
        let in_use: std::collections::HashSet<_> = sources
            .map(|source| text(&source["configMap"]["name"]))
            .collect();
        for name in maps.iter().map(|map| text(&map["metadata"]["name"])) {
            if (all || !name.starts_with(&prefix())) && !in_use.contains(name) {
                self.api.delete(CONFIG_MAPS, name).await?;
            }
        }
        Ok(())
    }

    /// Through the helper container, since the command's has the tree read-only.
    pub(super) async fn fill(&self, pod: &str, tree: &Tree) -> Result<()> {
        let delivery = Delivery {
            bundle: tree.verified(&self.state).await?,
            dir: TREE.into(),
            is_built: false,
        };
        let pipe = self.exec(pod, &["fill"]).await?;
        let mut guest = Flushing(SyncIoBridge::new(tokio::io::join(
            StreamReader::new(pipe.incoming),
            pipe.outgoing,
        )));
        let sending = tokio::task::spawn_blocking(move || {
            workspace::send(None, [&delivery], &[], &mut guest)
        });
        let step = || "cannot copy the package into the pod";
        let sent = tokio::time::timeout(FILLED_WITHIN, sending)
            .await
            .context(Code::EngineFailed, step)?;
        sent.context(Code::EngineFailed, step)?
            .context(Code::EngineFailed, step)
    }
}

/// A WebSocket keeps what is written until it is flushed.
struct Flushing<T>(T);

impl<T: Read> Read for Flushing<T> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl<T: Write> Write for Flushing<T> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let count = self.0.write(data)?;
        self.0.flush()?;
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
