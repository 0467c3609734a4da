//! Gemini's embeddings, as Vertex takes them. Its older models have only `:predict`.

use hyper::Response;
use serde_json::{Value, json};

use super::parts::{not_offered, rewrite_json};
use crate::broker::Refusal;
use crate::broker::request::{Chunks, Draft};
use crate::broker::value::{items, number, objects_mut, only, remove, text};

const SETTINGS: &str = "taskType title outputDimensionality";

/// Returns the action to call.
pub fn rewrite(draft: &mut Draft, id: &str) -> Result<&'static str, Refusal> {
    let is_batch = draft.path.ends_with(":batchEmbedContents");
    match (id.starts_with("gemini"), is_batch) {
        (true, true) => {
            for request in objects_mut(&mut draft.body, "requests") {
                gather_settings(request);
            }
            Ok("batchEmbedContents")
        }
        (true, false) => {
            gather_settings(&mut draft.body);
            Ok("embedContent")
        }
        (false, true) => {
            draft.body = as_prediction(items(&draft.body["requests"]));
            draft.restore = Some(restore_prediction);
            Ok("predict")
        }
        (false, false) => Err(not_offered("Vertex", draft)),
    }
}

fn gather_settings(request: &mut Value) {
    remove(request, "model");
    let settings = only(request, SETTINGS);
    for key in SETTINGS.split(' ') {
        remove(request, key);
    }
    if settings != json!({}) {
        request["embedContentConfig"] = settings;
    }
}

fn as_prediction(requests: &[Value]) -> Value {
    let mut instances = Vec::new();
    for request in requests {
        let parts = items(&request["content"]["parts"]).iter();
        let content: String = parts.map(|part| text(&part["text"])).collect();
        let mut instance = json!({"content": content});
        for (theirs, ours) in [("task_type", "taskType"), ("title", "title")] {
            if let Some(value) = request.get(ours) {
                instance[theirs] = value.clone();
            }
        }
        instances.push(instance);
    }
    let mut body = json!({"instances": instances});
    if let Some(size) = requests
        .first()
        .and_then(|first| first.get("outputDimensionality"))
    {
        body["parameters"] = json!({"outputDimensionality": size});
    }
    body
}

fn restore_prediction(reply: Response<Chunks>) -> Response<Chunks> {
    if !reply.status().is_success() {
        return reply;
    }
    rewrite_json(reply, |mut reply| {
        let mut embeddings = Vec::new();
        let mut tokens = 0u64;
        for prediction in objects_mut(&mut reply, "predictions") {
            let mut embedding = prediction["embeddings"].take();
            tokens = tokens.saturating_add(number(&embedding["statistics"]["token_count"]));
            embeddings.push(json!({"values": remove(&mut embedding, "values")}));
        }
        json!({"embeddings": embeddings, "usageMetadata": {"promptTokenCount": tokens}})
    })
}
