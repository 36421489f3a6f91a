//! Turns DeepSeek's elements into a call's JSON arguments, as they come.

use serde_json::json;

use crate::markup::dsml::{AS_JSON, AS_STRING, CALLS, INVOKE, PARAMETER};
use crate::markup::overlap;

const MAX_TAG_BYTES: usize = 4096;

/// Reads what is inside the block of calls, one character at a time.
#[derive(Debug, Default)]
pub(super) struct Reader {
    held: String,
    /// While a call is open: how many arguments it has had.
    arguments: Option<u32>,
    /// While an argument is open: whether it is a string.
    is_string: Option<bool>,
}

pub(super) enum Read {
    Call {
        name: String,
    },
    /// More of the last call's JSON, which may be none.
    Arguments(String),
    End,
}

impl Reader {
    pub fn is_inside_call(&self) -> bool {
        self.arguments.is_some()
    }

    pub fn take(&mut self, letter: char) -> Option<Read> {
        self.held.push(letter);
        if let Some(is_string) = self.is_string {
            return Some(Read::Arguments(self.release_value(is_string)));
        }
        let read = if letter == '>' { self.read_tag() } else { None };
        if read.is_some() || self.held.len() > MAX_TAG_BYTES {
            self.held.clear();
        }
        read
    }

    fn read_tag(&mut self) -> Option<Read> {
        let tag = self.held.trim_start();
        let Some(count) = self.arguments else {
            let name = tag.strip_prefix(INVOKE[0]).and_then(|rest| rest.strip_suffix("\">"));
            self.arguments = name.map(|_| 0);
            return name.map(|name| Read::Call { name: name.into() }).or((tag == CALLS[1]).then_some(Read::End));
        };
        if tag == INVOKE[1] {
            self.arguments = None;
            return Some(Read::Arguments(if count == 0 { "{}" } else { "}" }.into()));
        }
        let rest = tag.strip_prefix(PARAMETER[0])?;
        let name = rest.strip_suffix(AS_STRING).or(rest.strip_suffix(AS_JSON))?;
        let is_string = rest.ends_with(AS_STRING);
        self.arguments = Some(count + 1);
        self.is_string = Some(is_string);
        let before = if count == 0 { "{" } else { ", " };
        let quote = if is_string { "\"" } else { "" };
        Some(Read::Arguments(format!("{before}{}: {quote}", json!(name))))
    }

    fn release_value(&mut self, is_string: bool) -> String {
        let matched = overlap(&self.held, PARAMETER[1]);
        let mut value: String = self.held.drain(..self.held.len() - matched).collect();
        if is_string {
            let quoted = json!(value).to_string();
            value = quoted[1..quoted.len() - usize::from(matched < PARAMETER[1].len())].into();
        }
        if matched == PARAMETER[1].len() {
            self.held = String::new();
            self.is_string = None;
        }
        value
    }
}
