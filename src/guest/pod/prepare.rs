//! A pod's first container: lays the volumes out, and may take the network down. It runs nothing of the image.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;

use crate::wire::etc::{self, ACCOUNT_TABLES, MAX_TABLE, SETTINGS, USER_ID};
use crate::wire::message::{LASTING, WRITABLE, is_kept_for_service};
use crate::wire::pod::{
    self, CLOSED_DIR, GUEST_DIR, NOT_SEALED, SCRATCH, SESSION, TERMINATION_LOG, TREE_DIR,
};
use crate::{surroundings, sys};

/// `more_writable` are a service's own directories.
pub fn run(takes_network_down: bool, more_writable: &[&str]) -> io::Result<()> {
    if takes_network_down {
        for name in surroundings::interfaces_up()? {
            if let Err(error) = sys::take_down(&name) {
                eprintln!("cannot take the network down: {error}");
                #[expect(clippy::disallowed_methods, reason = "the host reads this status")]
                std::process::exit(NOT_SEALED.into());
            }
        }
    }
    let scratch = Path::new(SCRATCH);
    for dir in WRITABLE {
        let is_kept = LASTING.contains(&dir) && Path::new(SESSION).exists();
        let path = Path::new(if is_kept { SESSION } else { SCRATCH }).join(pod::part_for(dir));
        make_users(&path, if dir.ends_with("/tmp") { 0o1777 } else { 0o755 })?;
    }
    for dir in more_writable {
        let is_kept = is_kept_for_service(dir) && Path::new(SESSION).exists();
        let path =
            Path::new(if is_kept { SESSION } else { SCRATCH }).join(pod::part_for_service(dir));
        make_users(&path, 0o700)?;
    }
    make_users(&scratch.join(TREE_DIR), 0o755)?;
    for (table, fallback) in ACCOUNT_TABLES {
        let mut existing = String::new();
        let read = File::open(format!("/etc/{table}"))
            .and_then(|file| file.take(MAX_TABLE as u64).read_to_string(&mut existing));
        let existing = read.map_or(fallback, |_| &existing);
        fs::write(
            scratch.join(table),
            etc::with_our_user(table, existing, Path::new("/bin/bash").is_file()),
        )?;
    }
    for (path, content) in SETTINGS {
        let own = fs::read(format!("/etc/{path}"));
        fs::write(
            scratch.join(pod::part_for(path)),
            own.unwrap_or(content.into()),
        )?;
    }
    fs::write(scratch.join("hosts"), etc::hosts())?;
    fs::create_dir(scratch.join(GUEST_DIR))?;
    fs::rename(scratch.join("guest"), scratch.join(GUEST_DIR).join("guest"))?;
    fs::create_dir(scratch.join(CLOSED_DIR))?;
    File::create(scratch.join(CLOSED_DIR).join(TERMINATION_LOG))?;
    fs::set_permissions(scratch.join(CLOSED_DIR), Permissions::from_mode(0o000))
}

/// A volume's own top belongs to root, and git would not work there.
fn make_users(dir: &Path, mode: u32) -> io::Result<()> {
    if dir.exists() {
        return Ok(());
    }
    // Named last, so that a session never keeps one that is half made.
    let new = dir.with_extension(format!(
        "{:?}",
        std::time::UNIX_EPOCH.elapsed().unwrap_or_default()
    ));
    fs::create_dir(&new)?;
    fs::set_permissions(&new, Permissions::from_mode(mode))?;
    chown(&new, Some(USER_ID), Some(USER_ID))?;
    fs::rename(new, dir)
}
