//! Arguments that are each an element of their own, as in XML.

use std::sync::Arc;

use serde::de::IgnoredAny;
use serde_json::Value;

use super::types::{ArgumentTypes, Types};
use super::{from_python, push_escaped};
use crate::markup::pattern::{self, Match};
use crate::markup::{Elements, overlap};

/// More than the longest name and the tags after it.
const MAX_NAME_BYTES: usize = 4096;

#[derive(Debug)]
pub struct Reader {
    tags: &'static Elements,
    types: Arc<ArgumentTypes>,
    state: State,
    held: String,
    count: u32,
}

#[derive(Clone, Copy, Debug)]
enum State {
    Between,
    Name,
    /// A string is passed on as it comes. Any other value is held until it is known to be JSON.
    Value {
        types: Types,
        is_at_start: bool,
    },
}

impl Reader {
    pub fn new(tags: &'static Elements, types: Arc<ArgumentTypes>) -> Self {
        Self { tags, types, state: State::Between, held: String::new(), count: 0 }
    }

    /// Once the elements have ended, it returns what it has read beyond them.
    pub fn take(&mut self, letter: char, json: &mut String) -> Option<String> {
        match self.state {
            State::Between if self.held.is_empty() && letter.is_whitespace() => {}
            State::Between => {
                self.held.push(letter);
                if self.held == self.tags.open {
                    self.enter(State::Name);
                } else if !self.tags.open.starts_with(&self.held) {
                    json.push_str(if self.count == 0 { "{}" } else { "}" });
                    return Some(std::mem::take(&mut self.held));
                }
            }
            State::Name => {
                self.held.push(letter);
                self.read_name(json);
            }
            State::Value { types, is_at_start } => {
                self.state = State::Value { types, is_at_start: false };
                if !(is_at_start && self.tags.is_padded && letter == '\n') {
                    self.held.push(letter);
                    self.read_value(types, json);
                }
            }
        }
        None
    }

    fn enter(&mut self, state: State) {
        self.state = state;
        self.held.clear();
    }

    fn read_name(&mut self, json: &mut String) {
        if self.held.len() > MAX_NAME_BYTES {
            return self.enter(State::Between);
        }
        let Some(end) = self.held.find(['"', '<', '>']) else { return };
        let (name, middle) = self.held.split_at(end);
        let is = |tag| matches!(pattern::read(tag, middle, &|_| false), Match::Complete { .. });
        let types = match (is(self.tags.as_string), is(self.tags.as_json)) {
            (true, true) => self.types.get(name).copied().unwrap_or(Types::ANY),
            (true, false) => Types::STRING,
            (false, true) => Types::ANY,
            (false, false) => return,
        };
        json.push_str(if self.count == 0 { "{" } else { ", " });
        *json += &format!("{}: {}", Value::from(name), if types == Types::STRING { "\"" } else { "" });
        self.count += 1;
        self.enter(State::Value { types, is_at_start: true });
    }

    fn read_value(&mut self, types: Types, json: &mut String) {
        let matched = overlap(&self.held, self.tags.close);
        let value = &self.held[..self.held.len() - matched];
        let value = value.strip_suffix('\n').filter(|_| self.tags.is_padded).unwrap_or(value);
        let is_whole = matched == self.tags.close.len();
        if types == Types::STRING {
            push_escaped(json, value);
            json.push_str(if is_whole { "\"" } else { "" });
            self.held.drain(..value.len());
        } else if is_whole {
            let literal = from_python(value.trim());
            let is_json = types.reads_as_json(literal) && serde_json::from_str::<IgnoredAny>(literal).is_ok();
            *json += &if is_json { literal.to_owned() } else { Value::from(value).to_string() };
        }
        if is_whole {
            self.enter(State::Between);
        }
    }
}
