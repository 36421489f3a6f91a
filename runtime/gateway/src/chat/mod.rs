//! A conversation on its way to the model, and the reasoning and tool calls in what comes back.

pub mod dsml;
mod envelope;
mod split;
mod tools;

use serde_json::{Map, Value};
pub use split::{CallPart, Parts, Splitter};
pub use tools::{Dialect, Tool, Tools};

use crate::error::{Error, require};
use crate::json_size::Allowance;
use crate::limits;
use crate::text::Language;

pub const THINK: [&str; 2] = ["<think>", "</think>"];
const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];
const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];
/// A template's other variables are the client's to set.
const OURS: [&str; 3] = ["messages", "tools", "add_generation_prompt"];

pub type Message = Map<String, Value>;

#[derive(Default)]
pub struct Chat {
    /// In OpenAI's form.
    pub messages: Vec<Message>,
    /// Their calls' arguments have still to be taken from it.
    pub allowance: Allowance,
    pub tools: Tools,
    pub template_kwargs: Map<String, Value>,
    /// Whether it is to reason, if the client said.
    pub thinks: Option<bool>,
    pub reasoning_effort: Option<String>,
    pub continues_final_message: bool,
    /// Leave the reasoning in the text.
    pub keeps_reasoning_inline: bool,
}

/// Whether an answer begins with reasoning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Thinking {
    #[default]
    No,
    /// If it opens with the tag.
    Maybe,
    /// The prompt has opened the tag.
    Begun,
}

pub struct Rendered {
    pub prompt: String,
    pub thinking: Thinking,
    /// How calls are written, if any may be made.
    pub dialect: Option<Dialect>,
}

impl Chat {
    pub fn render(&mut self, language: &Language) -> Result<Rendered, Error> {
        let template = language.template().map_err(|error| Error::invalid("messages", error))?;
        let (count, most) = (self.messages.len(), limits::MESSAGES);
        require!((1..=most).contains(&count), "messages", "there are {count} messages, and must be from 1 to {most}");
        self.messages
            .iter_mut()
            .enumerate()
            .try_for_each(|(index, message)| normalise(index, message, &self.allowance))?;
        self.tools.check()?;

        let mut variables = std::mem::take(&mut self.template_kwargs);
        if let Some(name) = OURS.iter().find(|name| variables.contains_key(**name)) {
            return Err(Error::invalid("chat_template_kwargs", format!("chat_template_kwargs cannot set {name}")));
        }
        // A model that never reasons can be asked for any of it, with the same result.
        let can_reason = THINK.iter().any(|tag| template.mentions(tag));
        if let Some(thinks) = self.thinks {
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
        if let Some(effort) = self.reasoning_effort.take() {
            require!(
                EFFORTS.contains(&&*effort),
                "reasoning_effort",
                "reasoning_effort must be one of {}",
                EFFORTS.join(", ")
            );
            let is_heeded = template.mentions("reasoning_effort") || template.mentions("enable_thinking");
            require!(
                is_heeded || !can_reason,
                "reasoning_effort",
                "this model's chat template has no reasoning_effort"
            );
            variables.entry("enable_thinking").or_insert((effort != "none").into());
            variables.entry("reasoning_effort").or_insert(effort.into());
        }
        let native = Dialect::of(template);
        let offered = self.tools.offered();
        if native.is_none() {
            tools::spell_out(&mut self.messages, offered);
        }
        let specs = offered.iter().map(|tool| tool.spec.clone());
        variables
            .insert("tools".into(), native.filter(|_| !offered.is_empty()).map(|_| Value::from_iter(specs)).into());
        variables.insert("add_generation_prompt".into(), (!self.continues_final_message).into());
        // Where it comes out shows where the template begins to close the last message.
        let (last, mark) = (self.messages.len() - 1, format!("{:032x}", fastrand::u128(..)));
        if let Some(Value::String(text)) =
            self.messages[last].get_mut("content").filter(|_| self.continues_final_message)
        {
            *text += &mark;
        }
        variables.insert("messages".into(), Value::from_iter(std::mem::take(&mut self.messages)));

        let mut prompt = template.render(&variables).map_err(|error| Error::invalid("messages", error))?;
        if self.continues_final_message {
            let missing = || Error::invalid("continue_final_message", "the chat template leaves out the last message");
            prompt.truncate(prompt.find(&mark).ok_or_else(missing)?);
        }
        let thinking = match THINK.map(|tag| prompt.trim_end().ends_with(tag)) {
            _ if !can_reason => Thinking::No,
            [true, _] => Thinking::Begun,
            [_, is_over] if is_over || self.continues_final_message => Thinking::No,
            _ => Thinking::Maybe,
        };
        Ok(Rendered { prompt, thinking, dialect: (!offered.is_empty()).then(|| native.unwrap_or(Dialect::Hermes)) })
    }
}

/// Some clients replay an answer's reasoning as parts of its content. Templates look for it in a field of its own.
fn move_thinking_parts(message: &mut Message) {
    let Some(Value::Array(parts)) = message.get_mut("content") else { return };
    let is_thinking =
        |part: &mut Value| matches!(part["type"].as_str(), Some("thinking" | "reasoning" | "redacted_thinking"));
    let text =
        |part: Value| ["thinking", "reasoning", "text"].iter().find_map(|name| part[name].as_str().map(String::from));
    let thoughts: Vec<_> = parts.extract_if(.., is_thinking).filter_map(text).collect();
    if !thoughts.is_empty() {
        message.entry("reasoning_content").or_insert(thoughts.join("\n").into());
    }
}

/// Gives a message the form that templates expect: a role that they know, its content as one string, and its calls'
/// arguments as objects.
fn normalise(index: usize, message: &mut Message, allowance: &Allowance) -> Result<(), Error> {
    let param = &format!("messages[{index}]");
    message.retain(|name, value| !value.is_null() && (name != "tool_calls" || value.as_array() != Some(&Vec::new())));
    let role = message.get("role").and_then(Value::as_str).unwrap_or_default();
    require!(ROLES.contains(&role), param, "{param}.role must be one of {}", ROLES.join(", "));
    if let Some(name) = ["audio", "function_call"].iter().find(|name| message.contains_key(**name)) {
        return Err(Error::unsupported(&format!("{param}.{name}")));
    }
    if role == "assistant" {
        move_thinking_parts(message);
    }
    let role = message["role"].as_str().unwrap_or_default();
    let content = match message.get("content") {
        Some(Value::String(text)) => Some(text.clone()),
        Some(Value::Array(parts)) => {
            let texts = parts.iter().map(|part| match part["type"].as_str()? {
                kind @ ("text" | "refusal") => part[kind].as_str(),
                _ => None,
            });
            texts.collect::<Option<Vec<_>>>().map(|texts| texts.join("\n"))
        }
        None if role == "assistant" => Some(String::new()),
        _ => None,
    };
    require!(content.is_some(), param, "{param}.content must be a string, or a list of parts whose type is \"text\"");
    if role == "developer" {
        message.insert("role".into(), "system".into());
    }
    message.insert("content".into(), content.into());
    if let Some(calls) = message.get_mut("tool_calls") {
        let is_call = |call: &Value| call["function"]["name"].is_string();
        let calls = calls.as_array_mut().filter(|calls| calls.iter().all(is_call));
        let malformed =
            || Error::invalid(param, format!("{param}.tool_calls must be a list, each with a function.name"));
        for arguments in calls.ok_or_else(malformed)?.iter_mut().map(|call| &mut call["function"]["arguments"]) {
            match arguments.as_str().map(str::trim) {
                Some("") => *arguments = Map::new().into(),
                // A call that was cut off by max_tokens stays as it was written.
                Some(json) => {
                    allowance.take(param, json)?;
                    *arguments = serde_json::from_str(json).unwrap_or_else(|_| json.into());
                }
                None => {}
            }
        }
    }
    Ok(())
}
