//! Makes minijinja print and test values as Jinja does, in which they are Python's.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value};

use super::python_json::Dumps;

pub fn install(environment: &mut Environment) {
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", to_json);
    let is_container = |value: &Value| {
        matches!(value.kind(), ValueKind::Undefined | ValueKind::String | ValueKind::Seq | ValueKind::Map)
    };
    environment.add_test("iterable", move |value: &Value| is_container(value) || value.kind() == ValueKind::Iterable);
    environment.add_test("sequence", is_container);
    environment.add_test("number", |value: &Value| matches!(value.kind(), ValueKind::Number | ValueKind::Bool));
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
