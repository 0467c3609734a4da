//! Reads and changes the guard's verdicts, and tries them on one tool.

use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::{Assessment, Call, Dispatcher, Outcome};
use crate::error::{Error, Result};
use crate::json::Json;
use crate::package::gate::{ACTION_TYPES, Settings};
use crate::package::parse_target;
use crate::state::{State, audit, config};

/// A tool as the guard names it: `SLUG/TOOL`.
pub struct ToolName {
    slug: String,
    tool: Option<String>,
}

impl ToolName {
    pub fn parse(typed: &str) -> Result<Self> {
        let target = typed.replacen('/', ":", 1);
        let (slug, tool) =
            parse_target(&target).map_err(|cause| Error::usage(cause, "write SLUG/TOOL"))?;
        Ok(Self {
            slug: slug.into(),
            tool: tool.map(String::from),
        })
    }

    fn key(&self) -> String {
        format!("{}/{}", self.slug, self.tool.as_deref().unwrap_or_default())
    }
}

/// The verdict on each type of action, and the user's exceptions.
pub fn policy(state: &State) -> Result<Value> {
    let settings = Settings::load(state)?;
    let verdicts: Value = ACTION_TYPES
        .iter()
        .map(|kind| (kind.name, json!(settings.verdict_on(kind.name))))
        .collect();
    let config = config::load(state)?;
    let exceptions = config["guard"]["tool_overrides"].as_object();
    Ok(json!({
        "strict_mode": settings.strict,
        "action_policies": verdicts,
        "tool_overrides": exceptions.cloned().unwrap_or_default(),
    }))
}

/// How many of each verdict the audit log has.
pub fn counts(state: &State) -> Result<Value> {
    let lines = audit::last(state, usize::MAX, |line| {
        line["event"]
            .as_str()
            .is_some_and(|event| event.starts_with("guard_"))
    })?;
    let having = |action: &str| lines.iter().filter(|line| line["action"] == action).count();
    Ok(json!({
        "allow": having("allow"),
        "prompt": having("prompt"),
        "deny": having("deny"),
        "total": lines.len(),
    }))
}

/// With a `tool`, it is an exception for that one.
pub fn set(state: &State, action_type: &str, verdict: &str, tool: Option<ToolName>) -> Result<()> {
    match tool {
        Some(tool) => config::put(
            state,
            &["guard", "tool_overrides", &tool.key(), action_type],
            verdict.into(),
        ),
        None => config::set(state, &format!("guard.{action_type}"), verdict),
    }
}

/// With no `action_type`, it removes all of the tool's exceptions.
pub fn unset(state: &State, tool: &ToolName, action_type: Option<&str>) -> Result<()> {
    let key = tool.key();
    let mut path = vec!["guard", "tool_overrides", &key];
    path.extend(action_type);
    config::put(state, &path, Value::Null)
}

pub fn reset(state: &State) -> Result<()> {
    for kind in ACTION_TYPES {
        config::put(state, &["guard", kind.name], Value::Null)?;
    }
    config::put(state, &["guard", "tool_overrides"], Value::Null)
}

/// An assessment with the guard's decisions alone.
pub async fn check(dispatcher: &Dispatcher, name: &ToolName) -> Result<Assessment, Box<Outcome>> {
    let call = Call::new(
        &name.slug,
        name.tool.as_deref(),
        Json::object([]),
        CancellationToken::new(),
    );
    let mut assessment = dispatcher.assess(&call).await?;
    assessment
        .decisions
        .retain(|(event, _)| *event == "guard_check");
    Ok(assessment)
}
