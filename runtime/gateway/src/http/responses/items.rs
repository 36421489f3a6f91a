//! Decodes the items of a request, and those of the responses that it follows, into a conversation.

use std::sync::Arc;

use bulkhead_core::Tenant;
use serde_json::{Value, json};

use super::stored;
use super::tools::{INPUT, SEARCH, Toolbox, function_name};
use crate::conversation::{Conversation, IMAGE_NOTICE, Message, Role, ToolCall, check_message_count};
use crate::error::{Error, require};
use crate::http::fields::Fields;
use crate::http::object::{Content, Object};
use crate::images::{Images, Source};
use crate::json_size::Allowance;
use crate::limits::BODY_BYTES;
use crate::response_store::ResponseStore;

/// What OpenAI's servers have done by themselves. It is left out of a history that comes from there.
const HOSTED_ITEMS: [&str; 7] = [
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "image_generation_call",
    "mcp_list_tools",
    "mcp_call",
    "mcp_approval_request",
];

/// Returns all the items, as JSON.
pub fn decode(
    fields: &mut Fields,
    (store, tenant): (&ResponseStore, Tenant),
    conversation: &mut Conversation,
    toolbox: &mut Toolbox,
) -> Result<Vec<Arc<str>>, Error> {
    const PREVIOUS: &str = "previous_response_id";
    let allowance = Allowance::for_messages();
    let mut items = Vec::new();
    if let Some(id) = fields.take::<String>(PREVIOUS)? {
        let missing = || Error {
            code: "previous_response_not_found",
            ..Error::invalid(PREVIOUS, stored::not_found(&id).message)
        };
        let previous = store.get(tenant, &id).ok_or_else(missing)?;
        items.extend(previous.input.iter().chain(&previous.output).cloned());
    }
    let earlier = items.len();
    let given = match fields.take_counted("input", &Allowance::for_messages())? {
        Some(Value::String(text)) => vec![json!({"role": "user", "content": text})],
        Some(Value::Array(given)) => given,
        None if earlier > 0 => Vec::new(),
        _ => return Err(Error::invalid("input", "input must be a string or a list of items")),
    };
    check_message_count("input", earlier + given.len())?;
    let mut bytes = items.iter().map(|item| item.len()).sum::<usize>();
    for (index, item) in given.into_iter().enumerate() {
        let is_reference = item["type"] == "item_reference" || item["type"].is_null() && item["role"].is_null();
        let item = match item["id"].as_str().filter(|_| is_reference) {
            None => item.to_string().into(),
            Some(id) => stored::find_item(store, tenant, id).ok_or_else(|| {
                Error::invalid(&format!("input[{index}].id"), format!("no stored response has the item {id:?}"))
            })?,
        };
        bytes += item.len();
        require!(
            bytes <= BODY_BYTES,
            "input",
            "the input is over {} MiB, with the responses before it",
            BODY_BYTES >> 20
        );
        items.push(item);
    }
    for (index, json) in items.iter().enumerate() {
        let path = index.checked_sub(earlier).map_or(PREVIOUS.into(), |index| format!("input[{index}]"));
        allowance.take(&path, json)?;
        let item = Object::new(path, serde_json::from_str(json).unwrap_or_default())?;
        if let Some(message) = message_of(item, toolbox, &mut conversation.images, &allowance)? {
            conversation.add_turn(message);
        }
    }
    Ok(items)
}

fn message_of(
    mut item: Object,
    toolbox: &mut Toolbox,
    images: &mut Images,
    allowance: &Allowance,
) -> Result<Option<Message>, Error> {
    let kind = item.take::<String>("type")?.unwrap_or("message".into());
    let call = |item: &mut Object, arguments| {
        let name = function_name(item.take::<String>("namespace")?.as_deref(), &item.need::<String>("name")?);
        Ok::<_, Error>(Message::of_call(item.need("call_id")?, name, arguments))
    };
    Ok(Some(match &*kind {
        "message" => {
            let role =
                Role::parse(&item.path.clone(), &item.need::<String>("role")?).ok().filter(|it| *it != Role::Tool);
            let role = role.ok_or_else(|| item.invalid("role", "must be user, assistant, system or developer"))?;
            Message::new(role, text(&mut item, "content", images, false)?)
        }
        "reasoning" => {
            let mut read = |name| Content::Blocks(item.objects(name)?).into_text(|mut part| part.take("text"));
            let Some(reasoning) = [read("content")?, read("summary")?].into_iter().find(|it| !it.is_empty()) else {
                return Ok(None);
            };
            Message::of_reasoning(reasoning)
        }
        "function_call" => {
            let json: String = item.need("arguments")?;
            let arguments = ToolCall::parse_arguments(&item.path, &json, allowance)?;
            call(&mut item, arguments)?
        }
        "custom_tool_call" => {
            let arguments = json!({INPUT: item.need::<String>("input")?});
            call(&mut item, arguments)?
        }
        "function_call_output" | "custom_tool_call_output" => {
            Message::of_result(item.need("call_id")?, text(&mut item, "output", images, true)?)
        }
        "additional_tools" => return toolbox.add_all(item.objects("tools")?, None).map(|()| None),
        "tool_search_call" | "tool_search_output" => {
            toolbox.add_all(item.objects("tools")?, None)?;
            let Some(id) = item.take("call_id")? else { return Ok(None) };
            match item.take("arguments")? {
                Some(arguments) => Message::of_call(id, SEARCH.into(), arguments),
                None => Message::of_result(id, "The tools that were found can now be called.".into()),
            }
        }
        _ if HOSTED_ITEMS.contains(&&*kind) => return Ok(None),
        _ => return Err(item.invalid("type", format!("is {kind:?}, which is not supported"))),
    }))
}

/// A result stays in the history, so refusing one of its parts would end the agent's whole session.
fn text(item: &mut Object, name: &str, images: &mut Images, is_result: bool) -> Result<String, Error> {
    let content = item.content(name)?.ok_or_else(|| item.invalid(name, "is missing"))?;
    content.into_text(|mut part| match (&*part.need::<String>("type")?, part.take("image_url")?) {
        ("input_text" | "output_text" | "text", _) => part.need("text").map(Some),
        ("refusal", _) => part.need("refusal").map(Some),
        ("input_image", Some(url)) => Ok(Some(images.add(part.path, Source::Url(url), is_result))),
        _ if is_result => Ok(Some(IMAGE_NOTICE.into())),
        ("input_image", None) => Err(part.invalid("image_url", "is missing, and no files are stored here")),
        (kind, _) => Err(part.invalid("type", format!("is {kind:?}, which this model cannot read"))),
    })
}
