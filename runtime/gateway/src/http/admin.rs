//! The routes for operators: the live page, the server's settings, a flush and an abort.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::HeaderMap;
use axum::http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE};
use axum::response::{IntoResponse, Redirect};
use axum::routing::{get, post};
use axum::{Json, Router};
use bulkhead_telemetry::PAGE;
use serde_json::{Value, json};

use super::fields::Fields;
use super::{Shared, body};
use crate::error::{Error, Kind, require};
use crate::server::Server;
use crate::tenant::Caller;

const POLICY: &str = "default-src 'self'; img-src data:; frame-ancestors 'none'";

pub fn routes() -> Router<Arc<Server>> {
    let routes = Router::new()
        .route("/ui/", get(async || Redirect::permanent("../ui")))
        .route("/ui/data", get(page_data))
        .route("/server_info", get(server_info))
        .route("/get_server_info", get(server_info))
        .route("/flush_cache", get(flush_cache).post(flush_cache))
        .route("/abort_request", post(abort));
    PAGE.into_iter().fold(routes, |routes, (path, kind, text)| {
        let headers = [(CONTENT_TYPE, kind), (CONTENT_SECURITY_POLICY, POLICY), (CACHE_CONTROL, "no-cache")];
        routes.route(path, get(async move || (headers, text)))
    })
}

async fn overview(server: &Server, headers: &HeaderMap) -> Result<String, Error> {
    server.config.access.require_admin(headers)?;
    let silent = Kind::Unavailable { retry_after: Duration::from_secs(1) };
    server
        .reporter
        .overview()
        .await
        .ok_or_else(|| Error::new(silent, "unavailable", "the node supervisor does not answer"))
}

async fn page_data(State(server): Shared, headers: HeaderMap) -> Result<impl IntoResponse, Error> {
    Ok(([(CONTENT_TYPE, "application/json"), (CACHE_CONTROL, "no-store")], overview(&server, &headers).await?))
}

async fn server_info(State(server): Shared, headers: HeaderMap) -> Result<Json<Value>, Error> {
    let overview: Value = serde_json::from_str(&overview(&server, &headers).await?).unwrap_or_default();
    let mut info = server.catalog().server_info.clone();
    info["internal_states"] = overview["now"]["groups"].clone();
    let most_running = info["max_running_requests"].clone();
    for group in info["internal_states"].as_array_mut().into_iter().flatten() {
        group["effective_max_running_requests_per_dp"] = most_running.clone();
        group["memory_usage"] = json!({"token_capacity": group["total_tokens"]});
    }
    Ok(Json(info))
}

async fn flush_cache(State(server): Shared, headers: HeaderMap) -> Result<Json<Value>, Error> {
    server.config.access.require_admin(&headers)?;
    server.router.flush_cache();
    Ok(Json(json!({"status": "ok"})))
}

async fn abort(State(server): Shared, request: Request) -> Result<Json<Value>, Error> {
    let (head, incoming) = request.into_parts();
    let operator = server.config.access.require_admin(&head.headers).map(|()| Caller::default());
    let (_, json, _room) = body::read_if(operator, incoming, &server).await?;
    let mut fields = Fields::parse(&json)?;
    let id = fields.take::<String>("rid")?.filter(|id| !id.is_empty());
    let all = fields.take("abort_all")?.unwrap_or(false);
    fields.finish(&[], &[])?;
    require!(all || id.is_some(), "rid", "give a rid, or set abort_all");
    Ok(Json(json!({"aborted": server.abort(id.filter(|_| !all)).await})))
}
