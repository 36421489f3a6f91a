//! Decodes OpenAI's messages and tools into a conversation.

use serde_json::{Map, Value, json};

use crate::conversation::{
    Conversation, Message, Role, Tool, ToolCall, ToolChoice, Tools, check_effort, check_message_count, join_parts,
};
use crate::error::{Error, require};
use crate::http::fields::Fields;
use crate::images::{Images, Source};
use crate::json_size::Allowance;
use crate::request::Input;

type Object = Map<String, Value>;

pub fn decode_conversation(fields: &mut Fields) -> Result<Input, Error> {
    let allowance = Allowance::for_messages();
    let messages: Vec<Object> = fields
        .take_counted("messages", &allowance)?
        .ok_or_else(|| Error::invalid("messages", "messages is missing"))?;
    check_message_count("messages", messages.len())?;
    // Mistral's and DeepSeek's way to ask for the same.
    let prefix = messages.iter().position(|message| message.get("prefix") == Some(&true.into()));
    let is_in_place = prefix.is_none_or(|index| index + 1 == messages.len());
    require!(is_in_place, "messages", "only the last message can be a prefix");
    let continues_final_message = fields.take("continue_final_message")?.unwrap_or(false) || prefix.is_some();
    let omits_generation_prompt = fields.take("add_generation_prompt")? == Some(false);
    let mut images = Images::default();
    let decode = |(index, fields)| message(&format!("messages[{index}]"), fields, &allowance, &mut images);
    Ok(Input::Chat(Box::new(Conversation {
        messages: messages.into_iter().enumerate().map(decode).collect::<Result<_, _>>()?,
        images,
        tools: tools(fields)?,
        template_kwargs: fields.take_small("chat_template_kwargs")?.unwrap_or_default(),
        thinks: thinks(fields)?,
        reasoning_effort: check_effort("reasoning_effort", fields.take("reasoning_effort")?)?,
        continues_final_message,
        omits_generation_prompt,
        is_translated: false,
        keeps_reasoning_inline: fields.take("separate_reasoning")? == Some(false),
    })))
}

/// DeepSeek's switch, or Qwen's.
fn thinks(fields: &mut Fields) -> Result<Option<bool>, Error> {
    let mut thinking = fields.take_object("thinking")?;
    let kind = thinking.take::<String>("type")?;
    thinking.finish(&[], &[])?;
    let is_known = matches!(kind.as_deref(), None | Some("enabled" | "disabled"));
    require!(is_known, "thinking", "thinking.type must be enabled or disabled");
    Ok(kind.map(|kind| kind == "enabled").or(fields.take("enable_thinking")?))
}

fn tools(fields: &mut Fields) -> Result<Tools, Error> {
    let specs: Vec<Value> = fields.take_small("tools")?.unwrap_or_default();
    let choice = fields.take_small("tool_choice")?.unwrap_or_else(|| Value::from("auto"));
    let name = |tool: &Value| tool["function"]["name"].as_str().map(String::from);
    let (mode, allowed) = match choice["type"].as_str() {
        Some("function") => (Some("required"), name(&choice).map(|name| vec![name])),
        Some("allowed_tools") => {
            let listed = choice["allowed_tools"]["tools"].as_array().filter(|tools| !tools.is_empty());
            (choice["allowed_tools"]["mode"].as_str(), listed.and_then(|tools| tools.iter().map(name).collect()))
        }
        _ => (choice.as_str(), Some(Vec::new())),
    };
    let (Some(mode), Some(allowed)) = (mode.and_then(ToolChoice::named), allowed) else {
        return Err(Error::invalid(
            "tool_choice",
            "tool_choice must be auto, none, required, a function or allowed_tools",
        ));
    };
    Ok(Tools {
        all: specs
            .into_iter()
            .enumerate()
            .map(|(index, spec)| Tool::from_definition(index, spec))
            .collect::<Result<_, _>>()?,
        choice: mode,
        allowed,
        one_at_most: fields.take("parallel_tool_calls")? == Some(false) || choice["type"] == "function",
    })
}

fn message(param: &str, mut fields: Object, allowance: &Allowance, images: &mut Images) -> Result<Message, Error> {
    let mut given_content = fields.get("content").is_none_or(Value::is_null).then_some(Value::Null);
    fields.retain(|name, value| !value.is_null() && (name != "tool_calls" || value.as_array() != Some(&Vec::new())));
    let role = Role::parse(param, &take_text(&mut fields, "role").unwrap_or_default())?;
    if let Some(name) = ["audio", "function_call"].iter().find(|name| fields.contains_key(**name)) {
        return Err(Error::unsupported(&format!("{param}.{name}")));
    }
    let mut reasoning = take_text(&mut fields, "reasoning_content");
    let content = match fields.get_mut("content").map(Value::take) {
        Some(Value::String(text)) => Some(text),
        Some(Value::Array(mut parts)) => {
            if role == Role::Assistant {
                reasoning = reasoning.or(take_thinking_parts(&mut parts));
            }
            let mut given_parts = Vec::new();
            let text_of = |(index, mut part): (usize, Value)| {
                if let kind @ ("text" | "refusal") = part["type"].as_str()? {
                    let text = part[kind].as_str()?.to_owned();
                    given_parts.push(part);
                    return Some(text);
                }
                let source = Source::Url(take_image_url(&mut part)?);
                let mark = images.add(format!("{param}.content[{index}]"), source, role == Role::Tool);
                given_parts.push(json!({"type": "text", "text": mark}));
                given_parts.push(json!({"type": "image"}));
                Some(mark)
            };
            let text = parts.into_iter().enumerate().map(text_of).collect::<Option<_>>().map(join_parts);
            given_content = Some(given_parts.into());
            text
        }
        None if role == Role::Assistant => Some(String::new()),
        _ => None,
    };
    let content = content.ok_or_else(|| {
        Error::invalid(
            param,
            format!("{param}.content must be a string, or a list of parts of type \"text\" or \"image_url\""),
        )
    })?;
    let tool_calls = match fields.get_mut("tool_calls").map(Value::take) {
        Some(Value::Array(calls)) => {
            calls.into_iter().map(|call| tool_call(param, call, allowance)).collect::<Result<_, _>>()?
        }
        Some(_) => return Err(malformed_calls(param)),
        None => Vec::new(),
    };
    let tool_call_id = take_text(&mut fields, "tool_call_id");
    Ok(Message { role, content, given_content, reasoning, tool_calls, tool_call_id, template_fields: fields })
}

/// In OpenAI's form, or in the shorter ones that vLLM takes too.
fn take_image_url(part: &mut Value) -> Option<String> {
    matches!(part["type"].as_str()?, "image_url" | "input_image").then_some(())?;
    let mut given = part.get_mut("image_url")?.take();
    serde_json::from_value(given.get_mut("url").map(Value::take).unwrap_or(given)).ok()
}

fn tool_call(param: &str, call: Value, allowance: &Allowance) -> Result<ToolCall, Error> {
    let Value::Object(mut fields) = call else { return Err(malformed_calls(param)) };
    let function = fields.get_mut("function").and_then(Value::as_object_mut).ok_or_else(|| malformed_calls(param))?;
    let name = take_text(function, "name").ok_or_else(|| malformed_calls(param))?;
    let arguments = match function.get_mut("arguments").map(Value::take).unwrap_or_default() {
        Value::String(json) => ToolCall::parse_arguments(param, &json, allowance)?,
        parsed => parsed,
    };
    Ok(ToolCall { id: take_text(&mut fields, "id"), name, arguments, template_fields: fields })
}

fn malformed_calls(param: &str) -> Error {
    Error::invalid(param, format!("{param}.tool_calls must be a list, each with a function.name"))
}

/// It leaves a null, which keeps the field's place. A value of another type is left for the template.
fn take_text(fields: &mut Object, name: &str) -> Option<String> {
    let value = fields.get_mut(name).filter(|value| value.is_string())?;
    serde_json::from_value(value.take()).ok()
}

/// Some clients replay an answer's reasoning as parts of its content.
fn take_thinking_parts(parts: &mut Vec<Value>) -> Option<String> {
    let is_thinking =
        |part: &mut Value| matches!(part["type"].as_str(), Some("thinking" | "reasoning" | "redacted_thinking"));
    let text =
        |part: Value| ["thinking", "reasoning", "text"].iter().find_map(|name| part[name].as_str().map(String::from));
    let thoughts: Vec<_> = parts.extract_if(.., is_thinking).filter_map(text).collect();
    (!thoughts.is_empty()).then(|| thoughts.join("\n"))
}
