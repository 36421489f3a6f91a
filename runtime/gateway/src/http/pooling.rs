//! OpenAI's `/v1/embeddings`, and `/v1/rerank` in the form that Cohere, Jina and vLLM share.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::fields::Fields;
use super::{params, with_body};
use crate::chosen_model::ChosenModel;
use crate::error::{Error, require};
use crate::pooling::{InputTokenizer, Overflow, PoolRequest, check_count, dot, norm, pooling, wrong_route};
use crate::request::{GenerateRequest, Input, Truncation};
use crate::server::Server;
use crate::trace::RequestTrace;

/// Roughly what a value comes to in JSON.
const VALUE_BYTES: usize = 12;

/// Writes the reply, from the vectors and the fields that every reply has.
type Encode = Box<dyn FnOnce(Vec<Vec<f32>>, Envelope) -> String + Send>;
type Decode = fn(Fields, &GenerateRequest, &ChosenModel) -> Result<(PoolRequest, Encode), Error>;

#[derive(Serialize)]
struct Envelope {
    id: String,
    model: String,
    usage: Value,
}

pub fn routes() -> Router<Arc<Server>> {
    let route =
        |operation, decode: Decode| post(move |State(server), request| respond(server, operation, decode, request));
    Router::new()
        .route("/v1/embeddings", route("embeddings", embeddings))
        .route("/v1/rerank", route("rerank", rerank))
        .route("/v2/rerank", route("rerank", rerank))
        .route("/rerank", route("rerank", rerank))
}

async fn respond(server: Arc<Server>, operation: &'static str, decode: Decode, request: Request) -> Response {
    let trace = RequestTrace::begin(&server, operation, request.headers());
    let reply = try_respond(&server, &trace, decode, request).await.inspect_err(|error| trace.fail(error));
    (trace.headers(), reply.map(|json| ([(CONTENT_TYPE, "application/json")], json))).into_response()
}

async fn try_respond(
    server: &Arc<Server>,
    trace: &Arc<RequestTrace>,
    decode: Decode,
    request: Request,
) -> Result<String, Error> {
    let observed = Arc::clone(trace);
    let decoding = with_body(server, request, move |mut fields, headers, model| {
        observed.serve_with(&model);
        let mut terms =
            [GenerateRequest { truncation: params::truncation(&mut fields)?, ..GenerateRequest::default() }];
        params::scheduling(&mut terms, &mut fields, &headers)?;
        Ok((decode(fields, &terms[0], &model)?, model))
    });
    let ((request, encode), model) = decoding.await?;
    let usage = json!({"prompt_tokens": request.tokens, "total_tokens": request.tokens});
    let envelope = Envelope { id: trace.id(), model: model.reply_name().into(), usage };
    let vectors = request.vectors(server, trace).await?;
    let bytes = VALUE_BYTES * vectors.iter().map(Vec::len).sum::<usize>();
    server.lanes.write_reply(model.caller.id, bytes, move || encode(vectors, envelope)).await
}

fn overflow(fields: &mut Fields, terms: &GenerateRequest, cuts_by_default: bool) -> Result<Overflow, Error> {
    let cuts = fields.take("truncate")?.unwrap_or(cuts_by_default);
    Ok(match terms.truncation {
        Some(Truncation::To(most)) => Overflow::Cut(most),
        None if !cuts => Overflow::Refuse,
        _ => Overflow::Cut(u32::MAX),
    })
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum EncodingFormat {
    Float,
    Base64,
}

/// Not a `Value`, which would take many times the memory and write each number as an f64.
#[derive(Serialize)]
#[serde(untagged)]
enum Vector {
    Float(Vec<f32>),
    Base64(String),
}

#[derive(Serialize)]
struct Embedding {
    object: &'static str,
    index: usize,
    embedding: Vector,
}

#[derive(Serialize)]
struct Embeddings {
    object: &'static str,
    data: Vec<Embedding>,
    #[serde(flatten)]
    envelope: Envelope,
}

fn embeddings(
    mut fields: Fields,
    terms: &GenerateRequest,
    model: &ChosenModel,
) -> Result<(PoolRequest, Encode), Error> {
    let pooling = pooling(model).ok().filter(|pooling| !pooling.is_reranker).ok_or_else(|| wrong_route(model))?;
    let format = fields.take("encoding_format")?.unwrap_or(EncodingFormat::Float);
    let all = pooling.dimensions();
    let dimensions = fields.take("dimensions")?.unwrap_or(all);
    require!((1..=all).contains(&dimensions), "dimensions", "dimensions must be from 1 to the model's {all}");
    let overflow = overflow(&mut fields, terms, false)?;
    let tokenizer = InputTokenizer::new(model, fields.take::<String>("prompt_name")?.as_deref(), overflow)?;
    let (inputs, is_list) = params::prompts(&mut fields, "input")?;
    fields.finish(&["user"], &[("add_special_tokens", &["true"])])?;
    check_count("input", inputs.len())?;
    let tokens = inputs.into_iter().enumerate().map(|(index, input)| {
        let param = if is_list { format!("input[{index}]") } else { "input".into() };
        match input {
            Input::Text(text) => tokenizer.single(&param, &text),
            Input::Tokens(tokens) => tokenizer.given(&param, tokens),
            Input::Chat(_) => unreachable!("a prompt is text or tokens"),
        }
    });
    let normalises_again = dimensions < all && pooling.is_normalized();
    let embedding = move |(index, mut vector): (usize, Vec<f32>)| {
        vector.truncate(dimensions);
        if normalises_again {
            let norm = norm(&vector);
            vector.iter_mut().for_each(|value| *value = (f64::from(*value) / norm) as f32);
        }
        let embedding = match format {
            EncodingFormat::Float => Vector::Float(vector),
            EncodingFormat::Base64 => {
                Vector::Base64(BASE64_STANDARD.encode(Vec::from_iter(vector.into_iter().flat_map(f32::to_le_bytes))))
            }
        };
        Embedding { object: "embedding", index, embedding }
    };
    let encode = move |vectors: Vec<_>, envelope| {
        let data = vectors.into_iter().enumerate().map(embedding).collect();
        serde_json::to_string(&Embeddings { object: "list", data, envelope }).expect("it is plain data")
    };
    Ok((PoolRequest::new("input", tokens, terms, model)?, Box::new(encode)))
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, or an object with a text")]
enum Document {
    Text(String),
    Object { text: String },
}

/// An embedding model's score is the cosine between the query and the document.
fn rerank(mut fields: Fields, terms: &GenerateRequest, model: &ChosenModel) -> Result<(PoolRequest, Encode), Error> {
    let pooling = pooling(model)?;
    let query: String = fields.take("query")?.ok_or_else(|| Error::invalid("query", "query is missing"))?;
    let documents = fields.take::<Vec<Document>>("documents")?.unwrap_or_default().into_iter();
    let mut documents = Vec::from_iter(documents.map(|(Document::Text(text) | Document::Object { text })| text));
    check_count("documents", documents.len())?;
    let top_n = fields.take("top_n")?.filter(|count| *count > 0).unwrap_or(documents.len());
    let returns_documents = fields.take("return_documents")?.unwrap_or(true);
    let overflow = overflow(&mut fields, terms, true)?;
    let prompt_name = fields.take::<String>("prompt_name")?;
    fields.finish(&["user"], &[("rank_fields", &["[]", "[\"text\"]"])])?;

    let tokenizer = |name| InputTokenizer::new(model, name, overflow);
    let known = |name: &&str| pooling.prompts.contains_key(*name);
    let each = documents.iter().enumerate().map(|(index, text)| (format!("documents[{index}]"), text));
    let request = if pooling.is_reranker {
        let tokenizer = tokenizer(prompt_name.as_deref())?;
        let pair = tokenizer.pairs(&query)?;
        PoolRequest::new("documents", each.map(|(param, text)| pair(&param, text)), terms, model)?
    } else {
        let query = tokenizer(prompt_name.as_deref().or(Some("query").filter(known)))?.single("query", &query);
        let tokenizer = tokenizer(["document", "passage", "corpus"].into_iter().find(known))?;
        let tokens = each.map(|(param, text)| tokenizer.single(&param, text));
        PoolRequest::new("documents", tokens.chain([query]), terms, model)?
    };
    let is_reranker = pooling.is_reranker;
    let encode = move |vectors: Vec<Vec<f32>>, envelope| {
        let query = &vectors[vectors.len() - 1];
        let score =
            |own: &Vec<f32>| if is_reranker { f64::from(own[0]) } else { dot(own, query) / (norm(own) * norm(query)) };
        let mut scores = Vec::from_iter(vectors[..documents.len()].iter().map(score).enumerate());
        scores.sort_by(|first, second| second.1.total_cmp(&first.1));
        let results = scores.into_iter().take(top_n).map(|(index, score)| {
            let mut result = json!({"index": index, "relevance_score": score});
            if returns_documents {
                result["document"] = json!({"text": std::mem::take(&mut documents[index])});
            }
            result
        });
        let mut reply = json!(envelope);
        reply["results"] = results.collect();
        reply.to_string()
    };
    Ok((request, Box::new(encode)))
}
