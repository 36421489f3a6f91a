//! Anthropic's Messages API: its routes, its parameters and its errors.

mod conversation;
mod encoder;

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use encoder::MessagesEncoder;
use serde_json::json;

use super::api::{Api, Context, Decoded};
use super::errors::{anthropic_error_body, error_response};
use super::fields::Fields;
use super::{Shared, params, respond, with_images};
use crate::chosen_model::ChosenModel;
use crate::error::{Error, require};
use crate::request::{GenerateRequest, Input};
use crate::server::Server;
use crate::tokenize::tokenize;

const MESSAGES: Api = Api { operation: "chat", decode, error_body: anthropic_error_body };
const IMMATERIAL: [&str; 11] = [
    "metadata",
    "service_tier",
    "speed",
    "inference_geo",
    "billing_policy",
    "diagnostics",
    "fallbacks",
    "context_management",
    "server_timeout_minutes",
    "anthropic_version",
    "anthropic_beta",
];
const NEUTRAL: [(&str, &[&str]); 1] = [("mcp_servers", &["[]"])];

pub fn routes() -> Router<Arc<Server>> {
    Router::new()
        .route("/v1/messages", post(|State(server), request| respond::generate(server, MESSAGES, request)))
        .route("/v1/messages/count_tokens", post(count_tokens))
}

fn decode(Context { model, trace, headers, .. }: &Context, mut fields: Fields) -> Result<Decoded, Error> {
    let mut request = params::one_answer(&mut fields, headers, model)?;
    let max_tokens = fields.take("max_tokens")?.ok_or_else(|| Error::invalid("max_tokens", "max_tokens is missing"))?;
    request.stop.extend(fields.take::<Vec<String>>("stop_sequences")?.unwrap_or_default());
    let decoded = conversation::decode(&mut fields)?;
    require!(decoded.format.is_none() || request.format.is_none(), "output_config", "there can be only one format");
    let streams = fields.take("stream")?.unwrap_or(false);
    fields.finish(&IMMATERIAL, &NEUTRAL)?;

    let id = format!("msg_{}", trace.id());
    trace.name_reply(id.clone());
    let shows_thinking = decoded.conversation.thinks == Some(true);
    let encoder = MessagesEncoder::new(Arc::clone(model), id, shows_thinking, decoded.asks_for_caching);
    let request = GenerateRequest {
        inputs: vec![Input::Chat(Box::new(decoded.conversation))],
        max_tokens: Some(max_tokens),
        format: decoded.format.or(request.format),
        ..request
    };
    Ok(Decoded { requests: vec![request], streams, encoder: Box::new(encoder), ignored_tools: decoded.ignored_tools })
}

async fn count_tokens(State(server): Shared, request: Request) -> Response {
    let decode = |mut fields: Fields, _, _| {
        let input = Input::Chat(Box::new(conversation::decode(&mut fields)?.conversation));
        fields.finish(&[&IMMATERIAL[..], &["max_tokens", "temperature", "stream"]].concat(), &NEUTRAL)?;
        Ok(vec![input])
    };
    let finish = |inputs, model: &ChosenModel| Ok(json!({"input_tokens": tokenize(inputs, false, model)?[0].len()}));
    let count = with_images(&server, request, decode, |inputs| inputs, finish);
    count.await.map_or_else(|error| error_response(&error, anthropic_error_body(&error)), |it| Json(it).into_response())
}
