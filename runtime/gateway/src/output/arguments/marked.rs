//! Gemma's arguments, in which keys are bare and strings stand between two marks.

use super::{from_python, push_escaped};
use crate::markup::overlap;

#[derive(Debug)]
pub struct Reader {
    mark: &'static str,
    /// A bare word so far, or in a string what may be the start of its closing mark.
    held: String,
    is_in_string: bool,
    depth: u32,
}

impl Reader {
    pub fn new(mark: &'static str) -> Self {
        Self { mark, held: String::new(), is_in_string: false, depth: 0 }
    }

    /// Returns whether that was their last letter.
    pub fn take(&mut self, letter: char, json: &mut String) -> bool {
        if self.is_in_string || !"{}[],:".contains(letter) {
            self.held.push(letter);
            let matched = overlap(&self.held, self.mark);
            if self.is_in_string {
                push_escaped(json, self.held.drain(..self.held.len() - matched).as_str());
            }
            if matched == self.mark.len() {
                self.held.clear();
                self.is_in_string = !self.is_in_string;
                json.push('"');
            }
            return false;
        }
        let word = std::mem::take(&mut self.held);
        match word.trim() {
            key if letter == ':' && !key.is_empty() => *json += &serde_json::Value::from(key).to_string(),
            word => json.push_str(from_python(word)),
        }
        json.push(letter);
        match letter {
            '{' | '[' => self.depth += 1,
            '}' | ']' if self.depth <= 1 => return true,
            '}' | ']' => self.depth -= 1,
            _ => json.push(' '),
        }
        false
    }
}
