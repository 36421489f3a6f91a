//! A conversation, in the one form that every API is decoded into.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

use crate::error::{Error, require};
use crate::json_size::Allowance;
use crate::limits;

#[derive(Default)]
pub struct Conversation {
    pub messages: Vec<Message>,
    pub tools: Tools,
    /// More variables for the chat template.
    pub template_kwargs: Map<String, Value>,
    /// Whether the model is to reason, if the client said.
    pub thinks: Option<bool>,
    pub reasoning_effort: Option<String>,
    pub continues_final_message: bool,
    /// Leave the reasoning in the text.
    pub keeps_reasoning_inline: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    System,
    #[default]
    User,
    Assistant,
    Tool,
}

#[derive(Default)]
pub struct Message {
    pub role: Role,
    pub content: String,
    pub reasoning: Option<String>,
    pub tool_calls: Vec<ToolCall>,
    /// The call that a tool's message answers.
    pub tool_call_id: Option<String>,
    pub template_fields: TemplateFields,
}

#[derive(Default)]
pub struct ToolCall {
    pub id: Option<String>,
    pub name: String,
    /// An object, or the text of a call that was cut off.
    pub arguments: Value,
    pub template_fields: TemplateFields,
}

/// What else a client sent, since a chat template may read any field. It may also have the typed fields' keys, as
/// nulls, so that a template which prints the whole object keeps the client's order.
pub type TemplateFields = Map<String, Value>;

pub struct Tool {
    pub name: String,
    /// `None` if it takes no arguments.
    pub parameters: Option<Value>,
    pub is_strict: bool,
    /// What the chat template is shown.
    pub definition: Value,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
}

#[derive(Default)]
pub struct Tools {
    pub all: Vec<Tool>,
    pub choice: ToolChoice,
    /// If there are any, only these may be called.
    pub allowed: Vec<String>,
    pub one_at_most: bool,
}

impl Role {
    const NAMES: [(&str, Self); 5] = [
        ("system", Self::System),
        ("developer", Self::System),
        ("user", Self::User),
        ("assistant", Self::Assistant),
        ("tool", Self::Tool),
    ];

    /// `param` names the message.
    pub fn parse(param: &str, name: &str) -> Result<Self, Error> {
        let role = Self::NAMES.iter().find(|(known, _)| *known == name).map(|(_, role)| *role);
        role.ok_or_else(|| {
            Error::invalid(param, format!("{param}.role must be one of {}", Self::NAMES.map(|it| it.0).join(", ")))
        })
    }

    pub fn name(self) -> &'static str {
        Self::NAMES.iter().find(|(_, role)| *role == self).expect("every role has a name").0
    }
}

/// Decoders call it before they convert any message.
pub fn check_message_count(count: usize) -> Result<(), Error> {
    let most = limits::MESSAGES;
    require!((1..=most).contains(&count), "messages", "there are {count} messages, and must be from 1 to {most}");
    Ok(())
}

impl ToolCall {
    /// A call that was cut off by `max_tokens` stays as it was written.
    pub fn parse_arguments(param: &str, json: &str, allowance: &Allowance) -> Result<Value, Error> {
        let json = json.trim();
        allowance.take(param, json)?;
        Ok(if json.is_empty() { json!({}) } else { serde_json::from_str(json).unwrap_or_else(|_| json.into()) })
    }
}

impl Tool {
    /// From the definition that chat templates expect, which is OpenAI's.
    pub fn from_definition(index: usize, definition: Value) -> Result<Self, Error> {
        let param = &format!("tools[{index}]");
        let function = &definition["function"];
        require!(
            definition.get("type").is_none_or(|kind| kind == "function"),
            param,
            "{param}.type must be \"function\""
        );
        let name = function["name"].as_str().filter(|name| limits::is_plain_id(name));
        let name = name.ok_or_else(|| {
            Error::invalid(
                param,
                format!("{param}.function.name must be up to 128 letters, digits, `_`, `-`, `.` or `:`"),
            )
        })?;
        let mut parameters = match &function["parameters"] {
            Value::Null => json!({"properties": {}}),
            given => given.clone(),
        };
        let is_for_object = parameters.is_object() && [Value::Null, "object".into()].contains(&parameters["type"]);
        require!(is_for_object, param, "{param}.function.parameters must be the JSON Schema of an object");
        parameters["type"] = "object".into();
        // To the standard this allows any argument, but it is how a function with none is usually written.
        let is_remark = |(keyword, value): (&String, &Value)| match keyword.as_str() {
            "type" | "title" | "description" | "$schema" => true,
            "properties" => *value == json!({}),
            "required" => value.as_array().is_none_or(Vec::is_empty),
            keyword => keyword == "additionalProperties" && *value == false,
        };
        let is_empty = parameters.get("properties").or(parameters.get("additionalProperties")).is_some()
            && parameters.as_object().is_some_and(|all| all.iter().all(is_remark));
        let parameters = (!is_empty).then_some(parameters);
        Ok(Self { name: name.into(), parameters, is_strict: function["strict"] == true, definition })
    }
}

impl Tools {
    pub fn check(&self) -> Result<(), Error> {
        let count = self.all.len();
        let most = limits::TOOLS;
        let mut names = HashSet::new();
        require!(count <= most, "tools", "the request has {count} tools, and the limit is {most}");
        if let Some(Tool { name, .. }) = self.all.iter().find(|tool| !names.insert(&tool.name)) {
            return Err(Error::invalid("tools", format!("two tools have the name {name:?}")));
        }
        require!(count > 0 || self.choice != ToolChoice::Required, "tool_choice", "tool_choice needs tools");
        match self.allowed.iter().find(|name| !names.contains(name)) {
            Some(name) => {
                Err(Error::invalid("tool_choice", format!("tool_choice names {name:?}, which is not in tools")))
            }
            None => Ok(()),
        }
    }

    /// Those that the model is told of.
    pub fn offered(&self) -> &[Tool] {
        if self.choice == ToolChoice::None { &[] } else { &self.all }
    }

    pub fn callable_names(&self) -> Vec<String> {
        if self.allowed.is_empty() {
            self.all.iter().map(|tool| tool.name.clone()).collect()
        } else {
            self.allowed.clone()
        }
    }

    pub fn into_callable(self) -> impl Iterator<Item = Tool> {
        let allowed = HashSet::<_>::from_iter(self.allowed);
        self.all.into_iter().filter(move |tool| allowed.is_empty() || allowed.contains(&tool.name))
    }
}
