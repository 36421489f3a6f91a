//! A model's chat template, in an environment that behaves as transformers' does.

use std::collections::HashMap;
use std::fmt::Write;

use anyhow::{Context, anyhow};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Error};
use serde_json::{Map, Value};

use super::python::{self, failure};

/// A checkpoint may have a template of the second name, for conversations that have tools.
const NAMES: [&str; 2] = ["default", "tool_use"];

pub struct ChatTemplate {
    environment: Environment<'static>,
    source: String,
}

/// A tokenizer_config.json gives a special token as a string, or as an object that holds it.
pub fn special_token(entry: &Value) -> Option<&str> {
    entry.as_str().or(entry["content"].as_str())
}

impl ChatTemplate {
    pub fn find(file: Option<String>, tokenizer_config: &Value) -> anyhow::Result<Option<Self>> {
        let listed = &tokenizer_config["chat_template"];
        let named = |name: &str| listed.as_array()?.iter().find(|entry| entry["name"] == name)?["template"].as_str();
        let Some(usual) = file.as_deref().or(listed.as_str()).or(named(NAMES[0])) else { return Ok(None) };
        let for_tools = named(NAMES[1]).filter(|_| file.is_none()).unwrap_or(usual);

        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        python::install(&mut environment);
        add_linear_filters(&mut environment);
        environment.add_function("raise_exception", |message: String| Err::<(), _>(failure(message)));
        environment.add_function("strftime_now", strftime_now);
        for (name, entry) in
            tokenizer_config.as_object().into_iter().flatten().filter(|(name, _)| name.ends_with("_token"))
        {
            if let Some(token) = special_token(entry) {
                environment.add_global(name.clone(), token.to_owned());
            }
        }
        environment.add_global("documents", ());
        for (name, source) in NAMES.into_iter().zip([usual, for_tools]) {
            // Jinja reads every kind of line ending as a newline. Its `generation` tags only mark text for training.
            let source = source.replace("\r\n", "\n").replace("endgeneration ", "endif ");
            let source = source.replace("% generation ", "% if true ").replace("%- generation ", "%- if true ");
            environment.add_template_owned(name, source).context("cannot use the chat template")?;
        }
        Ok(Some(Self { environment, source: usual.into() }))
    }

    pub fn mentions(&self, text: &str) -> bool {
        self.source.contains(text)
    }

    pub fn render(&self, variables: &Map<String, Value>) -> anyhow::Result<String> {
        let name = NAMES[usize::from(variables.get("tools").is_some_and(Value::is_array))];
        let rendered = self.environment.get_template(name)?.render(minijinja::Value::from(Serde(variables)));
        rendered.map_err(|error| {
            anyhow!(
                "the chat template refused the messages: {}",
                error.detail().map_or_else(|| error.to_string(), String::from)
            )
        })
    }
}

/// For the templates that are built in. In Jinja itself each would take quadratic time over a conversation.
fn add_linear_filters(environment: &mut Environment) {
    environment.add_filter("between", |list: &minijinja::Value, start: usize, end: usize| {
        (start..end).map(|at| list.get_item_by_index(at)).collect::<Result<Vec<_>, _>>()
    });
    environment.add_filter("joined", |lists: Vec<Vec<minijinja::Value>>| lists.concat());
    environment.add_filter("in_order_of_calls", in_order_of_calls);
}

fn in_order_of_calls(mut results: Vec<minijinja::Value>, calls: Vec<minijinja::Value>) -> Vec<minijinja::Value> {
    let id = |of: &minijinja::Value, name| of.get_attr(name).ok()?.as_str().map(String::from);
    let places: HashMap<_, _> = calls.iter().enumerate().filter_map(|(at, call)| Some((id(call, "id")?, at))).collect();
    results
        .sort_by_cached_key(|result| id(result, "tool_call_id").and_then(|id| places.get(&id).copied()).unwrap_or(0));
    results
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format)).map_err(|_| failure("strftime_now got a bad format"))?;
    Ok(text)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn render(source: &str) -> anyhow::Result<String> {
        let config =
            json!({"bos_token": {"content": "<s>"}, "chat_template": [{"name": "default", "template": source}]});
        let variables = json!({"messages": [{"role": "user", "content": " {{ 1 }} <é> "}], "tools": null});
        ChatTemplate::find(None, &config)?.unwrap().render(variables.as_object().unwrap())
    }

    #[test]
    fn templates_behave_as_in_transformers() {
        let source = "{{ bos_token }}\r\n  {% for m in messages %}\r\n{% generation %}{{ m.content.strip() }}{% endgeneration %}\
                      {{ m | tojson }}{% endfor %}{% if tools is not none %}tools{% endif %}";
        assert_eq!(render(source).unwrap(), "<s>\n{{ 1 }} <é>{\"role\": \"user\", \"content\": \" {{ 1 }} <é> \"}");
    }

    /// The answers are those of Jinja2 3.1, with transformers' filter.
    #[test]
    fn tests_of_types_and_tojson_answer_as_python_does() {
        for (source, expected) in [
            (
                "{% for it in [none, 1, true, 'a', [], {}, missing] %}{{ (it is iterable) | int }}{% endfor %}",
                "0001111",
            ),
            (
                "{% for it in [none, 1, true, 'a', [], {}, missing] %}{{ (it is sequence) | int }}{% endfor %}",
                "0001111",
            ),
            ("{% for it in [none, 1, true, 'a', 1.5] %}{{ (it is number) | int }}{% endfor %}", "01101"),
            ("{{ [1e-05, 0.0001, 1e16, 1.5e300, 2.0, 3] | tojson }}", "[1e-05, 0.0001, 1e+16, 1.5e+300, 2.0, 3]"),
            (
                "{{ {'b': [1, 2], 'a': {'d': 1, 'c': 2}} | tojson(separators=(',', ':'), sort_keys=true) }}",
                r#"{"a":{"c":2,"d":1},"b":[1,2]}"#,
            ),
            ("{{ {'b': [[], 1], 'a': {}} | tojson(indent=1) }}", "{\n \"b\": [\n  [],\n  1\n ],\n \"a\": {}\n}"),
            (
                "{{ 1e-05 }} {{ [2.0, {'a': 1e16, 'b': none}, \"it's\"] | string }}",
                "1e-05 [2.0, {'a': 1e+16, 'b': None}, \"it's\"]",
            ),
            ("{{ 'é😀' | tojson(ensure_ascii=true) }}", r#""\u00e9\ud83d\ude00""#),
        ] {
            assert_eq!(render(source).unwrap(), expected, "{source}");
        }
    }

    #[test]
    fn a_template_can_refuse_a_conversation() {
        let error = render("{{ raise_exception('roles must alternate') }}").unwrap_err();
        assert_eq!(error.to_string(), "the chat template refused the messages: roles must alternate");
    }
}
