//! OpenAI's Chat Completions and Responses APIs.

use hyper::{Method, StatusCode};
use serde_json::{Value, json};

use super::dialect::Route;

pub static ROUTES: [Route; 6] = [
    Route::completion("/chat/completions"),
    Route::completion("/responses"),
    Route::completion("/responses/compact"),
    Route::free(Method::POST, "/responses/input_tokens"),
    Route::free(Method::GET, "/models"),
    Route::free(Method::GET, "/models/*"),
];

pub fn error_body(status: StatusCode, message: &str) -> Value {
    let kind = if status.is_client_error() { "invalid_request_error" } else { "api_error" };
    json!({"error": {"message": message, "type": kind, "param": null, "code": null}})
}
