//! Writes what an answer must match as one grammar: its reasoning, its tool calls and its format.

use bulkhead_grammar::regex_to_lark;
use serde_json::{Value, json};

use crate::chat::{Dialect, THINK, Thinking, Tool, Tools, dsml};
use crate::error::{Error, require};
use crate::limits::GRAMMAR_BYTES;
use crate::schema::Schemas;
use crate::text::Language;

const COMMON: &str = "TEXT: /(?s:.*)/\nSPACE: /[ \\n]{1,2}/\n";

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

    pub fn parse_schema(param: &str, json: &str) -> Result<Value, Error> {
        require!(json.len() <= GRAMMAR_BYTES, param, "{param} is over the limit of {} KiB", GRAMMAR_BYTES >> 10);
        serde_json::from_str(json).map_err(|error| Error::invalid(param, format!("{param} is not JSON: {error}")))
    }
}

/// `None` if the answer is free.
pub fn compose(
    language: &Language,
    format: Option<&NamedFormat>,
    thinking: Thinking,
    tools: Option<(&Tools, Dialect)>,
) -> Result<Option<String>, Error> {
    let checked = |param: &str, grammar: String| {
        require!(grammar.len() <= GRAMMAR_BYTES, param, "{param} is over the limit of {} KiB", GRAMMAR_BYTES >> 10);
        match language.compiler().and_then(|compiler| compiler.check(&grammar)) {
            Ok(()) => Ok(Some(grammar)),
            Err(error) => {
                Err(Error::invalid(param, format!("{param} cannot be enforced: {}", gist(&error.to_string()))))
            }
        }
    };
    let mut schemas = Schemas::default();
    let formatted = match format {
        Some((param, Format::JsonSchema(schema))) => Some(schemas.rule(param, schema)?),
        Some((_, Format::Regex(regex))) => Some(regex_rule(regex)),
        Some((_, Format::Choice(texts))) => {
            Some(format!("({})", Vec::from_iter(texts.iter().map(|it| json!(it).to_string())).join(" | ")))
        }
        None => None,
    };
    let alone = format.zip(formatted.as_ref()).map(|((param, _), rule)| checked(param, assemble(thinking, rule, "")));
    let alone = alone.transpose()?.flatten();
    let Some((tools, dialect)) = tools else { return Ok(alone) };
    let is_dsml = dialect == Dialect::Dsml;
    let callable = tools.callable().map(|tool| {
        Ok((tool, if is_dsml { dsml::arguments(tool, &mut schemas) } else { schemas.rule("tools", &tool.parameters) }?))
    });
    let mut callable = callable.collect::<Result<Vec<_>, Error>>()?;
    let with_calls = |callable: &[(&Tool, String)]| {
        let (answer, rules) = calls(tools, dialect, formatted.as_deref(), callable);
        // Free text covers any reasoning that the model opens itself.
        let is_free = formatted.is_none() && tools.is_required.is_none() && thinking == Thinking::Maybe;
        checked("tools", assemble(if is_free { Thinking::No } else { thinking }, &answer, &rules))
    };
    with_calls(&callable).or_else(|_| {
        let (any_object, rules) = match dialect {
            Dialect::Dsml => (dsml::any_arguments()?, dsml::common_rules()),
            _ => (Schemas::default().rule("tools", &json!({"type": "object"}))?, String::new()),
        };
        for (tool, arguments) in &mut callable {
            match checked(&format!("the tool {}", tool.name), assemble(Thinking::No, arguments, &rules)) {
                Err(error) if tool.is_strict => return Err(Error::invalid("tools", error.message)),
                Err(_) => arguments.clone_from(&any_object),
                Ok(_) => {}
            }
        }
        with_calls(&callable)
    })
}

fn assemble(thinking: Thinking, answer: &str, rules: &str) -> String {
    let [open, close] = THINK.map(Value::from);
    let preamble = match thinking {
        Thinking::No => String::new(),
        Thinking::Maybe => format!("({open} thought SPACE?)?"),
        Thinking::Begun => "thought SPACE?".into(),
    };
    format!("start: {preamble} answer\nanswer: {answer}\nthought[lazy]: TEXT {close}\n{rules}{COMMON}")
}

/// The answer's rule, and those that it refers to.
fn calls(tools: &Tools, dialect: Dialect, formatted: Option<&str>, callable: &[(&Tool, String)]) -> (String, String) {
    let call = |(tool, arguments): &(&Tool, String)| match dialect {
        Dialect::Dsml => format!("{} {arguments}", json!(format!("{}{}\">\n", dsml::INVOKE[0], tool.name))),
        _ => format!("{} {arguments} \"}}\"", json!(format!("{}{}", tool.name, dialect.after_name()))),
    };
    let mut rules = format!("call: {}\n", callable.iter().map(call).collect::<Vec<_>>().join("\n | "));
    let ([open, close], [name, typed_name]) =
        (Dialect::TAGS.map(Value::from), Dialect::LLAMA3_OPENINGS.map(Value::from));
    let (only_calls, free) = match dialect {
        Dialect::Hermes => {
            rules += &format!("tagged: SPACE? {name} call SPACE? {close}\nlead[lazy]: TEXT {open}\n");
            if tools.one_at_most {
                (format!("{open} tagged"), "lead tagged | TEXT".into())
            } else {
                (format!("{open} tagged (SPACE? {open} tagged)*"), "(lead tagged)* TEXT".into())
            }
        }
        Dialect::Dsml => {
            let ([open, close], more) = (dsml::CALLS.map(Value::from), if tools.one_at_most { "" } else { "+" });
            rules += &format!(
                "block: \"\\n\" (call \"\\n\"){more} {close}\nlead[lazy]: TEXT {open}\n{}",
                dsml::common_rules()
            );
            (format!("SPACE? {open} block"), "lead block | TEXT".into())
        }
        Dialect::Llama3 => {
            rules += &format!("PROSE: TEXT & ~(({name} | {typed_name}) TEXT)\n");
            (format!("({name} | {typed_name}) call"), format!("({name} | {typed_name}) call | PROSE"))
        }
    };
    let answer = match (tools.is_required, formatted) {
        (Some(_), _) => only_calls,
        (None, Some(formatted)) => format!("{only_calls}\n | {formatted}"),
        (None, None) => free,
    };
    (answer, rules)
}

/// After an empty group, since `//` would begin a comment.
fn regex_rule(regex: &str) -> String {
    format!("/(?:){}/", regex_to_lark(regex, "dw"))
}

/// llguidance's errors quote the grammar, which the client never saw.
fn gist(error: &str) -> String {
    if error.contains("coerce_one_of") {
        return "its oneOf has cases that may overlap; use anyOf".into();
    }
    let error = error.split("<backtrace>").next().unwrap_or(error);
    let is_quoted = |line: &&str| {
        line.trim_start().trim_start_matches(|it: char| it.is_ascii_digit()).trim_start().starts_with(['|', '^'])
    };
    let words =
        error.lines().filter(|line| !is_quoted(line)).flat_map(str::split_whitespace).collect::<Vec<_>>().join(" ");
    words.strip_prefix("at ").and_then(|rest| rest.split_once("): ")).map_or(&*words, |(_, rest)| rest).into()
}
