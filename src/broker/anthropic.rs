//! Anthropic's Messages API.

use hyper::{Method, StatusCode};
use serde_json::{Value, json};

use super::dialect::Route;

pub static ROUTES: [Route; 4] = [
    Route::completion("/v1/messages"),
    Route::free(Method::POST, "/v1/messages/count_tokens"),
    Route::free(Method::GET, "/v1/models"),
    Route::free(Method::GET, "/v1/models/*"),
];

pub fn error_body(status: StatusCode, message: &str) -> Value {
    let kind = match status.as_u16() {
        404 => "not_found_error",
        413 => "request_too_large",
        400..500 => "invalid_request_error",
        _ => "api_error",
    };
    json!({"type": "error", "error": {"type": kind, "message": message}})
}
