//! Removes what turns made. Each thing is first moved to the trash, which is quick and atomic.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use super::launch::{let_run, start};
use super::store::dir_of_image;
use super::trial::EMPTY_IMAGE;
use super::{CONTAINERS, Native, SUPPORT, TRASH, entries_in, failed, lock_once_free, support};
use crate::error::Result;
use crate::policy::{Name, Pin};
use crate::state::files;

/// Starts the name of a container's directory in the trash. Only its plan can be trusted.
const OF_CONTAINER: &str = "container-";
/// An image's last container may still be on its way out.
const FREE_WITHIN: Duration = Duration::from_secs(5);

impl Native {
    /// Returns its name in the trash, or `None` if it isn't there.
    fn move_to_trash(&self, dir: &Path, prefix: &str) -> io::Result<Option<String>> {
        if !dir.exists() {
            return Ok(None);
        }
        let name = format!("{prefix}{}", Name::random());
        // On a full disk that can't be made, so it is made with the engine's first container.
        files::create_private_dir(&self.dir.join(TRASH))?;
        match fs::rename(dir, self.dir.join(TRASH).join(&name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            moved => moved.map(|()| Some(name)),
        }
    }

    /// Returns the command that deletes it, or `None` if it isn't there.
    pub(super) fn throw_away(&self, dir: &Path, prefix: &str) -> io::Result<Option<Command>> {
        let name = self.move_to_trash(dir, prefix)?;
        name.map(|name| self.deleter_of(&name)).transpose()
    }

    fn deleter_of(&self, name: &str) -> io::Result<Command> {
        let verb = if name.starts_with(OF_CONTAINER) {
            "remove-container"
        } else {
            "remove"
        };
        let mut jailer = self.jailer_command()?;
        jailer.args([verb, &format!("{TRASH}/{name}")]);
        Ok(jailer)
    }

    /// A jailer that has it locked will delete it.
    fn have_deleted(&self, name: &str) -> io::Result<()> {
        let is_free =
            File::open(self.dir.join(TRASH).join(name)).is_ok_and(|dir| dir.try_lock().is_ok());
        leave_to(is_free.then(|| self.deleter_of(name)).transpose()?)
    }

    /// Whether it is gone.
    pub(super) async fn remove_once_free(
        &self,
        dir: &Path,
        patience: Duration,
    ) -> io::Result<bool> {
        let lock = match lock_once_free(dir, patience).await {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(true),
            lock => lock?,
        };
        if lock.is_none() {
            return Ok(false);
        }
        let deleter = self.throw_away(dir, "")?;
        drop(lock);
        carry_out(deleter).await.map(|()| true)
    }

    /// Returns when its processes and its files are gone.
    pub(in crate::engine) async fn remove_container(&self, id: &str) -> Result<()> {
        let dir = self.dir.join(CONTAINERS).join(id);
        Self::end_if_spare(&dir);
        let removing = async { carry_out(self.throw_away(&dir, OF_CONTAINER)?).await };
        removing.await.map_err(failed("remove a container"))
    }

    /// For one that a turn had. Its files go when it has ended, and nobody waits for that.
    pub(in crate::engine) fn discard_container(&self, id: &str) -> Result<()> {
        let discarding =
            || match self.move_to_trash(&self.dir.join(CONTAINERS).join(id), OF_CONTAINER)? {
                Some(name) => self.have_deleted(&name),
                None => Ok(()),
            };
        discarding().map_err(failed("remove a container"))
    }

    pub(in crate::engine) async fn clean_up(&self, turn: &Name) -> Result<()> {
        // Whoever was to delete one of these may have been killed.
        for name in entries_in(&self.dir.join(TRASH)) {
            let _ = self.have_deleted(&name);
        }
        self.remove_container(turn.as_str()).await
    }

    pub(in crate::engine) async fn turns_present(&self) -> Result<BTreeSet<Name>> {
        Ok(files::names_in(&self.dir.join(CONTAINERS))
            .into_iter()
            .collect())
    }

    /// Removes `all` of our layers, or those of images that are gone and of other releases. One that is in use
    /// stays, and one that is needed again is made again. It also empties the trash.
    pub(in crate::engine) async fn remove_support(&self, all: bool) -> Result<()> {
        let removing = async {
            for release in entries_in(&self.dir.join(SUPPORT)) {
                self.remove_layers_in(&format!("{SUPPORT}/{release}"), all)
                    .await?;
            }
            for name in entries_in(&self.dir.join(TRASH)) {
                carry_out(Some(self.deleter_of(&name)?)).await?;
            }
            Ok(())
        };
        removing.await.map_err(failed("clear up"))
    }

    async fn remove_layers_in(&self, release: &str, all: bool) -> io::Result<()> {
        let is_ours = release == support::own_dir();
        let dir = self.dir.join(release);
        let mut is_in_use = is_ours;
        for name in entries_in(&dir) {
            // Another run may be about to make its trial on that one.
            let has_image = name == EMPTY_IMAGE
                || self
                    .dir
                    .join(dir_of_image(name.trim_end_matches("-build")))
                    .exists();
            // One whose name starts with a dot is being made.
            if !name.starts_with('.') && dir.join(&name).is_dir() && (all || !is_ours || !has_image)
            {
                is_in_use |= !self
                    .remove_once_free(&dir.join(name), Duration::ZERO)
                    .await?;
            }
        }
        if !is_in_use {
            self.remove_once_free(&dir, Duration::ZERO).await?;
        }
        Ok(())
    }

    /// Whether it is gone. One that a container has stays.
    pub async fn remove_image(&self, image: &Pin, waits: bool) -> bool {
        let patience = if waits { FREE_WITHIN } else { Duration::ZERO };
        let dir = self.dir.join(dir_of_image(image.digest()));
        let is_gone =
            !dir.is_symlink() && self.remove_once_free(&dir, patience).await.unwrap_or(false);
        self.store().remove_names_of_nothing();
        is_gone
    }
}

/// Starts it, and doesn't wait.
pub fn leave_to(deleter: Option<Command>) -> io::Result<()> {
    if let Some(mut deleter) = deleter {
        let_run(start(&mut deleter)?);
    }
    Ok(())
}

async fn carry_out(deleter: Option<Command>) -> io::Result<()> {
    let Some(mut deleter) = deleter else {
        return Ok(());
    };
    let running = start(deleter.stderr(Stdio::piped()))?;
    let ended = tokio::task::spawn_blocking(|| running.wait_with_output()).await??;
    if ended.status.success() {
        return Ok(());
    }
    Err(io::Error::other(
        String::from_utf8_lossy(&ended.stderr).trim(),
    ))
}
