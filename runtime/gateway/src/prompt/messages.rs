//! Messages in the form that transformers gives to templates, with what each template needs to take them.

use std::collections::HashMap;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::probe::{NullContent, Traits};
use crate::conversation::{Message, Role, ToolCall, add_paragraph};
use crate::images::{ImageFormat, Piece, mark, pieces};
use crate::markup::CallIds;
use crate::output::is_own_call_id;
use crate::text::python_json;

/// `is_translated` says that the client did not choose the fields, so they can be those that the template reads.
pub fn to_variable(
    mut messages: Vec<Message>,
    traits: &Traits,
    is_translated: bool,
    images: Option<&ImageFormat>,
) -> Value {
    if !traits.takes_system && messages.len() > 1 && messages[0].role == Role::System {
        let system = messages.remove(0);
        messages[0].prepend(&format!("{}\n\n", system.content));
    }
    if is_translated && !traits.takes_user_after_result {
        messages.dedup_by(|next, result| {
            let is_misplaced = (result.role, next.role) == (Role::Tool, Role::User);
            is_misplaced.then(|| add_paragraph(&mut result.content, &next.content)).is_some()
        });
    }
    if let Some(format) = images {
        messages.iter_mut().for_each(|message| show_images(message, traits, format));
    }
    rename_calls(&mut messages, traits.markup.tools.ids, is_translated);
    let reasoning_field = if is_translated { traits.reasoning_field } else { "reasoning_content" };
    messages.into_iter().map(|message| message_variable(message, traits, reasoning_field)).collect()
}

/// A user's go to the template as parts. Few templates expect any in other messages, so those are spelt out.
fn show_images(message: &mut Message, traits: &Traits, format: &ImageFormat) {
    if !pieces(&message.content).any(|piece| matches!(piece, Piece::Image(_))) {
        return;
    }
    if message.role != Role::User || !traits.reads_parts {
        message.content = format.spell_out(&message.content);
    } else if message.given_content.is_none() {
        let parts = pieces(&message.content).flat_map(|piece| match piece {
            Piece::Text(text) => vec![json!({"type": "text", "text": text})],
            Piece::Image(index) => vec![json!({"type": "text", "text": mark(index)}), json!({"type": "image"})],
        });
        message.given_content = Some(parts.collect());
    }
}

fn rename_calls(messages: &mut [Message], style: CallIds, is_translated: bool) {
    let mut renamed = HashMap::new();
    let mut index = 0;
    for message in messages {
        for call in &mut message.tool_calls {
            let Some(id) = &mut call.id else { continue };
            let new = match style {
                // Mistral's templates refuse any other.
                CallIds::NineLetters if id.chars().count() != 9 => {
                    Some(Sha256::digest(&*id)[..9].iter().map(|byte| char::from(b'a' + byte % 26)).collect())
                }
                // Kimi imitates the ids that it sees, and its tool's name is in them.
                CallIds::NameAndIndex if is_translated || is_own_call_id(id) => {
                    Some(format!("functions.{}:{index}", call.name))
                }
                _ => None,
            };
            if let Some(new) = new {
                renamed.insert(std::mem::replace(id, new), id.clone());
            }
            index += 1;
        }
        if let Some(new) = message.tool_call_id.as_ref().and_then(|id| renamed.get(id)) {
            message.tool_call_id = Some(new.clone());
        }
    }
}

fn message_variable(message: Message, traits: &Traits, reasoning_field: &str) -> Value {
    let Message { role, content, given_content, reasoning, tool_calls, tool_call_id, template_fields: mut fields } =
        message;
    fields.insert("role".into(), role.name().into());
    // gpt-oss's template has room for only one of the two beside a call.
    let has_room = reasoning_field != "thinking" || content.is_empty() || tool_calls.is_empty();
    fields.extend(reasoning.filter(|_| has_room).map(|reasoning| (reasoning_field.into(), reasoning.into())));
    let content = match (given_content, traits.null_content) {
        (_, NullContent::Required) if content.is_empty() && !tool_calls.is_empty() => Value::Null,
        (Some(Value::Null), NullContent::Accepted) if !tool_calls.is_empty() => Value::Null,
        (Some(parts @ Value::Array(_)), _) if traits.reads_parts && role == Role::User => parts,
        _ => content.into(),
    };
    fields.insert("content".into(), content);
    fields.extend(tool_call_id.map(|id| ("tool_call_id".into(), id.into())));
    if !tool_calls.is_empty() {
        fields.insert("tool_calls".into(), tool_calls.into_iter().map(|call| call_variable(call, traits)).collect());
    }
    fields.into()
}

fn call_variable(ToolCall { id, name, arguments, template_fields }: ToolCall, traits: &Traits) -> Value {
    let mut call =
        if template_fields.is_empty() { json!({"id": id, "type": "function"}) } else { template_fields.into() };
    if let Some(id) = id {
        call["id"] = id.into();
    }
    call["function"]["name"] = name.into();
    call["function"]["arguments"] = match arguments {
        Value::Object(_) if traits.takes_arguments_as_text => python_json(&arguments).into(),
        arguments => arguments,
    };
    call
}
