//! The routes by which a trainer or an operator pauses generation, and changes weights or adapters. They have SGLang's
//! forms, and those for adapters have vLLM's too.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use bulkhead_core::router::HoldMode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::errors::{error_response, openai_error_body};
use super::fields::Fields;
use crate::body;
use crate::error::{Error, require};
use crate::internal::{AdminOrder, WeightOrder};
use crate::limits::{REQUEST_ID_BYTES, is_plain_id};
use crate::server::Server;
use crate::tenant::Caller;

/// Gives the order, and the reply for when it has been carried out.
type Decode = fn(Fields) -> Result<(AdminOrder, Value), Error>;

pub fn routes() -> Router<Arc<Server>> {
    let route = |decode: Decode| post(move |State(server), request| respond(server, decode, request));
    Router::new()
        .route("/update_weights_from_disk", route(update_weights))
        .route("/pause_generation", route(pause))
        .route("/continue_generation", route(resume))
        .route("/load_lora_adapter", route(load_adapter))
        .route("/v1/load_lora_adapter", route(load_adapter))
        .route("/unload_lora_adapter", route(unload_adapter))
        .route("/v1/unload_lora_adapter", route(unload_adapter))
}

async fn respond(server: Arc<Server>, decode: Decode, request: Request) -> Response {
    let (head, incoming) = request.into_parts();
    let operator = server.config.access.require_admin(&head.headers).map(|()| Caller::default());
    let outcome = async {
        let (_, json, _room) = body::read_if(operator, incoming, &server).await?;
        let (order, reply) = decode(Fields::parse(if json.is_empty() { b"{}" } else { &json })?)?;
        server.order(&order).await.map(|()| Json(reply))
    };
    outcome.await.map(IntoResponse::into_response).unwrap_or_else(|error| {
        let mut body = openai_error_body(&error);
        body["success"] = false.into();
        body["message"] = error.message.as_str().into();
        error_response(&error, body)
    })
}

fn need(fields: &mut Fields, name: &str) -> Result<String, Error> {
    let given = fields.take::<String>(name)?.filter(|text| !text.is_empty());
    given.ok_or_else(|| Error::invalid(name, format!("{name} is missing")))
}

fn update_weights(mut fields: Fields) -> Result<(AdminOrder, Value), Error> {
    let version = fields.take::<String>("weight_version")?;
    require!(
        version.as_deref().is_none_or(is_plain_id),
        "weight_version",
        "weight_version must be up to {REQUEST_ID_BYTES} letters, digits, `_`, `-`, `.` or `:`"
    );
    let order = WeightOrder {
        path: need(&mut fields, "model_path")?,
        model: fields.take("model")?,
        version,
        mode: if fields.take("abort_all_requests")? == Some(true) { HoldMode::Abort } else { HoldMode::Finish },
        stays_paused: fields.take("keep_pause")?.unwrap_or(false),
    };
    // No cached page outlives its weights, whatever `flush_cache` says.
    let immaterial = ["flush_cache", "is_async", "torch_empty_cache", "recapture_cuda_graph", "token_step"];
    fields.finish(&immaterial, &[("load_format", &["\"auto\"", "\"safetensors\""])])?;
    let reply = json!({"success": true, "message": "Succeeded to update model weights.", "num_paused_requests": 0});
    Ok((AdminOrder::UpdateWeights(order), reply))
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum PauseMode {
    Abort,
    Retract,
    InPlace,
}

fn pause(mut fields: Fields) -> Result<(AdminOrder, Value), Error> {
    let mode = match fields.take("mode")? {
        None | Some(PauseMode::Abort) => HoldMode::Abort,
        // A stream that is computed again gives the same bits, and has no KV of other weights.
        Some(PauseMode::Retract | PauseMode::InPlace) => HoldMode::Retract,
    };
    fields.finish(&[], &[])?;
    Ok((AdminOrder::Pause(mode), json!({"message": "Generation paused successfully.", "status": "ok"})))
}

fn resume(fields: Fields) -> Result<(AdminOrder, Value), Error> {
    fields.finish(&["torch_empty_cache"], &[])?;
    Ok((AdminOrder::Continue, json!({"message": "Generation continued successfully.", "status": "ok"})))
}

fn load_adapter(mut fields: Fields) -> Result<(AdminOrder, Value), Error> {
    let order = AdminOrder::LoadAdapter {
        name: need(&mut fields, "lora_name")?,
        path: need(&mut fields, "lora_path")?,
        model: fields.take("model")?,
        replaces: fields.take("load_inplace")?.unwrap_or(false),
    };
    fields.finish(&["pinned"], &[])?;
    Ok((order, json!({"success": true, "message": "The adapter is loaded."})))
}

fn unload_adapter(mut fields: Fields) -> Result<(AdminOrder, Value), Error> {
    let order = AdminOrder::UnloadAdapter { name: need(&mut fields, "lora_name")? };
    fields.finish(&["lora_int_id"], &[])?;
    Ok((order, json!({"success": true, "message": "The adapter is unloaded."})))
}
