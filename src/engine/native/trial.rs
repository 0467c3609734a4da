//! Finds out whether this machine lets us make a container, by making one that has nothing but the guest.

use std::fs;
use std::io;
use std::process::Stdio;

use super::control_groups::ControlGroups;
use super::launch::start;
use super::volumes::{Layout, part_for};
use super::{Native, TRASH, describe, failed, kernel_setting};
use crate::engine::guest::GUEST_HASH;
use crate::error::{Code, Error, Result};
use crate::policy::Limits;
use crate::state::files;
use crate::wire::message::WRITABLE;

/// It holds the circumstances of the last trial, if that passed.
const PASSED: &str = "trial";
const CONTAINER: &str = "trial-container";
pub(super) const EMPTY_IMAGE: &str = "empty";

/// AppArmor goes by the program's path.
fn circumstances(groups: &ControlGroups) -> String {
    let program = std::env::current_exe().ok();
    format!(
        "{} {GUEST_HASH} {program:?} {groups:?}",
        kernel_setting("random/boot_id")
    )
}

impl Native {
    pub(super) fn has_passed_trial(&self, groups: &ControlGroups) -> bool {
        fs::read_to_string(self.dir.join(PASSED)).is_ok_and(|noted| noted == circumstances(groups))
    }

    /// Only under `TRIAL_LOCK`.
    pub(super) fn try_out(&self, groups: &ControlGroups) -> Result<()> {
        describe(groups).check_version()?;
        self.own_dir(TRASH)?;
        if let Some(complaint) = self.run_trial(groups).map_err(failed("try a container"))? {
            let _ = fs::remove_file(self.dir.join(PASSED));
            let cause = format!("the native engine can't make a container here: {complaint}");
            return Err(Error::new(Code::EngineUnavailable, cause).fix(fix_for(&complaint, groups)));
        }
        let _ = files::write_unsynced(&self.dir.join(PASSED), circumstances(groups).as_bytes());
        Ok(())
    }

    /// Returns what went wrong, if anything did.
    fn run_trial(&self, groups: &ControlGroups) -> io::Result<Option<String>> {
        // A runner may have been killed in its trial.
        self.remove_trial()?;
        let dir = CONTAINER;
        let root = format!("{dir}/{EMPTY_IMAGE}");
        files::create_private_dir(&self.dir.join(&root))?;
        self.owner.give(self.dir.join(&root))?;
        let mut layout = Layout {
            layers: vec![self.support(EMPTY_IMAGE, &root, false)?, root],
            ..Layout::default()
        };
        for place in WRITABLE {
            layout.add_writable(format!("{dir}/{}", part_for(place)), place);
        }
        let limits = Limits {
            cpus: 1.0,
            ..Limits::default()
        };
        let mut jailer = self.jailer_for(dir, layout, groups, (&limits, &[], "probe"))?;
        jailer
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let ended = start(&mut jailer).and_then(|mut running| {
            // The container lasts only while this is open.
            let _wire = running.stdin.take();
            running.wait_with_output()
        });
        let _ = self.remove_trial();
        let ended = match ended {
            Ok(ended) => ended,
            Err(error) => {
                return Ok(Some(format!(
                    "cannot start {}: {error}",
                    jailer.get_program().display()
                )));
            }
        };
        let has_passed = String::from_utf8_lossy(&ended.stdout).contains("\nloopback=true\n");
        Ok((!has_passed).then(|| String::from_utf8_lossy(&ended.stderr).trim().into()))
    }

    fn remove_trial(&self) -> io::Result<()> {
        if self.dir.join(CONTAINER).exists() {
            start(self.jailer_command()?.args(["remove-container", CONTAINER]))?.wait()?;
        }
        Ok(())
    }
}

fn fix_for(complaint: &str, groups: &ControlGroups) -> String {
    let setting = |name: &str| fs::read_to_string(format!("/proc/sys/{name}")).unwrap_or_default();
    let program = std::env::current_exe().unwrap_or("agentnode".into());
    advice(complaint, &setting, &program.to_string_lossy()).unwrap_or_else(|| groups.fix())
}

/// `None` if the trouble is with control groups.
fn advice(complaint: &str, setting: &dyn Fn(&str) -> String, program: &str) -> Option<String> {
    let is = |name: &str, value: &str| setting(name).trim() == value;
    if complaint.contains("control group")
        || complaint.contains("systemd")
        || complaint.contains("bus")
    {
        return None;
    }
    Some(if complaint.starts_with("cannot start") {
        "set AGENTNODE_CONFIG to a directory on a disk whose programs may be run".into()
    } else if is("user/max_user_namespaces", "0") {
        "allow user namespaces: `sudo sysctl user.max_user_namespaces=15000`".into()
    } else if is("kernel/unprivileged_userns_clone", "0") {
        "allow user namespaces: `sudo sysctl kernel.unprivileged_userns_clone=1`".into()
    } else if is("kernel/apparmor_restrict_unprivileged_userns", "1") {
        format!(
            "AppArmor denies this program user namespaces. Write `abi <abi/4.0>, profile agentnode {program:?} \
            flags=(unconfined) {{ userns, }}` to /etc/apparmor.d/agentnode, and load it: \
            `sudo apparmor_parser -r /etc/apparmor.d/agentnode`"
        )
    } else if complaint.contains("overlay") {
        "load the overlay module with `sudo modprobe overlay`, and keep the state directory on a local disk".into()
    } else {
        "use a machine that allows user namespaces, which most containers don't; or use `--engine docker`".into()
    })
}

#[cfg(test)]
mod tests {
    use super::advice;

    #[test]
    fn the_advice_names_the_setting_that_is_in_the_way() {
        let with = |name: &'static str, value: &'static str| {
            let setting = move |asked: &str| {
                if asked == name {
                    format!("{value}\n")
                } else {
                    String::new()
                }
            };
            advice(
                "cannot give the container its user: Permission denied",
                &setting,
                "/usr/bin/agentnode",
            )
            .unwrap()
        };
        let profile = r#"profile agentnode "/usr/bin/agentnode" flags=(unconfined) { userns, }"#;
        assert!(with("kernel/apparmor_restrict_unprivileged_userns", "1").contains(profile));
        assert!(
            with("kernel/apparmor_restrict_unprivileged_userns", "0").contains("--engine docker")
        );
        assert!(with("user/max_user_namespaces", "0").contains("sysctl user.max_user_namespaces"));
        assert_eq!(
            advice("cannot make the control group a", &|_| "0".into(), ""),
            None
        );
    }
}
