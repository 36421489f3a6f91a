//! What several nodes allow together, once a case has been chosen for each of their choices.

use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;

use serde_json::Value;

use super::nodes::{ANYTHING, Count, Id, Kinds, Node, Nodes, kind_of};
use super::numbers::Bound;

#[derive(Clone, Default)]
pub struct Shape(pub Vec<Rc<Node>>);

impl Shape {
    pub fn add(&mut self, node: Node) {
        self.0.push(Rc::new(node));
    }

    pub fn path(&self) -> &str {
        self.0.iter().map(|node| &*node.path).find(|path| !path.is_empty()).unwrap_or_default()
    }

    pub fn kinds(&self) -> Kinds {
        let listed = |node: &Node| node.values.as_ref().map(|all| all.iter().fold(0, |kinds, it| kinds | kind_of(it)));
        self.0
            .iter()
            .fold(Kinds::MAX >> 1, |kinds, node| kinds & !node.excluded_kinds & listed(node).unwrap_or(Kinds::MAX))
    }

    pub fn count(&self, of: fn(&Node) -> Count) -> Count {
        self.0.iter().fold(Count::default(), |count, node| count.and(of(node)))
    }

    pub fn bounds(&self) -> impl Iterator<Item = Bound> {
        self.0.iter().flat_map(|node| &node.bounds).copied()
    }

    pub fn children(&self, of: impl Fn(&Node) -> Id) -> Vec<Id> {
        self.0.iter().map(|node| of(node)).filter(|id| *id != ANYTHING).collect()
    }

    /// With no index, of the items after all that are listed.
    pub fn item(&self, index: Option<usize>) -> Vec<Id> {
        self.children(|node| index.and_then(|index| node.prefix_items.get(index)).copied().unwrap_or(node.items))
    }

    pub fn property(&self, name: &str) -> Vec<Id> {
        self.0.iter().flat_map(|node| node.property(name)).filter(|id| *id != ANYTHING).collect()
    }

    /// In the schema's order.
    pub fn names(&self) -> Vec<&String> {
        let listed = self.0.iter().flat_map(|node| &node.properties).map(|(name, _)| name);
        let mut seen = HashSet::new();
        listed.chain(self.0.iter().flat_map(|node| &node.required)).filter(|name| seen.insert(*name)).collect()
    }

    pub fn requires(&self, name: &String) -> bool {
        self.0.iter().any(|node| node.required.contains(name))
    }
}

impl Node {
    fn property(&self, name: &str) -> Vec<Id> {
        let listed = self.properties.iter().filter(|(own, _)| own == name).map(|(_, id)| *id);
        let matched = self.pattern_properties.iter().filter(|(pattern, _)| pattern.matches(name)).map(|(_, id)| *id);
        Some(Vec::from_iter(listed.chain(matched))).filter(|ids| !ids.is_empty()).unwrap_or(vec![self.other_properties])
    }
}

impl Nodes {
    /// One for each way to choose. A node counts once however often it is reached, so a chain that doubles stays short.
    pub fn shapes(&self, ids: &[Id]) -> Vec<Shape> {
        let mut shapes = Vec::new();
        let mut open = vec![(Shape::default(), Vec::from_iter(ids.iter().rev().copied()))];
        while let Some((mut shape, mut pending)) = open.pop() {
            let cases = loop {
                let Some(node) = pending.pop().map(|id| &self[id]) else { break None };
                if !shape.0.iter().any(|seen| Rc::ptr_eq(seen, node)) {
                    shape.0.push(Rc::clone(node));
                    pending.extend(node.all_of.iter().rev());
                    if node.any_of.is_some() {
                        break node.any_of.as_ref();
                    }
                }
            };
            match cases {
                _ if shape.kinds() == 0 => {}
                None => shapes.push(shape),
                Some(cases) => {
                    open.extend(cases.iter().rev().map(|case| (shape.clone(), [&pending[..], &[*case]].concat())))
                }
            }
        }
        shapes
    }

    /// All that it allows, if it lists them.
    pub fn values(&self, shape: &Shape) -> Option<Vec<Value>> {
        let listing = shape.0.iter().position(|node| node.values.is_some())?;
        let mut seen = HashSet::new();
        let is_listed = |value: &Value| shape.0[listing + 1..].iter().all(|node| lists(node, value));
        let fits = |value: &&Value| is_listed(value) && shape.0.iter().all(|node| self.fits(node, value));
        Some(
            shape.0[listing]
                .values
                .iter()
                .flatten()
                .filter(fits)
                .filter(|it| seen.insert(identity(it)))
                .cloned()
                .collect(),
        )
    }

    /// All that these allow together, if each of their shapes lists them.
    pub fn all_values(&self, ids: &[Id]) -> Option<Vec<Value>> {
        let mut all = Vec::new();
        let mut seen = HashSet::new();
        for shape in self.shapes(ids) {
            all.extend(self.values(&shape)?.into_iter().filter(|value| seen.insert(identity(value))));
        }
        Some(all)
    }

    pub fn accepts(&self, ids: &[Id], value: &Value) -> bool {
        self.shapes(ids).iter().any(|shape| shape.0.iter().all(|node| lists(node, value) && self.fits(node, value)))
    }

    /// By the node's own keywords, all but its list of values.
    fn fits(&self, node: &Node, value: &Value) -> bool {
        if let Some(cause) = &node.flaw {
            self.untested.replace(Some((node.path.clone(), cause.clone())));
        }
        let fits_its_kind = match value {
            Value::Null | Value::Bool(_) => true,
            Value::Number(number) => node.bounds.iter().all(|bound| number.as_f64().is_some_and(|it| bound.allows(it))),
            Value::String(text) => {
                node.length.allows(text.chars().count()) && node.patterns.iter().all(|pattern| pattern.matches(text))
            }
            Value::Array(items) => {
                let fits = |(index, item): (usize, &Value)| {
                    self.accepts(&[node.prefix_items.get(index).copied().unwrap_or(node.items)], item)
                        && !(node.has_unique_items && items[..index].contains(item))
                };
                node.item_count.allows(items.len()) && items.iter().enumerate().all(fits)
            }
            Value::Object(members) => {
                let fits = |(name, member): (&String, &Value)| {
                    self.accepts(&node.property(name), member) && self.accepts(&[node.names], &name.clone().into())
                };
                node.property_count.allows(members.len())
                    && node.required.iter().all(|name| members.contains_key(name))
                    && members.iter().all(fits)
            }
        };
        fits_its_kind
            && kind_of(value) & node.excluded_kinds == 0
            && !node.not.iter().any(|id| self.accepts(&[*id], value))
    }
}

fn lists(node: &Node, value: &Value) -> bool {
    let is_it = |own: &Value| own == value || own.is_number() && own.as_f64() == value.as_f64();
    node.values.as_ref().is_none_or(|all| all.iter().any(is_it))
}

/// Equal values have the same one, however their numbers are written.
fn identity(value: &Value) -> String {
    match value {
        Value::Number(number) if number.is_f64() => number.as_f64().unwrap_or_default().to_string(),
        Value::Array(items) => format!("{:?}", Vec::from_iter(items.iter().map(identity))),
        Value::Object(members) => {
            format!("{:?}", BTreeMap::from_iter(members.iter().map(|(name, it)| (name, identity(it)))))
        }
        _ => value.to_string(),
    }
}
