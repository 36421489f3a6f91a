//! Errors as HTTP responses. The body is OpenAI's, unless an API has its own.

use axum::Json;
use axum::http::{HeaderMap, HeaderValue, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::error::{Error, Kind};

pub fn openai_error_body(error: &Error) -> Value {
    let kind = match error.kind {
        Kind::Unauthenticated => "authentication_error",
        Kind::Forbidden => "permission_error",
        Kind::Overloaded { .. } => "overloaded_error",
        Kind::OverQuota { .. } => "rate_limit_error",
        Kind::Unavailable { .. } | Kind::Failed | Kind::Aborted => "server_error",
        Kind::Invalid | Kind::NotFound | Kind::WrongMethod | Kind::TooSlow | Kind::TooLarge => "invalid_request_error",
    };
    json!({"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}})
}

pub fn anthropic_error_body(error: &Error) -> Value {
    let kind = match error.kind {
        Kind::Unauthenticated => "authentication_error",
        Kind::Forbidden => "permission_error",
        Kind::NotFound => "not_found_error",
        Kind::TooLarge => "request_too_large",
        Kind::Overloaded { .. } | Kind::Unavailable { .. } => "overloaded_error",
        Kind::OverQuota { .. } => "rate_limit_error",
        Kind::Failed | Kind::Aborted => "api_error",
        Kind::Invalid | Kind::WrongMethod | Kind::TooSlow => "invalid_request_error",
    };
    // It has no place for the field but the message.
    let unnamed = error.param.as_ref().filter(|param| !error.message.contains(*param));
    let message = unnamed.map_or(error.message.clone(), |param| format!("{} (in {param})", error.message));
    json!({"type": "error", "error": {"type": kind, "message": message, "code": error.code}})
}

/// For an error that no route's own handler has made: in the form of the API that was called.
pub fn response_for(uri: &Uri, error: &Error) -> Response {
    let body = if uri.path().starts_with("/v1/messages") { anthropic_error_body } else { openai_error_body };
    error_response(error, body(error))
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        error_response(&self, openai_error_body(&self))
    }
}

pub fn error_response(error: &Error, body: Value) -> Response {
    let mut headers = HeaderMap::new();
    headers.extend(error.retry_after_s().map(|seconds| (header::RETRY_AFTER, seconds.into())));
    let status = match error.kind {
        Kind::Invalid => StatusCode::BAD_REQUEST,
        Kind::Unauthenticated => {
            headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
            StatusCode::UNAUTHORIZED
        }
        Kind::NotFound => StatusCode::NOT_FOUND,
        Kind::WrongMethod => StatusCode::METHOD_NOT_ALLOWED,
        Kind::TooSlow => StatusCode::REQUEST_TIMEOUT,
        Kind::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        Kind::Overloaded { .. } | Kind::Unavailable { .. } => StatusCode::SERVICE_UNAVAILABLE,
        Kind::OverQuota { .. } => StatusCode::TOO_MANY_REQUESTS,
        Kind::Forbidden => StatusCode::FORBIDDEN,
        Kind::Aborted => StatusCode::CONFLICT,
        Kind::Failed => StatusCode::INTERNAL_SERVER_ERROR,
    };
    if matches!(error.kind, Kind::Failed | Kind::Aborted) || error.code == "request_over_quota" {
        // OpenAI's clients retry these unless told not to, and poison would then kill more ranks.
        headers.insert("x-should-retry", HeaderValue::from_static("false"));
    }
    (status, headers, Json(body)).into_response()
}
