//! What an agent may call on the host: packages' tools, remote MCP servers, and other agents. Each
//! call is decided, one at a time. A package's or an agent's runs in a turn of its own.
//!
//! A call's name and arguments are hostile. Start reading at `Connectors::carry_out`.

mod caller;
mod endpoint;
mod hand_off;
#[cfg(not(feature = "packages"))]
mod no_tools;
#[cfg(feature = "packages")]
mod tools;
mod versions;

use std::sync::Arc;

use serde_json::{Value, json};

use crate::error::Result;
use crate::policy::Policy;
use crate::state::State;
use crate::turn::McpServer;
pub use caller::Caller;
use caller::{Remarks, text_result};
use endpoint::Endpoint;
#[cfg(not(feature = "packages"))]
use no_tools::{ToolCalls, Tools};
#[cfg(feature = "packages")]
use tools::{ToolCalls, Tools};

pub struct Connectors {
    endpoint: Arc<Endpoint>,
    tools: Tools,
}

impl Connectors {
    pub fn are_granted(policy: &Policy) -> bool {
        !policy.connectors.is_empty() || policy.hand_offs.is_some()
    }

    pub async fn find(state: &State, policy: &Policy) -> Result<Self> {
        let tools = Tools::find(state, policy).await?;
        let mut listed = tools.described();
        listed.extend(hand_off::described(state, policy)?);
        Ok(Self {
            endpoint: Endpoint::new(listed),
            tools,
        })
    }

    pub fn server(&self) -> McpServer {
        McpServer {
            address: endpoint::ADDRESS,
            service: self.endpoint.clone(),
        }
    }

    /// Until the caller's command has ended. Returns what the user should be told.
    pub async fn answer_calls(&self, caller: Caller<'_>) -> Vec<String> {
        let remarks = Remarks::default();
        let mut tool_calls = ToolCalls::new(&self.tools, &caller, &remarks);
        while let Some(Some(call)) = caller
            .command_ended
            .run_until_cancelled(self.endpoint.next_call())
            .await
        {
            if call.reply.is_closed() {
                continue;
            }
            let result = match self
                .carry_out(&caller, &remarks, &mut tool_calls, &call.params)
                .await
            {
                Ok(result) => result,
                Err(error) => text_result(&format!("agentnode: {error}"), true),
            };
            let _ = call.reply.send(result);
        }
        self.tools.close().await;
        remarks.take()
    }

    async fn carry_out(
        &self,
        caller: &Caller<'_>,
        remarks: &Remarks,
        tool_calls: &mut ToolCalls<'_>,
        params: &Value,
    ) -> Result<Value> {
        caller.note_exposure();
        // A session's earlier turns may have seen all that it is granted.
        if caller
            .plan
            .session
            .as_ref()
            .is_some_and(|session| session.record().turns > 1)
        {
            self.tools.note_exposure_to_all(caller.lineage);
            if !caller.plan.policy.network.if_approved().allow.is_empty() {
                caller.lineage.note_untrusted_data();
            }
        }
        let arguments = match &params["arguments"] {
            arguments @ Value::Object(_) => arguments.clone(),
            _ => json!({}),
        };
        if params["name"] == hand_off::TOOL {
            hand_off::carry_out(caller, remarks, &arguments).await
        } else {
            tool_calls.carry_out(&params["name"], &arguments).await
        }
    }
}
