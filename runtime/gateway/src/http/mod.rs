//! The HTTP routes: OpenAI's API, SGLang's, and the probes.

mod admin;
pub mod body;
mod fields;
mod json;
mod model;
mod openai;
mod params;
mod probes;
mod reply;
mod sglang;

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, Uri, header};
use axum::middleware::from_fn_with_state;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use bulkhead_core::Tenant;
use fields::Fields;
use reply::Reply;
use serde_json::{Value, json};

use crate::ask::{self, Ask};
use crate::browsers;
use crate::call::{self, Call};
use crate::error::{Error, Kind};
use crate::front::Front;

type Shared = State<Arc<Front>>;
/// Reads one API's parameters.
type Read = fn(&Incoming, Fields) -> Result<(Vec<Ask>, Reply), Error>;

struct Incoming {
    front: Arc<Front>,
    call: Arc<Call>,
    headers: HeaderMap,
}

pub fn routes(front: &Arc<Front>) -> Router {
    let no_route =
        async |uri: Uri| Error::new(Kind::NotFound, "not_found", format!("there is no route {}", uri.path()));
    let wrong_method = async |method: Method, uri: Uri| {
        Error::new(Kind::WrongMethod, "method_not_allowed", format!("{} does not take {method}", uri.path()))
    };
    let handler = |operation, read: Read| move |State(front), request| generate(front, operation, read, request);
    let native = handler("text_completion", sglang::read);
    Router::new()
        .route(
            "/v1/completions",
            post(handler("text_completion", |request, fields| openai::read(request, fields, false))),
        )
        .route("/v1/chat/completions", post(handler("chat", |request, fields| openai::read(request, fields, true))))
        .route("/generate", post(native).put(native))
        .merge(model::routes())
        .merge(admin::routes())
        .method_not_allowed_fallback(wrong_method)
        .layer(from_fn_with_state(Arc::clone(front), browsers::guard))
        .merge(probes::routes().method_not_allowed_fallback(wrong_method))
        .fallback(no_route)
        .with_state(Arc::clone(front))
}

/// For connections beyond the limit. A full server is not an unhealthy one, so the probes still answer.
pub fn routes_when_full(front: &Arc<Front>) -> Router {
    let refuse = async |State(front): Shared, request: Request| {
        body::discard(request.into_body()).await;
        let limit = front.config.max_connections;
        let error = Error::busy("connections", format!("the server is at router.max_connections ({limit})"));
        front.reporter.meters.ended(error.code, false, Duration::ZERO);
        call::raise_alarm(&error);
        error
    };
    probes::routes().fallback(refuse).with_state(Arc::clone(front))
}

/// Checks the key, reads the body, and does `work` on it away from the threads that serve streams.
async fn with_body<T: Send + 'static>(
    front: &Front,
    request: Request,
    work: impl FnOnce(Fields, HeaderMap, Tenant) -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let (head, incoming) = request.into_parts();
    let (tenant, mut json, _room) = body::read_if(front.config.access.identify(&head.headers), incoming, front).await?;
    let bytes = json.len();
    let parse_and_work = move || {
        fields::replace_lone_surrogates(&mut json);
        work(Fields::parse(&json)?, head.headers, tenant)
    };
    front.lanes.run(bytes, parse_and_work).await
}

async fn generate(front: Arc<Front>, operation: &'static str, read: Read, request: Request) -> Response {
    let call = Call::begin(&front, operation, request.headers());
    let shared = (Arc::clone(&front), Arc::clone(&call));
    let prepared = with_body(&front, request, move |fields, headers, tenant| {
        let incoming = Incoming { front: shared.0, call: shared.1, headers };
        let _span = incoming.call.part("tokenize");
        let (asks, reply) = read(&incoming, fields)?;
        incoming.call.describe(&asks[0]);
        let asks = asks.into_iter().map(|ask| Ask { tenant, is_held_whole: reply.holds_all(), ..ask });
        Ok((ask::prepare(asks.collect(), &incoming.front.config)?, reply))
    });
    let serve = async {
        let (batches, reply) = prepared.await?;
        let completions = front.admit(&call, batches).await?;
        reply.send(&front, completions).await
    };
    let response = serve.await.inspect_err(|error| call.fail(error));
    ([("x-request-id", call.id())], response).into_response()
}

fn error_json(error: &Error) -> Value {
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
        let mut headers = HeaderMap::new();
        headers.extend(self.retry_after_s().map(|seconds| (header::RETRY_AFTER, seconds.into())));
        let status = match self.kind {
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
        if matches!(self.kind, Kind::Failed | Kind::Aborted) {
            // OpenAI's clients retry these unless told not to, and poison would then kill more ranks.
            headers.insert("x-should-retry", HeaderValue::from_static("false"));
        }
        (status, headers, Json(error_json(&self))).into_response()
    }
}
