//! The types of each tool's arguments. Where a format writes `42` and `"42"` alike, only these tell them apart.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::Value;

/// How many schemas are looked at for one tool, since references may go round in a circle.
const MAX_VISITS: u32 = 20_000;
const MAX_DEPTH: u32 = 32;

/// A set of JSON's types.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Types(u8);

pub type ArgumentTypes = HashMap<String, Types>;

/// The tools that may be called, by name.
#[derive(Debug, Default)]
pub struct CallableTools(HashMap<String, Arc<ArgumentTypes>>);

impl Types {
    /// Each with the letters that its JSON may begin with.
    const ALL: [(&str, &str); 6] = [
        ("string", "\""),
        ("number", "-0123456789"),
        ("boolean", "tf"),
        ("null", "n"),
        ("array", "["),
        ("object", "{"),
    ];
    pub const STRING: Self = Self(1);
    pub const ANY: Self = Self(0b11_1111);

    fn named(name: &str) -> u8 {
        let name = if name == "integer" { "number" } else { name };
        Self::ALL.iter().position(|(known, _)| *known == name).map_or(Self::ANY.0, |bit| 1 << bit)
    }

    fn of_json(json: &str) -> u8 {
        Self::ALL.iter().position(|(_, starts)| json.starts_with(|it| starts.contains(it))).map_or(0, |bit| 1 << bit)
    }

    /// Where a string would do, text is JSON only if that gives another type that would do too.
    pub fn reads_as_json(self, text: &str) -> bool {
        self.0 & Self::STRING.0 == 0 || self.0 & !Self::STRING.0 & Self::of_json(text) != 0
    }
}

impl CallableTools {
    /// From each tool's name and the schema of its arguments.
    pub fn new<'a>(tools: impl IntoIterator<Item = (&'a str, Option<&'a Value>)>) -> Self {
        let describe = |(name, schema): (&str, Option<&Value>)| {
            let mut types = ArgumentTypes::new();
            schema.inspect(|root| Walk { root, visits: 0 }.add_properties(root, 0, &mut types));
            (name.to_owned(), Arc::new(types))
        };
        Self(tools.into_iter().map(describe).collect())
    }

    pub fn contains(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub(super) fn argument_types(&self, tool: &str) -> Arc<ArgumentTypes> {
        self.0.get(tool).cloned().unwrap_or_default()
    }
}

struct Walk<'a> {
    root: &'a Value,
    visits: u32,
}

impl<'a> Walk<'a> {
    fn may_visit(&mut self, depth: u32) -> bool {
        self.visits += 1;
        self.visits <= MAX_VISITS && depth <= MAX_DEPTH
    }

    /// The schemas that a value must match as well.
    fn conjuncts(&self, schema: &'a Value) -> impl Iterator<Item = &'a Value> + use<'a> {
        let target = schema["$ref"].as_str().and_then(|it| self.root.pointer(it.strip_prefix('#')?));
        target.into_iter().chain(list(&schema["allOf"]))
    }

    fn add_properties(&mut self, schema: &'a Value, depth: u32, all: &mut ArgumentTypes) {
        if !self.may_visit(depth) {
            return;
        }
        for (name, property) in schema["properties"].as_object().into_iter().flatten() {
            all.entry(name.clone()).or_insert(Types(0)).0 |= self.types(property, depth + 1);
        }
        for part in self.conjuncts(schema).chain(list(&schema["anyOf"])).chain(list(&schema["oneOf"])) {
            self.add_properties(part, depth + 1, all);
        }
    }

    fn types(&mut self, schema: &'a Value, depth: u32) -> u8 {
        if !self.may_visit(depth) {
            return Types::ANY.0;
        }
        let either = |cases: &mut dyn Iterator<Item = u8>| cases.reduce(|a, b| a | b).unwrap_or(Types::ANY.0);
        let names = schema["type"].as_str().into_iter().chain(list(&schema["type"]).filter_map(Value::as_str));
        let values = list(&schema["enum"]).chain(schema.get("const"));
        let mut types =
            either(&mut names.map(Types::named)) & either(&mut values.map(|it| Types::of_json(&it.to_string())));
        for keyword in ["anyOf", "oneOf"] {
            types &= either(&mut list(&schema[keyword]).map(|case| self.types(case, depth + 1)));
        }
        self.conjuncts(schema).fold(types, |types, part| types & self.types(part, depth + 1))
    }
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}
