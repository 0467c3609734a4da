//! Checks each thing that a turn needs, and then proves the isolation with a real one.

use std::collections::HashMap;

use serde::Serialize;

use super::own_turns;
use crate::broker::Upstream;
use crate::engine::{
    Docker, Endpoint, Engine, EngineChoice, GET_NATIVE_IMAGE, GUEST_PATH, NetworkIsolation,
    has_guest_for,
};
use crate::error::{Code, Error, Result};
use crate::policy::{EngineLimit, ImageChoice, Policy, Provider};
use crate::sandbox::{Runner, image, spares};
use crate::state::{State, config, credentials};

/// The names and the layout are those of the Python SDK's `sandbox doctor --json`.
#[derive(Serialize)]
pub struct Check {
    pub check: &'static str,
    /// `None` is worth knowing, and stands in no turn's way by itself.
    pub ok: Option<bool>,
    pub detail: String,
    pub fix: Option<String>,
}

#[derive(Default)]
pub(super) struct Checks(pub Vec<Check>);

impl Checks {
    pub fn add<T>(
        &mut self,
        check: &'static str,
        result: Result<T>,
        detail: impl FnOnce(&T) -> String,
    ) -> Option<T> {
        self.0.push(match &result {
            Ok(value) => Check {
                check,
                ok: Some(true),
                detail: detail(value),
                fix: None,
            },
            Err(error) => Check {
                check,
                ok: Some(false),
                detail: error.message.clone(),
                fix: error.fix.clone(),
            },
        });
        result.ok()
    }

    /// `None` if anything failed. A check that depends on a failed one is left out.
    pub async fn engine_and_image(&mut self, runner: &Runner, image: &ImageChoice) -> Option<()> {
        let state = &runner.state;
        let engine = match self.add_failure("runtime", runner.engine.choice(state))? {
            EngineChoice::Kubernetes { .. } => self.cluster(runner).await?,
            choice => self.socket(state, &choice).await?,
        };
        let info = self.add("daemon", engine.info().await, |_| "it answers".into())?;
        let found = image::find(state, &engine, image).await;
        let foreign = found
            .as_ref()
            .ok()
            .and_then(|(_, image)| info.foreign(image));
        let passed = [
            self.add("engine", info.check_linux(), |()| {
                let cpus = info
                    .cpus
                    .map(|cpus| format!(", {cpus} CPUs"))
                    .unwrap_or_default();
                format!("Linux containers on {}{cpus}", info.architecture)
            }),
            self.add("version", info.check_version(), |()| info.name()),
            self.add(
                "limits",
                info.check_limits(&runner.boundary),
                |waived| match waived.is_empty() {
                    true => "memory, swap, CPUs and processes can be limited".into(),
                    false => format!("waived: {}", EngineLimit::listed(waived)),
                },
            )
            .map(drop),
            self.add("seccomp", info.check_seccomp(), |()| {
                "the engine's filter applies".into()
            }),
            self.add("image", found, |(pin, _)| pin.to_string())
                .map(drop),
            self.add("guest", has_guest_for(state, &info.architecture), |()| {
                format!("static, for {}", info.architecture)
            }),
        ];
        if let Some(detail) = foreign {
            self.0.push(Check {
                check: "platform",
                ok: None,
                detail,
                fix: Some(GET_NATIVE_IMAGE.into()),
            });
        }
        passed.into_iter().collect()
    }

    fn add_failure<T>(&mut self, check: &'static str, result: Result<T>) -> Option<T> {
        result
            .map_err(|error| self.add(check, Err::<(), _>(error), |()| String::new()))
            .ok()
    }

    async fn socket(&mut self, state: &State, choice: &EngineChoice) -> Option<Engine> {
        let endpoint = Endpoint::find(state, choice)
            .await
            .and_then(|found| found.check_present().map(|()| found));
        let endpoint = self.add("runtime", endpoint, |endpoint| {
            format!("an engine at {}", endpoint.url())
        })?;
        self.add("permission", endpoint.check_permission(), |()| {
            "this user may use it".into()
        })?;
        self.add_failure("daemon", Docker::connect(state, endpoint))
            .map(Engine::Docker)
    }

    async fn cluster(&mut self, runner: &Runner) -> Option<Engine> {
        let engine = self.add("runtime", runner.connect().await, |it| {
            format!("Kubernetes at {}", it.address())
        })?;
        self.add("permission", engine.check_rights().await, |()| {
            "this user has each right that turns need".into()
        })?;
        Some(engine)
    }

    fn keys(&mut self, state: &State) {
        let usable = config::llm(state).and_then(|llm| {
            let has_key =
                |provider: &&Provider| !matches!(credentials::key_for(state, provider), Ok(None));
            let described = |provider: &Provider| {
                Ok(format!(
                    "{} from {}",
                    provider.name,
                    Upstream::load(state, provider)?.key_source
                ))
            };
            llm.providers
                .iter()
                .filter(has_key)
                .map(described)
                .collect::<Result<Vec<_>>>()
        });
        if usable.as_ref().is_ok_and(Vec::is_empty) {
            let fix = Some("to run an agent, run `agentnode auth set anthropic` or `agentnode auth set openai`".into());
            return self.0.push(Check {
                check: "key",
                ok: None,
                detail: "no provider has a key".into(),
                fix,
            });
        }
        self.add("key", usable, |keys| keys.join(", "));
    }
}

pub async fn examine(runner: &Runner, image: ImageChoice) -> Vec<Check> {
    let state = &runner.state;
    let mut checks = Checks::default();
    let can_run = checks.engine_and_image(runner, &image).await.is_some();
    checks.keys(state);
    let detail = format!(
        "{} ready, of {} at most",
        spares::ready(state).len(),
        spares::MOST
    );
    checks.0.extend(can_run.then_some(Check {
        check: "spares",
        ok: Some(true),
        detail,
        fix: None,
    }));
    if can_run {
        let proved = |seal: &Option<NetworkIsolation>| {
            let how = match seal {
                None => "",
                Some(NetworkIsolation::InterfacesDown) => " (its interfaces are down)",
                Some(NetworkIsolation::NetworkPolicy) => {
                    " (a NetworkPolicy, proved against a canary)"
                }
            };
            format!(
                "seen from inside a turn: uid 1000, no capabilities, read-only root, no network{how}"
            )
        };
        checks.add("isolation", prove_isolation(runner, image).await, proved);
    }
    checks.0
}

async fn prove_isolation(runner: &Runner, image: ImageChoice) -> Result<Option<NetworkIsolation>> {
    let policy = Policy {
        image: Some(image),
        ..Policy::default()
    };
    let (memory, processes) = (
        policy.limits.memory_bytes.to_string(),
        policy.limits.pids.to_string(),
    );
    let own_turns::Ran {
        receipt,
        output: report,
    } = own_turns::check(runner, policy, &[GUEST_PATH, "probe"]).await?;
    let found: HashMap<_, _> = report
        .lines()
        .filter_map(|line| line.split_once('='))
        .collect();
    let expected = [
        ("uid", "1000"),
        ("faults", ""),
        ("root_read_only", "true"),
        ("scratch_writable", "true"),
        ("loopback", "true"),
        ("interfaces", ""),
        ("wire_reachable", "false"),
        ("memory", &memory),
        ("processes", &processes),
    ];
    // A pod's processes are counted by the guest, and another runtime shows no control group of the kernel's.
    let has_own_runtime = receipt.runtime().is_some();
    let applies = |name: &str| match name {
        "interfaces" => receipt.sealed_by != Some(NetworkIsolation::NetworkPolicy),
        "memory" => !has_own_runtime && !receipt.waived.contains(&EngineLimit::Memory),
        "processes" => {
            !has_own_runtime
                && !receipt.waived.contains(&EngineLimit::Pids)
                && receipt.sealed_by.is_none()
        }
        _ => true,
    };
    let wrong = expected
        .iter()
        .filter(|(name, value)| applies(name) && found.get(name) != Some(value));
    let wrong: Vec<_> = wrong
        .map(|(name, value)| {
            format!(
                "{name} is `{}`, not `{value}`",
                found.get(name).unwrap_or(&"?")
            )
        })
        .collect();
    if wrong.is_empty() {
        return Ok(receipt.sealed_by);
    }
    Err(Error::new(
        Code::HardeningDropped,
        format!("inside a turn, {}", wrong.join("; ")),
    )
    .fix("don't run untrusted code on this engine; check its default runtime and settings"))
}
