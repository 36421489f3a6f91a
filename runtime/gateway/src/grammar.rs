//! Writes what an answer must match as one grammar: its reasoning, its tool calls and its format.

use std::sync::Arc;
use std::time::Duration;

use bulkhead_core::Tenant;
use bulkhead_grammar::{Flaw, JsonStyle, Outline, Slot, Tags, Unwritten, Workers, regex_to_lark};
use serde_json::{Value, json};

use crate::conversation::{Tool, ToolChoice, Tools};
use crate::error::{Error, Kind, require};
use crate::json_size::Allowance;
use crate::limits::{GRAMMAR_BYTES, OBJECT_PROPERTIES, SCHEMA_PROPERTIES};
use crate::markup::{THINK, TOOL_CALL, Thinking, ToolFormat, dsml};

const COMMON: &str = r#"SPACE: /[ \n]{1,2}/
COLON: WS? ":" WS?
COMMA: WS? "," WS?
colon: WS? ":" WS?
comma: WS? "," WS?
"#;
/// A loose tool loses one costly pattern at a time. After this many, the loose tools lose their schemas.
const LOOSENINGS: usize = 2;

pub enum Format {
    JsonSchema(Value),
    Regex(String),
    /// One of these texts. There is at least one.
    Choice(Vec<String>),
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
        thinking: Thinking,
        begun: &str,
        tools: Option<(Tools, ToolFormat)>,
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
        let [open, close] = THINK.map(Value::from);
        let mut rules = format!("THINK: /\\s*/ {open}\n");
        let mut preamble = thinking;
        // A regex could match the start of a thought, which would then be the whole answer.
        let formatted = formatted.map(|rule| match rule.starts_with('/') && thinking == Thinking::Maybe {
            true => {
                rules += &format!("FORMAT: {rule} & ~(THINK TEXT)\n");
                "FORMAT".into()
            }
            false => rule,
        });
        let answer = match tools {
            None => formatted.expect("there is one or the other"),
            Some((tools, tool_format)) => {
                let is_required = tools.choice == ToolChoice::Required;
                let calls = spec.calls(tools, tool_format)?;
                rules += &calls.rules;
                match formatted {
                    _ if is_required => calls.alone,
                    Some(formatted) => format!("{}\n | {formatted}", calls.alone),
                    // Text that opens a thought is not the answer, so a tag inside it starts no call.
                    None if thinking == Thinking::Maybe => {
                        preamble = Thinking::No;
                        rules += &format!("opened[lazy]: THINK TEXT {close}\nFIRST: TEXT & ~(THINK TEXT)\n");
                        let [after, unthinking] =
                            ["TEXT", "FIRST"].map(|text| among_text(tool_format, text, calls.has_several));
                        rules += &(after.1 + &unthinking.1);
                        format!("opened ({}) | {}", after.0, unthinking.0)
                    }
                    None => {
                        let (answer, more) = among_text(tool_format, "TEXT", calls.has_several);
                        rules += &more;
                        answer
                    }
                }
            }
        };
        let preamble = match preamble {
            Thinking::No => String::new(),
            Thinking::Maybe => format!("({open} thought SPACE?)?"),
            Thinking::Begun => "thought SPACE?".into(),
        };
        spec.outline.lark =
            format!("start: {preamble} answer\nanswer: {answer}\nthought[lazy]: TEXT {close}\n{rules}{COMMON}");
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
    fn arguments(&mut self, tool: Tool, style: &JsonStyle, is_forced: bool, any: &str) -> Result<String, Error> {
        match tool.parameters {
            _ if !is_forced && !tool.is_strict => Ok(any.into()),
            None => Ok(if *style == JsonStyle::Free { "\"{\" \"}\"" } else { "\"\"" }.into()),
            Some(schema) => {
                let source = Source { param: "tools", name: format!("the tool {}", tool.name) };
                self.slot(source, schema, style.clone(), !tool.is_strict)
            }
        }
    }

    fn calls(&mut self, tools: Tools, tool_format: ToolFormat) -> Result<Calls, Error> {
        let is_forced = tools.choice == ToolChoice::Required;
        let has_several = !tools.one_at_most;
        let style = if tool_format == ToolFormat::Dsml { JsonStyle::Tagged(dsml_tags()) } else { JsonStyle::Free };
        let any = self.slot(
            Source { param: "tools", name: "tools".into() },
            json!({"type": "object"}),
            style.clone(),
            false,
        )?;
        // Tools with the same rule share a case, so that a thousand of them cost little.
        let mut cases = std::collections::BTreeMap::<String, Vec<String>>::new();
        for tool in tools.into_callable() {
            let name = json!(format!("\"{}\"", tool.name)).to_string();
            cases.entry(self.arguments(tool, &style, is_forced, &any)?).or_default().push(name);
        }
        let mut rules = String::new();
        for (index, names) in cases.values().enumerate() {
            rules += &format!("NAME{index}: {}\n", names.join(" | "));
        }
        let each = |case: &dyn Fn(usize, &String) -> String| {
            Vec::from_iter(cases.keys().enumerate().map(|(index, arguments)| case(index, arguments))).join("\n | ")
        };
        let alone = if tool_format == ToolFormat::Dsml {
            let [open, close] = dsml::CALLS.map(Value::from);
            let [invoke, end] = dsml::INVOKE.map(|it| json!(it.trim_end_matches('"')));
            let call = each(&|index, arguments| format!("NAME{index} \">\" WS? {arguments}"));
            let more = if has_several { "+" } else { "" };
            rules += &format!("call: {call}\nrest: WS? ({invoke} call WS? {end} WS?){more} {close}\n");
            format!("SPACE? {open} rest")
        } else {
            // Where the model has a free hand, it may write a call in any of the ways that models do.
            let own_key = if tool_format == ToolFormat::Hermes { "arguments" } else { "parameters" };
            let (key, kind) = if is_forced { (own_key, "") } else { ("arguments|parameters", "(TYPE comma)?") };
            let call = each(&|index, arguments| {
                let name = format!(r#""\"name\"" colon NAME{index}"#);
                let arguments = format!("KEY colon {arguments}");
                let reversed =
                    (!is_forced && tool_format == ToolFormat::Hermes).then(|| format!(" | {arguments} comma {name}"));
                format!("{name} comma {arguments}{}", reversed.unwrap_or_default())
            });
            rules += &format!("call: \"{{\" WS? {kind} ({call}) WS? \"}}\"\nKEY: /\"({key})\"/\n");
            rules += "TYPE: \"\\\"type\\\"\" COLON \"\\\"function\\\"\"\n";
            if tool_format == ToolFormat::Hermes {
                let [open, close] = TOOL_CALL.map(Value::from);
                rules += &format!("rest: WS? call WS? {close}\n");
                format!("{open} rest{}", if has_several { format!(" (SPACE? {open} rest)*") } else { String::new() })
            } else {
                // One lexeme each, since text that only begins like a call must be able to go on as text.
                for index in 0..cases.len() {
                    rules += &format!(
                        "OPENING{index}: WS? \"{{\" WS? (TYPE COMMA)? \"\\\"name\\\"\" COLON NAME{index} COMMA KEY WS? \":\"\n"
                    );
                }
                rules += &format!("OPENING: {}\n", each(&|index, _| format!("OPENING{index}")));
                rules += &format!(
                    "bare: {}\n",
                    each(&|index, arguments| format!("OPENING{index} WS? {arguments} WS? \"}}\""))
                );
                "call".into()
            }
        };
        Ok(Calls { rules, alone, has_several })
    }
}

struct Calls {
    /// They have `rest` for what follows a tool format's opening tag, or `bare` for a call that has no tag.
    rules: String,
    /// An answer that is nothing but calls.
    alone: String,
    has_several: bool,
}

/// An answer that begins with the terminal `text` and may have calls, and the rules that it needs.
fn among_text(tool_format: ToolFormat, text: &str, has_several: bool) -> (String, String) {
    let lead = format!("lead_{}", text.to_lowercase());
    let open = match tool_format {
        ToolFormat::Llama3 => {
            return (format!("bare | PROSE_{text}"), format!("PROSE_{text}: {text} & ~(OPENING TEXT)\n"));
        }
        ToolFormat::Hermes => TOOL_CALL[0],
        ToolFormat::Dsml => dsml::CALLS[0],
    };
    let more = if has_several && tool_format == ToolFormat::Hermes { "(lead_text rest)* TEXT" } else { "" };
    (format!("{lead} rest {more} | {text}"), format!("{lead}[lazy]: {text} {}\n", json!(open)))
}

fn dsml_tags() -> Tags {
    let [open, close] = dsml::PARAMETER.map(String::from);
    Tags { open, as_string: dsml::AS_STRING.into(), as_json: dsml::AS_JSON.into(), close }
}

pub fn no_worker(cause: &str) -> Error {
    let message = format!("no process could be kept running for this request's format or tools: {cause}");
    Error::new(Kind::Unavailable { retry_after: Duration::from_secs(1) }, "unavailable", message)
}
