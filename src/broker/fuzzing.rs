//! See `crate::fuzzing`.

use bytes::Bytes;

use super::format::anthropic::Messages;
use super::format::chat::Chat;
use super::format::gemini::Gemini;
use super::format::responses::Responses;
use super::format::{Filter, Format, Seen};
use super::reply::Reader;
use crate::fuzzing::{Target, texts};
use crate::policy::ModelLayer;

/// In each format, as a stream or whole, with a tool list or without: how the bytes are cut up
/// changes neither the count nor what the agent gets, and without a list that is every byte.
pub const STREAM_METERING: Target = Target {
    check: |bytes| {
        let [mode, reply @ ..] = bytes else { return };
        let formats: [&'static dyn Format; 4] =
            [&Messages, &Chat, &Responses { stores: true }, &Gemini];
        let format = formats[usize::from(mode & 3)];
        let is_stream = mode & 4 == 0;
        let has_list = mode & 8 == 0;
        let mut policy = ModelLayer::default();
        policy.tools = Some(Vec::new());
        let read = |size: usize| {
            let mut reader = Reader::new(
                format,
                has_list.then(|| Filter::new(&policy, true)),
                is_stream,
            );
            let mut seen = Seen::default();
            let mut passed = Vec::new();
            for chunk in reply.chunks(size.max(1)) {
                passed.extend(
                    reader
                        .push(Bytes::copy_from_slice(chunk), &mut seen)
                        .unwrap(),
                );
            }
            passed.extend(reader.finish(&mut seen).unwrap_or_default());
            (
                passed,
                seen.usage,
                seen.usage.all_input(),
                seen.usage_is_final,
                seen.tool_calls,
            )
        };
        let whole = read(reply.len());
        assert!(whole == read(1 + reply.len() % 13) && (has_list || whole.0 == reply));
    },
    seeds: || {
        let anthropic = [
            r#"{"type":"message_start","message":{"content":[],"usage":{"input_tokens":9,"cache_read_input_tokens":2}}}"#,
            r#"{"type":"content_block_start","index":0,"content_block":{"type":"tool_use","name":"Bash"}}"#,
            r#"{"type":"content_block_stop","index":0}"#,
            r#"{"type":"message_delta","delta":{"stop_reason":"tool_use"},"usage":{"output_tokens":3}}"#,
        ];
        let chat = r#"{"choices":[{"index":0,"delta":{"tool_calls":[{"index":0,"function":{"name":"sh"}}]},"message":{"tool_calls":[{"function":{"name":"sh"}}]},"finish_reason":"tool_calls"}],"usage":{"prompt_tokens":9,"completion_tokens":3}}"#;
        let item = r#"{"type":"function_call","name":"sh","call_id":"a"}"#;
        let response =
            format!(r#"{{"output":[{item}],"usage":{{"input_tokens":9,"output_tokens":3}}}}"#);
        let gemini = r#"{"candidates":[{"content":{"parts":[{"functionCall":{"name":"sh"}}]},"finishReason":"STOP"}],"usageMetadata":{"promptTokenCount":9}}"#;
        // The first byte is the mode.
        texts(&[
            &format!(
                "0{}",
                anthropic
                    .map(|event| format!("event: x\r\ndata: {event}\r\n\r\n"))
                    .concat()
            ),
            &format!("1: ping\ndata: {chat}\n\ndata: [DONE]\n\n"),
            &format!(
                "2data: {{\"type\":\"response.output_item.added\",\"output_index\":0,\"item\":{item}}}\n\ndata: {{\"type\":\"response.completed\",\"response\":{response}}}\n\n"
            ),
            &format!("3data: {gemini}\n\n"),
            r#"4{"type":"message","content":[{"type":"tool_use","name":"Bash"}],"stop_reason":"tool_use","usage":{"output_tokens":3}}"#,
            &format!("5{chat}"),
            &format!("6{response}"),
            &format!("7[{gemini}]"),
            &format!("9data: {chat}\n\n"),
        ])
    },
};
