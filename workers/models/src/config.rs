//! Reads a checkpoint's JSON files.

use std::path::Path;
use std::sync::LazyLock;

use anyhow::{Context, bail, ensure};
use bulkhead_ops::COLUMN_UNIT;
use fancy_regex::{Captures, Regex};
use serde::de::DeserializeOwned;
use serde_json::Value;

/// Reads a JSON file, with or without a byte-order mark. Python's `Infinity` becomes a huge number, and `NaN` null.
pub fn read_json(path: &Path) -> anyhow::Result<Value> {
    static PYTHON: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"\{\s*"__float__":\s*"(-?Infinity|NaN)"\s*\}|"(?:[^"\\]|\\.)*"|(-?Infinity|NaN)"#)
            .expect("it is valid")
    });
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    let text = text.trim_start_matches('\u{feff}');
    let as_json = |found: &Captures| match found.get(1).or(found.get(2)).map(|word| word.as_str()) {
        None => found[0].to_owned(),
        Some(word) => word.replace("Infinity", "1e308").replace("NaN", "null"),
    };
    let text =
        if text.contains("Infinity") || text.contains("NaN") { PYTHON.replace_all(text, as_json) } else { text.into() };
    serde_json::from_str(&text).with_context(|| format!("{} is not valid JSON", path.display()))
}

/// Fills in the keys that are absent. One that is null stays so, as it does for transformers.
pub(crate) fn with_defaults(config: &Value, mut defaults: Value) -> Value {
    config.as_object().into_iter().flatten().for_each(|(key, value)| defaults[key] = value.clone());
    defaults
}

/// A key that may be absent or null.
pub(crate) fn optional<T: DeserializeOwned>(config: &Value, key: &str) -> anyhow::Result<Option<T>> {
    serde::Deserialize::deserialize(&config[key]).with_context(|| format!("{key} has a value that makes no sense"))
}

pub(crate) fn required<T: DeserializeOwned>(config: &Value, key: &str) -> anyhow::Result<T> {
    optional(config, key)?.with_context(|| format!("{key} is missing"))
}

/// A count that sizes tensors. The bound keeps the products of such counts from overflowing.
pub(crate) fn size(config: &Value, key: &str, default: Option<usize>) -> anyhow::Result<usize> {
    const MAX: usize = 1 << 24;
    match optional(config, key)?.or(default).with_context(|| format!("{key} is missing"))? {
        size @ 1..=MAX => Ok(size),
        size => bail!("{key} is {size}, and must be from 1 to {MAX}"),
    }
}

/// The number of layers, which must have none of the options that no architecture here has.
pub(crate) fn plain_layers(config: &Value) -> anyhow::Result<usize> {
    for key in ["attention_bias", "mlp_bias", "dual_chunk_attention_config"] {
        ensure!(matches!(config[key], Value::Null | Value::Bool(false)), "{key} is not supported");
    }
    only(config, "hidden_act", "silu")?;
    layers(config)
}

pub(crate) fn layers(config: &Value) -> anyhow::Result<usize> {
    const MAX: usize = 4096;
    let layers = size(config, "num_hidden_layers", None)?;
    ensure!(layers <= MAX, "num_hidden_layers is {layers}, and the limit is {MAX}");
    Ok(layers)
}

/// The length of a convolution.
pub(crate) fn taps(config: &Value, key: &str) -> anyhow::Result<usize> {
    let taps = size(config, key, Some(4))?;
    ensure!((2..=16).contains(&taps), "{key} is {taps}, and must be from 2 to 16");
    Ok(taps)
}

/// A key that must be absent, or have this value.
pub(crate) fn only(config: &Value, key: &str, supported: impl Into<Value>) -> anyhow::Result<()> {
    let given = &config[key];
    let supported = supported.into();
    ensure!(given.is_null() || *given == supported, "its {key} is {given}, and only {supported} is supported");
    Ok(())
}

/// A size that is divided among ranks.
pub(crate) fn width(config: &Value, key: &str, default: Option<usize>) -> anyhow::Result<usize> {
    let width = size(config, key, default)?;
    ensure!(
        width > 0 && width.is_multiple_of(COLUMN_UNIT),
        "{key} is {width}, and must be a multiple of {COLUMN_UNIT}"
    );
    Ok(width)
}
