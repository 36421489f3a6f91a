//! Writes JSON Schemas as Lark rules.
//!
//! llguidance has a compiler of its own for them, but that fixes the order of properties and leaves out escapes, and so
//! would change what a model wrote rightly. It is still what writes most cases of `multipleOf`.

mod containers;
mod distinct;
mod exclusion;
mod formats;
mod lark;
mod nodes;
mod numbers;
mod pattern;
mod scalars;
mod shape;
mod spelling;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::time::Duration;

use bulkhead_platform::Usage;
use lark::Lark;
use nodes::{ARRAY, BOOLEAN, FRACTION, INTEGER, Id, NULL, Nodes, OBJECT, STRING};
use serde_json::json;
use shape::Shape;
use spelling::Spelling;

use crate::{Compiler, Flaw, JsonStyle, Slot};

/// White space is a few spaces, or a new line and its indent, so that a weak model cannot stay in it for long.
const COMMON: &str = r"TEXT: /(?s:.*)/
WS: /[ \t]{1,16}|([ \t]{0,8}\r?\n){1,2}[ \t]{0,64}/
";

/// `None` if no value could match.
type Written = Result<Option<String>, Flaw>;

/// The schemas of a value, whether its layout is free, and whether its strings have marks.
type ValueKey = (Vec<Id>, bool, bool);

pub struct Rules<'a> {
    compiler: &'a Compiler,
    suspect: &'a dyn Fn(Option<usize>, &str),
    nodes: Nodes,
    lark: Lark,
    /// Of the slot that is being written.
    slot: usize,
    is_free: bool,
    is_loose: bool,
    /// What stands round a string in place of quotes, in Lark.
    string_mark: Option<String>,
    written: HashMap<ValueKey, Written>,
    /// The keys of `written`, in the order in which they were begun.
    begun: Vec<ValueKey>,
    trials: HashMap<String, Result<bool, String>>,
    costliest: (Duration, Option<usize>, String),
}

impl<'a> Rules<'a> {
    pub fn new(compiler: &'a Compiler, suspect: &'a dyn Fn(Option<usize>, &str)) -> Self {
        Self {
            compiler,
            suspect,
            nodes: Nodes::new(),
            lark: Lark::default(),
            slot: 0,
            is_free: false,
            is_loose: false,
            string_mark: None,
            written: HashMap::new(),
            begun: Vec::new(),
            trials: HashMap::new(),
            costliest: Default::default(),
        }
    }

    pub fn add(&mut self, index: usize, slot: &Slot) -> Result<(), Flaw> {
        self.slot = index;
        self.is_free = slot.style != JsonStyle::Line;
        self.is_loose = slot.is_loose;
        self.string_mark = if let JsonStyle::Marked(mark) = &slot.style { Some(json!(mark).to_string()) } else { None };
        let root = self.nodes.read(slot, &|path| (self.suspect)(Some(index), path));
        let body = match &slot.style {
            JsonStyle::Tagged(tags) => self.any_shape(&[root], |rules, shape| rules.elements(shape, tags)),
            JsonStyle::Line | JsonStyle::Free | JsonStyle::Marked(_) => self.value(vec![root]),
        };
        let body = self.nodes.untested.take().map_or(body, |(path, cause)| Err(self.flaw(&path, cause)));
        let body = body?.ok_or_else(|| self.flaw("", "no value could match it"))?;
        self.lark.define(&slot.rule, &body);
        Ok(())
    }

    pub fn text(&self) -> String {
        format!("{}{COMMON}", self.lark.text)
    }

    /// The slot and the place of the pattern that took longest by itself.
    pub fn costliest(&self) -> (Option<usize>, String) {
        (self.costliest.1, self.costliest.2.clone())
    }

    fn flaw(&self, path: &str, cause: impl Into<String>) -> Flaw {
        Flaw { slot: Some(self.slot), path: path.into(), cause: cause.into() }
    }

    /// The rule for a JSON value that matches all of these.
    fn value(&mut self, mut ids: Vec<Id>) -> Written {
        let mut seen = std::collections::HashSet::new();
        ids.retain(|id| *id != nodes::ANYTHING && seen.insert(*id));
        let key = (ids, self.is_free, self.string_mark.is_some());
        if let Some(written) = self.written.get(&key) {
            return written.clone();
        }
        let name = self.lark.name("v");
        let begun = self.begun.len();
        self.written.insert(key.clone(), Ok(Some(name.clone())));
        self.begun.push(key.clone());
        match self.any_shape(&key.0, Self::json) {
            Ok(Some(body)) => {
                self.lark.define(&name, &body);
                Ok(Some(name))
            }
            failure => {
                // What was written meanwhile may refer to it.
                self.begun.drain(begun..).for_each(|key| _ = self.written.remove(&key));
                self.written.insert(key, failure.clone());
                failure
            }
        }
    }

    /// A format leaves out a case that cannot be enforced, if another has more to offer than null. A call must not.
    fn any_shape(&mut self, ids: &[Id], mut write: impl FnMut(&mut Self, &Shape) -> Written) -> Written {
        ids.first().inspect(|first| (self.suspect)(Some(self.slot), &self.nodes[**first].path));
        let mut cases = Vec::new();
        let mut first_flaw = None;
        for whole in self.nodes.shapes(ids) {
            let is_listed = whole.0.iter().any(|node| node.values.is_some());
            let shape = if is_listed { whole } else { self.nodes.narrow(whole) };
            let written = match shape.0.iter().find_map(|node| Some((node, node.flaw.as_ref()?))) {
                Some((node, cause)) => Err(self.flaw(&node.path, cause)),
                None if shape.kinds() == 0 => {
                    Err(self.flaw(shape.path(), "the cases of its oneOf, not or if cannot be told apart; use anyOf"))
                }
                None => write(self, &shape),
            };
            match written {
                Ok(case) => cases.extend(case),
                Err(flaw) if self.is_free && shape.kinds() != 0 => return Err(flaw),
                Err(flaw) => _ = first_flaw.get_or_insert(flaw),
            }
        }
        match first_flaw {
            Some(flaw) if cases.iter().all(|case| case == "\"null\"") => Err(flaw),
            _ => Ok(any_of(cases)),
        }
    }

    fn json(&mut self, shape: &Shape) -> Written {
        if let Some(values) = self.nodes.values(shape) {
            return self.literals(&values, shape.path());
        }
        let has = |kinds| shape.kinds() & kinds != 0;
        let cases = [
            has(NULL).then(|| "\"null\"".into()),
            has(BOOLEAN).then(|| "\"true\" | \"false\"".into()),
            if has(INTEGER) { self.number(shape, has(FRACTION))? } else { None },
            if has(STRING) { self.string(shape, self.spelling())?.map(|text| self.quoted(&text)) } else { None },
            if has(ARRAY) { self.array(shape)? } else { None },
            if has(OBJECT) { self.object(shape)? } else { None },
        ];
        Ok(any_of(cases.into_iter().flatten()))
    }

    /// Compiles a piece by itself, to learn whether anything matches it, and so that a failure has a name.
    fn try_alone(&mut self, body: &str, path: &str) -> Result<bool, Flaw> {
        if !self.trials.contains_key(body) {
            (self.suspect)(Some(self.slot), path);
            let began = Usage::now().processor_time;
            let outcome = self.compiler.compile(&format!("start: {body}\n{COMMON}")).map(|cursor| cursor.is_some());
            self.trials.insert(body.into(), outcome);
            self.costliest =
                self.costliest.clone().max((Usage::now().processor_time - began, Some(self.slot), path.into()));
        }
        self.trials[body].clone().map_err(|cause| self.flaw(path, cause))
    }

    fn spelling(&self) -> Spelling {
        if self.string_mark.is_some() { Spelling::Raw } else { Spelling::Json }
    }

    fn comma(&self) -> &'static str {
        // Two lexemes, since a longer one would win over the free layout's wherever both are possible.
        if self.is_free { r#"WS? "," WS?"# } else { r#""," " ""# }
    }

    fn enclosed(&self, [open, close]: [char; 2], body: &str) -> String {
        let space = if self.is_free { "WS?" } else { "" };
        format!("\"{open}\" {space} ({body}) {space} \"{close}\"")
    }
}

fn any_of(cases: impl IntoIterator<Item = String>) -> Option<String> {
    cases.into_iter().reduce(|all, case| all + " | " + &case)
}
