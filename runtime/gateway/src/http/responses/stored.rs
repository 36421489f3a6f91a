//! The routes that read and delete stored responses.

use std::sync::Arc;

use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{Path, Query, State};
use axum::http::HeaderMap;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::routing::get;
use axum::{Json, Router};
use bulkhead_core::Tenant;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::error::{Error, Kind, require};
use crate::http::Shared;
use crate::response_store::ResponseStore;
use crate::server::Server;

const PAGE_ITEMS: usize = 20;
const MAX_PAGE_ITEMS: usize = 100;

type Id = Result<Path<String>, PathRejection>;

#[derive(Deserialize)]
struct Options {
    after: Option<String>,
    limit: Option<usize>,
    order: Option<String>,
    #[serde(default)]
    stream: bool,
}

pub fn routes() -> Router<Arc<Server>> {
    Router::new()
        .route("/v1/responses/{id}", get(retrieve).delete(delete))
        .route("/v1/responses/{id}/input_items", get(input_items))
}

/// An output item's id says where it is, so no index of items is needed.
pub fn item_id(prefix: &str, response_id: &str, index: usize) -> String {
    format!("{prefix}_{}_{index}", response_id.trim_start_matches("resp_"))
}

pub fn find_item(store: &ResponseStore, tenant: Tenant, id: &str) -> Option<Arc<str>> {
    let (response, index) = id.split_once('_')?.1.split_once('_')?;
    store.get(tenant, &format!("resp_{response}"))?.output.get(index.parse::<usize>().ok()?).cloned()
}

pub fn not_found(id: &str) -> Error {
    let message = format!(
        "the response with id {id:?} is not found: this router does not have it for this key, or has it no longer"
    );
    Error::new(Kind::NotFound, "not_found", message)
}

fn identify(server: &Server, headers: &HeaderMap, id: Id) -> Result<(Tenant, String), Error> {
    Ok((server.config.access.identify(headers)?.id, id.map(|id| id.0).unwrap_or_default()))
}

fn read(options: Result<Query<Options>, QueryRejection>) -> Result<Options, Error> {
    options.map(|options| options.0).map_err(|error| Error::new(Kind::Invalid, "invalid_value", error.body_text()))
}

async fn retrieve(
    State(server): Shared,
    headers: HeaderMap,
    id: Id,
    options: Result<Query<Options>, QueryRejection>,
) -> Result<impl IntoResponse, Error> {
    let (tenant, id) = identify(&server, &headers, id)?;
    if read(options)?.stream {
        return Err(Error::unsupported("stream"));
    }
    let stored = server.responses.get(tenant, &id).ok_or_else(|| not_found(&id))?;
    Ok(([(CONTENT_TYPE, "application/json")], stored.response.clone()))
}

async fn delete(State(server): Shared, headers: HeaderMap, id: Id) -> Result<Json<Value>, Error> {
    let (tenant, id) = identify(&server, &headers, id)?;
    server.responses.remove(tenant, &id).ok_or_else(|| not_found(&id))?;
    Ok(Json(json!({"id": id, "object": "response", "deleted": true})))
}

async fn input_items(
    State(server): Shared,
    headers: HeaderMap,
    id: Id,
    options: Result<Query<Options>, QueryRejection>,
) -> Result<Json<Value>, Error> {
    let (tenant, id) = identify(&server, &headers, id)?;
    let Options { after, limit, order, .. } = read(options)?;
    let limit = limit.unwrap_or(PAGE_ITEMS);
    require!((1..=MAX_PAGE_ITEMS).contains(&limit), "limit", "limit must be from 1 to {MAX_PAGE_ITEMS}");
    require!(matches!(order.as_deref(), None | Some("asc" | "desc")), "order", "order must be asc or desc");
    let stored = server.responses.get(tenant, &id).ok_or_else(|| not_found(&id))?;
    let list = move || {
        let mut indexes = Vec::from_iter(0..stored.input.len());
        if order.as_deref() != Some("asc") {
            indexes.reverse();
        }
        let mut items = indexes.into_iter().map(|index| in_full(&stored.input[index], index));
        let is_there = after.is_none_or(|after| items.any(|item| item["id"] == after));
        require!(is_there, "after", "after names no item of this response");
        let data: Vec<_> = items.by_ref().take(limit).collect();
        let [first, last] = [data.first(), data.last()].map(|item| item.map(|item| item["id"].clone()));
        let has_more = items.next().is_some();
        Ok(json!({"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": has_more}))
    };
    server.lanes.run(tenant, server.responses.largest_bytes(tenant), list).await.map(Json)
}

/// With the fields that a client may leave out.
fn in_full(json: &str, index: usize) -> Value {
    let mut item: Value = serde_json::from_str(json).unwrap_or_default();
    for (name, default) in [("id", format!("item_{index}")), ("type", "message".into())] {
        if item[name].is_null() {
            item[name] = default.into();
        }
    }
    if let Some(text) = item["content"].as_str() {
        item["content"] = match item["role"] == "assistant" {
            true => json!([{"type": "output_text", "text": text, "annotations": []}]),
            false => json!([{"type": "input_text", "text": text}]),
        };
    }
    item
}
