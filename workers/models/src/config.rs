//! Reads a checkpoint's JSON files.

use std::path::Path;

use anyhow::{Context, bail, ensure};
use bulkhead_ops::COLUMN_UNIT;
use serde::de::DeserializeOwned;
use serde_json::Value;

/// Reads a JSON file, with or without a byte-order mark.
pub fn read_json(path: &Path) -> anyhow::Result<Value> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes))
        .with_context(|| format!("{} is not valid JSON", path.display()))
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
