//! What an engine says about itself, and whether that is enough for a turn.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Image;
use crate::error::{Code, Error, Result};
use crate::policy::{Boundary, EngineLimit, Limits};
use crate::state::{State, files};
use crate::text;

const KEPT: Duration = Duration::from_secs(600);
const FILE: &str = "engine.json";
/// A file of any other version is asked for again.
const VERSION: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Product {
    Docker,
    Podman,
    Kubernetes,
    Native,
}

/// How a container gets its seccomp filter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Seccomp {
    /// The engine's default applies, which may be its owner's own, stricter one.
    ByDefault,
    /// Each request names Docker's built-in filter, whatever the default is.
    Builtin,
    Unavailable,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Info {
    pub(super) product: Product,
    /// For the native engine, the kernel's.
    pub version: String,
    /// As Rust names it.
    pub architecture: String,
    /// `None` for a cluster.
    pub cpus: Option<u32>,
    pub(super) os: String,
    pub(super) is_rootless: bool,
    pub(super) missing_limits: BTreeSet<EngineLimit>,
    /// How to get those, if the engine knows.
    #[serde(skip)]
    pub(super) fix_for_limits: Option<String>,
    /// `None` if it finds out only when it is asked for one.
    pub(super) runtimes: Option<BTreeSet<String>>,
    pub(super) seccomp: Seccomp,
}

#[derive(Serialize, Deserialize)]
struct Remembered {
    version: u32,
    identity: String,
    info: Info,
}

/// Go's names for the two architectures that the guest knows, and Rust's.
pub(super) const ARCHITECTURES: [(&str, &str); 2] = [("amd64", "x86_64"), ("arm64", "aarch64")];

pub(super) fn rust_name(architecture: &str) -> String {
    ARCHITECTURES
        .iter()
        .find(|(go, _)| *go == architecture)
        .map_or(architecture, |(_, rust)| rust)
        .into()
}

/// The fix for what `Info::foreign` says.
pub const GET_NATIVE_IMAGE: &str =
    "run `agentnode sandbox build base`, or pull an image for the engine's platform";

const DELEGATE: &str = "use cgroup v2 and a systemd login session, with the cpu, memory and pids controllers delegated to your user";

fn check_waived(missing: &BTreeSet<EngineLimit>, boundary: &Boundary, repair: &str) -> Result<()> {
    if missing.is_subset(&boundary.waive) {
        return Ok(());
    }
    let lacking = EngineLimit::listed(&(missing - &boundary.waive));
    let all = EngineLimit::listed(missing);
    Err(Error::new(
        Code::EngineUnsupported,
        format!("the engine can't limit {}", lacking.replace(',', ", ")),
    )
    .fix(format!(
        "{repair}; or go without, by `--waive {all}` or AGENTNODE_WAIVE={all}"
    )))
}

/// An engine may accept a limit, report it, and not apply it. `found` is what the guest read from the kernel.
/// Returns the limits that are lacking, and waived.
pub fn check_applied(
    found: &[u64],
    wanted: &Limits,
    boundary: &Boundary,
) -> Result<BTreeSet<EngineLimit>> {
    let most = [
        wanted.memory_bytes,
        0,
        (wanted.cpus * 1000.0).ceil() as u64,
        wanted.pids.into(),
    ];
    let limits = EngineLimit::ALL.into_iter().zip(found.iter().zip(most));
    let lacking = limits
        .filter(|(_, (found, most))| *found > most)
        .map(|(limit, _)| limit)
        .collect();
    check_waived(&lacking, boundary, DELEGATE)?;
    Ok(lacking)
}

impl Info {
    /// Each container is inspected, and its guest asked about seccomp, so a stale answer lets nothing through.
    pub(super) fn remembered(state: &State, identity: &str) -> Option<Self> {
        let path = state.root().join(FILE);
        path.metadata()
            .ok()?
            .modified()
            .ok()?
            .elapsed()
            .ok()
            .filter(|age| *age < KEPT)?;
        let known = files::read_json::<Remembered>(&path, VERSION).ok()??;
        (known.identity == identity).then_some(known.info)
    }

    pub(super) fn was_ever_remembered(state: &State) -> bool {
        state.root().join(FILE).exists()
    }

    pub(super) fn remember(&self, state: &State, identity: String) {
        if self.check_fit().is_ok() {
            let _ = files::write_json(
                &state.root().join(FILE),
                &Remembered {
                    version: VERSION,
                    identity,
                    info: self.clone(),
                },
            );
        }
    }

    /// As a receipt has it.
    pub fn name(&self) -> String {
        format!("{} {}", crate::events::name_of(self.product), self.version)
    }

    /// What no policy can waive.
    pub fn check_fit(&self) -> Result<()> {
        self.check_linux()?;
        self.check_version()?;
        self.check_seccomp()
    }

    pub fn check_for(&self, boundary: &Boundary) -> Result<()> {
        self.check_fit()?;
        self.check_limits(boundary)?;
        self.check_runtime(boundary)
    }

    pub fn check_linux(&self) -> Result<()> {
        if self.os == "linux" {
            return Ok(());
        }
        let cause = format!("the engine runs {} containers", self.os);
        Err(Error::new(Code::EngineUnsupported, cause).fix("switch it to Linux containers"))
    }

    /// Older engines lack settings that the sandbox needs.
    pub fn check_version(&self) -> Result<()> {
        let (name, oldest) = match self.product {
            Product::Docker => ("Docker", (20, 10)),
            Product::Podman => ("Podman", (4, 3)),
            Product::Kubernetes => ("Kubernetes", (1, 25)),
            Product::Native => ("Linux", (5, 12)),
        };
        let mut numbers = self
            .version
            .split(|letter: char| !letter.is_ascii_digit())
            .map(str::parse::<u32>);
        match (numbers.next(), numbers.next()) {
            (Some(Ok(major)), Some(Ok(minor))) if (major, minor) < oldest => Err(Error::new(
                Code::EngineUnsupported,
                format!("the engine is version {}", self.version),
            )
            .fix(format!("use {name} {}.{} or later", oldest.0, oldest.1))),
            _ => Ok(()),
        }
    }

    /// Returns those that it lacks, which are waived.
    pub fn check_limits(&self, boundary: &Boundary) -> Result<&BTreeSet<EngineLimit>> {
        let missing = &self.missing_limits;
        let repair = if let Some(fix) = &self.fix_for_limits {
            fix
        } else if self.is_rootless {
            DELEGATE
        } else {
            "boot its machine with cgroup v2, or with `cgroup_enable=memory swapaccount=1`"
        };
        check_waived(missing, boundary, repair)?;
        Ok(missing)
    }

    fn check_runtime(&self, boundary: &Boundary) -> Result<()> {
        match boundary.runtime.as_ref().zip(self.runtimes.as_ref()) {
            Some((wanted, _)) if self.product == Product::Native => Err(Error::new(
                Code::EngineUnsupported,
                format!("the native engine has no runtime `{wanted}`"),
            )
            .fix("use `--engine docker`, with that runtime in its daemon.json")),
            Some((wanted, known)) if !known.contains(wanted.as_str()) => {
                let others = text::suggest(wanted.as_str(), known.iter().map(String::as_str));
                Err(Error::new(Code::EngineUnsupported, format!("the engine has no runtime `{wanted}`"))
                    .fix(format!("add it under `runtimes` in the engine's daemon.json, and restart that; or {others}")))
            }
            _ => Ok(()),
        }
    }

    pub fn check_seccomp(&self) -> Result<()> {
        if self.seccomp != Seccomp::Unavailable {
            return Ok(());
        }
        Err(Error::new(Code::EngineUnsupported, "the engine applies no seccomp filter")
            .fix("use a kernel and an engine that were built with seccomp, and don't set its profile to `unconfined`"))
    }

    /// What to say of an image whose programs are for another processor. It isn't refused: an emulator may run it.
    pub fn foreign(&self, image: &Image) -> Option<String> {
        let theirs = image.architecture.as_deref()?;
        let runs_natively =
            theirs == self.architecture || (theirs, &*self.architecture) == ("386", "x86_64");
        let words = format!(
            "the image {} is for {theirs}, and the engine is {}, so its programs run slowly, by emulation, or not at all",
            image.pin, self.architecture
        );
        (!runs_natively).then_some(words)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_that_the_kernel_lacks_is_refused_unless_it_is_waived() {
        let wanted = Limits::default();
        let strict = Boundary::default();
        assert!(
            check_applied(&[2 << 30, 0, 1000, 512], &wanted, &strict)
                .unwrap()
                .is_empty()
        );
        let found = [2 << 30, 0, u64::MAX, 10_000];
        assert_eq!(
            check_applied(&found, &wanted, &strict).unwrap_err().message,
            "the engine can't limit cpus, pids"
        );
        let lenient = Boundary {
            waive: EngineLimit::ALL.into(),
            ..strict
        };
        assert_eq!(
            check_applied(&found, &wanted, &lenient).unwrap(),
            [EngineLimit::Cpus, EngineLimit::Pids].into()
        );
    }
}
