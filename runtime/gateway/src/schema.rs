//! Readies a client's JSON Schema for llguidance, which refuses some things that mean nothing, and takes quadratic time
//! over an object's properties.

use serde_json::{Map, Value, json};

use crate::error::{Error, require};
use crate::limits::{OBJECT_PROPERTIES, SCHEMA_PROPERTIES};

/// Any other is only a remark, as the standard says.
const FORMATS: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];
const NAMED_SCHEMAS: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];
const SCHEMAS: [&str; 7] =
    ["items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf"];
/// The largest whole number that every JSON reader keeps. Output within it also meets any wider bound.
const WIDEST_BOUND: i64 = 1 << 53;

/// It counts the properties of all the schemas of one request.
#[derive(Default)]
pub struct Schemas {
    properties: usize,
}

impl Schemas {
    /// As a grammar's rule. The JSON is on one line: where white space is free, a weak model never leaves it.
    pub fn rule(&mut self, param: &str, schema: &Value) -> Result<String, Error> {
        require!(schema.is_object(), param, "the schema of {param} must be an object");
        let mut schema = schema.clone();
        self.visit(param, &mut schema)?;
        schema["x-guidance"] = json!({
            "whitespace_flexible": false,
            "item_separator": ", ",
            "key_separator": ": ",
            // Otherwise an escape that has begun can end only as a control character.
            "json_allow_general_unicode_escapes": true,
        });
        Ok(format!("%json {schema}"))
    }

    fn visit(&mut self, param: &str, schema: &mut Value) -> Result<(), Error> {
        let keywords = match schema {
            Value::Array(all) => return all.iter_mut().try_for_each(|each| self.visit(param, each)),
            Value::Object(keywords) => keywords,
            _ => return Ok(()),
        };
        simplify(keywords);
        let named = keywords.get("properties").and_then(Value::as_object).map_or(0, Map::len);
        let count = named.max(keywords.get("required").and_then(Value::as_array).map_or(0, Vec::len));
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
        for (keyword, value) in keywords {
            if NAMED_SCHEMAS.contains(&keyword.as_str()) {
                value
                    .as_object_mut()
                    .into_iter()
                    .flat_map(Map::values_mut)
                    .try_for_each(|each| self.visit(param, each))?;
            } else if SCHEMAS.contains(&keyword.as_str()) {
                self.visit(param, value)?;
            }
        }
        Ok(())
    }
}

fn simplify(keywords: &mut Map<String, Value>) {
    keywords.retain(|keyword, value| match keyword.as_str() {
        "uniqueItems" => *value != false,
        "propertyNames" => ![json!(true), json!({}), json!({"type": "string"})].contains(value),
        "format" => value.as_str().is_none_or(|format| FORMATS.contains(&format)),
        _ => true,
    });
    for (keyword, sign) in [("minimum", -1), ("exclusiveMinimum", -1), ("maximum", 1), ("exclusiveMaximum", 1)] {
        let is_wider = |bound: &&mut Value| bound.as_f64().is_some_and(|it| it * sign as f64 > WIDEST_BOUND as f64);
        keywords.get_mut(keyword).filter(is_wider).into_iter().for_each(|bound| *bound = (sign * WIDEST_BOUND).into());
    }
}
