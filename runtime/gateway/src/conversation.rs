//! A conversation, in the one form that every API is decoded into.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

use crate::error::{Error, require};
use crate::images::{ImageFormat, Images, Piece, is_beside_mark, pieces};
use crate::json_size::Allowance;
use crate::limits;

pub const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

/// It takes the place of what a tool has returned, if that is not text.
pub const IMAGE_NOTICE: &str = "[An image or a file was left out, since this model cannot read it.]";

#[derive(Default)]
pub struct Conversation {
    pub messages: Vec<Message>,
    pub images: Images,
    pub tools: Tools,
    /// More variables for the chat template.
    pub template_kwargs: Map<String, Value>,
    /// Whether the model is to reason, if the client said.
    pub thinks: Option<bool>,
    pub reasoning_effort: Option<String>,
    pub continues_final_message: bool,
    pub omits_generation_prompt: bool,
    /// Leave the reasoning in the text.
    pub keeps_reasoning_inline: bool,
    /// It comes from an API that was made for other models. So what it asks of their reasoning is only a hint, and its
    /// messages are fitted to the template.
    pub is_translated: bool,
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
    /// If the client gave null or a list of parts: that, for a template that tells them from a string.
    pub given_content: Option<Value>,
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

impl ToolChoice {
    pub fn named(name: &str) -> Option<Self> {
        let all = [("auto", Self::Auto), ("none", Self::None), ("required", Self::Required)];
        all.into_iter().find(|(known, _)| *known == name).map(|(_, choice)| choice)
    }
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
pub fn check_message_count(param: &str, count: usize) -> Result<(), Error> {
    let most = limits::MESSAGES;
    require!((1..=most).contains(&count), param, "there are {count} messages, and must be from 1 to {most}");
    Ok(())
}

pub fn check_effort(param: &str, effort: Option<String>) -> Result<Option<String>, Error> {
    require!(
        effort.as_deref().is_none_or(|it| EFFORTS.contains(&it)),
        param,
        "{param} must be one of {}",
        EFFORTS.join(", ")
    );
    Ok(effort)
}

impl Conversation {
    /// The error says why the model reads only text.
    pub fn check_images(&mut self, format: &Result<ImageFormat, String>) -> Result<(), Error> {
        let had_images = !self.images.is_empty();
        self.images.check(format)?;
        for message in self.messages.iter_mut().filter(|_| had_images && format.is_err()) {
            let texts = pieces(&message.content).map(|it| if let Piece::Text(text) = it { text } else { IMAGE_NOTICE });
            message.content = Vec::from_iter(texts).join("\n");
        }
        Ok(())
    }

    /// Adds a message in a form that any template takes: with one system message at most, and with no two turns of
    /// one role in a row.
    pub fn add_turn(&mut self, mut message: Message) {
        let last = self.messages.last_mut();
        if message.role == Role::System && last.as_ref().is_some_and(|last| last.role != Role::System) {
            message.role = Role::User;
        }
        let Some(last) = last.filter(|last| last.role == message.role && last.role != Role::Tool) else {
            return self.messages.push(message);
        };
        add_paragraph(&mut last.content, &message.content);
        message.reasoning.inspect(|more| add_paragraph(last.reasoning.get_or_insert_default(), more));
        last.tool_calls.extend(message.tool_calls);
    }
}

pub fn add_paragraph(text: &mut String, more: &str) {
    let separator = if text.is_empty() || more.is_empty() || is_beside_mark(text, more) { "" } else { "\n\n" };
    text.extend([separator, more]);
}

/// A message's parts, each on a new line.
pub fn join_parts(parts: Vec<String>) -> String {
    let join = |all: String, next: String| {
        let separator = if is_beside_mark(&all, &next) { "" } else { "\n" };
        all + separator + &next
    };
    parts.into_iter().reduce(join).unwrap_or_default()
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into(), ..Self::default() }
    }

    pub fn of_reasoning(reasoning: String) -> Self {
        Self { reasoning: Some(reasoning), ..Self::new(Role::Assistant, "") }
    }

    pub fn of_call(id: String, name: String, arguments: Value) -> Self {
        let call = ToolCall { id: Some(id), name, arguments, ..ToolCall::default() };
        Self { tool_calls: vec![call], ..Self::new(Role::Assistant, "") }
    }

    pub fn of_result(call_id: String, content: String) -> Self {
        Self { tool_call_id: Some(call_id), ..Self::new(Role::Tool, content) }
    }

    pub fn append(&mut self, text: &str) {
        self.content += text;
        self.given_content = None;
    }

    pub fn prepend(&mut self, text: &str) {
        self.content.insert_str(0, text);
        self.given_content = None;
    }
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
    /// `param` names the tool, for an API that has its fields there and not under `function`.
    pub fn new(
        param: &str,
        name: &str,
        description: Option<String>,
        parameters: Value,
        is_strict: bool,
    ) -> Result<Self, Error> {
        let parameters = if parameters.is_null() { json!({"type": "object", "properties": {}}) } else { parameters };
        let function = json!({"name": name, "description": description.unwrap_or_default(), "parameters": parameters});
        let definition = json!({"type": "function", "function": function});
        Ok(Self { is_strict, ..Self::read(param, param, definition)? })
    }

    /// From the definition that chat templates expect, which is OpenAI's.
    pub fn from_definition(index: usize, definition: Value) -> Result<Self, Error> {
        let param = &format!("tools[{index}]");
        Self::read(param, &format!("{param}.function"), definition)
    }

    fn read(param: &str, fields: &str, definition: Value) -> Result<Self, Error> {
        let function = &definition["function"];
        require!(
            definition.get("type").is_none_or(|kind| kind == "function"),
            param,
            "{param}.type must be \"function\""
        );
        let name = function["name"].as_str().filter(|name| limits::is_plain_id(name));
        let name = name.ok_or_else(|| {
            Error::invalid(param, format!("{fields}.name must be up to 128 letters, digits, `_`, `-`, `.` or `:`"))
        })?;
        let mut parameters = match &function["parameters"] {
            Value::Null => json!({"properties": {}}),
            given => given.clone(),
        };
        let is_for_object = parameters.is_object() && [Value::Null, "object".into()].contains(&parameters["type"]);
        require!(is_for_object, param, "the parameters of {fields} must be the JSON Schema of an object");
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

    pub fn callable(&self) -> impl Iterator<Item = &Tool> {
        let allowed = HashSet::<_>::from_iter(&self.allowed);
        self.offered().iter().filter(move |tool| allowed.is_empty() || allowed.contains(&tool.name))
    }
}
