//! The routes that tell of the models and their tokenizers, and generate nothing.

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
use crate::catalog::{ServedModel, Wish};
use crate::chosen_model::ChosenModel;
use crate::error::{Error, require};
use crate::limits;
use crate::request::Input;
use crate::server::Server;

pub fn routes() -> Router<Arc<Server>> {
    let info = async |State(server): Shared, headers: HeaderMap| {
        server
            .choose_model(Wish::default(), server.config.access.identify(&headers)?)
            .map(|model| Json(model.info.clone()))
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

/// An adapter has its model as its `parent`, as in vLLM.
fn card(server: &Server, name: &str, (model, is_adapter): (&ServedModel, bool)) -> Value {
    json!({
        "id": name,
        "object": "model",
        "created": server.started,
        "owned_by": "bulkhead",
        "max_model_len": model.max_context,
        "parent": is_adapter.then_some(&model.name),
        "version": model.version,
    })
}

async fn models(State(server): Shared, headers: HeaderMap) -> Result<Json<Value>, Error> {
    let catalog = server.catalog();
    let mut listed = Vec::from_iter(catalog.listed(&server.config.access.identify(&headers)?));
    // Clients take the first for the server's model.
    listed.sort_by_key(|(name, (model, _))| (*name != model.name, !model.is_default));
    let cards = Value::from_iter(listed.into_iter().map(|(name, found)| card(&server, name, found)));
    Ok(Json(json!({"object": "list", "data": cards})))
}

async fn model(State(server): Shared, Path(name): Path<String>, headers: HeaderMap) -> Result<Json<Value>, Error> {
    let wish = Wish { model: Some(&name), ..Wish::default() };
    let model = server.choose_model(wish, server.config.access.identify(&headers)?)?;
    Ok(Json(card(&server, model.reply_name(), (&model, model.reply_name() != model.name))))
}

/// Once a route has taken its own.
fn check_other_fields(fields: Fields) -> Result<(), Error> {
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
    let decode = move |mut fields: Fields, _, _| {
        let add_special_tokens = fields.take("add_special_tokens")?.unwrap_or(true);
        let (inputs, is_list) = match fields.peek("messages") {
            Some(_) => (vec![super::openai::decode_conversation(&mut fields)?], false),
            None => params::prompts(&mut fields, "prompt")?,
        };
        require!(inputs.len() <= limits::MESSAGES, "prompt", "there are more than {} prompts", limits::MESSAGES);
        check_other_fields(fields).map(|()| (inputs, is_list, add_special_tokens))
    };
    let finish = move |(inputs, is_list, add_special_tokens), model: &ChosenModel| {
        let all = crate::tokenize::tokenize(inputs, add_special_tokens, model)?;
        let counts = Vec::from_iter(all.iter().map(|tokens| json!(tokens.len()).into()));
        let tokens = all.into_iter().map(|tokens| Lazy::list(tokens.into_iter().map(Value::from)));
        let reply = Lazy::from(json!({})).with("tokens", one_or_all(tokens, is_list));
        let reply = reply.with("count", one_or_all(counts.into_iter(), is_list));
        Ok(reply.with("max_model_len", json!(model.max_context)).into_text())
    };
    with_images(&server, request, decode, |it| &mut it.0, finish).await.map(json_reply)
}

async fn detokenize(State(server): Shared, request: Request) -> Result<Response, Error> {
    let work = |mut fields: Fields, _, model: Arc<ChosenModel>| {
        let reply = texts(&mut fields, &model)?;
        check_other_fields(fields).map(|()| reply.into_text())
    };
    with_body(&server, request, work).await.map(json_reply)
}

/// SGLang calls the result `text`, and vLLM calls it `prompt`.
fn texts(fields: &mut Fields, model: &ChosenModel) -> Result<Lazy<'static>, Error> {
    let keeps_special_tokens = fields.take("skip_special_tokens")? == Some(false);
    let (inputs, is_list) = params::prompts(fields, "tokens")?;
    require!(inputs.len() <= limits::MESSAGES, "tokens", "there are more than {} lists", limits::MESSAGES);
    let ids = |input| match input {
        Input::Tokens(tokens) => Ok(tokens),
        _ => Err(Error::invalid("tokens", "tokens must be token ids")),
    };
    let lists = inputs.into_iter().map(ids).collect::<Result<Vec<_>, _>>()?;
    let texts = crate::tokenize::detokenize("tokens", &lists, keeps_special_tokens, model)?;
    let [text, prompt] =
        [texts.clone(), texts].map(|all| one_or_all(all.into_iter().map(|it| Value::from(it).into()), is_list));
    Ok(Lazy::from(json!({})).with("text", text).with("prompt", prompt))
}
