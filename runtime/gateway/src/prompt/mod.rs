//! Renders a conversation into a prompt, with the model's chat template.

mod messages;
mod probe;
mod tool_text;

pub use probe::FormatNames;
use probe::Traits;
use serde_json::{Map, Value, json};

use crate::conversation::{Conversation, EFFORTS, Message};
use crate::error::{Error, require};
use crate::images::{ImageFormat, Placeholder};
use crate::markup::{Markup, ReasoningFormat, Thinking};
use crate::text::ChatTemplate;

/// A template's other variables are the client's to set.
const RESERVED_VARIABLES: [&str; 3] = ["messages", "tools", "add_generation_prompt"];
const UNPARSABLE: &str = "this model's chat template writes tool calls in a format that cannot be parsed";
const OVERRIDES: &str = "model.tool_format or model.chat_template in cluster.toml can say otherwise";

pub struct Prompt {
    pub text: String,
    pub thinking: Thinking,
    /// What a message that is to be continued has of its answer, after any reasoning.
    pub begun: String,
    pub placeholders: Vec<Placeholder>,
}

/// A chat template, and what it has been found to do.
pub struct ChatFormat {
    template: ChatTemplate,
    traits: Traits,
}

impl ChatFormat {
    pub fn new(template: ChatTemplate, names: FormatNames) -> Self {
        Self { traits: probe::probe(&template, names), template }
    }

    pub fn markup(&self) -> Markup {
        self.traits.markup
    }

    pub fn require_parsable_calls(&self) -> Result<(), Error> {
        require!(self.traits.can_parse_calls, "tools", "{UNPARSABLE}; {OVERRIDES}");
        Ok(())
    }

    /// For an operator: its formats, and a conversation as the model would get it.
    pub fn describe(&self) -> Result<String, Error> {
        let Markup { tools, reasoning } = self.markup();
        let tools = match (self.traits.can_parse_calls, self.traits.shows_tools) {
            (false, _) => format!("{UNPARSABLE}, so requests with tools are refused; {OVERRIDES}"),
            (true, true) => tools.name.into(),
            (true, false) => format!("{}, with the tools described in the system message", tools.name),
        };
        let messages = vec![Message { content: "Hello".into(), ..Message::default() }];
        let Prompt { text, .. } = self.render(&mut Conversation { messages, ..Conversation::default() }, None)?;
        let reasoning = reasoning.map_or("none", |format| format.name);
        Ok(format!("Tool calls: {tools}\nReasoning: {reasoning}\nThe prompt for \"Hello\": {text:?}"))
    }

    /// For a model that embeds or reranks, whose template has roles of its own.
    pub fn render_roles(&self, messages: &[(&str, &str)], mut variables: Map<String, Value>) -> anyhow::Result<String> {
        // As sentence-transformers tells it.
        let signs = ["content[", ".type", "'type'", "\"type\""];
        let reads_parts = signs.iter().any(|sign| self.template.mentions(sign));
        let content = |text| if reads_parts { json!([{"type": "text", "text": text}]) } else { json!(text) };
        let messages = messages.iter().map(|(role, text)| json!({"role": role, "content": content(text)}));
        variables.insert("messages".into(), messages.collect());
        self.template.render(&variables)
    }

    /// It takes the messages out of the conversation, since they may be many megabytes.
    pub fn render(&self, conversation: &mut Conversation, images: Option<&ImageFormat>) -> Result<Prompt, Error> {
        conversation.tools.check()?;
        let images = images.filter(|_| !conversation.images.decoded.is_empty());
        let mut variables = std::mem::take(&mut conversation.template_kwargs);
        if let Some(name) = RESERVED_VARIABLES.iter().find(|name| variables.contains_key(**name)) {
            return Err(Error::invalid("chat_template_kwargs", format!("chat_template_kwargs cannot set {name}")));
        }
        self.set_reasoning_variables(conversation, &mut variables)?;

        let offered = conversation.tools.offered();
        let mut messages = tool_text::add(std::mem::take(&mut conversation.messages), offered, &self.traits);
        let definitions = offered.iter().map(|tool| tool.definition.clone());
        let tools = (self.traits.shows_tools && !offered.is_empty()).then(|| Value::from_iter(definitions));
        variables.insert("tools".into(), tools.into());

        let continues = conversation.continues_final_message;
        variables.insert("add_generation_prompt".into(), (!continues && !conversation.omits_generation_prompt).into());
        // Where it comes out shows where the template begins to close the last message.
        let end_mark = format!("{:032x}", fastrand::u128(..));
        let reasoning = self.markup().reasoning;
        let mut begun = String::new();
        if let Some(last) = messages.last_mut().filter(|_| continues) {
            let answer = reasoning.and_then(|it| last.content.rsplit(it.close).next()).unwrap_or(&last.content);
            begun = answer.trim_start().into();
            last.append(&end_mark);
        }
        variables.insert(
            "messages".into(),
            messages::to_variable(messages, &self.traits, conversation.is_translated, images),
        );

        let mut text = self.template.render(&variables).map_err(|error| Error::invalid("messages", error))?;
        if continues {
            let missing = || Error::invalid("continue_final_message", "the chat template leaves out the last message");
            text.truncate(text.find(&end_mark).ok_or_else(missing)?);
        }
        let mut placeholders = Vec::new();
        if let Some(format) = images {
            (text, placeholders) = format.find_placeholders(&text)?;
        }
        let thinking = reasoning.map_or(Thinking::No, |ReasoningFormat { open, close, channels, .. }| {
            if text.trim_end().ends_with(open) || begun.starts_with(open) {
                Thinking::Begun
            } else if continues || channels.is_none() && text.trim_end().ends_with(close) {
                Thinking::No
            } else {
                Thinking::Maybe
            }
        });
        Ok(Prompt { text, thinking, begun, placeholders })
    }

    fn set_reasoning_variables(
        &self,
        conversation: &Conversation,
        variables: &mut Map<String, Value>,
    ) -> Result<(), Error> {
        // A model that never reasons can be asked for any of it, with the same result.
        let is_binding = self.markup().reasoning.is_some() && !conversation.is_translated;
        if let Some(thinks) = conversation.thinks {
            require!(
                self.template.mentions("thinking") || thinks || !is_binding,
                "thinking",
                "this model's chat template cannot switch its reasoning off"
            );
            for name in ["enable_thinking", "thinking"] {
                variables.entry(name).or_insert(thinks.into());
            }
        }
        if let Some(effort) = conversation.reasoning_effort.as_deref() {
            let is_heeded = self.template.mentions("reasoning_effort") || self.template.mentions("enable_thinking");
            require!(
                is_heeded || !is_binding,
                "reasoning_effort",
                "this model's chat template has no reasoning_effort"
            );
            let level = |effort: &str| EFFORTS.iter().position(|known| *known == effort).unwrap_or_default();
            let nearest = self.traits.efforts.iter().rev().min_by_key(|known| level(known).abs_diff(level(effort)));
            variables.entry("enable_thinking").or_insert((effort != "none").into());
            let effort = nearest.filter(|_| conversation.is_translated).unwrap_or(&effort);
            variables.entry("reasoning_effort").or_insert((*effort).into());
        }
        Ok(())
    }
}
