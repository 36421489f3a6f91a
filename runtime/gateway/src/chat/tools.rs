//! The tools of a request, and the ways in which models write calls of them.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::Message;
use crate::call::is_plain_id;
use crate::error::{Error, require};
use crate::limits;
use crate::text::{ChatTemplate, python_json};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// Each call is `{"name": ..., "arguments": ...}` between two tags, among any text. Qwen's is the same.
    Hermes,
    /// The whole answer is one `{"name": ..., "parameters": ...}`.
    Llama3,
    /// DeepSeek's markup: see [`super::dsml`].
    Dsml,
}

impl Dialect {
    pub const TAGS: [&str; 2] = ["<tool_call>", "</tool_call>"];

    /// The one that a template speaks itself, if it is one of these.
    pub(super) fn of(template: &ChatTemplate) -> Option<Self> {
        if !template.mentions("tools") || !template.mentions("tool_calls") {
            None
        } else if template.mentions(super::dsml::CALLS[0]) {
            Some(Self::Dsml)
        } else if template.mentions(Self::TAGS[0])
            && !template.mentions("<function=")
            && !template.mentions("<arg_key>")
        {
            Some(Self::Hermes)
        } else {
            (template.mentions("\"parameters\": ") && template.mentions("ipython")).then_some(Self::Llama3)
        }
    }
}

pub struct Tool {
    pub name: String,
    /// `None` if it takes no arguments.
    pub parameters: Option<Value>,
    pub is_strict: bool,
    /// As the client gave it, for the template.
    pub spec: Value,
}

impl Tool {
    /// From OpenAI's form.
    pub fn read(index: usize, spec: Value) -> Result<Self, Error> {
        let (param, function) = (&format!("tools[{index}]"), &spec["function"]);
        require!(spec.get("type").is_none_or(|kind| kind == "function"), param, "{param}.type must be \"function\"");
        let name = function["name"].as_str().filter(|name| is_plain_id(name));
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
        Ok(Self { name: name.into(), parameters, is_strict: function["strict"] == true, spec })
    }
}

#[derive(Default)]
pub struct Tools {
    pub all: Vec<Tool>,
    /// Whether the answer must be a call, or must not. With `None` the model decides.
    pub is_required: Option<bool>,
    /// If there are any, only these may be called.
    pub allowed: Vec<String>,
    pub one_at_most: bool,
}

impl Tools {
    pub(super) fn check(&self) -> Result<(), Error> {
        let (count, most, mut names) = (self.all.len(), limits::TOOLS, HashSet::new());
        require!(count <= most, "tools", "the request has {count} tools, and the limit is {most}");
        if let Some(Tool { name, .. }) = self.all.iter().find(|tool| !names.insert(&tool.name)) {
            return Err(Error::invalid("tools", format!("two tools have the name {name:?}")));
        }
        require!(count > 0 || self.is_required != Some(true), "tool_choice", "tool_choice needs tools");
        match self.allowed.iter().find(|name| !names.contains(name)) {
            Some(name) => {
                Err(Error::invalid("tool_choice", format!("tool_choice names {name:?}, which is not in tools")))
            }
            None => Ok(()),
        }
    }

    /// Those that the model is told of.
    pub(super) fn offered(&self) -> &[Tool] {
        if self.is_required == Some(false) { &[] } else { &self.all }
    }

    pub fn into_callable(self) -> impl Iterator<Item = Tool> {
        let allowed = HashSet::<_>::from_iter(self.allowed);
        self.all.into_iter().filter(move |tool| allowed.is_empty() || allowed.contains(&tool.name))
    }
}

/// For a template that has no place for tools: writes them, their calls and their results into the messages' text.
pub(super) fn spell_out(messages: &mut Vec<Message>, offered: &[Tool]) {
    let [open, close] = Dialect::TAGS;
    let text = |message: &Message| message["content"].as_str().unwrap_or_default().to_owned();
    let mut follows_result = false;
    for mut message in std::mem::take(messages) {
        let (mut content, is_result) = (text(&message), message["role"] == "tool");
        for function in
            message.shift_remove("tool_calls").iter().flat_map(Value::as_array).flatten().map(|it| &it["function"])
        {
            let call = python_json(&json!({"name": function["name"], "arguments": function["arguments"]}));
            content += &format!("{}{open}\n{call}\n{close}", if content.is_empty() { "" } else { "\n" });
        }
        if is_result {
            content = format!("<tool_response>\n{content}\n</tool_response>");
            message["role"] = "user".into();
        }
        // Some templates insist that the roles alternate.
        if let Some(Value::String(results)) =
            messages.last_mut().filter(|_| is_result && follows_result).map(|last| &mut last["content"])
        {
            results.extend(["\n", &content]);
        } else {
            message["content"] = content.into();
            messages.push(message);
        }
        follows_result = is_result;
    }
    if offered.is_empty() {
        return;
    }
    let listed: Vec<_> = offered.iter().map(|tool| python_json(&tool.spec)).collect();
    let notice = format!(
        "These functions are available:\n<tools>\n{}\n</tools>\n\nTo call one, write:\n\
         {open}\n{{\"name\": NAME, \"arguments\": JSON_OBJECT}}\n{close}",
        listed.join("\n")
    );
    match messages.first_mut().filter(|first| first["role"] == "system") {
        Some(system) => system["content"] = format!("{}\n\n{notice}", text(system)).into(),
        None => messages
            .insert(0, Message::from_iter([("role".into(), "system".into()), ("content".into(), notice.into())])),
    }
}
