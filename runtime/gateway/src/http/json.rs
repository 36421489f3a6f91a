//! JSON whose long lists are made an item at a time, as they are written. A whole tree would be ten times its text.

use std::cell::RefCell;

use serde::{Serialize, Serializer};
use serde_json::Value;

pub enum Json<'a> {
    Value(Value),
    Object(Vec<(String, Self)>),
    List(RefCell<Box<dyn Iterator<Item = Self> + 'a>>),
}

impl<'a> Json<'a> {
    pub fn list<T: Into<Self> + 'a>(items: impl Iterator<Item = T> + 'a) -> Self {
        Self::List(RefCell::new(Box::new(items.map(Into::into))))
    }

    /// An object with one more member, at its end.
    pub fn with(self, name: impl Into<String>, member: impl Into<Self>) -> Self {
        let mut members = match self {
            Self::Object(members) => members,
            Self::Value(Value::Object(members)) => {
                members.into_iter().map(|(name, value)| (name, value.into())).collect()
            }
            Self::Value(_) | Self::List(_) => unreachable!("only an object is given members"),
        };
        members.push((name.into(), member.into()));
        Self::Object(members)
    }

    pub fn into_text(self) -> String {
        serde_json::to_string(&self).expect("every key is a string")
    }
}

impl From<Value> for Json<'_> {
    fn from(value: Value) -> Self {
        Self::Value(value)
    }
}

impl Serialize for Json<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Value(value) => value.serialize(serializer),
            Self::Object(members) => serializer.collect_map(members.iter().map(|(name, member)| (name, member))),
            Self::List(items) => serializer.collect_seq(&mut *items.borrow_mut()),
        }
    }
}
