//! Decodes Anthropic's system prompt, messages and tools into a conversation.

use std::collections::HashMap;

use serde_json::Value;

use crate::conversation::{
    Conversation, IMAGE_NOTICE, Message, Role, Tool, ToolChoice, check_effort, check_message_count,
};
use crate::error::{Error, require};
use crate::grammar::{Format, NamedFormat};
use crate::http::fields::Fields;
use crate::http::object::{Content, Object};
use crate::images::Source;
use crate::json_size::Allowance;

/// Claude Code begins its system prompt with this line, and changes it in every request.
const BILLING_LINE: &str = "x-anthropic-billing-header:";

#[derive(Default)]
pub struct DecodedMessages {
    pub conversation: Conversation,
    pub format: Option<NamedFormat>,
    /// The types of those that Anthropic's servers would have defined or run.
    pub ignored_tools: Vec<String>,
    pub asks_for_caching: bool,
    /// The tools that the history has loaded, or has taken away.
    is_loaded: HashMap<String, bool>,
    added_tools: Vec<Object>,
}

pub fn decode(fields: &mut Fields) -> Result<DecodedMessages, Error> {
    let mut decoded = DecodedMessages::default();
    decoded.conversation.is_translated = true;
    decoded.asks_for_caching = fields.take_small::<Value>("cache_control")?.is_some();
    let allowance = Allowance::for_messages();
    if let Some(system) = fields.take_counted("system", &allowance)? {
        decoded.add_content(Role::System, Content::new("system", system)?)?;
    }
    let messages: Option<Vec<_>> = fields.take_counted("messages", &allowance)?;
    let messages = messages.ok_or_else(|| Error::invalid("messages", "messages is missing"))?;
    check_message_count("messages", messages.len())?;
    for mut message in Object::list("messages", messages)? {
        let role = match &*message.need::<String>("role")? {
            "user" => Role::User,
            "assistant" => Role::Assistant,
            "system" => Role::System,
            _ => return Err(message.invalid("role", "must be user, assistant or system")),
        };
        decoded
            .add_content(role, message.content("content")?.ok_or_else(|| message.invalid("content", "is missing"))?)?;
    }
    let Conversation { messages, continues_final_message, .. } = &mut decoded.conversation;
    let is_begun = |last: &Message| last.role == Role::Assistant && last.tool_calls.is_empty();
    messages.pop_if(|last| is_begun(last) && last.content.is_empty());
    *continues_final_message = messages.last().is_some_and(is_begun);
    require!(!messages.is_empty(), "messages", "the messages have no content");

    decoded.add_tools(fields.take_list("tools")?)?;
    fields.take_nested("tool_choice")?.map(|choice| decoded.choose_tools(choice)).transpose()?;
    decoded.configure_output(fields)?;
    Ok(decoded)
}

impl DecodedMessages {
    fn add_text(&mut self, role: Role, mut text: String) {
        if role == Role::System && text.starts_with(BILLING_LINE) {
            text = text.split_once('\n').map_or("", |(_, rest)| rest.trim_start()).into();
        }
        if role != Role::System || !text.is_empty() {
            self.conversation.add_turn(Message::new(role, text));
        }
    }

    fn add_content(&mut self, role: Role, content: Content) -> Result<(), Error> {
        match content {
            Content::Text(text) => self.add_text(role, text),
            Content::Blocks(blocks) => blocks.into_iter().try_for_each(|block| self.add_block(role, block))?,
        }
        Ok(())
    }

    fn add_block(&mut self, role: Role, mut block: Object) -> Result<(), Error> {
        self.asks_for_caching |= block.take::<Value>("cache_control")?.is_some();
        let kind: String = block.need("type")?;
        match (&*kind, role) {
            ("thinking", Role::Assistant) => self.conversation.add_turn(Message::of_reasoning(block.need("thinking")?)),
            ("tool_use", Role::Assistant) => {
                let arguments = Value::Object(block.need("input")?);
                self.conversation.add_turn(Message::of_call(block.need("id")?, block.need("name")?, arguments));
            }
            ("tool_result", Role::User) => {
                let content = block.content("content")?.unwrap_or(Content::Blocks(Vec::new()));
                let text = content.into_text(|part| self.result_text(part))?;
                let text = if block.take("is_error")? == Some(true) { format!("Error: {text}") } else { text };
                self.conversation.add_turn(Message::of_result(block.need("tool_use_id")?, text));
            }
            ("image", _) => {
                let mark = self.add_image(block, false)?;
                self.add_text(role, mark);
            }
            ("tool_addition" | "tool_removal", _) => {
                let mut tool = block.object("tool")?.ok_or_else(|| block.invalid("tool", "is missing"))?;
                self.added_tools.extend(tool.object("definition")?);
                self.is_loaded.extend(tool.take("name")?.map(|name| (name, kind == "tool_addition")));
            }
            // These are what another server has thought or done.
            ("redacted_thinking" | "server_tool_use", _) => {}
            _ if kind.ends_with("_tool_result") => {}
            _ => match text_of(&kind, &mut block)? {
                Some(text) => self.add_text(role, text),
                None => {
                    return Err(block.invalid(
                        "type",
                        format!("is {kind:?}, which this model cannot read in a message of this role"),
                    ));
                }
            },
        }
        Ok(())
    }

    /// A result stays in the history, so refusing one would end the agent's whole session.
    fn result_text(&mut self, mut part: Object) -> Result<Option<String>, Error> {
        let kind: String = part.need("type")?;
        if kind == "tool_reference" {
            let name: String = part.need("tool_name")?;
            self.is_loaded.insert(name.clone(), true);
            return Ok(Some(format!("The tool {name} can now be called.")));
        }
        if kind == "image" {
            return self.add_image(part, true).map(Some);
        }
        Ok(Some(text_of(&kind, &mut part)?.unwrap_or(IMAGE_NOTICE.into())))
    }

    /// Returns its mark.
    fn add_image(&mut self, mut block: Object, is_in_result: bool) -> Result<String, Error> {
        let mut source = block.object("source")?.ok_or_else(|| block.invalid("source", "is missing"))?;
        let source = match &*source.need::<String>("type")? {
            "base64" => Source::Base64(source.need("data")?),
            "url" => Source::Url(source.need("url")?),
            _ if is_in_result => return Ok(IMAGE_NOTICE.into()),
            _ => return Err(source.invalid("type", "must be base64 or url")),
        };
        Ok(self.conversation.images.add(block.path, source, is_in_result))
    }

    fn add_tools(&mut self, tools: Vec<Object>) -> Result<(), Error> {
        let mut all = Vec::new();
        for mut tool in tools.into_iter().chain(std::mem::take(&mut self.added_tools)) {
            self.asks_for_caching |= tool.take::<Value>("cache_control")?.is_some();
            if let Some(kind) = tool.take::<String>("type")?.filter(|kind| kind != "custom") {
                self.ignored_tools.push(kind);
                continue;
            }
            let name: String = tool.need("name")?;
            let is_deferred = tool.take("defer_loading")?.unwrap_or(false);
            let (description, schema, is_strict) =
                (tool.take("description")?, tool.need("input_schema")?, tool.take("strict")?);
            all.push((Tool::new(&tool.path, &name, description, schema, is_strict.unwrap_or(false))?, is_deferred));
        }
        // Nothing would load the deferred tools if the search for them was left out.
        let defers = !self.ignored_tools.iter().any(|kind| kind.starts_with("tool_search"));
        all.retain(|(tool, is_deferred)| self.is_loaded.get(&tool.name).copied().unwrap_or(!(*is_deferred && defers)));
        self.conversation.tools.all = all.into_iter().map(|(tool, _)| tool).collect();
        Ok(())
    }

    fn choose_tools(&mut self, mut choice: Object) -> Result<(), Error> {
        let tools = &mut self.conversation.tools;
        tools.one_at_most = choice.take("disable_parallel_tool_use")?.unwrap_or(false);
        tools.choice = match &*choice.need::<String>("type")? {
            "auto" => ToolChoice::Auto,
            "none" => ToolChoice::None,
            "any" => ToolChoice::Required,
            "tool" => {
                tools.allowed = vec![choice.need("name")?];
                tools.one_at_most = true;
                ToolChoice::Required
            }
            _ => return Err(choice.invalid("type", "must be auto, any, tool or none")),
        };
        Ok(())
    }

    fn configure_output(&mut self, fields: &mut Fields) -> Result<(), Error> {
        self.conversation.template_kwargs = fields.take_small("chat_template_kwargs")?.unwrap_or_default();
        self.conversation.thinks = Some(match fields.take_nested("thinking")? {
            None => false,
            Some(mut thinking) => match &*thinking.need::<String>("type")? {
                "enabled" | "adaptive" | "between_tools" => true,
                "disabled" => false,
                _ => return Err(thinking.invalid("type", "must be enabled, adaptive or disabled")),
            },
        });
        let mut format = fields.take_nested("output_format")?.map(|format| ("output_format", format));
        if let Some(mut config) = fields.take_nested("output_config")? {
            let effort = check_effort("output_config.effort", config.take("effort")?)?;
            self.conversation.reasoning_effort = effort.filter(|_| self.conversation.thinks == Some(true));
            format = config.object("format")?.map(|format| ("output_config.format", format)).or(format);
        }
        if let Some((param, mut format)) = format {
            if format.need::<String>("type")? != "json_schema" {
                return Err(format.invalid("type", "must be json_schema"));
            }
            self.format = Some((param, Format::JsonSchema(format.need("schema")?)));
        }
        Ok(())
    }
}

/// `None` for a block that is not text of some kind.
fn text_of(kind: &str, block: &mut Object) -> Result<Option<String>, Error> {
    let body = match kind {
        "text" => return block.need("text").map(Some),
        "search_result" => block.content("content")?,
        "document" => {
            let mut source = block.object("source")?.ok_or_else(|| block.invalid("source", "is missing"))?;
            match &*source.need::<String>("type")? {
                "text" => Some(Content::Text(source.need("data")?)),
                "content" => source.content("content")?,
                _ => None,
            }
        }
        _ => None,
    };
    let body = body.map(|body| body.into_text(|mut part| part.need("text").map(Some))).transpose()?;
    let title = block.take::<String>("title")?.map(|title| title + "\n").unwrap_or_default();
    Ok(body.map(|body| title + &body))
}
