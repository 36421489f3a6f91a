//! OpenAI's Responses API: its routes and its parameters.

mod encoder;
mod items;
mod stored;
mod tools;

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::routing::post;
use axum::{Json, Router};
use bulkhead_core::Tenant;
use encoder::ResponsesEncoder;
use serde_json::{Value, json};
use tools::Toolbox;

use super::api::{Api, Context, Decoded};
use super::errors::openai_error_body;
use super::fields::Fields;
use super::{Shared, params, respond, with_body};
use crate::conversation::{Conversation, Message, Role, check_effort};
use crate::error::{Error, require};
use crate::grammar::{Format, NamedFormat};
use crate::request::{GenerateRequest, Input};
use crate::server::Server;
use crate::tokenize::tokenize;

const RESPONSES: Api = Api { operation: "chat", decode, error_body: openai_error_body };
const IMMATERIAL: [&str; 9] = [
    "user",
    "safety_identifier",
    "service_tier",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "client_metadata",
    "stream_options",
    // It counts only the calls of hosted tools.
    "max_tool_calls",
];
const NEUTRAL: [(&str, &[&str]); 3] =
    [("background", &["false"]), ("truncation", &["\"disabled\"", "\"auto\""]), ("context_management", &["[]"])];
/// A response repeats these, each with its default.
const REPEATED: [(&str, &str); 9] = [
    ("instructions", "null"),
    ("max_output_tokens", "null"),
    ("metadata", "{}"),
    ("parallel_tool_calls", "true"),
    ("previous_response_id", "null"),
    ("reasoning", "null"),
    ("text", r#"{"format": {"type": "text"}}"#),
    ("tool_choice", "\"auto\""),
    ("tools", "[]"),
];

/// What a request gives the model.
struct Prompting {
    conversation: Conversation,
    format: Option<NamedFormat>,
    toolbox: Toolbox,
    /// With those of the responses before it, as JSON.
    items: Vec<Arc<str>>,
}

pub fn routes() -> Router<Arc<Server>> {
    Router::new()
        .route("/v1/responses", post(|State(server), request| respond::generate(server, RESPONSES, request)))
        .route("/v1/responses/input_tokens", post(count_tokens))
        .merge(stored::routes())
}

fn decode(Context { server, trace, headers, model }: &Context, mut fields: Fields) -> Result<Decoded, Error> {
    let tenant = model.caller.id;
    let given = REPEATED.map(|(name, default)| (name, fields.peek(name).unwrap_or(default)));
    let mut request = params::one_answer(&mut fields, headers, model)?;
    request.max_tokens = fields.take("max_output_tokens")?;
    let include: Vec<String> = fields.take("include")?.unwrap_or_default();
    let top = fields.take("top_logprobs")?.filter(|top| *top > 0);
    request.sampling.logprobs = top.or(include.iter().any(|it| it == "message.output_text.logprobs").then_some(0));
    let Prompting { conversation, format, mut toolbox, items } = prompting(&mut fields, server, tenant)?;
    require!(format.is_none() || request.format.is_none(), "text.format", "there can be only one format");
    fields.take_nested("metadata")?;
    let streams = fields.take("stream")?.unwrap_or(false);
    let stores = fields.take("store")?.unwrap_or(true);
    fields.finish(&IMMATERIAL, &NEUTRAL)?;

    let id = format!("resp_{:032x}", fastrand::u128(..));
    trace.name_reply(id.clone());
    let mut response = json!({
        "id": id,
        "object": "response",
        "created_at": chrono::Utc::now().timestamp(),
        "model": model.reply_name(),
        "temperature": request.sampling.temperature.to_string().parse::<f64>().ok(),
        "top_p": request.sampling.top_p.to_string().parse::<f64>().ok(),
        "store": stores,
        "truncation": "disabled",
    });
    for (name, json) in given {
        response[name] = serde_json::from_str(json).unwrap_or_default();
    }
    let ignored_tools = std::mem::take(&mut toolbox.ignored);
    let to_store = stores.then_some((tenant, items));
    let encoder = ResponsesEncoder::new(
        Arc::clone(server),
        Arc::clone(model),
        response,
        toolbox,
        request.sampling.logprobs,
        to_store,
    );
    let request = GenerateRequest {
        inputs: vec![Input::Chat(Box::new(conversation))],
        format: format.or(request.format),
        ..request
    };
    Ok(Decoded { requests: vec![request], streams, encoder: Box::new(encoder), ignored_tools })
}

fn prompting(fields: &mut Fields, server: &Server, tenant: Tenant) -> Result<Prompting, Error> {
    let mut conversation = Conversation { is_translated: true, ..Conversation::default() };
    if let Some(instructions) = fields.take::<String>("instructions")?.filter(|text| !text.is_empty()) {
        conversation.add_turn(Message::new(Role::System, instructions));
    }
    let mut toolbox = Toolbox::default();
    toolbox.add_all(fields.take_list("tools")?, None)?;
    let items = items::decode(fields, (&server.responses, tenant), &mut conversation, &mut toolbox)?;
    require!(!conversation.messages.is_empty(), "input", "input has no message");
    conversation.tools = toolbox.choose(fields)?;
    conversation.template_kwargs = fields.take_small("chat_template_kwargs")?.unwrap_or_default();
    if let Some(mut reasoning) = fields.take_nested("reasoning")? {
        conversation.reasoning_effort = check_effort("reasoning.effort", reasoning.take("effort")?)?;
        conversation.thinks = conversation.reasoning_effort.as_ref().map(|effort| effort != "none");
    }
    Ok(Prompting { conversation, format: format(fields)?, toolbox, items })
}

fn format(fields: &mut Fields) -> Result<Option<NamedFormat>, Error> {
    let format = fields.take_nested("text")?.map(|mut text| text.object("format")).transpose()?;
    let Some(mut format) = format.flatten() else { return Ok(None) };
    let format = match &*format.need::<String>("type")? {
        "text" => return Ok(None),
        "json_object" => Format::any_object(),
        "json_schema" => Format::JsonSchema(format.need("schema")?),
        _ => return Err(format.invalid("type", "must be text, json_object or json_schema")),
    };
    Ok(Some(("text.format", format)))
}

async fn count_tokens(State(server): Shared, request: Request) -> Result<Json<Value>, Error> {
    let shared = Arc::clone(&server);
    let count = with_body(&server, request, move |mut fields, _, model| {
        let input = Input::Chat(Box::new(prompting(&mut fields, &shared, model.caller.id)?.conversation));
        fields.finish(&IMMATERIAL, &NEUTRAL)?;
        Ok(tokenize(vec![input], false, &model)?[0].len())
    });
    Ok(Json(json!({"object": "response.input_tokens", "input_tokens": count.await?})))
}
