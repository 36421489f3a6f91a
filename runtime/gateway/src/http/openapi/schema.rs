//! Short ways to write a JSON Schema.

use serde_json::{Map, Value, json};

pub type Properties = Vec<(&'static str, Value)>;

pub fn string() -> Value {
    json!({"type": "string"})
}

pub fn boolean() -> Value {
    json!({"type": "boolean"})
}

pub fn number() -> Value {
    json!({"type": "number"})
}

pub fn integer() -> Value {
    json!({"type": "integer"})
}

pub fn count() -> Value {
    at_least(0)
}

pub fn at_least(least: i64) -> Value {
    json!({"type": "integer", "minimum": least})
}

pub fn count_between(least: usize, most: usize) -> Value {
    json!({"type": "integer", "minimum": least, "maximum": most})
}

pub fn between(least: f64, most: f64) -> Value {
    json!({"type": "number", "minimum": least, "maximum": most})
}

pub fn one_of(names: &[&str]) -> Value {
    json!({"type": "string", "enum": names})
}

pub fn list(items: Value) -> Value {
    json!({"type": "array", "items": items})
}

pub fn either<const N: usize>(cases: [Value; N]) -> Value {
    json!({"anyOf": cases[..]})
}

pub fn nullable(schema: Value) -> Value {
    either([schema, json!({"type": "null"})])
}

pub fn any_object() -> Value {
    json!({"type": "object"})
}

/// One of the document's components.
pub fn named(name: &str) -> Value {
    json!({"$ref": format!("#/components/schemas/{name}")})
}

pub fn described(description: &str, mut schema: Value) -> Value {
    schema["description"] = description.into();
    schema
}

/// One that is optional may also be null.
pub fn object(required: Properties, optional: Properties) -> Value {
    let names = Vec::from_iter(required.iter().map(|(name, _)| *name));
    let optional = optional.into_iter().map(|(name, schema)| (name, nullable(schema)));
    let properties = Map::from_iter(required.into_iter().chain(optional).map(|(name, schema)| (name.into(), schema)));
    json!({"type": "object", "properties": properties, "required": names})
}

/// An object that is told from its kin by its `type`.
pub fn typed(kind: &str, required: Properties, optional: Properties) -> Value {
    object([vec![("type", one_of(&[kind]))], required].concat(), optional)
}
