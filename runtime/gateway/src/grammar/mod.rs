//! Writes what an answer must match as one grammar: its reasoning, its tool calls and its format.

mod answer;
mod gbnf;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use bulkhead_core::Tenant;
use bulkhead_grammar::{Flaw, JsonStyle, Outline, Slot, Unwritten, Workers, regex_to_lark};
use serde_json::{Value, json};

use crate::conversation::{Tool, ToolChoice, Tools};
use crate::error::{Error, Kind, require};
use crate::json_size::Allowance;
use crate::limits::{GRAMMAR_BYTES, OBJECT_PROPERTIES, SCHEMA_PROPERTIES};
use crate::markup::{Markup, Thinking};

/// A loose tool loses one costly pattern at a time. After this many, the loose tools lose their schemas.
const LOOSENINGS: usize = 2;

pub enum Format {
    JsonSchema(Value),
    Regex(String),
    /// One of these texts. There is at least one.
    Choice(Vec<String>),
    /// In GBNF or in Lark.
    Grammar(String),
}

/// With the name of the parameter that asked for it.
pub type NamedFormat = (&'static str, Format);

impl Format {
    pub fn any_object() -> Self {
        Self::JsonSchema(json!({"type": "object"}))
    }

    pub fn parse_schema(param: &str, json: &str, allowance: &Allowance) -> Result<Value, Error> {
        require!(json.len() <= GRAMMAR_BYTES, param, "{param} is over the limit of {} KiB", GRAMMAR_BYTES >> 10);
        allowance.take(param, json)?;
        serde_json::from_str(json).map_err(|error| Error::invalid(param, format!("{param} is not JSON: {error}")))
    }
}

/// A part of a request that a grammar comes from.
#[derive(Clone, Debug)]
pub struct Source {
    pub param: &'static str,
    /// As an error would name it.
    pub name: String,
}

/// A grammar that has not been compiled yet.
pub struct GrammarSpec {
    outline: Outline,
    /// One for each slot.
    sources: Vec<Source>,
    /// What an error names if it knows of no slot.
    whole: Source,
    bytes: usize,
    properties: usize,
}

pub struct Grammar {
    pub lark: Arc<str>,
    /// What is most likely to blame if it proves too costly later.
    pub suspect: Source,
}

impl GrammarSpec {
    /// `None` if the answer is free. `begun` is what a message that is to be continued has of its answer.
    pub fn of(
        format: Option<NamedFormat>,
        markup: Markup,
        thinking: Thinking,
        begun: &str,
        tools: Option<&Tools>,
    ) -> Result<Option<Self>, Error> {
        let whole = match (&format, &tools) {
            (None, None) => return Ok(None),
            (Some((param, Format::Regex(regex))), _) => Source { param, name: format!("{param} {regex:?}") },
            (Some((param, _)), _) => Source { param, name: (*param).into() },
            (None, Some(_)) => Source { param: "tools", name: "tools".into() },
        };
        let mut spec = Self { outline: Outline::default(), sources: Vec::new(), whole, bytes: 0, properties: 0 };
        // Any other beginning is an introduction, such as "Here it is:" or a fence.
        if matches!(format, Some((_, Format::JsonSchema(_)))) && begun.starts_with(['{', '[']) {
            spec.outline.prefix = begun.into();
        }
        let formatted = format.map(|(_, format)| spec.format(format)).transpose()?;
        let calls = tools.map(|tools| spec.calls(tools, &answer::style_of(&markup.tools.arguments))).transpose()?;
        spec.outline.lark = answer::write(markup, thinking, formatted, calls);
        Ok(Some(spec))
    }

    /// Prompts of one request that have the same format count and compile once.
    pub fn is_same_as(&self, other: &Self) -> bool {
        self.outline == other.outline
    }

    /// Holds the different formats of one request to the limits that one has.
    pub fn check_together(all: &[Self]) -> Result<(), Error> {
        let [bytes, properties] =
            [all.iter().map(|it| it.bytes).sum::<usize>(), all.iter().map(|it| it.properties).sum()];
        let param = all.first().map_or("", |first| first.whole.param);
        require!(
            bytes <= GRAMMAR_BYTES,
            param,
            "the formats are over the limit of {} KiB together",
            GRAMMAR_BYTES >> 10
        );
        require!(
            properties <= SCHEMA_PROPERTIES,
            param,
            "the schemas have over {SCHEMA_PROPERTIES} properties together"
        );
        Ok(())
    }

    pub async fn compile(mut self, workers: &Workers, tenant: Tenant) -> Result<Grammar, Error> {
        let mut loosenings = 0;
        loop {
            let Flaw { slot, path, cause } = match workers.write(tenant, &self.outline).await {
                Ok((lark, costliest)) => {
                    return Ok(Grammar { lark: lark.into(), suspect: self.source(costliest.slot, &costliest.path) });
                }
                Err(Unwritten::Flawed(flaw)) => flaw,
                Err(Unwritten::NoWorker(error)) => return Err(no_worker(&error.to_string())),
            };
            let any = json!({"type": "object"});
            let is_slack = |slot: &Slot| slot.is_loose && slot.schema != any;
            let slots = &mut self.outline.slots;
            match slot.map(|slot| &mut slots[slot]) {
                Some(slot) if is_slack(slot) && loosenings < LOOSENINGS => match slot.unenforced.contains(&path) {
                    true => slot.schema = any,
                    false => slot.unenforced.push(path),
                },
                at_fault => {
                    if at_fault.is_some_and(|slot| !slot.is_loose) || !slots.iter().any(is_slack) {
                        let Source { param, name } = self.source(slot, &path);
                        return Err(Error::invalid(param, format!("{name} cannot be enforced: {cause}")));
                    }
                    slots.iter_mut().filter(|slot| slot.is_loose).for_each(|slot| slot.schema = any.clone());
                }
            }
            loosenings += 1;
        }
    }

    fn source(&self, slot: Option<usize>, path: &str) -> Source {
        let Source { param, name } = slot.map_or(&self.whole, |slot| &self.sources[slot]);
        Source { param, name: if path.is_empty() { name.clone() } else { format!("the property {path:?} of {name}") } }
    }

    fn format(&mut self, format: Format) -> Result<String, Error> {
        let rule = match format {
            Format::JsonSchema(schema) => {
                let style = if self.outline.prefix.is_empty() { JsonStyle::Line } else { JsonStyle::Free };
                return self.slot(self.whole.clone(), schema, style, false);
            }
            // After an empty group, since `//` would begin a comment.
            Format::Regex(regex) => format!("/(?:){}/", regex_to_lark(&regex, "dw")),
            Format::Choice(texts) => {
                format!("({})", Vec::from_iter(texts.iter().map(|it| json!(it).to_string())).join(" | "))
            }
            Format::Grammar(text) => {
                let param = self.whole.param;
                self.count(param, text.len())?;
                let lark = if gbnf::is_gbnf(&text) { gbnf::to_lark(&text) } else { Ok(text) };
                let lark =
                    lark.map_err(|cause| Error::invalid(param, format!("{param} is not valid EBNF: {cause}")))?;
                return Ok(format!("%lark {{\n{lark}\n}}"));
            }
        };
        self.count(self.whole.param, rule.len()).map(|()| rule)
    }

    fn slot(&mut self, source: Source, schema: Value, style: JsonStyle, is_loose: bool) -> Result<String, Error> {
        let param = source.param;
        let rule = format!("slot{}", self.sources.len());
        require!(schema.is_object(), param, "the schema of {param} must be an object");
        self.count(param, schema.to_string().len())?;
        self.count_properties(param, &schema)?;
        self.outline.slots.push(Slot { rule: rule.clone(), schema, style, is_loose, unenforced: Vec::new() });
        self.sources.push(source);
        Ok(rule)
    }

    fn count(&mut self, param: &str, bytes: usize) -> Result<(), Error> {
        self.bytes += bytes;
        require!(self.bytes <= GRAMMAR_BYTES, param, "{param} is over the limit of {} KiB", GRAMMAR_BYTES >> 10);
        Ok(())
    }

    fn count_properties(&mut self, param: &str, schema: &Value) -> Result<(), Error> {
        let named = schema["properties"].as_object().map_or(0, |all| all.len());
        let count = named.max(schema["required"].as_array().map_or(0, Vec::len));
        self.properties += count;
        require!(
            count <= OBJECT_PROPERTIES,
            param,
            "{param} has an object of {count} properties, and the limit is {OBJECT_PROPERTIES}"
        );
        require!(
            self.properties <= SCHEMA_PROPERTIES,
            param,
            "the schemas have over {SCHEMA_PROPERTIES} properties together"
        );
        let members = schema.as_object().into_iter().flat_map(|all| all.values());
        members.chain(schema.as_array().into_iter().flatten()).try_for_each(|each| self.count_properties(param, each))
    }

    /// A call that the model chose to make, of a tool that is not strict, is held only to its name and the syntax.
    fn arguments(&mut self, tool: &Tool, style: &JsonStyle, is_forced: bool, any: &str) -> Result<String, Error> {
        match &tool.parameters {
            _ if !is_forced && !tool.is_strict => Ok(any.into()),
            None => Ok(if matches!(style, JsonStyle::Tagged(_)) { "\"\"" } else { "\"{\" \"}\"" }.into()),
            Some(schema) => {
                let source = Source { param: "tools", name: format!("the tool {}", tool.name) };
                self.slot(source, schema.clone(), style.clone(), !tool.is_strict)
            }
        }
    }

    fn calls(&mut self, tools: &Tools, style: &JsonStyle) -> Result<answer::Calls, Error> {
        let is_forced = tools.choice == ToolChoice::Required;
        let all = Source { param: "tools", name: "tools".into() };
        let any = self.slot(all, json!({"type": "object"}), style.clone(), false)?;
        let mut calls = answer::Calls { cases: Default::default(), is_forced, has_several: !tools.one_at_most };
        for tool in tools.callable() {
            calls.cases.entry(self.arguments(tool, style, is_forced, &any)?).or_default().push(tool.name.clone());
        }
        Ok(calls)
    }
}

pub fn no_worker(cause: &str) -> Error {
    let message = format!("no process could be kept running for this request's format or tools: {cause}");
    Error::new(Kind::Unavailable { retry_after: Duration::from_secs(1) }, "unavailable", message)
}
