//! An object inside a request, which knows its place there, so that each error names its field.
//!
//! Fields that nobody takes are ignored. Clients replay what other servers have sent them, with all kinds of additions.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::fields::{Fields, plain_words};
use crate::conversation::join_parts;
use crate::error::Error;

pub struct Object {
    pub path: String,
    fields: Map<String, Value>,
}

/// Where a field may be either.
pub enum Content {
    Text(String),
    Blocks(Vec<Object>),
}

impl Fields<'_> {
    pub fn take_nested(&mut self, name: &str) -> Result<Option<Object>, Error> {
        self.take_small(name)?.map(|value| Object::new(name.into(), value)).transpose()
    }

    pub fn take_list(&mut self, name: &str) -> Result<Vec<Object>, Error> {
        Object::list(name, self.take_small(name)?.unwrap_or_default())
    }
}

impl Object {
    pub fn new(path: String, value: Value) -> Result<Self, Error> {
        match value {
            Value::Object(fields) => Ok(Self { path, fields }),
            _ => Err(Error::invalid(&path, format!("{path} must be an object"))),
        }
    }

    pub fn list(path: &str, values: Vec<Value>) -> Result<Vec<Self>, Error> {
        values.into_iter().enumerate().map(|(index, value)| Self::new(format!("{path}[{index}]"), value)).collect()
    }

    pub fn path_of(&self, name: &str) -> String {
        format!("{}.{name}", self.path)
    }

    /// `problem` follows the field's name.
    pub fn invalid(&self, name: &str, problem: impl std::fmt::Display) -> Error {
        let path = self.path_of(name);
        Error::invalid(&path, format!("{path} {problem}"))
    }

    /// `None` if it is absent or null.
    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, Error> {
        let value = self.fields.get_mut(name).map(Value::take).unwrap_or_default();
        serde_json::from_value(value).map_err(|error| self.invalid(name, format!("is wrong: {}", plain_words(&error))))
    }

    pub fn need<T: DeserializeOwned>(&mut self, name: &str) -> Result<T, Error> {
        self.take(name)?.ok_or_else(|| self.invalid(name, "is missing"))
    }

    pub fn object(&mut self, name: &str) -> Result<Option<Self>, Error> {
        self.take(name)?.map(|value| Self::new(self.path_of(name), value)).transpose()
    }

    pub fn objects(&mut self, name: &str) -> Result<Vec<Self>, Error> {
        Self::list(&self.path_of(name), self.take(name)?.unwrap_or_default())
    }

    pub fn content(&mut self, name: &str) -> Result<Option<Content>, Error> {
        self.take(name)?.map(|value| Content::new(&self.path_of(name), value)).transpose()
    }
}

impl Content {
    pub fn new(path: &str, value: Value) -> Result<Self, Error> {
        match value {
            Value::String(text) => Ok(Self::Text(text)),
            Value::Array(blocks) => Object::list(path, blocks).map(Self::Blocks),
            _ => Err(Error::invalid(path, format!("{path} must be a string or a list"))),
        }
    }

    /// `read` gives the text of a block, if it has any.
    pub fn into_text(self, read: impl FnMut(Object) -> Result<Option<String>, Error>) -> Result<String, Error> {
        match self {
            Self::Text(text) => Ok(text),
            Self::Blocks(blocks) => {
                let texts: Vec<_> =
                    blocks.into_iter().map(read).filter_map(Result::transpose).collect::<Result<_, _>>()?;
                Ok(join_parts(texts))
            }
        }
    }
}
