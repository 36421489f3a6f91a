//! The rules for arrays and objects.

use serde_json::{Value, json};

use super::lark::{List, MAX_PERMUTED, repeat};
use super::nodes::{Count, Id, Node, OBJECT, STRING};
use super::scalars::{text, texts};
use super::shape::Shape;
use super::spelling::Spelling;
use super::{Rules, Written, any_of};
use crate::Tags;

/// What an element's name may be, where a schema does not say.
const ELEMENT_NAME: &str = r#"/[^"<>\n]{1,256}/"#;

const BARE_KEY: &str = r#"/[^\s"<>{}\[\],:]([^\n"<>{}\[\],:]*[^\s"<>{}\[\],:])?/"#;

impl Rules<'_> {
    pub(super) fn array(&mut self, shape: &Shape) -> Written {
        let mut count = shape.count(|node| node.item_count);
        let comma = self.comma();
        let listed = shape.0.iter().map(|node| node.prefix_items.len()).max().unwrap_or(0);
        if shape.0.iter().any(|node| node.has_unique_items) && count.allows(count.least.max(2)) {
            match self.nodes.all_values(&shape.item(None)).filter(|all| listed == 0 && all.len() < MAX_PERMUTED) {
                Some(values) => return self.set(&values, count, shape.path()),
                None if self.is_loose => {}
                None if listed == 0
                    && let Some(classes) = self.distinct_items(shape)? =>
                {
                    let named = classes.into_iter().map(|class| (class, false)).collect();
                    let list = self
                        .list(List { named, other: None, count, separator: comma, in_any_order: true }, shape.path())?;
                    let too_many = || self.flaw(shape.path(), "uniqueItems cannot be enforced for so many such items");
                    return list.map(|list| Some(self.enclosed(['[', ']'], &list))).ok_or_else(too_many);
                }
                // A grammar cannot compare two objects.
                None if count.least <= 1 && !self.is_free => count.most = Some(1),
                None => {
                    return Err(
                        self.flaw(shape.path(), "uniqueItems needs items that are strings, integers or from an enum")
                    );
                }
            }
        }
        // The last stands for all the rest, and there is always a first.
        let mut items = Vec::new();
        for index in (0..=listed.max(1)).take(count.most.unwrap_or(usize::MAX)) {
            let Some(item) = self.value(shape.item(Some(index)))? else {
                count.most = Some(index);
                break;
            };
            items.push(item);
        }
        if count.is_empty() {
            return Ok(None);
        }
        let rest = items.pop_if(|_| count.most.is_none_or(|most| most > listed.max(1)));
        let mut body = rest.map(|item| repeat(&format!("{comma} {item}"), items.len(), count)).unwrap_or_default();
        for (index, item) in items.iter().enumerate().rev() {
            let before = if index > 0 { comma } else { "" };
            let optional = if index < count.least { "" } else { "?" };
            body = self.lark.rule(format!("({before} {item} {body}){optional}"));
        }
        Ok(Some(self.enclosed(['[', ']'], &format!("\"\" {body}"))))
    }

    fn set(&mut self, values: &[Value], count: Count, path: &str) -> Written {
        let mut named = Vec::new();
        for value in values.chunks(1) {
            named.extend(self.literals(value, path)?.map(|item| (format!("({item})"), false)));
        }
        let list = self.list(List { named, other: None, count, separator: self.comma(), in_any_order: true }, path)?;
        Ok(list.map(|list| self.enclosed(['[', ']'], &list)))
    }

    pub(super) fn object(&mut self, shape: &Shape) -> Written {
        let member = |rules: &mut Self, name: &str, ids| Ok(rules.value(ids)?.map(|value| rules.member(name, &value)));
        let list = self.members(shape, (self.spelling(), self.comma()), member)?;
        Ok(list.map(|list| self.enclosed(['{', '}'], &list)))
    }

    pub(super) fn member(&mut self, name: &str, value: &str) -> String {
        let quoted = self.quoted(name);
        let name = match self.string_mark {
            Some(_) => format!("({} | {quoted})", self.lark.terminal(format!("({name}) & {BARE_KEY}"))),
            None => quoted,
        };
        let colon = if self.is_free { r#"WS? ":" WS?"# } else { r#"":" " ""# };
        self.lark.rule(format!("{name} {colon} {value}"))
    }

    /// An object's properties, each as an element.
    pub(super) fn elements(&mut self, shape: &Shape, tags: &Tags) -> Written {
        let Tags { as_string, as_json, is_padded, .. } = tags;
        let [open, close] = [&tags.open, &tags.close].map(|it| json!(it));
        let pad = if *is_padded { r#""\n""# } else { "" };
        let any_text = self.any_string(&[], Spelling::Raw)?;
        let not_a_string = self.nodes.add(Node { excluded_kinds: STRING, ..Node::default() });
        let element = |rules: &mut Self, name: &str, ids: Vec<Id>| {
            let [string_start, json_start] =
                [as_string, as_json].map(|kind| rules.lark.terminal(format!("({name}) {kind}")));
            let body = rules.any_string(&ids, Spelling::Raw)?;
            let is_any_text = body == any_text;
            let string = body.map(|body| match is_any_text {
                true => format!("{string_start} {}", rules.lark.lazy_rule(format!("TEXT {close}"))),
                false => {
                    let value = format!("{pad} (({body}) & ~(TEXT {close} TEXT)) {pad} {close}");
                    format!("{string_start} {}", rules.lark.terminal(value))
                }
            });
            // Where the tags do not tell the two apart, any text includes all JSON.
            let json = if is_any_text && as_string == as_json {
                None
            } else {
                rules.value([ids, vec![not_a_string]].concat())?
            };
            let json = json.map(|value| format!("{json_start} WS? {value} WS? {close}"));
            Ok(any_of(string.into_iter().chain(json)).map(|body| rules.lark.rule(format!("{open} ({body})"))))
        };
        if shape.kinds() & OBJECT == 0 { Ok(None) } else { self.members(shape, (Spelling::Raw, "WS?"), element) }
    }

    /// `member` gets the body of a terminal for the name, and what the value must match.
    fn members(
        &mut self,
        shape: &Shape,
        (spelling, separator): (Spelling, &'static str),
        mut member: impl FnMut(&mut Self, &str, Vec<Id>) -> Written,
    ) -> Written {
        let naming = shape.children(|node| node.names);
        let listed = self.nodes.all_values(&naming);
        let mut names: Vec<&str> = shape.names().into_iter().map(String::as_str).collect();
        names
            .extend(Vec::from_iter(listed.iter().flatten().filter_map(Value::as_str).filter(|it| !names.contains(it))));
        let mut named = Vec::new();
        for &name in &names {
            let is_allowed = naming.is_empty() || self.nodes.accepts(&naming, &name.into());
            let written = if is_allowed { member(self, &text(name, spelling), shape.property(name))? } else { None };
            match (written, shape.requires(&name.into())) {
                (None, true) => return Ok(None),
                (written, must) => named.extend(written.map(|rule| (rule, must))),
            }
        }
        let mut others = Vec::new();
        if let Some(any_name) = if listed.is_none() { self.any_string(&naming, spelling)? } else { None } {
            let taken = texts(names.into_iter(), spelling.in_every_way()).map(|taken| format!("~{taken}"));
            let limit = (spelling == Spelling::Raw).then(|| ELEMENT_NAME.into());
            let free = Vec::from_iter([format!("({any_name})")].into_iter().chain(limit).chain(taken)).join(" & ");
            others = self.unnamed_members(shape, (&free, spelling), &mut member)?;
        }
        let other = any_of(others).map(|all| format!("({all})"));
        let count = shape.count(|node| node.property_count);
        let mut list = List { named, other, count, separator, in_any_order: self.is_free };
        if self.is_loose && list.is_counted() && !list.named.is_empty() {
            list.count = Count { least: count.least.min(1), most: None };
        }
        if !self.is_loose && list.named.is_empty() && list.other.is_some() && list.count.least > 1 {
            // A grammar cannot tell that a name has come before.
            return Err(self.flaw(shape.path(), "a minProperties of more than 1 needs the properties to be named"));
        }
        self.list(list, shape.path())
    }

    /// One for the names of each pattern, and one for the rest. Unless it is loose, no name may match two patterns.
    fn unnamed_members(
        &mut self,
        shape: &Shape,
        (free, spelling): (&str, Spelling),
        member: &mut impl FnMut(&mut Self, &str, Vec<Id>) -> Written,
    ) -> Result<Vec<String>, crate::Flaw> {
        let patterns: Vec<_> = shape
            .0
            .iter()
            .flat_map(|node| node.pattern_properties.iter().map(move |(it, id)| (node, it, *id)))
            .collect();
        let mut members = Vec::new();
        for chosen in (0..patterns.len()).map(Some).chain([None]) {
            let own = chosen.map(|chosen| patterns[chosen]);
            let ids = shape.children(|node| {
                own.filter(|own| std::ptr::eq(&**own.0, node)).map_or(node.other_properties, |own| own.2)
            });
            if self.nodes.shapes(&ids).is_empty() {
                continue;
            }
            let mut name = free.to_owned();
            for (index, (_, pattern, _)) in patterns.iter().enumerate() {
                name += &match chosen == Some(index) {
                    true => format!(" & {}", pattern.to_lark(spelling)),
                    false if self.is_loose && chosen.is_some() => continue,
                    false => format!(" & ~({})", pattern.to_lark(spelling.in_every_way())),
                };
            }
            if patterns.is_empty() || self.try_text(&name, &patterns[0].0.path)? {
                members.extend(member(self, &name, ids)?);
            }
        }
        Ok(members)
    }

    pub(super) fn list(&mut self, list: List, path: &str) -> Written {
        self.lark.list(list).map_err(|cause| self.flaw(path, cause))
    }
}
