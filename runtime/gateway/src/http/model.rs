//! The routes that tell of the model and its tokenizer, and generate nothing.

use std::sync::Arc;

use axum::extract::{Path, Request, State};
use axum::http::HeaderMap;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};

use super::fields::Fields;
use super::json::Json as Lazy;
use super::{Shared, params, with_body, with_images};
use crate::error::{Error, require};
use crate::request::Input;
use crate::server::Server;
use crate::{GatewayConfig, limits};

pub fn routes() -> Router<Arc<Server>> {
    let info = async |State(server): Shared, headers: HeaderMap| {
        server.config.access.identify(&headers).map(|_| Json(server.config.model_info.clone()))
    };
    Router::new()
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/model_info", get(info))
        .route("/get_model_info", get(info))
        .route("/tokenize", post(tokenize))
        .route("/v1/tokenize", post(tokenize))
        .route("/detokenize", post(detokenize))
        .route("/v1/detokenize", post(detokenize))
}

fn card(server: &Server) -> Value {
    json!({
        "id": server.config.model_name,
        "object": "model",
        "created": server.started,
        "owned_by": "bulkhead",
        "max_model_len": server.config.max_context().0,
    })
}

async fn models(State(server): Shared, headers: HeaderMap) -> Result<Json<Value>, Error> {
    server.config.access.identify(&headers)?;
    Ok(Json(json!({"object": "list", "data": [card(&server)]})))
}

async fn model(State(server): Shared, Path(name): Path<String>, headers: HeaderMap) -> Result<Json<Value>, Error> {
    server.config.access.identify(&headers)?;
    params::check_model(Some(&name), &server.config).map(|()| Json(card(&server)))
}

/// Once a route has taken its own.
fn check_other_fields(mut fields: Fields, config: &GatewayConfig) -> Result<(), Error> {
    params::check_model(fields.take::<String>("model")?.as_deref(), config)?;
    fields.finish(&[], &[("add_generation_prompt", &["true"]), ("return_token_strs", &["false"])])
}

fn json_reply(text: String) -> Response {
    ([(CONTENT_TYPE, "application/json")], text).into_response()
}

/// A reply has a list only where the request had one.
fn one_or_all(mut all: impl Iterator<Item = Lazy<'static>> + 'static, is_list: bool) -> Lazy<'static> {
    if is_list { Lazy::list(all) } else { all.next().unwrap_or(Value::Null.into()) }
}

async fn tokenize(State(server): Shared, request: Request) -> Result<Response, Error> {
    let [first, second] = [(); 2].map(|()| Arc::clone(&server));
    let decode = move |mut fields: Fields, _, _| {
        let add_special_tokens = fields.take("add_special_tokens")?.unwrap_or(true);
        let (inputs, is_list) = match fields.peek("messages") {
            Some(_) => (vec![super::openai::decode_conversation(&mut fields)?], false),
            None => params::prompts(&mut fields, "prompt")?,
        };
        require!(inputs.len() <= limits::MESSAGES, "prompt", "there are more than {} prompts", limits::MESSAGES);
        check_other_fields(fields, &first.config).map(|()| (inputs, is_list, add_special_tokens))
    };
    let finish = move |(inputs, is_list, add_special_tokens)| {
        let all = crate::tokenize::tokenize(inputs, add_special_tokens, &second.config)?;
        let counts = Vec::from_iter(all.iter().map(|tokens| json!(tokens.len()).into()));
        let tokens = all.into_iter().map(|tokens| Lazy::list(tokens.into_iter().map(Value::from)));
        let reply = Lazy::from(json!({})).with("tokens", one_or_all(tokens, is_list));
        let reply = reply.with("count", one_or_all(counts.into_iter(), is_list));
        Ok(reply.with("max_model_len", json!(second.config.max_context().0)).into_text())
    };
    with_images(&server, request, decode, |it| &mut it.0, finish).await.map(json_reply)
}

async fn detokenize(State(server): Shared, request: Request) -> Result<Response, Error> {
    let shared = Arc::clone(&server);
    let work = move |mut fields: Fields, _, _| {
        let reply = texts(&mut fields, &shared.config)?;
        check_other_fields(fields, &shared.config).map(|()| reply.into_text())
    };
    with_body(&server, request, work).await.map(json_reply)
}

/// SGLang calls the result `text`, and vLLM calls it `prompt`.
fn texts(fields: &mut Fields, config: &GatewayConfig) -> Result<Lazy<'static>, Error> {
    let keeps_special_tokens = fields.take("skip_special_tokens")? == Some(false);
    let (inputs, is_list) = params::prompts(fields, "tokens")?;
    require!(inputs.len() <= limits::MESSAGES, "tokens", "there are more than {} lists", limits::MESSAGES);
    let ids = |input| match input {
        Input::Tokens(tokens) => Ok(tokens),
        _ => Err(Error::invalid("tokens", "tokens must be token ids")),
    };
    let lists = inputs.into_iter().map(ids).collect::<Result<Vec<_>, _>>()?;
    let texts = crate::tokenize::detokenize("tokens", &lists, keeps_special_tokens, config)?;
    let [text, prompt] =
        [texts.clone(), texts].map(|all| one_or_all(all.into_iter().map(|it| Value::from(it).into()), is_list));
    Ok(Lazy::from(json!({})).with("text", text).with("prompt", prompt))
}
