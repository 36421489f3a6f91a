//! Deserializes a TOML document as people write it, and says of each error where it is.

use std::cmp::Reverse;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use toml::Spanned;
use toml::de::{DeArray, DeTable, DeValue, Deserializer};

#[derive(Debug)]
pub struct ConfigError {
    /// In bytes, from the start of the file.
    offset: usize,
    message: String,
}

impl ConfigError {
    pub fn at<T>(value: &Spanned<T>, message: impl Into<String>) -> Self {
        Self { offset: value.span().start, message: message.into() }
    }

    pub fn locate(&self, source: &str) -> String {
        format!("line {}: {}", Line::at(self.offset, source).0, self.message)
    }
}

/// Where a value is. Two files that differ only in that are the same.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Line(pub usize);

impl Line {
    pub fn of<T>(value: &Spanned<T>, source: &str) -> Self {
        Self::at(value.span().start, source)
    }

    fn at(offset: usize, source: &str) -> Self {
        Self(1 + source.bytes().take(offset).filter(|byte| *byte == b'\n').count())
    }
}

impl PartialEq for Line {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

/// `lists` are the keys that take `[[key]]`, for which a lone `[key]` will do. `known` has every key's full name.
pub fn deserialize<T: DeserializeOwned>(source: &str, lists: &[&str], known: &[String]) -> Result<T, ConfigError> {
    let mut document = DeTable::parse(source).map_err(|error| syntax_error(source, &error))?;
    fold_keys(document.get_mut(), "")?;
    for (_, value) in document
        .get_mut()
        .iter_mut()
        .filter(|(key, value)| lists.contains(&&**key.get_ref()) && value.get_ref().is_table())
    {
        *value.get_mut() = DeValue::Array(DeArray::from_iter([value.clone()]));
    }
    serde_path_to_error::deserialize(Deserializer::from(document)).map_err(|error| {
        let names = error.path().iter().filter_map(|segment| match segment {
            serde_path_to_error::Segment::Map { key } if !key.starts_with("$__serde_spanned") => Some(&**key),
            _ => None,
        });
        let key = Vec::from_iter(names).join(".");
        let message = match error.inner().message() {
            problem if problem.starts_with("unknown field") => {
                format!("unknown key `{}`; the nearest known key is `{}`", key.escape_debug(), nearest(&key, known))
            }
            problem if problem.starts_with("invalid ") => {
                let heading =
                    if lists.contains(&&*key) && key != "model" { format!("[[{key}]]") } else { format!("[{key}]") };
                format!("{key} must be a heading, {heading}, with keys under it")
            }
            problem => format!("{key} {problem}"),
        };
        ConfigError { offset: error.inner().span().map_or(0, |span| span.start), message }
    })
}

/// Letter case, and a hyphen for an underscore, make no difference to a key or to a choice.
pub fn fold(word: &str) -> String {
    word.trim().to_lowercase().replace('-', "_")
}

fn fold_keys(table: &mut DeTable, prefix: &str) -> Result<(), ConfigError> {
    for (key, mut value) in std::mem::take(table) {
        let key = Spanned::new(key.span(), fold(key.get_ref()).into());
        let name = format!("{prefix}{}", key.get_ref());
        let values = match value.get_mut() {
            DeValue::Array(items) => Vec::from_iter(items.iter_mut().map(Spanned::get_mut)),
            lone => vec![lone],
        };
        for value in values {
            if let DeValue::Table(inner) = value {
                fold_keys(inner, &format!("{name}."))?;
            }
        }
        if table.insert(key.clone(), value).is_some() {
            return Err(ConfigError::at(&key, format!("{name} is given twice, in two spellings")));
        }
    }
    Ok(())
}

/// What other servers call a key, where that looks nothing like it.
const OTHER_NAMES: [(&str, &str); 4] = [
    ("ep", "group.expert_parallel"),
    ("ep_size", "group.expert_parallel"),
    ("enable_dp_attention", "group.data_parallel_attention"),
    ("dp_attention", "group.data_parallel_attention"),
];

/// Last parts count most, so that a key under the wrong heading finds its own.
fn nearest<'a>(key: &str, known: &'a [String]) -> &'a str {
    let last_part = |key: &str| key.rsplit('.').next().unwrap_or(key).to_owned();
    let meant = OTHER_NAMES.into_iter().find(|(name, _)| *name == last_part(key)).map(|(_, own)| own);
    let key = meant.unwrap_or(key);
    let likeness = |a: &str, b: &str| (1000.0 * strsim::jaro_winkler(a, b)) as u32;
    let closeness = |known: &&String| Reverse(3 * likeness(&last_part(known), &last_part(key)) + likeness(known, key));
    known.iter().min_by_key(closeness).map_or("", String::as_str)
}

fn syntax_error(source: &str, error: &toml::de::Error) -> ConfigError {
    let offset = error.span().map_or(0, |span| span.start);
    let start = source.get(..offset).and_then(|before| before.rfind('\n')).map_or(0, |newline| newline + 1);
    let line = source[start..].lines().next().unwrap_or_default();
    let hint = if line.contains(['“', '”', '‘', '’']) {
        "; use straight quotes"
    } else if line.contains('\u{a0}') {
        "; it has a no-break space"
    } else {
        ""
    };
    let line: String =
        line.chars().map(|character| if character.is_control() { ' ' } else { character }).take(80).collect();
    ConfigError { offset, message: format!("{}, in `{}`{hint}", error.message().trim(), line.trim()) }
}
