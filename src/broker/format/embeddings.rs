//! Embeddings, in OpenAI's layout and in Gemini's. They cost only their input.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Count, Filter, Format, Round, Said, Seen};
use crate::broker::Refusal;
use crate::broker::gate::Gate;
use crate::broker::value::{number, objects_mut, text};
use crate::policy::Provider;

const OPENAI_FIELDS: &str = "model input dimensions encoding_format user input_type provider output_dimension output_dtype \
    metadata truncate keep_alive";
const GEMINI_FIELDS: &str = "model content taskType title outputDimensionality embedContentConfig";

#[derive(Clone, Copy)]
pub enum Embeddings {
    OpenAi,
    Gemini,
}

/// What the meter reads of a reply. As loose JSON, the vectors would take several times their size.
#[derive(Serialize, Deserialize)]
struct Summary {
    #[serde(alias = "usageMetadata")]
    usage: Option<Value>,
    error: Option<Value>,
}

pub fn without_vectors(reply: &[u8]) -> serde_json::Result<Value> {
    serde_json::to_value(serde_json::from_slice::<Summary>(reply)?)
}

fn police_openai(body: &mut Value, gate: &mut Gate<'_>) -> Result<(), Refusal> {
    gate.check_fields(body, OPENAI_FIELDS, &[])?;
    gate.check_inputs(&body["input"])
}

fn police_gemini(request: &mut Value, gate: &mut Gate<'_>) -> Result<(), Refusal> {
    gate.check_fields(request, GEMINI_FIELDS, &[])?;
    if !request["model"].is_null() {
        gate.check_model(text(&request["model"]).trim_start_matches("models/"))?;
    }
    gate.check_inputs(&request["content"])
}

impl Format for Embeddings {
    fn is_conversation(&self) -> bool {
        false
    }

    fn police(&self, body: &mut Value, gate: &mut Gate<'_>) -> Result<(), Refusal> {
        match self {
            Self::OpenAi => police_openai(body, gate),
            Self::Gemini => {
                // Google takes its fields in snake case too, which the checks would miss.
                super::gemini::normalise(body)?;
                if !body["requests"].is_array() {
                    return police_gemini(body, gate);
                }
                gate.check_fields(body, "model requests", &[])?;
                for request in objects_mut(body, "requests") {
                    police_gemini(request, gate)?;
                }
                Ok(())
            }
        }
    }

    fn output_asked(&self, _: &Value) -> (Option<u64>, u64) {
        (Some(0), 1)
    }

    fn limit_output(&self, _: &mut Value, _: u64, _: &Provider) {}

    fn count(&self, _: &str, _: &str, _: &Value) -> Option<Count> {
        None
    }

    fn round(&self, _: &Value) -> Round {
        Round::default()
    }

    fn observe(&self, reply: &Value, seen: &mut Seen) {
        let counts = ["prompt_tokens", "total_tokens", "promptTokenCount"];
        let tokens = counts.map(|name| number(&reply["usage"][name]));
        seen.usage.input_tokens = tokens.into_iter().max().unwrap_or(0);
        seen.usage_is_final = true;
    }

    fn transcribe(&self, _: &Value, _: &mut Said) {}

    fn filter(&self, reply: Value, _: &mut Filter) -> Vec<Value> {
        vec![reply]
    }
}
