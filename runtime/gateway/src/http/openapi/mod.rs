//! `/openapi.json`. The end-to-end tests hold the server to it.

mod replies;
mod requests;
mod schema;

use std::sync::{Arc, LazyLock};

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use schema::{count_between, named, one_of, string};
use serde_json::{Map, Value, json};

use crate::server::Server;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// With `stream`, its reply is server-sent events.
    Streams,
    Plain,
    Admin,
    Probe,
}

/// The method and the path, the components that its request and its reply are, and what it does.
const OPERATIONS: [(&str, Kind, Option<&str>, &str, &str); 28] = [
    ("post /v1/completions", Kind::Streams, Some("CompletionRequest"), "Completion", "Continue a prompt"),
    ("post /v1/chat/completions", Kind::Streams, Some("ChatRequest"), "ChatCompletion", "Answer a conversation"),
    ("post /v1/responses", Kind::Streams, Some("ResponseRequest"), "Response", "OpenAI's Responses API"),
    ("post /v1/responses/input_tokens", Kind::Plain, Some("ResponseCountRequest"), "TokenCount", "Count its input"),
    ("get /v1/responses/{id}", Kind::Plain, None, "Response", "Get a stored response"),
    ("delete /v1/responses/{id}", Kind::Plain, None, "Deleted", "Delete a stored response"),
    ("get /v1/responses/{id}/input_items", Kind::Plain, None, "InputItems", "List a stored response's input"),
    ("post /v1/messages", Kind::Streams, Some("MessageRequest"), "Message", "Anthropic's Messages API"),
    ("post /v1/messages/count_tokens", Kind::Plain, Some("MessageCountRequest"), "TokenCount", "Count its input"),
    ("post /v1/embeddings", Kind::Plain, Some("EmbeddingRequest"), "Embeddings", "Embed texts"),
    ("post /v1/rerank", Kind::Plain, Some("RerankRequest"), "Ranking", "Order documents by their relevance"),
    ("post /generate", Kind::Streams, Some("GenerateRequest"), "Generated", "SGLang's own API"),
    ("post /tokenize", Kind::Plain, Some("TokenizeRequest"), "Tokens", "Turn text or messages into tokens"),
    ("post /detokenize", Kind::Plain, Some("DetokenizeRequest"), "Text", "Turn tokens into text"),
    ("get /v1/models", Kind::Plain, None, "Models", "List the models"),
    ("get /v1/models/{id}", Kind::Plain, None, "Model", "Describe a model"),
    ("get /model_info", Kind::Plain, None, "ModelInfo", "Describe the model, as SGLang does"),
    ("get /server_info", Kind::Admin, None, "ServerInfo", "Describe the server, as SGLang does"),
    ("post /flush_cache", Kind::Admin, None, "Status", "Forget every cached prefix"),
    ("post /abort_request", Kind::Admin, Some("AbortRequest"), "Aborted", "End requests"),
    ("post /update_weights_from_disk", Kind::Admin, Some("UpdateRequest"), "Done", "Replace a model's weights"),
    ("post /pause_generation", Kind::Admin, Some("PauseRequest"), "Status", "Hold all requests"),
    ("post /continue_generation", Kind::Admin, None, "Status", "Let them go on"),
    ("post /load_lora_adapter", Kind::Admin, Some("LoadAdapterRequest"), "Done", "Load an adapter"),
    ("post /unload_lora_adapter", Kind::Admin, Some("UnloadAdapterRequest"), "Done", "Drop an adapter"),
    ("get /health", Kind::Probe, None, "Status", "Whether the cluster makes progress"),
    ("get /ready", Kind::Probe, None, "Status", "Whether it can take requests"),
    ("get /health_generate", Kind::Probe, None, "Status", "Whether a short request gets through"),
];

pub fn routes() -> Router<Arc<Server>> {
    static TEXT: LazyLock<String> = LazyLock::new(|| document().to_string());
    Router::new().route("/openapi.json", get(async || ([(CONTENT_TYPE, "application/json")], TEXT.as_str())))
}

fn document() -> Value {
    let mut paths = json!({});
    for (route, kind, request, reply, summary) in OPERATIONS {
        let (method, path) = route.split_once(' ').expect("each has both");
        let words = route.split(|letter: char| !letter.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
        let mut operation = json!({
            "operationId": Vec::from_iter(words).join("_"),
            "summary": summary,
            "parameters": parameters(path),
            "responses": responses(path, kind, reply),
        });
        if let Some(request) = request {
            operation["requestBody"] = json!({"required": true, "content": json_of(request)});
        }
        match kind {
            Kind::Probe => operation["security"] = json!([]),
            Kind::Admin => operation["security"] = json!([{}, {"adminKey": []}]),
            Kind::Streams | Kind::Plain => {}
        }
        paths[path][method] = operation;
    }
    let metrics = json!({"description": "For Prometheus", "content": {bulkhead_telemetry::METRICS_CONTENT_TYPE: {}}});
    paths["/metrics"]["get"] = json!({"operationId": "get_metrics", "security": [], "responses": {"200": metrics}});
    let schemas = requests::all().into_iter().chain(replies::all()).map(|(name, schema)| (name.into(), schema));
    let bearer = json!({"type": "http", "scheme": "bearer"});
    json!({
        "openapi": "3.1.0",
        "info": {"title": "Bulkhead", "version": env!("CARGO_PKG_VERSION")},
        "paths": paths,
        "security": [{}, {"apiKey": []}, {"anthropicKey": []}],
        "components": {
            "schemas": Map::from_iter(schemas),
            "securitySchemes": {
                "apiKey": bearer,
                "adminKey": bearer,
                "anthropicKey": {"type": "apiKey", "in": "header", "name": "x-api-key"},
            },
        },
    })
}

fn json_of(component: &str) -> Value {
    json!({"application/json": {"schema": named(component)}})
}

fn parameters(path: &str) -> Vec<Value> {
    let id = path.contains("{id}").then(|| json!({"name": "id", "in": "path", "required": true, "schema": string()}));
    let paging = [("after", string()), ("limit", count_between(1, 100)), ("order", one_of(&["asc", "desc"]))];
    let paging = paging.map(|(name, schema)| json!({"name": name, "in": "query", "schema": schema}));
    id.into_iter().chain(paging.into_iter().filter(|_| path.ends_with("input_items"))).collect()
}

fn responses(path: &str, kind: Kind, reply: &str) -> Value {
    let mut all = json!({"200": {"description": "Success", "content": json_of(reply)}});
    if kind == Kind::Streams {
        all["200"]["content"]["text/event-stream"] = json!({});
    }
    if kind == Kind::Probe {
        all["503"] = json!({"description": "It is not so", "content": json_of(reply)});
        return all;
    }
    let error = json_of(if path.starts_with("/v1/messages") { "AnthropicError" } else { "Error" });
    for (status, description) in [
        ("400", "The request is wrong"),
        ("401", "The key is missing or wrong"),
        (
            "403",
            "It needs an admin key, asks for a model that its tenant may not use, or comes from a page on another origin",
        ),
        ("404", "There is no such model or response"),
        ("405", "The path does not take this method"),
        ("408", "The client was too slow"),
        ("409", "An operator has ended it"),
        ("413", "The body is too large"),
        ("429", "Its tenant is over a quota. Try again after Retry-After"),
        ("500", "It has killed a rank, and must not be sent again"),
        ("503", "Overload or a failure. Try again after Retry-After"),
    ] {
        all[status] = json!({"description": description, "content": error});
    }
    all
}
