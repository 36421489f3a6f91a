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
use super::{Shared, params, with_body};
use crate::error::{Error, require};
use crate::request::Input;
use crate::server::Server;
use crate::{GatewayConfig, limits};

type Work = fn(&mut Fields, &GatewayConfig) -> Result<Lazy<'static>, Error>;

pub fn routes() -> Router<Arc<Server>> {
    let info = async |State(server): Shared, headers: HeaderMap| {
        server.config.access.identify(&headers).map(|_| Json(server.config.model_info.clone()))
    };
    let run = |work: Work| post(move |State(server), request| answer(server, request, work));
    Router::new()
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/model_info", get(info))
        .route("/get_model_info", get(info))
        .route("/tokenize", run(tokenize))
        .route("/v1/tokenize", run(tokenize))
        .route("/detokenize", run(detokenize))
        .route("/v1/detokenize", run(detokenize))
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

async fn answer(server: Arc<Server>, request: Request, work: Work) -> Result<Response, Error> {
    let shared = Arc::clone(&server);
    let json = with_body(&server, request, move |mut fields, _, _| {
        params::check_model(fields.take::<String>("model")?.as_deref(), &shared.config)?;
        let reply = work(&mut fields, &shared.config)?;
        fields
            .finish(&[], &[("add_generation_prompt", &["true"]), ("return_token_strs", &["false"])])
            .map(|()| reply.into_text())
    });
    Ok(([(CONTENT_TYPE, "application/json")], json.await?).into_response())
}

/// A reply has a list only where the request had one.
fn one_or_all(mut all: impl Iterator<Item = Lazy<'static>> + 'static, is_list: bool) -> Lazy<'static> {
    if is_list { Lazy::list(all) } else { all.next().unwrap_or(Value::Null.into()) }
}

fn tokenize(fields: &mut Fields, config: &GatewayConfig) -> Result<Lazy<'static>, Error> {
    let add_special_tokens = fields.take("add_special_tokens")?.unwrap_or(true);
    let is_chat = fields.peek("messages").is_some();
    let (inputs, is_list) = if is_chat {
        (vec![super::openai::decode_conversation(fields)?], false)
    } else {
        params::prompts(fields, "prompt")?
    };
    require!(inputs.len() <= limits::MESSAGES, "prompt", "there are more than {} prompts", limits::MESSAGES);
    let all = crate::tokenize::tokenize(inputs, add_special_tokens, config)?;
    let counts = Vec::from_iter(all.iter().map(|tokens| json!(tokens.len()).into()));
    let tokens = all.into_iter().map(|tokens| Lazy::list(tokens.into_iter().map(Value::from)));
    let reply = Lazy::from(json!({})).with("tokens", one_or_all(tokens, is_list));
    Ok(reply
        .with("count", one_or_all(counts.into_iter(), is_list))
        .with("max_model_len", json!(config.max_context().0)))
}

/// SGLang calls the result `text`, and vLLM calls it `prompt`.
fn detokenize(fields: &mut Fields, config: &GatewayConfig) -> Result<Lazy<'static>, Error> {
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
