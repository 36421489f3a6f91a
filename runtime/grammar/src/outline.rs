//! A grammar in which some rules are still JSON Schemas.

use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Outline {
    /// It may use `TEXT` for any text, and `WS` for white space.
    pub lark: String,
    pub slots: Vec<Slot>,
    /// Text that has been written already. The output goes on from it.
    pub prefix: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Slot {
    /// What the Lark calls it.
    pub rule: String,
    pub schema: Value,
    pub style: JsonStyle,
    /// A keyword that cannot be enforced is left out, and is no error.
    pub is_loose: bool,
    /// The places in a loose schema whose patterns have proved too costly.
    pub unenforced: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum JsonStyle {
    /// JSON on one line, in the schema's order. Where white space is free, a weak model may never leave it.
    Line,
    /// JSON in any order and spacing.
    Free,
    /// An element for each of an object's properties, in any order.
    Tagged(Tags),
    /// As `Free`, but keys may be bare, and a string stands as it is between two of these marks.
    Marked(String),
}

/// An element is `open`, a name, then `as_string` and text as it is or else `as_json` and JSON, then `close`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tags {
    pub open: String,
    /// These two are the bodies of terminals. They may be the same.
    pub as_string: String,
    pub as_json: String,
    pub close: String,
    /// A value is on lines of its own.
    pub is_padded: bool,
}

/// Why a grammar cannot be enforced.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Flaw {
    pub slot: Option<usize>,
    /// The property, such as `stops[].city`. It is empty for the whole schema.
    pub path: String,
    pub cause: String,
}
