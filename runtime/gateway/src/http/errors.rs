//! Errors as HTTP responses. The body is OpenAI's, unless an API has its own.

use axum::Json;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::error::{Error, Kind};

pub fn openai_error_body(error: &Error) -> Value {
    let kind = match error.kind {
        Kind::Unauthenticated => "authentication_error",
        Kind::Forbidden => "permission_error",
        Kind::Overloaded { .. } => "overloaded_error",
        Kind::Unavailable { .. } | Kind::Failed | Kind::Aborted => "server_error",
        Kind::Invalid | Kind::NotFound | Kind::WrongMethod | Kind::TooSlow | Kind::TooLarge => "invalid_request_error",
    };
    json!({"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}})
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
        Kind::Forbidden => StatusCode::FORBIDDEN,
        Kind::Aborted => StatusCode::CONFLICT,
        Kind::Failed => StatusCode::INTERNAL_SERVER_ERROR,
    };
    if matches!(error.kind, Kind::Failed | Kind::Aborted) {
        // OpenAI's clients retry these unless told not to, and poison would then kill more ranks.
        headers.insert("x-should-retry", HeaderValue::from_static("false"));
    }
    (status, headers, Json(body)).into_response()
}
