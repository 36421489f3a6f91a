//! Renders a conversation into a prompt, with the model's chat template.

mod tool_text;

use serde_json::{Map, Value, json};

use crate::conversation::{Conversation, Message, ToolCall};
use crate::error::{Error, require};
use crate::markup::{THINK, TOOL_CALL, Thinking, ToolFormat, dsml};
use crate::text::{ChatTemplate, Language};

const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];
/// A template's other variables are the client's to set.
const RESERVED_VARIABLES: [&str; 3] = ["messages", "tools", "add_generation_prompt"];

pub struct Prompt {
    pub text: String,
    pub thinking: Thinking,
    /// What a message that is to be continued has of its answer, after any reasoning.
    pub begun: String,
    /// How calls are written, if any may be made.
    pub tool_format: Option<ToolFormat>,
}

/// It takes the messages out of the conversation, since they may be many megabytes.
pub fn render(conversation: &mut Conversation, language: &Language) -> Result<Prompt, Error> {
    let template = language.template().map_err(|error| Error::invalid("messages", error))?;
    conversation.tools.check()?;
    let mut variables = std::mem::take(&mut conversation.template_kwargs);
    if let Some(name) = RESERVED_VARIABLES.iter().find(|name| variables.contains_key(**name)) {
        return Err(Error::invalid("chat_template_kwargs", format!("chat_template_kwargs cannot set {name}")));
    }
    set_reasoning_variables(conversation, template, &mut variables)?;

    let mut messages = std::mem::take(&mut conversation.messages);
    let own_format = tool_format_of(template);
    let offered = conversation.tools.offered();
    if own_format.is_none() {
        messages = tool_text::write_into_messages(messages, offered);
    }
    let definitions = offered.iter().map(|tool| tool.definition.clone());
    let tools = own_format.filter(|_| !offered.is_empty()).map(|_| Value::from_iter(definitions));
    variables.insert("tools".into(), tools.into());

    let continues = conversation.continues_final_message;
    variables.insert("add_generation_prompt".into(), (!continues).into());
    // Where it comes out shows where the template begins to close the last message.
    let end_mark = format!("{:032x}", fastrand::u128(..));
    let mut begun = String::new();
    if let Some(last) = messages.last_mut().filter(|_| continues) {
        begun = last.content.rsplit(THINK[1]).next().unwrap_or_default().trim_start().into();
        last.content += &end_mark;
    }
    variables.insert("messages".into(), messages.into_iter().map(message_variable).collect());

    let mut text = template.render(&variables).map_err(|error| Error::invalid("messages", error))?;
    if continues {
        let missing = || Error::invalid("continue_final_message", "the chat template leaves out the last message");
        text.truncate(text.find(&end_mark).ok_or_else(missing)?);
    }
    let thinking = match THINK.map(|tag| text.trim_end().ends_with(tag)) {
        _ if !can_reason(template) => Thinking::No,
        [true, _] => Thinking::Begun,
        _ if begun.starts_with(THINK[0]) => Thinking::Begun,
        [_, is_over] if is_over || continues => Thinking::No,
        _ => Thinking::Maybe,
    };
    Ok(Prompt {
        text,
        thinking,
        begun,
        tool_format: (!offered.is_empty()).then(|| own_format.unwrap_or(ToolFormat::Hermes)),
    })
}

fn can_reason(template: &ChatTemplate) -> bool {
    THINK.iter().any(|tag| template.mentions(tag))
}

fn set_reasoning_variables(
    conversation: &Conversation,
    template: &ChatTemplate,
    variables: &mut Map<String, Value>,
) -> Result<(), Error> {
    // A model that never reasons can be asked for any of it, with the same result.
    let can_reason = can_reason(template);
    if let Some(thinks) = conversation.thinks {
        let has_switch = template.mentions("thinking");
        require!(
            has_switch || thinks || !can_reason,
            "thinking",
            "this model's chat template cannot switch its reasoning off"
        );
        for name in ["enable_thinking", "thinking"] {
            variables.entry(name).or_insert(thinks.into());
        }
    }
    if let Some(effort) = conversation.reasoning_effort.clone() {
        require!(
            EFFORTS.contains(&&*effort),
            "reasoning_effort",
            "reasoning_effort must be one of {}",
            EFFORTS.join(", ")
        );
        let is_heeded = template.mentions("reasoning_effort") || template.mentions("enable_thinking");
        require!(is_heeded || !can_reason, "reasoning_effort", "this model's chat template has no reasoning_effort");
        variables.entry("enable_thinking").or_insert((effort != "none").into());
        variables.entry("reasoning_effort").or_insert(effort.into());
    }
    Ok(())
}

/// The one that a template writes itself, if it is one of those that can be parsed.
fn tool_format_of(template: &ChatTemplate) -> Option<ToolFormat> {
    if !template.mentions("tools") || !template.mentions("tool_calls") {
        None
    } else if template.mentions(dsml::CALLS[0]) {
        Some(ToolFormat::Dsml)
    } else if template.mentions(TOOL_CALL[0]) && !template.mentions("<function=") && !template.mentions("<arg_key>") {
        Some(ToolFormat::Hermes)
    } else {
        (template.mentions("\"parameters\": ") && template.mentions("ipython")).then_some(ToolFormat::Llama3)
    }
}

/// In the form that transformers gives to templates.
fn message_variable(message: Message) -> Value {
    let Message { role, content, reasoning, tool_calls, tool_call_id, template_fields: mut fields } = message;
    fields.insert("role".into(), role.name().into());
    fields.extend(reasoning.map(|reasoning| ("reasoning_content".into(), reasoning.into())));
    fields.insert("content".into(), content.into());
    fields.extend(tool_call_id.map(|id| ("tool_call_id".into(), id.into())));
    if !tool_calls.is_empty() {
        fields.insert("tool_calls".into(), tool_calls.into_iter().map(call_variable).collect());
    }
    fields.into()
}

fn call_variable(ToolCall { id, name, arguments, template_fields }: ToolCall) -> Value {
    let mut call =
        if template_fields.is_empty() { json!({"id": id, "type": "function"}) } else { template_fields.into() };
    if let Some(id) = id {
        call["id"] = id.into();
    }
    call["function"]["name"] = name.into();
    call["function"]["arguments"] = arguments;
    call
}
