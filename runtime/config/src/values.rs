//! Reads the kinds of value that cluster.toml has. Each error follows the key's name in a sentence.

use std::ops::RangeInclusive;
use std::time::Duration;

use toml::Value;

use crate::document::fold;

const MAX_NAME_BYTES: usize = 40;
const MAX_DURATION: Duration = Duration::from_hours(24 * 30);

/// Declares types that serde reads with these functions.
macro_rules! value_types {
    ($($name:ident($inner:ty) = $read:expr;)+) => {$(
        #[derive(serde::Deserialize)]
        #[serde(try_from = "toml::Value")]
        pub struct $name(pub $inner);

        impl TryFrom<toml::Value> for $name {
            type Error = String;

            fn try_from(value: toml::Value) -> Result<Self, String> {
                ($read)(&value).map(Self)
            }
        }
    )+};
}
pub(crate) use value_types;

value_types! {
    Text(String) = text;
    Name(String) = name;
    Address(String) = address;
    Flag(bool) = flag;
    TimeSpan(Duration) = duration;
}

pub fn text(value: &Value) -> Result<String, String> {
    match value.as_str().map(str::trim) {
        Some("") => Err("is empty".into()),
        Some(text) => Ok(text.into()),
        None => Err(format!("is {}, and must be text in quotes", show(value))),
    }
}

/// Names become parts of file names, and of lines in the log.
pub fn name(value: &Value) -> Result<String, String> {
    let name = text(value)?;
    let is_plain =
        name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte)) && !name.starts_with('.');
    if is_plain && name.len() <= MAX_NAME_BYTES {
        return Ok(name);
    }
    Err(format!("is {name:?}, and must be up to {MAX_NAME_BYTES} letters, digits, `-`, `_` or `.`, with no `.` first"))
}

pub fn address(value: &Value) -> Result<String, String> {
    let is_address = |text: &String| {
        text.rsplit_once(':')
            .is_some_and(|(host, port)| !host.is_empty() && !host.contains(['/', ' ']) && port.parse::<u16>().is_ok())
    };
    text(value)
        .ok()
        .filter(is_address)
        .ok_or_else(|| format!("is {}, and must be a host and a port, such as \"127.0.0.1:8000\"", show(value)))
}

pub fn count(range: RangeInclusive<u32>) -> impl Fn(&Value) -> Result<u32, String> {
    move |value| {
        let count = match value {
            Value::Integer(integer) => u32::try_from(*integer).ok(),
            Value::String(text) => text.trim().parse().ok(),
            _ => None,
        };
        let least = range.start();
        let most = range.end();
        count
            .filter(|count| range.contains(count))
            .ok_or_else(|| format!("is {}, and must be a whole number from {least} to {most}", show(value)))
    }
}

pub fn choice<T: Clone>(options: &[(&str, T)]) -> impl Fn(&Value) -> Result<T, String> {
    move |value| match options.iter().find(|(name, _)| value.as_str().map(fold) == Some(fold(name))) {
        Some((_, chosen)) => Ok(chosen.clone()),
        None => {
            let names: Vec<_> = options.iter().map(|(name, _)| format!("{name:?}")).collect();
            Err(format!("is {}, and must be one of {}", show(value), names.join(", ")))
        }
    }
}

/// A lone value is a list of one.
pub fn list<T>(each: fn(&Value) -> Result<T, String>) -> impl Fn(&Value) -> Result<Vec<T>, String> {
    move |value| match value.as_array() {
        Some(items) => items.iter().map(each).collect(),
        None => Ok(vec![each(value)?]),
    }
}

pub fn ratio(value: &Value) -> Result<f64, String> {
    let ratio = unquoted(value).parse().ok().filter(|ratio| 0.0 < *ratio && *ratio <= 1000.0);
    ratio.ok_or_else(|| format!("is {}, and must be a number above 0 and up to 1000", show(value)))
}

pub fn share(value: &Value) -> Result<f64, String> {
    let text = unquoted(value);
    let share = text.strip_suffix('%').map_or(text.parse(), |percent| percent.trim().parse().map(|it: f64| it / 100.0));
    share
        .ok()
        .filter(|share| (0.0..=1.0).contains(share))
        .ok_or_else(|| format!("is {}, and must be from 0 to 1", show(value)))
}

/// In bytes. A bare number is gigabytes, as it is for SGLang.
pub fn size(value: &Value) -> Result<u64, String> {
    let text = unquoted(value);
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit =
        if unit.is_empty() { "g" } else { unit.trim_end_matches('s').trim_end_matches("byte").trim_end_matches('b') };
    let names = [
        ["k", "kilo", "ki", "kibi"],
        ["m", "mega", "mi", "mebi"],
        ["g", "giga", "gi", "gibi"],
        ["t", "tera", "ti", "tebi"],
    ];
    let scale = (1..).zip(names).find_map(|(power, names)| {
        Some(if names.iter().position(|name| *name == unit)? < 2 { 1000_f64 } else { 1024_f64 }.powi(power))
    });
    let bytes = number.trim().parse::<f64>().ok().zip(scale).map(|(number, scale)| number * scale);
    let bytes = bytes.filter(|bytes| (1.0..=1e15).contains(bytes)).map(|bytes| bytes as u64);
    bytes.ok_or_else(|| {
        format!("is {}, and must be a size of up to 1000 TB, such as \"20GiB\" or \"300 GB\"", show(value))
    })
}

pub fn parse_size(text: &str) -> Result<u64, String> {
    size(&Value::String(text.into())).map_err(|problem| format!("it {problem}"))
}

fn unquoted(value: &Value) -> String {
    value.as_str().map_or_else(|| show(value), |text| text.trim().to_lowercase())
}

pub fn flag(value: &Value) -> Result<bool, String> {
    let words = [("true", true), ("false", false)];
    value
        .as_bool()
        .or(choice(&words)(value).ok())
        .ok_or_else(|| format!("is {}, and must be true or false", show(value)))
}

pub fn duration(value: &Value) -> Result<Duration, String> {
    Some(duration_or_zero(value)?)
        .filter(|duration| !duration.is_zero())
        .ok_or_else(|| "must be longer than zero".into())
}

/// A bare number is seconds.
pub fn duration_or_zero(value: &Value) -> Result<Duration, String> {
    let text = unquoted(value);
    let duration = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&text.replace("millisecond", "msec").replace("msecs", "msec")).ok(),
    };
    duration.filter(|duration| *duration <= MAX_DURATION).ok_or_else(|| {
        format!("is {}, and must be a time of up to 30 days, such as \"30s\", \"500ms\" or \"2min\"", show(value))
    })
}

pub fn show(value: &Value) -> String {
    match value {
        Value::String(text) => format!("{text:?}"),
        Value::Integer(_) | Value::Float(_) | Value::Boolean(_) => value.to_string(),
        Value::Datetime(_) => "a date".into(),
        Value::Array(_) => "a list".into(),
        Value::Table(_) => "a table".into(),
    }
}
