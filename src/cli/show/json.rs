//! `show --json`. `docs/reference/records.md` describes each field.

use serde_json::{Value, json};

use super::{Shown, unreadable};
use crate::error::Result;
use crate::record::{Record, Reply, Step};

pub fn whole(shown: &Shown) -> Result<Value> {
    let record = &shown.record;
    let header = &record.header;
    let steps = record.steps.iter().map(|one| step(record, one));
    let mut end = Value::Null;
    if let Some(own) = &record.end {
        end = json!({"at_ms": own.at_ms, "changes": unreadable(own.delta.list(&record.content))?});
    }
    Ok(json!({
        "version": 1,
        "id": header.id,
        "started_at": header.started_at,
        "agent": header.agent,
        "session": header.session,
        "directory": header.directory().map(|dir| dir.to_string_lossy()),
        "prompt": header.prompt,
        "cost_usd": record.cost_usd(),
        "outcome": shown.receipt.as_ref().map(|receipt| &receipt.outcome),
        "check": shown.check(),
        "steps": steps.collect::<Result<Vec<_>>>()?,
        "end": end,
    }))
}

pub fn step(record: &Record, step: &Step) -> Result<Value> {
    let none = Reply::default();
    let reply = step.reply.as_ref().unwrap_or(&none);
    let mut tool_calls = Vec::new();
    for (place, call) in reply.tool_calls.iter().enumerate() {
        let returned = step.returned.get(&place);
        let parsed = serde_json::from_str::<Value>(&call.arguments).ok();
        tool_calls.push(json!({
            "id": call.id,
            "name": call.name,
            "input": parsed.unwrap_or(call.arguments.clone().into()),
            "output": returned.map(|returned| &returned.output),
            "is_error": returned.is_some_and(|returned| returned.is_error),
        }));
    }
    Ok(json!({
        "number": step.call.step,
        "at_ms": step.call.at_ms,
        "duration_ms": step.reply.as_ref().map(|reply| reply.at_ms.saturating_sub(step.call.at_ms)),
        "provider": step.call.provider,
        "model": step.call.model,
        "prompt": step.call.prompt,
        "reasoning": reply.reasoning,
        "text": reply.text,
        "tool_calls": tool_calls,
        "egress": step.hosts,
        "changes": unreadable(step.delta.list(&record.content))?,
        "input_tokens": reply.input_tokens,
        "output_tokens": reply.output_tokens,
        "cost_usd": reply.cost_usd,
        "error": reply.error,
    }))
}
