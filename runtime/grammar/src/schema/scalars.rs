//! The rules for numbers, strings and listed values.

use serde_json::{Value, json};

use super::lark::List;
use super::nodes::{Count, Id, STRING};
use super::numbers::{self, Bound, Decimal};
use super::shape::Shape;
use super::spelling::Spelling;
use super::{Rules, Written, any_of};

impl Rules<'_> {
    pub(super) fn number(&mut self, shape: &Shape, has_fractions: bool) -> Written {
        let bounds = Vec::from_iter(shape.bounds());
        let exact = Vec::from_iter(bounds.iter().filter_map(|bound| bound.terminal()));
        let has_other_unit = exact.len() < bounds.len();
        let body = [vec![numbers::any(has_fractions, !exact.is_empty())], exact].concat().join(" & ");
        // llguidance is exact only on whole numbers, so a call that need not keep to a fraction's unit does not.
        if has_other_unit && !(self.is_loose && has_fractions) {
            let multiples = multiples(&bounds, has_fractions)
                .ok_or_else(|| self.flaw(shape.path(), "multipleOf is not supported with bounds beyond 2^53"));
            match multiples.and_then(|rule| Ok(self.try_alone(&rule, shape.path())?.then_some(rule))) {
                Err(_) if self.is_loose => {}
                rule => return Ok(rule?.map(|rule| self.lark.rule(rule))),
            }
        }
        let can_match = bounds.is_empty() || self.try_alone(&format!("PIECE\nPIECE: {body}"), shape.path())?;
        Ok(can_match.then(|| self.lark.terminal(body)))
    }

    /// The body of a terminal for its text, with no quotes.
    pub(super) fn string(&mut self, shape: &Shape, spelling: Spelling) -> Written {
        let Some(body) = self.text_of(shape, spelling) else { return Ok(None) };
        if shape.0.iter().all(|node| node.patterns.is_empty() && node.unlike.is_empty()) {
            return Ok(Some(body));
        }
        let path = shape.0.iter().find(|node| !node.patterns.is_empty()).map_or(shape.path(), |node| &node.path);
        match self.try_text(&body, path) {
            Err(_) if self.is_loose => Ok(self.text_of(&Shape::default(), spelling)),
            can_match => Ok(can_match?.then_some(body)),
        }
    }

    /// For a string that matches all of these.
    pub(super) fn any_string(&mut self, ids: &[Id], spelling: Spelling) -> Written {
        self.any_shape(
            ids,
            |rules, shape| if shape.kinds() & STRING == 0 { Ok(None) } else { rules.string(shape, spelling) },
        )
    }

    pub(super) fn try_text(&mut self, body: &str, path: &str) -> Result<bool, crate::Flaw> {
        self.try_alone(&format!("PIECE\nPIECE: \"\\\"\" ({body}) \"\\\"\""), path)
    }

    fn text_of(&self, shape: &Shape, spelling: Spelling) -> Option<String> {
        if let Some(values) = self.nodes.values(shape) {
            return texts(values.iter().filter_map(Value::as_str), spelling);
        }
        let length @ Count { least, most } = shape.count(|node| node.length);
        let patterns = shape.0.iter().flat_map(|node| &node.patterns).map(|pattern| pattern.to_lark(spelling));
        let mut all: Vec<_> = patterns.collect();
        if all.is_empty() || length != Count::default() {
            let most = most.map(|most| most.to_string()).unwrap_or_default();
            all.insert(0, format!("/{}{{{least},{most}}}/", spelling.any_letter()));
        }
        let unlike = shape.0.iter().flat_map(|node| &node.unlike);
        all.extend(
            unlike
                .filter_map(|other| self.text_of(&Shape(other.clone()), spelling.in_every_way()))
                .map(|it| format!("~({it})")),
        );
        (!length.is_empty()).then(|| all.join(" & "))
    }

    pub(super) fn quoted(&mut self, text: &str) -> String {
        self.lark.terminal(match &self.string_mark {
            Some(mark) => format!("{mark} (({text}) & ~(TEXT {mark} TEXT)) {mark}"),
            None => format!(r#""\"" ({text}) "\"""#),
        })
    }

    pub(super) fn literals(&mut self, values: &[Value], path: &str) -> Written {
        let strings = texts(values.iter().filter_map(Value::as_str), self.spelling()).map(|text| self.quoted(&text));
        let mut cases = Vec::from_iter(strings);
        for value in values {
            let each = |rules: &mut Self, value: &Value| {
                rules.literals(std::slice::from_ref(value), path).map(|body| format!("({})", body.unwrap_or_default()))
            };
            cases.push(match value {
                Value::String(_) => continue,
                // In a call, a whole number may be written either way.
                Value::Number(number)
                    if let Some(whole) =
                        number.as_f64().filter(|it| self.is_free && it.fract() == 0.0 && it.abs() < 1e15) =>
                {
                    self.lark.terminal(format!("\"{whole}\" \".0\"?"))
                }
                Value::Number(number) if self.is_free && number.is_f64() => {
                    self.lark.terminal(Decimal::of(number).terminal())
                }
                Value::Null | Value::Bool(_) | Value::Number(_) => format!("\"{value}\""),
                Value::Array(items) => {
                    let items = items.iter().map(|item| each(self, item)).collect::<Result<Vec<_>, _>>()?;
                    self.enclosed(['[', ']'], &format!("\"\" {}", items.join(&format!(" {} ", self.comma()))))
                }
                Value::Object(members) => {
                    let mut named = Vec::new();
                    for (name, member) in members {
                        let value = each(self, member)?;
                        named.push((self.member(&text(name, self.spelling()), &value), true));
                    }
                    let separator = self.comma();
                    let in_any_order = self.is_free;
                    let list =
                        self.list(List { named, other: None, count: Count::default(), separator, in_any_order }, path)?;
                    self.enclosed(['{', '}'], &list.unwrap_or_default())
                }
            });
        }
        Ok(any_of(cases))
    }
}

/// A rule for llguidance's own compiler. `None` if a bound could not be kept within the numbers that it gets right.
fn multiples(bounds: &[Bound], has_fractions: bool) -> Option<String> {
    const WIDEST: f64 = (1_u64 << 53) as f64;
    let unit =
        bounds.iter().find_map(|bound| if let Bound::MultipleOf(unit) = bound { Some(unit.value) } else { None })?;
    // It lets in an exclusive bound of 0, so it is given a point short of the first multiple.
    let past_zero =
        |bound: Decimal, sign: f64| if bound.value == 0.0 { sign * unit.min(1.0) / 2.0 } else { bound.value };
    let keyword = |bound: &Bound| {
        let (name, value, sign) = match *bound {
            Bound::Minimum(bound) => ("minimum", bound.value, 1.0),
            Bound::ExclusiveMinimum(bound) => ("exclusiveMinimum", past_zero(bound, 1.0), 1.0),
            Bound::Maximum(bound) => ("maximum", bound.value, -1.0),
            Bound::ExclusiveMaximum(bound) => ("exclusiveMaximum", past_zero(bound, -1.0), -1.0),
            Bound::MultipleOf(unit) => ("multipleOf", unit.value, 1.0),
        };
        (sign * value < WIDEST).then(|| json!({name: value.clamp(-WIDEST, WIDEST)}))
    };
    let kind = json!({"type": if has_fractions { "number" } else { "integer" }});
    let all_of = [Some(kind)].into_iter().chain(bounds.iter().map(keyword)).collect::<Option<Vec<_>>>()?;
    Some(format!("%json {}", json!({"allOf": all_of, "x-guidance": {"whitespace_flexible": false}})))
}

pub fn text(text: &str, spelling: Spelling) -> String {
    format!("/(?:{})/", spelling.text(text))
}

/// Any one of them.
pub fn texts<'a>(texts: impl Iterator<Item = &'a str>, spelling: Spelling) -> Option<String> {
    let all: Vec<_> = texts.map(|text| spelling.text(text)).collect();
    (!all.is_empty()).then(|| format!("/(?:{})/", all.join("|")))
}
