//! Makes minijinja print and test values as Jinja does, in which they are Python's.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value};

use super::python_json::{Dumps, python_json};

pub fn install(environment: &mut Environment) {
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", to_json);
    environment.add_filter("string", |value: &Value| to_text(value));
    environment.set_formatter(|out, _, value| Ok(out.write_str(&to_text(value))?));
    let is_container = |value: &Value| {
        matches!(value.kind(), ValueKind::Undefined | ValueKind::String | ValueKind::Seq | ValueKind::Map)
    };
    environment.add_test("iterable", move |value: &Value| is_container(value) || value.kind() == ValueKind::Iterable);
    environment.add_test("sequence", is_container);
    environment.add_test("number", |value: &Value| matches!(value.kind(), ValueKind::Number | ValueKind::Bool));
}

/// Python's `str`. minijinja's own differs only in floats.
fn to_text(value: &Value) -> String {
    let repr = |item: &Value| if item.kind() == ValueKind::String { format!("{item:?}") } else { to_text(item) };
    let items = || value.try_iter().into_iter().flatten();
    match value.kind() {
        ValueKind::Number if !value.is_integer() => python_json(&f64::try_from(value.clone()).ok().into()),
        ValueKind::Seq if !value.is_tuple() => {
            format!("[{}]", Vec::from_iter(items().map(|item| repr(&item))).join(", "))
        }
        ValueKind::Map => {
            let member = |key: Value| format!("{}: {}", repr(&key), repr(&value.get_item(&key).unwrap_or_default()));
            format!("{{{}}}", Vec::from_iter(items().map(member)).join(", "))
        }
        _ => value.to_string(),
    }
}

pub fn failure(detail: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, detail.to_string())
}

/// transformers' own filter, which is `json.dumps` and so does not escape HTML.
fn to_json(value: Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<Value>>("indent")?;
    let separators = options.get::<Option<Vec<String>>>("separators")?.map(<[_; 2]>::try_from).transpose();
    let dumps = Dumps {
        ensure_ascii: options.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false),
        indent: indent.map(|indent| indent.as_usize().map_or_else(|| indent.to_string(), |width| " ".repeat(width))),
        separators: separators.map_err(|_| failure("tojson takes two separators"))?.map(Into::into),
        sort_keys: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
    };
    Ok(dumps.write(&serde_json::to_value(value).map_err(failure)?))
}
