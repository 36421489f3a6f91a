//! A model's chat template, in an environment that behaves as transformers' does.

use std::collections::HashMap;
use std::fmt::Write;

use anyhow::{Context, anyhow};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde, ValueKind};
use minijinja::{Environment, Error, ErrorKind};
use serde_json::{Map, Value};

use super::python_json::Dumps;

const NAME: &str = "chat";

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
        let named_default = || listed.as_array()?.iter().find(|entry| entry["name"] == "default")?["template"].as_str();
        let Some(source) = file.as_deref().or(listed.as_str()).or_else(named_default) else { return Ok(None) };

        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", to_json);
        // These tests go by what Python's types can do.
        let is_container = |value: &minijinja::Value| {
            matches!(value.kind(), ValueKind::Undefined | ValueKind::String | ValueKind::Seq | ValueKind::Map)
        };
        environment.add_test("iterable", move |value: &minijinja::Value| {
            is_container(value) || value.kind() == ValueKind::Iterable
        });
        environment.add_test("sequence", is_container);
        environment
            .add_test("number", |value: &minijinja::Value| matches!(value.kind(), ValueKind::Number | ValueKind::Bool));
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
        // Jinja reads every kind of line ending as a newline. Its `generation` tags only mark text for training.
        let source = source.replace("\r\n", "\n").replace("endgeneration ", "endif ");
        let source = source.replace("% generation ", "% if true ").replace("%- generation ", "%- if true ");
        environment.add_template_owned(NAME, source.clone()).context("cannot use the model's chat template")?;
        Ok(Some(Self { environment, source }))
    }

    pub fn mentions(&self, text: &str) -> bool {
        self.source.contains(text)
    }

    pub fn render(&self, variables: &Map<String, Value>) -> anyhow::Result<String> {
        let rendered = self.environment.get_template(NAME)?.render(minijinja::Value::from(Serde(variables)));
        rendered.map_err(|error| {
            anyhow!(
                "the chat template refused the messages: {}",
                error.detail().map_or_else(|| error.to_string(), String::from)
            )
        })
    }
}

fn failure(detail: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, detail.to_string())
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

/// transformers' own filter, which is `json.dumps` and so does not escape HTML.
fn to_json(value: minijinja::Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<minijinja::Value>>("indent")?;
    let separators = options.get::<Option<Vec<String>>>("separators")?.map(<[_; 2]>::try_from).transpose();
    let dumps = Dumps {
        ensure_ascii: options.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false),
        indent: indent.map(|indent| indent.as_usize().map_or_else(|| indent.to_string(), |width| " ".repeat(width))),
        separators: separators.map_err(|_| failure("tojson takes two separators"))?.map(Into::into),
        sort_keys: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
    };
    Ok(dumps.write(&serde_json::to_value(value).map_err(failure)?))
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
