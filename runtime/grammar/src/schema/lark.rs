//! The Lark that is being written, and its rules for lists.

use std::collections::HashMap;
use std::fmt::Write;

use super::nodes::Count;

/// A rule's parameter has a bit for each member that has come.
pub const MAX_PERMUTED: usize = 64;

#[derive(Default)]
pub struct Lark {
    pub text: String,
    names: usize,
    by_body: HashMap<(&'static str, String), String>,
}

/// A list in which each of `named` comes at most once.
pub struct List {
    /// Each with whether it must come.
    pub named: Vec<(String, bool)>,
    /// What else may come, any number of times.
    pub other: Option<String>,
    pub count: Count,
    pub separator: &'static str,
    pub in_any_order: bool,
}

impl Lark {
    pub fn name(&mut self, prefix: &str) -> String {
        self.names += 1;
        format!("{prefix}{}", self.names)
    }

    pub fn define(&mut self, name: &str, body: &str) {
        let _ = writeln!(self.text, "{name}: {body}");
    }

    pub fn rule(&mut self, body: String) -> String {
        self.intern("r", "", body)
    }

    /// It ends at its first match.
    pub fn lazy_rule(&mut self, body: String) -> String {
        self.intern("l", "[lazy]", body)
    }

    pub fn terminal(&mut self, body: String) -> String {
        self.intern("T", "", body)
    }

    fn intern(&mut self, prefix: &'static str, options: &str, body: String) -> String {
        let key = (prefix, body);
        if let Some(name) = self.by_body.get(&key) {
            return name.clone();
        }
        let name = self.name(prefix);
        self.define(&format!("{name}{options}"), &key.1);
        self.by_body.insert(key, name.clone());
        name
    }

    /// `None` if no list would do. The count must be of no more members than can be told apart.
    pub fn list(&mut self, mut list: List) -> Result<Option<String>, String> {
        let named = list.named.len();
        let required = list.named.iter().filter(|(_, must)| *must).count();
        let room = Count { least: required, most: list.other.is_none().then_some(named) };
        let Count { least, most } = list.count.and(room);
        let body = match (&list.other, most) {
            _ if list.count.and(room).is_empty() => return Ok(None),
            (_, Some(0)) => return Ok(Some("\"\"".into())),
            (Some(other), _) if named == 0 => {
                format!("{other} {}", repeat(&format!("{} {other}", list.separator), 1, list.count))
            }
            _ if !list.is_counted() => {
                if list.in_any_order && named <= MAX_PERMUTED {
                    self.permuted(list, 0, None)
                } else {
                    self.ordered(&list)
                }
            }
            _ if named >= MAX_PERMUTED || least > named => {
                return Err(format!("a count of {named} optional members is not supported"));
            }
            _ => {
                // A bit counts a member that has a name, and nothing counts the rest.
                list.other.take_if(|_| most.is_some());
                self.permuted(list, least, most.filter(|most| *most < named))
            }
        };
        Ok(Some(if least == 0 { format!("({body})?") } else { body }))
    }

    /// At least one member.
    fn ordered(&mut self, List { named, other, separator, .. }: &List) -> String {
        // From the end: the members from here on as the first of the list, and after some other.
        let mut later = other.as_ref().map(|other| self.rule(format!("({separator} {other})*"))).unwrap_or_default();
        let mut first = other.as_ref().map(|other| format!("{other} {later}"));
        for (member, must) in named.iter().rev() {
            let skipped = first.filter(|_| !must).map(|first| format!(" | {first}")).unwrap_or_default();
            first = Some(self.rule(format!("{member} {later}{skipped}")));
            later = self.rule(format!("({separator} {member}){} {later}", if *must { "" } else { "?" }));
        }
        first.expect("the list has a member")
    }

    /// At least one member.
    fn permuted(
        &mut self,
        List { mut named, other, separator, .. }: List,
        least: usize,
        most: Option<usize>,
    ) -> String {
        named.sort_by_key(|(_, must)| !must);
        let all = named.len();
        let required = named.iter().filter(|(_, must)| *must).count();
        let [member, rest] = ["m", "n"].map(|prefix| self.name(prefix));
        let has_room = most.map(|most| format!("bit_count_lt([{required}:{all}], {})", most - required));
        let cases = named.iter().enumerate().map(|(bit, (named, must))| {
            let is_new = format!("bit_clear({bit})");
            let test =
                has_room.as_ref().filter(|_| !must).map_or(is_new.clone(), |room| format!("and({is_new}, {room})"));
            format!("{named} {rest}::set_bit({bit}) %if {test}")
        });
        let cases: Vec<_> = cases.chain(other.iter().map(|other| format!("{other} {rest}::_"))).collect();
        self.define(&format!("{member}::_"), &cases.join("\n | "));

        let has_required = (required > 0).then(|| format!("is_ones([0:{required}])"));
        let goes_on = match (&other, has_room, &has_required) {
            (Some(_), ..) => None,
            (None, None, _) => Some(format!("not(is_ones([0:{all}]))")),
            (None, Some(room), None) => Some(room),
            (None, Some(room), Some(has_required)) => Some(format!("or({room}, not({has_required}))")),
        };
        let has_enough = (least > required.max(1)).then(|| format!("bit_count_ge(_, {least})"));
        let may_end = has_required.into_iter().chain(has_enough).reduce(|a, b| format!("and({a}, {b})"));
        let [goes_on, may_end] =
            [goes_on, may_end].map(|test| test.map(|test| format!(" %if {test}")).unwrap_or_default());
        self.define(&format!("{rest}::_"), &format!("{separator} {member}::_{goes_on}\n | \"\"{may_end}"));
        self.rule(format!("{member}::0x0"))
    }
}

impl List {
    /// Whether its count rules out more than an empty list.
    pub fn is_counted(&self) -> bool {
        let required = self.named.iter().filter(|(_, must)| *must).count();
        self.count.least > required.max(1)
            || self.count.most.is_some_and(|most| most < self.named.len() || self.other.is_some())
    }
}

/// As many times as make up the count, after `written` have come.
pub fn repeat(body: &str, written: usize, Count { least, most }: Count) -> String {
    match (least.saturating_sub(written), most.map(|most| most - written)) {
        (_, Some(0)) => String::new(),
        (0, None) => format!("({body})*"),
        (least, None) => format!("({body}){{{least},}}"),
        (least, Some(most)) => format!("({body}){{{least},{most}}}"),
    }
}
