//! A JSON object whose fields are taken one by one, so that each error names its field and none is overlooked.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::error::{Error, Kind, require};
use crate::json_size::{Allowance, JsonSize};
use crate::limits::{BODY_ALLOCATIONS, GRAMMAR_BYTES, JSON_DEPTH};

/// Values stay unparsed until they are taken: a tree of them would be many times the size of the body.
pub struct Fields<'a> {
    left: Members<'a>,
    /// It is shared with the objects that are taken from this one.
    pub schemas: Allowance,
}

type Members<'a> = BTreeMap<String, &'a RawValue>;

impl<'a> Fields<'a> {
    pub fn parse(json: &'a [u8]) -> Result<Self, Error> {
        let invalid = |message| Error::new(Kind::Invalid, "invalid_json", message);
        let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
        let size = JsonSize::of(json);
        if size.depth > JSON_DEPTH {
            return Err(invalid(format!("the body is nested more than {JSON_DEPTH} deep")));
        }
        if size.allocations > BODY_ALLOCATIONS {
            let message = format!("the body has more than {BODY_ALLOCATIONS} strings, lists and objects");
            return Err(Error::new(Kind::TooLarge, "body_too_large", message));
        }
        let members =
            serde_json::from_slice(json).map_err(|error| invalid(format!("the body is not a JSON object: {error}")))?;
        Ok(Self { left: members, schemas: Allowance::for_schemas() })
    }

    fn remove(&mut self, name: &str) -> Option<&'a RawValue> {
        self.left.remove(name).filter(|value| value.get() != "null")
    }

    /// Whether it is there, as null.
    pub fn is_null(&self, name: &str) -> bool {
        self.left.get(name).is_some_and(|value| value.get() == "null")
    }

    /// A field's JSON text, to tell which of its forms it has.
    pub fn peek(&self, name: &str) -> Option<&'a str> {
        self.left.get(name).map(|value| value.get()).filter(|json| *json != "null")
    }

    /// `None` if it is absent or null.
    pub fn take<T: Deserialize<'a>>(&mut self, name: &str) -> Result<Option<T>, Error> {
        let parse = |value: &'a RawValue| {
            // Some clients write every number as a float.
            let json = value.get().strip_suffix(".0").unwrap_or(value.get());
            serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(json))
        };
        self.remove(name).map(parse).transpose().map_err(|error| {
            let within = error.path().to_string();
            let separator = if within.starts_with('[') { "" } else { "." };
            let path = if within == "." { name.to_owned() } else { format!("{name}{separator}{within}") };
            Error::invalid(&path, format!("{path}: {}", plain_words(error.inner())))
        })
    }

    /// For a field that is read as a tree.
    pub fn take_small<T: Deserialize<'a>>(&mut self, name: &str) -> Result<Option<T>, Error> {
        let is_small = self.peek(name).is_none_or(|json| json.len() <= 4 * GRAMMAR_BYTES);
        require!(is_small, name, "{name} is over the limit of {} MiB", (4 * GRAMMAR_BYTES) >> 20);
        self.schemas.take(name, self.peek(name).unwrap_or_default())?;
        self.take(name)
    }

    /// For a field that is read as a tree, and may be large.
    pub fn take_counted<T: Deserialize<'a>>(&mut self, name: &str, allowance: &Allowance) -> Result<Option<T>, Error> {
        allowance.take(name, self.peek(name).unwrap_or_default())?;
        self.take(name)
    }

    /// A limit on the output. It is `Some(None)` for -1, by which some servers mean that there is none.
    pub fn take_limit(&mut self, name: &str) -> Result<Option<Option<u32>>, Error> {
        if matches!(self.peek(name), Some("-1" | "-1.0")) {
            return Ok(self.remove(name).map(|_| None));
        }
        Ok(self.take(name)?.map(Some))
    }

    /// A string, or a list of them.
    pub fn take_strings(&mut self, name: &str) -> Result<Vec<String>, Error> {
        Ok(match self.peek(name) {
            Some(json) if json.starts_with('"') => Vec::from_iter(self.take(name)?),
            _ => self.take(name)?.unwrap_or_default(),
        })
    }

    /// An object's own fields. One that is absent has none.
    pub fn take_object(&mut self, name: &str) -> Result<Self, Error> {
        Ok(Self { left: self.take(name)?.unwrap_or_default(), schemas: self.schemas.clone() })
    }

    /// Of each object in a list.
    pub fn take_objects(&mut self, name: &str) -> Result<Vec<Self>, Error> {
        let all: Vec<Members> = self.take(name)?.unwrap_or_default();
        Ok(all.into_iter().map(|left| Self { left, schemas: self.schemas.clone() }).collect())
    }

    /// Refuses what nobody has taken, except those that cannot change the result, and those whose value asks for
    /// nothing.
    pub fn finish(self, immaterial: &[&str], neutral: &[(&str, &[&str])]) -> Result<(), Error> {
        let is_harmless = |(name, json): &(&String, &&RawValue)| {
            let is_it = |value: &&str| json.get().chars().filter(|it| !it.is_whitespace()).eq(value.chars());
            json.get() == "null"
                || immaterial.contains(&name.as_str())
                || neutral.iter().any(|(known, values)| known == name && values.iter().any(is_it))
        };
        self.left.iter().find(|field| !is_harmless(field)).map_or(Ok(()), |(name, _)| Err(Error::unsupported(name)))
    }
}

pub fn plain_words(error: &serde_json::Error) -> String {
    // The position would be within the field's own text, which is no help.
    let problem = error.to_string();
    let problem = problem.rsplit_once(" at line ").map_or(&*problem, |(problem, _)| problem);
    PLAIN_WORDS.iter().fold(problem.to_owned(), |problem, (rust, plain)| problem.replace(rust, plain))
}

const PLAIN_WORDS: [(&str, &str); 8] = [
    ("expected u32", "expected a whole number from 0 to 4294967295"),
    ("expected usize", "expected a whole number that is not negative"),
    ("expected i32", "expected a whole number of 32 bits"),
    ("expected i64", "expected a whole number"),
    ("expected f32", "expected a number"),
    ("expected f64", "expected a number"),
    ("expected a sequence", "expected a list"),
    ("expected a map", "expected an object"),
];

/// JavaScript leaves half of a pair where it cuts a string. As in its own encoder, that becomes U+FFFD.
pub fn replace_lone_surrogates(json: &mut [u8]) {
    const ESCAPE_BYTES: usize = 6;
    let unit = |json: &[u8], at: usize| {
        let digits = json.get(at..at + ESCAPE_BYTES)?.strip_prefix(b"\\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let mut at = 0;
    while let Some(skipped) = json.get(at..).and_then(|rest| rest.iter().position(|byte| *byte == b'\\')) {
        at += skipped;
        match (unit(json, at), unit(json, at + ESCAPE_BYTES)) {
            (Some(0xd800..0xdc00), Some(0xdc00..0xe000)) => at += ESCAPE_BYTES,
            (Some(0xd800..0xe000), _) => json[at..at + ESCAPE_BYTES].copy_from_slice(b"\\ufffd"),
            _ => {}
        }
        at += 2;
    }
}
