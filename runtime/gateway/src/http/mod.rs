//! The HTTP routes: OpenAI's APIs, Anthropic's, SGLang's, and the probes.

mod admin;
mod anthropic;
mod api;
pub mod browsers;
mod errors;
mod fields;
mod intake;
mod json;
mod model;
mod object;
mod openai;
mod openapi;
mod orders;
mod params;
mod pooling;
mod probes;
mod respond;
mod responses;
mod sglang;

use std::sync::Arc;
use std::time::Duration;

use api::Api;
use axum::Router;
use axum::extract::{Request, State};
use axum::http::{Method, Uri};
use axum::middleware::from_fn_with_state;
use axum::routing::post;
use errors::response_for;
use intake::{with_body, with_images};

use crate::error::{Error, Kind};
use crate::server::Server;
use crate::{body, trace};

type Shared = State<Arc<Server>>;

pub fn routes(server: &Arc<Server>) -> Router {
    let no_route = async |uri: Uri| {
        response_for(&uri, &Error::new(Kind::NotFound, "not_found", format!("there is no route {}", uri.path())))
    };
    let wrong_method = async |method: Method, uri: Uri| {
        let message = format!("{} does not take {method}", uri.path());
        response_for(&uri, &Error::new(Kind::WrongMethod, "method_not_allowed", message))
    };
    let handler = |api: Api| move |State(server), request| respond::generate(server, api, request);
    Router::new()
        .route("/v1/completions", post(handler(openai::COMPLETIONS)))
        .route("/v1/chat/completions", post(handler(openai::CHAT)))
        .route("/generate", post(handler(sglang::GENERATE)).put(handler(sglang::GENERATE)))
        .merge(responses::routes())
        .merge(anthropic::routes())
        .merge(pooling::routes())
        .merge(model::routes())
        .merge(admin::routes())
        .merge(orders::routes())
        .merge(openapi::routes())
        .method_not_allowed_fallback(wrong_method)
        .layer(from_fn_with_state(Arc::clone(server), browsers::guard))
        .merge(probes::routes().method_not_allowed_fallback(wrong_method))
        .fallback(no_route)
        .with_state(Arc::clone(server))
}

/// For connections beyond the limit. A full server is not an unhealthy one, so the probes still answer.
pub fn routes_when_full(server: &Arc<Server>) -> Router {
    let refuse = async |State(server): Shared, uri: Uri, request: Request| {
        body::discard(request.into_body()).await;
        let limit = server.config.max_connections;
        let error = Error::busy("connections", format!("the server is at router.max_connections ({limit})"));
        server.reporter.meters.ended(&Default::default(), error.code, false, Duration::ZERO);
        trace::raise_alarm(&error);
        response_for(&uri, &error)
    };
    probes::routes().fallback(refuse).with_state(Arc::clone(server))
}
