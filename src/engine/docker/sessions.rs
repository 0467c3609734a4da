//! The volumes in which a session keeps its workspace, its `HOME`, and its services' directories.

use bollard::models::Mount;

use super::support::volume_mount;
use super::trees::TREE_LABEL;
use super::{Docker, SESSION_LABEL, failed, found};
use crate::error::Result;
use crate::policy::Name;
use crate::wire::message::{HOME, WORKSPACE, WRITABLE, is_kept_for_service};

const KEPT: [(&str, &str); 2] = [(WORKSPACE, "workspace"), (HOME, "home")];

fn volume_name(session: &Name, part: &str) -> String {
    format!("agentnode-session-{session}-{part}")
}

/// `None` for a directory that a session doesn't keep.
pub(super) fn volume_for(session: &Name, dir: &str) -> Option<String> {
    let part = match KEPT.iter().find(|(kept, _)| *kept == dir) {
        Some((_, part)) => part.to_string(),
        None if !WRITABLE.contains(&dir) && is_kept_for_service(dir) => {
            format!("of{}", dir.replace('/', "-"))
        }
        None => return None,
    };
    Some(volume_name(session, &part))
}

impl Docker {
    pub(super) fn session_mount(
        &self,
        session: &Name,
        dir: &str,
        copy_from_image: bool,
    ) -> Option<Mount> {
        let volume = volume_for(session, dir)?;
        let mut labels = self.labels("session", None);
        labels.insert(SESSION_LABEL.into(), session.to_string());
        Some(volume_mount(
            Some(&volume),
            dir,
            false,
            copy_from_image,
            &labels,
        ))
    }

    pub async fn has_session(&self, session: &Name) -> Result<bool> {
        let names = KEPT.map(|(_, part)| volume_name(session, part));
        let volumes = futures::future::try_join_all(
            names.iter().map(|name| self.client.inspect_volume(name)),
        )
        .await;
        Ok(found(volumes)
            .map_err(failed("inspect a volume"))?
            .is_some())
    }

    pub async fn remove_session(&self, session: &Name) -> Result<()> {
        for (_, part) in KEPT {
            self.remove_volume_once_free(&volume_name(session, part))
                .await
                .map_err(failed("remove a session's volume"))?;
        }
        Ok(())
    }

    pub async fn lasting_volumes(&self) -> Result<Vec<(String, String)>> {
        let mut all = Vec::new();
        for label in [SESSION_LABEL, TREE_LABEL] {
            all.extend(
                self.unused_volumes(label)
                    .await?
                    .into_iter()
                    .filter_map(|(name, mut labels)| Some((name, labels.remove(label)?))),
            );
        }
        Ok(all)
    }
}
