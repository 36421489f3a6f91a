//! The tools of the Responses API. A model knows only functions, so each kind is shown to it as one.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::conversation::{Tool, ToolChoice, Tools};
use crate::error::{Error, require};
use crate::http::fields::Fields;
use crate::http::object::Object;
use crate::limits;

/// The one argument of a custom tool's function.
pub const INPUT: &str = "input";
pub const SEARCH: &str = "tool_search";
/// The namespace of the tools that are in no other.
const USUAL_NAMESPACE: &str = "functions";

#[derive(Clone, Copy, PartialEq)]
pub enum ToolKind {
    Function,
    /// It takes free text.
    Custom,
    /// The client looks for further tools.
    Search,
}

/// A tool as its client knows it.
#[derive(Clone)]
pub struct Origin {
    pub kind: ToolKind,
    pub name: String,
    pub namespace: Option<String>,
}

#[derive(Default)]
pub struct Toolbox {
    functions: Vec<Tool>,
    /// By the function's name.
    origins: HashMap<String, Origin>,
    /// The types of those that OpenAI's servers would have defined or run.
    pub ignored: Vec<String>,
}

/// What the model calls it.
pub fn function_name(namespace: Option<&str>, name: &str) -> String {
    namespace
        .filter(|it| *it != USUAL_NAMESPACE)
        .map_or(name.into(), |it| format!("{}__{name}", it.trim_end_matches('_')))
}

impl Toolbox {
    pub fn origin(&self, function: &str) -> &Origin {
        &self.origins[function]
    }

    pub fn add_all(&mut self, tools: Vec<Object>, namespace: Option<&str>) -> Result<(), Error> {
        tools.into_iter().try_for_each(|tool| self.add(tool, namespace))
    }

    fn add(&mut self, mut tool: Object, namespace: Option<&str>) -> Result<(), Error> {
        let mut description = tool.take::<String>("description")?;
        let mut parameters = tool.take("parameters")?.unwrap_or_default();
        let mut is_strict = tool.take("strict")?.unwrap_or(false);
        let kind: String = tool.need("type")?;
        let (kind, name) = match &*kind {
            "namespace" if namespace.is_none() => {
                let name: String = tool.need("name")?;
                return self.add_all(tool.objects("tools")?, Some(&name));
            }
            "function" => (ToolKind::Function, tool.need("name")?),
            "custom" => {
                parameters = json!({"type": "object", "properties": {INPUT: {"type": "string"}}, "required": [INPUT], "additionalProperties": false});
                is_strict = true;
                if let Some(mut format) = tool.object("format")?
                    && let Some(grammar) = format.take::<String>("definition")?
                {
                    let syntax: String = format.need("syntax")?;
                    if syntax == "regex" {
                        parameters["properties"][INPUT]["pattern"] = format!("^(?:{grammar})$").into();
                    }
                    *description.get_or_insert_default() +=
                        &format!("\n\nThe input must match this {syntax} grammar:\n{grammar}");
                }
                (ToolKind::Custom, tool.need("name")?)
            }
            SEARCH if tool.take::<String>("execution")?.is_some_and(|it| it == "client") => {
                (ToolKind::Search, SEARCH.to_owned())
            }
            _ => {
                self.ignored.push(kind);
                return Ok(());
            }
        };
        let function = Tool::new(&tool.path, &function_name(namespace, &name), description, parameters, is_strict)?;
        require!(self.functions.len() < limits::TOOLS, "tools", "the request has more than {} tools", limits::TOOLS);
        let origin = Origin { kind, name, namespace: namespace.map(String::from) };
        // A search may find a tool again.
        let is_known = self.origins.insert(function.name.clone(), origin).is_some();
        if !is_known || tool.path.starts_with("tools") {
            self.functions.push(function);
        }
        Ok(())
    }

    pub fn choose(&mut self, fields: &mut Fields) -> Result<Tools, Error> {
        let mut one_at_most = fields.take("parallel_tool_calls")? == Some(false);
        let mut allowed = Vec::new();
        let mode = match fields.take_small("tool_choice")?.unwrap_or(json!("auto")) {
            Value::String(mode) => mode,
            choice => {
                let is_list = choice["type"] == "allowed_tools";
                let mut choice = Object::new("tool_choice".into(), choice)?;
                let mode = if is_list { choice.need("mode")? } else { "required".to_owned() };
                for listed in if is_list { choice.objects("tools")? } else { vec![choice] } {
                    allowed.extend(self.find(listed)?);
                }
                one_at_most |= !is_list;
                require!(
                    !allowed.is_empty() || mode == "auto",
                    "tool_choice",
                    "tool_choice forces a hosted tool, and this server runs no tools itself"
                );
                if allowed.is_empty() { "none".into() } else { mode }
            }
        };
        let choice = ToolChoice::named(&mode).ok_or_else(|| {
            Error::invalid("tool_choice", "tool_choice must be auto, none, required, a tool or allowed_tools")
        })?;
        Ok(Tools { all: std::mem::take(&mut self.functions), choice, allowed, one_at_most })
    }

    /// The functions that an entry of `tool_choice` stands for.
    fn find(&self, mut entry: Object) -> Result<Vec<String>, Error> {
        let those = |is_meant: &dyn Fn(&Origin) -> bool| {
            let names = self.functions.iter().map(|function| function.name.clone());
            Vec::from_iter(names.filter(|name| is_meant(&self.origins[name])))
        };
        Ok(match &*entry.need::<String>("type")? {
            "function" | "custom" => {
                let name: String = entry.need("name")?;
                let function = function_name(entry.take::<String>("namespace")?.as_deref(), &name);
                let namesakes = those(&|origin| origin.name == name);
                if self.origins.contains_key(&function) || namesakes.len() != 1 { vec![function] } else { namesakes }
            }
            "namespace" => {
                let name = entry.take("name")?;
                those(&|origin| origin.namespace == name)
            }
            SEARCH => those(&|origin| origin.kind == ToolKind::Search),
            _ => Vec::new(),
        })
    }
}
