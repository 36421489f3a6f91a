//! Finds out what a chat template does, by rendering small conversations through it.

use std::sync::Arc;

use serde_json::{Map, Value, json};

use crate::conversation::EFFORTS;
use crate::markup::{HERMES, Markup, Placement, REASONING_FORMATS, ReasoningFormat, TOOL_FORMATS, ToolFormat};
use crate::output::{BlockParser, CallableTools, FlatOutput, ParseOptions};
use crate::text::ChatTemplate;

const QUESTION: &str = "ProbeQuestion";
const TOOL: &str = "probe_tool";
const CALL_ID: &str = "a1b2c3d4e";
const THOUGHT: &str = "ProbeThought";
const WORD: &str = "ProbeWord";

/// Formats that the operator has named, in place of those that the probes would find.
#[derive(Clone, Copy, Debug, Default)]
pub struct FormatNames<'a> {
    pub tools: Option<&'a str>,
    pub reasoning: Option<&'a str>,
}

#[derive(Debug)]
pub struct Traits {
    pub markup: Markup,
    /// Whether it describes the tools to the model.
    pub shows_tools: bool,
    pub shows_calls: bool,
    /// False if it has a format for calls of its own, and that is none of ours.
    pub can_parse_calls: bool,
    pub takes_arguments_as_text: bool,
    pub null_content: NullContent,
    pub reads_parts: bool,
    pub takes_system: bool,
    /// Some insist on an answer between a tool's result and the user's next message.
    pub takes_user_after_result: bool,
    /// The field of a message from which it reads the reasoning.
    pub reasoning_field: &'static str,
    /// The values of `reasoning_effort` that it takes.
    pub efforts: Vec<&'static str>,
}

/// What it does with a message whose content is null.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NullContent {
    /// It fails, or prints Python's `None`.
    Mishandled,
    Accepted,
    /// It shows calls in no other message.
    Required,
}

struct Probe<'a>(&'a ChatTemplate);

pub fn probe(template: &ChatTemplate, names: FormatNames) -> Traits {
    let probe = Probe(template);
    let forms =
        [false, true].into_iter().flat_map(|as_text| [json!(""), Value::Null].map(|content| (as_text, content)));
    let with_calls: Vec<_> = forms
        .filter_map(|(as_text, content)| Some((as_text, content.is_null(), probe.answer(call(content, as_text))?)))
        .filter(|(.., answer)| answer.contains(WORD))
        .collect();
    // Kimi's tool has its name nowhere but in the call's id.
    let format_of = |answer: &str| {
        probe.format_of(answer).or_else(|| probe.format_of(&answer.replace(CALL_ID, &format!("functions.{TOOL}:0"))))
    };
    let found = with_calls.iter().find_map(|form| Some((form, format_of(&form.2)?)));
    let form = found.map(|(form, _)| form).or(with_calls.first());
    let takes_arguments_as_text = form.is_some_and(|(as_text, ..)| *as_text);
    let named = names.tools.and_then(ToolFormat::named);
    let tools = named.or(found.map(|(_, format)| format));
    // One that fails only with tools has text of its own for them.
    let shows_tools =
        probe.prompt(json!({})).map_or(probe.prompt(json!({"tools": null})).is_some(), |it| it.contains(TOOL));

    let with_null = probe.answer(call(Value::Null, takes_arguments_as_text));
    let null_content = match with_null {
        _ if form.is_some_and(|(_, is_null, _)| *is_null) => NullContent::Required,
        Some(answer) if !answer.contains("None") => NullContent::Accepted,
        _ => NullContent::Mishandled,
    };
    let shows_thought = |field: &&str| {
        let mut message = call(json!(""), takes_arguments_as_text);
        message[*field] = THOUGHT.into();
        probe.answer(message).is_some_and(|answer| answer.contains(THOUGHT))
    };
    let reasoning = match tools {
        Some(format) if format.placement == Placement::OwnMessage => ReasoningFormat::named(format.name),
        _ => names.reasoning.map_or_else(|| probe.reasoning_format(), ReasoningFormat::named),
    };
    let takes = |effort: &&str| match reasoning {
        // Its template prints any word, and the model knows three.
        Some(ReasoningFormat { channels: Some(_), .. }) => ["low", "medium", "high"].contains(effort),
        _ => probe.prompt(json!({"reasoning_effort": effort})).is_some(),
    };
    let parts =
        json!([{"role": "user", "content": [{"type": "text", "text": QUESTION}, {"type": "text", "text": WORD}]}]);
    let is_text = |prompt: String| prompt.contains(QUESTION) && prompt.contains(WORD) && !prompt.contains("'text'");
    let system = json!([{"role": "system", "content": WORD}, question()]);
    let after_result = |next: Option<Value>| {
        let result = json!({"role": "tool", "tool_call_id": CALL_ID, "content": WORD});
        let messages = [question(), call(json!(""), takes_arguments_as_text), result].into_iter().chain(next);
        probe.prompt(json!({"messages": Value::from_iter(messages)}))
    };
    Traits {
        markup: Markup { tools: tools.unwrap_or(&HERMES), reasoning },
        shows_tools,
        // Without tool text of its own, a template's calls are used only if they can be parsed.
        shows_calls: found.is_some() || (shows_tools || named.is_some()) && form.is_some(),
        can_parse_calls: tools.is_some() || !shows_tools,
        takes_arguments_as_text,
        null_content,
        reads_parts: probe.prompt(json!({"messages": parts, "tools": null})).is_some_and(is_text),
        takes_system: probe.prompt(json!({"messages": system, "tools": null})).is_some()
            || probe.prompt(json!({"tools": null})).is_none(),
        takes_user_after_result: after_result(None).is_none() || after_result(Some(question())).is_some(),
        reasoning_field: ["reasoning_content", "reasoning", "thinking"]
            .into_iter()
            .find(shows_thought)
            .unwrap_or("reasoning_content"),
        efforts: EFFORTS.into_iter().filter(takes).collect(),
    }
}

fn question() -> Value {
    json!({"role": "user", "content": QUESTION})
}

fn arguments() -> Value {
    json!({"count": 3, "word": WORD})
}

fn schema() -> Value {
    let property = |kind| json!({"type": kind, "description": "An argument."});
    let properties = json!({"count": property("integer"), "word": property("string")});
    json!({"type": "object", "properties": properties, "required": ["count", "word"]})
}

fn call(content: Value, as_text: bool) -> Value {
    let arguments = if as_text { arguments().to_string().into() } else { arguments() };
    let function = json!({"name": TOOL, "arguments": arguments});
    json!({"role": "assistant", "content": content, "tool_calls": [{"id": CALL_ID, "type": "function", "function": function}]})
}

impl Probe<'_> {
    /// For a question and a tool, unless `changes` says otherwise.
    fn prompt(&self, changes: Value) -> Option<String> {
        let tool =
            json!({"type": "function", "function": {"name": TOOL, "description": "A tool.", "parameters": schema()}});
        let usual = json!({"messages": [question()], "tools": [tool], "add_generation_prompt": true});
        let variables: Map<_, _> = [usual, changes].iter().filter_map(Value::as_object).flat_map(Map::clone).collect();
        self.0.render(&variables).ok()
    }

    /// All that follows the question, with this message after it.
    fn answer(&self, message: Value) -> Option<String> {
        let text = self.prompt(json!({"messages": [question(), message], "add_generation_prompt": false}))?;
        Some(text.rsplit_once(QUESTION)?.1.into())
    }

    /// The one whose parser gets the probe's call back out of this answer.
    fn format_of(&self, answer: &str) -> Option<&'static ToolFormat> {
        let opening = self.prompt(json!({}))?;
        let own_words = answer.strip_prefix(opening.rsplit_once(QUESTION)?.1);
        TOOL_FORMATS.into_iter().find(|format| {
            let text = if format.placement == Placement::WholeAnswer { own_words.unwrap_or_default() } else { answer };
            let tools = Some(Arc::new(CallableTools::new([(TOOL, Some(&schema()))])));
            let markup = Markup { tools: format, reasoning: None };
            let mut parser = BlockParser::new(ParseOptions { markup, tools, ..ParseOptions::default() }, 0);
            parser.feed(text);
            parser.finish();
            let events = parser.take_events();
            matches!(&FlatOutput::of(&events).calls[..], [call] if serde_json::from_str(call.arguments).ok() == Some(arguments()))
        })
    }

    /// The one whose tags it writes, or takes out of an earlier answer.
    fn reasoning_format(&self) -> Option<&'static ReasoningFormat> {
        let switched =
            [true, false].map(|it| self.prompt(json!({"tools": null, "enable_thinking": it, "thinking": it})));
        let fields = json!({"role": "assistant", "content": WORD, "reasoning_content": THOUGHT, "reasoning": THOUGHT, "thinking": THOUGHT});
        let part = json!({"role": "assistant", "content": [{"type": "thinking", "thinking": THOUGHT}]});
        let written: String = switched.into_iter().chain([fields, part].map(|it| self.answer(it))).flatten().collect();
        let takes_out = |ReasoningFormat { open, close, .. }: &ReasoningFormat| {
            let earlier = json!({"role": "assistant", "content": format!("{open}{THOUGHT}{close}{WORD}")});
            let prompt = self.prompt(json!({"messages": [question(), earlier, question()], "tools": null}));
            prompt.is_some_and(|prompt| prompt.contains(WORD) && !prompt.contains(THOUGHT))
        };
        let writes = |format: &ReasoningFormat| {
            written.contains(format.open) || format.channels.is_none() && written.contains(format.close)
        };
        REASONING_FORMATS.into_iter().find(|format| writes(format) || takes_out(format))
    }
}
