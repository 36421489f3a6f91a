//! Writes into the messages' text what a template has no place for: the tools, their calls or their results.

use serde_json::json;

use super::probe::Traits;
use crate::conversation::{Message, Role, Tool};
use crate::markup::{Arguments, ToolFormat};
use crate::text::python_json;

pub fn add(mut messages: Vec<Message>, offered: &[Tool], traits: &Traits) -> Vec<Message> {
    let format = traits.markup.tools;
    if !traits.shows_calls && traits.can_parse_calls {
        messages.iter_mut().for_each(|message| write_calls(message, format));
    }
    if traits.shows_tools {
        return messages;
    }
    if !traits.shows_calls {
        messages = write_results(messages);
    }
    if !offered.is_empty() {
        let notice = describe(offered, format);
        match messages.first_mut().filter(|first| first.role == Role::System) {
            Some(system) => system.append(&format!("\n\n{notice}")),
            None => messages.insert(0, Message { role: Role::System, content: notice, ..Message::default() }),
        }
    }
    messages
}

fn write_calls(message: &mut Message, format: &ToolFormat) {
    let calls = std::mem::take(&mut message.tool_calls);
    message.template_fields.shift_remove("tool_calls");
    if !calls.is_empty() {
        let separator = if message.content.is_empty() { "" } else { "\n" };
        message
            .append(&format!("{separator}{}", format.write(calls.iter().map(|call| (&*call.name, &call.arguments)))));
    }
}

fn write_results(original: Vec<Message>) -> Vec<Message> {
    let mut messages = Vec::<Message>::new();
    let mut follows_result = false;
    for mut message in original {
        let is_result = message.role == Role::Tool;
        if is_result {
            message.prepend("<tool_response>\n");
            message.append("\n</tool_response>");
            message.role = Role::User;
        }
        // Some templates insist that the roles alternate.
        match messages.last_mut().filter(|_| is_result && follows_result) {
            Some(results) => results.content.extend(["\n", &message.content]),
            None => messages.push(message),
        }
        follows_result = is_result;
    }
    messages
}

fn describe(tools: &[Tool], format: &ToolFormat) -> String {
    let listed = Vec::from_iter(tools.iter().map(|tool| python_json(&tool.definition))).join("\n");
    let arguments = json!({"ARGUMENT": "VALUE"});
    let mut example = format.write([("NAME", &arguments)]);
    if format.arguments == Arguments::Json {
        example = example.replace(&python_json(&arguments), "JSON_OBJECT").replace("\"NAME\"", "NAME");
    }
    format!("These functions are available:\n<tools>\n{listed}\n</tools>\n\nTo call one, write:\n{example}")
}
