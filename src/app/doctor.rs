//! Checks each thing that a turn needs, and then proves the isolation with a real one.

use std::collections::HashMap;

use serde::Serialize;

use super::own_turns;
use crate::broker::Upstream;
use crate::engine::{
    Docker, Engine, EngineChoice, GET_NATIVE_IMAGE, GUEST_PATH, NATIVE, NetworkIsolation,
    has_guest_for,
};
use crate::error::{Code, Error, Result};
use crate::policy::{EngineLimit, ImageChoice, Policy};
use crate::sandbox::{Runner, image, spares};
use crate::state::{State, config, credentials};

const PROVED: &str =
    "seen from inside a turn: uid 1000, no capabilities, read-only root, no network";

/// The names and the layout are those of the Python SDK's `sandbox doctor --json`.
#[derive(Serialize)]
pub struct Check {
    pub check: &'static str,
    /// `None` is worth knowing, and stands in no turn's way by itself.
    pub ok: Option<bool>,
    pub detail: String,
    pub fix: Option<String>,
}

impl Check {
    fn passed(check: &'static str, detail: String) -> Self {
        Self {
            check,
            ok: Some(true),
            detail,
            fix: None,
        }
    }

    fn failed(check: &'static str, error: Error) -> Self {
        Self {
            check,
            ok: Some(false),
            detail: error.message,
            fix: error.fix,
        }
    }

    pub(super) fn note(check: &'static str, detail: impl Into<String>, fix: Option<&str>) -> Self {
        Self {
            check,
            ok: None,
            detail: detail.into(),
            fix: fix.map(String::from),
        }
    }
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
        let value = self.add_failure(check, result)?;
        self.0.push(Check::passed(check, detail(&value)));
        Some(value)
    }

    /// `None` if anything failed. A check that depends on a failed one is left out.
    pub async fn engine_and_image(
        &mut self,
        runner: &Runner,
        image: &ImageChoice,
    ) -> Option<Engine> {
        let state = &runner.state;
        let runner = &runner.for_images(&Vec::from_iter(image::pin_of(state, Some(image)).ok()));
        let engine = match self.add_failure("runtime", runner.engine.choice(state))? {
            EngineChoice::Kubernetes { .. } => self.cluster(runner).await?,
            EngineChoice::Native => self.native(runner).await?,
            choice => self.socket(runner, &choice).await?,
        };
        let answer = match engine.address().as_str() {
            NATIVE => "none is needed; this user can make a container",
            _ => "it answers",
        };
        let info = self.add("daemon", engine.info().await, |_| answer.into())?;
        let found = image::find(state, &engine, image).await;
        let is_another = engine.address() != NATIVE;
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
            self.add("limits", info.check_limits(&runner.boundary), |waived| {
                if waived.is_empty() {
                    "memory, swap, CPUs and processes can be limited".into()
                } else {
                    format!("waived: {}", EngineLimit::listed(waived))
                }
            })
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
            self.0
                .push(Check::note("platform", detail, Some(GET_NATIVE_IMAGE)));
        }
        if is_another && let Some(native) = Engine::native_if_used(state) {
            self.why_not_native(runner, &native, image).await;
        }
        passed.into_iter().collect::<Option<()>>().map(|()| engine)
    }

    /// For an image that the native engine has, and is passed over for.
    async fn why_not_native(&mut self, runner: &Runner, native: &Engine, image: &ImageChoice) {
        if image::find(&runner.state, native, image).await.is_ok()
            && let Err(error) = native
                .info()
                .await
                .and_then(|info| info.check_for(&runner.boundary))
        {
            let detail = format!("the native engine has this image, but {error}");
            self.0
                .push(Check::note("native", detail, error.fix.as_deref()));
        }
    }

    fn add_failure<T>(&mut self, check: &'static str, result: Result<T>) -> Option<T> {
        match result {
            Ok(value) => Some(value),
            Err(error) => {
                self.0.push(Check::failed(check, error));
                None
            }
        }
    }

    async fn native(&mut self, runner: &Runner) -> Option<Engine> {
        self.add("runtime", runner.connect().await, |_| {
            "the native engine, which is built in".into()
        })
    }

    async fn socket(&mut self, runner: &Runner, choice: &EngineChoice) -> Option<Engine> {
        let state = &runner.state;
        let found = Engine::endpoint(state, &runner.engine, choice).await;
        let Some(endpoint) = self.add_failure("runtime", found)? else {
            return self.native(runner).await;
        };
        self.add("runtime", endpoint.check_present(), |()| {
            format!("an engine at {}", endpoint.url())
        })?;
        self.add("permission", endpoint.check_permission(), |()| {
            "this user may use it".into()
        })?;
        self.add_failure("daemon", Docker::connect(state, endpoint))
            .map(Engine::Docker)
    }

    async fn cluster(&mut self, runner: &Runner) -> Option<Engine> {
        let engine = self.add("runtime", runner.connect().await, |engine| {
            format!("Kubernetes at {}", engine.address())
        })?;
        self.add("permission", engine.check_rights().await, |()| {
            "this user has each right that turns need".into()
        })?;
        Some(engine)
    }

    fn keys(&mut self, state: &State) {
        let usable = usable_keys(state);
        if usable.as_ref().is_ok_and(Vec::is_empty) {
            let fix = "to run an agent, run `agentnode auth set anthropic` or `agentnode auth set openai`";
            self.0
                .push(Check::note("key", "no provider has a key", Some(fix)));
        } else {
            self.add("key", usable, |keys| keys.join(", "));
        }
    }
}

/// Each provider that has a key, and where that comes from.
fn usable_keys(state: &State) -> Result<Vec<String>> {
    let mut usable = Vec::new();
    for provider in config::llm(state)?.providers.iter() {
        if provider.cloud.is_some() {
            // Half of a cloud's variables may well be set for something else.
            if let Ok(upstream) = Upstream::load(state, provider) {
                usable.push(format!("{} from {}", provider.name, upstream.key_source()));
            }
        } else if !matches!(credentials::key_for(state, provider), Ok(None)) {
            let source = Upstream::load(state, provider)?.key_source();
            usable.push(format!("{} from {source}", provider.name));
        }
    }
    Ok(usable)
}

pub async fn examine(runner: &Runner, image: ImageChoice) -> Vec<Check> {
    let state = &runner.state;
    let mut checks = Checks::default();
    let engine = checks.engine_and_image(runner, &image).await;
    checks.keys(state);
    let Some(engine) = engine else {
        return checks.0;
    };
    let ready = spares::ready(state, Some(&engine)).len();
    checks.0.push(Check::passed(
        "spares",
        format!("{ready} ready, of {} at most", spares::MOST),
    ));
    checks.add(
        "isolation",
        prove_isolation(runner, image).await,
        |isolation| {
            let how = match isolation {
                None => "",
                Some(NetworkIsolation::InterfacesDown) => " (its interfaces are down)",
                Some(NetworkIsolation::NetworkPolicy) => {
                    " (a NetworkPolicy, proved against a canary)"
                }
            };
            format!("{PROVED}{how}")
        },
    );
    checks.0
}

async fn prove_isolation(runner: &Runner, image: ImageChoice) -> Result<Option<NetworkIsolation>> {
    let policy = Policy {
        image: Some(image),
        ..Policy::default()
    };
    let memory = policy.limits.memory_bytes.to_string();
    let processes = policy.limits.pids.to_string();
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
    // A pod's processes are counted by the guest, and another runtime shows no control group of the
    // kernel's.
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
    let mut wrong = Vec::new();
    for (name, value) in expected {
        if applies(name) && found.get(name) != Some(&value) {
            let seen = found.get(name).unwrap_or(&"?");
            wrong.push(format!("{name} is `{seen}`, not `{value}`"));
        }
    }
    if wrong.is_empty() {
        return Ok(receipt.sealed_by);
    }
    Err(Error::new(
        Code::HardeningDropped,
        format!("inside a turn, {}", wrong.join("; ")),
    )
    .fix("don't run untrusted code on this engine; check its default runtime and settings"))
}

/// Whether a turn starts, with the default image.
pub async fn try_default_image(runner: &Runner) -> Result<()> {
    let nothing = [crate::engine::GUEST_PATH, "nothing"];
    own_turns::check(runner, Policy::default(), &nothing)
        .await
        .map(drop)
}
