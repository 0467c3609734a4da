//! What a package's turn gets before any option: its image, and the Python SDK's limits.

use super::Found;
use crate::app::grants;
use crate::error::Result;
use crate::package::Installed;
use crate::policy::{Layer, LimitsLayer, Text, Timeout, parse_timeout};
use crate::sandbox::Runner;
use crate::turn::Grants;

pub const SECONDS_FOR_CALL: u64 = 30;
/// An MCP server gets these too.
pub const SECONDS_TO_START: u64 = 10;

/// With no `seconds`, it has no time limit.
pub fn bare_layer(package: &Installed, seconds: Option<u64>) -> Result<Layer> {
    let limits = LimitsLayer {
        timeout: Some(Text::parse(
            seconds.map_or("none".into(), |seconds| seconds.to_string()),
        )?),
        memory: Some(Text::parse("512m")?),
        cpus: Some(Text::parse("1")?),
        pids: Some(Text::parse("256")?),
        ..LimitsLayer::default()
    };
    Ok(Layer {
        image: Some(Text::parse(&package.image)?),
        limits,
        ..Layer::default()
    })
}

/// The turn's, for a call that may take this long. As in the SDK, an agent package keeps its own.
pub fn time_limit(found: &Found, for_call: Option<&str>) -> Result<Option<Text<Timeout>>> {
    let Some(for_call) = for_call.filter(|_| found.metadata.agent().is_none()) else {
        return Ok(None);
    };
    let limit = match parse_timeout(for_call)? {
        Some(limit) if found.metadata.is_server() => {
            format!("{}ms", limit + SECONDS_TO_START * 1000)
        }
        _ => for_call.into(),
    };
    Text::parse(limit).map(Some)
}

/// For a turn that only tries whether the package starts.
pub async fn trial_grants(runner: &Runner, package: &Installed) -> Result<Grants> {
    grants::resolve(
        runner,
        None,
        bare_layer(package, Some(SECONDS_FOR_CALL))?,
        false,
    )
    .await
}
