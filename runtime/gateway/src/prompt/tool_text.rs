//! For a template that has no place for tools: writes them, their calls and their results into the messages' text.

use serde_json::json;

use crate::conversation::{Message, Role, Tool, ToolCall};
use crate::markup::TOOL_CALL;
use crate::text::python_json;

pub fn write_into_messages(original: Vec<Message>, offered: &[Tool]) -> Vec<Message> {
    let [open, close] = TOOL_CALL;
    let mut messages = Vec::<Message>::new();
    let mut follows_result = false;
    for mut message in original {
        for ToolCall { name, arguments, .. } in std::mem::take(&mut message.tool_calls) {
            let call = python_json(&json!({"name": name, "arguments": arguments}));
            let separator = if message.content.is_empty() { "" } else { "\n" };
            message.content += &format!("{separator}{open}\n{call}\n{close}");
        }
        message.template_fields.shift_remove("tool_calls");
        let is_result = message.role == Role::Tool;
        if is_result {
            message.content = format!("<tool_response>\n{}\n</tool_response>", message.content);
            message.role = Role::User;
        }
        // Some templates insist that the roles alternate.
        match messages.last_mut().filter(|_| is_result && follows_result) {
            Some(results) => results.content.extend(["\n", &message.content]),
            None => messages.push(message),
        }
        follows_result = is_result;
    }
    if offered.is_empty() {
        return messages;
    }
    let listed: Vec<_> = offered.iter().map(|tool| python_json(&tool.definition)).collect();
    let notice = format!(
        "These functions are available:\n<tools>\n{}\n</tools>\n\nTo call one, write:\n\
         {open}\n{{\"name\": NAME, \"arguments\": JSON_OBJECT}}\n{close}",
        listed.join("\n")
    );
    match messages.first_mut().filter(|first| first.role == Role::System) {
        Some(system) => system.content += &format!("\n\n{notice}"),
        None => messages.insert(0, Message { role: Role::System, content: notice, ..Message::default() }),
    }
    messages
}
