//! Turns a call's arguments into JSON as they come, from whatever syntax the model writes them in.

mod elements;
mod json;
mod marked;
mod types;

pub use types::CallableTools;

use crate::markup::Arguments;

#[derive(Debug)]
pub enum ArgumentReader {
    Json(json::Reader),
    Elements(elements::Reader),
    Marked(marked::Reader),
}

impl ArgumentReader {
    pub fn new(syntax: &'static Arguments, tools: &CallableTools, tool: &str) -> Self {
        match syntax {
            Arguments::Json => Self::Json(json::Reader::default()),
            Arguments::Elements(tags) => Self::Elements(elements::Reader::new(tags, tools.argument_types(tool))),
            Arguments::MarkedStrings(mark) => Self::Marked(marked::Reader::new(mark)),
        }
    }

    /// Adds to `json`. Once the arguments have ended, it returns what it has read beyond them.
    pub fn take(&mut self, letter: char, json: &mut String) -> Option<String> {
        match self {
            Self::Json(reader) => reader.take(letter, json).then(String::new),
            Self::Elements(reader) => reader.take(letter, json),
            Self::Marked(reader) => reader.take(letter, json).then(String::new),
        }
    }
}

/// Adds text to the inside of a JSON string.
fn push_escaped(json: &mut String, text: &str) {
    let quoted = serde_json::Value::from(text).to_string();
    json.push_str(&quoted[1..quoted.len() - 1]);
}

/// Templates print Python's words for these, so models write them too.
fn from_python(word: &str) -> &str {
    match word {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        word => word,
    }
}
