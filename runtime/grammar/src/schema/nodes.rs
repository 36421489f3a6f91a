//! A JSON Schema, read into nodes. References are followed, and each way of combining schemas becomes all, any or not.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use serde_json::{Map, Value};

use super::formats;
use super::numbers::{Bound, Decimal};
use super::pattern::Pattern;
use crate::Slot;

pub type Id = usize;
pub const ANYTHING: Id = 0;
pub const NOTHING: Id = 1;

/// A set of the kinds below.
pub type Kinds = u8;
pub const NULL: Kinds = 1;
pub const BOOLEAN: Kinds = 2;
pub const INTEGER: Kinds = 4;
pub const FRACTION: Kinds = 8;
pub const STRING: Kinds = 16;
pub const ARRAY: Kinds = 32;
pub const OBJECT: Kinds = 64;
const TYPES: [(&str, Kinds); 7] = [
    ("null", NULL),
    ("boolean", BOOLEAN),
    ("integer", INTEGER),
    ("number", INTEGER | FRACTION),
    ("string", STRING),
    ("array", ARRAY),
    ("object", OBJECT),
];
const UNENFORCEABLE: [&str; 5] =
    ["contains", "unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"];
const COMBINERS: [&str; 6] = ["allOf", "anyOf", "oneOf", "if", "$ref", "dependentSchemas"];

pub fn kind_of(value: &Value) -> Kinds {
    match value {
        Value::Null => NULL,
        Value::Bool(_) => BOOLEAN,
        Value::Number(number) if number.as_f64().is_some_and(|it| it.fract() == 0.0) => INTEGER,
        Value::Number(_) => FRACTION,
        Value::String(_) => STRING,
        Value::Array(_) => ARRAY,
        Value::Object(_) => OBJECT,
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Count {
    pub least: usize,
    pub most: Option<usize>,
}

impl Count {
    pub fn and(self, other: Self) -> Self {
        Self { least: self.least.max(other.least), most: self.most.into_iter().chain(other.most).min() }
    }

    pub fn allows(self, count: usize) -> bool {
        count >= self.least && self.most.is_none_or(|most| count <= most)
    }

    pub fn is_empty(self) -> bool {
        !self.allows(self.least)
    }
}

/// The default allows anything.
#[derive(Default)]
pub struct Node {
    pub path: String,
    /// Why it cannot be enforced.
    pub flaw: Option<String>,
    pub excluded_kinds: Kinds,
    pub values: Option<Vec<Value>>,
    pub all_of: Vec<Id>,
    pub any_of: Option<Vec<Id>>,
    pub not: Vec<Id>,
    pub bounds: Vec<Bound>,
    pub length: Count,
    pub patterns: Vec<Rc<Pattern>>,
    /// A string matches none of these sets of nodes.
    pub unlike: Vec<Vec<Rc<Node>>>,
    pub prefix_items: Vec<Id>,
    pub items: Id,
    pub item_count: Count,
    pub has_unique_items: bool,
    pub properties: Vec<(String, Id)>,
    pub pattern_properties: Vec<(Rc<Pattern>, Id)>,
    pub other_properties: Id,
    pub names: Id,
    pub required: Vec<String>,
    pub property_count: Count,
}

pub struct Nodes {
    all: Vec<Rc<Node>>,
    negations: HashMap<Vec<Id>, Id>,
    /// The place and the cause, if a listed value has been tested against a node that cannot be enforced.
    pub untested: RefCell<Option<(String, String)>>,
}

impl std::ops::Index<Id> for Nodes {
    type Output = Rc<Node>;

    fn index(&self, id: Id) -> &Rc<Node> {
        &self.all[id]
    }
}

impl Nodes {
    pub fn new() -> Self {
        let nothing = Node { excluded_kinds: Kinds::MAX, ..Node::default() };
        Self { all: vec![Rc::default(), Rc::new(nothing)], negations: HashMap::new(), untested: RefCell::default() }
    }

    /// `suspect` hears of each place before it is read.
    pub fn read(&mut self, slot: &Slot, suspect: &dyn Fn(&str)) -> Id {
        let mut resources = HashMap::new();
        find_resources(&slot.schema, &slot.schema, &mut resources);
        Reader { nodes: self, slot, suspect, known: HashMap::new(), resources }.read(&slot.schema, "")
    }

    pub fn add(&mut self, node: Node) -> Id {
        self.all.push(Rc::new(node));
        self.all.len() - 1
    }

    /// Of all these together.
    pub fn negation(&mut self, ids: Vec<Id>) -> Id {
        if !self.negations.contains_key(&ids) {
            let all = self.add(Node { all_of: ids.clone(), ..Node::default() });
            let negation = self.add(Node { not: vec![all], ..Node::default() });
            self.negations.insert(ids.clone(), negation);
        }
        self.negations[&ids]
    }
}

struct Reader<'a> {
    nodes: &'a mut Nodes,
    slot: &'a Slot,
    suspect: &'a dyn Fn(&str),
    known: HashMap<*const Value, Id>,
    /// For each schema with a `$ref`, the nearest that has an `$id`, from which it counts.
    resources: HashMap<*const Value, &'a Value>,
}

impl<'a> Reader<'a> {
    fn read(&mut self, schema: &'a Value, path: &str) -> Id {
        let keywords = match schema {
            Value::Bool(false) => return NOTHING,
            Value::Object(keywords) if !keywords.is_empty() => keywords,
            Value::Null | Value::Bool(true) | Value::Object(_) => return ANYTHING,
            _ if self.slot.is_loose => return ANYTHING,
            _ => {
                let flaw = Some("its schema is not an object".into());
                return self.nodes.add(Node { path: path.into(), flaw, ..Node::default() });
            }
        };
        if let Some(id) = self.known.get(&std::ptr::from_ref(schema)) {
            return *id;
        }
        let id = self.nodes.add(Node::default());
        let mut node = Node { path: path.into(), ..Node::default() };
        self.known.insert(schema, id);
        (self.suspect)(path);
        // Before 2019, keywords beside a reference had no force, so a call that ignores them is valid.
        let is_old = self.slot.schema["$schema"].as_str().is_some_and(|dialect| dialect.contains("/draft-0"));
        if !(self.slot.is_loose && is_old && schema["$ref"].is_string()) {
            self.read_scalar(schema, &mut node);
            self.read_array(schema, &mut node);
            self.read_object(schema, &mut node);
        }
        self.read_combinations(schema, &mut node);
        // With nothing to combine, what is unevaluated is just what is additional.
        let is_plain = COMBINERS.iter().all(|keyword| !keywords.contains_key(*keyword));
        for keyword in UNENFORCEABLE.into_iter().filter(|it| keywords.get(*it).is_some_and(|value| *value != true)) {
            match keyword {
                "unevaluatedProperties" if keywords.contains_key("additionalProperties") => {}
                "unevaluatedProperties" if is_plain => node.other_properties = self.read(&schema[keyword], path),
                _ => node.flaw = Some(format!("{keyword} is not supported")),
            }
        }
        node.flaw.take_if(|_| self.slot.is_loose);
        self.nodes.all[id] = Rc::new(node);
        id
    }

    fn read_all(&mut self, schemas: &'a Value, path: &str) -> Vec<Id> {
        schemas.as_array().into_iter().flatten().map(|each| self.read(each, path)).collect()
    }

    fn enforces_patterns(&self, node: &Node) -> bool {
        !self.slot.unenforced.contains(&node.path)
    }

    fn read_scalar(&mut self, schema: &Value, node: &mut Node) {
        if let Some(named) = schema.get("type").filter(|named| !named.is_null()) {
            let names = named.as_array().map_or(std::slice::from_ref(named), Vec::as_slice);
            let kinds = |name: &Value| TYPES.iter().find(|(known, _)| name == known).map(|(_, kinds)| *kinds);
            match names.iter().try_fold(0, |all, name| Some(all | kinds(name)?)) {
                Some(kinds) => node.excluded_kinds = !kinds,
                None => node.flaw = Some(format!("{named} is not a type of JSON Schema")),
            }
        }
        node.values = schema["enum"].as_array().cloned();
        if let Some(only) = schema.get("const") {
            node.values =
                Some(Vec::from_iter(node.values.as_ref().is_none_or(|all| all.contains(only)).then(|| only.clone())));
        }
        node.length = count(schema, "Length");
        if !self.enforces_patterns(node) {
            return;
        }
        let number = |keyword: &str| schema[keyword].as_number().map(Decimal::of);
        // In the fourth outline an exclusive bound is a flag beside the other.
        let least = if schema["exclusiveMinimum"] == true { Bound::ExclusiveMinimum } else { Bound::Minimum };
        let most = if schema["exclusiveMaximum"] == true { Bound::ExclusiveMaximum } else { Bound::Maximum };
        let bounds = [
            number("minimum").map(least),
            number("maximum").map(most),
            number("exclusiveMinimum").map(Bound::ExclusiveMinimum),
            number("exclusiveMaximum").map(Bound::ExclusiveMaximum),
            number("multipleOf").map(Bound::MultipleOf),
        ];
        node.bounds.extend(bounds.into_iter().flatten());
        let format = schema["format"].as_str().and_then(formats::pattern);
        match schema["pattern"].as_str().map(Pattern::parse) {
            Some(Ok(pattern)) => node.patterns.push(Rc::new(pattern)),
            // Such a pattern is a generator's way to spell the format out.
            Some(Err(_)) if format.is_some() => {}
            Some(Err(cause)) => node.flaw = Some(cause),
            None => {}
        }
        node.patterns.extend(format.map(Rc::new));
    }

    fn read_array(&mut self, schema: &'a Value, node: &mut Node) {
        let path = &format!("{}[]", node.path);
        let (first, rest) =
            if schema["items"].is_array() { ("items", "additionalItems") } else { ("prefixItems", "items") };
        node.prefix_items = self.read_all(&schema[first], path);
        node.items = self.read(&schema[rest], path);
        node.item_count = count(schema, "Items");
        node.has_unique_items = schema["uniqueItems"] == true;
    }

    fn read_object(&mut self, schema: &'a Value, node: &mut Node) {
        let parent = node.path.clone();
        let within = |name: &str| if parent.is_empty() { name.into() } else { format!("{parent}.{name}") };
        for (name, each) in entries(&schema["properties"]) {
            node.properties.push((name.clone(), self.read(each, &within(name))));
        }
        node.other_properties = self.read(&schema["additionalProperties"], &within("*"));
        for (text, each) in entries(&schema["patternProperties"]) {
            match Pattern::parse(text) {
                Ok(pattern) if self.enforces_patterns(node) => {
                    node.pattern_properties.push((Rc::new(pattern), self.read(each, &within("*"))));
                }
                // The names that it was for must still be allowed.
                left_out => (node.flaw, node.other_properties) = (left_out.err(), ANYTHING),
            }
        }
        node.names = self.read(&schema["propertyNames"], &parent);
        node.required = strings(&schema["required"]);
        node.property_count = count(schema, "Properties");
    }

    fn read_combinations(&mut self, schema: &'a Value, node: &mut Node) {
        let path = &node.path.clone();
        if let Some(reference) = schema["$ref"].as_str() {
            // Many schemas give every property an id, and still mean the root.
            let nearest =
                resolve(self.resources[&std::ptr::from_ref(schema)], reference).filter(|_| reference.starts_with("#/"));
            match nearest.or_else(|| resolve(&self.slot.schema, reference)) {
                Some(target) => node.all_of.push(self.read(target, path)),
                None => node.flaw = Some(format!("its $ref {reference:?} is not in the schema")),
            }
        }
        node.all_of.extend(self.read_all(&schema["allOf"], path));
        let mut choices = Vec::from_iter(schema["anyOf"].is_array().then(|| self.read_all(&schema["anyOf"], path)));
        let one_of = schema["oneOf"].is_array().then(|| self.read_all(&schema["oneOf"], path));
        // What follows is enforced by ruling out more than it must, which could change a call that was valid.
        if self.slot.is_loose {
            choices.extend(one_of);
        } else {
            let case =
                |nodes: &mut Nodes, all_of, not| nodes.add(Node { path: path.clone(), all_of, not, ..Node::default() });
            choices.extend(one_of.map(|all| {
                let others = |index: usize| [&all[..index], &all[index + 1..]].concat();
                (0..all.len()).map(|index| case(self.nodes, vec![all[index]], others(index))).collect()
            }));
            node.not.extend(schema.get("not").map(|not| self.read(not, path)));
            if schema.get("if").is_some() {
                let [test, then, otherwise] = ["if", "then", "else"].map(|keyword| self.read(&schema[keyword], path));
                choices.push(vec![
                    case(self.nodes, vec![test, then], vec![]),
                    case(self.nodes, vec![otherwise], vec![test]),
                ]);
            }
            for (name, needs) in
                ["dependencies", "dependentRequired", "dependentSchemas"].iter().flat_map(|it| entries(&schema[it]))
            {
                let all_of = Vec::from_iter((!needs.is_array()).then(|| self.read(needs, path)));
                let present =
                    Node { required: [vec![name.clone()], strings(needs)].concat(), all_of, ..Node::default() };
                let absent = Node { properties: vec![(name.clone(), NOTHING)], ..Node::default() };
                choices.push(vec![self.nodes.add(present), self.nodes.add(absent)]);
            }
        }
        for cases in choices {
            node.all_of.push(self.nodes.add(Node { path: path.clone(), any_of: Some(cases), ..Node::default() }));
        }
    }
}

fn count(schema: &Value, of: &str) -> Count {
    let read = |side: &str| schema[format!("{side}{of}")].as_f64().map(|count| count as usize);
    // No output is that long, and a repetition counts in 32 bits.
    Count { least: read("min").unwrap_or(0), most: read("max").filter(|most| *most < 1 << 30) }
}

fn entries(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flat_map(Map::iter)
}

fn strings(list: &Value) -> Vec<String> {
    list.as_array().into_iter().flatten().filter_map(|each| each.as_str().map(String::from)).collect()
}

fn find_resources<'a>(value: &'a Value, outer: &'a Value, found: &mut HashMap<*const Value, &'a Value>) {
    let resource = if value["$id"].as_str().is_some_and(|id| !id.starts_with('#')) { value } else { outer };
    if value["$ref"].is_string() {
        found.insert(value, resource);
    }
    let inner = entries(value).map(|(_, member)| member).chain(value.as_array().into_iter().flatten());
    inner.for_each(|inner| find_resources(inner, resource, found));
}

/// Only within the schema. Nothing is fetched.
fn resolve<'a>(root: &'a Value, reference: &str) -> Option<&'a Value> {
    let (resource, fragment) = reference.split_once('#').unwrap_or((reference, ""));
    let has_id = |schema: &Value, id: &str| {
        ["$id", "id"].iter().filter_map(|keyword| schema[keyword].as_str()).any(|own| {
            let own = own.trim_end_matches('#');
            own == id || own.strip_suffix(id).is_some_and(|base| base.ends_with('/'))
        })
    };
    let base = if resource.is_empty() { root } else { find(root, &|schema| has_id(schema, resource))? };
    let pointer = percent_encoding::percent_decode_str(fragment).decode_utf8().ok()?;
    base.pointer(&pointer)
        .or_else(|| find(base, &|it| it["$anchor"] == fragment || has_id(it, &format!("#{fragment}"))))
}

fn find<'a>(value: &'a Value, is_it: &dyn Fn(&Value) -> bool) -> Option<&'a Value> {
    match value {
        Value::Object(_) if is_it(value) => Some(value),
        Value::Object(all) => all.values().find_map(|each| find(each, is_it)),
        Value::Array(all) => all.iter().find_map(|each| find(each, is_it)),
        _ => None,
    }
}
