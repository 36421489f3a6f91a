//! The `[telemetry]` table.

use std::path::{Path, PathBuf};

use bulkhead_telemetry::DEFAULT_PREFIX;
use serde::{Deserialize, Serialize};
use toml::Value;

use crate::folders::resolve;
use crate::values::{Address, Flag, Text, share, size, text, value_types};

const DEFAULT_RECORDER_BYTES: u64 = 256 << 20;
const MIN_RECORDER_BYTES: u64 = 1_000_000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Telemetry {
    pub otlp: Option<String>,
    pub sample_ratio: f64,
    pub record_prompts: bool,
    /// `None` does so unless standard output is a terminal.
    #[serde(default)]
    pub log_requests: Option<bool>,
    pub metric_prefix: String,
    pub node_metrics: Option<String>,
    pub recorder_dir: Option<PathBuf>,
    pub recorder_bytes: u64,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TelemetryTable {
    otlp: Option<Collector>,
    sample_ratio: Option<Share>,
    record_prompts: Option<Flag>,
    log_requests: Option<Flag>,
    metric_prefix: Option<Prefix>,
    node_metrics: Option<Address>,
    recorder_dir: Option<Text>,
    recorder_size: Option<RecorderSize>,
}

value_types! {
    Collector(String) = collector;
    Share(f64) = share;
    Prefix(String) = prefix;
    RecorderSize(u64) = recorder_size;
}

impl TelemetryTable {
    pub fn resolve(self, base: &Path) -> Telemetry {
        Telemetry {
            otlp: self.otlp.map(|it| it.0),
            sample_ratio: self.sample_ratio.map_or(1.0, |it| it.0),
            record_prompts: self.record_prompts.is_some_and(|it| it.0),
            log_requests: self.log_requests.map(|it| it.0),
            metric_prefix: self.metric_prefix.map_or(DEFAULT_PREFIX.into(), |it| it.0),
            node_metrics: self.node_metrics.map(|it| it.0),
            recorder_dir: self.recorder_dir.map(|path| resolve(base, &path.0)),
            recorder_bytes: self.recorder_size.map_or(DEFAULT_RECORDER_BYTES, |it| it.0),
        }
    }
}

fn recorder_size(value: &Value) -> Result<u64, String> {
    Some(size(value)?).filter(|bytes| *bytes >= MIN_RECORDER_BYTES).ok_or("must be at least 1 MB".into())
}

/// A bare host and port is taken for plain gRPC.
fn collector(value: &Value) -> Result<String, String> {
    let given = text(value)?;
    let (scheme, rest) = given.split_once("://").unwrap_or(("http", &given));
    let url = format!("{}://{rest}", scheme.to_lowercase());
    let is_valid = url.parse::<tonic::transport::Uri>().is_ok_and(|uri| {
        matches!(uri.scheme_str(), Some("http" | "https")) && uri.path() == "/" && !rest.contains(['@', '?'])
    });
    is_valid.then_some(url).ok_or_else(|| {
        format!("is {given:?}, and must be an OTLP collector's gRPC address, such as \"http://127.0.0.1:4317\"")
    })
}

fn prefix(value: &Value) -> Result<String, String> {
    let prefix = text(value)?;
    let is_valid = prefix.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_:".contains(&byte))
        && prefix.starts_with(|first: char| first.is_ascii_alphabetic());
    if is_valid {
        Ok(prefix)
    } else {
        Err(format!("is {prefix:?}, and must be a letter and then letters, digits, `_` or `:`"))
    }
}
