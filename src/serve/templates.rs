//! What a sandbox is granted: its template, which is a policy of the operator's, less what the client gives up.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU32;

use hyper::StatusCode;
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use serde_json::Value;

use super::reply::{Answer, Fault};
use crate::app::{doctor, grants};
use crate::error::{Code, Error, Result};
use crate::policy::network::{Grant, HTTP, HTTPS, Pattern};
use crate::policy::{Layer, Limits, Policy, Text};
use crate::sandbox::Runner;
use crate::sandbox::background::Removal;
use crate::state::{State, policies};
use crate::turn::{Main, Request};

/// In seconds. It is what the SDK sends when its caller names none.
pub const USUAL_TIMEOUT: u32 = 300;
const BASE: &str = "base";
/// What the code interpreter's SDK asks for.
const FOR_CODE: &str = "code-interpreter-v1";
/// E2B's own longest.
const USUAL_TIME_LIMIT: &str = "24h";
/// Programs that were written for E2B keep their files there.
const E2B_HOME: &str = "/home/user";
const ALL_TRAFFIC: [&str; 2] = ["0.0.0.0/0", "::/0"];
/// The SDK starts each command in a login shell, and Debian's `/etc/profile` replaces `PATH`.
const PROFILE: &str = r#"[ -z "$BASH" ] || while IFS= read -r -d '' given; do
  case $given in PATH=*) PATH=${given#PATH=}:$PATH ;; esac
done </proc/$$/environ
unset given
"#;

/// What a client asks a new sandbox to be.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Order {
    #[serde(rename = "templateID")]
    template: Option<String>,
    /// In seconds.
    pub timeout: Option<u32>,
    pub metadata: BTreeMap<String, String>,
    pub env_vars: BTreeMap<String, String>,
    cpu_count: Option<NonZeroU32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<NonZeroU32>,
    /// `true` asks for no more than the template has.
    #[serde(rename = "allow_internet_access")]
    allows_internet: Option<bool>,
    network: Option<Network>,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Network {
    allow_public_traffic: Option<bool>,
    allow_out: Option<Vec<String>>,
    deny_out: Vec<String>,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

/// What a sandbox got, of all that the server must know.
pub struct Terms {
    pub limits: Limits,
    /// `None` is any.
    pub ports: Option<BTreeSet<u16>>,
}

impl Terms {
    pub fn first_end(&self, order: &Order, started_at: Timestamp) -> Timestamp {
        let seconds = order.timeout.filter(|seconds| *seconds > 0);
        self.end_after(started_at, seconds.unwrap_or(USUAL_TIMEOUT))
    }

    /// From now, and no later than the turn's own time limit.
    pub fn end_after(&self, started_at: Timestamp, seconds: u32) -> Timestamp {
        let after = |start: Timestamp, milliseconds: u64| {
            let time = SignedDuration::from_millis(milliseconds as i64);
            start.checked_add(time).unwrap_or(Timestamp::MAX)
        };
        let asked = after(Timestamp::now(), u64::from(seconds) * 1000);
        match self.limits.timeout_ms {
            Some(limit) => asked.min(after(started_at, limit)),
            None => asked,
        }
    }
}

/// Those that the operator has named must be sound before any client comes.
pub fn check(runner: &Runner, offered: &[String]) -> Result<()> {
    let saved = policies::profile_names(&runner.state);
    for name in offered {
        if saved.contains(name) {
            grants::check_file(runner, name)?;
        } else if name != BASE {
            return Err(Error::usage(
                format!("there is no saved policy `{name}` to be a template"),
                format!("write it as policies/{name}.toml in the state directory"),
            ));
        }
    }
    Ok(())
}

/// A server that can start no sandbox must not seem ready. Saved templates may have images of their own.
pub async fn try_base(runner: &Runner, offered: &[String], tell: fn(&str)) -> Result<()> {
    let saved = policies::profile_names(&runner.state);
    let is_offered = |name: &str| offered.is_empty() || offered.iter().any(|own| own == name);
    if !is_offered(BASE) || saved.iter().any(|name| name == BASE) {
        return Ok(());
    }
    match doctor::try_default_image(runner).await {
        Err(error) if saved.iter().any(|name| is_offered(name)) => {
            tell(&format!(
                "warning: the template `{BASE}` can't start: {error}"
            ));
            Ok(())
        }
        tried => tried,
    }
}

impl Order {
    pub fn template(&self) -> &str {
        self.template.as_deref().unwrap_or(BASE)
    }

    pub fn is_public(&self) -> bool {
        let network = self.network.as_ref();
        network.and_then(|network| network.allow_public_traffic) != Some(false)
    }

    /// To pass over one would give the client less, or more, than it counts on.
    pub fn refuse_unknown_options(&self) -> Answer<()> {
        let of_network = self.network.iter().flat_map(|network| &network.others);
        for (name, value) in self.others.iter().chain(of_network) {
            let asks_for_nothing = match value {
                Value::Null | Value::Bool(false) => true,
                Value::Array(items) => items.is_empty(),
                Value::Object(fields) => fields.values().all(|field| field == false),
                // Every sandbox needs its token, and none is paused.
                _ => ["secure", "autoPauseMemory", "exposeLocalhostPorts"].contains(&name.as_str()),
            };
            if !asks_for_nothing {
                return Err(Fault::unsupported(format!("the option `{name}`")));
            }
        }
        Ok(())
    }

    /// Never a file or a built-in policy, which would reach the directory that the server runs in.
    pub fn layer(&self, state: &State, offered: &[String]) -> Answer<Layer> {
        let saved = policies::profile_names(state);
        let is_saved = |name: &str| saved.iter().any(|saved| saved == name);
        let name = match self.template() {
            FOR_CODE if !is_saved(FOR_CODE) => BASE,
            name => name,
        };
        let is_offered = offered.is_empty() || offered.iter().any(|offered| offered == name);
        if !is_offered || !(is_saved(name) || name == BASE) {
            let cause = format!(
                "template '{name:.100}' not found; a template is a policy that the server's operator has saved"
            );
            return Err(Fault::new(StatusCode::NOT_FOUND, cause));
        }
        let mut layer = grants::stack(state, is_saved(name).then_some(name), Layer::default())?;
        layer
            .limits
            .timeout
            .get_or_insert(Text::parse(USUAL_TIME_LIMIT)?);
        Ok(layer)
    }

    /// It reads as a ceiling does.
    pub fn bound(&self) -> Answer<Layer> {
        let mut bound = Layer::default();
        if let Some(count) = self.cpu_count {
            bound.limits.cpus = Some(Text::parse(count.to_string())?);
        }
        if let Some(megabytes) = self.memory_mb {
            bound.limits.memory = Some(Text::parse(format!("{megabytes}m"))?);
        }
        let mut denies_all = self.allows_internet == Some(false);
        let network = self.network.as_ref();
        for denied in network.iter().flat_map(|network| &network.deny_out) {
            if ALL_TRAFFIC.contains(&denied.trim()) {
                denies_all = true;
            } else {
                bound.network.deny.push(Text::parse(name_of(denied)?)?);
            }
        }
        let allowed = network.and_then(|network| network.allow_out.as_deref());
        match allowed.unwrap_or_default() {
            [] if denies_all => bound.network.allow = Some(Vec::new()),
            allowed if allowed.is_empty() || allowed.iter().any(|it| it == ALL_TRAFFIC[0]) => {}
            allowed => {
                let grants = allowed.iter().map(|host| on_web_ports(host).map(Text));
                bound.network.allow = Some(grants.collect::<Answer<_>>()?);
            }
        }
        Ok(bound)
    }
}

fn name_of(host: &str) -> Answer<&str> {
    if host.contains(['/', '@']) || host.trim().parse::<std::net::IpAddr>().is_ok() {
        let what = format!("a rule for `{host}`, which is no host's name,");
        return Err(Fault::unsupported(what));
    }
    Ok(host)
}

fn on_web_ports(host: &str) -> Answer<Grant> {
    let pattern = Pattern::parse(name_of(host)?)?.narrow()?;
    let ports = pattern.port.map_or(vec![HTTP, HTTPS], |port| vec![port]);
    let on_port = |port| Pattern {
        port: Some(port),
        ..pattern.clone()
    };
    Ok(Grant::Hosts(ports.into_iter().map(on_port).collect()))
}

pub async fn request(
    runner: &Runner,
    mut template: Layer,
    bound: &Layer,
) -> Result<(Request, Terms)> {
    // Its ports are reached through the server, and so take none of the host's.
    let published = template.network.publish.take();
    let with_home = |policy: &mut Policy| policy.writable.push(E2B_HOME.into());
    let mut grants = grants::resolve_layer(runner, template, false, &with_home).await?;
    refuse_widening(&grants.policy, bound)?;
    grants.policy = grants.policy.narrow(bound)?;
    let terms = Terms {
        limits: grants.policy.limits,
        ports: published.map(|ports| ports.iter().map(|asked| asked.0.port).collect()),
    };
    let mut request = Request::new(grants);
    request.main = Main::Nothing;
    request.removal = Removal::for_library();
    let profile = (".profile".into(), PROFILE.into());
    request.contents.home_files.push(profile);
    Ok((request, terms))
}

/// Narrowing would pass over these, and the client would not learn why it has less.
fn refuse_widening(granted: &Policy, bound: &Layer) -> Result<()> {
    let beyond = |what: String| {
        Error::new(
            Code::AboveCeiling,
            format!("the template doesn't grant {what}"),
        )
        .fix("a client can only narrow a template")
    };
    let asked = bound.resolve(granted.limits, &|_| Vec::new()).limits;
    if asked.cpus > granted.limits.cpus {
        return Err(beyond(format!("{} CPUs", asked.cpus)));
    }
    if asked.memory_bytes > granted.limits.memory_bytes {
        return Err(beyond(format!("{} MB", asked.memory_bytes >> 20)));
    }
    let reachable = granted.network.if_approved().allow;
    for Text(grant) in bound.network.allow.iter().flatten() {
        if let Grant::Hosts(patterns) = grant
            && !patterns
                .iter()
                .any(|asked| reachable.iter().any(|own| own.overlaps(asked)))
            && let Some(asked) = patterns.last()
        {
            return Err(beyond(asked.as_grant()));
        }
    }
    Ok(())
}
