//! The `[telemetry]` table.

use std::path::{Path, PathBuf};

use bulkhead_telemetry::{DEFAULT_PREFIX, Naming, trace};
use serde::{Deserialize, Serialize};
use toml::de::DeValue;

use super::section::{Mistake, Section};
use super::values::{address, flag, share, size, text};
use super::{Config, resolve};

const DEFAULT_RECORDER_BYTES: u64 = 256 << 20;
const MIN_RECORDER_BYTES: u64 = 1_000_000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Telemetry {
    pub otlp: Option<String>,
    pub sample_ratio: f64,
    pub record_prompts: bool,
    pub metric_prefix: String,
    pub node_metrics: Option<String>,
    pub recorder_dir: Option<PathBuf>,
    pub recorder_bytes: u64,
}

impl Telemetry {
    pub(super) fn read(section: &mut Section, base: &Path) -> Result<Self, Mistake> {
        let recorder_bytes = section.take("recorder_size", |value| match size(value)? {
            bytes if bytes < MIN_RECORDER_BYTES => Err("must be at least 1 MB".into()),
            bytes => Ok(bytes),
        })?;
        Ok(Self {
            otlp: section.take("otlp", collector)?,
            sample_ratio: section.take("sample_ratio", share)?.unwrap_or(1.0),
            record_prompts: section.take("record_prompts", flag)?.unwrap_or(false),
            metric_prefix: section.take("metric_prefix", prefix)?.unwrap_or_else(|| DEFAULT_PREFIX.into()),
            node_metrics: section.take("node_metrics", address)?,
            recorder_dir: section.take("recorder_dir", text)?.map(|path| resolve(base, &path)),
            recorder_bytes: recorder_bytes.unwrap_or(DEFAULT_RECORDER_BYTES),
        })
    }
}

impl Config {
    pub fn naming(&self) -> Naming {
        Naming {
            prefix: self.telemetry.metric_prefix.clone(),
            cluster: self.name.clone(),
            model: self.model.served_name().into(),
        }
    }

    pub fn traces(&self) -> Option<trace::Config> {
        let Telemetry { otlp, sample_ratio, .. } = self.telemetry.clone();
        let variable = |name: &str| std::env::var(name).ok().or_else(|| self.flags.otel_environment.get(name).cloned());
        trace::Config::new(self.name.clone(), otlp?, sample_ratio, variable)
    }

    pub fn recorder_folder(&self) -> PathBuf {
        self.telemetry.recorder_dir.clone().unwrap_or_else(crate::run_dir::state_folder).join(&self.name)
    }
}

/// A bare host and port is taken for plain gRPC.
fn collector(value: &DeValue) -> Result<String, String> {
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

fn prefix(value: &DeValue) -> Result<String, String> {
    let prefix = text(value)?;
    let is_valid = prefix.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_:".contains(&byte))
        && prefix.starts_with(|first: char| first.is_ascii_alphabetic());
    if is_valid {
        Ok(prefix)
    } else {
        Err(format!("is {prefix:?}, and must be a letter and then letters, digits, `_` or `:`"))
    }
}
